"""The fleet has an interval and a probe timeout of 30 s, unless a test gives others."""

import pytest

from fleetwatch.model.fleet_record import ObservedPeriod
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.times import Period
from tests.support.fake_world import fleet

SWEEPS = [ObservedPeriod(start, start + 10) for start in (0, 600, 1200)]


def test_the_time_between_sweeps_is_estimated_but_clears_no_machine():
    coverage = Coverage(fleet(), SWEEPS, now=1210)
    assert list(coverage.split(0, 1210)) == [(0, 1210, True)]
    assert coverage.is_sampled(0, 1210)
    assert coverage.gaps(0, 1210) == [Period(10, 600), Period(610, 1200)]


def test_a_daemons_absence_is_unwatched_either_way():
    coverage = Coverage(fleet(), [ObservedPeriod(0, 3600), ObservedPeriod(4000, 8000)], now=8000)
    assert list(coverage.split(3000, 5000)) == [
        (3000, 3600, True),
        (3600, 4000, False),
        (4000, 5000, True),
    ]
    assert not coverage.is_sampled(0, 8000)
    assert coverage.gaps(0, 8000) == [Period(3600, 4000)]


@pytest.mark.parametrize(
    ("probe_timeout", "silent_for", "is_current"),
    [("30s", 90, True), ("30s", 91, False), ("5m", 150, True), ("5m", 151, False)],
)
def test_a_look_is_overdue_by_the_shorter_of_the_lag_and_the_listings_timeout(
    probe_timeout, silent_for, is_current
):
    now = 3600 + silent_for
    coverage = Coverage(fleet(ssh={"probe_timeout": probe_timeout}), [ObservedPeriod(0, 3600)], now)
    assert coverage.is_current is is_current
    assert list(coverage.split(3600, now)) == [(3600, now, is_current)]


@pytest.mark.parametrize(
    ("noticed", "look_before"),
    [
        pytest.param(2000, 1910, id="two intervals and a probe earlier"),
        pytest.param(5010, 3600, id="before an absence"),
        pytest.param(1050, None, id="none at the first look"),
    ],
)
def test_the_look_before(noticed, look_before):
    coverage = Coverage(fleet(), [ObservedPeriod(1000, 3600), ObservedPeriod(5000, 8000)], now=8000)
    assert coverage.look_before(noticed) == look_before
