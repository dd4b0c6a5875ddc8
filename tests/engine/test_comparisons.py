"""Faults that show only against a machine's peers or its past, and checks after a repair."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.reports.usage import gather_usage
from fleetwatch.reports.usage.export import usage_json
from fleetwatch.reports.usage.page import usage_html
from fleetwatch.reports.usage.text import usage_text
from tests.support.fake_world import (
    BROKEN,
    EPOCH,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    FakeWorld,
    fleet,
    in_world,
    now,
)

FAST = replace(GOOD, **IN_USE, clock=1700)
SLOW = replace(FAST, clock=600)
XID = Symptom("xid.79", "fell off the bus", {"line": "NVRM: Xid <79>"})
KEYS = {"check": [{"name": "diag", "command": "diag", "every": "repair"}], "ready": "true"}


class World(FakeWorld):
    """Its guests also name their hosts, and report the checks that they have passed."""

    def __init__(self):
        super().__init__()
        self.physical_hosts, self.passed = {}, ()

    async def probe(self, record, fleet):
        result = await super().probe(record, fleet)
        if result.boot_id is None:
            return result
        host = self.physical_hosts.get(self.vms[record.machine.name].hosts)
        return replace(result, physical_host=host, passed_checks=self.passed)

    async def records(self):
        return {record.machine.name: record for record in (await self.store.load("tiles"))[1]}

    async def usage(self):
        return await gather_usage([fleet()], self.store, self.clock(), EPOCH, now(), "USD")


@in_world(World)
async def test_a_slow_card_warns_until_it_catches_up(world):
    vm = world.add(gpu=SLOW)
    world.add(3, gpu=FAST)
    async with world.running_engine():
        await sleep(9 * MINUTE)
        assert world.timeline("vm0") == []
        await sleep(4 * MINUTE)
        assert (await world.records())["vm0"].has("gpu.slow")
        vm.gpu = FAST
        await sleep(3 * MINUTE)
    assert world.timeline("vm0") == ["machine.verdict warn", "machine.verdict healthy"]
    assert world.calls == []


@in_world(World)
async def test_sweeps_find_a_slow_card_too(world):
    world.add(gpu=SLOW)
    world.add(3, gpu=FAST)
    await world.sweep()
    await sleep(15 * MINUTE)
    await world.sweep()
    assert (await world.records())["vm0"].has("gpu.slow")


@in_world(World)
async def test_clocks_that_merely_move_change_no_record(world):
    world.add(gpu=SLOW)
    world.add(3, gpu=FAST)
    async with world.running_engine():
        await sleep(15 * MINUTE)
        before = await world.records()
        for vm in world.vms.values():
            vm.gpu = replace(vm.gpu, clock=vm.gpu.clock - 45)
        await sleep(5 * MINUTE)
        assert await world.records() == before


async def fail_twice(world, vm):
    for _ in range(2):
        vm.log.append(XID)
        await world.sweep()
        await sleep(24 * HOUR)
    await world.sweep()


@in_world(World)
async def test_a_repeat_offender_is_logged_once_ranked_and_forgotten_after_30_days(world):
    await fail_twice(world, world.add())
    (event,) = world.events_named("machine.repeat_offender")
    assert event["reason"] == "it has had 2 faults in 30 days (xid.79)"
    usage = await world.usage()
    (offender,) = usage_json(usage)["repeat_offenders"]
    assert (offender["kind"], offender["id"], offender["faults"]) == ("machine", "id-vm0", 2)
    assert "2 faults  machine vm0" in usage_text(usage, in_full=False)
    assert (await world.records())["vm0"].repeat_faults == 2
    await sleep(29 * 24 * HOUR)
    await world.sweep()
    assert (await world.records())["vm0"].repeat_faults == 0


@in_world(World)
async def test_a_machine_that_lands_on_a_host_with_a_record_is_marked(world):
    world.physical_hosts = {1: "AMS1", 2: "AMS1", 3: "AMS3"}
    await fail_twice(world, world.add())
    world.add()
    await world.sweep()
    event = world.events_named("machine.repeat_offender")[-1]
    assert (event["machine"], event["evidence"]["id"]) == ("vm1", "AMS1")


@pytest.mark.parametrize(
    ("hosts", "hardware"),
    [
        ({1: "AMS1", 2: "AMS2"}, "changed"),
        ({1: "AMS1", 2: "AMS1"}, "unknown"),
        ({1: "A"}, "unknown"),
    ],
)
@in_world(World)
async def test_only_a_new_host_name_proves_the_move_of_a_vgpu(world, hosts, hardware):
    world.physical_hosts = hosts
    world.add(gpu=replace(BROKEN, virtual=True)).next_gpus = [replace(GOOD, virtual=True)]
    await world.sweep()
    assert world.events_named("repair.succeeded")[0]["evidence"] == {"hardware": hardware}


@in_world(World)
async def test_support_gets_the_facts_of_each_card_that_the_machine_has_left(world):
    world.physical_hosts = {1: "AMS1"}
    vm = world.add(gpu=replace(BROKEN, serial="111", driver="550.1"))
    vm.log, vm.next_gpus = [XID], [replace(BROKEN, serial="222")]
    await world.sweep()
    usage = await world.usage()
    first, second = (set(card["support"].splitlines()) for card in usage_json(usage)["bad_cards"])
    assert first >= {
        "VM id: id-vm0",
        "Resource id: /subscriptions/s/vm0",
        "Physical host: AMS1",
        "GPU serial number: 111",
        "GPU UUID: GPU-vm0-1",
        "Driver: 550.1",
        "Uncorrectable ECC errors: 28 volatile, 28 aggregate",
        "Log line: NVRM: Xid <79>",
    }
    assert second >= {"GPU serial number: 222", "Physical host: unknown"}
    assert "  GPU serial number: 111\n" in usage_text(usage, in_full=False)
    assert "Xid &lt;79&gt;" in usage_html(usage)


@in_world(World)
async def test_a_repaired_machine_returns_only_once_its_check_has_passed(world):
    world.add(gpu=BROKEN)
    async with world.running_engine(**KEYS):
        await sleep(4 * MINUTE)
        assert (world.called("start"), world.called("ready")) == (["vm0"], [])
        world.passed = ("diag",)
        await sleep(MINUTE)
    assert world.called("ready") == ["vm0"]
    assert len(world.events_named("repair.succeeded")) == 1


@in_world(World)
async def test_an_eviction_does_not_excuse_the_check(world):
    world.add(gpu=BROKEN)
    async with world.running_engine(**KEYS):
        await sleep(4 * MINUTE)
        world.evict("vm0")
        await sleep(30 * MINUTE)
    assert (world.called("start"), world.called("ready")) == (["vm0"] * 2, [])
    assert (await world.records())["vm0"].has("probe.check_pending")


@in_world(World)
async def test_a_mere_eviction_needs_no_check(world):
    world.add()
    async with world.running_engine(**KEYS):
        world.evict("vm0")
        await sleep(10 * MINUTE)
    assert world.called("ready") == ["vm0"]
