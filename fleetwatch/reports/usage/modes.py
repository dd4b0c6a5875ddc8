"""What each mode above a fleet's own would have done, from what was logged as withheld.

The counts are of first steps. A machine that was left off or faulty could not be evicted again, or
come back on another bad card, so a higher mode may well have done more.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import INTERRUPTIONS, Entry
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.jobs import JobEvent
from fleetwatch.model.machine import Action
from fleetwatch.model.modes import Mode
from fleetwatch.model.repair import BlockCode, Remedy
from fleetwatch.policy.findings import spoils_work
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store
from fleetwatch.util.text import plural

_FIT = frozenset(verdict for verdict in Verdict if verdict.is_fit)
_STARTS = (Remedy.START, Remedy.RESUME)
_REPAIRS = frozenset(remedy for remedy in Remedy if remedy.is_limited)
# After one of these, a plan for the machine is a new one, and not the last one logged again.
_FRESH_STARTS = (*INTERRUPTIONS, "machine.started", "repair.succeeded", "repair.failed")
_KINDS = ("action.planned", "action.blocked", "machine.verdict", JobEvent.PLANNED, *_FRESH_STARTS)


@dataclass(frozen=True, slots=True)
class WouldHaveDone:
    """What one mode would have done by itself, that the fleet's mode at the time did not."""

    mode: Mode
    starts: int = 0
    launches: int = 0  # of successors to lost machines
    jobs: int = 0  # that it would have launched, or acted on
    drains: int = 0  # ahead of an approval
    approvals_asked: int = 0
    repairs: int = 0


async def higher_modes(
    fleet: Fleet, store: Store, since: float, until: float
) -> list[WouldHaveDone]:
    modes = list(Mode)
    higher = modes[modes.index(fleet.mode) + 1 :]
    if not higher or fleet.by_api_alone:
        return []
    entries = await store.history.events(EventFilter(since, until, [fleet.name], kinds=_KINDS))
    plans = list(_withheld(entries))
    launches = sum(entry.get("action") == Action.LAUNCH for entry in plans)
    repairs = [
        entry
        for entry in plans
        if entry["remedy"] in _REPAIRS and entry.get("action") != Action.LAUNCH
    ]
    unasked = [entry for entry in repairs if entry["event"] == "action.planned"]
    restart = WouldHaveDone(
        Mode.RESTART,
        starts=sum(entry["remedy"] in _STARTS for entry in plans),
        launches=launches,
        jobs=len({entry["job"] for entry in entries if entry["event"] == JobEvent.PLANNED}),
    )
    drains = sum(map(_spoiled_work, unasked)) if fleet.drain else 0
    ask = replace(restart, mode=Mode.ASK, drains=drains, approvals_asked=len(unasked))
    repair = replace(restart, mode=Mode.REPAIR, repairs=len(repairs))
    return [done for done in (restart, ask, repair) if done.mode in higher]


def _withheld(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The plans that the mode held back, once for each outage or fault."""
    planned: set[str | None] = set()  # the machines whose latest plan still stands
    for entry in entries:
        name, machine = entry["event"], entry.get("machine_id") or entry.get("machine")
        is_fit = name == "machine.verdict" and entry.get("verdict") in _FIT
        is_observed = name == "action.planned" and entry["evidence"].get("mode") == "observe"
        is_asked = name == "action.blocked" and entry.get("code") == BlockCode.APPROVAL
        if is_fit or name in _FRESH_STARTS:
            planned.discard(machine)
        elif (is_observed or is_asked) and machine not in planned:
            planned.add(machine)
            yield entry


def _spoiled_work(entry: Entry) -> bool:
    urgency = Urgency(entry.get("urgency", Urgency.NOW))  # the first releases logged none
    return spoils_work(Finding(entry["code"], Verdict.MOVE, "", urgency=urgency))


def mode_facts(higher: Iterable[WouldHaveDone]) -> Iterator[tuple[str, str]]:
    """A label and a phrase for each mode, for the text and the page."""
    for done in higher:
        phrases = (
            (done.starts, f"made {plural(done.starts, 'start')}"),
            (done.launches, f"launched {plural(done.launches, 'new machine')}"),
            (done.jobs, f"looked after {plural(done.jobs, 'job')}"),
            (done.drains, f"run {plural(done.drains, 'drain')}"),
            (
                done.approvals_asked,
                f"asked you to approve {plural(done.approvals_asked, 'repair')}",
            ),
            (done.repairs, f"made {plural(done.repairs, 'repair')} without asking"),
        )
        *first, last = [phrase for count, phrase in phrases if count] or ["done nothing more"]
        said = f"{', '.join(first)} and {last}" if first else last
        yield f"In {done.mode} mode", f"it would have {said}"
