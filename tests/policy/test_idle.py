"""When a machine counts as idle, against "Urgency" in docs/verdicts.md."""

from dataclasses import replace

from fleetwatch.policy import idle
from fleetwatch.policy.situation import Peers
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_fleet,
    a_gpu,
    a_probe_result,
    a_record,
    a_situation,
    cases,
)

IDLE, UNREADABLE = a_probe_result(), a_probe_result(gpus=None)


def in_use(percent=90):
    return a_probe_result(gpus=(a_gpu(busy=True, utilization=percent),))


@cases(
    "result, expected",
    {
        "no compute process": (IDLE, False),
        "a process on any card": (a_probe_result(gpus=(a_gpu(), a_gpu(busy=True))), True),
        "one that only the kernel sees": (a_probe_result(cuda_in_use=True), True),
        "cloud-init still runs": (a_probe_result(provisioning=True), True),
        "a card that does not say": (a_probe_result(gpus=(a_gpu(), a_gpu(busy=None))), None),
        "no GPU": (a_probe_result(gpus=()), None),
    },
)
def test_whether_a_machine_is_busy(result, expected):
    assert idle.is_busy(result) is expected


def is_due_after(probes, code="ecc.unrepaired", job=None, max_wait=None):
    """`probes` maps seconds from now to each probe's result."""
    record = a_record(code)
    fleet = a_fleet(limits={"max_wait": max_wait} if max_wait else {})
    peers = Peers(jobs={record.machine.id: job} if job else {})
    for seconds, result in probes.items():
        situation = a_situation(fleet=fleet, now=NOW + seconds, peers=peers)
        wait = idle.after_probe(record, result, situation)
        record = replace(record, idle_wait=wait, busy=idle.is_busy(result))
    return idle.is_due(record)


@cases(
    "probes, setting",
    {
        "an urgent fault does not wait": ({0: in_use()}, {"code": "xid.79"}),
        "idle at two probes": ({0: IDLE, 10: IDLE}, {}),
        "under 5% for 10 minutes": ({0: in_use(4), 600: in_use(4)}, {}),
        "unreadable use for 10 minutes": ({0: in_use(None), 600: in_use(None)}, {}),
        "hourly sweeps add up": ({0: in_use(0), HOUR: in_use(0)}, {}),
        "max_wait has passed": ({0: in_use(), HOUR: in_use()}, {"max_wait": "1h"}),
        "a member worker is cheap to relaunch": ({0: in_use()}, {"job": "member"}),
    },
)
def test_what_ends_the_wait(probes, setting):
    assert is_due_after(probes, **setting)


@cases(
    "probes, setting",
    {
        "in use, for however long": ({0: in_use(), HOUR: in_use(), 48 * HOUR: in_use()}, {}),
        "idle at one probe": ({0: IDLE}, {}),
        "two probes in the same moment": ({0: IDLE, 1: IDLE}, {}),
        "work between two idle probes": ({0: IDLE, 10: in_use(), 20: IDLE}, {}),
        "work after two idle probes": ({0: IDLE, 10: IDLE, 20: in_use()}, {}),
        "not shown to be idle": ({0: UNREADABLE, HOUR: UNREADABLE}, {}),
        "low use for 9 minutes": ({0: in_use(0), 540: in_use(0)}, {}),
        "use of 5%": ({0: in_use(5), 600: in_use(5)}, {}),
        "low use, but no old counts": ({0: in_use(0), 600: in_use(0)}, {"code": "xid.63"}),
        "samples over 65 minutes apart": ({0: in_use(0), 66 * MINUTE: in_use(0)}, {}),
        "max_wait is yet to pass": ({0: in_use(), HOUR - 1: in_use()}, {"max_wait": "1h"}),
        "a job on all machines outlasts max_wait": (
            {0: in_use(), HOUR: in_use()},
            {"job": "all", "max_wait": "1h"},
        ),
    },
)
def test_what_does_not_end_the_wait(probes, setting):
    assert not is_due_after(probes, **setting)
