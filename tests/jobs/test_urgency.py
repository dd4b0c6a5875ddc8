"""Faults that running work survives, through the real daemon, the lab's clouds and real SSH."""

import pytest

from tests.jobs.processes import is_alive, pids
from tests.support.smi import card, xml
from tests.support.waiting import until

WORKER = "echo $$ >>pids; until [ -e ~/over ]; do sleep 0.2; done"
FAULTS = pytest.mark.parametrize("code", ["ecc.repair_pending", "ecc.unrepaired"])


async def run_with_fault(lab, fleetwatch, code, faulty):
    """The job is running when a daemon with no history of the cards first sees the fault."""
    await fleetwatch("sweep")
    await until(lambda: all(pids(lab, name) for name in lab.vms if name != "idle"))
    for name in lab.vms:
        lab.set_uptime(name, 86_400)
    for name in faulty:
        if code == "ecc.unrepaired":
            lab.add_old_errors(name)
        else:
            lab.set_smi(name, xml(card(remapped=1, pending="Yes").replace("GPU-1", f"GPU-{name}")))
    for path in fleetwatch.state.glob("state.db*"):
        path.unlink()
    await fleetwatch.daemon()


def working(lab):
    return [name for name in lab.vms if any(map(is_alive, pids(lab, name)))]


@FAULTS
async def test_a_job_that_restarts_as_one_runs_to_its_end(lab, fleetwatch, configure, code):
    for name in ("a", "b", "idle"):
        await lab.add(name)
    configure(WORKER, interval="1s", size=2)
    await run_with_fault(lab, fleetwatch, code, "b")
    await fleetwatch.logs("action.blocked", machine="b", code="busy")

    # Its GPUs look idle all the while. A machine with no job shows how soon that leads to a repair.
    lab.set_smi("idle", xml(card(remapped=1, pending="Yes")))
    await fleetwatch.logs("repair.succeeded", machine="idle")
    assert {call.machine for call in lab.actions} == {"idle"}
    assert working(lab) == ["a", "b"]

    for name in "ab":
        (lab.sysroot(name) / "home/over").touch()
    (repaired,) = await fleetwatch.logs("repair.succeeded", machine="b")
    (done,) = await fleetwatch.logs("job.done")
    assert done["seq"] < repaired["seq"]
    assert [len(pids(lab, name)) for name in "ab"] == [1, 1]


@FAULTS
async def test_workers_are_ended_for_it_a_fifth_at_a_time(lab, fleetwatch, configure, code):
    for name in "abcde":
        await lab.add(name)
    configure(WORKER, interval="1s", restart="member")
    await run_with_fault(lab, fleetwatch, code, "ab")
    await until(lambda: [len(pids(lab, name)) for name in lab.vms] == [2, 2, 1, 1, 1], within=90)

    (first, second) = await fleetwatch.logs("job.member_lost", code="condemned")
    (back,) = await fleetwatch.logs("repair.succeeded", machine=first["machine"])
    assert back["seq"] < second["seq"]
    assert working(lab) == list("abcde")
