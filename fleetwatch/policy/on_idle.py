"""What is done about an idle machine: when `on_idle` stops it, and when it is started again.

The stop is an ordinary `down` and the start an ordinary start, so both pass the usual guards.
`restart_if` says whether work waits: 0 is yes, 1 is no, and anything else is no answer.
"""

from fleetwatch.config.settings import Fleet
from fleetwatch.model.idleness import IDLE
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import BlockCode, Need, Remedy
from fleetwatch.policy import guards
from fleetwatch.policy.plan import OFF
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

_STOPPED = "stopped for idleness"
_UP_OR_DOWN = "`fleetwatch up` starts it, and `down` keeps it off"
# Seconds. With a very short interval, an answer would be old before it could be acted on.
_SHORTEST_ANSWER = 5
_NEEDS_NO_PERSON = (BlockCode.HOLD, BlockCode.RESTART_IF)
_IDLE_KEYS = frozenset({"idle_after", "on_idle"})


def find_need(record: MachineRecord, situation: Situation) -> Need | None:
    """The stop of an idle machine, or the start of one that was stopped for that."""
    fleet = situation.fleet
    if is_stop_wanted(record, situation):
        reason = f"it has been idle for {duration(fleet.idle_after)} or more"
        if fleet.restart_if and not record.consent:
            reason += ", but restart_if has not been asked whether work waits"
        return Need(Remedy.DOWN, IDLE, reason)
    if not (record.is_stopped_for_idleness and record.machine.power in OFF):
        return None
    if not fleet.selects(record.machine):
        # It goes back as we found it: once it has left the fleet, nothing would start it.
        return Need(Remedy.RESUME, IDLE, f"it was {_STOPPED}, and is leaving the fleet")
    if is_start_wanted(record, situation):
        return Need(Remedy.START, IDLE, f"it was {_STOPPED}")
    return None


def is_stop_wanted(record: MachineRecord, situation: Situation) -> bool:
    """While a job runs or waits, each of its fleet's machines is a member or a spare."""
    fleet, answer = situation.fleet, record.consent
    if fleet.on_idle != "down" or not record.is_idle or situation.peers.has_unfinished_job:
        return False
    if _has_busy_cpus(record):
        return False
    if situation.now < record.vouched_at + fleet.idle_after:
        return False  # a person has ordered it up, even if it was running already
    if fleet.restart_if and answer and (answer.given or answer.is_unclear):
        return False
    return fleet.selects(record.machine) and _comes_back_whole(record)


def is_start_wanted(record: MachineRecord, situation: Situation) -> bool:
    """Whether there may be work for it. `restart_if` is asked before the call, as for any start."""
    may_have_work = situation.fleet.restart_if or situation.peers.has_unfinished_job
    return record.is_stopped_for_idleness and bool(may_have_work)


def is_restart_if_due(record: MachineRecord, situation: Situation) -> bool:
    """Whether to ask if work waits while this machine is idle. It is asked once an interval."""
    answer = record.consent
    if not (record.is_idle and _heeds_restart_if(record, situation)):
        return False
    lasts = max(situation.fleet.interval, _SHORTEST_ANSWER)
    return answer is None or situation.now >= answer.at + lasts


def is_answer_outdated(record: MachineRecord, situation: Situation) -> bool:
    """Whether the record has an answer that will not be renewed, and so must not be shown."""
    return bool(record.is_idle and record.consent and not _heeds_restart_if(record, situation))


def _heeds_restart_if(record: MachineRecord, situation: Situation) -> bool:
    fleet, peers = situation.fleet, situation.peers
    has_spares = peers.has_unfinished_job and all(job.size for job in fleet.supervised)
    is_spare = has_spares and record.machine.id not in peers.jobs
    withheld = guards.check_hold(record, situation) or guards.check_observe_mode(situation)
    return _shows_waiting_work(fleet) and not (is_spare or withheld or situation.overlapping_fleets)


def _shows_waiting_work(fleet: Fleet) -> bool:
    """Whether `restart_if` may be taken to say that work waits.

    In a config that says nothing of idleness it only allows starts, and may test a price or a time.
    """
    return bool(fleet.restart_if and _IDLE_KEYS & fleet.model_fields_set)


def _has_busy_cpus(record: MachineRecord) -> bool:
    return record.lull is not None and record.lull.has_busy_cpus


def _comes_back_whole(record: MachineRecord) -> bool:
    """Whether it can be stopped and started. `allow_replace` risks a disk only for a repair."""
    return {Action.STOP, Action.START} <= record.machine.can


# What `status` says. Each returns whether the machine needs attention, and its note.


def status_of_idle(record: MachineRecord, situation: Situation) -> tuple[bool, str]:
    fleet, block = situation.fleet, record.block
    answer = record.consent if _shows_waiting_work(fleet) else None
    if guards.check_hold(record, situation):
        return False, "idle"
    if answer and answer.given:
        return True, "idle while work waits, since restart_if exits 0; check its worker"
    if fleet.on_idle != "down":
        return False, "idle"
    if _has_busy_cpus(record):
        return False, "idle, but not stopped while its CPUs are in use"
    if answer and answer.is_unclear:
        return True, "idle, but not stopped: restart_if has exited neither 0 nor 1"
    if not _comes_back_whole(record):
        why = record.machine.why_not or "its cloud does not allow it"
        return False, f"idle, but cannot be stopped and started: {why}"
    if block and block.code is BlockCode.OBSERVE:
        return False, f"idle, but not stopped: {block.reason}"
    if block:
        return block.code is BlockCode.REFUSED, f"idle; will not stop it: {block.reason}"
    return False, "idle"


def status_of_stopped(record: MachineRecord, fleet: Fleet) -> tuple[bool, str]:
    """It needs attention whenever it would not come back in the way that its owner expects."""
    assert record.idle_stop
    block = record.block
    if block and block.code not in _NEEDS_NO_PERSON:
        return True, f"{_STOPPED}, and will not be started: {block.reason}; {_UP_OR_DOWN}"
    if record.machine.power is Power.HALTED:
        return True, f"{_STOPPED}, but still on its host and billed; `fleetwatch down` ends that"
    if fleet.restart_if and record.consent and record.consent.is_unclear:
        return True, f"{_STOPPED}, and not started: restart_if has exited neither 0 nor 1"
    if fleet.restart_if:
        return False, f"{_STOPPED}, until restart_if exits 0"
    if record.idle_stop.awaits_work or fleet.on_idle != "down":
        key = "restart_if" if record.idle_stop.awaits_work else 'on_idle = "down"'
        return True, f"{_STOPPED}, and {key} has since left the config; {_UP_OR_DOWN}"
    return False, f"{_STOPPED}; `fleetwatch up` starts it"
