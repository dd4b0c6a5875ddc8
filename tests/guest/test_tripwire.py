"""The tripwire's script under each real shell, and its debouncer. tests/ssh has it over SSH."""

import asyncio
import os
import time
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from fleetwatch.guest.tripwire import ARMED, TRIPPED, Debouncer, tripwire_script
from tests.guest.probes.guest import ECC, XID, fleet
from tests.support.fake_world import VirtualLoop
from tests.support.processes import processes_with
from tests.support.waiting import until

JOURNAL = """
case $* in *-k*) log=kernel ;; *) log=unit ;; esac
case $* in *'-n 0 -f'*) exec tail -n 0 -f "$HOME/$log" ;; *) tail -n 1 "$HOME/$log" ;; esac
"""


INTERVAL = 30


class RunningScript:
    def __init__(self, guest, process):
        self.guest, self.process, self.said = guest, process, []
        self.listening = asyncio.create_task(self._listen())

    async def _listen(self):
        async for line in self.process.stdout:
            self.said.append(line.decode().strip())

    @property
    def processes(self):
        return processes_with(f"FLEETWATCH_SYSROOT={self.guest.root}")

    async def trips_at(self, act):
        before = self.said.count(TRIPPED)
        act()
        await until(lambda: self.said.count(TRIPPED) > before)

    async def follows(self, name):
        path = self.guest.root / name
        await until(lambda: any(path in files for files in self.processes.values()))


@asynccontextmanager
async def running(guest, timeout=60, **keys):
    process = await asyncio.create_subprocess_exec(
        "sh", "-s", stdin=PIPE, stdout=PIPE, env=guest.env, cwd=guest.root
    )
    process.stdin.write(tripwire_script(fleet(**keys), timeout).encode())
    script = RunningScript(guest, process)
    try:
        await until(lambda: ARMED in script.said or script.listening.done())
        yield script
    finally:
        process.stdin.close()
        await until(lambda: not script.processes)
        await process.wait()


@pytest.mark.parametrize("source", ["journal", "dmesg -w", "dmesg"])
async def test_a_new_kernel_line_trips_it(guest, source):
    ring = '"$HOME/var/dmesg"'
    follow = f"exec tail -n +1 -f {ring}" if source == "dmesg -w" else "exit 1"
    guest.install("dmesg", f'[ "$1" != -w ] || {follow}\nexec cat {ring}')
    if source == "journal":
        guest.install("journalctl", JOURNAL)
        guest.install("dmesg", "exit 1")
        (guest.root / "kernel").symlink_to("var/dmesg")
    async with running(guest) as script:
        if source == "journal":
            await script.follows("var/dmesg")
        await script.trips_at(lambda: guest.log_kernel(XID.format(79)))


async def test_files_are_followed_as_they_appear_grow_and_rotate(guest):
    log = "my logs/job 1.log"
    pattern = [
        {"name": "nan", "match": "loss is (nan|inf)"},
        {"name": "no", "match": "[[:nope:]]x"},
    ]
    async with running(guest, logs="~/my logs/*.log", kernel_log=False, pattern=pattern) as script:
        await until(lambda: any(name == "sleep" for name, _ in script.processes))  # it has looked
        await script.trips_at(lambda: guest.append(log, ECC))
        await script.follows(log)
        await script.trips_at(lambda: guest.append(log, "loss is nan\r"))
        (guest.root / log).rename(guest.root / "rotated")
        await script.trips_at(lambda: guest.append(log, ECC))


async def test_a_unit_is_followed(guest):
    guest.install("journalctl", JOURNAL)
    guest.append("unit", ECC)
    async with running(guest, log_units="worker", kernel_log=False) as script:
        await script.follows("unit")
        await script.trips_at(lambda: guest.append("unit", ECC))


async def test_old_and_harmless_lines_pass_and_silence_from_us_ends_it(guest):
    guest.log_kernel(*[XID.format(79)] * 50)
    for name in ("logs/a.log", "archive/b.log"):
        guest.append(name, ECC)
    os.utime(guest.root / "archive/b.log", (1e9, 1e9))
    async with running(guest, timeout=3, logs="~/logs/*.log") as script:
        await script.follows("logs/a.log")
        guest.log_kernel("eth0: link up", "NVRM: GPU 0000:19:00.0: RmInitAdapter failed! (0x26)")
        guest.append("logs/a.log", "step 2\n")
        (guest.root / "logs/a.log").rename(guest.root / "logs/renamed.log")
        (guest.root / "archive/b.log").rename(guest.root / "logs/b.log")
        await until(lambda: not script.processes)  # with its standard input still open
    assert script.said == [ARMED]


async def test_a_flood_trips_it_once_a_second(guest):
    guest.install("journalctl", f"case $* in *-f*) exec yes '{XID.format(13)}' ;; esac; echo a")
    began = time.monotonic()
    async with running(guest) as script:
        await until(lambda: script.said.count(TRIPPED) >= 2)
    assert script.said.count(TRIPPED) <= 2 + time.monotonic() - began


async def test_it_ends_unarmed_if_it_may_read_nothing(guest):
    guest.install("dmesg", "exit 1")
    async with running(guest, log_units="worker") as script:
        await script.listening
    assert script.said == []


def on_the_virtual_clock(scenario):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(scenario())


def test_probes_that_trip_it_themselves_back_off_to_the_interval():
    async def scenario():
        loop, probes = asyncio.get_running_loop(), []

        def probe():
            probes.append(loop.time())
            loop.call_later(4, debouncer.trip)

        debouncer = Debouncer(probe, INTERVAL, echo=30)
        debouncer.trip()
        await asyncio.sleep(600)
        return probes

    assert len([at for at in on_the_virtual_clock(scenario) if at > 60]) <= 540 / INTERVAL + 1


def test_a_trip_after_a_quiet_spell_is_passed_on_at_once():
    async def scenario():
        loop, probes = asyncio.get_running_loop(), []
        debouncer = Debouncer(lambda: probes.append(loop.time()), 3600, echo=30)
        for pause in [1] * 20 + [120]:
            await asyncio.sleep(pause)
            debouncer.trip()
        tripped_at = loop.time()
        await asyncio.sleep(1)
        return probes[-1] - tripped_at

    assert 0 <= on_the_virtual_clock(scenario) < 0.1


async def test_a_readable_journal_with_no_kernel_line_is_followed(guest):
    guest.install("dmesg", "exit 1")
    guest.install("journalctl", JOURNAL)
    guest.write("kernel", "")
    guest.write("unit", "Started.\n")
    async with running(guest) as script:
        await script.follows("kernel")
        await script.trips_at(lambda: guest.append("kernel", XID.format(79) + "\n"))
