"""Listing Azure VMs, also while a part of Azure is missing, failing or behind."""

import asyncio
from collections import Counter

import pytest

from fleetwatch.clouds.azure import listing
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power, StopCause
from tests.clouds.azure.bodies import error_reply, page, ref, serve, vm, whole_subscription
from tests.clouds.helpers import PUBLIC, calls_of_a_listing, carry_out, failure_of
from tests.clouds.replay import HANG
from tests.support.waiting import until

both_modes = pytest.mark.parametrize("flexible", [False, True], ids=["uniform", "flexible"])
START, STOP, REBOOT, REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY
BOTH_GROUPS = ["tiles-rg", "other"]
NICS = "Network/networkInterfaces"


async def add(lab, cloud, numbers, **options):
    for number in numbers:
        await lab.add(f"vm-{number}", cloud, **options)


@pytest.mark.parametrize(("refuse_wide_lists", "views"), [(False, 0), (True, 3)])
async def test_rights_on_the_group_alone_suffice(lab, fleet, refuse_wide_lists, views):
    await add(lab, "azure", range(3))
    lab.limit_rights(lab.resource_group, refuse_wide_lists=refuse_wide_lists)
    watched = fleet()
    assert (await calls_of_a_listing(lab, watched))["instance_view"] == views
    assert [machine.power for machine in (await watched.machines()).values()] == [Power.RUNNING] * 3


async def test_fleets_share_calls_and_fail_alone(lab, fleet):
    await add(lab, "azure", range(2))
    await lab.add("theirs", resource_group="locked")
    lab.limit_rights(lab.resource_group)
    first = fleet(name="first", names="vm-0")
    second = fleet(name="second", names="vm-1", resource_group=lab.resource_group.upper())
    locked = fleet(name="locked", resource_group=[lab.resource_group, "locked"])

    listings = await first.cloud.list([locked.fleet, first.fleet, second.fleet])

    assert listings.pop("locked").kind is ErrorKind.DENIED
    assert {name: [machine.name for machine in found] for name, found in listings.items()} == {
        "first": ["vm-0"],
        "second": ["vm-1"],
    }
    calls = Counter(call.name for call in lab.calls if call.name != "health")
    assert calls == {"list": 2, "list_sets": 1, "list_status": 1, "list_nics": 1}


async def test_a_missing_group_is_named(lab, fleet):
    await lab.add("vm")
    failure = await fleet(resource_group="typo").listing()
    assert failure.kind is ErrorKind.NOT_FOUND
    assert "typo" in failure.message
    assert "resource_group" in failure.message


@both_modes
async def test_members_are_listed_once_and_take_every_action(lab, fleet, flexible):
    lab.page_size = 2
    members = await lab.add_scale_set("gpu", 3, flexible=flexible, tags={"Role": "gpu", "a": "set"})
    members[0].tags["A"] = "own"
    await lab.add("other")
    watched = fleet(ssh=PUBLIC, tags={"role": "gpu"})

    listing = sorted(await watched.listing(), key=lambda machine: machine.name)

    assert [
        (machine.id, machine.private_address, machine.public_address) for machine in listing
    ] == [(vm.id, vm.private_address, vm.public_address) for vm in members]
    assert all(
        machine.spot and machine.has_gpu and machine.can == POWER_ACTIONS for machine in listing
    )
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
    assert {
        machine.id: machine.stop and machine.stop.cause for machine in await here.listing()
    } == {
        first.id: None,
        second.id: StopCause.EVICTED,
    }
    machine = await there.only()
    assert (machine.id, machine.stop.cause) == (third.id, StopCause.REQUESTED)
    await carry_out(there.cloud, START, machine)
    assert [vm.power for vm in (first, second, third)] == ["running", "stopped", "running"]


@pytest.fixture
async def two_groups(lab):
    await lab.add("kept")
    await lab.add("lost", resource_group="other")


async def test_a_deleted_group_is_empty_and_its_machines_are_gone(lab, fleet, two_groups, caplog):
    await lab.add_scale_set("s", 1, resource_group="other")
    watched = fleet(resource_group=BOTH_GROUPS)
    before = await watched.machines()
    await lab.delete_group("other")
    assert list(await watched.machines()) == ["kept"]
    assert await watched.cloud.get(before["lost"]) is None
    assert await watched.cloud.get(before["s_0"]) is None
    assert "The resource group other is left out" in caplog.text


async def test_a_fleet_without_groups_keeps_no_ghost(lab, fleet, watch, two_groups):
    watched = watch(whole_subscription(fleet()))
    lost = (await watched.machines())["lost"]
    await lab.delete_group("other")
    assert await watched.cloud.get(lost) is None


async def test_an_only_group_counts_as_deleted_if_it_is_known_to_have_existed(lab, fleet):
    await lab.add("vm")
    daemon, sweep, stranger = fleet(), fleet(), fleet()
    machine = await daemon.only()
    await lab.delete_group(lab.resource_group)
    sweep.cloud.recall([machine])
    assert await daemon.machines() == {}
    assert await sweep.machines() == {}
    assert (await stranger.listing()).code == "ResourceGroupNotFound"


async def test_a_group_whose_role_is_lost_holds_up_no_other(lab, fleet, two_groups):
    daemon, sweep = fleet(resource_group=BOTH_GROUPS), fleet(resource_group=BOTH_GROUPS)
    before = await daemon.machines()
    lab.limit_rights(lab.resource_group)
    await lab.evict("kept")
    sweep.cloud.recall(before.values())
    for watched in (daemon, sweep):
        assert (await watched.only()).stop.cause is StopCause.EVICTED
        assert [event.what for event in await watched.cloud.cloud_events(watched.fleet, 0)] == [
            "evicted"
        ]
        assert (await failure_of(watched.cloud.get(before["lost"]))).kind is ErrorKind.DENIED


async def test_a_role_lost_on_every_group_fails_the_listing(lab, fleet, two_groups):
    watched = fleet(resource_group=BOTH_GROUPS)
    await watched.machines()
    lab.limit_rights("neither")
    assert (await watched.listing()).kind is ErrorKind.DENIED


def powers(machines):
    return {name: machine.power for name, machine in machines.items()}


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 502, "code": "ProviderError"},
        {"status": 429, "code": "OperationNotAllowed", "retry_after": 1200},
        {"status": 200, "body": "<html>"},
        {"drop": True},
        {"hang": True},
    ],
    ids=["5xx", "throttled", "garbled", "dropped", "hung"],
)
async def test_instance_views_stand_in_for_the_status_list(lab, fleet, monkeypatch, fault):
    monkeypatch.setattr(listing, "_STATUS_SECONDS", 2)
    for name in ("on", "off"):
        await lab.add(name)
    await lab.evict("off")
    lab.fail("list_status", times=None, **fault)
    assert powers(await fleet().machines()) == {"on": Power.RUNNING, "off": Power.STOPPED}


async def test_only_the_vms_on_a_failed_page_cost_a_call(lab, fleet):
    lab.page_size = 5
    for number in range(7):
        await lab.add(f"vm{number}")
    lab.fail("list_status", page=3, times=None)
    assert [machine.power for machine in await fleet().listing()] == [Power.RUNNING] * 7
    assert sum(call.name == "instance_view" for call in lab.calls) == 2


async def test_a_failing_view_hides_only_its_own_vm(lab, fleet):
    for name in "ab":
        await lab.add(name)
    lab.fail("list_status", times=None)
    lab.fail("instance_view", machine="a", times=None)
    watched = fleet()
    assert powers(await watched.machines()) == {"a": Power.UNKNOWN, "b": Power.RUNNING}
    lab.fail("instance_view", times=None)
    assert (await watched.listing()).kind is ErrorKind.UNCERTAIN


async def test_a_failing_nic_list_hides_no_eviction_and_loses_no_address(lab, fleet, caplog):
    for name in ("on", "off"):
        await lab.add(name)
    daemon, sweep = fleet(), fleet()
    before = await daemon.machines()
    sweep.cloud.recall(before.values())
    await lab.evict("off")
    lab.fail("list_nics", times=None)
    for watched in (daemon, sweep):
        machines = await watched.machines()
        assert machines["on"] == before["on"]
        assert machines["off"].stop.cause is StopCause.EVICTED
        assert machines["off"].private_address is None
    assert "keep their last known addresses" in caplog.text


async def test_a_lagging_nic_list_does_not_undo_a_direct_read(lab, fleet):
    vms = {name: await lab.add(name) for name in "abc"}
    watched = fleet()
    before = await watched.machines()
    lab.azure.nic_lag = 600
    lab.swap_addresses("a", "b")
    assert await watched.machines() == before

    assert (await watched.cloud.get(before["a"])).private_address == vms["a"].private_address
    assert {
        name: machine.private_address for name, machine in (await watched.machines()).items()
    } == {name: machine.private_address for name, machine in vms.items()}
    assert {call.machine for call in lab.calls if call.name == "get_nic"} == {"a", "b"}


async def test_a_members_new_public_address_outlasts_a_lagging_list(lab, fleet):
    [member] = await lab.add_scale_set("s", 1)
    member.created_at -= 3600
    watched = fleet(ssh=PUBLIC)
    before = await watched.only()
    lab.azure.nic_lag = 600
    await carry_out(watched.cloud, Action.REDEPLOY, before)
    assert before.public_address != (await watched.only()).public_address == member.public_address


async def test_a_vm_that_is_listed_after_its_deletion_is_left_out(azure, replay):
    serve(replay, vm())
    replay.on("statusOnly", page())
    replay.on("instanceView", error_reply(404, "ResourceNotFound"))
    assert await azure().machines() == {}


async def test_the_primary_address_is_found_in_another_group(azure, replay, caplog):
    nics = [
        {"id": ref("spare", NICS)},
        {"id": ref("main", NICS, "network"), "properties": {"primary": True}},
    ]
    settings = [
        {"privateIPAddress": "127.0.0.2"},
        {"privateIPAddress": "127.0.0.3", "primary": True},
    ]
    serve(replay, vm(networkProfile={"networkInterfaces": nics}))
    replay.on("networkInterfaces", page())
    nic = {"properties": {"ipConfigurations": [{"properties": setting} for setting in settings]}}
    replay.on("main", nic, error_reply(403, "AuthorizationFailed"))
    watched = azure(resource_group="rg")

    assert (await watched.only()).private_address == "127.0.0.3"
    assert (await watched.only()).private_address is None
    assert "azure-role.json" in caplog.text


async def test_a_hung_listing_is_cancelled_at_once(azure, replay):
    replay.on("virtualMachines", HANG)
    listing = asyncio.create_task(azure().listing())
    await until(lambda: replay.requests)
    listing.cancel()
    await asyncio.wait([listing], timeout=2)
    assert listing.cancelled()


async def test_azures_lists_are_joined_whatever_the_case_of_their_ids(azure, replay):
    nic, address = ref("nic", "Network/networkInterfaces"), ref("ip", "Network/publicIPAddresses")
    ip = {"privateIPAddress": "127.0.1.1", "publicIPAddress": {"id": address.lower()}}
    serve(replay, vm(networkProfile={"networkInterfaces": [{"id": nic}]}))
    replay.on(
        "networkInterfaces",
        page({"id": nic.upper(), "properties": {"ipConfigurations": [{"properties": ip}]}}),
    )
    replay.on("publicIPAddresses", page({"id": address, "properties": {"ipAddress": "127.0.2.1"}}))

    machine = await azure(ssh={"address": "public"}).only()

    assert (machine.private_address, machine.public_address) == ("127.0.1.1", "127.0.2.1")


async def test_azure_is_not_asked_again_at_once_for_what_it_lacks(lab, fleet):
    await lab.add("vm")
    await lab.add_scale_set("u", 1)
    for call in ("list_status", "list_members"):
        lab.fail(call, status=501, code="NotImplemented", times=None)
    assert list(await fleet().machines()) == ["vm"]
    calls = Counter(call.name for call in lab.calls)
    assert calls["list_status"] == calls["list_members"] == 1


async def test_sets_that_were_shown_are_never_done_without(lab, fleet):
    lab.page_size = 1
    for name in "ab":
        await lab.add_scale_set(name, 1)
    watched = fleet()
    lab.fail("list_sets", status=400, code="Odd", page=2)
    assert isinstance(await watched.listing(), CloudFailure)
    assert len(await watched.machines()) == 2
    lab.fail("list_sets", status=400, code="Odd")
    assert isinstance(await watched.listing(), CloudFailure)
