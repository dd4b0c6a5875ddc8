"""How soon to ask again: eagerly while something is happening, within the clouds' rate limits."""

import math

from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState, RepairStep
from fleetwatch.policy import idle
from fleetwatch.policy.status import awaits_smi

_EAGER = 1.0


def is_moving(record: MachineRecord, fleet: Fleet) -> bool:
    """Whether the cloud's view is about to change, so that the next listing is too far off."""
    machine, repair = record.machine, record.repair
    if fleet.by_api_alone:
        return False  # there is nothing to be quick about
    if repair and repair.step not in (RepairStep.DRAIN, RepairStep.VERIFY):
        return repair.call is not CallState.NONE or machine.power in (
            Power.STARTING,
            Power.STOPPING,
        )
    if machine.power is Power.RUNNING:
        return record.booting_since is not None and not (
            machine.is_windows or fleet.ssh.address_of(machine)
        )
    awaited = record.order is not None and machine.power is Power.STOPPING
    return machine.power is Power.STARTING or awaited or repair is not None


def awaits_its_cloud(record: MachineRecord) -> bool:
    """Whether it was evicted, and will be started by its cloud at a time that nobody tells us."""
    machine = record.machine
    is_evicted = machine.stop is not None and machine.stop.cause is StopCause.EVICTED
    is_off = machine.power in (Power.STOPPING, Power.STOPPED) and not record.departed
    return is_off and is_evicted and bool(machine.owner) and Action.START not in machine.can


def can_probe(record: MachineRecord) -> bool:
    repair = record.repair
    # While a call is being carried out, the guest would only be caught between two states.
    in_a_call = repair and (
        repair.token
        or repair.step is RepairStep.START
        or (repair.step in (RepairStep.REBOOT, RepairStep.REDEPLOY) and repair.has_touched)
    )
    return not (in_a_call or record.departed or is_leaving(record))


def is_leaving(record: MachineRecord) -> bool:
    """Whether it is off or ordered off, so that no probe is worth waiting for."""
    ordered_down = record.order is not None and record.order.kind is OrderKind.DOWN
    return ordered_down or record.machine.power is not Power.RUNNING


def between_looks(fleet: Fleet, moving_for: float) -> float:
    return min(max(moving_for / 4, _eager(fleet)), fleet.lags.between_reads)


def between_probes(record: MachineRecord, fleet: Fleet, answered: bool) -> float:
    verifying = record.repair is not None and record.repair.step is RepairStep.VERIFY
    awaits_worker = record.repair and record.idle_wait and record.idle_wait.has_worker
    if not (verifying or awaits_worker) and record.booting_since is None:
        is_unsettled = idle.awaits_second_probe(record) or awaits_smi(record)
        return idle.second_probe_delay(fleet) if is_unsettled else fleet.interval
    # Knocking costs a silent machine nothing, but sshd penalises a run of refused logins.
    return min(_eager(fleet) * (3 if answered else 1), fleet.interval)


def spread(due: float, interval: float, phase: float) -> float:
    """Bring a probe forward to its machine's own place in the interval. `phase` is from 0 to 1."""
    early = (due - phase * interval) % interval
    return due - early if early < 0.9 * interval else due


def until_retry(record: MachineRecord, now: float) -> float:
    waiting = (record.repair, record.refusal, record.unready)
    return min(
        (each.retry_at - now for each in waiting if each and each.retry_at > now), default=math.inf
    )


def _eager(fleet: Fleet) -> float:
    return min(_EAGER, fleet.interval)
