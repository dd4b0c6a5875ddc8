"""What a probe changes in the record and the log."""

from fleetwatch.model.machine import POWER_ACTIONS, Action
from fleetwatch.model.repair import Remedy, RepairStep
from fleetwatch.policy import observe_probe
from tests.policy.builders import (
    MINUTE,
    NOW,
    a_fleet,
    a_machine,
    a_need,
    a_probe_result,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    cases,
    events_of,
)

SILENCE = a_probe_result("ssh.unreachable", answered=False, boot_id=None, gpus=None)
NEW_BOOT = a_probe_result(boot_id="next", uptime=60)
NEVER_PROBED = a_record(findings=None, boot_id=None, booted_at=None)


def probed(record, result, **keys):
    return observe_probe.apply_probe(record, result, a_situation(fleet=a_fleet(**keys)))


@cases(
    "record, result, verdicts",
    {
        "a new fault": (a_record(), a_probe_result("xid.79"), ["move"]),
        "not the same fault again": (a_record("xid.79"), a_probe_result("xid.79"), []),
        "a recovery": (a_record("smi.failed"), a_probe_result(), ["healthy"]),
        "not health that goes on": (a_record(), a_probe_result(), []),
        "silence": (a_record(), SILENCE, ["unknown"]),
        "not silence early in a boot": (a_record(booting_since=NOW - 4 * MINUTE), SILENCE, []),
        "silence once the boot has had its time": (
            a_record(booting_since=NOW - 6 * MINUTE),
            SILENCE,
            ["unknown"],
        ),
        "a new boot's first verdict": (a_record(), NEW_BOOT, ["healthy"]),
        "nothing of a machine that is off": (an_off_record(), a_probe_result("xid.79"), []),
    },
)
def test_which_verdicts_are_logged(record, result, verdicts):
    events = probed(record, result).events
    assert [event.verdict for event in events if event.event == "machine.verdict"] == verdicts


@cases(
    "record, result, mode, is_owed",
    {
        "after a boot that we saw": (a_record(), NEW_BOOT, "repair", True),
        "not in observe mode": (a_record(), NEW_BOOT, "observe", False),
        "not in the same boot": (a_record(), a_probe_result(), "repair", False),
        "not on adopting a working machine": (NEVER_PROBED, a_probe_result(), "repair", False),
    },
)
def test_when_ready_becomes_owed(record, result, mode, is_owed):
    change = probed(record, result, ready="ready", mode=mode)
    assert (change.record.unready is not None) is is_owed


@cases(
    "repair, is_news",
    {"by itself": (None, True), "by our repair": (a_repair(step=RepairStep.VERIFY), False)},
)
def test_a_reboot_is_an_interruption_unless_we_caused_it(repair, is_news):
    assert ("machine.rebooted" in events_of(probed(a_record(repair=repair), NEW_BOOT))) is is_news


@cases(
    "result, may_reboot_again",
    {
        "not while it is silent": (SILENCE, False),
        "not while the old boot answers": (a_probe_result(), False),
        "once the new boot answers": (NEW_BOOT, True),
    },
)
def test_when_silence_may_earn_another_reboot(result, may_reboot_again):
    repair = a_repair(a_need(Remedy.REBOOT, "ssh.never_up"), RepairStep.VERIFY)
    record = probed(a_record(repair=repair, rebooted_for_silence=True), result).record
    assert record.rebooted_for_silence is not may_reboot_again


@cases(
    "suspect, can, expected",
    {
        "the same card": ("GPU-0", POWER_ACTIONS, True),
        "another card": ("GPU-9", POWER_ACTIONS, False),
        "no redeploy could do better": ("GPU-0", POWER_ACTIONS - {Action.REDEPLOY}, False),
    },
)
def test_a_move_that_gives_the_bad_card_back_is_a_fault(suspect, can, expected):
    repair = a_repair(step=RepairStep.VERIFY, suspects=(suspect,))
    record = probed(a_record(machine=a_machine(can=can), repair=repair), NEW_BOOT).record
    assert record.has("card.unmoved") is expected
