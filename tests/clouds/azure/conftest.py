import pytest


@pytest.fixture
def lab(lab):
    """Its Activity Log has no lag, and it throttles nothing, since tests poll fast."""
    lab.timings.activity_log_lag, lab.throttling = 0, False
    return lab
