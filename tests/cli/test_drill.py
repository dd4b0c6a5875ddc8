"""`drill` as a person types it, against a lab that tells the truth and against one that lies."""

import asyncio
import getpass
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from fleetwatch.lab.model import Power
from tests.cli.helpers import actions
from tests.support.waiting import until

HOOKS = {"drain": "echo drain >> hooks", "ready": "echo ready >> hooks"}
STEPS = ("rights", "probe", "order", "drain", "start", "probe again", "ready")


def checks_of(result, status):
    return {check["check"]: check for check in result.json["checks"] if check["status"] == status}


async def drill(fleetwatch, *flags, name="a"):
    return await fleetwatch("drill", name, "--yes", "--json", *flags)


async def test_a_drill_passes_on_the_first_day_and_counts_against_nothing(lab, fleetwatch):
    await lab.add("a")
    await lab.add("bad", bad=True)
    fleetwatch.configure(lab.config("repair", **HOOKS))
    result = await drill(fleetwatch)
    assert result.code == 0, result.out + result.err
    passed = checks_of(result, "pass")
    assert {*STEPS, "stop", "status list", "audit log", "log caller"} <= passed.keys()
    assert all(passed[name]["seconds"] is not None for name in STEPS)
    assert actions(lab) == [("deallocate", "a"), ("start", "a")]
    assert (lab.sysroot("a") / "home/hooks").read_text() == "drain\nready\n"
    report = (await fleetwatch("report")).out
    assert "0 evictions, 1 fault, 0 repairs" in report  # the fault is the other machine's
    assert not re.search(r"^\W*a ", report, re.MULTILINE)


async def test_a_daemon_in_observe_mode_carries_out_a_drill_by_eviction(lab, fleetwatch):
    await lab.add_scale_set("set", 1)
    lab.azure.eviction_notice = 0.5
    fleetwatch.configure(lab.config("observe", **HOOKS))
    await fleetwatch.daemon()
    result = await drill(fleetwatch, "--evict", name="set_0")
    assert result.code == 0, result.out + result.err
    assert {*STEPS, "evict", "eviction"} <= checks_of(result, "pass").keys()
    assert actions(lab) == [("simulateEviction", "set_0"), ("start", "set_0")]
    assert "0 evictions, 0 faults, 0 repairs" in (await fleetwatch("report")).out


async def test_a_static_host_is_drilled_by_the_users_command(lab, fleetwatch):
    vm = await lab.add("a")
    static = dict.fromkeys(["subscription", "resource_group", "endpoint_url", "ca_file"])
    static |= {"cloud": "static", "hosts": [vm.private_address], "move": "true"}
    fleetwatch.configure(lab.config("observe", **static))
    running = await fleetwatch.start("drill", vm.private_address, "--yes")
    await running.says("has been moved")
    await lab.redeploy("a")
    result = await running.end()
    assert result.code == 0, result.out + result.err
    assert re.search(r"^pass +probe again +\d.* s +its new boot is healthy$", result.out, re.M)


@pytest.mark.parametrize(
    ("keys", "flags", "code", "words"),
    [
        ({}, [], 2, "add --yes"),
        ({"tags": {"fleetwatch": "hold"}}, ["--yes"], 1, "fleetwatch=hold"),
        ({"cloud": "ec2", "auto_scaling": True}, ["--yes"], 1, "owns it"),
        ({"running": False}, ["--yes"], 1, "it is stopped"),
        ({"delete_on_eviction": True}, ["--yes", "--evict"], 1, "would delete it"),
        ({"cloud": "ec2"}, ["--yes", "--evict"], 1, "cannot ask for an eviction on EC2"),
        ({"bad": True}, ["--yes"], 1, "a was not touched"),
        ({}, ["--yes", "--record", "no/such/file"], 2, "cannot be written"),
    ],
)
async def test_a_drill_is_refused_with_nothing_done(lab, fleetwatch, keys, flags, code, words):
    await lab.add("a", **keys)
    fleetwatch.configure(lab.config(allow_replace=True, **HOOKS))
    result = await fleetwatch("drill", "a", *flags)
    assert (result.code, words in " ".join((result.out + result.err).split())) == (code, True)
    assert not lab.actions
    assert not (lab.sysroot("a") / "home/hooks").exists()


async def test_on_a_terminal_it_says_the_cost_and_takes_no_for_an_answer(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"n\n")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetwatch", "drill", "a"),
        cwd=fleetwatch.folder,
        stdin=terminal,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    said = (await process.communicate())[0].decode()
    os.close(keyboard)
    os.close(terminal)
    assert re.search(r"wipes.*Go ahead\? \[y/N\].*nothing was done", said, re.DOTALL)
    assert (process.returncode, lab.actions) == (2, [])


async def test_a_machine_that_could_not_be_started_is_not_stopped(lab, fleetwatch):
    await lab.add("a")
    lab.deny("start/action")
    fleetwatch.configure(lab.config("observe"))
    result = await drill(fleetwatch)
    assert "azure-role.json" in checks_of(result, "fail")["rights"]["hint"]
    assert (result.code, lab.actions) == (1, [])


@pytest.mark.parametrize(
    ("ending", "finish"), [(signal.SIGINT, ["up", "a"]), (signal.SIGKILL, ["sweep"])]
)
async def test_a_drill_that_is_cut_off_owes_the_start(lab, fleetwatch, ending, finish):
    vm = await lab.add("a")
    lab.capacity = False
    fleetwatch.configure(lab.config("observe", **HOOKS))
    running = await fleetwatch.start("drill", "a", "--yes", "--record", "drill.json")
    await running.says("could not be started")
    result = await running.end(ending)
    if ending == signal.SIGINT:
        said = " ".join(result.out.split())
        assert "AllocationFailed" in (fleetwatch.folder / "drill.json").read_text()
        assert "AllocationFailed is read as a lack of capacity" in said
        assert (result.code, "owes it a start" in said) == (1, True)
    lab.capacity = True
    assert (await fleetwatch(*finish)).code == 0
    assert vm.healthy
    assert (lab.sysroot("a") / "home/hooks").read_text() == "drain\nready\n"


async def test_ctrl_c_during_the_drain_leaves_nothing_to_stop_the_machine_later(lab, fleetwatch):
    await lab.add("a")
    home = lab.sysroot("a") / "home"
    drain = "touch draining; until [ -e go ]; do sleep 0.1; done"
    fleetwatch.configure(lab.config("observe", drain=drain, ready="touch ready"))
    running = await fleetwatch.start("drill", "a", "--yes")
    await until((home / "draining").exists, within=60)
    result = await running.end(signal.SIGINT)
    (home / "go").touch()
    assert (await fleetwatch("sweep")).code == 0
    assert (actions(lab), (home / "ready").exists()) == ([], True)
    assert (result.code, "is withdrawn" in " ".join(result.out.split())) == (1, True)


async def test_a_recording_leaves_out_what_a_proxy_says(lab, fleetwatch):
    await lab.add("a")
    ssh_config = Path.home() / ".ssh/config"
    ssh_config.parent.mkdir()
    ssh_config.write_text("ProxyCommand echo profile nightjar has expired >&2\n")
    fleetwatch.configure(re.sub("allowed_networks.*", "", lab.config("observe")))
    result = await drill(fleetwatch, "--record", "drill.json")
    assert "nightjar" in checks_of(result, "fail")["probe"]["message"]
    assert "nightjar" not in (fleetwatch.folder / "drill.json").read_text()


async def drill_until(lab, fleetwatch, has_seen_enough, *flags):
    """The lab holds the start back until the drill has read the machine while it is off."""
    lab.capacity, lab.throttling = False, False
    running = await fleetwatch.start("drill", "a", "--yes", "--json", *flags)
    await until(lambda: lab.vms["a"].power is Power.STOPPED, within=60)
    since = len(lab.calls)
    await until(lambda: has_seen_enough([call.name for call in lab.calls[since:]]), within=60)
    return await running.end(signal.SIGINT)


async def test_each_of_azures_lies_is_caught(lab, fleetwatch):
    vm = await lab.add("a")
    vm.quirks |= {"not_in_status_list"}
    lab.azure.echoes_ids = False
    lab.azure.stop_title = "Gone fishing"
    lab.azure.power_codes[Power.STOPPED] = "dozing"
    fleetwatch.configure(lab.config("observe"))
    reads = ("health", "instance_view")
    result = await drill_until(lab, fleetwatch, lambda calls: min(map(calls.count, reads)) >= 4)
    failed = checks_of(result, "fail")
    assert failed.keys() == {"power states", "status list", "log caller", "health title"}
    assert all(check["hint"] for check in failed.values())
    assert (result.code, result.json["owed_start"]) == (1, True)


async def test_a_log_and_a_health_list_that_cannot_be_used_are_caught(lab, fleetwatch):
    vm = await lab.add("a")
    vm.quirks.add("not_in_health")
    lab.fail("activity_log", status=403, code="AuthorizationFailed", times=None)
    fleetwatch.configure(lab.config("observe", ready="exit 3"))
    result = await drill(fleetwatch)
    assert checks_of(result, "fail").keys() == {"audit log", "health list", "ready"}
    assert vm.healthy


async def test_an_eviction_that_the_log_leaves_out_is_caught(lab, fleetwatch):
    await lab.add("a")
    lab.azure.logs_evictions_as, lab.azure.notes_evictions = "somethingElse", False
    fleetwatch.configure(lab.config("observe"))
    running = await fleetwatch.start("drill", "a", "--yes", "--json", "--evict")
    await running.says("Waiting for Azure's Activity Log")
    since = len(lab.calls)
    await until(lambda: [call.name for call in lab.calls[since:]].count("activity_log") >= 3, 60)
    result = await running.end(signal.SIGINT)
    assert checks_of(result, "fail").keys() == {"eviction"}


async def test_a_log_that_never_comes_is_not_a_pass(lab, fleetwatch):
    await lab.add("a")
    lab.azure.log.losing = True
    fleetwatch.configure(lab.config("observe"))
    running = await fleetwatch.start("drill", "a", "--yes", "--json")
    await running.says("Waiting for Azure's Activity Log")
    result = await running.end(signal.SIGINT)
    assert "--timeout" in checks_of(result, "not_seen")["log caller"]["hint"]
    assert (result.code, "cut short" in result.json["summary"]) == (1, True)


async def test_each_of_ec2s_lies_is_caught(lab, fleetwatch):
    await lab.add("a", "ec2")
    lab.ec2.misreport_stops("a", reason="Server.SpotInstanceShutdown", spot_status="resting")
    lab.ec2.denied.add("ec2:DescribeInstanceStatus")
    fleetwatch.configure(lab.config("observe"))
    result = await drill_until(
        lab, fleetwatch, lambda calls: calls.count("DescribeSpotInstanceRequests") >= 12
    )
    assert {"status list", "stop reason", "spot request"} <= checks_of(result, "fail").keys()
    assert "DescribeInstanceStatus" in checks_of(result, "not_seen")["rights"]["message"]


async def test_a_start_that_fails_with_an_unknown_code_is_caught(lab, fleetwatch):
    await lab.add("a")
    lab.fail("start", status=409, code="Mystery", times=None)
    fleetwatch.configure(lab.config("observe"))
    running = await fleetwatch.start("drill", "a", "--yes", "--json")
    await running.says("could not be started")
    result = await running.end(signal.SIGINT)
    assert checks_of(result, "fail").keys() == {"start", "failed start"}


async def test_a_machine_that_comes_back_on_a_bad_card_fails_the_drill(lab, fleetwatch):
    await lab.add("a", "ec2")
    lab.land_on_bad_host("a")
    fleetwatch.configure(lab.config("observe"))
    result = await drill(fleetwatch)
    assert checks_of(result, "fail").keys() == {"probe again"}


async def test_a_machine_that_keeps_its_host_is_caught_and_its_card_stays_good(lab, fleetwatch):
    await lab.add("a", "ec2")
    lab.keep_host("a")
    fleetwatch.configure(lab.config("repair"))
    result = await drill(fleetwatch)
    assert checks_of(result, "fail").keys() == {"hardware"}
    assert (await fleetwatch("sweep", "--json")).machines["a"]["verdict"] == "healthy"


@pytest.mark.parametrize("cloud", ["azure", "ec2"])
async def test_nothing_private_survives_in_a_recording(lab, fleetwatch, cloud):
    tags = {"cost-centre": "Project Nightjar", "owner": "ann@corp.example"}
    vm = await lab.add("tiler-west", cloud, tags=tags)
    peer = await lab.add("payroll-db", cloud)
    lab.log_kernel(
        "tiler-west",
        "NVRM: Xid (PCI:0000:00:1e): 13, pid=7, name=nightjar.py, on tiler-west at "
        "/srv/acme/x from 10.9.8.7 and fd00::5, password=hunter2hunter2",
    )
    private = [*tags, *tags.values(), "nightjar", "acme", "10.9.8.7", "fd00::5", "hunter2"]
    private += ["echoed-by-hook", lab.subscription, lab.resource_group, "123456789012"]
    private += [value for name, value in lab.environment.items() if "SECRET" in name]

    def identifiers():
        for machine in (vm, peer):
            yield from (machine.name, machine.id, machine.private_address, machine.public_address)
            for card in machine.host.cards:
                yield from (card.uuid.removeprefix("GPU-"), card.serial)

    private += identifiers()
    fleetwatch.configure(lab.config("observe", drain="echo echoed-by-hook; exit 1"))
    await drill(fleetwatch, "--record", "drill.json", name="tiler-west")
    text = (fleetwatch.folder / "drill.json").read_text()
    assert [word for word in (*private, *identifiers()) if word.lower() in text.lower()] == []
    assert not re.search(rf"\b({getpass.getuser()}|{lab.ssh_user})\b(?!\":)|eyJ|127\.\d", text)

    recording = json.loads(text)
    assert ("PowerState/running" if cloud == "azure" else '"Name": "running"') in text
    assert len(recording["probes"]) == 2
    assert "Xid (PCI:0000:00:1e): 13" in "".join(recording["probes"][0])
    assert "<dram_uncorrectable>0<" in "".join(recording["probes"][1])
