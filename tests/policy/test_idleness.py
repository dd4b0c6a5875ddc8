from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.machine_record import PendingReady
from fleetwatch.policy import idleness
from tests.policy.builders import (
    MINUTE,
    NOW,
    a_gpu,
    a_machine,
    a_probe_result,
    a_record,
    a_situation,
    cases,
)

UNUSED, HELD = a_gpu(utilization=0), a_gpu(utilization=0, busy=True)


def is_idle_after(results, record=None):
    """The probes are half an hour apart, which is the default `idle_after`."""
    record = record or a_record()
    for number, result in enumerate(results):
        span = number * 30 * MINUTE
        result = replace(result, uptime=span + 1000)
        record = replace(record, boot_id=result.boot_id)
        record = idleness.after_probe(Change(record), result, a_situation(now=NOW + span)).record
    return record.is_idle


def on_gpus(*gpus, **fields):
    return a_probe_result(gpus=gpus, **fields)


def on_cpus(*cores, **fields):
    """A first probe, and then one after each half hour in which so many cores were in use."""
    return [
        a_probe_result(gpus=None, cpu_used=sum(cores[:number]) * 30 * MINUTE, **fields)
        for number in range(len(cores) + 1)
    ]


@cases(
    ("results", "is_idle"),
    {
        "no use at two probes": ([on_gpus(UNUSED)] * 2, True),
        "light use is work": ([on_gpus(a_gpu(utilization=1))] * 2, False),
        "one card of two works": ([on_gpus(UNUSED, a_gpu(utilization=80))] * 2, False),
        "one card of two cannot be read": ([on_gpus(UNUSED, a_gpu())] * 2, False),
        "a held card needs a third probe": ([on_gpus(HELD)] * 2, False),
        "a held card that does nothing": ([on_gpus(HELD)] * 3, True),
        "a process has just opened a card": ([on_gpus(UNUSED)] * 3 + [on_gpus(HELD)], False),
        "a process has let go of it": ([on_gpus(HELD)] * 2 + [on_gpus(UNUSED)], True),
        "a reboot begins anew": ([on_gpus(UNUSED), on_gpus(UNUSED, boot_id="next")], False),
        "a probe with no report begins anew": (
            [on_gpus(UNUSED), a_probe_result(gpus=None, pci_gpus=1), on_gpus(UNUSED)],
            False,
        ),
        "cloud-init still runs": ([on_gpus(UNUSED, provisioning=True)] * 2, False),
        "busy CPUs do not count beside a GPU": ([on_gpus(UNUSED, load=8)] * 2, True),
        "only agents use the CPUs": (on_cpus(0.05, 0.05), True),
        "one thread works": (on_cpus(1, 1), False),
        "work after a long lull": (on_cpus(*[0] * 20, 0.3), False),
        "work that has only just begun": (on_cpus(0, 0, load=1.0), False),
        "CPUs do not stand in for AMD's cards": (on_cpus(0, 0, other_accelerators=8), False),
        "no counters": ([a_probe_result(gpus=None)] * 3, False),
        "CPUs do not stand in for a GPU with no driver": (on_cpus(0, 0, pci_gpus=1), False),
    },
)
def test_what_counts_as_idle(results, is_idle):
    assert is_idle_after(results) is is_idle


@cases(
    "record",
    {
        "it is faulty": a_record("xid.79"),
        "its ready hook has yet to end": a_record(unready=PendingReady()),
        "its size has a GPU that does not show": a_record(machine=a_machine(has_gpu=True)),
    },
)
def test_a_machine_that_cannot_work_is_not_idle(record):
    assert not is_idle_after(on_cpus(0, 0), record)
