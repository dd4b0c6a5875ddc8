"""Everything that can stand between a need and an action."""

from dataclasses import dataclass

from fleetwatch.config.settings import Fleet
from fleetwatch.model.event import timestamp
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.record import Block, Record
from fleetwatch.model.repair import STEPS, Attempt, Need, Remedy, Step
from fleetwatch.model.text import count, span

FLEET_PERCENT = 20
BUDGET_REPAIRS = 3
BUDGET_WINDOW = 6 * 3600


@dataclass(frozen=True, slots=True)
class Situation:
    """What a decision on one machine needs to know beyond its record."""

    fleet: Fleet
    now: float
    size: int
    slots_taken: int = 0
    awaiting_capacity: int = 0
    surveyed: bool = True  # the first round of probes has had its time
    fresh: bool = True  # the cloud and the guest were both read just now
    cloud_failure: Failure | None = None
    rivals: tuple[str, ...] = ()  # other fleets that select this machine


def slots(size: int) -> int:
    return max(1, size * FLEET_PERCENT // 100)


def awaits_capacity(record: Record) -> bool:
    repair = record.repair
    if repair is None or repair.failure is None:
        return False
    return repair.step is Step.START and repair.failure.kind is Trouble.CAPACITY


def takes_slot(record: Record) -> bool:
    repair = record.repair
    return bool(repair and repair.need.remedy is not Remedy.START and not awaits_capacity(record))


def recent_attempts(record: Record, now: float) -> tuple[Attempt, ...]:
    return tuple(each for each in record.attempts if now - each.began < BUDGET_WINDOW)


def on_beginning(record: Record, need: Need, situation: Situation) -> Block | None:
    """Observe mode comes late, so that the log says only what really would have been done."""
    actions = [step.action for step in STEPS[need.remedy] if step.action]
    return (
        _hold(record)
        or overlap(situation.rivals)
        or _ability(record, actions)
        or _records(record, need, situation.now)
        or _budget(record, need, situation.now)
        or _work(record)
        or _observe(situation.fleet)
        or _cloud(situation)
        or _refusal(record, need, situation.now)
        or _room(record, need, situation)
    )


def on_continuing(record: Record, action: Action, situation: Situation) -> Block | None:
    assert record.repair
    owed = action is Action.START and record.repair.owes_start
    return (
        _observe(situation.fleet)
        or _hold(record)
        or (None if owed else overlap(situation.rivals))
        or _ability(record, [action])
        or _cloud(situation)
        or _records(record, record.repair.need, situation.now)
    )


def overlap(rivals: tuple[str, ...]) -> Block | None:
    if not rivals:
        return None
    return Block("overlap", f"fleet {rivals[0]} selects it too; narrow one of the selectors")


def _hold(record: Record) -> Block | None:
    tags = {key.lower(): value.strip().lower() for key, value in record.machine.tags.items()}
    if tags.get("fleetwatch") != "hold":
        return None
    return Block("hold", "it has the tag fleetwatch=hold")


def _ability(record: Record, actions: list[Action]) -> Block | None:
    if record.machine.can.issuperset(actions):
        return None
    return Block("cannot", record.machine.why_not or "its cloud does not allow it")


def _records(record: Record, need: Need, now: float) -> Block | None:
    outage = record.outage
    if need.code != "probably_evicted" or not outage or outage.stop or now >= outage.wait_until:
        return None
    return Block(
        "mass_stop",
        "many machines went off together, perhaps on purpose; "
        f"waiting for the cloud's records until {timestamp(outage.wait_until)[11:16]} UTC",
    )


def _budget(record: Record, need: Need, now: float) -> Block | None:
    if need.remedy is Remedy.START or len(recent_attempts(record, now)) < BUDGET_REPAIRS:
        return None
    return Block("budget", f"it has had {BUDGET_REPAIRS} repairs in {span(BUDGET_WINDOW)}")


def _work(record: Record) -> Block | None:
    if record.verdict is Verdict.REBOOT and record.gpus_busy is not False:
        return Block("busy", "running work survives this fault, so it waits for idle GPUs")
    return None


def _observe(fleet: Fleet) -> Block | None:
    return None if fleet.mode == "repair" else Block("observe", "only observing")


def _cloud(situation: Situation) -> Block | None:
    failure = situation.cloud_failure
    return Block("cloud", f"the cloud cannot be read: {failure.message}") if failure else None


def _refusal(record: Record, need: Need, now: float) -> Block | None:
    refusal = record.refusal
    if need.remedy is Remedy.START or refusal is None or now >= refusal.retry_at:
        return None
    return Block("refused", f"the cloud refused: {refusal.failure.message}")


def _room(record: Record, need: Need, situation: Situation) -> Block | None:
    if need.remedy is Remedy.START:
        return None
    if situation.slots_taken >= slots(situation.size):
        return Block("limit", f"at most {count(slots(situation.size), 'repair')} at a time")
    stops_a_worker = need.remedy is not Remedy.REBOOT and record.verdict is not Verdict.MOVE
    if situation.awaiting_capacity and stops_a_worker:
        return Block("capacity", "it can still work, and others are waiting for capacity")
    return None
