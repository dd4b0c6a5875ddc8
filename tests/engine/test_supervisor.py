"""A task that meets a bug is logged, shown and started again. The bugs are in the fakes."""

import asyncio

import pytest

from fleetwatch.model.alarms import AlarmCause
from fleetwatch.reports.status import take_snapshot
from tests.support.fake_world import MINUTE, FakeWorld, fleet, in_world


class BuggyWorld(FakeWorld):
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
@in_world(BuggyWorld)
async def test_the_listing_task_is_started_again(world, bug, caplog):
    world.add()
    async with world.running_engine() as engine:
        world.bugs["list"] = bug
        await asyncio.sleep(10 * MINUTE)
        (alarm,) = engine.alarms()
        assert (alarm.fleet, alarm.cause) == ("tiles", AlarmCause.BUG)
        assert len(caplog.records) == 1

        world.bugs.clear()
        world.evict("vm0")
        await asyncio.sleep(10 * MINUTE)
        assert world.calls == [("start", "vm0")]
        assert engine.alarms() == []


@pytest.mark.parametrize("bug", [KeyError("x"), asyncio.CancelledError()])
@in_world(BuggyWorld)
async def test_a_machine_whose_task_fails_is_not_shown_as_well(world, bug):
    world.add(2)
    async with world.running_engine() as engine:

        async def needing_attention():
            await asyncio.sleep(5 * MINUTE)
            await engine.store_alarms()
            stored = await take_snapshot([fleet()], world.store, world.clock())
            return {m.record.machine.name: m.note for m in stored.machines if m.needs_attention}

        world.bugs["probe vm0"] = bug
        ((name, note),) = (await needing_attention()).items()
        assert name == "vm0"
        assert note.startswith("not being watched")
        world.bugs.clear()
        assert await needing_attention() == {}


@in_world(BuggyWorld)
async def test_a_task_that_never_ends_is_well_again_once_it_has_lasted(world):
    world.add()
    world.tripwire, world.bugs["follow"] = world, KeyError("x")
    async with world.running_engine() as engine:
        await asyncio.sleep(5 * MINUTE)
        assert [problem.message for problem in engine.problems()] == [
            "a bug in fleetwatch: KeyError('x')"
        ]
        world.bugs.clear()
        await asyncio.sleep(5 * MINUTE)
        assert engine.problems() == []


@in_world(BuggyWorld)
async def test_a_bug_in_a_task_that_nothing_restarts_opens_the_fleet_anew(world, caplog):
    world.add(2)
    async with world.running_engine() as engine:
        await asyncio.sleep(MINUTE)
        world.bugs["forget"] = KeyError("x")
        world.delete("vm0")
        await asyncio.sleep(10 * MINUTE)
        assert "its lease has ended" in caplog.text

        world.bugs.clear()
        world.evict("vm1")
        await asyncio.sleep(10 * MINUTE)
        assert world.calls == [("start", "vm1")]
        assert engine.alarms() == []
