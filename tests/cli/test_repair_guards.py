"""Evidence, urgency and the limit, through the real command, SDKs, SSH and probe script."""

import pytest

from fleetwatch.lab.model import Power
from tests.cli.helpers import actions
from tests.support.waiting import until

ECC_ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
RESET, NONE = "0x1 (GPU Reset Required)", "0x0 (None)"


async def add_busy(lab, cloud, *names, **kind):
    for name in names:
        await lab.add(name, cloud, **kind)
        lab.set_work(name)


def log_xid(lab, name, number, text="pid=7, name=python"):
    lab.log_kernel(name, f"NVRM: Xid (PCI:0002:00:00): {number}, {text}")


def append(path, line):
    with path.open("a") as log:
        log.write(f"{line}\n")


def verdicts(result):
    return {name: (row["verdict"], row["urgency"]) for name, row in result.machines.items()}


async def test_old_counts_and_no_capacity_cost_each_fleet_one_machine(lab, fleetwatch):
    for cloud in ("azure", "ec2"):
        for number in range(10):
            await lab.add(f"{cloud}-{number}", cloud, bad=True)
    lab.capacity = False
    fleetwatch.configure(lab.config(interval="4s"))
    for _ in range(2):
        result = await fleetwatch("sweep")
        off = [vm.cloud for vm in lab.vms.values() if vm.power is not Power.RUNNING]
        assert off == ["azure", "ec2"]
        assert "2 owed a start" in result.out


async def test_a_machine_adopted_at_work_is_repaired_only_once_it_is_idle(lab, fleetwatch):
    await add_busy(lab, "azure", "counts", bad=True)
    await add_busy(lab, "ec2", "xid", "cleared")
    log_xid(lab, "xid", 119)
    log_xid(lab, "cleared", 119)
    log_xid(lab, "cleared", 154, f"GPU recovery action changed from {NONE} to {RESET}")
    log_xid(lab, "cleared", 154, f"GPU recovery action changed from {RESET} to {NONE}")
    fleetwatch.configure(lab.config(drain="touch drained", ready="true"))
    assert verdicts(await fleetwatch("sweep", "--json")) == {
        "counts": ("move", "idle"),
        "xid": ("reboot", "idle"),
        "cleared": ("healthy", None),
    }
    assert actions(lab) == []
    assert not list(lab.folder.rglob("drained"))

    lab.set_work("counts", None)
    lab.set_work("cleared", None)
    await fleetwatch("sweep")
    assert actions(lab) == [("deallocate", "counts"), ("start", "counts")]


async def test_max_wait_ends_the_wait_for_idle(lab, fleetwatch):
    await add_busy(lab, "azure", "a", bad=True)
    fleetwatch.configure(f'{lab.config()}[fleet.limits]\nmax_wait = "2s"\n')
    await fleetwatch.start("run")
    await fleetwatch.logs("action.blocked", code="busy")
    await fleetwatch.logs("repair.succeeded")
    assert actions(lab) == [("deallocate", "a"), ("start", "a")]


async def test_a_failed_host_check_stops_nothing_that_may_be_working(lab, fleetwatch):
    await add_busy(lab, "ec2", "brief", "lasting", "windows", spot=False)
    lab.ec2.run_windows("windows")
    for name, seconds in (("brief", 10), ("lasting", 900), ("windows", 900)):
        lab.ec2.impair(name, "system", seconds_ago=seconds)
    fleetwatch.configure(lab.config(ready="true"))
    result = await fleetwatch("sweep", "--json")
    assert actions(lab) == []
    assert verdicts(result) == {
        "brief": ("warn", None),
        "lasting": ("move", "idle"),
        "windows": ("move", "idle"),
    }


async def test_a_recurring_log_line_moves_only_the_machine_that_it_is_about(lab, fleetwatch):
    prefixes = {
        "ray": "(Trainer pid=12, ip=127.9.0.9) ",
        "mpirun": "[1,5]<stderr>:",
        "pdsh": "gpu-99: ",
        "grep": "/var/log/old/worker.log.1:",
    }
    await add_busy(lab, "azure", *prefixes)
    await add_busy(lab, "ec2", "own")
    fleetwatch.configure(lab.config(logs=["~/job.log"]))
    await fleetwatch("sweep")
    for task in range(2):
        assert actions(lab) == []
        for name, prefix in {**prefixes, "own": ""}.items():
            append(lab.sysroot(name) / "home/job.log", f"{prefix}{ECC_ERROR} in task {task}")
        result = await fleetwatch("sweep", "--json")
    assert actions(lab) == [("StopInstances", "own"), ("StartInstances", "own")]
    assert {result.machines[name]["verdict"] for name in prefixes} == {"warn"}


async def test_a_machine_with_no_gpu_is_not_moved_for_a_cuda_error(lab, fleetwatch):
    await lab.add("head", "ec2", gpus=0)
    fleetwatch.configure(lab.config(logs=["~/job.log"]))
    await fleetwatch("sweep")
    for task in range(2):
        append(lab.sysroot("head") / "home/job.log", f"{ECC_ERROR} in task {task}")
        result = await fleetwatch("sweep", "--json")
        assert actions(lab) == []
        assert verdicts(result) == {"head": ("warn", None)}


async def test_a_guest_that_halts_after_its_move_gets_three_starts(lab, fleetwatch):
    await lab.add("a", "ec2", spot=False, bad=True)
    lab.boot_without_ssh("a", times=99)
    fleetwatch.configure(lab.config())
    await fleetwatch.start("run")
    for starts in (1, 2, 3):
        await until(lambda starts=starts: len(successful_starts(fleetwatch)) == starts)
        await lab.shut_down("a")
    await fleetwatch.logs("machine.parked")
    assert actions(lab) == [("StopInstances", "a"), *[("StartInstances", "a")] * 3]
    assert (await fleetwatch("status", "--json")).machines["a"]["owed_start"]


def successful_starts(fleetwatch):
    wanted = {"event": "action.succeeded", "action": "start"}.items()
    return [event for event in fleetwatch.events if wanted <= event.items()]


@pytest.mark.parametrize("broken", ["draining", "other"])
async def test_a_card_that_breaks_does_not_wait_for_a_mild_faults_drain(lab, fleetwatch, broken):
    await lab.add("draining", "ec2")
    await add_busy(lab, "ec2", "other")
    log_xid(lab, "draining", 63)
    drain = '[ "$FLEETWATCH_URGENCY" = now ] || { touch draining; sleep 170; }'
    fleetwatch.configure(lab.config(drain=drain, ready="true", hook_timeout="10m"))
    await fleetwatch.start("run")
    await until((lab.sysroot("draining") / "home/draining").exists)
    lab.break_gpu(broken)
    await fleetwatch.logs("repair.succeeded", machine=broken)
    assert actions(lab) == [("StopInstances", broken), ("StartInstances", broken)]


async def test_where_no_move_is_allowed_only_what_a_reset_cures_is_rebooted(lab, fleetwatch):
    await lab.add("member", "ec2", spot=False, auto_scaling=True)
    await lab.add("one-time", "ec2", one_time=True)
    await lab.add("off-the-bus", "ec2", one_time=True)
    for name, xid in (("member", 48), ("one-time", 95), ("off-the-bus", 79)):
        log_xid(lab, name, xid)
    fleetwatch.configure(lab.config())
    result = await fleetwatch("sweep", "--json")
    assert sorted(actions(lab)) == [("RebootInstances", "member"), ("RebootInstances", "one-time")]
    assert verdicts(result) == {
        "member": ("healthy", None),
        "one-time": ("healthy", None),
        "off-the-bus": ("move", "now"),
    }


async def test_an_ordered_repair_tells_its_hook_of_the_fault(lab, fleetwatch):
    await add_busy(lab, "azure", "a", bad=True)
    drain = 'echo "$FLEETWATCH_CODE $FLEETWATCH_FAULT $FLEETWATCH_URGENCY" > told'
    fleetwatch.configure(lab.config(drain=drain, ready="true"))
    await fleetwatch("sweep")
    assert (await fleetwatch("repair", "a")).code == 0
    assert (lab.sysroot("a") / "home/told").read_text() == "ordered ecc.unrepaired idle\n"
