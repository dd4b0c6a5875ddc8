"""When there is more to do than the core or the cloud allows, the most useful work goes first."""

import asyncio
from asyncio import sleep
from collections import Counter
from dataclasses import replace

import pytest

from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.orders import OrderKind
from tests.support.fake_world import BAD, HOUR, IN_USE, MINUTE, FakeWorld, in_world, now


class CrowdedWorld(FakeWorld):
    """It takes one start a second, and five first logins."""

    def __init__(self):
        super().__init__()
        self.probes = Counter()
        self.reading = self.most_reading = 0
        self.longest_wait = 0  # of a start, for the rate limit
        self._logins, self._starts = asyncio.Lock(), asyncio.Lock()

    async def probe(self, record, fleet):
        if record.machine.name not in self.probes:
            async with self._logins:
                await sleep(0.2)
        self.probes[record.machine.name] += 1
        return await super().probe(record, fleet)

    async def get(self, machine):
        self.reading += 1
        self.most_reading = max(self.most_reading, self.reading)
        try:
            return await super().get(machine)
        finally:
            self.reading -= 1

    async def before_effect(self, call, machine):
        if call is Action.START:
            began = now()
            async with self._starts:
                await sleep(1)
            self.longest_wait = max(self.longest_wait, now() - began)


class WorldShortOfReads(CrowdedWorld):
    """It also takes only three reads a second, which is as many for each start as Azure does."""

    def __init__(self):
        super().__init__()
        self._reads = asyncio.Lock()

    async def _wait_to_read(self):
        async with self._reads:
            await sleep(1 / 3)

    async def get(self, machine):
        await self._wait_to_read()
        return await super().get(machine)

    async def poll(self, token):
        await self._wait_to_read()
        return await super().poll(token)


async def evict_many(world, names):
    world.record_lag = 0
    for name in names:
        world.evict(name)
    while not world.called(Action.START):
        await sleep(0.5)


@in_world(CrowdedWorld)
async def test_routine_probes_wait_while_many_machines_have_not_had_their_first(world):
    world.add(350)
    async with world.running_engine(settle=False, interval="5s"):
        await sleep(18)
        assert len(world.probes) > 80
        assert max(world.probes.values()) == 1
        await sleep(10)
        assert world.probes["vm0"] > 1


@in_world(CrowdedWorld)
async def test_routine_probes_slow_down_but_go_on_while_many_machines_wait_for_a_start(world):
    world.add(551)
    async with world.running_engine():
        await sleep(MINUTE)
        await evict_many(world, list(world.vms)[1:])
        before = world.probes["vm0"]
        await sleep(4 * MINUTE)
        assert 1 <= world.probes["vm0"] - before <= 2


@pytest.mark.parametrize("starting_for", [0, 35])
@in_world(FakeWorld)
async def test_one_listing_finds_all_that_their_cloud_has_started_again(world, starting_for):
    world.add(250, started_at=now() - HOUR)
    async with world.running_engine(mode="observe"):
        for name in world.vms:
            world.evict(name)
        await sleep(MINUTE)
        for vm in world.vms.values():
            vm.set(power=Power.STARTING, started_at=now())
        await sleep(starting_for)
        for name in world.vms:
            world.switch_on(name)
        await sleep(35)
    assert len(world.events_named("machine.started")) == 250


@in_world(CrowdedWorld)
async def test_many_starts_go_as_fast_as_the_cloud_takes_them_on_recent_evidence(world):
    world.add(80)
    async with world.running_engine():
        await evict_many(world, world.vms)
        await sleep(82)
    assert sorted(world.called(Action.START)) == sorted(world.vms)
    assert world.longest_wait < 25


@in_world(WorldShortOfReads)
async def test_following_slow_starts_leaves_enough_reads_for_the_next(world):
    world.add(240)
    world.start_takes = 90
    async with world.running_engine():
        await evict_many(world, world.vms)
        await sleep(260)
        assert len(world.called(Action.START)) == 240
        await sleep(5 * MINUTE)
    assert sorted(world.called(Action.START)) == sorted(world.vms)
    assert len(world.events_named("action.succeeded")) == 240


@in_world(CrowdedWorld)
async def test_a_start_that_fails_is_noticed_while_others_still_wait(world):
    world.add(200)
    world.capacity, world.start_takes = False, 0
    async with world.running_engine():
        await evict_many(world, world.vms)
        await sleep(150)
        assert len(world.called(Action.START)) < 200
        assert world.events_named("action.failed")[0]["code"] == "capacity"


@in_world(CrowdedWorld)
async def test_no_working_machine_is_moved_while_the_outcome_of_many_starts_is_unknown(world):
    world.add(199)
    vm = world.add(gpu=replace(BAD, **IN_USE))
    async with world.running_engine():
        world.capacity, world.start_takes = False, 5
        await evict_many(world, list(world.vms)[:-1])
        await sleep(6)
        vm.gpu = BAD  # its work has ended, so it could be moved
        await sleep(3 * MINUTE)
    assert vm.power is Power.RUNNING
    assert world.block_codes("vm199")[-1] == "capacity"


@in_world(CrowdedWorld)
async def test_a_start_that_we_owe_does_not_queue_behind_evicted_machines(world):
    world.add(121)
    world.stop_takes = 5
    async with world.running_engine():
        await evict_many(world, list(world.vms)[1:])
        await world.order(OrderKind.MOVE, "vm0")
        await sleep(MINUTE)
        assert "vm0" in world.called(Action.START)
        assert len(world.called(Action.START)) < 70


@in_world(CrowdedWorld)
async def test_machines_that_no_longer_need_their_turn_pass_it_on(world):
    world.add(80)
    async with world.running_engine():
        await evict_many(world, world.vms)
        for number in range(25, 50):
            world.delete(f"vm{number}")
        for number in range(50, 75):
            world.switch_on(f"vm{number}")
        await sleep(2 * MINUTE)
    assert {vm.power for vm in world.vms.values()} == {Power.RUNNING}


@in_world(CrowdedWorld)
async def test_many_machines_that_fall_silent_at_once_are_left_to_the_listing(world):
    world.add(80)
    async with world.running_engine(restart="never") as engine:
        for name in world.vms:
            world.evict(name)
        await sleep(MINUTE)
        assert {record.machine.power for record in engine.records()} == {Power.STOPPED}
    assert world.most_reading <= 32


@in_world(CrowdedWorld)
async def test_a_persons_up_does_not_queue_behind_evicted_machines(world):
    world.add(121)
    async with world.running_engine():
        await world.order(OrderKind.DOWN, "vm0")
        await sleep(5 * MINUTE)
        await evict_many(world, list(world.vms)[1:])
        await sleep(20)
        await world.order(OrderKind.UP, "vm0")
        await sleep(30)
        assert "vm0" in world.called(Action.START)
        assert len(world.called(Action.START)) < 70


@in_world(CrowdedWorld)
async def test_a_persons_up_does_not_wait_for_hooks_that_hang(world):
    world.add(31)
    world.record_lag = 0
    world.hook_statuses[Hook.RESTART_IF] = None
    async with world.running_engine(restart_if="x"):
        await world.order(OrderKind.DOWN, "vm0")
        await sleep(5 * MINUTE)
        for name in list(world.vms)[1:]:
            world.evict(name)
        await sleep(MINUTE + 10)
        await world.order(OrderKind.UP, "vm0")
        await sleep(10)
        assert world.called(Action.START) == ["vm0"]


@in_world(CrowdedWorld)
async def test_up_for_a_whole_fleet_goes_as_fast_as_the_cloud_takes_it(world):
    world.add(60)
    async with world.running_engine():
        await world.order(OrderKind.DOWN)
        await sleep(5 * MINUTE)
        await world.order(OrderKind.UP)
        await sleep(70)
    assert sorted(world.called(Action.START)) == sorted(world.vms)
    assert world.longest_wait < 25
