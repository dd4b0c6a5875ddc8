"""Record a release for later code to be tested against. Run it on the release's commit:

    .venv/bin/python -m pytest tests/compatibility/record.py

Commit the new folder under releases/, and never edit it by hand.
"""

import signal
from pathlib import Path

import pytest

from fleetwatch import __version__
from tests.compatibility import interface, outputs, state
from tests.compatibility.night import Night, Webhook

FOLDER = Path(__file__).with_name("releases") / __version__


@pytest.fixture(scope="module", autouse=True)
def _new_folder():
    if FOLDER.exists():
        pytest.exit(f"{__version__} is recorded already. Raise the version first.", returncode=2)
    FOLDER.mkdir(parents=True)


async def test_record_the_interface(lab):
    controls = await interface.lab_controls(lab, only_offered=True)
    lines = sorted(interface.commands() | interface.config_keys() | controls)
    (FOLDER / "interface.txt").write_text("".join(f"{line}\n" for line in lines))


async def test_record_the_outputs(lab, fleetwatch, postgres_url):
    async with Webhook().served() as webhook:
        night = Night(lab, fleetwatch, webhook)
        await night.play()
        types = await outputs.collect(night, postgres_url)
    (FOLDER / "outputs.txt").write_text(outputs.dumps(types))


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_record_the_state(lab, fleetwatch, postgres_url, store):
    async with Webhook().served() as webhook:
        night = Night(lab, fleetwatch, webhook, postgres_url if store == "postgres" else None)
        await night.play()
        night.daemon.send(signal.SIGSTOP)  # so that the order is left in the store, untaken
        await fleetwatch("down", "ordered", "--timeout", "1s")
        await night.kill()
        assert state.select(night, "SELECT count(*) FROM orders") == [(1,)]
        state.save(night, FOLDER)
