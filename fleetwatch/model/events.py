"""The events that are logged, and the `Change` by which policy returns them with a new record."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

from fleetwatch.model.cloud_events import InterruptionSign
from fleetwatch.model.documents import DocumentWrite
from fleetwatch.model.health import Evidence, Urgency, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Remedy

Entry = dict[str, Any]  # an event as stored and logged, with its `seq` and `ts`

# Events that interrupt a machine, and that fleetwatch did not cause.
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
    """One line of the event log. The field names are its JSON keys and CSV columns."""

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
    """What policy decides for a machine: its next record, and the events that explain it.

    The engine stores it all in one transaction, and only then makes the call or runs the hook.
    """

    record: MachineRecord
    events: tuple[Event, ...] = ()
    call: Action | None = None
    hook: Hook | None = None
    bad_cards: tuple[str, ...] = ()  # identities of GPUs to recognise on any machine
    unpin: bool = False  # its next host key is to be pinned in place of the last
    sign: InterruptionSign | None = None  # of an interruption whose cause is to be looked for
    writes: tuple[DocumentWrite, ...] = ()

    def set(self, **fields: Any) -> Self:
        # Most decisions change nothing, and copying a record is their slowest part.
        for name, value in fields.items():
            if getattr(self.record, name) != value:
                return replace(self, record=replace(self.record, **fields))
        return self

    def look_for_cause(self, sign: InterruptionSign) -> Self:
        return replace(self, sign=sign)

    def unpinned(self) -> Self:
        return replace(self, unpin=True)

    def with_write(self, write: DocumentWrite) -> Self:
        return replace(self, writes=(*self.writes, write))

    def log(self, name: str, reason: str, **fields: Any) -> Self:
        fleet, machine = self.record.fleet, self.record.machine
        event = Event(name, fleet, machine.name, machine.id, machine.cloud, reason=reason, **fields)
        return replace(self, events=(*self.events, event))


# Every event that is logged, with the template of its sentence. The names are public.

SENTENCES = {
    "action.planned": "will be {remedied}: {reason}",
    "action.started": "is being {done}",
    "action.succeeded": "has been {done}",
    "action.failed": "could not be {done}: {reason}",
    "action.blocked": "will not be {remedied} now: {reason}",
    "repair.succeeded": "is repaired: {reason}",
    "repair.failed": "was not fixed by the {remedy_word}: {reason}",
    "repair.cancelled": "is no longer being {remedied}: {reason}",
    "machine.verdict": "{judged}: {reason}",
    "machine.evicted": "is off: {reason}",
    "machine.stopped": "is off: {reason}",
    "machine.explained": "{sign}; the cloud's records say: {reason}",
    "machine.started": "is running again; fleetwatch did not start it",
    "machine.rebooted": "has rebooted: {reason}",
    "machine.reprovisioned": "has been reprovisioned: {reason}",
    "machine.gone": "is gone: {reason}",
    "machine.left": "has left the fleet: {reason}",
    "machine.console": "has booted and offered no SSH: {reason}",
    "machine.repinned": "will have its next host key pinned: {reason}",
    "machine.repeat_offender": "is a repeat offender: {reason}",
    "machine.idle": "is idle: {reason}",
    "machine.idle_over": "is no longer idle: {reason}",
    "machine.parked": "is parked: {reason}",
    "machine.unparked": "is no longer parked: {reason}",
    "machine.job_requeued": "has lost a job: {reason}",
    "task.failed": "has a task that failed: {reason}",
    "job.ordered": "has an order: {reason}",
    "job.planned": "is left as it is: {reason}",
    "job.adopted": "is adopted: {reason}",
    "job.waiting": "is waiting: {reason}",
    "job.attention": "needs attention: {reason}",
    "job.started": "is being launched: {reason}",
    "job.member_started": "is launching a member: {reason}",
    "job.member_exited": "has a member that ended: {reason}",
    "job.member_lost": "has lost a member: {reason}",
    "job.stalled": "has stalled: {reason}",
    "job.stopping": "is stopping: {reason}",
    "job.ended": "has no member left: {reason}",
    "job.done": "is done: {reason}",
    "job.failed": "has failed: {reason}",
    "hook.succeeded": "ran a hook: {reason}",
    "hook.failed": "ran a hook, which failed: {reason}",
    "hold.placed": "is on hold: {reason}",
    "hold.released": "is no longer on hold: {reason}",
    "order.given": "has an order: {reason}",
    "order.done": "has carried out its order: {reason}",
    "order.failed": "could not carry out its order: {reason}",
    "approval.given": "may be {remedied}: {reason}",
    "approval.lapsed": "is no longer approved to be {remedied}: {reason}",
    "fleet.storm": "has a storm, so one repair is tried first: {reason}",
    "fleet.trial_failed": "is still in its storm: {reason}",
    "fleet.storm_over": "is out of its storm: {reason}",
    "fleet.silent": "is mostly silent: {reason}",
    "fleet.answering": "answers again: {reason}",
    "fleet.job_failing": "has a failing job: {reason}",
    "fleet.queue_unreadable": "has a queue that cannot be read: {reason}",
    "fleet.queue_readable": "has a queue that can be read again",
    "fleet.slurm_unreadable": "cannot read Slurm: {reason}",
    "fleet.slurm_readable": "can read Slurm again",
    "fleet.unreachable": "cannot be listed: {reason}",
    "fleet.reachable": "can be listed again",
    "fleet.untagged": "has an untagged successor: {reason}",
    "fleet.untagged_over": "no longer has an untagged successor: {reason}",
    "fleet.taken_over": "is now watched by another process: {reason}",
    "fleet.empty": "is empty: {reason}",
}
