"""How urgent a fault is, against "Urgency" in docs/verdicts.md."""

from dataclasses import replace

from fleetwatch.model.health import EccCounts, Symptom, Urgency
from fleetwatch.model.machine_record import LoggedSymptom, NewBoot
from fleetwatch.policy import urgency
from tests.policy.builders import (
    BOOT,
    MINUTE,
    NOW,
    a_finding,
    a_fleet,
    a_gpu,
    a_probe_result,
    a_record,
    a_situation,
    cases,
)


def line(code, at=NOW, **fields):
    return LoggedSymptom(Symptom(code, code), BOOT, at, **{"compared": True} | fields)


def with_line(code, **fields):
    return a_record(noted=(line(code, **fields),))


OLD_COUNTS, NEW_ERRORS = a_finding("ecc.unrepaired"), a_finding("ecc.uncorrectable", gpu=0)
LAUNCH_FAILS = [OLD_COUNTS, a_finding("job.launch_failed")]
LOST = a_finding("xid.79")
TWO_ERRORS = a_probe_result(gpus=(a_gpu(volatile=EccCounts(2), busy=True),))


@cases(
    "found, record, keys, expected",
    {
        "an urgent rule": ([LOST], a_record(), {}, "now"),
        "a mild rule": ([OLD_COUNTS], a_record(), {}, "idle"),
        "a warning has none": ([a_finding("xid.94")], a_record(), {}, None),
        "the user's own rule": (
            [OLD_COUNTS],
            a_record(),
            {"rules": {"ecc.unrepaired": "move"}},
            "now",
        ),
        "old counts under strict": ([OLD_COUNTS], a_record(), {"ecc": "strict"}, "now"),
        "its own jobs fail": (LAUNCH_FAILS, with_line("job.launch_failed"), {}, "now"),
        "its worker fails fast": (
            [OLD_COUNTS, a_finding("work.fails_fast")],
            a_record(),
            {},
            "now",
        ),
        "a job failed long before": (
            LAUNCH_FAILS,
            with_line("job.launch_failed", at=NOW - 11 * MINUTE),
            {},
            "idle",
        ),
        "its peers' launches fail too": (
            LAUNCH_FAILS,
            with_line("job.launch_failed", readings=0),
            {},
            "idle",
        ),
        "the failure may be a peer's": (
            LAUNCH_FAILS,
            with_line("job.launch_failed", shared=True),
            {},
            "idle",
        ),
        "a new boot has no work to lose": (
            [OLD_COUNTS],
            a_record(new_boot=NewBoot(NOW, NOW, ("ecc.unrepaired",))),
            {},
            "now",
        ),
        "errors that an Xid 94 contained": (
            [NEW_ERRORS],
            with_line("xid.94", accounts_for=2),
            {},
            "idle",
        ),
        "more errors than it contained": (
            [NEW_ERRORS],
            with_line("xid.94", accounts_for=1),
            {},
            "now",
        ),
        "an old line, and the cards have worked since": (
            [LOST],
            with_line("xid.79", old=True, survived=True),
            {},
            "idle",
        ),
        "an old line, and they have not": ([LOST], with_line("xid.79", old=True), {}, "now"),
        "an old line, but nvidia-smi fails": (
            [LOST, a_finding("smi.failed")],
            with_line("xid.79", old=True, survived=True),
            {},
            "now",
        ),
        "a failed host that still answers": (
            [a_finding("cloud.host_failed")],
            a_record(),
            {},
            "idle",
        ),
    },
)
def test_the_urgency_of_a_fault(found, record, keys, expected):
    unassigned = [replace(finding, urgency=None) for finding in found]
    assigned = urgency.assign(unassigned, TWO_ERRORS, record, a_situation(fleet=a_fleet(**keys)))
    assert assigned[0].urgency == expected


def test_a_failed_host_that_has_stopped_answering_is_urgent():
    silence = a_probe_result("ssh.unreachable", answered=False)
    found, record = [a_finding("cloud.host_failed")], a_record("ssh.unreachable")
    assert urgency.assign(found, silence, record, a_situation())[0].urgency is Urgency.NOW


def test_an_xid_94_accounts_for_one_rise_of_the_count_only():
    first = urgency.with_contained_errors(line("xid.94"), [NEW_ERRORS], TWO_ERRORS, NOW)
    more = a_probe_result(gpus=(a_gpu(volatile=EccCounts(3)),))
    assert urgency.with_contained_errors(first, [NEW_ERRORS], more, NOW + 30).accounts_for == 2


FOUND_RUNNING = a_record(booted_at=None, up_since=NOW, adopted_at=NOW)
BUSY = (a_gpu(busy=True),)


@cases(
    "before, result, owes_ready, is_new",
    {
        "uptime under boot_grace": (FOUND_RUNNING, a_probe_result(uptime=299), False, True),
        "found running for longer": (FOUND_RUNNING, a_probe_result(uptime=301), False, False),
        "still owed its ready": (FOUND_RUNNING, a_probe_result(), True, True),
        "owed its ready, but at work": (FOUND_RUNNING, a_probe_result(gpus=BUSY), True, False),
        "in another boot within 30 minutes": (
            a_record(),
            a_probe_result(uptime=29 * MINUTE),
            False,
            True,
        ),
        "in another boot before that": (
            a_record(),
            a_probe_result(uptime=31 * MINUTE),
            False,
            False,
        ),
    },
)
def test_whether_a_boot_is_new(before, result, owes_ready, is_new):
    boot = urgency.detect_new_boot(before, result, a_situation(), owes_ready=owes_ready)
    assert (boot is not None) is is_new


@cases(
    "minutes, busy, is_new",
    {
        "at work for 4 minutes": (4, True, True),
        "at work for 6": (6, True, False),
        "perhaps at work": (6, None, False),
        "still idle": (60, False, True),
    },
)
def test_how_long_a_new_boot_has_no_work_to_lose(minutes, busy, is_new):
    record = a_record(new_boot=NewBoot(NOW, NOW, ("ecc.unrepaired",)))
    boot = urgency.update_new_boot(record, [OLD_COUNTS], busy, NOW + minutes * MINUTE)
    assert (boot is not None) is is_new


@cases(
    "result, record, expected",
    {
        "a count has risen under running work": (TWO_ERRORS, a_record(), True),
        "not if its Xid came with it": (
            replace(TWO_ERRORS, logged=(Symptom("xid.94", ""),)),
            a_record(),
            False,
        ),
        "not if an earlier Xid explains it": (
            TWO_ERRORS,
            with_line("xid.94", accounts_for=2),
            False,
        ),
        "not with no work to lose": (
            a_probe_result(gpus=(a_gpu(volatile=EccCounts(2)),)),
            a_record(),
            False,
        ),
    },
)
def test_when_the_kernel_log_is_read_again_before_judging(result, record, expected):
    assert urgency.needs_second_look(record, result) is expected
