"""The repair's table, directly, over every step, call and power."""

import re
import runpy
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.events import Change
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.machine import POWER_ACTIONS, Machine, Power, StopCause, StopRecord
from fleetwatch.model.machine_record import IdleWait, MachineRecord, Outage
from fleetwatch.model.repair import STEPS, CallState, Need, Remedy, Repair, RepairStep
from fleetwatch.policy import plan
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.repair import TRANSITIONS, Trigger
from fleetwatch.policy.repair_conditions import CallAnswer
from fleetwatch.policy.retries import RETRY_LIMITS
from fleetwatch.policy.situation import Situation
from tests.policy.builders import (
    HOUR,
    NOW,
    a_failure,
    a_fleet,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    cases,
)

ROOT = Path(__file__).parents[2]
BEGAN = 1000
FLEET = a_fleet(drain="x", restart="always")
FAULT = Finding("xid.79", Verdict.MOVE, "lost", urgency=Urgency.NOW)
OFF = (Power.STOPPED, Power.HALTED)
STATES = [
    (remedy, step, call, power)
    for remedy, call, power in product(Remedy, CallState, Power)
    for step in STEPS[remedy]
    if power is not Power.GONE  # the record departs
]


def record_in(remedy, step, call, power, **fields):
    machine = Machine(
        "id", "vm", "azure", "/subscriptions/s/vm", power, scope="rg", can=POWER_ACTIONS
    )
    fields = {
        "codes": ("xid.79",),
        "spoiled_work": True,
        "call": call,
        "called_at": BEGAN,
        "tries": int(call is not CallState.NONE),
    } | fields
    repair = Repair(Need(remedy, "xid.79", "lost"), BEGAN, "boot", (), step, BEGAN, **fields)
    findings = (FAULT,) if power is Power.RUNNING else None
    return MachineRecord("tiles", machine, boot_id="boot", findings=findings, repair=repair)


def at(seconds):
    return Situation(FLEET, BEGAN + seconds, fresh=True)


def shown(change):
    """The state that it is in, or how it ended."""
    repair = change.record.repair
    if repair is None:
        return change.events[-1].event.partition(".")[2] if change.events else "done"
    return f"{repair.step}/{repair.call}"


# A move, 30 seconds after its step's first call. The columns are POWERS; a dot is no change.
POWERS = (Power.RUNNING, Power.STOPPING, Power.STOPPED, Power.HALTED, Power.STARTING, Power.UNKNOWN)
MOVE = """
drain/none       .                cancelled  cancelled    cancelled    .          .
drain/sent       .                cancelled  cancelled    cancelled    .          .
drain/accepted   stop/none        cancelled  cancelled    cancelled    stop/none  stop/none
stop/none        .                cancelled  cancelled    cancelled    .          .
stop/sent        stop/none        .          start/none   stop/none    .          .
stop/accepted    stop/none        .          start/none   stop/none    .          .
start/none       verify/none      .          .            .            .          .
start/sent       verify/sent      .          start/none   start/none   .          .
start/accepted   verify/accepted  .          start/none   start/none   .          .
verify/none      .                .          start/none   .            .          .
verify/sent      .                .          start/none   .            .          .
verify/accepted  .                .          start/none   .            .          .
"""


@pytest.mark.parametrize("row", MOVE.strip().splitlines(), ids=lambda row: row.split()[0])
def test_a_move_goes_by_the_power_state(row):
    state, *cells = row.split()
    step, call = state.split("/")
    records = (record_in(Remedy.MOVE, RepairStep(step), CallState(call), power) for power in POWERS)
    found = [shown(repairs.advance(Change(record), at(30))) for record in records]
    assert found == [state if cell == "." else cell for cell in cells]


@pytest.mark.parametrize("seconds", [0, 30, 15 * 60, 2 * HOUR])
@pytest.mark.parametrize("tries", [{}, {"tries": 9}, {"restarts": 9}])
def test_no_transition_forgets_a_machine_that_we_stopped(seconds, tries):
    for remedy, step, call, power in STATES:
        record = record_in(remedy, step, call, power, **tries)
        stopped_by_us = record.owed_start or (remedy, step) == (Remedy.MOVE, RepairStep.VERIFY)
        if stopped_by_us and power in OFF:
            after = repairs.advance(Change(record), at(seconds)).record
            assert after.repair or after.owed_start, (remedy, step, call, power)


def test_every_call_has_a_deadline():
    for remedy, step, call, power in STATES:
        if step.action and call is not CallState.NONE:
            record = record_in(remedy, step, call, power, token="still running")
            after = repairs.advance(Change(record), at(2 * HOUR))
            assert shown(after) != f"{step}/{call}", (remedy, power)


def test_a_long_command_is_not_verified_while_it_runs():
    record = record_in(
        Remedy.REDEPLOY, RepairStep.REDEPLOY, CallState.ACCEPTED, Power.RUNNING, token="runs"
    )
    patient = replace(at(HOUR), fleet=a_fleet(command_timeout="2h"))
    assert shown(repairs.advance(Change(record), patient)) == "redeploy/accepted"


def test_a_call_is_due_only_in_the_power_states_that_it_is_for():
    due = {
        (step, power)
        for remedy, step, call, power in STATES
        if step.action and repairs.is_due(record_in(remedy, step, call, power), at(30))
    }
    assert due == {
        *product(
            [RepairStep.STOP, RepairStep.REBOOT, RepairStep.REDEPLOY, RepairStep.REPLACE],
            [Power.RUNNING],
        ),
        *product([RepairStep.STOP], [Power.HALTED, Power.STOPPING]),
        *product([RepairStep.START], OFF),
    }


def test_no_call_is_due_while_another_may_be_on_its_way():
    for remedy, step, call, power in STATES:
        if step.action and call is not CallState.NONE:
            assert not repairs.is_due(record_in(remedy, step, call, power), at(2 * HOUR))


@pytest.mark.parametrize(
    "answer",
    [
        CallAnswer(),
        CallAnswer("never ends"),
        CallAnswer(failure=CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")),
        CallAnswer(failure=CloudFailure(ErrorKind.QUOTA, "Quota", "none left")),
    ],
)
def test_calls_stay_within_their_limits_on_a_machine_that_never_changes(answer):
    for remedy, step, call, power in STATES:
        if call is not CallState.NONE or not step.action:
            continue
        change, made = Change(record_in(remedy, step, call, power)), dict.fromkeys(RepairStep, 0)
        for seconds in range(0, 3 * HOUR, 30):
            record = repairs.advance(change, at(seconds)).record
            if record.repair is None:
                break
            if repairs.is_due(record, at(seconds)):
                made[record.repair.step] += 1
                record = repairs.fire(Change(record), Trigger.ALLOWED, at(seconds)).record
                record = repairs.after_call(record, answer, at(seconds)).record
            change = Change(record)
        for called, limit in RETRY_LIMITS.items():
            later = 3 * HOUR / limit.then_every if limit.then_every else 0
            assert made[called] <= limit.tries + later, (remedy, step, power, called)


def test_the_only_way_back_is_from_verify_to_start():
    order = list(RepairStep)
    back = [
        (step, row)
        for row in TRANSITIONS
        for step in row.steps
        if isinstance(row.to, RepairStep) and order.index(row.to) <= order.index(step)
    ]
    assert [(step, row.to) for step, row in back] == [(RepairStep.VERIFY, RepairStep.START)]


def test_a_machine_that_keeps_going_off_gets_three_starts_and_is_still_owed_one():
    change, starts = (
        Change(record_in(Remedy.MOVE, RepairStep.START, CallState.ACCEPTED, Power.RUNNING)),
        0,
    )
    while change.record.repair and starts < 10:
        starts += 1
        for power in (Power.RUNNING, Power.STOPPED):
            change = change.set(machine=replace(change.record.machine, power=power))
            change = repairs.advance(change, at(0))
    assert starts == 3
    assert change.record.owed_start


def test_nothing_else_writes_a_repair():
    writes = re.compile(r"\bset\([^()]*\brepair=|\bRepair\(|replace\([\w.]*repair,")
    files = (ROOT / "fleetwatch").rglob("*.py")
    writers = [str(path.relative_to(ROOT)) for path in files if writes.search(path.read_text())]
    assert writers == ["fleetwatch/policy/repair.py"]


def test_the_manuals_diagram_is_drawn_from_the_table():
    diagram = runpy.run_path(str(ROOT / "docs" / "draw_repair.py"))["diagram"]()
    assert diagram in (ROOT / "docs" / "safety.md").read_text()


MILD = a_need(code="ecc.unrepaired")
UNDOING = a_need(Remedy.DOWN, plan.UNDONE_STOP)
PERSONS_STOP = Outage(NOW, True, StopRecord(StopCause.REQUESTED, "by ann", NOW, Actor.PERSON))
VERIFYING = a_repair(step=RepairStep.VERIFY, call=CallState.ACCEPTED, tries=1)
REDEPLOYED = replace(VERIFYING, need=a_need(Remedy.REDEPLOY))
STOP_SENT = a_repair(step=RepairStep.STOP, call=CallState.SENT, called_at=NOW, tries=1)
RESTARTING = a_repair(a_need(Remedy.START, "evicted"))


@cases(
    "record, repair, expected, is_start_owed",
    {
        "the fault has gone before any call": (a_record(), a_repair(), "cancelled", False),
        "it has rebooted before any call": (
            a_record("xid.79", boot_id="next"),
            a_repair(spoiled_work=True),
            "cancelled",
            False,
        ),
        "work has begun before any call": (
            a_record("ecc.unrepaired", idle_wait=IdleWait(NOW)),
            a_repair(MILD),
            "cancelled",
            False,
        ),
        "the person no longer wants it off": (a_record(), a_repair(UNDOING), "cancelled", False),
        "a second boot is not stopped": (
            a_record("xid.79", boot_id="next"),
            STOP_SENT,
            "cancelled",
            False,
        ),
        "a person's stop ends an owed start": (
            an_off_record(outage=PERSONS_STOP),
            a_repair(step=RepairStep.START),
            "cancelled",
            False,
        ),
        "and a restart on a guess": (
            an_off_record(outage=PERSONS_STOP),
            RESTARTING,
            "cancelled",
            False,
        ),
        "a person's stop during verify is not undone": (
            an_off_record(outage=PERSONS_STOP),
            VERIFYING,
            "cancelled",
            False,
        ),
        "a redeploy that left it off": (an_off_record(), REDEPLOYED, "failed", True),
        "the old boot proves nothing": (a_record(), VERIFYING, "verify/accepted", False),
        "nor does an unknown verdict": (
            a_record("smi.failed", boot_id="next"),
            VERIFYING,
            "verify/accepted",
            False,
        ),
        "a new boot that is fit for work": (
            a_record(boot_id="next"),
            VERIFYING,
            "succeeded",
            False,
        ),
        "a new boot that is faulty": (
            a_record("xid.79", boot_id="next"),
            VERIFYING,
            "failed",
            False,
        ),
    },
)
def test_how_a_repair_ends(record, repair, expected, is_start_owed):
    change = repairs.advance(Change(replace(record, repair=repair)), a_situation())
    assert shown(change) == expected
    assert change.record.owed_start is is_start_owed


@cases(
    "step, kind, expected",
    {
        "a refused stop is dropped": (RepairStep.STOP, ErrorKind.DENIED, None),
        "an unanswered stop may have arrived": (
            RepairStep.STOP,
            ErrorKind.UNCERTAIN,
            CallState.SENT,
        ),
        "a refused start is never dropped": (RepairStep.START, ErrorKind.DENIED, CallState.NONE),
    },
)
def test_a_first_call_that_fails(step, kind, expected):
    record = a_record("xid.79", repair=replace(STOP_SENT, step=step))
    change = repairs.after_call(record, CallAnswer(failure=a_failure(kind)), a_situation())
    assert (change.record.repair and change.record.repair.call) is expected


@cases(
    "operation, call, token",
    {
        "still running": (Operation(OperationProgress.RUNNING), CallState.ACCEPTED, "token"),
        "done": (Operation(OperationProgress.SUCCEEDED), CallState.ACCEPTED, None),
        "forgotten, so the power state decides": (
            Operation(OperationProgress.FORGOTTEN),
            CallState.ACCEPTED,
            None,
        ),
        "failed, so it is made again": (
            Operation(OperationProgress.FAILED, a_failure(ErrorKind.CAPACITY)),
            CallState.NONE,
            None,
        ),
    },
)
def test_a_poll_of_an_accepted_call(operation, call, token):
    record = a_record(repair=replace(STOP_SENT, call=CallState.ACCEPTED, token="token"))
    repair = repairs.after_poll(record, operation, a_situation(), jitter=0).record.repair
    assert repair.call is call
    assert repair.token == token
