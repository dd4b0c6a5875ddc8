"""Whether a machine may be drilled, and what the events of its repair show of each step.

The repair itself is an order like any other: see `plan.need_for_order`.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.drill import DRILL, REPORT_IT, DrillCheck, failed, not_seen, passed
from fleetwatch.model.events import Entry
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order
from fleetwatch.model.repair import Need, Remedy
from fleetwatch.policy import guards
from fleetwatch.policy.gpus import Hardware
from fleetwatch.policy.situation import Situation

_SHORTAGES = (ErrorKind.CAPACITY, ErrorKind.QUOTA)
_HINTS = {
    ErrorKind.CAPACITY: "the start is owed, and `fleetwatch run` or `sweep` keeps trying it",
    ErrorKind.REFUSED: "correct the fleet's command",
}
_SEE_DOCTOR = "`fleetwatch doctor --for-repair` tests the permissions and the settings"
_NOT_REACHED = "the drill did not get that far"


def why_refused(record: MachineRecord, remedy: Remedy, situation: Situation) -> str | None:
    """Why the machine may not be drilled now. The engine asks its guards again before each call."""
    machine = record.machine
    if situation.fleet.by_api_alone:
        return "its fleet is only watched, and never repaired"
    if machine.owner:
        return f"{machine.owner} owns it; choose a machine that no other controller owns"
    if block := guards.check_forbidden(record, Need(remedy, DRILL, ""), situation):
        return block.reason
    if is_busy(record):
        return "it has a repair or an order under way; `fleetwatch up` on it finishes that"
    if machine.power is not Power.RUNNING:
        return f"it is {machine.power}; `fleetwatch up` starts it"
    if machine.is_windows:
        return "it runs Windows, so it cannot be probed"
    if record.faults:
        return f"{record.faults[0].message}; choose a healthy machine, and repair this one"
    return None


def is_busy(record: MachineRecord) -> bool:
    return bool(record.repair or record.order or record.owed_start)


def can_withdraw(order: Order, record: MachineRecord, pending: Sequence[Order]) -> bool:
    """Whether the drill's order is still the machine's latest, and has led to no call."""
    latest = pending[-1] if pending else record.order
    return latest == order and not (record.repair and record.repair.has_touched)


def check_steps(
    events: Sequence[Entry], remedy: Remedy, fleet: Fleet, *, evicts: bool
) -> Iterator[DrillCheck]:
    """One check for each step of the repair, from the machine's events since the order."""
    yield _check_order(events)
    calls = (index for index, entry in enumerate(events) if entry["event"] == "action.started")
    first_call = next(calls, len(events))
    yield from _check_hooks(Hook.DRAIN, events[:first_call], fleet)
    for action in remedy.actions:
        name = "evict" if evicts and action is Action.STOP else action.value
        yield _check_call(name, action, events)
    yield _check_new_boot(events)
    yield from _check_hooks(Hook.READY, events[first_call:], fleet)


def check_outcome(events: Sequence[Entry], remedy: Remedy) -> Iterator[DrillCheck]:
    """The assumptions that every cloud shares."""
    yield _check_hardware(events, remedy)
    if Action.START in remedy.actions:
        yield _check_failed_start(events)


def has_made_every_call(events: Sequence[Entry], remedy: Remedy) -> bool:
    return all(_last(events, "action.succeeded", action=action) for action in remedy.actions)


def _check_order(events: Sequence[Entry]) -> DrillCheck:
    if planned := _last(events, "action.planned", code=DRILL):
        return passed("order", "no guard blocks the repair", _between(events[0], planned))
    if refusal := _last(events, "order.failed") or _last(events, "action.blocked"):
        return failed("order", refusal["reason"], "run the drill again once that has changed")
    hint = "`fleetwatch status` shows which process holds the fleet, and whether it is working"
    return failed("order", "nothing began the repair in time", hint)


def _check_hooks(usual: Hook, events: Sequence[Entry], fleet: Fleet) -> Iterator[DrillCheck]:
    """Each hook that ran among these events, and the usual one even if it did not."""
    ran = {entry["hook"]: index for index, entry in enumerate(events) if "hook" in entry}
    for hook, index in ran.items():
        entry = events[index]
        took = _between(events[index - 1], entry) if index else None
        if entry["event"] == "hook.succeeded":
            yield passed(hook, entry["reason"], took)
        else:
            yield failed(hook, entry["reason"], f"correct the fleet's `{hook}`", took)
    if usual not in ran:
        why = _NOT_REACHED if fleet.command_for(usual) else f"the fleet has no `{usual}`"
        yield not_seen(usual.value, why)


def _check_call(name: str, action: Action, events: Sequence[Entry]) -> DrillCheck:
    if done := _last(events, "action.succeeded", action=action):
        took = done["evidence"]["took_s"]
        if done["evidence"].get("power") == Power.HALTED:
            message = "it went off, but the cloud never showed it off its host"
            return failed(name, message, REPORT_IT, took)
        return passed(name, done["reason"], took)
    began = _last(events, "action.started", action=action)
    if failure := _last(events, "action.failed", action=action):
        hint = _HINTS.get(failure["code"], _SEE_DOCTOR)
        return failed(name, failure["reason"], hint, _between(began, failure) if began else None)
    if began and (ending := _last(events, "repair.failed", "repair.cancelled")):
        return failed(name, ending["reason"], REPORT_IT, _between(began, ending))
    return not_seen(name, "it had not finished when the drill ended" if began else _NOT_REACHED)


def _check_new_boot(events: Sequence[Entry]) -> DrillCheck:
    name, last_call = "probe again", _last(events, "action.succeeded")
    ending = _last(events, "repair.succeeded", "repair.failed", "repair.cancelled")
    if not (last_call and ending) or last_call["action"] == Action.STOP:
        return not_seen(name, _NOT_REACHED)
    took = _between(last_call, ending)
    if ending["event"] == "repair.succeeded":
        return passed(name, f"its new boot is {ending['verdict']}", took)
    hint = (
        "`fleetwatch status` shows what is wrong, and `fleetwatch repair` moves it again. "
        "If it only boots slowly, raise boot_grace"
    )
    return failed(name, ending["reason"], hint, took)


def _check_hardware(events: Sequence[Entry], remedy: Remedy) -> DrillCheck:
    name, ending = "hardware", _last(events, "repair.succeeded", "repair.failed")
    if remedy is Remedy.REBOOT:
        return not_seen(name, "a reboot keeps the hardware")
    match ending and ending.get("evidence", {}).get("hardware"):
        case Hardware.CHANGED:
            return passed(name, "it came back with other GPUs")
        case Hardware.SAME:
            hint = (
                "a cloud does not promise a new host, so try once more. If it happens every time, "
                "look for a dedicated host, or a `move` command that does not move"
            )
            return failed(
                name, "it came back with the same GPU, so a move would not fix a bad one", hint
            )
        case Hardware.UNKNOWN:
            return not_seen(name, "it has no GPU with an identity of its own, to compare")
    return not_seen(name, _NOT_REACHED)


def _check_failed_start(events: Sequence[Entry]) -> DrillCheck:
    name, failure = "failed start", _last(events, "action.failed", action=Action.START)
    if failure is None:
        return not_seen(name, "no start failed")
    code, kind = failure["evidence"]["cloud_code"], failure["code"]
    if kind == ErrorKind.UNCERTAIN:
        return failed(name, f"fleetwatch cannot tell what {code} means", REPORT_IT)
    meaning = f"a lack of {kind}" if kind in _SHORTAGES else f'"{kind}"'
    return passed(name, f"{code} is read as {meaning}, and the start stays owed")


def _last(events: Sequence[Entry], *names: str, **fields: object) -> Entry | None:
    matching = (
        entry
        for entry in reversed(events)
        if entry["event"] in names and fields.items() <= entry.items()
    )
    return next(matching, None)


def _between(earlier: Entry, later: Entry) -> float:
    began, ended = (datetime.fromisoformat(entry["ts"]) for entry in (earlier, later))
    return (ended - began).total_seconds()
