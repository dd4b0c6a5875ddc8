"""An Azure fleet is still watched while a part of Azure is missing, failing or behind."""

import pytest

from fleetwatch.clouds.azure import listing
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.azure_bodies import page, refusal, serve, vm, whole_subscription
from tests.clouds.helpers import failure_of
from tests.clouds.replay import Reply
from tests.clouds.test_against_lab import PUBLIC, carry_out, end_of

BOTH_GROUPS = ["tiles-rg", "other"]


@pytest.fixture(autouse=True)
def _prompt(lab):
    lab.timings.activity_log_lag, lab.throttling = 0, False


@pytest.fixture
async def two_groups(lab):
    await lab.add("kept")
    await lab.add("lost", resource_group="other")


def powers(machines):
    return {name: machine.power for name, machine in machines.items()}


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
        assert [trace.what for trace in await watched.cloud.cloud_events(watched.fleet, 0)] == [
            "evicted"
        ]
        assert (await failure_of(watched.cloud.get(before["lost"]))).kind is ErrorKind.DENIED


async def test_a_role_lost_on_every_group_fails_the_listing(lab, fleet, two_groups):
    watched = fleet(resource_group=BOTH_GROUPS)
    await watched.machines()
    lab.limit_rights("neither")
    assert (await watched.listing()).kind is ErrorKind.DENIED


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
    assert {name: it.private_address for name, it in (await watched.machines()).items()} == {
        name: it.private_address for name, it in vms.items()
    }
    assert {call.machine for call in lab.calls if call.name == "get_nic"} == {"a", "b"}


async def test_a_members_new_public_address_outlasts_a_lagging_list(lab, fleet):
    [member] = await lab.add_scale_set("s", 1)
    member.created_at -= 3600
    watched = fleet(ssh=PUBLIC)
    before = await watched.only()
    lab.azure.nic_lag = 600
    await carry_out(watched.cloud, Action.REDEPLOY, before)
    assert before.public_address != (await watched.only()).public_address == member.public_address


async def test_a_failed_start_that_leaves_no_power_state_is_off(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity, lab.azure.failures_hide_power = False, True
    watched = fleet()
    await end_of(watched.cloud, await watched.cloud.begin(Action.START, await watched.only()))
    machine = await watched.only()
    assert machine.power is Power.STOPPED
    assert await watched.cloud.get(machine) == machine


async def test_another_failure_with_no_power_state_may_be_running(azure, replay):
    failed = {"statuses": [{"code": "ProvisioningState/failed/VMExtensionProvisioningError"}]}
    serve(replay, vm(instanceView=failed))
    replay.on("instanceView", failed)
    assert (await azure().only()).power is Power.UNKNOWN


async def test_a_link_with_braces_is_followed(azure, replay):
    serve(replay, vm())
    replay.on("virtualMachines", page(link=replay.url + '/second?token={"after":"a"}'))
    replay.on("second", page(vm()))
    assert list(await azure().machines()) == ["vm"]
    assert replay.calls("second")[0].parameters == {"token": '{"after":"a"}'}


async def test_the_activity_logs_own_reason_is_shown(lab, fleet):
    await lab.add("vm")
    lab.fail("activity_log", status=400, code="BadRequest", message="The filter is invalid.")
    watched = fleet()
    failure = await failure_of(watched.cloud.cloud_events(watched.fleet, 0))
    assert failure.message == "BadRequest: The filter is invalid."


async def test_unregistered_resource_health_costs_one_call_and_names_the_cure(lab, fleet, caplog):
    await lab.add("vm", running=False)
    lab.azure.health_registered = False
    await fleet().machines()
    assert "az provider register -n Microsoft.ResourceHealth" in caplog.text
    assert sum(call.name == "health" for call in lab.calls) == 1


@pytest.mark.parametrize(
    ("reply", "cure"),
    [
        (refusal(403, "AuthorizationFailed"), "assign the role"),
        (refusal(403, "DenyAssignmentAuthorizationFailed"), "no role overrules a deny assignment"),
        (refusal(403, "AuthorizationFailed", "because of the deny assignment"), "no role"),
        (refusal(403, "RequestDisallowedByPolicy"), "have the policy's owner"),
        (Reply("<html>", 403), "check for a proxy"),
    ],
)
async def test_each_kind_of_denial_has_its_own_cure(azure, replay, reply, cure):
    serve(replay, vm())
    replay.on("start", reply)
    watched = azure()
    failure = await failure_of(watched.cloud.begin(Action.START, await watched.only()))
    assert failure.kind is ErrorKind.DENIED
    assert failure.message.partition("; ")[2].startswith(cure)
