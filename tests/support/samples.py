"""Small outputs that we wrote from the formats, for a clone that has no captures."""

from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "guest/samples"


def sample(name):
    return (SAMPLES / name).read_text()
