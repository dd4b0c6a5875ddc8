import pytest

from fleetwatch.lab import Lab, Timings


@pytest.fixture
async def lab(tmp_path, monkeypatch):
    """An empty lab with quick timings. Both SDKs find its credentials in the environment."""
    async with Lab(tmp_path / "lab", timings=Timings.quick()) as lab:
        for name, value in lab.environment.items():
            monkeypatch.setenv(name, value)
        yield lab
