"""A tripwire hastens a probe or a read, and changes no decision."""

from asyncio import create_task, gather, sleep
from collections import Counter

import pytest

from fleetwatch.model.health import Symptom, TripwireEnd
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import BAD, HOUR, MINUTE, FakeWorld, in_world, now

XID = Symptom("xid.79", "it fell off the bus")
JOB_LINE = Symptom("job.ecc", "a job met an ECC error", {"line": "uncorrectable ECC error"})


class WorldWithTripwire(FakeWorld):
    def __init__(self):
        super().__init__()
        self.tripwire = self
        self.can_follow = True
        self.follows, self.probes = [], []
        self.reads = 0

    async def get(self, machine):
        self.reads += 1
        return await super().get(machine)

    async def follow(self, record, fleet, on_trip, on_armed):
        self.follows.append(now())
        vm = self.vms[record.machine.name]
        boot, read = vm.boots, len(vm.log)
        while self.can_follow and vm.power is Power.RUNNING and vm.boots == boot and not vm.silent:
            if len(vm.log) > read:
                read = len(vm.log)
                on_trip()
            await sleep(0.2)
        return TripwireEnd.DROPPED if self.can_follow else TripwireEnd.UNAVAILABLE

    async def probe(self, record, fleet):
        self.probes.append((now(), record.machine.name))
        return await super().probe(record, fleet)


with_tripwire = in_world(WorldWithTripwire)


@with_tripwire
async def test_a_line_is_acted_on_at_once_in_every_boot(world):
    vm = world.add()
    async with world.running_engine(interval="10m"):
        for moves in (1, 2):
            await sleep(3 * MINUTE)
            vm.log.append(XID)
            await sleep(1.5)
            assert world.calls.count(("stop", "vm0")) == moves


@pytest.mark.parametrize("apart", [0, 0.7, 1.5, 5])
@with_tripwire
async def test_a_second_and_a_third_machine_with_one_fault_are_stopped_within_2_s(world, apart):
    world.add(43)
    async with world.running_engine():
        await sleep(10)
        checks = []
        for name in ("vm3", "vm20", "vm42"):
            world.vms[name].log.append(XID)
            checks.append(create_task(is_stopped_within(world, name, 2)))
            await sleep(apart)
        assert await gather(*checks) == [True] * 3


async def is_stopped_within(world, name, seconds):
    await sleep(seconds)
    return name in world.called("stop")


@with_tripwire
async def test_a_storm_that_spreads_more_slowly_than_a_probe_gets_three_repairs_at_most(world):
    world.add(20)
    async with world.running_engine():
        await sleep(10)
        for vm in world.vms.values():
            vm.log.append(XID)
            await sleep(3)
    assert (len(world.called("stop")), len(world.events_named("fleet.storm"))) == (3, 1)


@pytest.mark.parametrize("machines", [43, 250])
@with_tripwire
async def test_probing_the_peers_finds_a_storm_that_trips_only_two_of_them(world, machines):
    world.add(machines)
    async with world.running_engine():
        await sleep(10)
        for vm in world.vms.values():
            vm.symptoms = (XID,)
        for name in ("vm3", "vm20"):
            world.vms[name].log.append(XID)
        await sleep(35)
    assert len(world.called("stop")) == len(world.events_named("fleet.storm")) == 1


@with_tripwire
async def test_a_storm_in_the_end_of_the_listing_is_found_too(world):
    world.add(100)
    async with world.running_engine(interval="10m"):
        await sleep(10)
        for vm in list(world.vms.values())[50:]:
            vm.symptoms = (XID,)
        for name in ("vm3", "vm20"):
            world.vms[name].log.append(XID)
        await sleep(10)
    assert len(world.called("stop")) == 1


@pytest.mark.parametrize(
    ("line", "faulty", "probed"), [(XID, 2, (15, 16)), (XID, 4, (39,)), (JOB_LINE, 1, (42,))]
)
@with_tripwire
async def test_only_a_rare_fault_is_compared_with_a_sample_of_the_peers(
    world, line, faulty, probed
):
    world.add(43)
    async with world.running_engine(interval="10h", rules={"job.ecc": "move"}):
        await sleep(10)
        world.probes.clear()
        broken = list(world.vms)[:faulty]
        for name in broken:
            world.vms[name].log.append(line)
        await sleep(5)
    assert len({name for _, name in world.probes}.difference(broken)) in probed


@with_tripwire
async def test_no_peer_is_probed_for_a_jobs_line_if_the_cards_already_call_for_a_move(world):
    vm = world.add(43)
    async with world.running_engine(interval="10h"):
        await sleep(10)
        world.probes.clear()
        vm.log += [JOB_LINE, XID]
        await sleep(5)
    assert world.called("stop") == ["vm42"]
    assert {name for _, name in world.probes} == {"vm42"}


@with_tripwire
async def test_a_dropped_connection_finds_an_eviction_before_the_next_listing(world):
    vm = world.add()
    async with world.running_engine(interval="10m"):
        await sleep(5)
        vm.silent = True
        await sleep(2)
        world.evict("vm0")
        await sleep(5)
        assert world.calls == [("start", "vm0")]


@with_tripwire
async def test_drops_do_not_get_round_the_wait_for_the_audit_log(world):
    world.add(6)
    async with world.running_engine(interval="10m"):
        await sleep(5)
        for name in world.vms:
            world.switch_off(name)
        await sleep(HOUR)
    assert world.calls == []


@with_tripwire
async def test_polling_finds_the_fault_where_nothing_can_be_followed(world):
    vm = world.add()
    world.can_follow = False
    async with world.running_engine():
        await sleep(HOUR)
        assert len(world.follows) < 20
        vm.log.append(XID)
        await sleep(32)
        assert world.calls == [("stop", "vm0")]


@with_tripwire
async def test_the_first_round_goes_at_once_and_later_ones_are_spread(world):
    world.add(60)
    world.can_follow, began = False, now()
    async with world.running_engine():
        assert len([at for at, _ in world.probes if at < began + 1]) == 60
        await sleep(2 * MINUTE)
        world.probes.clear()
        await sleep(30)
    assert sorted(name for _, name in world.probes) == sorted(world.vms)
    assert max(Counter(int(at) // 3 for at, _ in world.probes).values()) <= 15


def evict_as_ec2_does(world, name):
    """Only the cloud can start it again."""
    world.record_lag = 0
    world.evict(name)
    stop = StopRecord(StopCause.EVICTED, "no capacity")
    world.vms[name].set(stop=stop, owner="EC2", can=frozenset({Action.REBOOT}))


@with_tripwire
async def test_a_machine_that_its_cloud_starts_again_is_met_before_the_next_listing(world):
    vm = world.add()
    as_before = {"stop": None, "owner": "", "can": vm.machine.can}
    async with world.running_engine(interval="10m"):
        await sleep(5)
        evict_as_ec2_does(world, "vm0")
        await sleep(HOUR + MINUTE)
        vm.next_gpus.append(BAD)
        vm.set(**as_before)
        world.switch_on("vm0")
        await sleep(world.boot_takes + 2)
        assert world.calls == [("stop", "vm0")]


@with_tripwire
async def test_reads_of_machines_that_await_their_cloud_do_not_grow_with_their_number(world):
    world.add(100)
    for name in world.vms:
        evict_as_ec2_does(world, name)
    async with world.running_engine():
        await sleep(MINUTE)
        world.reads = 0
        await sleep(MINUTE)
    assert 0 < world.reads <= 100
