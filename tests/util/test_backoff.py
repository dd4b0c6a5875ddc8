import time
from email.utils import formatdate

import pytest

from fleetwatch.util.backoff import parse_retry_after


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), (" 0.5 ", 0.5), ("0", 0), ("Thu, 01 Jan 1970 00:00:00 GMT", 0)],
)
def test_a_number_or_a_past_date(header, seconds):
    assert parse_retry_after(header) == seconds


def test_a_date_to_come():
    header = formatdate(time.time() + 600, usegmt=True)
    assert parse_retry_after(header) == pytest.approx(600, abs=30)


@pytest.mark.parametrize("header", [None, "", "soon", "-1", "nan", "inf", "1 Jan 99999 00:00"])
def test_anything_else_asks_for_no_wait(header):
    assert parse_retry_after(header) is None
