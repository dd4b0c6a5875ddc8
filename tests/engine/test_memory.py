from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.gpu import EccCounts
from fleetwatch.model.health import Symptom, Verdict
from tests.support.virtual import BAD, GOOD, HOUR, MINUTE, virtual

MOVE = [("stop", "vm0"), ("start", "vm0")]
XID = Symptom("xid.79", "fell off the bus")
CARD = replace(GOOD, uuid="GPU-bad")
REPAIRED = replace(CARD, lifetime=EccCounts(2), repaired=2)


async def codes(sky, **keys):
    outcome = await sky.sweep(mode="observe", **keys)
    return [finding.code for finding in outcome.machines[-1].record.findings]


@virtual
async def test_a_line_read_once_convicts_its_boot_and_no_other(sky):
    sky.add().log.append(XID)
    assert await codes(sky) == await codes(sky) == ["xid.79"]
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == MOVE


@virtual
async def test_a_rule_can_be_overridden(sky):
    sky.add().log.append(XID)
    assert (await sky.sweep(rules={"xid": {"79": "warn"}})).exit_code == 0
    assert sky.calls == []


@virtual
async def test_an_override_never_turns_a_check_that_timed_out_into_an_action(sky):
    sky.add().symptoms = (Symptom("check.dcgm", "timed out", verdict=Verdict.WARN),)
    await sky.sweep(rules={"check.dcgm": "move"})
    assert sky.calls == []


@pytest.mark.parametrize(
    ("card", "days", "expected"),
    [
        (CARD, 1, ["card.known"]),
        (REPAIRED, 29, ["ecc.unrepaired"]),
        (REPAIRED, 31, ["ecc.repaired"]),
    ],
)
@virtual
async def test_a_card_that_we_left_is_known_on_any_machine_for_30_days(sky, card, days, expected):
    sky.add(gpu=CARD).log.append(XID)
    await sky.sweep()
    await sleep(days * 24 * HOUR)
    sky.add(gpu=card)
    assert await codes(sky) == expected


@pytest.mark.parametrize(
    ("gpu", "hardware"), [(BAD, "changed"), (replace(BAD, virtual=True), "unknown")]
)
@virtual
async def test_a_move_records_whether_the_hardware_changed(sky, gpu, hardware):
    sky.add(gpu=gpu).next_gpus = [replace(GOOD, virtual=gpu.virtual)]
    await sky.sweep()
    assert sky.named("repair.succeeded")[0]["evidence"] == {"hardware": hardware}


@virtual
async def test_the_same_card_after_a_move_is_redeployed_even_if_it_looks_clean(sky):
    vm = sky.add(gpu=CARD)
    vm.log, vm.next_gpus = [XID], [CARD]
    await sky.sweep()
    assert sky.calls == [*MOVE, ("redeploy", "vm0")]
    assert sky.named("repair.failed")[0]["evidence"] == {"hardware": "same"}


@virtual
async def test_gpus_are_counted_against_the_size(sky):
    sky.add(size="Standard_NV72ads_A10_v5")
    assert await codes(sky) == ["gpu.missing"]
    assert await codes(sky, gpus=1) == []


async def fail_at(sky, rates, minutes, counts="failed", **keys):
    """Returns the machines that were blamed. `rates` are jobs a minute, by machine."""
    sky.add(len(rates))
    sky.counts = dict.fromkeys(sky.vms, 5000 if counts == "failed" else 0)
    async with sky.watched(queue={"command": "x", "counts": counts}, **keys):
        for _ in range(minutes):
            for (name, vm), rate in zip(sky.vms.items(), rates, strict=True):
                sky.counts[name] += rate if vm.boots == 1 else 0
            await sleep(MINUTE)
    verdicts = sky.named("machine.verdict")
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
@virtual
async def test_only_a_worker_far_out_of_line_is_blamed(sky, rates, blamed):
    assert await fail_at(sky, rates, 30) == blamed
    assert sky.calls == []


@virtual
async def test_when_all_fail_alike_the_job_is_at_fault(sky):
    await fail_at(sky, [3, 4, 3, 2], 30, rules={"work.fails_fast": "move"})
    assert (sky.calls, len(sky.named("fleet.job_failing"))) == ([], 1)


@pytest.mark.parametrize("counts", ["failed", "in_flight"])
@virtual
async def test_an_outlier_is_moved_once_though_its_old_count_stays(sky, counts):
    await fail_at(sky, [3, 0.01, 0.01, 0.01], 60, counts, rules={"work.fails_fast": "move"})
    assert sky.calls == MOVE


@virtual
async def test_a_busy_worker_among_idle_ones_is_not_out_of_line(sky):
    assert await fail_at(sky, [3, 0, 0, 0], 30, "in_flight") == set()
