"""A reload makes a new engine. At 10,000 machines there is no room for two."""

import signal

import pytest

from benchmarks.figures import until
from benchmarks.rig import open_rig
from fleetwatch.lab import Timings

pytestmark = pytest.mark.slow

COUNTING_ENGINES = """
import gc, signal
from fleetwatch.cli import main

def count(*_):
    names = [type(thing).__name__ for thing in gc.get_objects()]
    print("alive:", names.count("Engine"), names.count("SSHClientConnection"), flush=True)

signal.signal(signal.SIGUSR1, count)
main()
"""


async def test_a_reload_frees_the_old_engine_and_its_connections():
    async with open_rig(Timings.quick(), seed=0) as rig:
        await rig.lab.add("a")
        rig.configure()
        await rig.start(("-c", COUNTING_ENGINES))
        for rounds, number in enumerate((signal.SIGHUP, signal.SIGHUP, signal.SIGUSR1), 1):
            await until(lambda n=rounds: rig.out.read_text().count("round done") == n, "a round")
            rig.daemon.send_signal(number)
        await until(lambda: "alive:" in rig.out.read_text(), "the count")
        assert "alive: 1 1\n" in rig.out.read_text()
