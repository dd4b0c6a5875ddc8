"""Resource Health: its notes in the Activity Log, and its opinion of a machine just now."""

from dataclasses import dataclass

from fleetwatch.lab.azure.bodies import Json, resource_id, timestamp
from fleetwatch.lab.vm import Power, Vm


@dataclass(frozen=True, slots=True)
class Annotation:
    """The title is a few words or a whole description. Only some notes give their name."""

    title: str
    cause: str = "PlatformInitiated"
    name: str | None = None
    summary: str = ""

    def properties(self, status: str) -> Json:
        states = ("Available", "Unavailable")
        before, now = reversed(states) if status == "Resolved" else states
        return {
            "title": self.title,
            "details": self.name,
            "currentHealthStatus": now,
            "previousHealthStatus": before,
            "type": "Downtime",
            "cause": self.cause,
        }


@dataclass(frozen=True, slots=True)
class Note:
    annotation: Annotation
    at: float


_CONTEXTS = {"PlatformInitiated": "Platform Initiated", "UserInitiated": "Customer Initiated"}

PREEMPTED = Annotation("Low priority machine preempted")
MAINTENANCE_REBOOT = Annotation("Rebooting for planned maintenance")
HEALED = Annotation("Redeploying due to host failure")
HOST_CRASHED = Annotation(
    "The virtual machine crashed because its host server failed, and is rebooting. "
    "You may attempt to redeploy it if the trouble goes on.",
    name="VirtualMachineHostCrashed",
)
GUEST_RESTART = Annotation("Reboot initiated from inside the machine", "UserInitiated")
GUEST_STOP = Annotation("Stopped by user or process", "UserInitiated")
# A call through the API is noted as well, with no word of who made it.
OF_ACTION = {
    "start": Annotation("Started by user", "UserInitiated"),
    "deallocate": Annotation("Stopping and deallocating", "UserInitiated"),
    "powerOff": Annotation("Stopped by user", "UserInitiated"),
    "restart": Annotation("Rebooted by user", "UserInitiated"),
    "redeploy": Annotation("Redeploying to different host", "UserInitiated"),
}


_STOPS = (PREEMPTED, GUEST_STOP, OF_ACTION["deallocate"], OF_ACTION["powerOff"])
UNAVAILABLE = Annotation("Unavailable")


def availability(vm: Vm, outage: Annotation | None, note: Note | None) -> Json:
    """`note` is the latest that Resource Health has caught up with."""
    state, since = "Unavailable", vm.changed_at
    if vm.unavailable_since:
        shown, since = outage or UNAVAILABLE, vm.unavailable_since
    elif note and note.annotation in _STOPS:
        shown, since = note.annotation, note.at
    else:
        state = "Available" if vm.power is Power.RUNNING else "Unknown"
        shown = Annotation(state, cause="")
    resource = resource_id(vm).lower()
    return {
        "id": f"{resource}/providers/Microsoft.ResourceHealth/availabilityStatuses/current",
        "name": "current",
        "properties": {
            "availabilityState": state,
            "title": shown.title,
            "summary": shown.summary,
            "context": _CONTEXTS.get(shown.cause, "Not Applicable"),
            "occuredTime": timestamp(since),  # sic
        },
    }
