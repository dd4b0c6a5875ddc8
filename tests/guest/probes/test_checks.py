from dataclasses import replace

import pytest

from tests.guest.probes.guest import RECORD
from tests.support.waiting import until

PENDING = ["probe.check_pending"]


def configure(guest, command, **keys):
    check = {"name": "diag", "command": f"echo >>runs; {command}", "verdict": "move"}
    guest.keys = {"check": [check | keys]}


def leftovers(guest):
    return list((guest.root / "tmp").iterdir())


@pytest.mark.parametrize(
    ("command", "verdicts"),
    [
        ("true", []),
        ("exit 1", ["warn"]),
        ("seq 50000; exit 2", ["move"]),
        ("exit 3", ["warn"]),
        ("no-such-program", ["warn"]),
    ],
)
def test_only_status_two_brings_the_verdict(guest, command, verdicts):
    configure(guest, command)
    assert [symptom.verdict for symptom in guest.probe().symptoms] == verdicts
    assert not leftovers(guest)


def test_a_check_that_hangs_is_ended_and_only_warns(guest):
    configure(guest, guest.hang, timeout="1s")
    (symptom,) = guest.probe().symptoms
    assert (symptom.message, symptom.verdict) == ("the check diag did not finish in 1 s", "warn")


def test_a_result_stands_until_the_next_run_but_not_past_the_boot(guest):
    configure(guest, "[ -e cured ] || { echo 'too hot | t=99'; exit 2; }", every="1h")
    assert guest.probe().symptoms[0].message.endswith("status 2: too hot")
    assert (guest.codes(), guest.calls("runs")) == (["check.diag"], 1)
    guest.set_uptime(7200 + 3600)
    assert (guest.codes(), guest.calls("runs")) == (["check.diag"], 2)
    guest.write("cured", "")
    guest.boot()
    assert guest.codes() == []


async def test_a_slow_boot_check_runs_once_and_keeps_the_machine_unknown(guest):
    configure(guest, f"{guest.hang}; exit 2", every="boot", timeout="10m")
    guest.probe()
    guest.boot()
    guest.set_uptime(600)
    assert guest.codes() == PENDING
    ours, guest.record = guest.record, RECORD
    assert guest.codes() == PENDING  # for another controller too
    guest.record = ours
    guest.release()
    await until(lambda: guest.codes() == ["check.diag"])
    assert (guest.codes(), guest.calls("runs"), leftovers(guest)) == (["check.diag"], 1, [])


@pytest.mark.parametrize(
    ("uptime", "cuda_users", "seen_starting", "runs"),
    [(7200, 0, None, 0), (60, 1, None, 0), (60, 0, None, 1), (900, 0, 1, 1), (9000, 0, 1, 0)],
)
def test_a_boot_check_spares_a_machine_that_may_be_at_work(
    guest, uptime, cuda_users, seen_starting, runs
):
    configure(guest, "true", every="boot")
    guest.set_uptime(uptime)
    guest.write("sys/module/nvidia_uvm/refcnt", f"{cuda_users}\n")
    guest.record = replace(RECORD, booting_since=seen_starting)
    assert (guest.codes(), guest.codes(), guest.calls("runs")) == ([], [], runs)


def test_a_check_waits_for_cloud_init(guest):
    configure(guest, "true", every="boot")
    guest.set_uptime(60)
    guest.write("run/cloud-init/status.json", "{}")
    assert (guest.codes(), guest.calls("runs")) == (PENDING, 0)
    guest.set_uptime(400)
    assert (guest.codes(), guest.calls("runs")) == ([], 1)
