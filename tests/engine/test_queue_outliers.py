"""A worker that fails far more jobs than its peers, by the queue's counts."""

from asyncio import sleep

import pytest

from tests.support.fake_world import MINUTE, in_fake_world

MOVE = [("stop", "vm0"), ("start", "vm0")]


async def fail_at(world, rates, minutes, counts="failed", **keys):
    """Returns the machines that were blamed. `rates` are jobs a minute, by machine."""
    world.add(len(rates))
    world.counts = dict.fromkeys(world.vms, 5000 if counts == "failed" else 0)
    async with world.running_engine(queue={"command": "x", "counts": counts}, **keys):
        for _ in range(minutes):
            for (name, vm), rate in zip(world.vms.items(), rates, strict=True):
                world.counts[name] += rate if vm.boots == 1 else 0
            await sleep(MINUTE)
    verdicts = world.events_named("machine.verdict")
    return {event["machine"] for event in verdicts if event.get("code") == "work.fails_fast"}


@pytest.mark.parametrize(
    ("rates", "blamed"),
    [
        ([3, 0, 0], {"vm0"}),
        ([3, 3, 0, 0, 0, 0, 0.1, 0.1], {"vm0", "vm1"}),
        ([0, 0, 0], set()),
        ([3, 0], set()),
        ([3, 4, 3, 2], set()),
        ([3, 3, 3, 0, 0], set()),
    ],
)
@in_fake_world
async def test_only_a_worker_far_out_of_line_is_blamed(world, rates, blamed):
    assert await fail_at(world, rates, 30) == blamed
    assert world.calls == []


@in_fake_world
async def test_when_all_fail_alike_the_job_is_at_fault(world):
    await fail_at(world, [3, 4, 3, 2], 30, rules={"work.fails_fast": "move"})
    assert (world.calls, len(world.events_named("fleet.job_failing"))) == ([], 1)


@pytest.mark.parametrize("counts", ["failed", "in_flight"])
@in_fake_world
async def test_an_outlier_is_moved_once_though_its_old_count_stays(world, counts):
    await fail_at(world, [3, 0.01, 0.01, 0.01], 60, counts, rules={"work.fails_fast": "move"})
    assert world.calls == MOVE


@in_fake_world
async def test_a_busy_worker_among_idle_ones_is_not_out_of_line(world):
    assert await fail_at(world, [3, 0, 0, 0], 30, "in_flight") == set()
