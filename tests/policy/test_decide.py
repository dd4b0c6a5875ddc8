"""Whole decisions: from a record and its situation to a call, a hook or nothing."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import IdleWait, Parking, PendingReady
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import CallState, Refusal, RepairStep
from fleetwatch.policy.decide import clear_retry_delays, decide
from tests.policy.builders import (
    NOW,
    a_failure,
    a_fleet,
    a_machine,
    a_record,
    a_repair,
    a_situation,
    an_attempt,
    an_off_record,
    an_order,
    cases,
    events_of,
)

FAULTY, EVICTED = a_record("xid.79"), an_off_record(StopCause.EVICTED)
FREE = a_situation()
STALE = a_situation(fresh=False)
OBSERVING = a_situation(fleet=a_fleet(mode="observe", drain="drain"))
HELD = a_situation(fleet=a_fleet(drain="drain"), holds=[Hold("tiles", None, "ann")])
DESELECTED = a_situation(fleet=a_fleet(names=["other"]))
JUST_STARTED = a_situation(first_round_at=None)
ORDERS_ONLY = a_situation(orders_only=True)
DOWN, UP = an_order(OrderKind.DOWN), an_order(OrderKind.UP)


@cases(
    "record, situation, call",
    {
        "a move begins with a stop": (FAULTY, FREE, Action.STOP),
        "a reboot": (a_record("xid.119"), FREE, Action.REBOOT),
        "a restart": (EVICTED, FREE, Action.START),
        "a restart waits for no probes": (EVICTED, JUST_STARTED, Action.START),
        "an owed start, though no longer selected": (
            an_off_record(ours_until=NOW),
            DESELECTED,
            Action.START,
        ),
        "the second half of a move": (
            an_off_record(repair=a_repair(step=RepairStep.STOP, tries=1)),
            FREE,
            Action.START,
        ),
        "an order in observe mode": (an_off_record(order=UP), OBSERVING, Action.START),
        "an order outranks a fault": (a_record("xid.119", order=DOWN), ORDERS_ONLY, Action.STOP),
    },
)
def test_a_call_is_stored_as_sent_with_the_change_that_asks_for_it(record, situation, call):
    change = decide(record, situation)
    assert change.call is call
    assert change.record.repair.call is CallState.SENT


@cases(
    "record, situation, events",
    {
        "healthy": (a_record(), FREE, []),
        "unknown": (a_record("smi.failed"), FREE, []),
        "without a fresh read": (FAULTY, STALE, []),
        "without a fresh read, in mid-repair": (
            replace(FAULTY, repair=a_repair(step=RepairStep.STOP, spoiled_work=True)),
            STALE,
            [],
        ),
        "before the whole fleet has been probed": (FAULTY, JUST_STARTED, []),
        "no longer selected": (FAULTY, DESELECTED, []),
        "in a process that only serves an order": (FAULTY, ORDERS_ONLY, []),
        "observe mode says its plan": (FAULTY, OBSERVING, ["action.planned"]),
        "observe mode parks nothing": (
            replace(FAULTY, attempts=(an_attempt(),) * 3),
            OBSERVING,
            ["action.planned"],
        ),
        "a hold": (FAULTY, HELD, ["action.blocked"]),
        "a hold fails an order": (a_record(order=DOWN), HELD, ["order.failed"]),
        "running work is not even drained": (
            a_record("ecc.unrepaired", busy=True),
            a_situation(fleet=a_fleet(drain="drain")),
            ["action.blocked"],
        ),
        "idle at one probe only": (
            a_record("ecc.unrepaired", idle_wait=IdleWait(NOW, idle_since=NOW)),
            FREE,
            [],
        ),
        "parked, with no hardware evidence": (
            a_record("xid.119", parking=Parking(NOW + 1)),
            FREE,
            [],
        ),
        "a start that is backing off": (
            an_off_record(repair=a_repair(step=RepairStep.START, retry_at=NOW + 1)),
            FREE,
            [],
        ),
        "a listing alone ends no order": (a_record(order=UP), STALE, []),
        "an order waits for a settled power state": (
            a_record(order=DOWN, machine=a_machine(power=Power.STARTING)),
            FREE,
            [],
        ),
    },
)
def test_when_nothing_is_done(record, situation, events):
    change = decide(record, situation)
    assert change.call is None
    assert change.hook is None
    assert events_of(change) == events


@cases("situation", {"a plan": OBSERVING, "a block": HELD})
def test_what_is_logged_only_once(situation):
    assert events_of(decide(decide(FAULTY, situation).record, situation)) == []


@cases(
    "record, hook",
    {
        "drain, before a stop": (FAULTY, Hook.DRAIN),
        "drain, though its repair must wait": (
            a_record("xid.79", machine=a_machine(can=frozenset())),
            Hook.DRAIN,
        ),
        "restart_if, before a restart": (EVICTED, Hook.RESTART_IF),
        "ready, once it is fit for work": (a_record(unready=PendingReady()), Hook.READY),
    },
)
def test_which_hook_comes_first(record, hook):
    fleet = a_fleet(drain="drain", ready="ready", restart_if="ask")
    change = decide(record, a_situation(fleet=fleet))
    assert change.hook is hook
    assert change.call is None


@cases(
    "record, restarts",
    {
        "an eviction is not counted": (EVICTED, ()),
        "any other restart is": (an_off_record(), (NOW,)),
    },
)
def test_which_restarts_are_counted(record, restarts):
    change = decide(record, a_situation(fleet=a_fleet(restart="always")))
    assert change.call is Action.START
    assert change.record.restarts == restarts


@cases(
    "retry_after, retry_at", {"our own delay ends": (None, 0), "the cloud's stands": (60, NOW + 60)}
)
def test_a_new_run_retries_at_once(retry_after, retry_at):
    failure = a_failure(ErrorKind.THROTTLED, retry_after=retry_after)
    repair = a_repair(failure=failure, retry_at=NOW + 60)
    record = clear_retry_delays(
        a_record(repair=repair, refusal=Refusal(failure, 1, NOW + 60))
    ).record
    assert record.repair.retry_at == retry_at
    assert record.refusal.retry_at == retry_at
