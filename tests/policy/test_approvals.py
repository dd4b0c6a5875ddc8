"""What each mode allows, and what a repair that waits for approval says."""

from dataclasses import replace
from pathlib import Path

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.fleet_record import FleetRecord, Storm
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import alerts, approvals, guards
from fleetwatch.policy.decide import decide
from tests.policy.builders import (
    NOW,
    a_finding,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_situation,
    an_order,
    cases,
)

ASK = a_fleet(mode="ask")


@cases(
    "need, blocks",
    {
        "a start": (a_need(Remedy.START, "evicted"), ["observe", None, None, None]),
        "an owed start": (a_need(Remedy.RESUME, "owed"), ["observe", None, None, None]),
        "undoing our own start": (a_need(Remedy.DOWN), ["observe", None, None, None]),
        "a move": (a_need(), ["observe", "observe", "approval", None]),
        "a reboot": (a_need(Remedy.REBOOT), ["observe", "observe", "approval", None]),
        "parking it off": (a_need(Remedy.PARK), ["observe", "observe", "approval", None]),
        "an order": (a_need(order=an_order(OrderKind.MOVE)), [None] * 4),
    },
)
def test_what_each_mode_allows(need, blocks):
    found = [
        guards.check_mode(a_record(), need, a_situation(fleet=a_fleet(mode=mode)))
        for mode in ("observe", "restart", "ask", "repair")
    ]
    assert [block and block.code for block in found] == blocks


@cases(
    "need, fields, is_covered",
    {
        "the same fault": (a_need(evidence={"gpu": 0, "count": 9}), {}, True),
        "not on another GPU": (a_need(evidence={"gpu": 1}), {}, False),
        "not another code": (a_need(code="xid.48", evidence={"gpu": 0}), {}, False),
        "not another remedy": (a_need(Remedy.REPLACE, evidence={"gpu": 0}), {}, False),
        "not another boot": (a_need(evidence={"gpu": 0}), {"boot_id": "boot-2"}, False),
        "nor one that never answered": (a_need(evidence={"gpu": 0}), {"up_since": NOW}, False),
    },
)
def test_what_an_approval_covers(need, fields, is_covered):
    approval = approvals.approval_for(a_record(), a_need(evidence={"gpu": 0, "count": 1}), "ann")
    assert approvals.is_approved(a_record(approval=approval, **fields), need) is is_covered


@pytest.mark.parametrize("name", ["a b", "$(reboot)", "--yes", "a@b", "n[1]", ""])
def test_the_command_uses_the_id_if_the_name_is_not_safe_to_paste(name):
    machine = replace(a_machine(), name=name)
    assert approvals.command(machine, ASK) == "fleetwatch approve id-vm0"


def test_the_command_uses_the_id_where_machines_may_share_a_name():
    fleet = Ec2Fleet(name="train", cloud="ec2", region="us-east-1", all=True)
    assert approvals.command(a_machine(), fleet) == "fleetwatch approve id-vm0"


def alert_for(record, fleet=ASK, **fields):
    situation = a_situation(record, fleet=fleet, **fields)
    return alerts.machine_alert(decide(record, situation).record, situation)


def test_the_alert_says_what_was_seen_what_would_be_lost_and_the_command_even_in_a_storm():
    fault = replace(a_finding("xid.79"), message="off the bus " * 100)
    alert = alert_for(a_record(fault, busy=True), state=FleetRecord(storms={"xid.79": Storm()}))
    text = alerts.alert_entry(alert, "tiles", Moment(NOW, NOW), NOW, ())["text"]
    assert (alert.kind, alert.part_of) == ("approval", None)
    assert text.startswith("vm0: off the bus")
    assert "a move would lose the work that is running on it, its scratch disks" in text
    assert text.endswith("run `fleetwatch approve vm0`.")


def test_the_alert_has_the_whole_command_however_long_the_configs_path():
    path = Path("/home/ann/my fleets", "a" * 200, "config.toml")
    fault = replace(a_finding("xid.79"), message="off the bus " * 100)
    alert = alert_for(a_record(fault), ASK.with_config_file(path))
    text = alerts.alert_entry(alert, "tiles", Moment(NOW, NOW), NOW, ())["text"]
    assert text.endswith(f"run `fleetwatch approve vm0 --config '{path}'`.")


def test_another_boot_or_fault_is_another_alert():
    records = [a_record("xid.79"), a_record("xid.48"), a_record("xid.79", boot_id="boot-2")]
    assert len({alert_for(record).key for record in records}) == 3
