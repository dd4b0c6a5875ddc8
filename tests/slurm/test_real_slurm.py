"""The real commands against Debian's real Slurm, whose nodes are the lab's machines."""

import signal

from tests.cli.helpers import actions


async def start_cluster(lab, fleetwatch, slurm, count=2):
    """Machines vm1, vm2, ... as nodes n1, n2, ..., so that only their addresses match."""
    await slurm.start(**{f"n{at}": await lab.add(f"vm{at}") for at in range(1, count + 1)})
    fleetwatch.configure(f"{lab.config()}\n[fleet.slurm]\n")


async def test_a_mild_fault_lets_its_job_finish_and_a_corrupting_card_has_it_requeued(
    lab, fleetwatch, slurm
):
    await start_cluster(lab, fleetwatch, slurm)
    spared, spoiled = await slurm.submit("n1"), await slurm.submit("n2")
    lab.add_old_errors("vm1")  # its GPU is idle, so only Slurm knows of the job
    await fleetwatch.daemon()
    await fleetwatch.logs("action.blocked", machine="vm1", code="busy")
    await slurm.node_becomes("n1", "draining")
    assert (await slurm.node("n1"))[1].startswith("fleetwatch: ")

    lab.break_gpu("vm2")
    await fleetwatch.logs("hook.succeeded", machine="vm2", hook="uncordon")
    assert (await slurm.job(spoiled))[1] == 1
    assert {machine for _, machine in actions(lab)} == {"vm2"}
    why = await fleetwatch("why", spoiled, "--json")
    assert (why.json["conclusion"], why.json["causes"][0]["machine"]) == ("interrupted", "vm2")

    slurm.finish(spared)
    await fleetwatch.logs("hook.succeeded", machine="vm1", hook="uncordon")
    assert await slurm.job(spared) == ("COMPLETED", 0)
    assert lab.vms["vm1"].healthy
    for node in ("n1", "n2"):
        await slurm.submit(node)
    assert (await fleetwatch("why", spared, "--json")).json["conclusion"] == "no_failure"
    assert (await fleetwatch("why", "999")).code == 2


async def test_an_administrators_drain_stands_and_a_node_that_slurm_set_down_is_shown(
    lab, fleetwatch, slurm
):
    await start_cluster(lab, fleetwatch, slurm)
    await slurm.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=ann: new cable")
    lab.break_gpu("vm1")
    await lab.reboot("vm2")
    await slurm.node_becomes("n2", "down")

    assert (await fleetwatch("sweep")).code == 1
    assert lab.vms["vm1"].healthy
    state, reason = await slurm.node("n1")
    assert (state.rstrip("*"), reason) == ("drained", "ann: new cable")
    machines = (await fleetwatch("status", "--json")).machines
    assert "ann: new cable" in machines["vm1"]["note"]
    assert "down: Node unexpectedly rebooted" in machines["vm2"]["note"]
    assert [machines[name]["needs_attention"] for name in ("vm1", "vm2")] == [False, True]


async def test_no_node_stays_drained_after_a_kill_or_an_eviction(lab, fleetwatch, slurm):
    await start_cluster(lab, fleetwatch, slurm)
    job = await slurm.submit("n2")
    lab.capacity = False  # so that the kill comes in the middle of both
    daemon = await fleetwatch.daemon()
    lab.break_gpu("vm1")
    await lab.evict("vm2")
    for machine in ("vm1", "vm2"):
        await fleetwatch.logs("action.failed", machine=machine, action="start")
    await daemon.end(signal.SIGKILL)
    assert await slurm.job(job) == ("PENDING", 1)
    for node in ("n1", "n2"):
        state, reason = await slurm.node(node)
        assert (state.rstrip("*"), reason[:11]) == ("drained", "fleetwatch:")
    await slurm.run("scancel", job)

    lab.capacity = True
    await fleetwatch.daemon()
    for node in ("n1", "n2"):
        await slurm.node_becomes(node, "idle")


async def test_through_via_doctor_and_observe_mode_change_nothing(lab, fleetwatch, slurm):
    await start_cluster(lab, fleetwatch, slurm, count=1)
    login = await lab.add("login")
    table = f'\n[fleet.slurm]\nvia = "{login.private_address}"\n'
    fleetwatch.configure(lab.config(mode="observe") + table)
    await slurm.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=fleetwatch: old")

    async def doctor(prefix):
        for name in ("scontrol", "squeue", "sacct"):  # a guest has no SLURM_CONF
            wrapper = lab.sysroot("login") / "bin" / name
            wrapper.write_text(
                f'#!/bin/sh\nSLURM_CONF={slurm.conf} {prefix} /usr/bin/{name} "$@"\n'
            )
            wrapper.chmod(0o755)
        checks = (await fleetwatch("doctor", "--json")).json["checks"]
        return [
            (check["status"], check["message"]) for check in checks if check["check"] == "slurm"
        ]

    where = f"scontrol on {login.private_address}"
    rights, *_ = await doctor("setpriv --reuid=65534 --regid=65534 --clear-groups")
    assert rights == ("warn", f"{where} may read nodes, but not drain or resume them")
    assert await doctor("") == [
        ("ok", f"{where} may drain and resume nodes"),
        ("ok", "a node for 1 of 2 machines: vm1 is n1"),
        ("warn", "login: no Slurm node has its instance id, address or name"),
    ]
    assert (await fleetwatch("sweep")).code == 1
    assert await slurm.node("n1") == ("drained", "fleetwatch: old")

    fleetwatch.configure(lab.config() + table)  # our reason alone is enough to owe the resume
    assert (await fleetwatch("sweep")).code == 0
    why = await fleetwatch("why", await slurm.submit("n1"))
    assert "Slurm now shows it as RUNNING." in why.out
