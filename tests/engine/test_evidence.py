"""Whether a finding is this machine's own, and enough to act on."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import EccCounts, Symptom, Verdict
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    in_fake_world,
)

WORKING = replace(GOOD, **IN_USE)
NO_COUNTERS = replace(WORKING, ecc_enabled=None, volatile=EccCounts(), lifetime=EccCounts())
HOST_FAILED = Symptom("cloud.host_failed", "its host fails a check")
MOVE = [("stop", "vm0"), ("start", "vm0")]
XID = Symptom("xid.79", "fell off the bus")


def logged(line="CUDA error: uncorrectable ECC error encountered", code="job.ecc", **evidence):
    evidence = {"line": line, "count": 1, "local": True, "file": "/job.log"} | evidence
    verdict = Verdict.MOVE if code.startswith("pattern.") else None
    return Symptom(
        code, "a job logged an error", evidence | {"relayed": "relayed" in evidence}, verdict
    )


async def log_for_a_while(world, names, make_line):
    for minute in range(10):
        for name in names:
            if world.vms[name].boots == 1:
                world.vms[name].log.append(make_line(minute))
        await sleep(MINUTE)


def last_verdict(world, name):
    return [event for event in world.events_named("machine.verdict") if event["machine"] == name][
        -1
    ]


async def codes(world, **keys):
    outcome = await world.sweep(mode="observe", **keys)
    return [finding.code for finding in outcome.machines[-1].record.findings]


@pytest.mark.parametrize(
    ("code", "silent", "peers", "first_call"),
    [
        ("cloud.host_failed", False, 0, None),
        ("cloud.host_failed", True, 3, "stop"),
        ("cloud.impaired", True, 3, "reboot"),
        ("cloud.impaired", True, 0, None),
        ("cloud.impaired", False, 3, None),
        ("cloud.retirement", True, 3, None),
    ],
)
@in_fake_world
async def test_the_clouds_own_findings(world, code, silent, peers, first_call):
    world.add(1 + peers)
    async with world.running_engine():
        world.vms["vm0"].set(symptoms=(Symptom(code, "so says the cloud"),))
        world.vms["vm0"].silent = silent
        await sleep(3 * MINUTE)
    assert world.calls[:1] == ([(first_call, "vm0")] if first_call else [])
    assert code in str(world.events_named("machine.verdict"))


@pytest.mark.parametrize(
    ("gpu", "line"),
    [
        (WORKING, logged(relayed=True)),
        (NO_COUNTERS, logged(relayed=True)),
        (WORKING, logged("retrying after vm3 met an uncorrectable ECC error")),
        (WORKING, logged("worker vm3.internal.example: uncorrectable ECC error")),
        (WORKING, logged(local=False)),
        (NO_COUNTERS, logged(local=False)),
    ],
)
@in_fake_world
async def test_a_line_that_may_be_anothers_only_warns_however_often_it_comes(world, gpu, line):
    world.add(5, gpu=gpu)
    async with world.running_engine():
        await log_for_a_while(world, ["vm0"], lambda _: line)
    assert world.calls == []
    assert last_verdict(world, "vm0")["verdict"] == "warn"


@in_fake_world
async def test_one_line_beside_clean_counters_only_warns(world):
    world.add(5, gpu=WORKING)
    async with world.running_engine():
        world.vms["vm0"].log.append(logged())
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_a_line_that_recurs_here_alone_moves_the_machine_but_marks_no_card(world):
    world.add(5, gpu=WORKING)
    async with world.running_engine():
        await log_for_a_while(world, ["vm0"], lambda minute: logged(f"{minute}: ECC error"))
    assert world.called("stop") == ["vm0"]
    assert await world.store.bad_cards(["GPU-vm0-1"], 0) == set()


@in_fake_world
async def test_one_line_is_enough_where_the_card_shows_no_counters(world):
    world.add(5, gpu=NO_COUNTERS)
    async with world.running_engine():
        world.vms["vm0"].log.append(logged())
        await sleep(35)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_a_line_that_recurs_on_a_peer_too_only_warns(world):
    world.add(10, gpu=WORKING)
    numbers = iter(range(100))
    async with world.running_engine():
        await log_for_a_while(world, ["vm0", "vm1"], lambda _: logged(f"error {next(numbers)}"))
    assert world.calls == []


@pytest.mark.slow
@pytest.mark.parametrize("code", ["job.ecc", "pattern.fatal"])
@pytest.mark.parametrize("gpu", [WORKING, NO_COUNTERS, replace(BAD, **IN_USE)])
@pytest.mark.parametrize("local", [True, False])
@in_fake_world
async def test_a_shared_log_moves_no_machine(world, code, gpu, local):
    world.add(2, gpu=gpu)
    world.add(8, gpu=WORKING)
    async with world.running_engine():
        await log_for_a_while(world, world.vms, lambda n: logged(f"error {n}", code, local=local))
        for name in list(world.vms)[1:]:  # which leaves one machine alone with the line
            world.reboot(name)
            world.vms[name].gpu = WORKING
        await sleep(HOUR)
    assert world.calls == []
    assert "move now" not in [
        f"{event['verdict']} {event.get('urgency')}"
        for event in world.events_named("machine.verdict")
    ]


@in_fake_world
async def test_a_shared_log_moves_no_machine_from_cron(world):
    world.add(10, gpu=NO_COUNTERS)
    await world.sweep()
    for vm in world.vms.values():
        vm.log.append(logged())
    assert (await world.sweep()).exit_code == 0
    assert world.calls == []


@in_fake_world
async def test_the_users_pattern_is_trusted_within_one_sweep(world):
    world.add(10, gpu=WORKING)
    await world.sweep()
    world.vms["vm0"].log.append(logged("FATAL on vm3", "pattern.fatal", local=False, relayed=True))
    world.vms["vm1"].log.append(logged("FATAL: disk", "pattern.fatal"))
    await world.sweep()
    assert sorted(world.called("stop")) == ["vm0", "vm1"]


@in_fake_world
async def test_a_slow_nvidia_smi_is_never_a_fault_however_many_probes_meet_it(world):
    world.add(gpu=WORKING).symptoms = (Symptom("smi.timeout", "slow"),)
    async with world.running_engine():
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_a_sweep_waits_for_a_slow_nvidia_smi(world):
    vm = world.add(gpu=BROKEN)
    vm.gpu, vm.symptoms = GOOD, (Symptom("smi.timeout", "slow", {"running_s": 20}),)
    async with world.running_engine(settle=False) as engine:
        await sleep(15)
        vm.gpu, vm.symptoms = BROKEN, ()
        await engine.settled(follow_through=False)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_windows_is_watched_by_api_alone(world):
    world.add(is_windows=True).silent_boots = 99
    world.add(4)
    async with world.running_engine(drain="x", ready="x") as engine:
        world.evict("vm0")
        await sleep(HOUR)
        await world.order("move", "vm0")
        await sleep(HOUR)
        outcome = await engine.outcome()
    assert [call for call, _ in world.calls] == ["start", "stop", "start"]
    assert (outcome.exit_code, len(world.events_named("order.done"))) == (0, 1)


@in_fake_world
async def test_a_failed_host_check_must_last_and_then_waits_for_idle(world):
    vm = world.add(gpu=WORKING, symptoms=(HOST_FAILED,))
    async with world.running_engine():
        await sleep(4 * MINUTE)
        assert last_verdict(world, "vm0")["verdict"] == "warn"
        await sleep(HOUR)
        assert (world.calls, last_verdict(world, "vm0")["urgency"]) == ([], "idle")
        vm.gpu = GOOD
        await sleep(MINUTE)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_a_machine_is_probed_again_if_its_address_was_another_machines(world):
    vm, get = world.add(), world.get

    async def get_new_address(machine):
        vm.set(private_address="127.0.0.2")
        vm.gpu = GOOD  # the bad card was that of the clone at its old address
        return await get(machine)

    async with world.running_engine():
        vm.gpu, world.get = replace(BROKEN, uuid="GPU-clone"), get_new_address
        await sleep(HOUR)
    assert world.timeline("vm0") == ["machine.verdict move", "machine.verdict healthy"]


@in_fake_world
async def test_a_repair_is_cancelled_if_peers_show_its_line_during_the_drain(world):
    world.add(5, gpu=NO_COUNTERS)
    world.hook_statuses["drain"] = None
    async with world.running_engine(hook_timeout="10m", drain="x", ready="x"):
        world.vms["vm0"].log.append(logged())
        await sleep(45)
        world.vms["vm1"].log.append(logged())
        await sleep(20 * MINUTE)
    assert world.calls == [("drain", "vm0"), ("ready", "vm0")]


@in_fake_world
async def test_a_line_on_a_shared_disk_is_not_its_own_while_no_peer_answers(world):
    world.add(2, gpu=replace(BAD, **IN_USE))
    async with world.running_engine():
        world.vms["vm1"].silent = True
        world.vms["vm0"].log.append(logged(local=False))
        await sleep(5 * MINUTE)
    assert world.calls == []


@in_fake_world
async def test_our_own_lost_network_does_not_make_a_failed_host_check_urgent(world):
    world.add(gpu=WORKING, symptoms=(HOST_FAILED,))
    world.add(gpu=WORKING)
    async with world.running_engine():
        await sleep(20 * MINUTE)
        for vm in world.vms.values():
            vm.silent = True
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_a_failed_host_marks_no_card(world):
    world.add(symptoms=(HOST_FAILED,))
    async with world.running_engine():
        await sleep(7 * MINUTE)
    assert world.called("start") == ["vm0"]
    assert await world.store.bad_cards(["GPU-vm0-1"], 0) == set()


@in_fake_world
async def test_a_machine_with_no_gpu_can_only_be_quoting_a_cuda_error(world):
    world.add(has_gpu=False)
    probe = world.probe

    async def probe_without_gpus(record, fleet):
        return replace(await probe(record, fleet), gpus=None, has_smi=False)

    world.probe = probe_without_gpus
    async with world.running_engine():
        await log_for_a_while(world, ["vm0"], lambda minute: logged(f"task {minute}: ECC error"))
    assert world.calls == []


@in_fake_world
async def test_windows_is_no_new_boot_for_want_of_a_ready_hook(world):
    world.add(
        is_windows=True, symptoms=(replace(HOST_FAILED, evidence={"since": "2020-01-01T00:00Z"}),)
    )
    await world.sweep(ready="x")
    assert (world.calls, world.block_codes("vm0")) == ([], ["busy"])


@in_fake_world
async def test_a_line_read_once_counts_against_its_boot_and_no_other(world):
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


@in_fake_world
async def test_gpus_are_counted_against_the_size(world):
    world.add(size="Standard_NV72ads_A10_v5")
    assert await codes(world) == ["gpu.missing"]
    assert await codes(world, gpus=1) == []
