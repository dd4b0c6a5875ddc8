"""Azure's rules for changing a machine. Each change is an operation, and is logged."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fleetwatch.lab.azure import activity, bodies
from fleetwatch.lab.azure.activity import Entry, Log, Origin, new_id
from fleetwatch.lab.azure.bodies import (
    MEMBERS,
    NO_CAPACITY,
    SCALE_SETS,
    VIRTUAL_MACHINES,
    Json,
    Snapshot,
    Snapshots,
    timestamp,
)
from fleetwatch.lab.model import ApiError, Cause, Power, ScaleSet, Vm
from fleetwatch.lab.world import Change, World

_PREEMPTED = {
    "code": "OperationPreempted",
    "message": "Operation execution has been preempted by a more recent operation.",
}

_DELETE_GROUP = "Microsoft.Resources/subscriptions/resourceGroups/delete"
_EVICTIONS = ("evict", "preempt")  # "preempt" leaves the machine on its host


@dataclass(slots=True, eq=False)
class Operation:
    """A change to one machine, which a client can poll for its status."""

    vm: Vm
    action: str
    change: Change
    id: str = field(default_factory=new_id)
    status: str = "InProgress"
    error: dict[str, str] | None = None
    began_at: float = field(default_factory=time.time)
    ended_at: float | None = None

    def end(self) -> None:
        needs_a_host = self.action in ("start", "redeploy", "write")
        if self.change.cancelled():
            self.status, self.error = "Canceled", _PREEMPTED
        elif needs_a_host and self.vm.cause is Cause.NO_CAPACITY:
            self.status, self.error = "Failed", NO_CAPACITY
        else:
            self.status = "Succeeded"
        self.ended_at = time.time()

    def body(self) -> Json:
        body: Json = {"name": self.id, "status": self.status, "startTime": timestamp(self.began_at)}
        if self.ended_at:
            body["endTime"] = timestamp(self.ended_at)
        if self.error:
            body["error"] = self.error
        return body


class Compute:
    """Azure's side of the lab, as `lab.azure`. Its attributes change what the API shows."""

    def __init__(self, world: World) -> None:
        self.operations: dict[str, Operation] = {}
        self.sets: dict[str, ScaleSet] = {}
        self.log = Log()
        self.person = "owner@example.com"  # the caller that is logged for the lab's controls
        self.echoes_ids = True  # whether the log shows the ids that a client put on its request
        self.nic_lag = 0.0  # the lag of NIC and public IP lists, if more than `listing_lag`
        self.health_lag: float | None = None  # Resource Health's lag; None means the Activity Log's
        self.health_registered = True  # whether the subscription has registered Resource Health
        self.notes_evictions = True  # whether an eviction adds a Resource Health note to the VM
        self.failures_hide_power = False  # a start that finds no host leaves no power state
        self.eviction_notice = 0.0  # from a simulated eviction's call to the machine going off
        self.logs_evictions_as = "simulateEviction"  # the operation in a simulated one's entries
        self.stop_title: str | None = None  # what Resource Health calls any stop, if not the usual
        self.power_codes: dict[Power, str] = {}  # what to call a power state, if not the usual
        self.without_boot_diagnostics: set[Vm] = set()
        self.windows: set[Vm] = set()
        self.hibernated: set[Vm] = set()
        self.outages: dict[Vm, activity.Annotation] = {}  # why each is unavailable
        self.autoscaled: set[ScaleSet] = set()
        self._world = world
        self._snapshots = Snapshots()
        self._called_at: dict[Vm, float] = {}
        self._unfinished: list[Operation] = []
        self._deleted_groups: set[tuple[str, str]] = set()
        world.listeners.append(lambda vm, _: self.keep_snapshot(vm))

    def busy(self, vm: Vm) -> bool:
        # An eviction leaves no mark on the machine's own record.
        return any(
            operation.vm is vm and operation.action not in _EVICTIONS
            for operation in self._unfinished
        )

    def snapshot(self, vm: Vm) -> Snapshot:
        """The machine as a direct read shows it, with no lag."""
        return Snapshot(
            vm,
            busy=self.busy(vm),
            called_at=self._called_at.get(vm, vm.created_at),
            windows=vm in self.windows,
            hibernated=vm in self.hibernated and vm.power is Power.STOPPED,
            shows_power=not (self.failures_hide_power and vm.cause is Cause.NO_CAPACITY),
            power_code=self.power_codes.get(vm.power),
        )

    def keep_snapshot(self, vm: Vm) -> None:
        """Called before and after a change, so that a lagging list can show the old state."""
        if vm.cloud == "azure":
            self._snapshots.keep(self.snapshot(vm))

    def listed(self, machines: Iterable[Vm], *, network: bool) -> list[Snapshot]:
        """The machines as a list call shows them: perhaps lagging, and without deleted ones."""
        lag = max(self._world.timings.listing_lag, self.nic_lag if network else 0)
        then, found = time.time() - lag, []
        for vm in machines:
            if not lag:
                found.append(self.snapshot(vm))
            elif vm.created_at <= then:
                self.keep_snapshot(vm)  # a test may have changed it by hand
                found.append(self._snapshots.at(vm, then))
        return [snapshot for snapshot in found if snapshot.vm.power is not Power.DELETED]

    def availability(self, vm: Vm) -> Json:
        lag = self._world.timings.activity_log_lag if self.health_lag is None else self.health_lag
        notes = [note for note in self.log.notes.get(vm, ()) if note.at <= time.time() - lag]
        status = activity.availability(vm, self.outages.get(vm), notes[-1] if notes else None)
        if self.stop_title and status["properties"]["availabilityState"] == "Unavailable":
            status["properties"]["title"] = self.stop_title
        return status

    def published_log(self) -> list[Entry]:
        horizon = time.time() - self._world.timings.activity_log_lag
        return [entry for entry in self.log.entries if entry.at <= horizon]

    def has_group(self, subscription: str, group: str) -> bool:
        key = subscription.lower(), group.lower()
        held: list[Vm | ScaleSet] = [*self._world.machines_in("azure"), *self.sets.values()]
        return key not in self._deleted_groups and any(_place(resource) == key for resource in held)

    def members(self, owner: ScaleSet) -> list[Vm]:
        return [
            vm
            for vm in self._world.machines
            if vm.scale_set is owner and vm.power is not Power.DELETED
        ]

    def perform(self, vm: Vm, action: str, origin: Origin, *, force: bool = False) -> Operation:
        kind = MEMBERS if vm.instance_id else VIRTUAL_MACHINES
        name = f"{kind}/{action}" if action in ("delete", "write") else f"{kind}/{action}/action"
        [operation] = self._call(bodies.resource_id(vm), name, origin, action, [vm], force=force)
        return operation

    def as_person(self, vm: Vm, action: str) -> None:
        self.perform(vm, action, Origin(self.person))

    def start(self, vm: Vm) -> None:
        self.as_person(vm, "start")

    def stop(self, vm: Vm) -> None:
        self.as_person(vm, "deallocate")

    def power_off(self, vm: Vm) -> None:
        self.as_person(vm, "powerOff")

    def delete(self, vm: Vm) -> None:
        self.as_person(vm, "delete")

    def create(self, vm: Vm) -> None:
        vm.created_at = time.time()
        self.as_person(vm, "write")

    def act_on_set(self, owner: ScaleSet, action: str, chosen: Sequence[Vm]) -> Sequence[Vm]:
        body = {"instanceIds": [vm.instance_id or vm.name for vm in chosen]} if chosen else {}
        machines, name = chosen or self.members(owner), f"{SCALE_SETS}/{action}/action"
        self._call(bodies.set_id(owner), name, Origin(self.person), action, machines, body)
        return machines

    def delete_set(self, owner: ScaleSet) -> Sequence[Vm]:
        machines, name = self.members(owner), f"{SCALE_SETS}/delete"
        self._call(bodies.set_id(owner), name, Origin(self.person), "delete", machines)
        owner.deleted = True
        return machines

    def delete_group(self, subscription: str, group: str) -> Sequence[Vm]:
        key = subscription.lower(), group.lower()
        machines = [
            vm for vm in self._world.machines_in("azure") if _place(vm) == key and not vm.doomed
        ]
        resource = bodies.group_id(subscription, group)
        self._call(resource, _DELETE_GROUP, Origin(self.person), "delete", machines)
        for owner in self.sets.values():
            owner.deleted |= _place(owner) == key
        self._deleted_groups.add(key)
        return machines

    def shut_down(self, vm: Vm) -> None:
        self.log.note(vm, activity.GUEST_STOP)
        self._with_snapshots(vm, lambda: self._world.stop(vm, Cause.GUEST, to=Power.HALTED))

    def platform_event(self, vm: Vm, annotation: activity.Annotation) -> None:
        """A reboot or move that no call asked for. It shows in Resource Health alone."""
        self.log.note(vm, annotation)
        begin = self._world.redeploy if annotation is activity.HEALED else self._world.reboot
        self._with_snapshots(vm, lambda: begin(vm))

    def evict(self, vm: Vm, *, halts: bool = False) -> None:
        owner = vm.scale_set
        resource, kind = bodies.resource_id(vm), VIRTUAL_MACHINES
        if owner and not owner.flexible:  # the entry does not say which member
            resource, kind = bodies.set_id(owner), SCALE_SETS
        action = "preempt" if halts else "evict"
        self._call(resource, f"{kind}/evictSpotVM/action", Origin(None), action, [vm])
        if self.notes_evictions:
            self.log.note(vm, activity.PREEMPTED)
        if owner and owner.restores_after is not None and owner not in self.autoscaled:
            self._world.tasks.spawn(self._restore(vm, owner.restores_after))

    def simulate_eviction(self, vm: Vm, origin: Origin) -> None:
        """Azure answers at once, and evicts the machine only after its notice."""
        if not vm.spot:
            message = "Operation 'simulateEviction' is supported only on Azure Spot VMs."
            raise ApiError(409, "OperationNotAllowed", message)
        kind = MEMBERS if vm.instance_id else VIRTUAL_MACHINES
        name = f"{kind}/{self.logs_evictions_as}/action"
        for status in ("Started", "Succeeded"):
            self.log.call(bodies.resource_id(vm), name, status, origin)
        self._world.tell(vm, "is given notice of a simulated eviction")
        self._world.tasks.spawn(self._evict_after_notice(vm))

    async def _evict_after_notice(self, vm: Vm) -> None:
        await asyncio.sleep(self.eviction_notice)
        if vm.power is Power.RUNNING:
            self._with_snapshots(vm, lambda: self._change(vm, "evict", force=False))
            if self.notes_evictions:
                self.log.note(vm, activity.PREEMPTED)

    def _with_snapshots(self, vm: Vm, change: Callable[[], object]) -> None:
        self.keep_snapshot(vm)
        change()
        self.keep_snapshot(vm)

    async def _restore(self, vm: Vm, delay: float) -> None:
        await self._world.settle(vm)
        await asyncio.sleep(delay)
        while vm.power is Power.STOPPED and vm.cause is Cause.EVICTION:
            if self._world.capacity:
                self.log.note(vm, activity.OF_ACTION["start"])
                self._with_snapshots(vm, lambda: self._world.start(vm))
            await asyncio.sleep(max(delay, 0.1))

    def _call(
        self,
        resource: str,
        name: str,
        origin: Origin,
        action: str,
        machines: Sequence[Vm],
        body: Json | None = None,
        force: bool = False,
    ) -> list[Operation]:
        def record(status: str) -> None:
            self.log.call(resource, name, status, origin, body)

        record("Started")
        for vm in machines:
            self.keep_snapshot(vm)
            if why := _why_refused(vm, action):
                record("Failed")
                message = f"Operation '{action}' is not allowed on VM '{vm.name}' since {why}."
                raise ApiError(409, "OperationNotAllowed", message)
        record("Accepted")
        operations = [Operation(vm, action, self._change(vm, action, force)) for vm in machines]

        def finish(change: Change) -> None:
            [operation] = [begun for begun in operations if begun.change is change]
            operation.end()
            self._unfinished.remove(operation)
            if action not in _EVICTIONS:
                self._called_at[operation.vm] = time.time()
            self.keep_snapshot(operation.vm)
            if all(begun.ended_at for begun in operations):
                record(next((begun.status for begun in operations if begun.error), "Succeeded"))

        if not operations:
            record("Succeeded")
        for operation in operations:
            self.operations[operation.id] = operation
            self._unfinished.append(operation)
            operation.change.add_done_callback(finish)
            self.keep_snapshot(operation.vm)
        return operations

    def _change(self, vm: Vm, action: str, force: bool) -> Change:
        world = self._world
        if action == "start":
            self.hibernated.discard(vm)
        if action == "preempt":
            return world.stop(vm, Cause.EVICTION, to=Power.HALTED)
        if action == "evict":
            to = Power.STOPPED if vm.survives_eviction else Power.DELETED
            return world.stop(vm, Cause.EVICTION, to=to)
        changes: dict[str, Callable[[Vm], Change]] = {
            "start": world.start,
            "write": world.start,
            "restart": world.reboot,
            "redeploy": world.redeploy,
            "reimage": world.reimage,
            "deallocate": lambda vm: world.stop(vm, Cause.REQUEST, force=force),
            "powerOff": lambda vm: world.stop(vm, Cause.REQUEST, to=Power.HALTED),
            "delete": lambda vm: world.stop(vm, Cause.REQUEST, to=Power.DELETED),
        }
        if action not in changes:
            raise ApiError(400, "BadRequest", f"'{action}' is none of {', '.join(changes)}.")
        world.tell(vm, f"is asked to {action}")
        if action in activity.OF_ACTION:
            self.log.note(vm, activity.OF_ACTION[action])
        if vm.notice and action in ("restart", "redeploy"):
            return world.tasks.spawn(_after_notice(vm, action, changes[action]))
        return changes[action](vm)


def _why_refused(vm: Vm, action: str) -> str | None:
    if vm.doomed:
        return "the VM is marked for deletion"
    if action == "deallocate" and vm.ephemeral:
        return "it has an ephemeral OS disk"
    if action in ("restart", "reimage") and vm.power is not Power.RUNNING:
        return "the VM is not running"
    if action in ("redeploy", "powerOff") and (not vm.allocated or vm.power is Power.STOPPING):
        return "the VM is either deallocated or marked to be deallocated"
    return None


async def _after_notice(vm: Vm, action: str, begin: Callable[[Vm], Change]) -> None:
    await asyncio.sleep(vm.notice)
    if _why_refused(vm, action):
        raise asyncio.CancelledError
    await begin(vm)


def _place(resource: Vm | ScaleSet) -> tuple[str, str]:
    return resource.subscription.lower(), resource.resource_group.lower()
