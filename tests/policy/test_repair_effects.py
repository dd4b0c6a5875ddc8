"""What the transitions of a repair leave behind, against docs/safety.md."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.events import Change
from fleetwatch.model.machine_record import Outage
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Refusal, Remedy, RepairEnding, RepairStep
from fleetwatch.policy import repair_effects
from fleetwatch.policy.repair_conditions import CallAnswer, RepairFacts
from tests.policy.builders import (
    HOUR,
    NOW,
    a_failure,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    an_order,
    cases,
    events_of,
)

STOP, START, VERIFY = RepairStep.STOP, RepairStep.START, RepairStep.VERIFY
ORDER = an_order(OrderKind.MOVE)
DOWN = a_need(Remedy.DOWN)


def apply(effect, repair, *arguments, record=None, failure=None):
    """The effect of a transition that ends this repair, or its step."""
    record = record or a_record("xid.79")
    before = replace(record, repair=repair)
    facts = RepairFacts(before, repair, a_situation(), CallAnswer(failure=failure))
    return effect(Change(record), facts, *arguments)


@cases(
    "repair, ending, attempts",
    {
        "a move that failed": (a_repair(step=VERIFY), RepairEnding.FAILED, 1),
        "a move that worked": (a_repair(step=VERIFY), RepairEnding.SUCCEEDED, 1),
        "one cancelled after a call": (a_repair(step=STOP, tries=1), RepairEnding.CANCELLED, 1),
        "not one cancelled before any call": (a_repair(step=STOP), RepairEnding.CANCELLED, 0),
        "not a restart": (a_repair(a_need(Remedy.START), tries=1), RepairEnding.FAILED, 0),
    },
)
def test_what_counts_towards_parking(repair, ending, attempts):
    assert len(apply(repair_effects.ended, repair, ending, "why").record.attempts) == attempts


@cases(
    "ending, event",
    {
        "success": (RepairEnding.SUCCEEDED, "order.done"),
        "failure": (RepairEnding.FAILED, "order.failed"),
        "cancellation": (RepairEnding.CANCELLED, "order.failed"),
    },
)
def test_an_order_ends_with_its_repair(ending, event):
    repair = a_repair(a_need(order=ORDER), VERIFY)
    change = apply(repair_effects.ended, repair, ending, "why", record=a_record(order=ORDER))
    assert events_of(change) == [f"repair.{ending}", event]


@cases(
    "need, step, bad_cards",
    {
        "once a move has stopped it": (a_need(), STOP, ("GPU-0",)),
        "once it is redeployed": (a_need(Remedy.REDEPLOY), RepairStep.REDEPLOY, ("GPU-0",)),
        "not after only a drain": (a_need(), RepairStep.DRAIN, ()),
        "not after a reboot": (a_need(Remedy.REBOOT), RepairStep.REBOOT, ()),
        "not when it is ordered down": (DOWN, STOP, ()),
    },
)
def test_when_a_card_is_remembered_as_bad(need, step, bad_cards):
    repair = a_repair(need, step, suspects=("GPU-0",))
    assert apply(repair_effects.step_done, repair, "done").bad_cards == bad_cards


@cases(
    "need, kind, hours, is_owed",
    {
        "it lands within 6 hours": (a_need(), ErrorKind.UNCERTAIN, 6, True),
        "it goes off later": (a_need(), ErrorKind.UNCERTAIN, 7, False),
        "the cloud refused it, so it cannot land": (a_need(), ErrorKind.DENIED, 1, False),
        "it was to stay down": (DOWN, ErrorKind.UNCERTAIN, 1, False),
    },
)
def test_whether_a_stop_that_we_gave_up_on_is_owed_its_start(need, kind, hours, is_owed):
    repair = a_repair(need, STOP, tries=3, failure=a_failure(kind))
    record = apply(repair_effects.stop_given_up, repair).record
    assert replace(record, outage=Outage(NOW + hours * HOUR, witnessed=True)).owed_start is is_owed


@cases("remedy, is_owed", {"parked": (Remedy.PARK, True), "ordered down": (Remedy.DOWN, False)})
def test_whether_a_machine_that_we_leave_off_is_owed_a_start(remedy, is_owed):
    repair = a_repair(a_need(remedy), STOP)
    change = apply(repair_effects.finished, repair, "off", record=an_off_record())
    assert change.record.owed_start is is_owed


@cases(
    "remedy, is_owed",
    {"we stopped it": (Remedy.MOVE, True), "we only restarted it": (Remedy.START, False)},
)
def test_whether_a_machine_that_will_not_stay_on_is_owed_a_start(remedy, is_owed):
    change = apply(
        repair_effects.stays_off, a_repair(a_need(remedy), START), record=an_off_record()
    )
    assert change.record.owed_start is is_owed


DENIED = a_failure(ErrorKind.DENIED)


@cases(
    "failure, record, events",
    {
        "a refusal is logged": (DENIED, a_record(), ["action.failed"]),
        "but not its repeat": (DENIED, a_record(refusal=Refusal(DENIED, 1, NOW)), []),
        "nor our own rate limit": (a_failure(ErrorKind.THROTTLED, "Paced"), a_record(), []),
        "it ends an order": (DENIED, a_record(order=ORDER), ["action.failed", "order.failed"]),
        "unless it may pass": (
            a_failure(ErrorKind.THROTTLED),
            a_record(order=ORDER),
            ["action.failed"],
        ),
    },
)
def test_a_refused_first_call(failure, record, events):
    repair = a_repair(a_need(order=record.order), STOP, tries=1)
    change = apply(repair_effects.refused, repair, record=record, failure=failure)
    assert events_of(change) == events
    assert change.record.refusal.retry_at > NOW
