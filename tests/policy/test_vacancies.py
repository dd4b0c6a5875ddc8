"""The rules of docs/machines.md, "Keeping a fleet at size"."""

from dataclasses import replace

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.events import Change
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import Block, BlockCode, CallState, Remedy, RepairEnding, RepairStep
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.model.vacancies import VacancyCause as Cause
from fleetwatch.policy import vacancies
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_attempt,
    an_order,
)
from tests.policy.tables import table


def launching(**keys):
    """A fleet of two that launches from a template."""
    place = {"name": "tiles", "cloud": "ec2", "region": "us-east-1", "all": True}
    terms = {"mode": "repair", "size": 2, "allow_replace": True, "launch_template": "train"}
    return Ec2Fleet.model_validate(place | terms | keys)


def by_command(**keys):
    return a_fleet(replace="make-one", **keys)


def vacant(cause=Cause.EVICTED, *, ago=MINUTE, **fields):
    return Vacancy("id-lost", "lost", cause, NOW - ago, "id-lost", **fields)


def called(call, ago, **fields):
    return vacant(ago=2 * HOUR, call=call, called_at=NOW - ago, **fields)


def situation(fleet, order=None, **fields):
    state = FleetRecord(listed_at=NOW, order=order and an_order(order))
    return a_situation(fleet=fleet, state=state, **fields)


def gone(cause=None, **fields):
    return a_machine(
        "deleted", power=Power.GONE, stop=cause and StopRecord(cause, "gone"), **fields
    )


REPLACING = a_repair(a_need(Remedy.REPLACE), RepairStep.REPLACE, tries=1)
NO_CAPACITY, NO_QUOTA = a_failure(ErrorKind.CAPACITY), a_failure(ErrorKind.QUOTA, "Quota")


@table(
    "fleet, before, machine, opened",
    {
        "an eviction": (launching(), a_record(), gone(StopCause.EVICTED), [Cause.EVICTED]),
        "a person's deletion": (
            launching(),
            a_record(),
            gone(StopCause.REQUESTED),
            [Cause.REQUESTED],
        ),
        "no known cause": (launching(), a_record(), gone(), [Cause.UNKNOWN]),
        "one that its owner wanted off": (
            launching(),
            a_record(down=True),
            gone(StopCause.EVICTED),
            [Cause.REQUESTED],
        ),
        "our own replacement, in any fleet": (
            a_fleet(),
            a_record(repair=REPLACING),
            gone(),
            [Cause.REPLACED],
        ),
        "none where nothing would fill it": (a_fleet(), a_record(), gone(StopCause.EVICTED), []),
    },
)
def test_which_vacancy_a_loss_opens(fleet, before, machine, opened):
    change = vacancies.open_vacancy(Change(before).set(machine=machine), before, fleet, NOW)
    assert [write.value.loss for write in change.writes] == opened


def gave_up(ago, **fields):
    return a_record(attempts=(an_attempt(Remedy.REPLACE, ago=ago),), **fields)


@table(
    "record, ours",
    {
        "our call is out": (a_record(repair=REPLACING), True),
        "not before it is made": (a_record(repair=replace(REPLACING, tries=0)), False),
        "a call of ours may land late": (gave_up(10 * MINUTE), True),
        "a group takes hours": (gave_up(5 * HOUR, machine=a_machine(owner="the group")), True),
        "but not over six": (gave_up(7 * HOUR, machine=a_machine(owner="the group")), False),
        "not the call for its predecessor": (gave_up(10 * MINUTE, adopted_at=NOW), False),
    },
)
def test_whether_a_deletion_is_ours(record, ours):
    assert vacancies.is_replaced_by_us(record, NOW) is ours


@table(
    "vacancy, context, code",
    {
        "an eviction is replaced": (vacant(), situation(launching()), None),
        "so is the platform's loss": (vacant(Cause.PLATFORM), situation(launching()), None),
        "not a person's deletion": (vacant(Cause.REQUESTED), situation(launching()), "deleted"),
        "not an unknown cause": (vacant(Cause.UNKNOWN), situation(launching()), "cause_unknown"),
        "not one that its owner gave up on": (
            vacant(Cause.FORSAKEN),
            situation(launching()),
            "cause_unknown",
        ),
        "until `up`": (vacant(Cause.REQUESTED), situation(launching(), OrderKind.UP), None),
        "which covers no later deletion": (
            vacant(Cause.REQUESTED, ago=-1),
            situation(launching(), OrderKind.UP),
            "deleted",
        ),
        "not after `down`": (vacant(), situation(launching(), OrderKind.DOWN), "down"),
        "not without consent": (vacant(), situation(launching(allow_replace=False)), "cannot"),
        "not one that the fleet would not select": (
            vacant(),
            situation(launching(names=["gpu-*"], tags={"job": "llm"})),
            "cannot",
        ),
        "not under a hold": (
            vacant(),
            situation(launching(), holds=[Hold("tiles", None, "ann")]),
            "hold",
        ),
        "in restart mode": (vacant(), situation(launching(mode="restart")), None),
        "in ask mode, unasked": (vacant(), situation(launching(mode="ask")), None),
        "not in observe mode": (vacant(), situation(launching(mode="observe")), "observe"),
        "unless a person had it replaced": (
            vacant(Cause.REPLACED, ordered=True),
            situation(launching(mode="observe")),
            None,
        ),
        "a command needs no consent": (vacant(), situation(by_command()), None),
        "with nobody named it runs for spot": (
            vacant(Cause.UNRECORDED, spot=True),
            situation(by_command()),
            None,
        ),
        "not for a regular machine": (
            vacant(Cause.UNRECORDED),
            situation(by_command()),
            "cause_unknown",
        ),
        "unless restart = always": (
            vacant(Cause.UNRECORDED),
            situation(by_command(restart="always")),
            None,
        ),
        "a launch never guesses": (
            vacant(Cause.UNRECORDED, spot=True),
            situation(launching()),
            "cause_unknown",
        ),
    },
)
def test_what_blocks_a_launch(vacancy, context, code):
    block = vacancies.launch_block(vacancy, context)
    assert (block and block.code) == code


@table(
    "vacancy, context, due",
    {
        "a new vacancy": (vacant(), situation(launching()), True),
        "not one that has an owner": (vacant(owner="the group"), situation(launching()), False),
        "not during back-off": (vacant(retry_at=NOW + 1), situation(launching()), False),
        "a launch with no answer is repeated": (
            called(CallState.SENT, MINUTE),
            situation(launching()),
            True,
        ),
        "an accepted one is not": (
            called(CallState.ACCEPTED, MINUTE),
            situation(launching()),
            False,
        ),
        "even if no machine shows": (
            called(CallState.ACCEPTED, HOUR),
            situation(launching()),
            False,
        ),
        "until `up`": (
            called(CallState.ACCEPTED, HOUR),
            situation(launching(), OrderKind.UP),
            True,
        ),
        "a command that was cut short is not run again": (
            called(CallState.SENT, HOUR),
            situation(by_command()),
            False,
        ),
        "one that failed waits for a fresh listing": (
            called(CallState.NONE, MINUTE, failure=NO_QUOTA),
            situation(by_command()),
            False,
        ),
        "and is then run again": (
            called(CallState.NONE, HOUR, failure=NO_QUOTA),
            situation(by_command()),
            True,
        ),
    },
)
def test_when_a_launch_is_due(vacancy, context, due):
    assert vacancies.is_launch_due(vacancy, context) is due


@table(
    "vacancy, is_problem, is_being_filled",
    {
        "a successor is on its way": (called(CallState.ACCEPTED, MINUTE), False, True),
        "none is listed after 30 minutes": (called(CallState.ACCEPTED, 31 * MINUTE), True, False),
        "there is no capacity": (vacant(failure=NO_CAPACITY, retry_at=NOW + MINUTE), True, False),
        "a person deleted it": (vacant(Cause.REQUESTED, block=BlockCode.DELETED), False, False),
        "nobody knows who did": (vacant(Cause.UNKNOWN, block=BlockCode.CAUSE_UNKNOWN), True, False),
        "it is its owner's to fill": (vacant(owner="the group"), False, False),
    },
)
def test_how_a_vacancy_stands(vacancy, is_problem, is_being_filled):
    context = situation(launching())
    assert (vacancies.vacancy_problem(vacancy, context) is not None) is is_problem
    assert vacancies.is_being_filled(vacancy, context) is is_being_filled


def review(vacancy, *records, fleet=None, unwatched=()):
    """Beside one old machine, so that a fleet of two has one place."""
    stored = {vacancy.key: vacancy} if vacancy else {}
    return vacancies.review_vacancies(
        stored, [a_record(), *records], unwatched, fleet or launching(), NOW
    )


def newcomer(*findings, name="new", token="", **fields):
    machine = a_machine(name, launch_token=token)
    return a_record(*findings, machine=machine, **{"adopted_at": NOW} | fields)


TOKEN = vacancies.launch_token(vacant())


@table(
    "update, causes",
    {
        "a fleet below its size gets one": (review(None), [Cause.SHORT]),
        "not with a command, which only makes up for losses": (
            review(None, fleet=by_command(size=2)),
            [],
        ),
        "a stopped machine counts": (
            review(None, a_record(machine=a_machine("off", Power.STOPPED))),
            [],
        ),
        "so does another fleet's": (review(None, unwatched=[a_machine("theirs")]), []),
        "a person's earlier deletion is respected": (
            review(None, unwatched=[gone(StopCause.REQUESTED)]),
            [Cause.REQUESTED],
        ),
        "a loss leaves one, not two": (review(vacant()), [Cause.EVICTED]),
        "none once someone has filled the place": (review(vacant(), newcomer()), []),
        "it stays until the successor is judged": (
            review(vacant(), newcomer(token=TOKEN, findings=None)),
            [Cause.EVICTED],
        ),
        "and then closes": (review(vacant(), newcomer(token=TOKEN)), []),
        "or after 30 minutes": (
            review(vacant(), newcomer(token=TOKEN, findings=None, adopted_at=NOW - 31 * MINUTE)),
            [],
        ),
        "a successor lost at once leaves the same one": (
            review(vacant(), unwatched=[gone(StopCause.EVICTED, launch_token=TOKEN)]),
            [Cause.EVICTED],
        ),
        "a successor that a person deleted is not made again": (
            review(vacant(), unwatched=[gone(StopCause.REQUESTED, launch_token=TOKEN)]),
            [Cause.REQUESTED],
        ),
        "a watched successor that is lost leaves only its own": (
            vacancies.review_vacancies(
                {
                    "id-lost": vacant(call=CallState.ACCEPTED, successor="id-new"),
                    "id-new": Vacancy("id-new", "lost", Cause.PLATFORM, NOW),
                },
                [],
                [],
                by_command(),
                NOW,
            ),
            [Cause.PLATFORM],
        ),
        "an owner has 30 minutes": (
            review(vacant(owner="the group", ago=29 * MINUTE)),
            [Cause.EVICTED],
        ),
        "and no more": (review(vacant(owner="the group", ago=31 * MINUTE)), [Cause.FORSAKEN]),
        "with no size, a person's deletion leaves none": (
            review(vacant(Cause.REQUESTED), fleet=by_command()),
            [],
        ),
        "a machine made anew under its name fills it": (
            review(vacant(), newcomer(name="lost"), fleet=by_command()),
            [],
        ),
        "any new machine does once the command has run": (
            review(vacant(call=CallState.ACCEPTED), newcomer(), fleet=by_command()),
            [],
        ),
        "but not before": (review(vacant(), newcomer(), fleet=by_command()), [Cause.EVICTED]),
    },
)
def test_which_vacancies_stay_open(update, causes):
    assert [vacancy.loss for vacancy in update.open.values()] == causes


@table(
    "findings, ending",
    {
        "a healthy successor is a cure": ((), RepairEnding.SUCCEEDED),
        "a faulty one is not": (("xid.79",), RepairEnding.FAILED),
    },
)
def test_a_successor_inherits_the_repairs_and_ends_the_trial(findings, ending):
    vacancy = vacant(Cause.REPLACED, codes=("xid.79",), attempts=(an_attempt(),), holds_slot=True)
    update = review(vacancy, newcomer(*findings, token=TOKEN))
    assert [change.record.attempts for change in update.changes] == [vacancy.attempts]
    assert [result for _, result in update.trials] == [ending]


@table(
    "earlier, failure, choice, call",
    {
        "no capacity moves on": (None, NO_CAPACITY, 1, CallState.NONE),
        "quota once does not": (None, NO_QUOTA, 0, CallState.NONE),
        "quota twice running does": (NO_QUOTA, NO_QUOTA, 1, CallState.NONE),
        "a lost answer keeps its token": (None, a_failure(ErrorKind.UNCERTAIN), 0, CallState.SENT),
    },
)
def test_when_a_failed_launch_takes_the_next_choice(earlier, failure, choice, call):
    sent = vacant(call=CallState.SENT, tries=1, failure=earlier)
    vacancy, _ = vacancies.note_failed(sent, failure, launching(), NOW, jitter=0)
    assert (vacancy.choice, vacancy.call) == (choice, call)
    assert (vacancies.launch_token(vacancy) == TOKEN) is (choice == 0)


def test_each_type_is_tried_in_each_subnet_before_any_back_off():
    fleet = launching(subnets=["subnet-a", "subnet-b"], instance_types=["g5.xlarge", "g6.xlarge"])
    vacancy, tried, waits, logged = vacant(), set(), [], []
    for _ in range(4):
        request = vacancies.launch_request(vacancy, fleet)
        tried.add((request.size, request.subnet))
        vacancy, begun = vacancies.begin_launch(vacancy, situation(fleet))
        vacancy, failed = vacancies.note_failed(vacancy, NO_CAPACITY, fleet, NOW, jitter=0)
        waits.append(vacancy.retry_at - NOW)
        logged += [event.event for event in begun + failed]
    assert len(tried) == 4
    assert waits == [0, 0, 0, 15]
    assert logged == ["action.planned", "action.started", "action.failed"]


@table(
    "logged, code, events",
    {
        "a block": (None, BlockCode.HOLD, ["action.blocked"]),
        "once for each cause": (BlockCode.HOLD, BlockCode.HOLD, []),
        "observe mode says its plan": (None, BlockCode.OBSERVE, ["action.planned"]),
    },
)
def test_how_a_blocked_launch_is_logged(logged, code, events):
    _, found = vacancies.note_blocked(vacant(block=logged), Block(code, "why"), launching())
    assert [event.event for event in found] == events


def test_an_accepted_launch_names_its_successor_and_forgets_its_failures():
    vacancy, _ = vacancies.note_accepted(vacant(failure=NO_CAPACITY), "i-new", launching())
    assert (vacancy.call, vacancy.successor, vacancy.failure) == (CallState.ACCEPTED, "i-new", None)


@table("minutes, holds_slot", {"for up to 30 minutes": (29, True), "and no longer": (31, False)})
def test_a_machine_that_we_gave_up_keeps_its_slot(minutes, holds_slot):
    update = review(vacant(Cause.REPLACED, ago=minutes * MINUTE, holds_slot=True))
    assert update.open["id-lost"].holds_slot is holds_slot


def test_a_successor_that_has_not_answered_is_a_new_boot():
    (change,) = review(vacant(), newcomer(token=TOKEN, findings=None, boot_id=None)).changes
    assert change.record.unanswered_since == NOW


@table(
    "vacancy, same_token",
    {
        "a repeat makes no second machine": (called(CallState.SENT, MINUTE), True),
        "`up` after a successor never showed makes one": (called(CallState.ACCEPTED, HOUR), False),
    },
)
def test_which_token_a_launch_carries(vacancy, same_token):
    begun, _ = vacancies.begin_launch(vacancy, situation(launching(), OrderKind.UP))
    assert (vacancies.launch_token(begun) == TOKEN) is same_token
