"""A task that meets a bug is logged, shown and started again. The bugs are in the fakes."""

import asyncio

import pytest

from fleetwatch.model.alarm import Cause
from fleetwatch.reports.status import take_snapshot
from tests.support.virtual import MINUTE, Sky, fleet, virtual_in


class BuggySky(Sky):
    def __init__(self):
        super().__init__()
        self.bugs = {}  # by method

    def list(self, fleets):
        self._meet("list")
        return super().list(fleets)

    async def probe(self, record, fleet):
        self._meet(f"probe {record.machine.name}")
        return await super().probe(record, fleet)

    async def follow(self, record, fleet, on_trip, on_armed):
        self._meet("follow")
        await asyncio.Event().wait()

    def forget(self, machine_id):
        self._meet("forget")

    def _meet(self, method):
        if method in self.bugs:
            raise self.bugs[method]


@pytest.mark.parametrize("bug", [KeyError("x"), asyncio.CancelledError()])
@virtual_in(BuggySky)
async def test_a_lister_is_started_again(sky, bug, caplog):
    sky.add()
    async with sky.watched() as engine:
        sky.bugs["list"] = bug
        await asyncio.sleep(10 * MINUTE)
        (alarm,) = engine.alarms()
        assert (alarm.fleet, alarm.cause) == ("tiles", Cause.BUG)
        assert len(caplog.records) == 1

        sky.bugs.clear()
        sky.evict("vm0")
        await asyncio.sleep(10 * MINUTE)
        assert sky.calls == [("start", "vm0")]
        assert engine.alarms() == []


@pytest.mark.parametrize("bug", [KeyError("x"), asyncio.CancelledError()])
@virtual_in(BuggySky)
async def test_a_machine_whose_task_fails_is_not_shown_as_well(sky, bug):
    sky.add(2)
    async with sky.watched() as engine:

        async def needing_attention():
            await asyncio.sleep(5 * MINUTE)
            await engine.file_alarms()
            stored = await take_snapshot([fleet()], sky.store, sky.clock())
            return {m.record.machine.name: m.note for m in stored.machines if m.needs_attention}

        sky.bugs["probe vm0"] = bug
        ((name, note),) = (await needing_attention()).items()
        assert name == "vm0"
        assert note.startswith("not being watched")
        sky.bugs.clear()
        assert await needing_attention() == {}


@virtual_in(BuggySky)
async def test_a_task_that_never_ends_is_well_again_once_it_has_lasted(sky):
    sky.add()
    sky.tripwire, sky.bugs["follow"] = sky, KeyError("x")
    async with sky.watched() as engine:
        await asyncio.sleep(5 * MINUTE)
        assert [problem.message for problem in engine.problems()] == [
            "a bug in fleetwatch: KeyError('x')"
        ]
        sky.bugs.clear()
        await asyncio.sleep(5 * MINUTE)
        assert engine.problems() == []


@virtual_in(BuggySky)
async def test_a_bug_in_a_task_that_nothing_restarts_opens_the_fleet_anew(sky, caplog):
    sky.add(2)
    async with sky.watched() as engine:
        await asyncio.sleep(MINUTE)
        sky.bugs["forget"] = KeyError("x")
        sky.delete("vm0")
        await asyncio.sleep(10 * MINUTE)
        assert "its lease has ended" in caplog.text

        sky.bugs.clear()
        sky.evict("vm1")
        await asyncio.sleep(10 * MINUTE)
        assert sky.calls == [("start", "vm1")]
        assert engine.alarms() == []
