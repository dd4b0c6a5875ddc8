"""Each guide is run from its Markdown. With `-s`, the tests print the output to paste into it."""

from pathlib import Path

import pytest

from tests.guides.reader import Reader, is_shown
from tests.support.slurm import open_cluster


@pytest.fixture
async def reader(fleetwatch, monkeypatch):
    reader = Reader(fleetwatch, monkeypatch)
    yield reader
    await reader.close()


async def follow(reader, guide):
    """Every other guide begins where the first day has written its config."""
    await reader.follow("first-day.md", up_to="## 3.")
    reader.skipped.clear()
    await reader.follow(guide)


@pytest.mark.slow
async def test_the_first_day(reader):
    await reader.follow("first-day.md")


@pytest.mark.slow
async def test_queue_workers(reader):
    await follow(reader, "queue-workers.md")


@pytest.mark.slow
async def test_a_training_job(reader):
    await follow(reader, "training-job.md")


@pytest.mark.slow
async def test_a_slurm_cluster(reader):
    async with open_cluster():  # for what Slurm needs of this host; the guide starts the daemons
        try:
            await follow(reader, "slurm.md")
        finally:
            await reader.close()


@pytest.mark.slow
async def test_a_service_as_far_as_it_goes_without_systemd(reader):
    await follow(reader, "service.md")
    story = (Path(__file__).parents[1] / "systemd/booted/story").read_text()
    story = story.replace("$config", "/etc/fleetwatch/config.toml")
    left_to_the_story = [command for command in reader.skipped if "pip install" not in command]
    assert len(left_to_the_story) >= 5
    assert [command for command in left_to_the_story if command not in story] == []


@pytest.mark.parametrize(
    ("shown", "matches"),
    [
        ("14:02:11  a10-01 is fit after 8 s.\n4 machines", True),
        ("a10-01 ... after\n...\n4 machines", True),
        ("a10-02 is fit", False),
        ("3 machines", False),
        ("4 machines\na10-01 is fit", False),
    ],
)
def test_only_times_may_differ_from_what_a_guide_shows(shown, matches):
    assert is_shown(shown, "09:00:00 a10-01 is fit after 1 min 2 s.\n4 machines\n") is matches
