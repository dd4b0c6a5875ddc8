"""`run`: the daemon."""

import signal
from itertools import dropwhile

import pytest

from tests.cli.helpers import actions
from tests.support.waiting import until

MOVE = [
    "machine.verdict move",
    "action.planned stop",
    "action.started stop",
    "action.succeeded stop",
    "action.started start",
    "action.succeeded start",
    "machine.verdict healthy",
    "repair.succeeded healthy",
]
NIGHTS = {
    "azure": (
        ["start", "deallocate", "start"],
        ["action.planned start", "action.started start", "action.succeeded start"],
    ),
    "ec2": (["StopInstances", "StartInstances"], ["action.blocked start", "machine.started"]),
}


@pytest.mark.parametrize("cloud", NIGHTS)
async def test_an_evicted_machine_that_lands_on_a_bad_card_is_moved(lab, fleetwatch, cloud):
    for number in range(43):
        await lab.add(f"a10-{number}", cloud)
    lab.timings.spot_request_lag = 0
    lab.capacity = cloud == "azure"  # EC2 must not bring it back before the eviction is seen
    fleetwatch.configure(lab.config(interval="10s"))
    daemon = await fleetwatch.daemon()

    await lab.evict("a10-17", onto_bad_card=True)
    await fleetwatch.logs("action.planned" if cloud == "azure" else "action.blocked")
    lab.capacity = True
    await fleetwatch.logs("repair.succeeded")
    result = await daemon.end(signal.SIGTERM)

    calls, restart_events = NIGHTS[cloud]
    events = [event for event in fleetwatch.events if event["event"] != "machine.explained"]
    # The eviction may cut a probe short before the cloud shows it.
    events = list(dropwhile(lambda event: event.get("verdict") == "unknown", events))
    assert result.code == 0, result.out + result.err
    assert result.err == ""
    assert all(vm.healthy for vm in lab.vms.values())
    assert actions(lab) == [(call, "a10-17") for call in calls]
    assert {(event["machine"], event["machine_id"]) for event in events} == {
        ("a10-17", lab.vms["a10-17"].id)
    }
    assert [
        f"{event['event']} {event.get('action') or event.get('verdict', '')}".strip()
        for event in events
    ] == ["machine.evicted", *restart_events, *MOVE]
    assert all(event["reason"] for event in events)
    assert events[-6]["evidence"]["lifetime_uncorrectable"] == 28


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(("cloud", "stop"), [("azure", "deallocate"), ("ec2", "StopInstances")])
async def test_a_daemon_ended_inside_a_call_loses_nothing(lab, fleetwatch, cloud, stop, number):
    vm = await lab.add("a", cloud, bad=True)
    lab.fail(stop, after_effect=True, hang=True)
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.start("run")
    await until(lambda: lab.actions)
    assert (await daemon.end(number)).code == (0 if number == signal.SIGTERM else -9)

    assert (await fleetwatch("sweep")).code == 0
    assert vm.healthy
    assert [call.name for call in lab.actions].count(stop) == 1
    assert [event["seq"] for event in fleetwatch.events] == list(
        range(1, len(fleetwatch.events) + 1)
    )


async def test_a_reload_takes_a_good_config_and_refuses_a_bad_one(lab, fleetwatch):
    vm = await lab.add("a", bad=True)
    fleetwatch.configure(lab.config(mode="observe"))
    daemon = await fleetwatch.daemon()

    fleetwatch.configure(lab.config(mode="repiar"))
    daemon.send(signal.SIGHUP)
    await daemon.says('did you mean "repair"')
    await daemon.says("keeping the old config")
    await lab.reboot("a")
    await fleetwatch.logs("machine.rebooted")
    assert lab.actions == []

    fleetwatch.configure(lab.config(mode="repair"))
    daemon.send(signal.SIGHUP)
    await fleetwatch.logs("repair.succeeded")
    assert vm.healthy


async def test_a_fleet_in_trouble_does_not_hold_up_another(lab, fleetwatch):
    await lab.add("a", "azure")
    vm = await lab.add("b", "ec2", bad=True)
    lab.fail("list", hang=True, times=None)
    fleetwatch.configure(lab.config())
    await fleetwatch.start("run")
    await fleetwatch.logs("repair.succeeded")
    assert vm.healthy


async def test_a_second_daemon_waits_and_then_takes_over(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    first = await fleetwatch.daemon()
    second = await fleetwatch.start("run")
    await second.says(f"process {first.pid}")
    await first.end(signal.SIGKILL)
    lab.break_gpu("a")
    await second.says("a is repaired")
    assert [call.name for call in lab.actions] == ["deallocate", "start"]
