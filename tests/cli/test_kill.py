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
# Where a machine is held: its stored step and call, and its real power.
# A call that is "lost" or "done" has had no answer, and only the second was carried out.
PLACES = {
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


def place_of(vm):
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


def set_trap(lab, vm):
    place = place_of(vm)
    step, _, fate = place.partition("-")
    if fate:
        call = (STOP if step == "stop" else START)[vm.cloud]
        lab.fail(call, machine=vm.name, hang=True, after_effect=fate == "done")
    elif place in HOOKS:
        (home(lab, vm) / f"hang-{place}").touch()
    elif place == "verify":
        lab.boot_without_ssh(vm.name)


def strays(lab, fleetwatch, places):
    """The machines that are not where they should be held."""
    stored, found = records(fleetwatch), {}
    made = {(call.machine, call.name) for call in lab.actions}
    for vm in lab.vms.values():
        place, repair = place_of(vm), stored[vm.name]["repair"] or {}
        step, call, _ = at = (repair.get("step"), repair.get("call"), vm.power)
        if place in HOOKS:
            arrived = (home(lab, vm) / "hung").exists()
        else:
            arrived = (
                call == "none" or (vm.name, (STOP if step == "stop" else START)[vm.cloud]) in made
            )
        if place in places and not (arrived and at == PLACES[place]):
            found[vm.name] = at
    return found


@pytest.mark.slow
async def test_a_kill_at_any_step_of_a_repair_does_no_harm(lab, fleetwatch):
    vms = [await lab.add(f"{cloud}-{place}", cloud) for cloud in STOP for place in PLACES]
    stops = Counter()

    def on_news(vm, news):
        if news == "is stopped":
            stops[vm.name] += 1
            if place_of(vm) == "off":
                vm.tags["fleetwatch"] = "hold"

    lab.narrate(on_news)
    lab.timings.spot_request_lag = 0
    fleetwatch.configure(a_fleet_each(lab))
    daemon = await fleetwatch.daemon()
    for places, slow in STAGES:
        for name, seconds in slow.items():
            setattr(lab.timings, name, seconds)
        for vm in vms:
            if place_of(vm) in places:
                set_trap(lab, vm)
                lab.break_gpu(vm.name)
        await until(lambda places=places: not strays(lab, fleetwatch, places))
        for name in slow:
            setattr(lab.timings, name, getattr(Timings.quick(), name))

    assert (await daemon.end(signal.SIGKILL)).code == -signal.SIGKILL
    assert strays(lab, fleetwatch, PLACES) == {}

    lab.clear_faults()
    for vm in vms:
        vm.tags.clear()
    daemon = await fleetwatch.daemon()
    for cloud in STOP:
        await lab.reboot(f"{cloud}-verify")  # from inside; this boot offers SSH
    await until(
        lambda: not any(each["repair"] or each["unready"] for each in records(fleetwatch).values()),
        within=90,
    )
    result = await daemon.end(signal.SIGTERM)

    assert (result.code, result.err) == (0, "")
    assert [vm.name for vm in vms if not vm.healthy or (home(lab, vm) / "drained").exists()] == []
    assert stops == {vm.name: 1 for vm in vms}
    assert Counter((call.machine, call.name) for call in lab.actions) == {
        (vm.name, calls[vm.cloud]): 2 if place_of(vm) == f"{step}-lost" else 1
        for vm in vms
        for step, calls in (("stop", STOP), ("start", START))
    }
    events = fleetwatch.events
    assert [each["seq"] for each in events] == list(range(1, len(events) + 1))
    assert (
        Counter(each["machine"] for each in events if each["event"] == "repair.succeeded") == stops
    )
