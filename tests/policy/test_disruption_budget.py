"""The repair limit, against "Bounded harm" in docs/safety.md."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import IdleWait, Parking, PendingReady, UsageSample
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Block, BlockCode, Remedy, RepairEnding, RepairStep
from fleetwatch.policy import disruption_budget
from tests.policy.builders import (
    BOOT,
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_finding,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_attempt,
    an_off_record,
    an_order,
    cases,
    counts_of,
)

NO_CAPACITY = a_failure(ErrorKind.CAPACITY)
DRAINED = PendingReady(drained=True, drained_boot=BOOT)
PARKED = Parking(NOW + HOUR)
FAILED = (an_attempt(),)
FAILED_WHILE_WORKING = (an_attempt(could_work=True),)
CANNOT = Block(BlockCode.CANNOT, "")
URGENT = a_need()
MILD = a_need(code="ecc.unrepaired")
ORDERED = a_need(code="ordered", order=an_order(OrderKind.MOVE))


def starting(need=URGENT, failure=None, **fields):
    return an_off_record(repair=a_repair(need, RepairStep.START, failure=failure), **fields)


@cases(
    "machines, limit",
    {
        "at least one": (1, 1),
        "one in a fleet under 10": (9, 1),
        "a fifth": (10, 2),
        "rounded down": (44, 8),
    },
)
def test_the_limit(machines, limit):
    assert disruption_budget.repair_limit(counts_of(healthy=machines), a_fleet()) == limit


@cases(
    "other, limit",
    {
        "one that is off and staying off does not count": (an_off_record(), 1),
        "one that has left does not count": (a_record(departed=True), 1),
        "one that we are starting counts": (starting(), 2),
        "one that we owe a start counts": (an_off_record(ours_until=NOW), 2),
    },
)
def test_which_machines_the_share_is_of(other, limit):
    assert disruption_budget.repair_limit(counts_of(other, healthy=9), a_fleet()) == limit


@cases(
    "record",
    {
        "under repair": a_record("xid.79", repair=a_repair()),
        "waiting for capacity": starting(failure=NO_CAPACITY),
        "owed a start": an_off_record(ours_until=NOW),
        "started as we owed, and not yet verified": a_record(
            repair=a_repair(a_need(Remedy.RESUME), RepairStep.VERIFY)
        ),
        "waiting for its ready hook": a_record(unready=DRAINED),
        "parked with its fault": a_record("xid.79", parking=PARKED),
        "parked and switched off": an_off_record(parking=replace(PARKED, off=True)),
        "silent since a failed repair": a_record("ssh.unreachable", attempts=FAILED),
        "refusing our login since a failed repair": a_record("ssh.login_refused", attempts=FAILED),
    },
)
def test_what_is_out_of_work(record):
    assert disruption_budget.is_out_of_work(record)


@cases(
    "record",
    {
        "healthy": a_record(),
        "faulty, but untouched by us": a_record("xid.79"),
        "silent, but untouched by us": a_record("ssh.unreachable"),
        "evicted": an_off_record(StopCause.EVICTED),
        "being restarted after an eviction": starting(a_need(Remedy.START, "evicted")),
        "drained ahead of an eviction": a_record(unready=replace(DRAINED, for_notice=True)),
        "drained to go down": a_record(unready=DRAINED, repair=a_repair(a_need(Remedy.DOWN))),
        "parked, but at work": a_record("ecc.unrepaired", parking=PARKED, busy=True),
        "parked, but fit for work": a_record(parking=PARKED),
        "parked, but stopped by another": an_off_record(StopCause.REQUESTED, parking=PARKED),
        "not drained, and judged after a failed repair": a_record("xid.79", attempts=FAILED),
        "silent, but fit at some time since": a_record(
            "ssh.unreachable", attempts=FAILED, well_until=NOW
        ),
        "silent after a repair that worked": a_record(
            "ssh.unreachable", attempts=(an_attempt(ending=RepairEnding.SUCCEEDED),)
        ),
        "it has never answered": a_record("ssh.unreachable", attempts=FAILED, booted_at=None),
    },
)
def test_what_is_not_out_of_work(record):
    assert not disruption_budget.is_out_of_work(record)


@cases(
    "record, is_set_aside",
    {
        "could not work, and is parked": (
            a_record("xid.79", parking=PARKED, attempts=FAILED),
            True,
        ),
        "could not work, and is beyond our repair": (
            a_record("xid.79", unready=DRAINED, block=CANNOT),
            True,
        ),
        "could not work, and is now unknown": (a_record("smi.failed", attempts=FAILED), True),
        "worked until we touched it, and is parked": (
            a_record("xid.79", parking=PARKED, attempts=FAILED_WHILE_WORKING),
            False,
        ),
        "worked until we touched it, and is unknown": (
            a_record("smi.failed", attempts=FAILED_WHILE_WORKING),
            False,
        ),
        "worked before an earlier try": (
            a_record("smi.failed", attempts=FAILED_WHILE_WORKING + FAILED),
            False,
        ),
        "parked with a mild fault": (a_record("ecc.unrepaired", parking=PARKED), False),
        "beyond our repair, with a mild fault": (
            a_record("ecc.unrepaired", unready=DRAINED, block=CANNOT),
            False,
        ),
        "unknown only because it is booting": (
            a_record("smi.failed", attempts=FAILED, booting_since=NOW),
            False,
        ),
        "unknown, and never repaired": (a_record("smi.failed", unready=DRAINED), False),
    },
)
def test_which_of_those_out_of_work_are_set_aside(record, is_set_aside):
    categories = disruption_budget.budget_categories(record)
    assert disruption_budget.OUT_OF_WORK in categories
    assert (disruption_budget.SET_ASIDE in categories) is is_set_aside


# The table of docs/safety.md, in a fleet whose limit is one.
OTHERS = {
    "urgent repair": starting(),
    "urgent repair with no capacity": starting(failure=NO_CAPACITY),
    "urgent repair on hold": starting(block=Block(BlockCode.HOLD, "")),
    "idle repair": starting(MILD),
    "awaiting ready": a_record(unready=DRAINED),
    "set aside": a_record("xid.79", parking=PARKED, attempts=FAILED),
    "evicted": an_off_record(StopCause.EVICTED),
}
ALL_OUT = OTHERS.keys() - {"evicted"}
COMING_BACK = ALL_OUT - {"set aside"}
USERS_CHECK = a_finding("check.disk", Verdict.MOVE)
COMPUTES_NOTHING = IdleWait(0, samples=(UsageSample(NOW - 10 * MINUTE, 1), UsageSample(NOW, 1)))


@cases(
    "record, need, held_up_by",
    {
        "a first-hand urgent fault": (a_record("xid.79"), URGENT, {"urgent repair"}),
        "an order": (a_record(), ORDERED, COMING_BACK),
        "silence": (a_record("ssh.never_up"), a_need(Remedy.REBOOT, "ssh.never_up"), COMING_BACK),
        "a card that computes nothing": (
            a_record("ecc.unrepaired", busy=True, idle_wait=COMPUTES_NOTHING),
            MILD,
            COMING_BACK,
        ),
        "the user's own check": (
            a_record(USERS_CHECK),
            a_need(code="check.disk", urgency=Urgency.NOW),
            COMING_BACK - {"idle repair"},
        ),
        "a mild fault": (a_record("ecc.unrepaired"), MILD, ALL_OUT),
        "a line in a job's log": (a_record("job.ecc"), a_need(code="job.ecc"), ALL_OUT),
        "a machine that is out already": (
            a_record("ecc.unrepaired", unready=DRAINED),
            MILD,
            COMING_BACK - {"awaiting ready"},
        ),
        "a restart is outside the limit": (an_off_record(), a_need(Remedy.START, "evicted"), set()),
        "down is outside the limit": (a_record(), replace(ORDERED, remedy=Remedy.DOWN), set()),
    },
)
def test_what_holds_up_a_repair(record, need, held_up_by):
    def is_blocked(other):
        situation = a_situation(counts=counts_of(record, other, healthy=3))
        return disruption_budget.check_limit(record, need, situation) is not None

    assert {name for name, other in OTHERS.items() if is_blocked(other)} == held_up_by


def test_repairs_are_allowed_up_to_the_limit_and_no_further():
    record = a_record("xid.79")
    one_out = a_situation(counts=counts_of(record, starting(), healthy=8))
    two_out = a_situation(counts=counts_of(record, starting(), starting(), healthy=7))
    assert disruption_budget.check_limit(record, URGENT, one_out) is None
    assert disruption_budget.check_limit(record, URGENT, two_out).code is BlockCode.LIMIT


@cases(
    "code, need, failed_starts, is_blocked",
    {
        "a mild fault waits": ("ecc.unrepaired", MILD, {"a10": NOW - 14 * MINUTE}, True),
        "for 15 minutes only": ("ecc.unrepaired", MILD, {"a10": NOW - 15 * MINUTE}, False),
        "another size says nothing": ("ecc.unrepaired", MILD, {"h100": NOW}, False),
        "an unknown size may be this one": ("ecc.unrepaired", MILD, {"": NOW}, True),
        "one that cannot work has nothing to lose": ("xid.79", URGENT, {"a10": NOW}, False),
        "a reboot keeps its host": ("xid.63", a_need(Remedy.REBOOT, "xid.63"), {"a10": NOW}, False),
        "a move for what a reboot mends waits": (
            "xid.119",
            a_need(code="xid.119"),
            {"a10": NOW},
            True,
        ),
        "an order goes ahead": ("xid.119", ORDERED, {"a10": NOW}, False),
    },
)
def test_after_a_failed_start(code, need, failed_starts, is_blocked):
    record = a_record(code, machine=a_machine(size="a10"))
    situation = a_situation(state=FleetRecord(failed_starts=failed_starts))
    block = disruption_budget.check_capacity(record, need, situation)
    assert (block is not None) is is_blocked


@cases(
    "kind, is_noted",
    {
        "no capacity": (ErrorKind.CAPACITY, True),
        "no quota": (ErrorKind.QUOTA, True),
        "no rights": (ErrorKind.DENIED, True),
        "throttling passes": (ErrorKind.THROTTLED, False),
        "a wrong state passes": (ErrorKind.WRONG_STATE, False),
    },
)
def test_which_failed_starts_are_noted(kind, is_noted):
    record = starting(failure=a_failure(kind), machine=a_machine(power=Power.STOPPED, size="a10"))
    categories = disruption_budget.budget_categories(record)
    state = disruption_budget.with_failed_starts(FleetRecord(), categories, NOW)
    assert state.failed_starts == ({"a10": NOW} if is_noted else {})
