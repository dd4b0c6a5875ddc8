"""The tripwire's script under each real shell. tests/ssh has it over SSH."""

import asyncio
import os
import time
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from fleetwatch.guest.tripwire import ARMED, TRIPPED, tripwire_script
from tests.guest.probes.guest import ECC, XID, fleet
from tests.support.processes import processes_with
from tests.support.waiting import until

JOURNAL = """
case $* in *-k*) log=kernel ;; *) log=unit ;; esac
case $* in *'-n 0 -f'*) exec tail -n 0 -f "$HOME/$log" ;; *) tail -n 1 "$HOME/$log" ;; esac
"""


class Wire:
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
async def laid(guest, patience=60, **keys):
    process = await asyncio.create_subprocess_exec(
        "sh", "-s", stdin=PIPE, stdout=PIPE, env=guest.env, cwd=guest.root
    )
    process.stdin.write(tripwire_script(fleet(**keys), patience).encode())
    wire = Wire(guest, process)
    try:
        await until(lambda: ARMED in wire.said or wire.listening.done())
        yield wire
    finally:
        process.stdin.close()
        await until(lambda: not wire.processes)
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
    async with laid(guest) as wire:
        if source == "journal":
            await wire.follows("var/dmesg")
        await wire.trips_at(lambda: guest.log_kernel(XID.format(79)))


async def test_files_are_followed_as_they_appear_grow_and_rotate(guest):
    log = "my logs/job 1.log"
    pattern = [
        {"name": "nan", "match": "loss is (nan|inf)"},
        {"name": "no", "match": "[[:nope:]]x"},
    ]
    async with laid(guest, logs="~/my logs/*.log", kernel_log=False, pattern=pattern) as wire:
        await until(lambda: any(name == "sleep" for name, _ in wire.processes))  # it has looked
        await wire.trips_at(lambda: guest.append(log, ECC))
        await wire.follows(log)
        await wire.trips_at(lambda: guest.append(log, "loss is nan\r"))
        (guest.root / log).rename(guest.root / "rotated")
        await wire.trips_at(lambda: guest.append(log, ECC))


async def test_a_unit_is_followed(guest):
    guest.install("journalctl", JOURNAL)
    guest.append("unit", ECC)
    async with laid(guest, log_units="worker", kernel_log=False) as wire:
        await wire.follows("unit")
        await wire.trips_at(lambda: guest.append("unit", ECC))


async def test_old_and_harmless_lines_pass_and_silence_from_us_ends_it(guest):
    guest.log_kernel(*[XID.format(79)] * 50)
    for name in ("logs/a.log", "archive/b.log"):
        guest.append(name, ECC)
    os.utime(guest.root / "archive/b.log", (1e9, 1e9))
    async with laid(guest, patience=3, logs="~/logs/*.log") as wire:
        await wire.follows("logs/a.log")
        guest.log_kernel("eth0: link up", "NVRM: GPU 0000:19:00.0: RmInitAdapter failed! (0x26)")
        guest.append("logs/a.log", "step 2\n")
        (guest.root / "logs/a.log").rename(guest.root / "logs/renamed.log")
        (guest.root / "archive/b.log").rename(guest.root / "logs/b.log")
        await until(lambda: not wire.processes)  # with its standard input still open
    assert wire.said == [ARMED]


async def test_a_flood_trips_it_once_a_second(guest):
    guest.install("journalctl", f"case $* in *-f*) exec yes '{XID.format(13)}' ;; esac; echo a")
    began = time.monotonic()
    async with laid(guest) as wire:
        await until(lambda: wire.said.count(TRIPPED) >= 2)
    assert wire.said.count(TRIPPED) <= 2 + time.monotonic() - began


async def test_it_ends_unarmed_if_it_may_read_nothing(guest):
    guest.install("dmesg", "exit 1")
    async with laid(guest, log_units="worker") as wire:
        await wire.listening
    assert wire.said == []
