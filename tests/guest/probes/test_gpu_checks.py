"""Checks that run when the machine is idle, or after a repair."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from fleetwatch.policy.idle import is_busy
from tests.guest.probes.guest import codes
from tests.support.waiting import until

RECIPE = Path(__file__).parents[3] / "recipes/dcgm-check"
USERS = "sys/module/nvidia_uvm/refcnt"
USES_THE_GPU = f"echo $$ >>apps; echo 2 >{USERS}"
SMI = """case $1 in
--query-compute-apps=pid)
    for pid in $(cat apps); do [ ! -d "/proc/$pid" ] || echo "$pid"; done; [ ! -e blind ] ;;
*) echo '<nvidia_smi_log><gpu><ecc_errors>N/A</ecc_errors></gpu></nvidia_smi_log>' ;;
esac"""


def configure(guest, every, *commands):
    guest.install("nvidia-smi", SMI)
    guest.write("apps", "")
    guest.write(USERS, "0\n")
    table = {"every": every, "timeout": "10m", "verdict": "move"}
    checks = [
        table | {"name": f"diag{number}", "command": f"echo >>runs; {command}"}
        for number, command in enumerate(commands)
    ]
    guest.keys = {"check": checks, "interval": "1s"}
    guest.probe()
    if every == "repair":
        guest.record = replace(guest.record, checks_owed_after="the faulty boot")


def begin_work(guest):
    guest.write(USERS, "2\n")
    guest.append("apps", f"{os.getpid()}\n")


def folders(guest):
    return list((guest.root / "tmp").iterdir())


async def after_a_run(guest):
    """The result of the probe that collects the run which is due or going on."""
    result = guest.probe()
    await until(lambda: all((folder / "done").exists() for folder in folders(guest)))
    return guest.probe() if folders(guest) else result


async def test_an_idle_check_is_not_taken_for_work_and_runs_once_an_hour(guest):
    configure(guest, "idle", f"{USES_THE_GPU}; echo >>began; {guest.hang}; exit 2")
    guest.probe()
    await until(lambda: guest.calls("began"))
    result = guest.probe()
    assert (is_busy(result), result.symptoms) == (False, ())
    guest.release()
    assert codes(await after_a_run(guest)) == ["check.diag0"]
    guest.write(USERS, "0\n")
    assert (guest.codes(), folders(guest)) == (["check.diag0"], [])
    guest.set_uptime(7200 + 3600)
    await after_a_run(guest)
    assert guest.calls("runs") == 2


def test_an_idle_check_does_not_start_on_a_machine_at_work(guest):
    configure(guest, "idle", "true")
    begin_work(guest)
    assert (is_busy(guest.probe()), folders(guest)) == (True, [])


async def test_an_idle_check_gives_way_with_no_probe_and_no_finding(guest):
    on_term = "trap 'echo >>stopped; exit 2' TERM"
    configure(guest, "idle", f"{on_term}; {USES_THE_GPU}; echo >>began; {guest.hang}")
    guest.probe()
    await until(lambda: guest.calls("began"))
    begin_work(guest)
    await until(lambda: guest.calls("stopped") and (folders(guest)[0] / "done").exists())
    result = guest.probe()
    assert (is_busy(result), result.symptoms, folders(guest)) == (True, (), [])


async def test_an_idle_check_warns_if_work_cannot_be_seen(guest):
    configure(guest, "idle", "exit 2")
    guest.write("blind", "")
    await after_a_run(guest)
    (symptom,) = guest.probe().symptoms
    assert (symptom.verdict, guest.calls("runs")) == ("warn", 0)


async def test_repair_checks_run_only_after_a_repair_and_one_at_a_time(guest):
    configure(guest, "repair", guest.hang, "true")
    assert guest.calls("runs") == 0
    guest.probe()
    await until(lambda: guest.calls("runs"))
    assert (guest.probe().passed_checks, guest.calls("runs")) == ((), 1)
    guest.release()
    assert (await after_a_run(guest)).passed_checks == ("diag0",)
    assert (await after_a_run(guest)).passed_checks == ("diag0", "diag1")
    assert guest.calls("runs") == 2


async def test_a_repair_check_is_run_again_until_it_passes(guest):
    configure(guest, "repair", "[ -e fixed ]")
    assert codes(await after_a_run(guest)) == ["check.diag0"]
    guest.write("fixed", "")
    assert guest.probe().passed_checks == ()
    guest.set_uptime(7200 + 600)
    assert (await after_a_run(guest)).passed_checks == ("diag0",)


async def test_a_repair_check_that_fails_beside_other_work_only_warns(guest):
    configure(guest, "repair", "exit 2")
    begin_work(guest)
    await after_a_run(guest)
    result = guest.probe()
    assert (result.symptoms[0].verdict, result.passed_checks, is_busy(result)) == ("warn", (), True)


@pytest.mark.parametrize(("dcgmi", "status"), [(0, 0), (205, 2), (226, 1), (255, 3)])
def test_the_dcgm_recipe_brings_the_verdict_only_to_isolate_a_gpu(guest, dcgmi, status):
    rows = "echo '| PCIe    | Pass - All |'; echo '| GPU Memory    | Fail - GPU: 3 |'"
    guest.install("dcgmi", f'[ "$*" = "diag -r 3" ] || exit 1; {rows}; exit {dcgmi}')
    result = subprocess.run([RECIPE, "3"], env=guest.env, capture_output=True, text=True)
    said = "GPU Memory Fail - GPU: 3" if dcgmi else ""
    assert (result.returncode, result.stdout.strip()) == (status, said)
