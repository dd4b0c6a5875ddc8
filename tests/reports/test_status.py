import json
from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.reports.status import snapshot_json, take_snapshot
from tests.support.fake_world import BAD, HOUR, MINUTE, fleet, in_fake_world


async def snapshot_of(world, **keys):
    return await take_snapshot([fleet(**keys)], world.store, world.clock())


def codes(snapshot):
    return [problem.code for problem in snapshot.problems]


@in_fake_world
async def test_the_store_alone_tells_what_the_engine_knows(world):
    world.add(6)
    world.add(gpu=BAD)
    await world.hold("vm1")
    async with world.running_engine(mode="observe") as engine:
        await sleep(MINUTE)
        snapshot = await snapshot_of(world, mode="observe")
        known = {status.record.machine.id: status for status in engine.machine_statuses()}
    assert {status.record.machine.id: status for status in snapshot.machines} == known
    document = json.loads(json.dumps(snapshot_json(snapshot)))
    (tiles,) = document["fleets"]
    assert tiles["holder"] == {"name": "me", "alive": True}
    assert tiles["live"] is True
    assert [hold["machine_id"] for hold in tiles["holds"]] == ["id-vm1"]
    assert document["exit_code"] == 1
    assert document["stale"] is False


@pytest.mark.parametrize(
    ("period", "fresh", "stale"),
    [(5 * MINUTE, 14 * MINUTE, 16 * MINUTE), (HOUR, 110 * MINUTE, 130 * MINUTE)],
)
@in_fake_world
async def test_staleness_allows_for_a_schedule(world, period, fresh, stale):
    world.add()
    assert codes(await snapshot_of(world)) == ["stale"]
    for _ in range(3):
        await sleep(period)
        await world.sweep()
    await sleep(fresh)
    assert (await snapshot_of(world)).exit_code == 0
    await sleep(stale - fresh)
    snapshot = await snapshot_of(world)
    assert (codes(snapshot), snapshot.exit_code) == (["stale"], 1)
    assert "no fleetwatch has checked" in snapshot.problems[0].message


@in_fake_world
async def test_a_daemon_is_missed_sooner(world):
    world.add()
    await world.sweep()
    await world.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    await sleep(3 * MINUTE)
    (problem,) = (await snapshot_of(world)).problems
    assert "process 1 on ctl is running, but has not listed it for 3 min" in problem.message


@in_fake_world
async def test_a_failed_listing_and_a_forgotten_owed_start_are_told(world):
    world.add(gpu=BAD)
    world.capacity = False
    await world.sweep()
    world.failures["list"] = [CloudFailure(ErrorKind.DENIED, "Denied", "no right to read")] * 9
    await world.sweep(wait=False)
    assert (await snapshot_of(world)).exit_code == 3
    renamed = await snapshot_of(world, name="other")
    assert [status.record.machine.name for status in renamed.abandoned] == ["vm0"]


@pytest.mark.parametrize(("absence", "doubted"), [(90, False), (HOUR, True)])
@in_fake_world
async def test_verdicts_from_before_a_long_absence_are_doubted_at_first(world, absence, doubted):
    world.add()
    await world.sweep()
    await sleep(absence)
    async with world.running_engine():
        assert (await snapshot_of(world)).fleets[0].is_catching_up == doubted
        await sleep(MINUTE)
        assert not (await snapshot_of(world)).fleets[0].is_catching_up


@in_fake_world
async def test_a_sweep_and_status_both_tell_of_a_storm(world):
    world.add(10, gpu=BAD)
    outcome = await world.sweep(mode="observe")
    snapshot = await snapshot_of(world, mode="observe")
    assert codes(snapshot) == ["storm"]
    assert outcome.problems == snapshot.problems


@in_fake_world
async def test_a_sweep_and_status_both_tell_of_a_silent_fleet(world):
    world.add(4)
    for vm in world.vms.values():
        vm.silent = True
    outcome = await world.sweep()
    snapshot = await snapshot_of(world)
    assert codes(snapshot) == ["silent"]
    assert outcome.problems == snapshot.problems
