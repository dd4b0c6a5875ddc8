"""Why an Azure VM is off, according to the Activity Log."""

import re
import time
from datetime import datetime

import pytest

from fleetwatch.clouds.azure.cloud_events import ActivityHistory, parse_entry
from fleetwatch.model.machine import StopCause
from tests.clouds.azure_bodies import event, page, refusal, serve, vm
from tests.clouds.replay import HANG, Reply

NOW = int(time.time())
EVICTED, REQUESTED = StopCause.EVICTED, StopCause.REQUESTED


@pytest.mark.parametrize(
    ("story", "cause", "decided_by"),
    [
        ("evictSpotVM:Succeeded", EVICTED, 0),
        ("deallocate:Started deallocate:Accepted", REQUESTED, 1),
        ("evictSpotVM:Succeeded powerOff:Succeeded", REQUESTED, 1),
        ("deallocate:Succeeded start:Succeeded evictSpotVM:Started", EVICTED, 2),
        ("evictSpotVM:Succeeded start:Accepted start:Failed", EVICTED, 0),
        ("evictSpotVM:Succeeded deallocate:Accepted deallocate:Failed", EVICTED, 0),
        ("deallocate:Accepted deallocate:Started:other deallocate:Failed:other", REQUESTED, 0),
        ("evictSpotVM:Succeeded restart:Succeeded", EVICTED, 0),
        ("evictSpotVM:Succeeded start:Succeeded", None, None),
        ("deallocate:Succeeded delete:Succeeded", None, None),
        ("deallocate:Started", None, None),
    ],
)
async def test_the_newest_entry_that_took_effect_decides(azure, replay, story, cause, decided_by):
    entries = [event(NOW + step, *stage.split(":")) for step, stage in enumerate(story.split())]
    serve(replay, vm(power="deallocated"))
    replay.on("values", page(*reversed(entries)))
    stop = (await azure().only()).stop
    assert (stop and stop.cause, stop and stop.logged_at - NOW) == (cause, decided_by)
    assert cause is not REQUESTED or "ada@example.com" in stop.detail


async def test_the_log_is_read_when_a_vm_goes_off_and_only_for_what_is_new(azure, replay):
    watched = azure()
    serve(replay, vm("a"), vm("b"))
    await watched.machines()
    assert not replay.calls("values")

    serve(replay, vm("a", "deallocated"), vm("b"))
    replay.on("values", page(event(NOW - 86400, "deallocate", "Succeeded", name="a")))
    for _ in range(3):
        await watched.machines()
    serve(replay, vm("a", "deallocated"), vm("b", "deallocated"))
    replay.on("values", page(event(NOW, "evictSpotVM", "Succeeded", name="b")))
    machines = await watched.machines()

    assert [machine.stop.cause for machine in machines.values()] == [REQUESTED, EVICTED]
    first, *_, oldest, news = map(minutes_back, replay.calls("values"))
    assert 59 < first < 62
    assert oldest > 2 * 24 * 60
    assert 30 < news < 59


def minutes_back(query):
    since = re.search("ge '(.*?)'", query.parameters["$filter"])[1]
    return (time.time() - datetime.fromisoformat(since).timestamp()) / 60


@pytest.mark.parametrize(
    "reply", [refusal(403, "AuthorizationFailed"), refusal(500, "Oops"), "<html>", page(7)]
)
async def test_an_unreadable_log_costs_the_records_and_one_warning(azure, replay, caplog, reply):
    watched = azure()
    for name in "ab":
        serve(replay, vm(name, "deallocated"))
        replay.on("values", reply)
        assert (await watched.only()).stop is None
    [warning] = [record.message for record in caplog.records if record.name == "fleetwatch"]
    assert "Microsoft.Insights/eventtypes/values/read" in warning


async def test_a_hung_log_does_not_hang_the_listing(azure, replay):
    serve(replay, vm(power="deallocated"))
    replay.on("values", HANG)
    watched = azure()
    began = time.monotonic()
    for _ in range(3):
        assert (await watched.only()).stop is None
    assert time.monotonic() - began < 14
    assert len(replay.calls("values")) == 1


async def test_old_entries_are_read_on_demand_and_not_kept(azure, replay):
    old, new = event(NOW - 80 * 86400, "redeploy", "Succeeded"), event(NOW, "restart", "Succeeded")
    serve(replay, vm())

    def answer(_):
        is_old = minutes_back(replay.calls("values")[-1]) > 80 * 24 * 60
        return Reply(page(old if is_old else new))

    replay.on("values", answer)
    watched = azure()
    assert [found.what for found in await watched.cloud.cloud_events(watched.fleet, 0)] == [
        "moved",
        "rebooted",
    ]
    assert 89 < minutes_back(replay.calls("values")[-1]) / 24 / 60 < 90
    assert [found.what for found in await watched.cloud.cloud_events(watched.fleet, NOW - 60)] == [
        "rebooted"
    ]
    assert sum(minutes_back(query) > 4 * 24 * 60 for query in replay.calls("values")) == 1


async def test_one_id_for_many_calls_and_an_update_of_a_vm(azure, replay):
    stages = [
        "restart:Started",
        "restart:Succeeded",
        "restart:Succeeded",
        "restart:Started",
        "restart:Succeeded",
        "write:Succeeded",
    ]
    serve(replay, vm())
    replay.on(
        "values",
        page(*(event(NOW + at, *stage.split(":"), "same") for at, stage in enumerate(stages))),
    )
    watched = azure()
    assert [found.at - NOW for found in await watched.cloud.cloud_events(watched.fleet, NOW)] == [
        0,
        3,
    ]


@pytest.mark.parametrize(
    ("annotation", "cause", "told"),
    [
        ("VirtualMachinePreempted", "Platform", "evicted platform"),
        ("VirtualMachineHostCrashed", "Platform", "host_failed platform"),
        ("VirtualMachineHostRebootedForRepair", "Platform", "host_failed platform"),
        ("VirtualMachineRebootInitiatedForRepair", "Platform", "rebooted platform"),
        ("VirtualMachineRebootInitiatedForPlannedMaintenance", "Platform", "rebooted platform"),
        ("VirtualMachineMigrationInitiatedForRepair", "Platform", "moved platform"),
        ("VirtualMachineMigrationInitiatedForPlannedMaintenance", "Platform", "moved platform"),
        ("VirtualMachineCrashed", "VM", "rebooted guest"),
        ("VirtualMachineRestarted", "User", "rebooted guest"),
        ("VirtualMachineStoppedInternally", "User", "stopped guest"),
        ("VirtualMachineDeallocationInitiated", "User", None),
        ("VirtualMachineRebootInitiatedByControlPlane", "User", None),
        ("VirtualMachineMigrationScheduledForDegradedHardware", "Platform", None),
        ("VirtualMachineStorageOffline", "Platform", None),
        ("Machine crashed", "Platform", "rebooted guest"),
        ("Resized by user", "User", "rebooted person"),
        ("Remote disk disconnected", "Platform", "rebooted platform"),
        ("Host server reboot", "Platform", "host_failed platform"),
        ("LiveMigrationSucceeded", "Platform", None),
        ("Virtual Machine health status changed to unavailable", "Platform", None),
    ],
)
def test_what_a_health_annotation_means(annotation, cause, told):
    note = event(NOW, "", "Active") | {
        "operationName": {"value": "Microsoft.Resourcehealth/healthevent/Activated/action"},
        "properties": {"title": annotation, "details": None, "cause": f"{cause}Initiated"},
    }
    entry = parse_entry(note)
    audit_log = ActivityHistory([entry] if entry else []).audit_log.get(
        note["resourceId"].lower(), []
    )
    assert [f"{activity.trace.what} {activity.trace.actor}" for activity in audit_log] == (
        [told] if told else []
    )
