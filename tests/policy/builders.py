"""Small builders for the policy tables. Each takes the fields of what it builds as keywords.

With none given, a machine is running, healthy and long known, in a fleet that is in repair mode.
"""

from collections import Counter
from dataclasses import replace

import pytest

from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.health import EccCounts, Finding, Gpu, ProbeResult, Symptom, Urgency, Verdict
from fleetwatch.model.machine import POWER_ACTIONS, Machine, Power, StopRecord
from fleetwatch.model.machine_record import MachineRecord, Outage
from fleetwatch.model.orders import Order
from fleetwatch.model.repair import STEPS, Attempt, Need, Remedy, Repair, RepairEnding
from fleetwatch.model.rules import rule_for
from fleetwatch.policy import fleet_counts
from fleetwatch.policy.situation import Restrictions, Situation

MINUTE, HOUR = 60, 3600
NOW = 1_000_000
BOOT = "boot-1"


def a_fleet(**keys):
    table = {"name": "tiles", "cloud": "azure", "subscription": "s", "resource_group": "rg"}
    return AzureFleet.model_validate(table | {"mode": "repair"} | keys)


def a_machine(name="vm0", power=Power.RUNNING, **fields):
    defaults = {"scope": "rg", "can": POWER_ACTIONS}
    machine = Machine(f"id-{name}", name, "azure", f"/subscriptions/s/{name}", power)
    return replace(machine, **defaults | fields)


def a_finding(code, verdict=None, urgency=None, **evidence):
    """With the verdict and the urgency of its code's rule, unless others are given."""
    rule = rule_for(code)
    verdict = verdict or (rule.verdict if rule else Verdict.WARN)
    if verdict.is_fault:
        urgency = urgency or (rule.urgency if rule else Urgency.NOW)
    return Finding(code, verdict, code, evidence, urgency)


def a_record(*findings, machine=None, **fields):
    """A running machine whose latest probe had these findings, given as such or by their codes."""
    found = tuple(a_finding(item) if isinstance(item, str) else item for item in findings)
    defaults = {
        "findings": found,
        "boot_id": BOOT,
        "booted_at": NOW - 2 * HOUR,
        "up_since": NOW - 2 * HOUR,
    }
    return MachineRecord("tiles", machine or a_machine(), **defaults | fields)


def an_off_record(cause=None, *, machine=None, **fields):
    """A machine that we saw go off a minute ago. `cause` is what its cloud says of that."""
    stop = StopRecord(cause, f"{cause} stop") if cause else None
    defaults = {"findings": None, "outage": Outage(NOW - MINUTE, witnessed=True, stop=stop)}
    return a_record(machine=machine or a_machine(power=Power.STOPPED), **defaults | fields)


def an_order(kind, **fields):
    return Order(kind, **{"by": "ann", "at": NOW} | fields)


def a_need(remedy=Remedy.MOVE, code="xid.79", **fields):
    return Need(remedy, code, code, **{"urgency": a_finding(code).urgency} | fields)


def a_repair(need=None, step=None, **fields):
    """Begun a minute ago on the present boot, and at its first step unless another is given."""
    need = need or a_need()
    repair = Repair(need, NOW - MINUTE, BOOT, (), step or STEPS[need.remedy][0], NOW - MINUTE)
    return replace(repair, **{"codes": (need.code,)} | fields)


def an_attempt(
    remedy=Remedy.MOVE, code="xid.79", ending=RepairEnding.FAILED, *, ago=HOUR, **fields
):
    return Attempt(remedy, code, NOW - ago, ending, **{"ended": NOW - ago + MINUTE} | fields)


def a_failure(kind, code="Code", **fields):
    return CloudFailure(kind, code, f"{kind} failure", **fields)


def a_gpu(**fields):
    """An idle card with no errors."""
    gpu = Gpu(0, "A10", "GPU-0", "00000000:19:00.0", True, EccCounts(0), EccCounts(0), busy=False)
    return replace(gpu, **fields)


def a_probe_result(*codes, **fields):
    """Of the present boot, with one good card, and a symptom for each of these codes."""
    symptoms = tuple(Symptom(code, code) for code in codes)
    defaults = {"boot_id": BOOT, "uptime": 2 * HOUR, "gpus": (a_gpu(),), "symptoms": symptoms}
    return ProbeResult(**defaults | fields)


def counts_of(*records, healthy=0):
    """The fleet's counts, with so many healthy machines beside these."""
    everyone = (*records, *[a_record()] * healthy)
    return Counter(
        category for record in everyone for category in fleet_counts.categories_of(record)
    )


def a_situation(record=None, *, fleet=None, holds=(), other_fleets=(), **fields):
    """Just after a fresh read and probe of the record's machine, or of the default one."""
    fleet = fleet or a_fleet()
    situation = Situation(
        fleet,
        NOW,
        first_round_at=NOW - HOUR,
        fresh=True,
        machine=record.machine if record else a_machine(),
        restrictions=Restrictions(fleet, other_fleets, holds),
    )
    return replace(situation, **fields)


def events_of(change):
    return [event.event for event in change.events]


def cases(names, table):
    """Parametrize a test from a table whose keys state each rule, and become the test's ids."""
    return pytest.mark.parametrize(names, table.values(), ids=table.keys())
