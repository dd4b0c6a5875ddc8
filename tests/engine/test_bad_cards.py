"""A GPU that a machine has left as bad is known wherever it turns up."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import EccCounts, Symptom
from tests.support.fake_world import BAD, GOOD, HOUR, in_fake_world

XID = Symptom("xid.79", "fell off the bus")
CARD = replace(GOOD, uuid="GPU-bad")
REPAIRED = replace(CARD, lifetime=EccCounts(2), repaired=2)
MOVE = [("stop", "vm0"), ("start", "vm0")]


async def codes(world, **keys):
    outcome = await world.sweep(mode="observe", **keys)
    return [finding.code for finding in outcome.machines[-1].record.findings]


@pytest.mark.parametrize(
    ("card", "days", "expected"),
    [
        (CARD, 1, ["card.known"]),
        (REPAIRED, 29, ["ecc.unrepaired"]),
        (REPAIRED, 31, ["ecc.repaired"]),
    ],
)
@in_fake_world
async def test_a_card_that_we_left_is_known_on_any_machine_for_30_days(world, card, days, expected):
    world.add(gpu=CARD).log.append(XID)
    await world.sweep()
    await sleep(days * 24 * HOUR)
    world.add(gpu=card)
    assert await codes(world) == expected


@pytest.mark.parametrize(
    ("gpu", "hardware"), [(BAD, "changed"), (replace(BAD, virtual=True), "unknown")]
)
@in_fake_world
async def test_a_move_records_whether_the_hardware_changed(world, gpu, hardware):
    world.add(gpu=gpu).next_gpus = [replace(GOOD, virtual=gpu.virtual)]
    await world.sweep()
    assert world.events_named("repair.succeeded")[0]["evidence"] == {"hardware": hardware}


@in_fake_world
async def test_the_same_card_after_a_move_is_redeployed_even_if_it_looks_clean(world):
    vm = world.add(gpu=CARD)
    vm.log, vm.next_gpus = [XID], [CARD]
    await world.sweep()
    assert world.calls == [*MOVE, ("redeploy", "vm0")]
    assert world.events_named("repair.failed")[0]["evidence"] == {"hardware": "same"}
