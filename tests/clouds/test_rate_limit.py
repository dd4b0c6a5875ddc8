"""Our calls leave half of each rate limit to the owner, and stop when the cloud says so."""

import asyncio
import time

import pytest

from fleetwatch.clouds.rate_limit import CallCost, RateLimiter, TokenBucket
from fleetwatch.model.cloud_calls import ErrorKind, OperationProgress
from fleetwatch.model.machine import Action, Power
from fleetwatch.util.aio import cancel_all
from tests.clouds.helpers import failure_of
from tests.support.waiting import until


async def start_and_follow(cloud, machine):
    token = await cloud.begin(Action.START, machine)

    async def arrived():
        if token:
            return (await cloud.poll(token)).progress is OperationProgress.SUCCEEDED
        return (await cloud.get(machine)).power is Power.RUNNING

    await until(arrived)


# One cloud at a time, since a crowd in one would delay and bunch the other's calls.
@pytest.mark.parametrize(
    ("cloud", "size", "our_burst", "owners"), [("azure", 185, 120, 90), ("ec2", 15, 3, 2)]
)
async def test_many_starts_at_once_leave_room_for_the_owner(
    lab, fleet, cloud, size, our_burst, owners
):
    lab.page_size, lab.timings.start, lab.timings.boot = 1000, 0, 3600
    for number in range(size):  # they take about a quarter of a minute
        await lab.add(f"{cloud}-{number}", cloud, running=False)
    ours = fleet(cloud)
    # The owner's clients know nothing of our pace. EC2's would, if its URL were spelled as ours.
    owner = fleet(cloud, **{"endpoint_url": f"{lab.ec2_url}/."} if cloud == "ec2" else {}).cloud
    machines = list((await ours.machines()).values())

    async with asyncio.TaskGroup() as tasks:
        for machine in machines:
            tasks.create_task(start_and_follow(ours.cloud, machine))
        await until(lambda: len(lab.actions) > our_burst)  # our share of it is spent
        for machine in machines[:owners]:
            tasks.create_task(start_and_follow(owner, machine))
        assert len(await ours.machines()) == size

    assert len(lab.actions) == size + owners
    assert not [call for call in lab.calls if call.throttled]
    assert {vm.power.value for vm in lab.vms.values()} == {"running"}


async def test_ec2_fleets_that_share_a_region_share_its_pace(lab, fleet):
    await lab.add("vm", "ec2")
    both = fleet(), fleet(region=[lab.region, "eu-west-2"])
    machine = await both[0].only()
    began = time.monotonic()
    await asyncio.gather(*(watched.cloud.begin(Action.START, machine) for watched in both * 2))
    assert time.monotonic() - began >= 4 - 5 / 2


@pytest.mark.parametrize(
    ("cloud", "call", "status", "code"),
    [
        ("azure", "deallocate", 429, "OperationNotAllowed"),
        ("ec2", "StopInstances", 503, "RequestLimitExceeded"),
    ],
)
async def test_one_throttled_action_holds_back_all_but_no_read(
    lab, fleet, cloud, call, status, code
):
    for name in "ab":
        await lab.add(name, cloud)
    lab.fail(call, status=status, code=code, retry_after=1200)
    watched = fleet()
    machines = (await watched.machines()).values()
    for action, machine in zip((Action.STOP, Action.REBOOT), machines, strict=True):
        failure = await failure_of(watched.cloud.begin(action, machine))
        assert (failure.kind, round(failure.retry_after, -2)) == (ErrorKind.THROTTLED, 1200)
        assert await watched.cloud.get(machine)
    assert len(lab.actions) == 1


async def test_a_crowd_in_one_lane_does_not_starve_another():
    limiter, served = RateLimiter("Azure"), []

    async def call(lane):
        async with limiter.permit(CallCost((TokenBucket("reads", 2, 100),), lane, api=lane)):
            served.append(lane)

    crowd = [asyncio.create_task(call("listings")) for _ in range(500)]
    await asyncio.create_task(call("machines"))
    await cancel_all(crowd)
    assert served.index("machines") <= 2


async def test_an_action_whose_turn_is_far_off_is_refused_unsent(lab, fleet):
    await lab.add("vm")
    watched = fleet()
    machine = await watched.only()
    for _ in range(12 // 2):
        await watched.cloud.begin(Action.START, machine)
    failure = await failure_of(watched.cloud.begin(Action.START, machine))
    assert (failure.kind, failure.code, len(lab.actions)) == (ErrorKind.THROTTLED, "Paced", 6)
    assert 25 < failure.retry_after <= 30
