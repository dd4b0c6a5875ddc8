"""`approve` and `repair --dry-run`, as a person types them."""

import json
import shlex

import pytest

from tests.support.waiting import until


@pytest.mark.parametrize(("cloud", "daemon"), [("azure", False), ("ec2", True)])
async def test_the_command_that_status_shows_repairs_that_machine(lab, fleetwatch, cloud, daemon):
    for name in ("bad", "other"):
        await lab.add(name, cloud)
        lab.break_gpu(name)
    fleetwatch.configure(lab.config("ask", drain="true", ready="echo x >> readied"))
    await (fleetwatch.daemon() if daemon else fleetwatch("sweep"))

    async def request():
        return (await fleetwatch("status", "--json")).machines.get("bad", {}).get("awaits_approval")

    asked = await until(request)
    assert "scratch disks" in asked["would_lose"]
    assert asked["command"].endswith(f" --config {fleetwatch.config}")
    assert lab.actions == []

    result = await fleetwatch(*shlex.split(asked["command"])[1:])
    assert result.code == 0, result.out + result.err
    assert result.out.splitlines()[-1] == "Repaired 1 machine."
    assert [call.machine for call in lab.actions] == ["bad", "bad"]
    assert (lab.sysroot("bad") / "home/readied").read_text() == "x\n"


async def test_approve_refuses_what_does_not_wait_and_then_approves_nothing(lab, fleetwatch):
    await lab.add("good")
    await lab.add("bad", bad=True)
    fleetwatch.configure(lab.config("ask"))
    await fleetwatch("sweep")
    for names, error in [(["bad", "good"], "good has no repair"), (["tiles"], "is a fleet")]:
        result = await fleetwatch("approve", *names)
        assert (result.code, error in result.err) == (2, True), result.err
    assert (await fleetwatch("sweep")).code == 1
    assert lab.actions == []


async def test_an_approval_for_a_boot_that_has_ended_lapses(lab, fleetwatch):
    await lab.add("bad", bad=True)
    fleetwatch.configure(lab.config("ask"))
    await fleetwatch("sweep")
    await lab.reboot("bad")
    result = await fleetwatch("approve", "bad")
    assert (result.code, lab.actions) == (1, [])
    assert "it has rebooted since" in result.out


async def test_a_dry_run_of_repair_says_its_plan_and_leaves_no_order(lab, fleetwatch):
    await lab.add("a")
    await lab.add("held")
    fleetwatch.configure(lab.config("repair", drain="true", cordon="true", uncordon="true"))
    await fleetwatch("sweep")
    await fleetwatch("hold", "held")
    result = await fleetwatch("repair", "tiles", "--dry-run", "--json")
    assert result.code == 1, result.out + result.err
    plans = {machine["name"]: machine["plan"] for machine in json.loads(result.out)["machines"]}
    assert (plans["a"]["steps"], plans["a"]["refused"]) == (
        ["cordon", "drain", "stop", "start", "verify", "uncordon"],
        None,
    )
    assert "holds it" in plans["held"]["refused"]
    await fleetwatch("sweep")
    assert lab.actions == []
