"""What Resource Health's notes mean."""

import time

import pytest

from fleetwatch.clouds.azure.cloud_events import ActivityHistory
from fleetwatch.clouds.azure.log_entries import meaning_of_note, parse_entry
from fleetwatch.lab.azure import activity
from fleetwatch.model.cloud_events import CloudEventKind
from tests.clouds.azure.bodies import log_entry

NOW = int(time.time())


@pytest.mark.parametrize(
    ("annotation", "cause", "expected"),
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
def test_what_a_health_annotation_means(annotation, cause, expected):
    note = log_entry(NOW, "", "Active") | {
        "operationName": {"value": "Microsoft.Resourcehealth/healthevent/Activated/action"},
        "properties": {"title": annotation, "details": None, "cause": f"{cause}Initiated"},
    }
    entry = parse_entry(note)
    activities = ActivityHistory([entry] if entry else []).activities
    events = [activity.event for activity in activities.get(note["resourceId"].lower(), [])]
    assert [f"{event.what} {event.actor}" for event in events] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("title", "detail"),
    [
        ("Redeploying due to unplanned host maintenance", "moved by Azure off a host that failed"),
        ("Maintenance redeploy to new hardware", "moved by Azure for planned maintenance"),
        ("Maintenance rebooting for host update", "rebooted by Azure for planned maintenance"),
    ],
)
async def test_only_planned_maintenance_is_called_so(lab, fleet, title, detail):
    lab.azure.log.note(await lab.add("vm"), activity.Annotation(title))
    watched = fleet()
    assert [event.detail for event in await watched.cloud.cloud_events(watched.fleet, 0)] == [
        detail
    ]


@pytest.mark.parametrize(
    ("title", "what"),
    [
        ("Its host had a failure. You may attempt to redeploy it.", CloudEventKind.HOST_FAILED),
        ("Accelerated Networking is not working. You can attempt to redeploy it.", None),
        (
            "It is being migrated, as its host had failures. You may lose data.",
            CloudEventKind.MOVED,
        ),
    ],
)
def test_advice_to_redeploy_is_no_redeploy(title, what):
    found = meaning_of_note(title, "PlatformInitiated")
    assert (found and found.what) is what
