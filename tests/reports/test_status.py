import json
from asyncio import sleep

import pytest

from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.reports import status_json
from fleetwatch.reports.status import take_snapshot
from fleetwatch.reports.terminal import board
from tests.support.virtual import BAD, HOUR, MINUTE, fleet, virtual


async def taken(sky, **keys):
    return await take_snapshot([fleet(**keys)], sky.store, sky.clock())


def codes(shot):
    return [each.code for each in shot.problems]


@virtual
async def test_the_store_alone_tells_what_the_engine_knows(sky):
    sky.add(6)
    sky.add(gpu=BAD)
    await sky.hold("vm1")
    async with sky.watched(mode="observe") as engine:
        await sleep(MINUTE)
        shot = await taken(sky, mode="observe")
        told = {each.record.machine.id: each for each in engine.standings()}
    assert {each.record.machine.id: each for each in shot.machines} == told
    document = json.loads(json.dumps(status_json.status(shot)))
    (tiles,) = document["fleets"]
    assert (tiles["holder"], tiles["live"]) == ({"name": "me", "alive": True}, True)
    assert [each["machine_id"] for each in tiles["holds"]] == ["id-vm1"]
    assert (document["exit_code"], document["stale"]) == (1, False)


@pytest.mark.parametrize(
    ("period", "fresh", "stale"),
    [(5 * MINUTE, 14 * MINUTE, 16 * MINUTE), (HOUR, 110 * MINUTE, 130 * MINUTE)],
)
@virtual
async def test_staleness_allows_for_a_schedule(sky, period, fresh, stale):
    sky.add()
    assert codes(await taken(sky)) == ["stale"]
    for _ in range(3):
        await sleep(period)
        await sky.sweep()
    await sleep(fresh)
    assert (await taken(sky)).exit_code == 0
    await sleep(stale - fresh)
    shot = await taken(sky)
    assert (codes(shot), shot.exit_code) == (["stale"], 1)
    assert "no fleetwatch has looked" in shot.problems[0].message


@virtual
async def test_a_daemon_is_missed_sooner(sky):
    sky.add()
    await sky.sweep()
    await sky.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    await sleep(3 * MINUTE)
    (problem,) = (await taken(sky)).problems
    assert "process 1 on ctl holds it, but has not listed it for 3 min" in problem.message


@virtual
async def test_a_failed_listing_and_a_forgotten_debt_are_told(sky):
    sky.add(gpu=BAD)
    sky.capacity = False
    await sky.sweep()
    sky.troubles["list"] = [Failure(Trouble.DENIED, "Denied", "no right to read")] * 9
    await sky.sweep(wait=False)
    assert (await taken(sky)).exit_code == 3
    renamed = await taken(sky, name="other")
    assert [each.record.machine.name for each in renamed.abandoned] == ["vm0"]


@pytest.mark.parametrize(("absence", "doubted"), [(90, False), (HOUR, True)])
@virtual
async def test_verdicts_from_before_a_long_absence_are_doubted_at_first(sky, absence, doubted):
    sky.add()
    await sky.sweep()
    await sleep(absence)
    async with sky.watched():
        assert (await taken(sky)).fleets[0].is_catching_up == doubted
        await sleep(MINUTE)
        assert not (await taken(sky)).fleets[0].is_catching_up


@virtual
async def test_a_daemon_that_still_repairs_is_not_passed_off_as_observing(sky):
    sky.add()
    await sky.sweep()
    await sky.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    for mode in ("observe", "repair"):
        shown = board.lines(board.Board(await taken(sky, mode=mode), ()), in_full=False)
        assert any("daemon is not in" in line.plain for line in shown) == (mode == "observe")


@virtual
async def test_a_start_is_named_once(sky):
    sky.add(5)
    async with sky.watched():
        sky.evict("vm0")
        await sleep(45)
        shown = board.lines(board.Board(await taken(sky), ()), in_full=False)
    [row] = [line.plain for line in shown if line.plain.startswith("vm0")]
    assert ("it was probably evicted" in row, "start:" in row) == (True, False)


@virtual
async def test_a_sweep_and_status_both_tell_of_a_storm(sky):
    sky.add(10, gpu=BAD)
    outcome = await sky.sweep(mode="observe")
    shot = await taken(sky, mode="observe")
    assert codes(shot) == ["storm"]
    assert outcome.problems == shot.problems


@virtual
async def test_a_sweep_and_status_both_tell_of_a_silent_fleet(sky):
    sky.add(4)
    for vm in sky.vms.values():
        vm.silent = True
    outcome = await sky.sweep()
    shot = await taken(sky)
    assert codes(shot) == ["silent"]
    assert outcome.problems == shot.problems
