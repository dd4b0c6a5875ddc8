"""Recorded outputs of real clouds and cards. Their licences keep them out of this repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPTURES = Path(os.environ.get("FLEETWATCH_CAPTURES", ROOT.parent / "shared" / "captures"))


@pytest.fixture
def captures():
    if not CAPTURES.is_dir():
        pytest.skip("no folder of recorded outputs; name one in FLEETWATCH_CAPTURES")
    return CAPTURES
