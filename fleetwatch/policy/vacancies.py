"""Keep count of a fleet's empty places: open one for each loss, and close it when it is filled."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import count, islice

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, LaunchRequest
from fleetwatch.model.events import Change, Event
from fleetwatch.model.health import Evidence, Verdict
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import (
    Attempt,
    Block,
    BlockCode,
    CallState,
    Remedy,
    RepairEnding,
    RepairStep,
)
from fleetwatch.model.vacancies import VACANCIES, Vacancy, VacancyCause
from fleetwatch.policy import guards, plan, retries
from fleetwatch.policy.listings import LISTING_LAG
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

# PART vacancies

SUCCESSOR_TIMEOUT = 30 * 60


@dataclass(slots=True)
class VacancyUpdate:
    """A fleet's vacancies as they are to be, and what follows for its machines and its storms."""

    open: dict[str, Vacancy]
    changes: list[Change] = field(default_factory=list)
    trials: list[tuple[Vacancy, RepairEnding]] = field(default_factory=list)

    def set(self, vacancy: Vacancy, **fields: object) -> Vacancy:
        self.open[vacancy.key] = vacancy = replace(vacancy, **fields)  # type: ignore[arg-type]
        return vacancy


def is_replaced_by_us(record: MachineRecord, now: float) -> bool:
    """Whether its end is our doing. A call that we had given up on may land late."""
    repair, attempts = record.repair, plan.recent_attempts(record, now)
    if repair and repair.step is RepairStep.REPLACE and repair.has_touched:
        return True
    last = attempts[-1] if attempts else None
    if last is None or last.remedy is not Remedy.REPLACE or last.began < record.adopted_at:
        return False  # an earlier one was its predecessor's
    # A group takes its time over an unhealthy member. A termination does not.
    return bool(record.machine.owner) or now < last.began + SUCCESSOR_TIMEOUT


def open_vacancy(change: Change, before: MachineRecord, fleet: Fleet, now: float) -> Change:
    """Open a vacancy for a machine that has just gone, if there is any use for one."""
    machine, repair = before.machine, before.repair
    ours = is_replaced_by_us(before, now)
    if not (ours or fleet.fills_vacancies):
        return change
    loss = VacancyCause.REPLACED if ours else _loss(change.record.machine)
    if before.down or before.undone_stop:
        loss = VacancyCause.REQUESTED  # its owner wanted it off
    attempts = plan.recent_attempts(before, now) if ours else ()
    if ours and repair:
        attempts += (
            Attempt(Remedy.REPLACE, repair.need.code, repair.began, RepairEnding.SUCCEEDED),
        )
    vacancy = Vacancy(
        machine.id,
        machine.name,
        loss,
        since=repair.began if ours and repair else now,
        machine_id=machine.id,
        ref=machine.ref.lower(),
        ordered=bool(ours and repair and repair.need.order),
        spot=machine.spot and before.up_since is not None,
        # EC2 owns an evicted instance only for as long as its request stands.
        owner=change.record.machine.owner or ("" if before.outage else machine.owner),
        codes=repair.codes if ours and repair else (),
        attempts=attempts,
        holds_slot=ours,
    )
    return change.file(VACANCIES.put(vacancy.key, vacancy))


def launch_token(vacancy: Vacancy) -> str:
    """The same after any crash, so that the cloud can tell a repeat."""
    return sha256(f"fleetwatch/{vacancy.key}/{vacancy.choice}".encode()).hexdigest()[:32]


def review_vacancies(
    vacancies: Mapping[str, Vacancy],
    records: Sequence[MachineRecord],
    strangers: Sequence[Machine],
    fleet: Fleet,
    now: float,
) -> VacancyUpdate:
    """`strangers` were listed, but are not ours to watch: already gone, or another fleet's."""
    books, present = (
        VacancyUpdate(dict(vacancies)),
        {record.machine.id: record for record in records},
    )
    launched = {each.launch_token: each for each in (*strangers, *(r.machine for r in records))}
    oldest = min((each.since for each in vacancies.values()), default=now)
    newcomers = [each for each in records if each.adopted_at >= oldest and not each.replaces]
    by_ref = {each.machine.ref.lower(): each for each in records}
    for key in vacancies:
        vacancy = books.open[key]
        if machine := launched.get(launch_token(vacancy)):
            vacancy = books.set(vacancy, call=CallState.ACCEPTED, successor=machine.id)
        elif not vacancy.successor and (
            heir := by_ref.get(vacancy.ref) or _heir(vacancy, newcomers, fleet)
        ):
            newcomers = [each for each in newcomers if each is not heir]
            vacancy = books.set(vacancy, call=CallState.ACCEPTED, successor=heir.machine.id)
        if vacancy.holds_slot and now > max(vacancy.since, vacancy.called_at) + SUCCESSOR_TIMEOUT:
            vacancy = books.set(vacancy, holds_slot=False)
        if record := present.get(vacancy.successor or ""):
            _follow(books, vacancy, record, now)
        elif vacancy.successor in books.open or (machine and machine.power is Power.GONE):
            _stillborn(books, vacancy, machine, now)
        elif vacancy.owner and fleet.launches:
            # To forget it would leave the fleet short, and a launch would fight its owner.
            if not vacancy.holds_slot and now > vacancy.since + SUCCESSOR_TIMEOUT:
                books.set(vacancy, owner="", loss=VacancyCause.FORSAKEN)
        elif not (vacancy.holds_slot or is_ours_to_fill(vacancy, fleet)):
            del books.open[key]
    others = [each for each in strangers if each.power is not Power.GONE]
    waiting = [each for each in books.open.values() if each.successor not in present]
    if fleet.size:
        counted = {each.machine_id for each in waiting} | {each.replaces for each in records}
        places = _unfilled(counted, strangers, fleet, now) if fleet.launches else ()
        _fit_size(books, waiting, fleet.size - len(records) - len(others), places)
    return books


def is_ours_to_fill(vacancy: Vacancy, fleet: Fleet) -> bool:
    if vacancy.owner or not fleet.fills_vacancies:
        return False
    # With no size to keep, a place that a person has emptied is no place at all.
    return vacancy.loss is not VacancyCause.REQUESTED or fleet.size is not None


def _heir(
    vacancy: Vacancy, newcomers: Sequence[MachineRecord], fleet: Fleet
) -> MachineRecord | None:
    """Only our own launches carry a token. Any other successor is known by its name or its age."""
    if fleet.launches and not vacancy.owner:
        return None
    young = [each for each in newcomers if each.adopted_at >= vacancy.since]
    namesakes = [each for each in newcomers if each.machine.name == vacancy.name]
    expected = vacancy.owner or vacancy.call is not CallState.NONE
    return next(iter(namesakes or (young if expected else ())), None)


def _follow(books: VacancyUpdate, vacancy: Vacancy, record: MachineRecord, now: float) -> None:
    if not record.replaces:
        attempts = (*vacancy.attempts, *record.attempts)
        change = Change(record).set(replaces=vacancy.key, attempts=attempts)
        if record.machine.power is Power.RUNNING and record.boot_id is None:
            # It is new, though its cloud may not date its boot.
            change = change.set(booting_since=record.adopted_at, unanswered_since=record.adopted_at)
        books.changes.append(change)
        record = change.record
    judged = record.verdict not in (None, Verdict.UNKNOWN)
    if judged and vacancy.codes:
        books.trials.append(
            (vacancy, RepairEnding.SUCCEEDED if record.is_fit else RepairEnding.FAILED)
        )
    settled = record.verdict and record.findings is not None and record.booting_since is None
    if (
        judged
        or (settled and not vacancy.holds_slot)
        or now > record.adopted_at + SUCCESSOR_TIMEOUT
    ):
        del books.open[vacancy.key]


def _stillborn(books: VacancyUpdate, vacancy: Vacancy, machine: Machine | None, now: float) -> None:
    """The successor went before it was judged. Its place is the same place, not another."""
    again = {"choice": vacancy.choice + 1, "retry_at": now + retries.retry_delay(vacancy.tries)}
    if own := books.open.get(vacancy.successor or ""):
        del books.open[vacancy.key]
        if own.tries == 0:
            books.set(own, tries=vacancy.tries, attempts=own.attempts or vacancy.attempts, **again)
        return
    assert machine
    loss = _loss(machine) if _loss(machine).may_be_intended else vacancy.loss
    books.set(vacancy, loss=loss, since=now, call=CallState.NONE, successor=None, **again)


def _loss(machine: Machine) -> VacancyCause:
    return VacancyCause(machine.stop.cause.value) if machine.stop else VacancyCause.UNKNOWN


def _fit_size(
    books: VacancyUpdate, waiting: Sequence[Vacancy], room: int, places: Iterable[Vacancy]
) -> None:
    uncalled = [each for each in waiting if each.call is CallState.NONE]
    uncalled = [each for each in uncalled if not (each.owner and each.holds_slot)]
    uncalled.sort(key=lambda each: not (each.loss.may_be_intended or each.owner))
    for surplus in uncalled[: max(len(waiting) - room, 0)]:
        del books.open[surplus.key]
    for vacancy in islice(places, max(room - len(waiting), 0)):
        books.set(vacancy)


def _unfilled(
    counted: Collection[str | None], strangers: Sequence[Machine], fleet: Fleet, now: float
) -> Iterator[Vacancy]:
    """A loss from before we watched may still be listed. Those not ours to fill count first."""
    keys = (sha256(f"{fleet.name}/{now!r}/{n}".encode()).hexdigest()[:12] for n in count())
    for machine in (each for each in strangers if each.power is Power.GONE):
        loss, owner = _loss(machine), machine.owner
        if (loss.may_be_intended or owner) and machine.id not in counted:
            yield Vacancy(next(keys), machine.name, loss, now, machine.id, owner=owner)
    for key in keys:
        yield Vacancy(key, fleet.new_name(key[:6]), VacancyCause.SHORT, now)


# PART launches
# Whether a vacancy may be filled now, and with what.

REASONS = {
    VacancyCause.EVICTED: "it was evicted and deleted",
    VacancyCause.PLATFORM: "the cloud deleted it",
    VacancyCause.REPLACED: "fleetwatch gave it up for a new machine",
    VacancyCause.REQUESTED: "a person deleted it",
    VacancyCause.UNKNOWN: "it is gone, and the cloud has not said why",
    VacancyCause.UNRECORDED: "it is gone, and the cloud's records name nobody",
    VacancyCause.FORSAKEN: "it is gone, and the service that owned it has sent no other",
    VacancyCause.SHORT: "the fleet is below its size",
}
_CURE = "`fleetwatch up` on the fleet has it replaced"
# Blocks that are the owner's own wish.
BLOCKED_BY_CHOICE = (BlockCode.DELETED, BlockCode.DOWN, BlockCode.HOLD, BlockCode.RESTART_IF)


def is_launch_due(vacancy: Vacancy, situation: Situation) -> bool:
    fleet, state = situation.fleet, situation.state
    if not is_ours_to_fill(vacancy, fleet) or situation.now < vacancy.retry_at:
        return False
    if is_successor_overdue(vacancy, situation):
        return _is_ordered(vacancy.called_at, situation)
    if fleet.launches:
        return vacancy.call is not CallState.ACCEPTED  # its token makes a repeat harmless
    # A command that failed may still have made a machine, so wait for a listing that shows it.
    lag = LISTING_LAG if vacancy.failure and not _is_ordered(vacancy.called_at, situation) else 0
    return vacancy.call is CallState.NONE and (state.listed_at or 0) > vacancy.called_at + lag


def launch_block(vacancy: Vacancy, situation: Situation) -> Block | None:
    fleet, order = situation.fleet, situation.state.order
    if order and order.kind is OrderKind.DOWN:
        return Block(BlockCode.DOWN, f"{order.by} ordered the fleet down; {_CURE}")
    if not (_is_wanted(vacancy, fleet) or _is_ordered(vacancy.since, situation)):
        code = (
            BlockCode.DELETED if vacancy.loss is VacancyCause.REQUESTED else BlockCode.CAUSE_UNKNOWN
        )
        return Block(code, f"{REASONS[vacancy.loss]}; {_CURE}")
    if fleet.launches and not fleet.allow_replace:
        return Block(BlockCode.CANNOT, "a launch needs allow_replace = true")
    if fleet.launches and not fleet.selects(expected_machine(vacancy, fleet)):
        return Block(
            BlockCode.CANNOT, "the fleet's names would not match a new machine; remove them"
        )
    return (
        guards.check_ordered_hold(situation)
        or guards.check_overlap(situation.overlapping_fleets)
        or guards.check_observe_mode(situation, ordered=vacancy.ordered)
    )


def vacancy_problem(vacancy: Vacancy, situation: Situation) -> str | None:
    if not is_ours_to_fill(vacancy, situation.fleet):
        return None
    if is_successor_overdue(vacancy, situation):
        waited = duration(situation.now - vacancy.called_at)
        return (
            f"a successor to {vacancy.name} was asked for {waited} ago, and none is listed; "
            "look for one in the cloud, and if there is none, run `fleetwatch up` on the fleet"
        )
    if vacancy.call is CallState.ACCEPTED or vacancy.block in BLOCKED_BY_CHOICE:
        return None
    obstacle = launch_block(vacancy, situation)
    why = obstacle.reason if obstacle else vacancy.failure.message if vacancy.failure else None
    return f"{vacancy.name} has no successor yet: {why or REASONS[vacancy.loss]}"


def is_being_filled(vacancy: Vacancy, situation: Situation) -> bool:
    if vacancy.call is CallState.ACCEPTED or vacancy.owner:
        return not vacancy.owner and not is_successor_overdue(vacancy, situation)
    failure = vacancy.failure
    passing = failure is None or retries.may_pass_soon(failure, vacancy.tries)
    soon = (passing and situation.fleet.launches) or vacancy.retry_at <= situation.now
    return soon and not vacancy.block and is_launch_due(replace(vacancy, retry_at=0), situation)


def launch_choices(vacancy: Vacancy, fleet: Fleet) -> Sequence[LaunchRequest]:
    is_nameless = vacancy.name == vacancy.machine_id  # the cloud showed its id for want of a name
    return fleet.launch_choices(launch_token(vacancy), None if is_nameless else vacancy.name)


def launch_request(vacancy: Vacancy, fleet: Fleet) -> LaunchRequest:
    launches = launch_choices(vacancy, fleet)
    return launches[vacancy.choice % len(launches)]


def expected_machine(vacancy: Vacancy, fleet: Fleet) -> Machine:
    """The machine that a launch would make, as far as selectors can tell."""
    return fleet.machine_from(launch_request(vacancy, fleet))


def _is_wanted(vacancy: Vacancy, fleet: Fleet) -> bool:
    if vacancy.loss is VacancyCause.UNRECORDED and not fleet.launches:
        return fleet.restart == "always" or (fleet.restart == "spot" and vacancy.spot)
    return not vacancy.loss.may_be_intended


def _is_ordered(since: float, situation: Situation) -> bool:
    order = situation.state.order
    return order is not None and order.kind is OrderKind.UP and order.at > since


def is_successor_overdue(vacancy: Vacancy, situation: Situation) -> bool:
    """A machine may have been made, and none has shown. To make another could make two."""
    unsure = vacancy.call is CallState.SENT and not situation.fleet.launches
    patience = situation.fleet.command_timeout if unsure else SUCCESSOR_TIMEOUT
    overdue = (situation.state.listed_at or 0) > vacancy.called_at + patience
    return overdue and (unsure or vacancy.call is CallState.ACCEPTED)


# PART launch_calls
# State the intent to fill a vacancy, and take in the answer.

_WithEvents = tuple[Vacancy, list[Event]]


def note_blocked(vacancy: Vacancy, obstacle: Block, fleet: Fleet) -> _WithEvents:
    if vacancy.block == obstacle.code:
        return vacancy, []
    if obstacle.code is BlockCode.OBSERVE:
        event = _event(vacancy, fleet, "action.planned", evidence={"mode": "observe"})
    else:
        event = _event(vacancy, fleet, "action.blocked", obstacle.reason, obstacle.code)
    return replace(vacancy, block=obstacle.code), [event]


def begin_launch(vacancy: Vacancy, situation: Situation) -> _WithEvents:
    fleet, events = situation.fleet, []
    if is_successor_overdue(vacancy, situation):
        vacancy = replace(vacancy, choice=vacancy.choice + 1, successor=None)
    # A launch can be tried for hours. The log gets its changes of state, not each try.
    if not vacancy.failure and vacancy.call is not CallState.SENT:
        events = [
            _event(vacancy, fleet, "action.planned", evidence={"mode": "repair"}),
            _event(vacancy, fleet, "action.started"),
        ]
    tries = vacancy.tries + 1
    return replace(
        vacancy, call=CallState.SENT, called_at=situation.now, tries=tries, block=None
    ), events


def note_accepted(vacancy: Vacancy, successor: str | None, fleet: Fleet) -> _WithEvents:
    evidence: dict[str, object] = {"tries": vacancy.tries}
    if fleet.launches:
        launch = launch_request(vacancy, fleet)
        evidence |= {"successor": successor, "subnet": launch.subnet, "size": launch.size}
    reason = f"{successor} takes its place" if successor else "the replace command exited 0"
    event = _event(vacancy, fleet, "action.succeeded", reason, evidence=evidence)
    successor = successor or vacancy.successor
    return replace(
        vacancy, call=CallState.ACCEPTED, successor=successor, failure=None, failures_told=()
    ), [event]


def note_failed(
    vacancy: Vacancy, failure: CloudFailure, fleet: Fleet, now: float, jitter: float
) -> _WithEvents:
    is_news = not failure.is_own_rate_limit and failure.code not in vacancy.failures_told
    evidence = {"cloud_code": failure.code, "tries": vacancy.tries}
    event = _event(vacancy, fleet, "action.failed", failure.message, failure.kind, evidence)
    wait = retries.delay_after_failure(failure, vacancy.tries, jitter)
    if _rules_out_choice(failure, vacancy) and fleet.launches:
        # Only now is it sure that the last token made nothing, so that another may be used.
        rounds, rest = divmod(vacancy.choice + 1, len(launch_choices(vacancy, fleet)))
        wait = 0 if rest else retries.delay_after_failure(failure, rounds, jitter)
        vacancy = replace(vacancy, choice=vacancy.choice + 1, call=CallState.NONE)
    elif failure.kind is not ErrorKind.UNCERTAIN:
        vacancy = replace(vacancy, call=CallState.NONE)
    if is_news:
        vacancy = replace(vacancy, failures_told=(*vacancy.failures_told, failure.code))
    vacancy = replace(vacancy, failure=failure, retry_at=now + wait, called_at=now)
    return vacancy, [event] if is_news else []


def _rules_out_choice(failure: CloudFailure, vacancy: Vacancy) -> bool:
    """A launch whose answer was lost may itself have used up the quota, so that must recur."""
    recurs = vacancy.failure is not None and vacancy.failure.code == failure.code
    lasting = failure.kind in (ErrorKind.QUOTA, ErrorKind.UNSUPPORTED)
    return failure.kind is ErrorKind.CAPACITY or (lasting and recurs)


def _event(
    vacancy: Vacancy,
    fleet: Fleet,
    name: str,
    reason: str | None = None,
    code: str | None = None,
    evidence: Evidence | None = None,
) -> Event:
    return Event(
        name,
        fleet.name,
        vacancy.name,
        vacancy.machine_id,
        fleet.cloud,
        action=Action.LAUNCH,
        remedy=Remedy.REPLACE,
        code=code or vacancy.loss,
        reason=reason or REASONS[vacancy.loss],
        evidence=evidence,
    )
