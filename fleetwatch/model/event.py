"""What the log is made of."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from fleetwatch.model.health import Evidence, Urgency, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from fleetwatch.model.papers import Filing
from fleetwatch.model.question import Sign
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Remedy

Entry = dict[str, Any]  # an event as stored and logged, with its `seq` and `ts`

# What befalls a machine without our doing.
INTERRUPTIONS = frozenset(
    {
        "machine.evicted",
        "machine.stopped",
        "machine.rebooted",
        "machine.reprovisioned",
        "machine.gone",
    }
)


@dataclass(frozen=True, slots=True)
class Event:
    event: str
    fleet: str
    machine: str | None = None
    machine_id: str | None = None
    cloud: str | None = None
    job: str | None = None
    action: Action | None = None
    remedy: Remedy | None = None
    hook: Hook | None = None
    verdict: Verdict | None = None
    urgency: Urgency | None = None
    code: str | None = None
    reason: str | None = None
    evidence: Evidence | None = None

    def entry(self, seq: int, now: float) -> Entry:
        fields = {name: value for name in self.__slots__ if (value := getattr(self, name))}
        return {"seq": seq, "ts": timestamp(now), **fields}


def timestamp(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True, slots=True)
class Change:
    """A machine's next record and the events that explain it, to be stored as one."""

    record: Record
    events: tuple[Event, ...] = ()
    call: Action | None = None  # to be made once the record is safely stored
    hook: Hook | None = None  # likewise
    bad_cards: tuple[str, ...] = ()  # identities, to be known again on any machine
    unpin: bool = False  # its next host key is to be pinned in place of the last
    sign: Sign | None = None  # of an interruption whose cause is to be looked for
    filings: tuple[Filing, ...] = ()

    def set(self, **fields: Any) -> Self:
        # Most turns change nothing, and copying a record is the dearest part of one.
        for name, value in fields.items():
            if getattr(self.record, name) != value:
                return replace(self, record=replace(self.record, **fields))
        return self

    def ask(self, sign: Sign) -> Self:
        return replace(self, sign=sign)

    def unpinned(self) -> Self:
        return replace(self, unpin=True)

    def file(self, filing: Filing) -> Self:
        return replace(self, filings=(*self.filings, filing))

    def log(self, name: str, reason: str, **fields: Any) -> Self:
        fleet, machine = self.record.fleet, self.record.machine
        event = Event(name, fleet, machine.name, machine.id, machine.cloud, reason=reason, **fields)
        return replace(self, events=(*self.events, event))
