"""kill -9 at every step of a repair. Each step has its own machines, so one kill meets them all."""

import json
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from fleetwatch.lab import Timings
from fleetwatch.lab.model import Power
from tests.support.waiting import until

STOP = {"azure": "deallocate", "ec2": "StopInstances"}
START = {"azure": "start", "ec2": "StartInstances"}
HOOKS = {
    "drain": "cd; touch drained; if rm hang-drain; then touch hung; exec sleep 60; fi",
    "ready": "cd; if rm hang-ready; then touch hung; exec sleep 60; fi; rm -f drained",
}
# Where a repair is made to stall: its stored step and call, and its real power.
# A call that is "lost" or "done" has had no answer, and only the second was carried out.
STALLS = {
    "drain": ("drain", "sent", Power.RUNNING),
    "stop-lost": ("stop", "sent", Power.RUNNING),
    "stop-done": ("stop", "sent", Power.STOPPED),
    "stopping": ("stop", "accepted", Power.STOPPING),
    "off": ("start", "none", Power.STOPPED),
    "start-lost": ("start", "sent", Power.STOPPED),
    "start-done": ("start", "sent", Power.RUNNING),
    "starting": ("start", "accepted", Power.STARTING),
    "verify": ("verify", "accepted", Power.RUNNING),
    "ready": (None, None, Power.RUNNING),
}
# Timings are the whole lab's, so the slow steps take turns. Hung calls tie up the daemon's few
# threads for EC2, so the last of them waits until nothing else needs one.
SLOW = 20
STAGES = [
    (["drain", "off", "start-lost", "start-done", "verify", "ready"], {}),
    (["starting"], {"start": SLOW}),
    (["stopping", "stop-lost"], {"stop": SLOW}),
    (["stop-done"], {}),
]


def stall_of(vm):
    return vm.name.partition("-")[2]


def home(lab, vm):
    return lab.sysroot(vm.name) / "home"


def a_fleet_each(lab):
    """So that no repair waits for another's slot, and the faults make no storm."""
    fleets = []
    for vm in lab.vms.values():
        # Twenty probes a second would take a whole core.
        config = lab.config(interval="3s", name=vm.name, names=[vm.name], all=None, **HOOKS)
        top, *tables = config.split("[[fleet]]")
        fleets += [table for table in tables if f'cloud = "{vm.cloud}"' in table]
    return "[[fleet]]".join([top, *fleets])


def records(fleetwatch):
    with closing(sqlite3.connect(f"file:{fleetwatch.state}/state.db?mode=ro", uri=True)) as db:
        rows = db.execute("SELECT name, record FROM machines")
        return {name: json.loads(record) for name, record in rows}


def arrange_to_stall(lab, vm):
    stall = stall_of(vm)
    step, _, outcome = stall.partition("-")
    if outcome:
        call = (STOP if step == "stop" else START)[vm.cloud]
        lab.fail(call, machine=vm.name, hang=True, after_effect=outcome == "done")
    elif stall in HOOKS:
        (home(lab, vm) / f"hang-{stall}").touch()
    elif stall == "verify":
        lab.boot_without_ssh(vm.name)


def out_of_place(lab, fleetwatch, stalls):
    """The machines that have not stalled where they should."""
    stored, found = records(fleetwatch), {}
    made = {(call.machine, call.name) for call in lab.actions}
    for vm in lab.vms.values():
        stall, repair = stall_of(vm), stored[vm.name]["repair"] or {}
        step, call, _ = at = (repair.get("step"), repair.get("call"), vm.power)
        if stall in HOOKS:
            arrived = (home(lab, vm) / "hung").exists()
        else:
            arrived = (
                call == "none" or (vm.name, (STOP if step == "stop" else START)[vm.cloud]) in made
            )
        if stall in stalls and not (arrived and at == STALLS[stall]):
            found[vm.name] = at
    return found


@pytest.mark.slow
async def test_a_kill_at_any_step_of_a_repair_does_no_harm(lab, fleetwatch):
    vms = [await lab.add(f"{cloud}-{stall}", cloud) for cloud in STOP for stall in STALLS]
    stops = Counter()

    def on_news(vm, news):
        if news == "is stopped":
            stops[vm.name] += 1
            if stall_of(vm) == "off":
                vm.tags["fleetwatch"] = "hold"

    lab.narrate(on_news)
    lab.timings.spot_request_lag = 0
    fleetwatch.configure(a_fleet_each(lab))
    daemon = await fleetwatch.daemon()
    for stalls, slow in STAGES:
        for name, seconds in slow.items():
            setattr(lab.timings, name, seconds)
        for vm in vms:
            if stall_of(vm) in stalls:
                arrange_to_stall(lab, vm)
                lab.break_gpu(vm.name)
        await until(lambda stalls=stalls: not out_of_place(lab, fleetwatch, stalls))
        for name in slow:
            setattr(lab.timings, name, getattr(Timings.quick(), name))

    assert (await daemon.end(signal.SIGKILL)).code == -signal.SIGKILL
    assert out_of_place(lab, fleetwatch, STALLS) == {}

    lab.clear_faults()
    for vm in vms:
        vm.tags.clear()
    daemon = await fleetwatch.daemon()
    for cloud in STOP:
        await lab.reboot(f"{cloud}-verify")  # from inside; this boot offers SSH
    await until(
        lambda: (
            not any(
                record["repair"] or record["unready"] for record in records(fleetwatch).values()
            )
        ),
        within=90,
    )
    result = await daemon.end(signal.SIGTERM)

    assert result.code == 0, result.out + result.err
    assert result.err == ""
    assert [vm.name for vm in vms if not vm.healthy or (home(lab, vm) / "drained").exists()] == []
    assert stops == {vm.name: 1 for vm in vms}
    assert Counter((call.machine, call.name) for call in lab.actions) == {
        (vm.name, calls[vm.cloud]): 2 if stall_of(vm) == f"{step}-lost" else 1
        for vm in vms
        for step, calls in (("stop", STOP), ("start", START))
    }
    events = fleetwatch.events
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert (
        Counter(event["machine"] for event in events if event["event"] == "repair.succeeded")
        == stops
    )
