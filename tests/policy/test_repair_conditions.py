"""The conditions of the repair table, against "A repair's steps" in docs/safety.md."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine import StopCause, StopRecord
from fleetwatch.model.machine_record import Parking
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import OVERDUE, CallState, Remedy, RepairStep
from fleetwatch.policy import repair_conditions
from fleetwatch.policy.repair_conditions import CallAnswer, RepairFacts
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_finding,
    a_fleet,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    an_order,
    cases,
)

STOP, START, VERIFY = RepairStep.STOP, RepairStep.START, RepairStep.VERIFY
MILD, REBOOT = a_need(code="ecc.unrepaired"), a_need(Remedy.REBOOT, "xid.119")


def facts(repair, record=None, **situation):
    record = replace(record or a_record("xid.79"), repair=repair)
    return RepairFacts(record, repair, a_situation(**situation), CallAnswer())


@cases(
    "repair, kind, expected",
    {
        "any order, before the first call": (a_repair(), OrderKind.REBOOT, True),
        "none while a call is on its way": (
            a_repair(step=STOP, call=CallState.SENT, tries=1),
            OrderKind.DOWN,
            False,
        ),
        "only down, while a start is owed": (a_repair(step=START), OrderKind.DOWN, True),
        "no other, while a start is owed": (a_repair(step=START), OrderKind.REBOOT, False),
        "not its own order": (
            a_repair(a_need(order=an_order(OrderKind.MOVE))),
            OrderKind.MOVE,
            False,
        ),
    },
)
def test_which_order_overrules_a_repair(repair, kind, expected):
    assert facts(repair, a_record(order=an_order(kind))).is_overruled() is expected


@cases(
    "repair, code, expected",
    {
        "an urgent fault, during a mild one's repair": (a_repair(MILD), "xid.119", True),
        "another mild fault is not": (a_repair(MILD), "ecc.remap_failed", False),
        "one that needs a move, during a reboot": (
            a_repair(REBOOT, spoiled_work=True),
            "xid.79",
            True,
        ),
        "one that the move mends too is not": (a_repair(spoiled_work=True), "xid.48", False),
    },
)
def test_what_is_a_worse_fault(repair, code, expected):
    assert facts(repair, a_record(code)).has_worse_fault() is expected


@cases(
    "repair, record, expected",
    {
        "the fault still shows": (a_repair(), a_record("xid.79"), False),
        "it no longer shows": (a_repair(), a_record(), True),
        "a drain may have just hidden it": (a_repair(step=STOP, step_began=NOW), a_record(), False),
        "it is now a mere warning": (
            a_repair(step=STOP, step_began=NOW),
            a_record(a_finding("xid.79", Verdict.WARN)),
            True,
        ),
        "an order needs no fault": (
            a_repair(a_need(order=an_order(OrderKind.MOVE))),
            a_record(),
            False,
        ),
    },
)
def test_whether_the_reason_for_a_repair_is_gone(repair, record, expected):
    assert facts(repair, record).fault_is_gone() is expected


@cases(
    "step, command_timeout, minutes",
    {
        "a stop": (STOP, "10m", 10),
        "a start": (START, "2h", 30),
        "a reboot": (RepairStep.REBOOT, "10m", 30),
        "a reboot by a slow command": (RepairStep.REBOOT, "2h", 120),
    },
)
def test_the_deadline_of_a_call(step, command_timeout, minutes):
    repair, fleet = a_repair(step=step, called_at=NOW), a_fleet(command_timeout=command_timeout)
    assert not facts(repair, fleet=fleet, now=NOW + minutes * MINUTE).call_is_overdue()
    assert facts(repair, fleet=fleet, now=NOW + (minutes + 1) * MINUTE).call_is_overdue()


@cases(
    "seconds, token, expected",
    {
        "not within 20 s": (20, None, False),
        "after 20 s": (21, None, True),
        "not while the cloud is still at it": (300, "token", False),
    },
)
def test_when_a_call_had_no_effect(seconds, token, expected):
    repair = a_repair(step=STOP, called_at=NOW - seconds, token=token)
    assert facts(repair).had_no_effect() is expected


@cases(
    "minutes, record, fresh, expected",
    {
        "not within the time for a boot": (5, a_record(), True, False),
        "after it": (6, a_record(), True, True),
        "not without a fresh probe": (6, a_record(), False, False),
        "not while nvidia-smi is merely slow": (6, a_record("smi.timeout"), True, False),
    },
)
def test_when_a_new_boot_is_overdue(minutes, record, fresh, expected):
    repair = a_repair(step=VERIFY, step_began=NOW - minutes * MINUTE)
    assert facts(repair, record, fresh=fresh).boot_is_overdue() is expected


@cases(
    "restarts, parking, expected",
    {
        "not after 2 starts": (1, None, False),
        "after 3": (2, None, True),
        "after 1, if parked": (0, Parking(NOW), True),
    },
)
def test_when_a_machine_will_not_stay_on(restarts, parking, expected):
    repair = a_repair(step=VERIFY, tries=1, restarts=restarts)
    assert facts(repair, an_off_record(parking=parking)).keeps_going_off() is expected


@cases(
    "actor, logged_at, expected",
    {
        "a person's, since the repair began": (Actor.PERSON, NOW, True),
        "a person's, from before it": (Actor.PERSON, NOW - HOUR, False),
        "our own": (Actor.FLEETWATCH, NOW + HOUR, False),
        "the guest's own": (Actor.GUEST, NOW + HOUR, False),
        "nameless, and close to ours": (Actor.UNKNOWN, NOW + MINUTE, False),
        "nameless, and long after ours": (Actor.UNKNOWN, NOW + HOUR, True),
        "undated": (Actor.PERSON, None, False),
    },
)
def test_which_stop_is_a_persons(actor, logged_at, expected):
    stop = StopRecord(StopCause.REQUESTED, "stopped", logged_at, actor)
    assert repair_conditions.is_stop_by_person(stop, a_repair(step=START)) is expected


@cases(
    "repair, expected",
    {
        "not at first": (a_repair(step=STOP), False),
        "not after an error": (a_repair(step=STOP, failure=a_failure(ErrorKind.UNCERTAIN)), False),
        "once it is overdue": (
            a_repair(step=STOP, failure=a_failure(ErrorKind.UNCERTAIN, OVERDUE)),
            True,
        ),
    },
)
def test_when_a_stop_is_forced(repair, expected):
    assert repair_conditions.is_stop_forced(a_record(repair=repair)) is expected
