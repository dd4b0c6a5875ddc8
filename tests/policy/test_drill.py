"""A drill's order in the repair's state machine, and who may be drilled."""

from fleetwatch.model.drill import DRILL, Drill
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import CallState, Need, Remedy, RepairStep
from fleetwatch.policy import drill, plan
from fleetwatch.policy.decide import decide
from fleetwatch.policy.repair_conditions import is_stop_an_eviction
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_fleet,
    a_machine,
    a_record,
    a_repair,
    a_situation,
    an_order,
    cases,
    events_of,
)


def a_drill(step, *, evicts=False, begin_by=NOW + HOUR, record=None, **fields):
    order = an_order(OrderKind.MOVE, drill=Drill(begin_by, evicts))
    repair = a_repair(Need(Remedy.MOVE, DRILL, "", order=order), step, **fields)
    return a_record(order=order, repair=repair, **record or {})


def decided(record):
    return decide(record, a_situation(record, fleet=a_fleet(mode="observe")))


def test_a_drill_is_no_attempt_and_marks_no_card():
    change = decided(a_drill(RepairStep.VERIFY, record={"boot_id": "boot-2"}))
    assert events_of(change) == ["repair.succeeded", "order.done"]
    assert (change.record.attempts, change.bad_cards) == ((), ())


def test_only_the_latest_order_is_withdrawn_and_only_before_a_call():
    draining = a_drill(RepairStep.DRAIN)
    assert drill.can_withdraw(draining.order, draining, [])
    assert not drill.can_withdraw(draining.order, draining, [an_order(OrderKind.DOWN)])
    starting = a_drill(RepairStep.START)
    assert not drill.can_withdraw(starting.order, starting, [])


def test_an_order_that_nothing_took_in_time_lapses():
    change = decided(a_record(order=an_order(OrderKind.MOVE, drill=Drill(NOW - 1))))
    assert (events_of(change), change.call) == (["order.failed"], None)


def test_a_drill_that_has_made_no_call_in_time_lapses():
    change = decided(a_drill(RepairStep.STOP, begin_by=NOW - 1))
    assert (events_of(change), change.call) == (["repair.cancelled", "order.failed"], None)


def test_a_start_is_owed_long_after_the_drills_time():
    off = {"machine": a_machine(power=Power.STOPPED)}
    assert decided(a_drill(RepairStep.START, begin_by=NOW - HOUR, record=off)).call is Action.START


def asked_to_evict(ago, **fields):
    return a_drill(
        RepairStep.STOP,
        evicts=True,
        call=CallState.ACCEPTED,
        called_at=NOW - ago,
        tries=1,
        **fields,
    )


def test_an_eviction_is_given_minutes_and_is_not_asked_for_twice():
    record = asked_to_evict(5 * MINUTE)
    change = decided(record)
    assert (change.record, change.call) == (record, None)


def test_an_eviction_that_never_comes_ends_the_drill_and_a_late_one_is_owed_a_start():
    change = decided(asked_to_evict(11 * MINUTE))
    assert (events_of(change), change.call) == (["repair.failed", "order.failed"], None)
    assert change.record.ours_until > NOW + HOUR


def test_an_eviction_that_leaves_it_on_its_host_is_followed_by_a_plain_stop():
    halted = {"machine": a_machine(power=Power.HALTED)}
    change = decided(asked_to_evict(5 * MINUTE, record=halted))
    assert change.call is Action.STOP
    assert not is_stop_an_eviction(change.record)


@cases(
    ("can", "remedy"),
    {
        "a move": (POWER_ACTIONS, Remedy.MOVE),
        "a redeploy if it cannot be stopped": ({Action.REDEPLOY, Action.REBOOT}, Remedy.REDEPLOY),
        "a reboot, and never what loses a disk": ({Action.REBOOT}, Remedy.REBOOT),
    },
)
def test_the_remedy(can, remedy):
    record = a_record(machine=a_machine(can=frozenset(can), can_at_a_loss=frozenset(Action) - can))
    order = an_order(OrderKind.MOVE, drill=Drill(NOW))
    assert plan.need_for_order(order, record, a_fleet(allow_replace=True)).remedy is remedy


@cases(
    ("record", "situation", "words"),
    {
        "a hold": (a_record(), {"holds": [Hold("tiles", None, "ann")]}, "ann holds it"),
        "an owner": (a_record(machine=a_machine(owner="Ray")), {}, "Ray owns it"),
        "our own machine": (a_record(), {"is_own_machine": True}, "itself runs on it"),
        "another order": (a_record(order=an_order(OrderKind.DOWN)), {}, "under way"),
        "a fault": (a_record("xid.79"), {}, "choose a healthy machine"),
        "no safe action": (a_record(machine=a_machine(can=frozenset())), {}, "does not allow"),
    },
)
def test_what_refuses_a_drill(record, situation, words):
    assert words in drill.why_refused(record, Remedy.MOVE, a_situation(record, **situation))
