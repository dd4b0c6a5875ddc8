"""The fleet has an interval and a probe timeout of 30 s, unless a test gives others."""

import pytest

from fleetwatch.model.fleet_record import ObservedPeriod, Watcher
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.times import Period
from tests.support.fake_world import fleet


def runs(*watchers):
    """Runs of 10 s, 10 minutes apart."""
    return [ObservedPeriod(600 * n, 600 * n + 10, watcher) for n, watcher in enumerate(watchers)]


@pytest.mark.parametrize(
    ("watchers", "unwatched"),
    [
        ((Watcher.DAEMON, Watcher.DAEMON), [(10, 600)]),
        ((Watcher.COMMAND, Watcher.COMMAND), [(10, 600)]),
        ((Watcher.SWEEP, Watcher.DAEMON, Watcher.SWEEP), [(10, 600), (610, 1200)]),
        ((None, Watcher.DAEMON), [(10, 600)]),
        ((None, Watcher.SWEEP), []),
    ],
)
def test_only_the_time_from_one_sweep_to_the_next_is_estimated(watchers, unwatched):
    periods = runs(*watchers)
    pieces = Coverage(fleet(), periods, periods[-1].ended).split(0, periods[-1].ended)
    assert [(start, end) for start, end, is_known in pieces if not is_known] == unwatched


def test_a_command_does_not_break_a_schedule_of_sweeps():
    first, *rest = runs(*[Watcher.SWEEP] * 3)
    coverage = Coverage(fleet(), [first, ObservedPeriod(200, 205, Watcher.COMMAND), *rest], 1500)
    assert list(coverage.split(0, 1500)) == [(0, 1500, True)]


@pytest.mark.parametrize("watcher", [Watcher.SWEEP, pytest.param(None, id="an early release's")])
def test_the_time_between_sweeps_is_estimated_but_clears_no_machine(watcher):
    coverage = Coverage(fleet(), runs(watcher, watcher, watcher), now=1210)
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
