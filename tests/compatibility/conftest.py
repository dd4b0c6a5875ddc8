from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).with_name("releases").glob("*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote for a release."""
    return request.param
