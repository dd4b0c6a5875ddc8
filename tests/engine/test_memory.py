from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import EccCounts, Symptom, Verdict
from tests.support.fake_world import BAD, GOOD, HOUR, MINUTE, in_fake_world

MOVE = [("stop", "vm0"), ("start", "vm0")]
XID = Symptom("xid.79", "fell off the bus")
CARD = replace(GOOD, uuid="GPU-bad")
REPAIRED = replace(CARD, lifetime=EccCounts(2), repaired=2)


async def codes(world, **keys):
    outcome = await world.sweep(mode="observe", **keys)
    return [finding.code for finding in outcome.machines[-1].record.findings]


@in_fake_world
async def test_a_line_read_once_convicts_its_boot_and_no_other(world):
    world.add().log.append(XID)
    assert await codes(world) == await codes(world) == ["xid.79"]
    assert (await world.sweep()).exit_code == 0
    assert world.calls == MOVE


@in_fake_world
async def test_a_rule_can_be_overridden(world):
    world.add().log.append(XID)
    assert (await world.sweep(rules={"xid": {"79": "warn"}})).exit_code == 0
    assert world.calls == []


@in_fake_world
async def test_an_override_never_turns_a_check_that_timed_out_into_an_action(world):
    world.add().symptoms = (Symptom("check.dcgm", "timed out", verdict=Verdict.WARN),)
    await world.sweep(rules={"check.dcgm": "move"})
    assert world.calls == []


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
    assert world.named("repair.succeeded")[0]["evidence"] == {"hardware": hardware}


@in_fake_world
async def test_the_same_card_after_a_move_is_redeployed_even_if_it_looks_clean(world):
    vm = world.add(gpu=CARD)
    vm.log, vm.next_gpus = [XID], [CARD]
    await world.sweep()
    assert world.calls == [*MOVE, ("redeploy", "vm0")]
    assert world.named("repair.failed")[0]["evidence"] == {"hardware": "same"}


@in_fake_world
async def test_gpus_are_counted_against_the_size(world):
    world.add(size="Standard_NV72ads_A10_v5")
    assert await codes(world) == ["gpu.missing"]
    assert await codes(world, gpus=1) == []


async def fail_at(world, rates, minutes, counts="failed", **keys):
    """Returns the machines that were blamed. `rates` are jobs a minute, by machine."""
    world.add(len(rates))
    world.counts = dict.fromkeys(world.vms, 5000 if counts == "failed" else 0)
    async with world.running_engine(queue={"command": "x", "counts": counts}, **keys):
        for _ in range(minutes):
            for (name, vm), rate in zip(world.vms.items(), rates, strict=True):
                world.counts[name] += rate if vm.boots == 1 else 0
            await sleep(MINUTE)
    verdicts = world.named("machine.verdict")
    return {each["machine"] for each in verdicts if each.get("code") == "work.fails_fast"}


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
    assert (world.calls, len(world.named("fleet.job_failing"))) == ([], 1)


@pytest.mark.parametrize("counts", ["failed", "in_flight"])
@in_fake_world
async def test_an_outlier_is_moved_once_though_its_old_count_stays(world, counts):
    await fail_at(world, [3, 0.01, 0.01, 0.01], 60, counts, rules={"work.fails_fast": "move"})
    assert world.calls == MOVE


@in_fake_world
async def test_a_busy_worker_among_idle_ones_is_not_out_of_line(world):
    assert await fail_at(world, [3, 0, 0, 0], 30, "in_flight") == set()
