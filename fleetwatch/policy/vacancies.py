"""A fleet's vacancies: one is opened for each lost machine, and closed when a successor is judged.

In between, a launch or the user's `replace` command fills it, unless a person may have wanted the
machine gone. `engine/controllers/vacancies.py` makes the calls.
"""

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
from fleetwatch.policy import guards, plan, repair_checks, retries
from fleetwatch.policy.listings import LISTING_LAG
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

_SUCCESSOR_TIMEOUT = 30 * 60  # for a successor to be listed, and then again for it to be judged
_REASONS = {
    VacancyCause.EVICTED: "it was evicted and deleted",
    VacancyCause.PLATFORM: "the cloud deleted it",
    VacancyCause.REPLACED: "fleetwatch gave it up for a new machine",
    VacancyCause.REQUESTED: "a person deleted it",
    VacancyCause.UNKNOWN: "it is gone, and the cloud has not said why",
    VacancyCause.UNRECORDED: "it is gone, and the cloud's records name nobody",
    VacancyCause.FORSAKEN: "it is gone, and the service that owned it has sent no other",
    VacancyCause.SHORT: "the fleet is below its size",
}
_HINT = "`fleetwatch up` on the fleet has it replaced"
# Blocks that are the owner's own wish.
_BLOCKED_BY_CHOICE = (BlockCode.DELETED, BlockCode.DOWN, BlockCode.HOLD, BlockCode.RESTART_IF)

_WithEvents = tuple[Vacancy, list[Event]]


@dataclass(slots=True)
class VacancyUpdate:
    """A fleet's next set of vacancies, and the effects on its machines and its storms."""

    open: dict[str, Vacancy]
    changes: list[Change] = field(default_factory=list)
    # Vacancies whose successor has been judged, which shows whether replacing cured the fault.
    trials: list[tuple[Vacancy, RepairEnding]] = field(default_factory=list)

    def set(self, vacancy: Vacancy, **fields: object) -> Vacancy:
        self.open[vacancy.key] = vacancy = replace(vacancy, **fields)  # type: ignore[arg-type]
        return vacancy


# Opening and closing


def open_vacancy(change: Change, before: MachineRecord, fleet: Fleet, now: float) -> Change:
    """Open a vacancy for a machine that has just gone, if we replaced it or the fleet refills."""
    machine, repair = before.machine, before.repair
    ours = is_replaced_by_us(before, now)
    if not (ours or fleet.fills_vacancies):
        return change
    loss = VacancyCause.REPLACED if ours else _cause_of(change.record.machine)
    if before.down or before.undone_stop:
        loss = VacancyCause.REQUESTED  # its owner wanted it off
    attempts = plan.attempts_to_keep(before, fleet, now) if ours else ()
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
        # The cloud replaces an evicted machine only while its spot request is still open.
        owner=change.record.machine.owner or ("" if before.outage else machine.owner),
        codes=repair.codes if ours and repair else (),
        attempts=attempts,
        holds_slot=ours,
    )
    return change.with_write(VACANCIES.put(vacancy.key, vacancy))


def is_replaced_by_us(record: MachineRecord, now: float) -> bool:
    """Whether we deleted the machine. A call that we gave up on may still take effect late."""
    repair, attempts = record.repair, plan.recent_attempts(record, now)
    if repair and repair.step is RepairStep.REPLACE and repair.has_touched:
        return True
    last = attempts[-1] if attempts else None
    if last is None or last.remedy is not Remedy.REPLACE or last.began < record.adopted_at:
        return False  # an attempt from before the adoption was inherited from its predecessor
    # A group can take a long time to remove an unhealthy member. A termination is quick.
    return bool(record.machine.owner) or now < last.began + _SUCCESSOR_TIMEOUT


def review_vacancies(
    vacancies: Mapping[str, Vacancy],
    records: Sequence[MachineRecord],
    unwatched: Sequence[Machine],
    fleet: Fleet,
    now: float,
) -> VacancyUpdate:
    """Match vacancies with their successors, close the finished ones, and keep to `size`.

    `unwatched` are listed machines that we do not watch: already gone, or another fleet's.
    """
    update = VacancyUpdate(dict(vacancies))
    present = {record.machine.id: record for record in records}
    listed = (*unwatched, *(record.machine for record in records))
    by_token = {machine.launch_token: machine for machine in listed}
    by_ref = {record.machine.ref.lower(): record for record in records}
    oldest = min((vacancy.since for vacancy in vacancies.values()), default=now)
    newcomers = [
        record for record in records if record.adopted_at >= oldest and not record.replaces
    ]
    for key in vacancies:
        vacancy = update.open[key]
        launched = by_token.get(launch_token(vacancy))
        if launched:
            vacancy = update.set(vacancy, call=CallState.ACCEPTED, successor=launched.id)
        elif not vacancy.successor:
            found = by_ref.get(vacancy.ref) or _guess_successor(vacancy, newcomers, fleet)
            if found:
                newcomers = [record for record in newcomers if record is not found]
                vacancy = update.set(vacancy, call=CallState.ACCEPTED, successor=found.machine.id)
        if vacancy.holds_slot and now > max(vacancy.since, vacancy.called_at) + _SUCCESSOR_TIMEOUT:
            vacancy = update.set(vacancy, holds_slot=False)
        if successor := present.get(vacancy.successor or ""):
            _follow_successor(update, vacancy, successor, fleet, now)
        elif vacancy.successor in update.open or (launched and launched.power is Power.GONE):
            _reopen(update, vacancy, launched, now)
        elif vacancy.owner and fleet.launches:
            # Dropping the vacancy would leave the fleet short, and a launch would compete with the
            # service that owns the machine.
            if not vacancy.holds_slot and now > vacancy.since + _SUCCESSOR_TIMEOUT:
                update.set(vacancy, owner="", loss=VacancyCause.FORSAKEN)
        elif not (vacancy.holds_slot or _is_ours_to_fill(vacancy, fleet)):
            del update.open[key]
    if fleet.size:
        waiting = [vacancy for vacancy in update.open.values() if vacancy.successor not in present]
        counted = {vacancy.machine_id for vacancy in waiting}
        counted |= {record.replaces for record in records}
        new = _new_vacancies(counted, unwatched, fleet, now) if fleet.launches else ()
        alive = len(records) + sum(machine.power is not Power.GONE for machine in unwatched)
        _fit_size(update, waiting, fleet.size - alive, new)
    return update


def owe_checks_if_successor(
    record: MachineRecord, vacancies: Iterable[Vacancy], fleet: Fleet
) -> MachineRecord:
    """For a new record: if it may replace a faulty machine, it owes the repair checks at once.

    `review_vacancies` would be too late, since a sweep probes every machine before it runs.
    """
    for vacancy in (vacancy for vacancy in vacancies if vacancy.codes):
        is_named = (
            record.machine.id == vacancy.successor
            or record.machine.launch_token == launch_token(vacancy)
            or record.machine.ref.lower() == vacancy.ref
        )
        if is_named or (not vacancy.successor and _guess_successor(vacancy, [record], fleet)):
            return repair_checks.require(Change(record), None, fleet).record
    return record


def _guess_successor(
    vacancy: Vacancy, newcomers: Sequence[MachineRecord], fleet: Fleet
) -> MachineRecord | None:
    """Only our own launches carry a token. Any other successor is matched by name or by age."""
    if fleet.launches and not vacancy.owner:
        return None
    young = [record for record in newcomers if record.adopted_at >= vacancy.since]
    namesakes = [record for record in newcomers if record.machine.name == vacancy.name]
    expected = vacancy.owner or vacancy.call is not CallState.NONE
    return next(iter(namesakes or (young if expected else ())), None)


def _follow_successor(
    update: VacancyUpdate, vacancy: Vacancy, record: MachineRecord, fleet: Fleet, now: float
) -> None:
    """Pass the repair history on to the successor, and close the vacancy once it is judged."""
    if not record.replaces:
        attempts = (*vacancy.attempts, *record.attempts)
        change = Change(record).set(replaces=vacancy.key, attempts=attempts)
        if vacancy.codes:  # it takes the place of a faulty machine
            change = repair_checks.require(change, None, fleet)
        if record.machine.power is Power.RUNNING and record.boot_id is None:
            # The successor is newly booted, though its cloud may not report a start time.
            change = change.set(booting_since=record.adopted_at, unanswered_since=record.adopted_at)
        update.changes.append(change)
        record = change.record
    judged = record.verdict not in (None, Verdict.UNKNOWN)
    if judged and vacancy.codes:
        update.trials.append(
            (vacancy, RepairEnding.SUCCEEDED if record.is_fit else RepairEnding.FAILED)
        )
    settled = record.verdict and record.findings is not None and record.booting_since is None
    if (
        judged
        or (settled and not vacancy.holds_slot)
        or now > record.adopted_at + _SUCCESSOR_TIMEOUT
    ):
        del update.open[vacancy.key]


def _reopen(update: VacancyUpdate, vacancy: Vacancy, machine: Machine | None, now: float) -> None:
    """The successor was lost before it was judged. Keep one vacancy for the two losses."""
    again = {"choice": vacancy.choice + 1, "retry_at": now + retries.retry_delay(vacancy.tries)}
    if own := update.open.get(vacancy.successor or ""):
        del update.open[vacancy.key]
        if own.tries == 0:
            update.set(own, tries=vacancy.tries, attempts=own.attempts or vacancy.attempts, **again)
        return
    assert machine
    loss = _cause_of(machine) if _cause_of(machine).may_be_intended else vacancy.loss
    update.set(vacancy, loss=loss, since=now, call=CallState.NONE, successor=None, **again)


def _fit_size(
    update: VacancyUpdate, waiting: Sequence[Vacancy], shortfall: int, new: Iterable[Vacancy]
) -> None:
    """Drop or add vacancies until there is one for each machine that the fleet is short of."""
    uncalled = [vacancy for vacancy in waiting if vacancy.call is CallState.NONE]
    uncalled = [vacancy for vacancy in uncalled if not (vacancy.owner and vacancy.holds_slot)]
    uncalled.sort(key=lambda vacancy: not (vacancy.loss.may_be_intended or vacancy.owner))
    for surplus in uncalled[: max(len(waiting) - shortfall, 0)]:
        del update.open[surplus.key]
    for vacancy in islice(new, max(shortfall - len(waiting), 0)):
        update.set(vacancy)


def _new_vacancies(
    counted: Collection[str | None], unwatched: Sequence[Machine], fleet: Fleet, now: float
) -> Iterator[Vacancy]:
    """An endless supply of vacancies. First come listed losses that we may not fill ourselves.

    Those are machines that a person may have deleted, or that another service owns.
    """
    keys = (
        sha256(f"{fleet.name}/{now!r}/{number}".encode()).hexdigest()[:12] for number in count()
    )
    gone = (machine for machine in unwatched if machine.power is Power.GONE)
    for machine in gone:
        loss, owner = _cause_of(machine), machine.owner
        if (loss.may_be_intended or owner) and machine.id not in counted:
            yield Vacancy(next(keys), machine.name, loss, now, machine.id, owner=owner)
    for key in keys:
        yield Vacancy(key, fleet.new_name(key[:6]), VacancyCause.SHORT, now)


def _cause_of(machine: Machine) -> VacancyCause:
    return VacancyCause(machine.stop.cause.value) if machine.stop else VacancyCause.UNKNOWN


# Whether to launch


def is_launch_due(vacancy: Vacancy, situation: Situation) -> bool:
    fleet, state = situation.fleet, situation.state
    if not _is_ours_to_fill(vacancy, fleet) or situation.now < vacancy.retry_at:
        return False
    if _is_successor_overdue(vacancy, situation):
        return _is_ordered(vacancy.called_at, situation)
    if fleet.launches:
        return vacancy.call is not CallState.ACCEPTED  # the launch token makes a repeat harmless
    # A command that failed may still have made a machine, so wait for a listing that shows it.
    lag = LISTING_LAG if vacancy.failure and not _is_ordered(vacancy.called_at, situation) else 0
    return vacancy.call is CallState.NONE and (state.listed_at or 0) > vacancy.called_at + lag


def launch_block(vacancy: Vacancy, situation: Situation) -> Block | None:
    """The first guard that forbids the launch."""
    fleet, order = situation.fleet, situation.state.order
    if order and order.kind is OrderKind.DOWN:
        return Block(BlockCode.DOWN, f"{order.reason('ordered the fleet down')}; {_HINT}")
    if not (_is_wanted(vacancy, fleet) or _is_ordered(vacancy.since, situation)):
        by_person = vacancy.loss is VacancyCause.REQUESTED
        code = BlockCode.DELETED if by_person else BlockCode.CAUSE_UNKNOWN
        return Block(code, f"{_REASONS[vacancy.loss]}; {_HINT}")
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
    """The problem to report, unless the vacancy is being filled or a person chose to leave it."""
    if not _is_ours_to_fill(vacancy, situation.fleet):
        return None
    if _is_successor_overdue(vacancy, situation):
        waited = duration(situation.now - vacancy.called_at)
        return (
            f"a successor to {vacancy.name} was asked for {waited} ago, and none is listed; "
            "look for one in the cloud, and if there is none, run `fleetwatch up` on the fleet"
        )
    if vacancy.call is CallState.ACCEPTED or vacancy.block in _BLOCKED_BY_CHOICE:
        return None
    if block := launch_block(vacancy, situation):
        why = block.reason
    elif vacancy.failure and vacancy.failure.message:
        why = vacancy.failure.message
    else:
        why = _REASONS[vacancy.loss]
    return f"{vacancy.name} has no successor yet: {why}"


def is_being_filled(vacancy: Vacancy, situation: Situation) -> bool:
    """Whether waiting a little will bring a successor."""
    if vacancy.call is CallState.ACCEPTED or vacancy.owner:
        return not vacancy.owner and not _is_successor_overdue(vacancy, situation)
    failure = vacancy.failure
    passing = failure is None or retries.may_pass_soon(failure, vacancy.tries)
    soon = (passing and situation.fleet.launches) or vacancy.retry_at <= situation.now
    return soon and not vacancy.block and is_launch_due(replace(vacancy, retry_at=0), situation)


def _is_ours_to_fill(vacancy: Vacancy, fleet: Fleet) -> bool:
    if vacancy.owner or not fleet.fills_vacancies:
        return False
    # If the fleet has no `size`, a machine that a person deleted is not replaced.
    return vacancy.loss is not VacancyCause.REQUESTED or fleet.size is not None


def _is_wanted(vacancy: Vacancy, fleet: Fleet) -> bool:
    """Whether the vacancy may be filled without an order: the loss does not seem deliberate."""
    if vacancy.loss is VacancyCause.UNRECORDED and not fleet.launches:
        return fleet.restart == "always" or (fleet.restart == "spot" and vacancy.spot)
    return not vacancy.loss.may_be_intended


def _is_ordered(since: float, situation: Situation) -> bool:
    """Whether a person has ordered the fleet up since then."""
    order = situation.state.order
    return order is not None and order.kind is OrderKind.UP and order.at > since


def _is_successor_overdue(vacancy: Vacancy, situation: Situation) -> bool:
    """Whether a machine may have been created, but none is listed in time.

    Launching again could then create two.
    """
    unsure = vacancy.call is CallState.SENT and not situation.fleet.launches
    timeout = situation.fleet.command_timeout if unsure else _SUCCESSOR_TIMEOUT
    overdue = (situation.state.listed_at or 0) > vacancy.called_at + timeout
    return overdue and (unsure or vacancy.call is CallState.ACCEPTED)


# What to launch


def launch_token(vacancy: Vacancy) -> str:
    """A token that stays the same after a crash, so that the cloud can recognise a repeat."""
    return sha256(f"fleetwatch/{vacancy.key}/{vacancy.choice}".encode()).hexdigest()[:32]


def launch_choices(vacancy: Vacancy, fleet: Fleet) -> Sequence[LaunchRequest]:
    is_nameless = vacancy.name == vacancy.machine_id  # the cloud showed the id, as it had no name
    return fleet.launch_choices(launch_token(vacancy), None if is_nameless else vacancy.name)


def launch_request(vacancy: Vacancy, fleet: Fleet) -> LaunchRequest:
    launches = launch_choices(vacancy, fleet)
    return launches[vacancy.choice % len(launches)]


def expected_machine(vacancy: Vacancy, fleet: Fleet) -> Machine:
    """The machine that a launch would make, as far as selectors can tell."""
    return fleet.machine_from(launch_request(vacancy, fleet))


# The call and its answer


def note_blocked(vacancy: Vacancy, block: Block, fleet: Fleet) -> _WithEvents:
    if vacancy.block == block.code:
        return vacancy, []
    if block.code is BlockCode.OBSERVE:
        event = _event(vacancy, fleet, "action.planned", evidence={"mode": "observe"})
    else:
        event = _event(vacancy, fleet, "action.blocked", block.reason, block.code)
    return replace(vacancy, block=block.code), [event]


def begin_launch(vacancy: Vacancy, situation: Situation) -> _WithEvents:
    """Record the intent to launch, which is stored before the call."""
    fleet, events = situation.fleet, []
    if _is_successor_overdue(vacancy, situation):
        vacancy = replace(vacancy, choice=vacancy.choice + 1, successor=None)
    # A launch can be retried for hours, so log its changes of state, and not each try.
    if not vacancy.failure and vacancy.call is not CallState.SENT:
        events = [
            _event(vacancy, fleet, "action.planned", evidence={"mode": "repair"}),
            _event(vacancy, fleet, "action.started"),
        ]
    tries = vacancy.tries + 1
    sent = replace(vacancy, call=CallState.SENT, called_at=situation.now, tries=tries, block=None)
    return sent, events


def note_accepted(vacancy: Vacancy, successor: str | None, fleet: Fleet) -> _WithEvents:
    evidence: dict[str, object] = {"tries": vacancy.tries}
    if fleet.launches:
        launch = launch_request(vacancy, fleet)
        evidence |= {"successor": successor, "subnet": launch.subnet, "size": launch.size}
    reason = f"{successor} takes its place" if successor else "the replace command exited 0"
    event = _event(vacancy, fleet, "action.succeeded", reason, evidence=evidence)
    successor = successor or vacancy.successor
    vacancy = replace(vacancy, call=CallState.ACCEPTED, successor=successor)
    return replace(vacancy, failure=None, failures_told=()), [event]


def note_failed(
    vacancy: Vacancy, failure: CloudFailure, fleet: Fleet, now: float, jitter: float
) -> _WithEvents:
    """Set the next try, and move to the next choice if this one is ruled out."""
    is_news = not failure.is_own_rate_limit and failure.code not in vacancy.failures_told
    evidence = {"cloud_code": failure.code, "tries": vacancy.tries}
    event = _event(vacancy, fleet, "action.failed", failure.message, failure.kind, evidence)
    wait = retries.delay_after_failure(failure, vacancy.tries, jitter)
    if _rules_out_choice(failure, vacancy) and fleet.launches:
        # Only now is it certain that the last token created nothing, so a new one may be used.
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
    """Whether to give up on this launch choice.

    A quota or "unsupported" error must occur twice, since an earlier launch whose answer was lost
    may itself have used up the quota.
    """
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
        reason=reason or _REASONS[vacancy.loss],
        evidence=evidence,
    )
