"""When the user's hooks run, against docs/hooks.md."""

from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine_record import PendingReady, RestartCheck
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import Block, BlockCode, CallState, Remedy
from fleetwatch.policy import hooks
from tests.policy.builders import (
    BOOT,
    HOUR,
    NOW,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    an_order,
    cases,
    events_of,
)

FLEET = a_fleet(drain="drain", ready="ready", restart_if="ask")
FREE = a_situation(fleet=FLEET)
OBSERVING = a_situation(fleet=a_fleet(drain="drain", ready="ready", mode="observe"))
HELD = a_situation(fleet=FLEET, holds=[Hold("tiles", None, "ann")])
OVERLAPPING = a_situation(fleet=FLEET, other_fleets=[a_fleet(name="twin")])
WINDOWS = a_machine(is_windows=True)
DRAINED = PendingReady(drained=True, drained_boot=BOOT)
WORKED, FAILED = HookResult(0, "exited 0"), HookResult(1, "exited 1")


def waiting(*codes, **fields):
    return a_record(*codes, block=Block(BlockCode.LIMIT, ""), **fields)


@cases(
    "record, situation, hook",
    {
        "a fault that spoils work": (waiting("xid.79"), FREE, Hook.DRAIN),
        "once more, if the first drain failed": (
            waiting("xid.79", unready=replace(DRAINED, drains_left=1)),
            FREE,
            Hook.DRAIN,
        ),
        "again in a new boot": (
            waiting("xid.79", unready=DRAINED, boot_id="next"),
            FREE,
            Hook.DRAIN,
        ),
        "not if it is drained": (waiting("xid.79", unready=DRAINED), FREE, None),
        "not a fault that work survives": (waiting("ecc.unrepaired"), FREE, None),
        "not on the word of a job's log": (waiting("job.ecc"), FREE, None),
        "not if it is silent": (waiting("xid.79", "ssh.unreachable"), FREE, None),
        "not on Windows": (waiting("xid.79", machine=WINDOWS), FREE, None),
        "not if another controller owns it": (
            waiting("xid.79", machine=a_machine(owner="Karpenter", can=frozenset())),
            FREE,
            None,
        ),
        "not in observe mode": (waiting("xid.79"), OBSERVING, None),
        "not on hold": (waiting("xid.79"), HELD, None),
        "not if two fleets select it": (waiting("xid.79"), OVERLAPPING, None),
    },
)
def test_who_is_drained_while_its_repair_waits(record, situation, hook):
    assert hooks.drain_if_spoiling(Change(record), situation).hook is hook


@cases(
    "record, situation, hook",
    {
        "drain on an eviction notice": (a_record("notice.eviction"), FREE, Hook.DRAIN),
        "no second drain, and no ready": (a_record("notice.eviction", unready=DRAINED), FREE, None),
        "no drain in observe mode": (a_record("notice.eviction"), OBSERVING, None),
        "ready when healthy": (a_record(unready=DRAINED), FREE, Hook.READY),
        "ready despite a warning": (a_record("xid.94", unready=DRAINED), FREE, Hook.READY),
        "ready in observe mode, for an order": (
            a_record(unready=PendingReady(ordered=True)),
            OBSERVING,
            Hook.READY,
        ),
        "no ready unless it is owed": (a_record(), FREE, None),
        "no ready while unknown": (a_record("smi.failed", unready=DRAINED), FREE, None),
        "no ready while faulty": (a_record("ecc.unrepaired", unready=DRAINED), FREE, None),
        "no ready while backing off": (
            a_record(unready=PendingReady(retry_at=NOW + 1)),
            FREE,
            None,
        ),
        "no ready in observe mode": (a_record(unready=DRAINED), OBSERVING, None),
        "no ready on hold": (a_record(unready=DRAINED), HELD, None),
        "no ready if two fleets select it": (a_record(unready=DRAINED), OVERLAPPING, None),
        "no ready on Windows": (a_record(unready=DRAINED, machine=WINDOWS), FREE, None),
    },
)
def test_hooks_outside_a_repair(record, situation, hook):
    assert hooks.outside_repairs(Change(record), situation).hook is hook


START = a_need(Remedy.START, "evicted")


@cases(
    "need, consent, expected",
    {
        "it is asked before a restart": (START, None, Hook.RESTART_IF),
        "yes lets it start": (START, RestartCheck(True, NOW), None),
        "an old yes does not": (START, RestartCheck(True, NOW - HOUR), Hook.RESTART_IF),
        "no keeps it off": (
            START,
            RestartCheck(False, NOW - 29),
            Block(BlockCode.RESTART_IF, "restart_if said no"),
        ),
        "it is asked again each interval": (START, RestartCheck(False, NOW - 30), Hook.RESTART_IF),
        "not for an order": (replace(START, order=an_order(OrderKind.UP)), None, None),
        "not for the start that ends a move": (a_need(), None, None),
        "not for an owed start": (a_need(Remedy.RESUME, "owed"), None, None),
    },
)
def test_restart_if(need, consent, expected):
    assert hooks.check_restart_if(an_off_record(consent=consent), need, FREE) == expected


@cases(
    "record, hook, is_awaited",
    {
        "nothing has changed": (a_record(), Hook.READY, True),
        "a mild fault lets ready finish": (a_record("ecc.unrepaired"), Hook.READY, True),
        "an urgent fault cuts ready short": (a_record("xid.79"), Hook.READY, False),
        "the machine has gone": (a_record(departed=True), Hook.DRAIN, False),
    },
)
def test_whether_a_running_hook_is_still_awaited(record, hook, is_awaited):
    assert hooks.is_still_awaited(hook, a_record(), record) is is_awaited


def test_ready_is_owed_before_the_drain_runs():
    assert hooks.drain(Change(a_record())).record.is_drained


def test_a_failed_drain_does_not_hold_up_the_repair():
    record = a_record("xid.79", repair=a_repair(call=CallState.SENT))
    change = hooks.after_hook(record, Hook.DRAIN, FAILED, FREE)
    assert change.record.repair.call is CallState.ACCEPTED


def test_a_ready_that_works_is_no_longer_owed():
    change = hooks.after_hook(a_record(unready=DRAINED), Hook.READY, WORKED, FREE)
    assert change.record.unready is None


def test_a_failing_ready_backs_off_and_is_logged_once():
    first = hooks.after_hook(a_record(unready=DRAINED), Hook.READY, FAILED, FREE)
    second = hooks.after_hook(first.record, Hook.READY, FAILED, FREE)
    assert NOW < first.record.unready.retry_at < second.record.unready.retry_at
    assert events_of(first) + events_of(second) == ["hook.failed"]


def test_a_machine_whose_ready_is_cut_short_needs_another_drain():
    change = hooks.while_running(a_record("xid.79", unready=DRAINED), Hook.READY, FREE)
    assert not hooks.is_drained_now(change.record)


def test_a_worse_fault_during_a_drain_has_the_repair_chosen_anew():
    repair = a_repair(a_need(Remedy.REBOOT, "xid.63"), call=CallState.SENT)
    change = hooks.while_running(a_record("xid.79", repair=repair), Hook.DRAIN, FREE)
    assert events_of(change) == ["repair.cancelled"]


@cases(
    "result, drains",
    {"a failed drain is run once more": (FAILED, 2), "one that works is not": (WORKED, 1)},
)
def test_how_often_a_waiting_machine_is_drained(result, drains):
    record, runs = waiting("xid.79"), 0
    for _ in range(5):
        change = hooks.drain_if_spoiling(Change(record), FREE)
        if change.hook:
            record, runs = (
                hooks.after_hook(change.record, change.hook, result, FREE).record,
                runs + 1,
            )
    assert runs == drains


def test_a_repeated_no_from_restart_if_is_logged_once():
    first = hooks.after_hook(an_off_record(), Hook.RESTART_IF, FAILED, FREE)
    second = hooks.after_hook(first.record, Hook.RESTART_IF, FAILED, FREE)
    assert second.record.consent == RestartCheck(False, NOW)
    assert events_of(first) + events_of(second) == ["hook.failed"]
