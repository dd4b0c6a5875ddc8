"""Each kind of Azure machine, against the lab."""

import math
from collections import Counter

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power, StopCause
from tests.clouds.azure_bodies import whole_subscription
from tests.clouds.helpers import failure_of
from tests.clouds.test_against_lab import PUBLIC, calls_of_a_listing, carry_out
from tests.support.waiting import until

START, STOP, REBOOT, REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY
both_modes = pytest.mark.parametrize("flexible", [False, True], ids=["uniform", "flexible"])


@pytest.fixture(autouse=True)
def _prompt(lab):
    lab.timings.activity_log_lag, lab.throttling = 0, False


@both_modes
async def test_members_are_listed_once_and_take_every_action(lab, fleet, flexible):
    lab.page_size = 2
    members = await lab.add_scale_set("gpu", 3, flexible=flexible, tags={"Role": "gpu", "a": "set"})
    members[0].tags["A"] = "own"
    await lab.add("other")
    watched = fleet(ssh=PUBLIC, tags={"role": "gpu"})

    listing = sorted(await watched.listing(), key=lambda machine: machine.name)

    assert [(m.id, m.private_address, m.public_address) for m in listing] == [
        (vm.id, vm.private_address, vm.public_address) for vm in members
    ]
    assert all(m.spot and m.has_gpu and m.can == POWER_ACTIONS for m in listing)
    machine = listing[0]
    assert machine.tags == {"Role": "gpu", "A": "own"}
    assert await fleet(ssh=PUBLIC).cloud.get(machine) == machine
    for action in (STOP, START, REBOOT, REDEPLOY):
        machine = await carry_out(watched.cloud, action, machine, force=True)
    assert [(call.name, call.machine) for call in lab.actions] == [
        (verb, "gpu_0") for verb in ("deallocate", "start", "restart", "redeploy")
    ]
    assert listing[0].public_address != machine.public_address == members[0].public_address
    await lab.delete("gpu_0")
    await lab.delete_set("gpu")
    assert [await watched.cloud.get(member) for member in listing] == [None] * 3


async def test_calls_grow_by_sets_and_not_by_members(lab, fleet):
    await lab.add_scale_set("a", 1)
    await lab.add_scale_set("b", 12)
    assert await calls_of_a_listing(lab, fleet(ssh=PUBLIC)) == Counter(
        list=1, list_sets=1, list_members=2, list_set_nics=2, list_set_public_ips=2
    )


async def test_without_rights_on_sets_the_rest_is_watched(lab, fleet, caplog):
    await lab.add("vm")
    await lab.add_scale_set("u", 1)
    await lab.add_scale_set("f", 1, flexible=True)
    lab.deny("virtualMachineScaleSets", "ResourceHealth")
    watched = fleet()
    for _ in range(2):
        machines = await watched.machines()
        assert machines.keys() == {"vm", "f_0"}
    assert await watched.cloud.get(machines["f_0"]) == machines["f_0"]
    [warning] = [record.message for record in caplog.records if record.name == "fleetwatch"]
    assert "virtualMachineScaleSets/read" in warning


@pytest.mark.parametrize("call", ["list_sets", "list_members"])
async def test_a_failed_read_never_looks_like_vanished_members(lab, fleet, call):
    await lab.add_scale_set("u", 2)
    watched = fleet()
    assert len(await watched.machines()) == 2
    for status, code, kind in ((403, "AuthorizationFailed", "denied"), (409, "Odd", "uncertain")):
        lab.fail(call, status=status, code=code, times=None)
        assert (await watched.listing()).kind == kind
        lab.clear_faults()


@both_modes
async def test_a_set_that_restores_is_left_to_it(lab, fleet, flexible):
    await lab.add_scale_set("s", 3, flexible=flexible, restores_after=math.inf)
    await lab.evict("s_0")
    await lab.stop("s_1")
    lab.azure.log.losing = True
    await lab.evict("s_2")
    watched = fleet()
    machines = await watched.machines()
    assert {name: (m.stop and m.stop.cause, m.can) for name, m in machines.items()} == {
        "s_0": (StopCause.EVICTED, {REBOOT, REDEPLOY}),
        "s_1": (StopCause.REQUESTED, {START, REBOOT, REDEPLOY}),
        "s_2": (None, {REBOOT, REDEPLOY}),
    }
    for machine in machines.values():
        assert machine.owner == "the scale set s"
        assert "restores" in machine.why_not
        assert await watched.cloud.get(machine) == machine


@pytest.mark.parametrize(
    ("options", "can", "at_a_loss", "owner"),
    [
        ({"repairs": True}, {START, REBOOT, REDEPLOY}, set(), "the scale set s"),
        ({"repairs": True, "ephemeral": True}, {REBOOT}, {REDEPLOY}, "the scale set s"),
        ({"delete_on_eviction": True}, {START, REBOOT}, {STOP, REDEPLOY}, ""),
        ({"tags": {"aks-managed-poolName": "p"}}, set(), set(), "Azure Kubernetes Service"),
        ({"tags": {"BatchAccountName": "a", "PoolName": "p"}}, set(), set(), "Azure Batch"),
    ],
    ids=["repairs", "ephemeral", "delete", "aks", "batch"],
)
async def test_what_a_member_allows(lab, fleet, options, can, at_a_loss, owner):
    await lab.add_scale_set("s", 1, **options)
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss, machine.owner) == (can, at_a_loss, owner)
    if STOP not in at_a_loss:
        assert (await failure_of(watched.cloud.begin(STOP, machine))).kind is ErrorKind.UNSUPPORTED


async def test_an_ephemeral_vm_is_redeployed_at_the_cost_of_its_disk(lab, fleet):
    await lab.add("vm", ephemeral=True)
    (lab.sysroot("vm") / "home/work").touch()
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss) == ({REBOOT}, {REDEPLOY})
    await carry_out(watched.cloud, REDEPLOY, machine)
    assert not (lab.sysroot("vm") / "home/work").exists()


async def test_only_a_reimage_changes_the_disk(lab, fleet):
    await lab.add("vm")
    watched, disks = fleet(), []
    for change in (lab.restart, lab.redeploy, lab.reimage):
        await change("vm")
        disks.append((await watched.only()).disk)
    assert disks[0] == disks[1] != disks[2]


@pytest.mark.parametrize(
    ("how", "logged", "actor"),
    [
        ("shut_down", True, Actor.GUEST),
        ("power_off", True, Actor.PERSON),
        ("power_off", False, Actor.UNKNOWN),
    ],
)
async def test_a_halted_vm_is_still_billed(lab, fleet, how, logged, actor):
    await lab.add("vm")
    lab.azure.log.losing = not logged
    await getattr(lab, how)("vm")
    watched = fleet()
    machine = await watched.only()
    assert (machine.power, machine.stop.cause, machine.stop.actor) == (
        Power.HALTED,
        StopCause.REQUESTED,
        actor,
    )
    assert [symptom.code for symptom in machine.symptoms] == ["cloud.still_billed"]
    assert await watched.cloud.get(machine) == machine


async def test_unavailable_counts_only_for_the_boot_that_it_describes(lab, fleet):
    for name in ("sick", "well", "evicted", "stopped"):
        await lab.add(name)
    lab.set_unavailable("sick")
    await lab.evict("evicted")
    await lab.stop("stopped")
    watched = fleet(names=["sick", "well"])

    async def impaired():
        return {name: m for name, m in (await watched.machines()).items() if m.symptoms}

    sick = (await until(impaired))["sick"]
    await lab.start("evicted")
    await lab.start("stopped")
    watched.fleet = fleet().fleet
    assert await impaired() == {"sick": sick}
    assert [symptom.code for symptom in sick.symptoms] == ["cloud.impaired"]
    assert await watched.cloud.get(sick) == sick
    assert (await carry_out(watched.cloud, REDEPLOY, sick)).symptoms == ()
    assert sum(call.name == "health" for call in lab.calls) == 1


async def test_a_hung_resource_health_does_not_hold_the_listing(lab, fleet):
    await lab.add("vm")
    lab.fail("health", hang=True, times=None)
    assert (await fleet().only()).symptoms == ()
    await until(lambda: any(call.name == "health" for call in lab.calls))


async def test_namesakes_in_other_groups_and_subscriptions_are_told_apart(lab, fleet, watch):
    elsewhere = "1ab00000-0000-4000-8000-000000000009"
    first = await lab.add("vm")
    second = await lab.add("vm", resource_group="b")
    third = await lab.add("vm", resource_group="c", subscription=elsewhere)
    await lab.evict("b/vm")
    await lab.stop("c/vm")
    here = watch(whole_subscription(fleet()))
    there = watch(whole_subscription(fleet(subscription=elsewhere)))
    assert here.fleet.account != there.fleet.account
    assert {m.id: m.stop and m.stop.cause for m in await here.listing()} == {
        first.id: None,
        second.id: StopCause.EVICTED,
    }
    machine = await there.only()
    assert (machine.id, machine.stop.cause) == (third.id, StopCause.REQUESTED)
    await carry_out(there.cloud, START, machine)
    assert [vm.power for vm in (first, second, third)] == ["running", "stopped", "running"]
