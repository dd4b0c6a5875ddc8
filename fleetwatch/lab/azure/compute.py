"""Azure's rules for changing a machine. Each change is an operation, and is logged."""

import time
import uuid
from dataclasses import dataclass, field

from fleetwatch.lab.azure.activity import Entry
from fleetwatch.lab.azure.bodies import NO_CAPACITY, Json, timestamp
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import Change, World

_PERSON = "owner@example.com"
_PREEMPTED = {
    "code": "OperationPreempted",
    "message": "Operation execution has been preempted by a more recent operation.",
}


@dataclass(slots=True)
class Operation:
    vm: Vm
    action: str
    caller: str | None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "InProgress"
    error: dict[str, str] | None = None
    began_at: float = field(default_factory=time.time)
    ended_at: float | None = None

    def body(self) -> Json:
        body: Json = {"name": self.id, "status": self.status, "startTime": timestamp(self.began_at)}
        if self.ended_at:
            body["endTime"] = timestamp(self.ended_at)
        if self.error:
            body["error"] = self.error
        return body


class Compute:
    def __init__(self, world: World) -> None:
        self.operations: dict[str, Operation] = {}
        self._world = world
        self._log: list[Entry] = []
        self._unfinished: list[Operation] = []

    def busy(self, vm: Vm) -> bool:
        # An eviction leaves no mark on the machine's own record.
        return any(operation.vm is vm and operation.caller for operation in self._unfinished)

    def published_log(self) -> list[Entry]:
        horizon = time.time() - self._world.timings.activity_log_lag
        return [entry for entry in self._log if entry.at <= horizon]

    def perform(self, vm: Vm, action: str, caller: str, *, force: bool = False) -> Operation:
        if obstacle := _obstacle(vm, action):
            message = f"Operation '{action}' is not allowed on VM '{vm.name}' since {obstacle}."
            raise ApiError(409, "OperationNotAllowed", message)
        self._world.tell(vm, f"is asked to {action}")
        match action:
            case "start":
                change = self._world.start(vm)
            case "restart":
                change = self._world.reboot(vm)
            case "redeploy":
                change = self._world.redeploy(vm)
            case "deallocate":
                change = self._world.stop(vm, Cause.REQUEST, force=force)
            case "powerOff":
                change = self._world.stop(vm, Cause.REQUEST, to=Power.HALTED)
            case _:
                change = self._world.stop(vm, Cause.REQUEST, to=Power.DELETED)
        return self._track(Operation(vm, action, caller), change)

    def start(self, vm: Vm) -> None:
        self.perform(vm, "start", _PERSON)

    def stop(self, vm: Vm) -> None:
        self.perform(vm, "deallocate", _PERSON)

    def power_off(self, vm: Vm) -> None:
        self.perform(vm, "powerOff", _PERSON)

    def delete(self, vm: Vm) -> None:
        self.perform(vm, "delete", _PERSON)

    def shut_down(self, vm: Vm) -> None:
        self._world.stop(vm, Cause.GUEST, to=Power.HALTED)

    def evict(self, vm: Vm) -> None:
        fate = Power.STOPPED if vm.survives_eviction else Power.DELETED
        change = self._world.stop(vm, Cause.EVICTION, to=fate)
        self._track(Operation(vm, "evictSpotVM", caller=None), change)

    def _track(self, operation: Operation, change: Change) -> Operation:
        self.operations[operation.id] = operation
        self._unfinished.append(operation)
        self._record(operation, "Started")
        self._record(operation, "Accepted")
        change.add_done_callback(lambda _: self._finish(operation, change))
        return operation

    def _finish(self, operation: Operation, change: Change) -> None:
        needs_a_host = operation.action in ("start", "redeploy")
        if change.cancelled():
            operation.status, operation.error = "Canceled", _PREEMPTED
        elif needs_a_host and operation.vm.cause is Cause.NO_CAPACITY:
            operation.status, operation.error = "Failed", NO_CAPACITY
        else:
            operation.status = "Succeeded"
        operation.ended_at = time.time()
        self._unfinished.remove(operation)
        self._record(operation, operation.status)

    def _record(self, of: Operation, status: str) -> None:
        entry = Entry(len(self._log), of.vm, of.action, status, of.caller, of.id, time.time())
        self._log.append(entry)


def _obstacle(vm: Vm, action: str) -> str | None:
    if vm.doomed:
        return "the VM is marked for deletion"
    if action == "deallocate" and vm.ephemeral:
        return "it has an ephemeral OS disk"
    if action == "restart" and vm.power is not Power.RUNNING:
        return "the VM is not running"
    if action in ("redeploy", "powerOff") and (not vm.allocated or vm.power is Power.STOPPING):
        return "the VM is either deallocated or marked to be deallocated"
    return None
