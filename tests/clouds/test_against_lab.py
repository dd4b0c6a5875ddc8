"""Both adapters against the lab, where machines have state and changes take time."""

import json
from collections import Counter
from pathlib import Path

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, OperationProgress
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.helpers import failure_of
from tests.support.waiting import until

DOCS = Path(__file__).parents[2] / "docs"
PUBLIC = {"address": "public"}
both_clouds = pytest.mark.parametrize("cloud", ["azure", "ec2"])


async def add(lab, cloud, numbers, **options):
    for number in numbers:
        await lab.add(f"vm-{number}", cloud, **options)


async def calls_of_a_listing(lab, watched):
    before = len(lab.calls)
    await watched.machines()
    return Counter(call.name for call in lab.calls[before:] if call.name != "health")


async def end_of(cloud, token):
    async def ended():
        operation = await cloud.poll(token)
        return operation.progress is not OperationProgress.RUNNING and operation

    return await until(ended)


async def carry_out(cloud, action, machine, force=False):
    if token := await cloud.begin(action, machine, force=force):
        assert (await end_of(cloud, token)).progress is OperationProgress.SUCCEEDED

    async def arrived():
        now = await cloud.get(machine)
        return now.power is (Power.STOPPED if action is Action.STOP else Power.RUNNING) and now

    return await until(arrived)


@both_clouds
async def test_every_page_is_listed(lab, fleet, cloud):
    lab.page_size = 5
    await add(lab, cloud, range(12))
    machines = await fleet(ssh=PUBLIC).machines()
    assert {n: (m.id, m.private_address, m.public_address) for n, m in machines.items()} == {
        n: (vm.id, vm.private_address, vm.public_address) for n, vm in lab.vms.items()
    }
    assert all(m.spot and m.has_gpu and Action.STOP in m.can for m in machines.values())


@pytest.mark.parametrize(
    ("cloud", "calls"),
    [
        ("azure", ["list", "list_sets", "list_status", "list_nics"]),
        ("ec2", ["DescribeInstances", "DescribeSpotInstanceRequests", "DescribeInstanceStatus"]),
    ],
)
async def test_calls_do_not_grow_with_the_fleet(lab, fleet, cloud, calls):
    lab.page_size = 100
    for numbers in (range(2), range(2, 43)):
        await add(lab, cloud, numbers)
        assert await calls_of_a_listing(lab, fleet()) == Counter(calls)


@pytest.mark.parametrize(("refuse_wide_lists", "views"), [(False, 0), (True, 3)])
async def test_rights_on_the_group_alone_suffice(lab, fleet, refuse_wide_lists, views):
    await add(lab, "azure", range(3))
    lab.limit_rights(lab.resource_group, refuse_wide_lists=refuse_wide_lists)
    watched = fleet()
    assert (await calls_of_a_listing(lab, watched))["instance_view"] == views
    assert [m.power for m in (await watched.machines()).values()] == [Power.RUNNING] * 3


async def test_fleets_share_calls_and_fail_alone(lab, fleet):
    await add(lab, "azure", range(2))
    await lab.add("theirs", resource_group="locked")
    lab.limit_rights(lab.resource_group)
    first = fleet(name="first", names="vm-0")
    second = fleet(name="second", names="vm-1", resource_group=lab.resource_group.upper())
    locked = fleet(name="locked", resource_group=[lab.resource_group, "locked"])

    listings = await first.cloud.list([locked.fleet, first.fleet, second.fleet])

    assert listings.pop("locked").kind is ErrorKind.DENIED
    assert {name: [m.name for m in found] for name, found in listings.items()} == {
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


@pytest.mark.parametrize(
    ("cloud", "call"),
    [
        ("azure", "list"),
        ("ec2", "DescribeInstances"),
    ],
)
async def test_a_part_is_never_passed_off_as_the_whole(lab, fleet, cloud, call):
    lab.page_size = 5
    await add(lab, cloud, range(7))
    lab.fail(call, page=3, times=None)
    watched = fleet()
    assert (await watched.listing()).kind is ErrorKind.UNCERTAIN
    lab.clear_faults()
    assert len(await watched.machines()) == 7


@both_clouds
async def test_a_move_is_one_call_each_way_and_finds_the_new_address(lab, fleet, cloud):
    vm = await lab.add("vm", cloud)
    lab.throttling = False  # these tests poll far faster than the engine does
    watched = fleet(ssh=PUBLIC)
    before = await watched.only()
    stopped = await carry_out(watched.cloud, Action.STOP, before)
    after = await carry_out(watched.cloud, Action.START, stopped)
    assert before.public_address != after.public_address == vm.public_address
    assert len(lab.actions) == 2


async def test_ec2_dates_the_latest_start(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    watched = fleet()
    assert (await watched.only()).started_at is None
    await lab.start("vm")
    assert (await watched.only()).started_at == pytest.approx(vm.launched_at, abs=1)


@both_clouds
async def test_a_stop_that_hangs_ends_when_forced(lab, fleet, cloud):
    vm = await lab.add("vm", cloud, spot=False)
    vm.stop_hangs, lab.timings.stop = True, 0
    watched = fleet()
    for _ in range(2):
        await watched.cloud.begin(Action.STOP, await watched.only())
    stuck = await watched.only()
    assert stuck.power is Power.STOPPING
    await carry_out(watched.cloud, Action.STOP, stuck, force=True)
    assert len(lab.actions) == 3


async def test_an_azure_too_old_to_force_is_asked_plainly(lab, fleet):
    await lab.add("vm")
    lab.fail("deallocate", status=400, code="NoRegisteredProviderFound")
    watched = fleet()
    await carry_out(watched.cloud, Action.STOP, await watched.only(), force=True)


@pytest.mark.parametrize(("cloud", "call"), [("azure", "deallocate"), ("ec2", "StopInstances")])
@pytest.mark.parametrize("drop", [False, True])
async def test_a_lost_answer_is_uncertain_and_not_repeated(lab, fleet, cloud, call, drop):
    await lab.add("vm", cloud)
    lab.fail(call, after_effect=True, drop=drop)
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.STOP, await watched.only()))
    assert (failure.kind, len(lab.actions)) == (ErrorKind.UNCERTAIN, 1)


async def test_an_azure_start_fails_late_for_capacity_and_can_be_forgotten(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity = lab.throttling = False
    watched = fleet()
    token = await watched.cloud.begin(Action.START, await watched.only())
    assert (await end_of(fleet().cloud, token)).failure.kind is ErrorKind.CAPACITY
    lab.forget_operations()
    assert (await watched.cloud.poll(token)).progress is OperationProgress.FORGOTTEN


@pytest.mark.parametrize(
    ("cloud", "call", "status", "code", "kind"),
    [
        ("azure", "start", 401, "ExpiredAuthenticationToken", ErrorKind.CREDENTIALS),
        ("azure", "start", 409, "ScopeLocked", ErrorKind.PROTECTED),
        ("ec2", "StartInstances", 400, "RequestExpired", ErrorKind.CREDENTIALS),
    ],
)
async def test_an_expired_login_or_a_lock_passes_by_itself(
    lab, fleet, cloud, call, status, code, kind
):
    await lab.add("vm", cloud, running=False)
    lab.fail(call, status=status, code=code)
    watched = fleet()
    machine = await watched.only()
    assert (await failure_of(watched.cloud.begin(Action.START, machine))).kind is kind
    await carry_out(watched.cloud, Action.START, machine)


@both_clouds
@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("evict", StopCause.EVICTED),
        ("stop", StopCause.REQUESTED),
        ("shut_down", StopCause.REQUESTED),
    ],
)
async def test_an_eviction_is_told_from_a_persons_stop(lab, fleet, cloud, what, cause):
    lab.timings.activity_log_lag, lab.timings.ec2_restart = 0, 3600
    await lab.add("vm", cloud)
    await getattr(lab, what)("vm")
    assert (await fleet().only()).stop.cause is cause


@both_clouds
async def test_a_deleted_machine_is_gone(lab, fleet, cloud):
    await lab.add("vm", cloud)
    watched = fleet()
    machine = await watched.only()
    await lab.delete("vm")
    now = await watched.cloud.get(machine)
    assert now is None if cloud == "azure" else now.power is Power.GONE


async def test_the_documented_rights_are_just_those_that_are_used(lab, fleet):
    vm = await lab.add("vm")
    vm.quirks.add("not_in_status_list")
    lab.throttling = False
    watched = fleet(ssh=PUBLIC)
    [member] = await lab.add_scale_set("set", 1)
    member.quirks.add("no_power_state")
    await lab.add_scale_set("restoring", 0, restores_after=1)
    for name in lab.vms:
        for action in (Action.STOP, Action.START, Action.REDEPLOY, Action.REBOOT):
            if action in (machine := (await watched.machines())[name]).can:
                await carry_out(watched.cloud, action, machine)
    assert {call.permission for call in lab.calls} == set(
        json.loads((DOCS / "azure-role.json").read_text())["Actions"]
    )
