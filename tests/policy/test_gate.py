from dataclasses import replace

import pytest

from fleetwatch.clouds.static import StaticFleet
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import POWER_ACTIONS, Machine, Power
from fleetwatch.model.machine_record import MachineRecord, Parking, PendingReady
from fleetwatch.model.orders import Hold, Order, OrderKind
from fleetwatch.model.repair import Attempt, Remedy, RepairEnding
from fleetwatch.policy.decide import decide
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.wait import WaitContext, assess_fleet, is_mid_repair

OBSERVED = StaticFleet(name="f", cloud="static", hosts=("h",))
REPAIRED = OBSERVED.model_copy(update={"mode": "repair"})
NOW = 10_000


def found(code, verdict=Verdict.UNKNOWN):
    return (Finding(code, verdict, code),)


def machine(name, **fields):
    described = Machine(
        name, name, "azure", name, Power.RUNNING, private_address="10.0.0.1", can=POWER_ACTIONS
    )
    return MachineRecord(
        "f", described, **{"up_since": 1, "boot_id": "b", "findings": (), **fields}
    )


def silent(name="s", **fields):
    return machine(name, **{"boot_id": None, "findings": found("ssh.unreachable"), **fields})


def failed(*remedies, code="ordered"):
    return tuple(Attempt(remedy, code, NOW - 900, RepairEnding.FAILED) for remedy in remedies)


def judged(*records, peers=4, fleet=OBSERVED, **scene):
    records = [*records, *(machine(f"peer{number}") for number in range(peers))]
    return assess_fleet(
        WaitContext(fleet, NOW, records, **{"waiting_since": 1, "may_repair": True, **scene})
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"findings": None},
        {"findings": found("probe.timeout")},
        {"findings": found("xid.79", Verdict.MOVE)},
        {"findings": found("ssh.login_refused", Verdict.WARN)},
        {"findings": found("notice.eviction", Verdict.WARN)},
        {"unready": PendingReady()},
        {"unready": PendingReady(drained=True)},
        {"order": Order(OrderKind.DOWN, "ann", 1)},
    ],
)
def test_what_keeps_a_machine_out(fields):
    result = judged(
        machine("m", **fields), machine("w", findings=found("x", Verdict.WARN)), peers=0
    )
    assert [each.machine.name for each in result.fit] == ["w"]
    assert (result.is_enough, result.orders) == (False, {})


def test_an_empty_fleet_is_never_ready():
    assert (judged(peers=0).needed, judged(peers=0).is_enough) == (1, False)


@pytest.mark.parametrize(
    ("record", "scene", "kind"),
    [
        (silent(), {}, OrderKind.REBOOT),
        (silent(), {"fleet": REPAIRED}, OrderKind.REBOOT),
        (silent(unanswered_since=1), {"waiting_since": NOW}, OrderKind.REBOOT),
        (silent(attempts=failed(Remedy.REBOOT)), {}, OrderKind.MOVE),
        (silent(attempts=failed(Remedy.REBOOT, code="ssh.never_up")), {}, OrderKind.MOVE),
    ],
)
def test_a_straggler_is_rebooted_and_then_moved(record, scene, kind):
    assert judged(record, **scene).orders["s"].kind is kind


@pytest.mark.parametrize(
    ("record", "scene", "words"),
    [
        (silent(), {"may_repair": False}, "--repair"),
        (silent(), {"waiting_since": NOW - 299}, "once silent for 5 min"),
        (silent(unanswered_since=1), {"fleet": REPAIRED}, "is to be rebooted"),  # by the engine
        (silent(boot_id="b"), {}, "has answered"),
        (silent(), {"answered": {("s", 1)}}, "has answered"),
        (silent(findings=found("ssh.login_refused")), {}, "ssh.login_refused"),
        (silent(), {"peers": 0}, "most of the fleet is silent"),
        (silent(), {"holds": [Hold("f", None, "ann")]}, "ann holds it"),
        (silent(parking=Parking(NOW + 1)), {}, "too many repairs"),
        (silent(attempts=failed(Remedy.REBOOT, Remedy.MOVE)), {}, "a move has not helped"),
        (
            silent(),
            {"fleet": OBSERVED.model_copy(update={"rules": {"ssh.never_up": "unknown"}})},
            "the config overrides",
        ),
    ],
)
def test_when_a_silent_machine_is_left_alone(record, scene, words):
    result = judged(record, **scene)
    assert result.orders == {}
    assert words in result.unfit[0][1]


def test_no_order_is_left_to_queue_and_none_is_given_if_most_are_silent():
    stragglers = [silent(f"s{number}") for number in range(4)]
    due = judged(*stragglers, peers=6).orders
    assert list(due) == ["s0", "s1"]
    stragglers[0] = replace(stragglers[0], order=due["s0"])
    assert list(judged(*stragglers, peers=6).orders) == ["s1"]
    assert judged(*stragglers, peers=3).orders == {}


def test_two_waits_give_the_very_same_order():
    assert judged(silent(), waiting_since=5).orders == judged(silent()).orders != {}


def test_an_order_for_silence_is_void_once_the_machine_answers():
    order, situation = judged(silent()).orders["s"], Situation(OBSERVED, NOW, fresh=True)
    assert decide(silent(order=order), situation).call == "reboot"
    change = decide(machine("s", order=order), situation)
    assert (change.call, change.record.order) == (None, None)


def test_a_wait_stays_for_a_ready_hook_only_if_that_is_about_to_run():
    fleet, drained = REPAIRED.model_copy(update={"ready": "true"}), PendingReady(drained=True)

    def stays(unready, **scene):
        return is_mid_repair(WaitContext(fleet, NOW, [machine("m", unready=unready)], **scene))

    assert stays(drained)
    assert not stays(drained, holds=[Hold("f", None, "ann")])
    assert not stays(replace(drained, retry_at=NOW + 60))
    assert not stays(None)
