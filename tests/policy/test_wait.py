"""The rules of docs/gate.md, "wait" and "Stragglers"."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine_record import Parking, PendingReady
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import Refusal, Remedy, RepairEnding, RepairStep
from fleetwatch.policy.decide import decide
from fleetwatch.policy.wait import (
    WaitContext,
    assess_fleet,
    boot_of,
    has_answered,
    is_mid_repair,
    with_pending_work,
)
from tests.policy.builders import (
    HOUR,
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
)
from tests.policy.tables import table

OBSERVED, REPAIRED, WITH_READY = a_fleet(mode="observe"), a_fleet(), a_fleet(ready="true")
LONG_AGO = NOW - HOUR
HOLD = Hold("tiles", None, "ann")
DRAINED = PendingReady(drained=True)


def running(name, *findings, **fields):
    return a_record(*findings, machine=a_machine(name, private_address="10.0.0.1"), **fields)


def silent(name="s", **fields):
    return running(name, "ssh.unreachable", **{"boot_id": None, "booted_at": None} | fields)


def failed(*remedies, code="ordered"):
    return tuple(an_attempt(remedy, code) for remedy in remedies)


def assessed(*records, peers=4, fleet=OBSERVED, at_least=None, **context):
    records = [*records, *(running(f"peer{number}") for number in range(peers))]
    context = {"waiting_since": LONG_AGO, "may_repair": True} | context
    return assess_fleet(WaitContext(fleet, NOW, records, **context), at_least)


@table(
    "record, lacks",
    {
        "not probed": (running("m", findings=None), "not probed yet"),
        "not judged": (running("m", "probe.timeout"), "probe.timeout"),
        "faulty": (running("m", "xid.79"), "xid.79"),
        "no login, even as a warning": (
            running("m", a_finding("ssh.login_refused", Verdict.WARN)),
            "ssh.login_refused",
        ),
        "under notice": (
            running("m", a_finding("notice.eviction", Verdict.WARN)),
            "notice.eviction",
        ),
        "owed its ready hook": (
            running("m", unready=PendingReady()),
            "is waiting for its ready hook",
        ),
        "drained": (running("m", unready=DRAINED), "drained"),
        "under an order": (running("m", order=an_order(OrderKind.DOWN)), "yet to stop it"),
        "under repair": (running("m", repair=a_repair()), "under repair"),
        "off": (an_off_record(), "is stopped"),
        "with no address": (a_record(), "has no private address"),
    },
)
def test_what_keeps_a_machine_out(record, lacks):
    result = assessed(record, running("w", "card.known"), peers=0)
    assert [fit.machine.name for fit in result.fit] == ["w"]
    assert lacks in result.unfit[0][1]
    assert not result.is_enough
    assert result.orders == {}


@table(
    "result, needed, is_enough",
    {
        "all that are listed": (assessed(), 4, True),
        "those that are off too": (assessed(an_off_record()), 5, False),
        "not those that have left": (assessed(running("m", departed=True)), 4, True),
        "the fleet's size": (assessed(fleet=a_fleet(size=6)), 6, False),
        "--min comes first": (assessed(fleet=a_fleet(size=6), at_least=2), 2, True),
        "an empty fleet is never ready": (assessed(peers=0), 1, False),
        "a hold makes none less good": (assessed(holds=[HOLD]), 4, True),
    },
)
def test_how_many_machines_are_needed(result, needed, is_enough):
    assert result.needed == needed
    assert result.is_enough is is_enough


CURED = an_attempt(Remedy.MOVE, "ordered", RepairEnding.SUCCEEDED)


@table(
    "record, context, kind",
    {
        "with --repair": (silent(), {}, OrderKind.REBOOT),
        "in repair mode, for a boot of unknown age": (
            silent(),
            {"fleet": REPAIRED},
            OrderKind.REBOOT,
        ),
        "a dated boot counts from its start": (
            silent(unanswered_since=LONG_AGO),
            {"waiting_since": NOW},
            OrderKind.REBOOT,
        ),
        "a move after our reboot": (silent(attempts=failed(Remedy.REBOOT)), {}, OrderKind.MOVE),
        "or after the daemon's": (
            silent(attempts=failed(Remedy.REBOOT, code="ssh.never_up")),
            {},
            OrderKind.MOVE,
        ),
        "a silence after a cure starts over": (
            silent(attempts=(*failed(Remedy.REBOOT), CURED)),
            {},
            OrderKind.REBOOT,
        ),
    },
)
def test_a_straggler_is_rebooted_and_then_moved(record, context, kind):
    assert assessed(record, **context).orders["id-s"].kind is kind


@table(
    "record, context, words",
    {
        "in observe mode": (silent(), {"may_repair": False}, "--repair"),
        "by `hosts`": (silent(), {"waiting_since": None}, "offers no SSH"),
        "within boot_grace": (silent(), {"waiting_since": NOW - 299}, "once silent for 5 min"),
        "if the daemon will reboot it": (
            silent(unanswered_since=LONG_AGO),
            {"fleet": REPAIRED},
            "is to be rebooted",
        ),
        "if it has shown a boot": (silent(boot_id="boot"), {}, "has answered"),
        "if it has answered this wait": (
            silent(),
            {"answered": {boot_of(silent())}},
            "has answered",
        ),
        "if it refuses the login": (
            running("s", "ssh.login_refused", boot_id=None),
            {},
            "ssh.login_refused",
        ),
        "if no other answers": (silent(), {"peers": 0}, "most of the fleet is silent"),
        "on hold": (silent(), {"holds": [HOLD]}, "ann holds it"),
        "parked": (silent(parking=Parking(NOW + 1)), {}, "too many recent repairs"),
        "after 3 repairs in 6 hours": (
            silent(attempts=(CURED,) * 3),
            {},
            "too many recent repairs",
        ),
        "while the cloud refuses": (
            silent(refusal=Refusal(a_failure(ErrorKind.DENIED), 1, NOW + 1)),
            {},
            "the cloud refused",
        ),
        "after a move": (
            silent(attempts=failed(Remedy.REBOOT, Remedy.MOVE)),
            {},
            "a move has not helped",
        ),
        "if a rule says so": (
            silent(),
            {"fleet": a_fleet(rules={"ssh.never_up": "unknown"})},
            "the config overrides",
        ),
    },
)
def test_when_a_silent_machine_is_left_alone(record, context, words):
    result = assessed(record, **context)
    assert result.orders == {}
    assert words in result.unfit[0][1]


STRAGGLERS = [silent(f"s{number}") for number in range(4)]
ONE_ORDERED = [replace(STRAGGLERS[0], order=an_order(OrderKind.REBOOT)), *STRAGGLERS[1:]]


@table(
    "stragglers, peers, ordered",
    {
        "a fifth of the fleet at once": (STRAGGLERS, 6, ["id-s0", "id-s1"]),
        "an earlier order takes a slot": (ONE_ORDERED, 6, ["id-s1"]),
        "none if most are silent": (ONE_ORDERED, 3, []),
    },
)
def test_no_order_is_left_to_queue(stragglers, peers, ordered):
    assert list(assessed(*stragglers, peers=peers).orders) == ordered


def test_two_waits_give_the_very_same_order():
    assert assessed(silent(), waiting_since=5).orders == assessed(silent()).orders != {}


def test_an_order_for_silence_is_carried_out_while_the_machine_is_silent():
    record = silent(order=assessed(silent()).orders["id-s"])
    assert decide(record, a_situation(record, fleet=OBSERVED)).call == "reboot"


def test_an_order_for_silence_is_void_once_the_machine_answers():
    record = running("s", order=assessed(silent()).orders["id-s"])
    change = decide(record, a_situation(record, fleet=OBSERVED))
    assert change.call is None
    assert change.record.order is None


@table(
    "record, holds, stays",
    {
        "for a start that we owe": (
            an_off_record(repair=a_repair(step=RepairStep.START)),
            [],
            True,
        ),
        "for a ready hook that is about to run": (running("m", unready=DRAINED), [], True),
        "not on hold": (running("m", unready=DRAINED), [HOLD], False),
        "not for one that has failed": (
            running("m", unready=replace(DRAINED, retry_at=NOW + 60)),
            [],
            False,
        ),
        "not for a machine at work": (running("m"), [], False),
    },
)
def test_when_a_wait_stays_for_a_machine_that_is_out(record, holds, stays):
    assert is_mid_repair(WaitContext(WITH_READY, NOW, [record], holds)) is stays


@table(
    "record, answered",
    {
        "a probe that worked": (running("m"), True),
        "a refused login": (running("m", "ssh.login_refused"), True),
        "not silence": (silent(), False),
        "not before a probe": (running("m", findings=None), False),
    },
)
def test_what_counts_as_an_answer(record, answered):
    assert has_answered(record) is answered


@table(
    "stored, fleet, pending",
    {
        "one that is stored as owed stays so": (running("m", unready=DRAINED), WITH_READY, DRAINED),
        "a boot that the daemon has not seen is owed it": (
            running("m", boot_id="earlier"),
            WITH_READY,
            PendingReady(),
        ),
        "not one that it has": (running("m"), WITH_READY, None),
        "not with no ready hook": (running("m", boot_id="earlier"), REPAIRED, None),
        "not in observe mode": (None, a_fleet(mode="observe", ready="true"), None),
    },
)
def test_a_read_only_pass_knows_that_ready_is_owed(stored, fleet, pending):
    state = FleetRecord(repairing_since=LONG_AGO)
    assert with_pending_work(running("m"), stored, fleet, state).unready == pending


def test_no_straggler_is_moved_while_others_wait_for_capacity():
    start = a_repair(a_need(Remedy.START), failure=a_failure(ErrorKind.CAPACITY))
    result = assessed(silent(attempts=failed(Remedy.REBOOT)), an_off_record(repair=start))
    assert result.orders == {}
    assert "others are waiting for capacity" in result.unfit[0][1]
