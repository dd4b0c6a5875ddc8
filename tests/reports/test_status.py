import json
from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.reports import status, status_board
from fleetwatch.reports.status import take_snapshot
from tests.support.fake_world import BAD, HOUR, MINUTE, fleet, in_fake_world


async def taken(world, **keys):
    return await take_snapshot([fleet(**keys)], world.store, world.clock())


def codes(shot):
    return [problem.code for problem in shot.problems]


@in_fake_world
async def test_the_store_alone_tells_what_the_engine_knows(world):
    world.add(6)
    world.add(gpu=BAD)
    await world.hold("vm1")
    async with world.running_engine(mode="observe") as engine:
        await sleep(MINUTE)
        shot = await taken(world, mode="observe")
        told = {status.record.machine.id: status for status in engine.machine_statuses()}
    assert {status.record.machine.id: status for status in shot.machines} == told
    document = json.loads(json.dumps(status.snapshot_json(shot)))
    (tiles,) = document["fleets"]
    assert (tiles["holder"], tiles["live"]) == ({"name": "me", "alive": True}, True)
    assert [hold["machine_id"] for hold in tiles["holds"]] == ["id-vm1"]
    assert (document["exit_code"], document["stale"]) == (1, False)


@pytest.mark.parametrize(
    ("period", "fresh", "stale"),
    [(5 * MINUTE, 14 * MINUTE, 16 * MINUTE), (HOUR, 110 * MINUTE, 130 * MINUTE)],
)
@in_fake_world
async def test_staleness_allows_for_a_schedule(world, period, fresh, stale):
    world.add()
    assert codes(await taken(world)) == ["stale"]
    for _ in range(3):
        await sleep(period)
        await world.sweep()
    await sleep(fresh)
    assert (await taken(world)).exit_code == 0
    await sleep(stale - fresh)
    shot = await taken(world)
    assert (codes(shot), shot.exit_code) == (["stale"], 1)
    assert "no fleetwatch has looked" in shot.problems[0].message


@in_fake_world
async def test_a_daemon_is_missed_sooner(world):
    world.add()
    await world.sweep()
    await world.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    await sleep(3 * MINUTE)
    (problem,) = (await taken(world)).problems
    assert "process 1 on ctl holds it, but has not listed it for 3 min" in problem.message


@in_fake_world
async def test_a_failed_listing_and_a_forgotten_debt_are_told(world):
    world.add(gpu=BAD)
    world.capacity = False
    await world.sweep()
    world.failures["list"] = [CloudFailure(ErrorKind.DENIED, "Denied", "no right to read")] * 9
    await world.sweep(wait=False)
    assert (await taken(world)).exit_code == 3
    renamed = await taken(world, name="other")
    assert [status.record.machine.name for status in renamed.abandoned] == ["vm0"]


@pytest.mark.parametrize(("absence", "doubted"), [(90, False), (HOUR, True)])
@in_fake_world
async def test_verdicts_from_before_a_long_absence_are_doubted_at_first(world, absence, doubted):
    world.add()
    await world.sweep()
    await sleep(absence)
    async with world.running_engine():
        assert (await taken(world)).fleets[0].is_catching_up == doubted
        await sleep(MINUTE)
        assert not (await taken(world)).fleets[0].is_catching_up


@in_fake_world
async def test_a_daemon_that_still_repairs_is_not_passed_off_as_observing(world):
    world.add()
    await world.sweep()
    await world.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    for mode in ("observe", "repair"):
        shown = status_board.lines(
            status_board.StatusBoard(await taken(world, mode=mode), ()), in_full=False
        )
        assert any("daemon is not in" in line.plain for line in shown) == (mode == "observe")


@in_fake_world
async def test_a_start_is_named_once(world):
    world.add(5)
    async with world.running_engine():
        world.evict("vm0")
        await sleep(45)
        shown = status_board.lines(status_board.StatusBoard(await taken(world), ()), in_full=False)
    [row] = [line.plain for line in shown if line.plain.startswith("vm0")]
    assert ("it was probably evicted" in row, "start:" in row) == (True, False)


@in_fake_world
async def test_a_sweep_and_status_both_tell_of_a_storm(world):
    world.add(10, gpu=BAD)
    outcome = await world.sweep(mode="observe")
    shot = await taken(world, mode="observe")
    assert codes(shot) == ["storm"]
    assert outcome.problems == shot.problems


@in_fake_world
async def test_a_sweep_and_status_both_tell_of_a_silent_fleet(world):
    world.add(4)
    for vm in world.vms.values():
        vm.silent = True
    outcome = await world.sweep()
    shot = await taken(world)
    assert codes(shot) == ["silent"]
    assert outcome.problems == shot.problems
