"""What a machine needs, against docs/verdicts.md and docs/safety.md."""

from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import Outage, Parking
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Remedy, RepairEnding
from fleetwatch.policy import plan
from tests.policy.builders import (
    HOUR,
    NOW,
    a_fleet,
    a_machine,
    a_record,
    an_attempt,
    an_off_record,
    an_order,
    cases,
    events_of,
)

REBOOT_ONLY = a_machine(can=frozenset({Action.REBOOT}))
SPOT = a_machine(power=Power.STOPPED, spot=True)
RESTING = Parking(NOW + HOUR)
THREE_REPAIRS = (an_attempt(),) * 3


def after_reboot(code, ago=HOUR, ending=RepairEnding.SUCCEEDED, **fields):
    return a_record(code, attempts=(an_attempt(Remedy.REBOOT, code, ending, ago=ago),), **fields)


@cases(
    "record, remedy",
    {
        "nothing if healthy": (a_record(), None),
        "nothing for a warning": (a_record("xid.94"), None),
        "nothing if unknown": (a_record("ssh.unreachable"), None),
        "nothing if its power is unknown": (
            a_record("xid.79", machine=a_machine(power=Power.UNKNOWN)),
            None,
        ),
        "a move": (a_record("xid.79"), "move"),
        "a reboot": (a_record("xid.119"), "reboot"),
        "the urgent fault comes before the worse": (
            a_record("ecc.unrepaired", "xid.119"),
            "reboot",
        ),
        "a move if it recurs within 6 hours": (after_reboot("xid.119"), "move"),
        "a reboot if it recurs later": (after_reboot("xid.119", ago=6 * HOUR), "reboot"),
        "a cancelled reboot was no try": (
            after_reboot("xid.119", ending=RepairEnding.CANCELLED),
            "reboot",
        ),
        "no move for a cause on the disk": (after_reboot("driver.mismatch"), "reboot"),
        "no move for a silent boot": (after_reboot("ssh.never_up"), "reboot"),
        "no move if it has never answered": (
            after_reboot("ssh.impaired", booted_at=None),
            "reboot",
        ),
        "a redeploy if the same card came back": (
            a_record("xid.79", attempts=(an_attempt(same_hardware=True),)),
            "redeploy",
        ),
        "with no move allowed, a reboot if a reset helps": (
            a_record("xid.48", machine=REBOOT_ONLY),
            "reboot",
        ),
        "but not if only another host helps": (a_record("xid.79", machine=REBOOT_ONLY), "move"),
        "and not twice": (
            after_reboot("xid.48", ending=RepairEnding.FAILED, machine=REBOOT_ONLY),
            "move",
        ),
        "parked with bad hardware, it rests off": (a_record("xid.79", parking=RESTING), "park"),
        "a job's log is no hardware evidence": (a_record("job.ecc", parking=RESTING), "move"),
        "nor is one stopped that cannot be": (
            a_record("xid.48", machine=REBOOT_ONLY, parking=RESTING),
            "reboot",
        ),
        "after its rest, one more try": (a_record("xid.79", parking=Parking(NOW)), "move"),
        "what we stopped is started": (an_off_record(ours_until=NOW), "resume"),
        "a person's stop that we undid is redone": (a_record(undone_stop="stopped by ann"), "down"),
        "and then it stays off": (
            an_off_record(StopCause.EVICTED, undone_stop="stopped by ann"),
            None,
        ),
    },
)
def test_which_remedy_a_machine_needs(record, remedy):
    need = plan.find_need(record, a_fleet(), NOW)
    assert (need and need.remedy) == remedy


@cases(
    "record, settings",
    {
        "evicted": (an_off_record(StopCause.EVICTED), {"evicted", "spot", "always"}),
        "spot, and seen to go off for no known cause": (
            an_off_record(machine=SPOT),
            {"spot", "always"},
        ),
        "spot, but found off": (
            an_off_record(machine=SPOT, outage=Outage(NOW, witnessed=False)),
            {"always"},
        ),
        "spot, but stopped by a person": (
            an_off_record(StopCause.REQUESTED, machine=SPOT),
            {"always"},
        ),
        "not spot": (an_off_record(), {"always"}),
        "ordered down": (an_off_record(StopCause.EVICTED, down=True), set()),
        "owed a start": (an_off_record(ours_until=NOW), {"never", "evicted", "spot", "always"}),
    },
)
def test_which_restart_settings_start_a_machine(record, settings):
    every = ("never", "evicted", "spot", "always")
    assert {
        name for name in every if plan.find_need(record, a_fleet(restart=name), NOW)
    } == settings


@cases(
    "allow_replace, owner, remedy",
    {
        "not without consent": (False, "the group", None),
        "not without a successor": (True, "", None),
        "with both": (True, "the group", Remedy.REPLACE),
    },
)
def test_when_a_machine_may_be_replaced(allow_replace, owner, remedy):
    machine = replace(REBOOT_ONLY, can_at_a_loss=frozenset({Action.REPLACE}), owner=owner)
    assert plan.remedy_to_leave_host(machine, a_fleet(allow_replace=allow_replace)) is remedy


TRIED = Parking(NOW, tried=True)


@cases(
    "record, rest",
    {
        "not after 2 repairs": (a_record("xid.79", attempts=THREE_REPAIRS[:2]), None),
        "for an hour after 3": (a_record("xid.79", attempts=THREE_REPAIRS), HOUR),
        "not for repairs over 6 hours ago": (
            a_record("xid.79", attempts=(an_attempt(ago=6 * HOUR),) * 3),
            None,
        ),
        "not if the third worked": (a_record(attempts=THREE_REPAIRS), None),
        "not while its work survives the fault": (
            a_record("ecc.unrepaired", attempts=THREE_REPAIRS),
            None,
        ),
        "twice as long after one more try": (
            a_record("xid.79", parking=TRIED, times_parked=1),
            2 * HOUR,
        ),
        "for 24 hours at most": (a_record("xid.79", parking=TRIED, times_parked=9), 24 * HOUR),
        "no longer, once it is fit for work": (a_record(parking=RESTING), None),
    },
)
def test_when_a_machine_is_parked(record, rest):
    parking = plan.review_parking(Change(record), a_fleet(), NOW).record.parking
    assert (parking and parking.until - NOW) == rest


UP, DOWN, MOVE = (an_order(kind) for kind in (OrderKind.UP, OrderKind.DOWN, OrderKind.MOVE))
FOR_SILENCE = an_order(OrderKind.REBOOT, for_silence=True)


@cases(
    "record, order, events",
    {
        "up, and it runs": (a_record(), UP, ["order.done"]),
        "up, and it is off": (an_off_record(), UP, []),
        "down, and it is off": (an_off_record(), DOWN, ["order.done"]),
        "down, and it is halted but still billed": (
            an_off_record(machine=a_machine(power=Power.HALTED)),
            DOWN,
            [],
        ),
        "down, but its cloud will restart it": (
            an_off_record(StopCause.EVICTED, machine=replace(SPOT, can=frozenset())),
            DOWN,
            [],
        ),
        "a move of what is off": (an_off_record(), MOVE, ["order.failed"]),
        "a reboot for silence, and it answers": (a_record(), FOR_SILENCE, ["order.failed"]),
        "a reboot for silence, and it is silent": (a_record("ssh.unreachable"), FOR_SILENCE, []),
    },
)
def test_which_orders_end_without_a_call(record, order, events):
    change = plan.settle_order(plan.accept_order(record, order), order, a_fleet())
    assert events_of(change) == events


def test_the_end_of_an_order_leaves_a_later_one_standing():
    change = plan.complete_order(plan.accept_order(a_record(), DOWN), MOVE, "moved")
    assert change.record.order == DOWN
