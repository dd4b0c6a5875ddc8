import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetwatch.model.events import timestamp
from fleetwatch.reports.times import (
    BadTime,
    TimeFormatter,
    local_timestamp,
    parse_period,
    seconds_of,
)
from fleetwatch.util.text import precise_duration

NOW = seconds_of("2026-07-15T15:30:00Z")  # a Wednesday, 16:30 in London


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("now", "07-15T15:30:00"),
        ("14:02", "07-15T13:02:00"),
        (" 14:02:11 ", "07-15T13:02:11"),
        ("17:00", "07-14T16:00:00"),
        ("3pm", "07-15T14:00:00"),
        ("3:05 P.M.", "07-15T14:05:00"),
        ("12am", "07-14T23:00:00"),
        ("yesterday noon", "07-14T11:00:00"),
        ("Yesterday at 14:02", "07-14T13:02:00"),
        ("3pm yesterday", "07-14T14:00:00"),
        ("2h ago", "07-15T13:30:00"),
        ("1 hour 30 mins ago", "07-15T14:00:00"),
        ("an hour ago", "07-15T14:30:00"),
        ("7d", "07-08T15:30:00"),
        ("mon 9am", "07-13T08:00:00"),
        ("wednesday 17:00", "07-08T16:00:00"),
        ("last wed", "07-07T23:00:00"),
        ("2026-01-05 14:02", "01-05T14:02:00"),
        ("2026-07-01T14:02:11.250Z", "07-01T14:02:11.250"),
        ("2026-07-01T14:02:11-0700", "07-01T21:02:11"),
        ("2026-07-01 14:02 +05:30", "07-01T08:32:00"),
        ("14:02 UTC+2", "07-15T12:02:00"),
        ("14:02 utc", "07-15T14:02:00"),
        ("14:02 BST", "07-15T13:02:00"),
        ("9am America/New_York", "07-15T13:00:00"),
        ("July 3rd, 14:02", "07-03T13:02:00"),
        ("Wed Jul  1 14:02:11 UTC 2026", "07-01T14:02:11"),
        ("Wed, 01 Jul 2026 14:02:11 +0000", "07-01T14:02:11"),
        ("14:02:11 BST on Tue 14 Jul", "07-14T13:02:11"),
        ("1782914531", "07-01T14:02:11"),
        ("1782914531000", "07-01T14:02:11"),
    ],
)
def test_a_time_is_read_as_it_was_meant(typed, utc):
    assert timestamp(parse_period(typed, NOW).start).startswith(f"2026-{utc}")


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("01/02/2026 14:02", "day first or month first"),
        ("14", "several things"),
        ("20260701", "several things"),
        ("14:02 CST", "not unique"),
        ("14:02 Mars/Olympus", "no known zone"),
        ("2025-10-26 01:30", "came twice"),
        ("2026-03-29 01:30", "was skipped"),
        ("Mon 14 Jul 2026", "does not fit"),
        ("14:02+01:00 Asia/Tokyo", "two zones"),
        ("9999999 weeks ago", "out of range"),
        *((typed, "is not a time") for typed in ("", "25:00", "13pm", "soon", "2 months ago")),
        *((typed, "is not a time") for typed in ("2026-02-30", "14:02 15:03", "14:2", "utc")),
    ],
)
def test_what_is_unclear_is_refused(typed, complaint):
    with pytest.raises(BadTime, match=complaint):
        parse_period(typed, NOW)


def test_a_time_covers_its_last_unit():
    for typed, seconds in {"14:02": 60, "14:02:11": 1, "2026-03-29": 23 * 3600, "2h": 0}.items():
        period = parse_period(typed, NOW)
        assert round(period.end - period.start) == seconds
    assert timestamp(parse_period("24 Dec", NOW).start) == "2025-12-24T00:00:00.000Z"


@pytest.mark.parametrize("name", ["Europe/London", "America/Chicago", "Asia/Kathmandu"])
def test_a_time_that_we_print_can_be_typed_back(zone, name):
    zone(name)
    for ago in (60, 86400, 200 * 86400, 400 * 86400):
        for printed in (local_timestamp(NOW - ago), TimeFormatter(NOW)(NOW - ago)):
            assert parse_period(printed, NOW).start == NOW - ago


@given(st.text("0123456789:+-/., TZapmhdgo@", max_size=24))
def test_nothing_typed_crashes_it(typed):
    try:
        period = parse_period(typed, NOW)
    except BadTime:
        return
    assert period.start <= period.end


def test_a_precise_duration_has_two_units_at_most():
    said = [precise_duration(seconds) for seconds in (9, 200, 3600, 17880, 90000)]
    assert said == ["9 s", "3 min 20 s", "1 h", "4 h 58 min", "1 d 1 h"]
