"""What Azure and EC2 must both do, against the lab, where changes take time."""

from collections import Counter

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.helpers import PUBLIC, calls_of_a_listing, carry_out, failure_of

both_clouds = pytest.mark.parametrize("cloud", ["azure", "ec2"])
OPTIONAL = {
    "azure": ("list_sets", "list_status", "health", "activity_log"),
    "ec2": ("DescribeInstanceStatus", "DescribeSpotInstanceRequests"),
}


async def add(lab, cloud, numbers, **options):
    for number in numbers:
        await lab.add(f"vm-{number}", cloud, **options)


@both_clouds
async def test_every_page_is_listed(lab, fleet, cloud):
    lab.page_size = 5
    await add(lab, cloud, range(12))
    machines = await fleet(ssh=PUBLIC).machines()
    assert {
        name: (machine.id, machine.private_address, machine.public_address)
        for name, machine in machines.items()
    } == {name: (vm.id, vm.private_address, vm.public_address) for name, vm in lab.vms.items()}
    assert all(
        machine.spot and machine.has_gpu and Action.STOP in machine.can
        for machine in machines.values()
    )


@pytest.mark.parametrize(
    ("cloud", "calls"),
    [
        ("azure", ["list", "list_sets", "list_status", "list_nics"]),
        (
            "ec2",
            [
                "DescribeInstances",
                "DescribeSpotInstanceRequests",
                "DescribeInstanceStatus",
                "DescribeInstanceTypes",
            ],
        ),
    ],
)
async def test_calls_do_not_grow_with_the_fleet(lab, fleet, cloud, calls):
    lab.page_size = 100
    for numbers in (range(2), range(2, 43)):
        await add(lab, cloud, numbers)
        assert await calls_of_a_listing(lab, fleet()) == Counter(calls)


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


@pytest.mark.parametrize(("cloud", "call"), [("azure", "deallocate"), ("ec2", "StopInstances")])
@pytest.mark.parametrize("drop", [False, True])
async def test_a_lost_answer_is_uncertain_and_not_repeated(lab, fleet, cloud, call, drop):
    await lab.add("vm", cloud)
    lab.fail(call, after_effect=True, drop=drop)
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.STOP, await watched.only()))
    assert (failure.kind, len(lab.actions)) == (ErrorKind.UNCERTAIN, 1)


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


@pytest.mark.parametrize("cloud", OPTIONAL)
@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "NoRegisteredProviderFound"), (404, "InvalidResourceType"), (501, "NotImplemented")],
)
async def test_plain_machines_are_listed_and_read(lab, fleet, cloud, status, code):
    await lab.add("on", cloud)
    await lab.add("off", cloud)
    await lab.stop("off")
    for call in OPTIONAL[cloud]:
        lab.fail(call, status=status, code=code, times=None)
    watched = fleet()
    machines = await watched.machines()
    assert (machines["on"].power, machines["off"].power) == (Power.RUNNING, Power.STOPPED)
    assert await watched.cloud.get(machines["on"]) == machines["on"]
