"""What happened to an instance and who did it, as far as EC2 tells."""

import time

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from tests.clouds.helpers import failure_of
from tests.support.waiting import until


async def test_each_action_leaves_one_event(lab, fleet):
    lab.timings.spot_request_lag = 0
    for name in ("stopped", "halted", "restarted", "reimaged", "failed", "rebooted", "quiet"):
        await lab.add(name, "ec2", spot=False)
    for name in ("evicted", "vague", "deleted", "noticed"):
        await lab.add(name, "ec2", one_time=True)
    member = await lab.add("member", "ec2", spot=False, auto_scaling=True)
    watched = fleet()
    disk = (await watched.machines())["reimaged"].disk
    since = time.time()

    await lab.stop("stopped")
    await lab.shut_down("halted")
    await lab.stop("restarted")
    await lab.start("restarted")
    await lab.ec2.replace_root_volume("reimaged")
    lab.ec2.impair("failed")
    lab.ec2.schedule("rebooted", "system-reboot", in_seconds=0).outcome = "Completed"
    lab.ec2.schedule("quiet", "system-reboot").outcome = "Completed"
    lab.ec2.withhold_reason("vague")
    lab.ec2.give_notice("noticed")
    await lab.evict("evicted")
    await lab.evict("vague")
    await lab.delete("deleted")
    lab.ec2.mark_unhealthy(member)
    await until(lambda: lab.vms["member"] is not member)

    cloud_events = await fleet().cloud.cloud_events(watched.fleet, since)
    assert sorted(
        (event.name, event.what, event.actor, event.source) for event in cloud_events
    ) == [
        ("deleted", CloudEventKind.DELETED, Actor.CALLER, "state reason"),
        ("evicted", CloudEventKind.EVICTED, Actor.PLATFORM, "state reason"),
        ("failed", CloudEventKind.HOST_FAILED, Actor.PLATFORM, "status check"),
        ("halted", CloudEventKind.STOPPED, Actor.GUEST, "state reason"),
        ("member", CloudEventKind.CREATED, Actor.PLATFORM, "launch time"),
        ("member", CloudEventKind.DELETED, Actor.PLATFORM, "Auto Scaling"),
        ("rebooted", CloudEventKind.REBOOTED, Actor.PLATFORM, "scheduled event"),
        ("reimaged", CloudEventKind.REIMAGED, Actor.CALLER, "root volume"),
        ("restarted", CloudEventKind.STARTED, Actor.CALLER, "launch time"),
        ("stopped", CloudEventKind.STOPPED, Actor.CALLER, "state reason"),
        ("vague", CloudEventKind.EVICTED, Actor.PLATFORM, "spot request"),
    ]
    times = [event.at for event in cloud_events]
    assert since - 1 <= times[0] <= times[-1] <= time.time()
    assert times == sorted(times)
    assert "" != disk != (await watched.machines())["reimaged"].disk


async def test_a_spot_request_tells_of_an_instance_that_has_vanished(lab, fleet):
    vm = await lab.add("vm", "ec2", one_time=True)
    watched = fleet()
    machine = await watched.only()
    lab.ec2.miss("vm", reads=2)
    assert await watched.cloud.get(machine) == machine

    lab.ec2.terminated_listed_seconds = 0
    await lab.evict("vm")
    assert (await watched.listing(), await watched.cloud.get(machine)) == ([], None)
    [event] = await watched.cloud.cloud_events(watched.fleet, time.time() - 600)
    assert (event.ref, event.what) == (vm.id, CloudEventKind.EVICTED)

    lab.ec2.denied.add("ec2:DescribeInstances")
    assert (await failure_of(watched.cloud.cloud_events(watched.fleet, 0))).kind is ErrorKind.DENIED
