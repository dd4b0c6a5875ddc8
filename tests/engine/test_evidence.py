"""Is the evidence this machine's own?"""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.gpu import EccCounts
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.machine import Action
from tests.support.virtual import BAD, BROKEN, GOOD, HOUR, IN_USE, MINUTE, virtual

WORKING = replace(GOOD, **IN_USE)
NO_COUNTERS = replace(WORKING, ecc_enabled=None, volatile=EccCounts(), lifetime=EccCounts())
HOST_FAILED = Symptom("cloud.host_failed", "its host fails a check")
IMPAIRED = Symptom("cloud.impaired", "it fails a check")


def logged(line="CUDA error: uncorrectable ECC error encountered", code="job.ecc", **evidence):
    evidence = {"line": line, "count": 1, "local": True, "file": "/job.log"} | evidence
    verdict = Verdict.MOVE if code.startswith("pattern.") else None
    return Symptom(
        code, "a job logged an error", evidence | {"relayed": "relayed" in evidence}, verdict
    )


async def log_for_a_while(sky, names, make_line):
    for minute in range(10):
        for name in names:
            if sky.vms[name].boots == 1:
                sky.vms[name].log.append(make_line(minute))
        await sleep(MINUTE)


def last_verdict(sky, name):
    return [event for event in sky.named("machine.verdict") if event["machine"] == name][-1]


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
@virtual
async def test_a_line_that_may_be_anothers_only_warns_however_often_it_comes(sky, gpu, line):
    sky.add(5, gpu=gpu)
    async with sky.watched():
        await log_for_a_while(sky, ["vm0"], lambda _: line)
    assert sky.calls == []
    assert last_verdict(sky, "vm0")["verdict"] == "warn"


@virtual
async def test_one_line_beside_clean_counters_only_warns(sky):
    sky.add(5, gpu=WORKING)
    async with sky.watched():
        sky.vms["vm0"].log.append(logged())
        await sleep(HOUR)
    assert sky.calls == []


@virtual
async def test_a_line_that_recurs_here_alone_moves_the_machine_but_marks_no_card(sky):
    sky.add(5, gpu=WORKING)
    async with sky.watched():
        await log_for_a_while(sky, ["vm0"], lambda minute: logged(f"{minute}: ECC error"))
    assert sky.called("stop") == ["vm0"]
    assert await sky.store.bad_cards(["GPU-vm0-1"], 0) == set()


@virtual
async def test_one_line_is_enough_where_the_card_shows_no_counters(sky):
    sky.add(5, gpu=NO_COUNTERS)
    async with sky.watched():
        sky.vms["vm0"].log.append(logged())
        await sleep(35)
    assert sky.called("stop") == ["vm0"]


@virtual
async def test_a_line_that_recurs_on_a_peer_too_only_warns(sky):
    sky.add(10, gpu=WORKING)
    numbers = iter(range(100))
    async with sky.watched():
        await log_for_a_while(sky, ["vm0", "vm1"], lambda _: logged(f"error {next(numbers)}"))
    assert sky.calls == []


@pytest.mark.slow
@pytest.mark.parametrize("code", ["job.ecc", "pattern.fatal"])
@pytest.mark.parametrize("gpu", [WORKING, NO_COUNTERS, replace(BAD, **IN_USE)])
@pytest.mark.parametrize("local", [True, False])
@virtual
async def test_a_shared_log_moves_no_machine(sky, code, gpu, local):
    sky.add(2, gpu=gpu)
    sky.add(8, gpu=WORKING)
    async with sky.watched():
        await log_for_a_while(sky, sky.vms, lambda n: logged(f"error {n}", code, local=local))
        for name in list(sky.vms)[1:]:  # which leaves one machine alone with the line
            sky.reboot(name)
            sky.vms[name].gpu = WORKING
        await sleep(HOUR)
    assert sky.calls == []
    assert "move now" not in [
        f"{e['verdict']} {e.get('urgency')}" for e in sky.named("machine.verdict")
    ]


@virtual
async def test_a_shared_log_moves_no_machine_from_cron(sky):
    sky.add(10, gpu=NO_COUNTERS)
    await sky.sweep()
    for vm in sky.vms.values():
        vm.log.append(logged())
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == []


@virtual
async def test_the_users_pattern_is_trusted_within_one_sweep(sky):
    sky.add(10, gpu=WORKING)
    await sky.sweep()
    sky.vms["vm0"].log.append(logged("FATAL on vm3", "pattern.fatal", local=False, relayed=True))
    sky.vms["vm1"].log.append(logged("FATAL: disk", "pattern.fatal"))
    await sky.sweep()
    assert sorted(sky.called("stop")) == ["vm0", "vm1"]


@virtual
async def test_a_slow_nvidia_smi_is_never_a_fault_however_many_probes_meet_it(sky):
    sky.add(gpu=WORKING).symptoms = (Symptom("smi.timeout", "slow"),)
    async with sky.watched():
        await sleep(HOUR)
    assert sky.calls == []


@virtual
async def test_a_sweep_waits_for_a_slow_nvidia_smi(sky):
    vm = sky.add(gpu=BROKEN)
    vm.gpu, vm.symptoms = GOOD, (Symptom("smi.timeout", "slow", {"running_s": 20}),)
    async with sky.watched(settle=False) as engine:
        await sleep(15)
        vm.gpu, vm.symptoms = BROKEN, ()
        await engine.settled(follow_through=False)
    assert sky.called("stop") == ["vm0"]


@pytest.mark.slow
@virtual
async def test_a_boot_that_never_offers_ssh_gets_one_reboot_and_no_move(sky):
    sky.add().silent_boots = 99
    sky.add(4)
    async with sky.watched(interval="2m"):
        for _ in range(3):
            sky.evict("vm0")
            await sleep(8 * HOUR)
    assert [call for call, _ in sky.calls] == ["start", "reboot", "start", "start"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "minutes"),
    [
        ({"size": "g4dn.metal"}, 20),
        ({"size": "p5.48xlarge"}, 10),
        ({"initializing": True}, 30),
    ],
)
@virtual
async def test_a_boot_is_allowed_the_time_that_its_kind_takes(sky, fields, minutes):
    fleet = Ec2Fleet(name="tiles", cloud="ec2", region="us-east-1", all=True, mode="repair", gpus=1)
    sky.add(cloud="ec2", scope="us-east-1", **fields)
    sky.add(4, cloud="ec2", scope="us-east-1")
    async with sky.watched(fleet):
        sky.boot_takes = minutes * MINUTE
        sky.evict("vm0")
        await sleep(2 * HOUR)
    assert sky.calls == [("start", "vm0")]


@virtual
async def test_a_boot_is_allowed_the_time_that_the_last_one_took(sky):
    sky.add(5)
    async with sky.watched():
        sky.boot_takes = 10 * MINUTE
        for _ in range(2):
            sky.evict("vm0")
            await sleep(HOUR)
    assert [call for call, _ in sky.calls] == ["start", "reboot", "start"]


@virtual
async def test_the_users_boot_grace_is_taken_as_it_is(sky):
    sky.add(size="Standard_NV72ads_A10_v5", initializing=True).silent_boots = 1
    sky.add(4)
    async with sky.watched(gpus=1, boot_grace="2m"):
        sky.evict("vm0")
        await sleep(5 * MINUTE)
    assert sky.called("reboot") == ["vm0"]


@virtual
async def test_old_answers_of_its_peers_do_not_speak_against_a_silent_machine(sky):
    sky.add(10)
    async with sky.watched(interval="30m"):
        sky.evict("vm0")
        while not sky.named("action.succeeded"):
            await sleep(1)
        for vm in sky.vms.values():  # the controller has lost its network
            vm.silent = True
        await sleep(2 * HOUR)
    assert sky.calls == [("start", "vm0")]


@virtual
async def test_windows_is_watched_by_api_alone(sky):
    sky.add(is_windows=True).silent_boots = 99
    sky.add(4)
    async with sky.watched(drain="x", ready="x") as engine:
        sky.evict("vm0")
        await sleep(HOUR)
        await sky.order("move", "vm0")
        await sleep(HOUR)
        outcome = await engine.outcome()
    assert [call for call, _ in sky.calls] == ["start", "stop", "start"]
    assert (outcome.exit_code, len(sky.named("order.done"))) == (0, 1)


@virtual
async def test_a_failed_host_check_must_last_and_then_waits_for_idle(sky):
    vm = sky.add(gpu=WORKING, symptoms=(HOST_FAILED,))
    async with sky.watched():
        await sleep(4 * MINUTE)
        assert last_verdict(sky, "vm0")["verdict"] == "warn"
        await sleep(HOUR)
        assert (sky.calls, last_verdict(sky, "vm0")["urgency"]) == ([], "idle")
        vm.gpu = GOOD
        await sleep(MINUTE)
    assert sky.called("stop") == ["vm0"]


@pytest.mark.parametrize(
    ("symptoms", "stopped"), [((HOST_FAILED,), []), ((HOST_FAILED, IMPAIRED), ["vm0"])]
)
@virtual
async def test_silence_says_nothing_of_a_machine_that_has_never_answered(sky, symptoms, stopped):
    sky.add(symptoms=symptoms).silent = True
    sky.add(4)
    async with sky.watched():
        await sleep(2 * MINUTE)
    assert sky.called(Action.STOP) == stopped


@virtual
async def test_a_machine_is_probed_again_if_its_address_was_another_machines(sky):
    vm, get = sky.add(), sky.get

    async def get_new_address(machine):
        vm.set(private_address="127.0.0.2")
        vm.gpu = GOOD  # the bad card was that of the clone at its old address
        return await get(machine)

    async with sky.watched():
        vm.gpu, sky.get = replace(BROKEN, uuid="GPU-clone"), get_new_address
        await sleep(HOUR)
    assert sky.story("vm0") == ["machine.verdict move", "machine.verdict healthy"]


@virtual
async def test_a_repair_is_cancelled_if_peers_show_its_line_during_the_drain(sky):
    sky.add(5, gpu=NO_COUNTERS)
    sky.hook_statuses["drain"] = None
    async with sky.watched(hook_timeout="10m", drain="x", ready="x"):
        sky.vms["vm0"].log.append(logged())
        await sleep(45)
        sky.vms["vm1"].log.append(logged())
        await sleep(20 * MINUTE)
    assert sky.calls == [("drain", "vm0"), ("ready", "vm0")]


@virtual
async def test_a_line_on_a_shared_disk_is_not_its_own_while_no_peer_answers(sky):
    sky.add(2, gpu=replace(BAD, **IN_USE))
    async with sky.watched():
        sky.vms["vm1"].silent = True
        sky.vms["vm0"].log.append(logged(local=False))
        await sleep(5 * MINUTE)
    assert sky.calls == []


@virtual
async def test_our_own_lost_network_does_not_make_a_failed_host_check_urgent(sky):
    sky.add(gpu=WORKING, symptoms=(HOST_FAILED,))
    sky.add(gpu=WORKING)
    async with sky.watched():
        await sleep(20 * MINUTE)
        for vm in sky.vms.values():
            vm.silent = True
        await sleep(HOUR)
    assert sky.calls == []


@virtual
async def test_one_that_has_never_answered_gets_one_reboot_even_if_it_is_impaired(sky):
    vm = sky.add(symptoms=(IMPAIRED,))
    vm.silent, vm.silent_boots = True, 99
    sky.add(4)
    async with sky.watched(interval="2m"):
        await sleep(12 * HOUR)
    assert sky.calls == [("reboot", "vm0")]


@virtual
async def test_a_failed_host_marks_no_card(sky):
    sky.add(symptoms=(HOST_FAILED,))
    async with sky.watched():
        await sleep(7 * MINUTE)
    assert sky.called("start") == ["vm0"]
    assert await sky.store.bad_cards(["GPU-vm0-1"], 0) == set()


@virtual
async def test_a_machine_with_no_gpu_can_only_be_quoting_a_cuda_error(sky):
    sky.add(has_gpu=False)
    probe = sky.probe

    async def probe_without_gpus(record, fleet):
        return replace(await probe(record, fleet), gpus=None, has_smi=False)

    sky.probe = probe_without_gpus
    async with sky.watched():
        await log_for_a_while(sky, ["vm0"], lambda minute: logged(f"task {minute}: ECC error"))
    assert sky.calls == []


@virtual
async def test_windows_is_no_new_boot_for_want_of_a_ready_hook(sky):
    sky.add(
        is_windows=True, symptoms=(replace(HOST_FAILED, evidence={"since": "2020-01-01T00:00Z"}),)
    )
    await sky.sweep(ready="x")
    assert (sky.calls, sky.blocks("vm0")) == ([], ["busy"])
