"""What may be done to each kind of VM, and when another service has the say."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.clouds.azure.owners import owner_of
from fleetwatch.model.machine import POWER_ACTIONS, Action, Machine, Power, StopCause
from fleetwatch.model.text import plain

_START, _STOP, _REBOOT, _REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY


@dataclass(frozen=True, slots=True)
class _Limit:
    why: str
    never: frozenset[Action] = frozenset()
    at_a_loss: frozenset[Action] = frozenset()
    owner: str = ""


def with_abilities(vm: Vm, set_evicted_at: float | None = None) -> Machine:
    """The machine must have its stop record. The time is of an eviction that may be its own."""
    limits = list(_limits(vm, set_evicted_at))
    possible = POWER_ACTIONS.difference(*(each.never for each in limits))
    can = possible.difference(*(each.at_a_loss for each in limits))
    return replace(
        vm.machine,
        can=can,
        can_at_a_loss=possible - can,
        why_not=", and ".join(each.why for each in limits),
        owner=next((each.owner for each in limits if each.owner), ""),
    )


def _limits(vm: Vm, set_evicted_at: float | None) -> Iterator[_Limit]:
    if service := owner_of(vm.machine.tags):
        yield _Limit(f"{service} manages it", POWER_ACTIONS, owner=service)
        return
    if vm.machine.ephemeral:
        yield _Limit(
            "it has an ephemeral OS disk", frozenset({_START, _STOP}), frozenset({_REDEPLOY})
        )
    elif vm.deleted_on_eviction:
        # Nothing documents that such a VM survives giving up its host and finding no other.
        why = "its eviction policy is Delete, so leaving its host may cost it its disks"
        yield _Limit(why, at_a_loss=frozenset({_STOP, _REDEPLOY}))
    if vm.scale_set is None:
        return
    owner = f"the scale set {plain(vm.scale_set.name)}"
    if vm.scale_set.repairs:
        why = f"{owner} repairs a member that fails its health check, as a stopped one does"
        yield _Limit(why, frozenset({_STOP}), owner=owner)
    if vm.scale_set.restores_for and vm.machine.spot:
        # Until the log caught up, our own stop would look like an eviction, and not be ours to end.
        awaits = _awaits_restoring(vm, vm.scale_set.restores_for, set_evicted_at)
        never = {_STOP, _START} if awaits else {_STOP}
        yield _Limit(f"{owner} restores evicted members itself", frozenset(never), owner=owner)


def _awaits_restoring(vm: Vm, timeout: float, set_evicted_at: float | None) -> bool:
    stop = vm.machine.stop
    if vm.machine.power not in (Power.STOPPING, Power.STOPPED) or vm.last_call_failed:
        return False  # an eviction fails no call, whereas a redeploy of ours may
    if stop is None or stop.logged_at is None:
        return set_evicted_at is None or time.time() < set_evicted_at + timeout
    return stop.cause is StopCause.EVICTED and time.time() < stop.logged_at + timeout
