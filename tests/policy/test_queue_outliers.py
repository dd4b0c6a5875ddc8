"""The rules of docs/verdicts.md, "A worker that fails fast"."""

from dataclasses import replace

import pytest

from fleetwatch.model.fleet_record import QueueCounts
from fleetwatch.policy import queue_outliers
from tests.policy.builders import MINUTE, NOW, a_fleet, a_machine, a_record
from tests.policy.tables import table


class Queue:
    """Five workers, vm0 to vm4, and what successive readings of their counts have shown."""

    def __init__(self, counts="failed", workers=5):
        self.settings = a_fleet(queue={"command": "true", "counts": counts}).queue
        machines = [a_machine(f"vm{n}", private_address=f"10.0.0.{n}") for n in range(workers)]
        self.records = [a_record(machine=machine) for machine in machines]
        self.counts, self.events, self.now = QueueCounts(), [], NOW

    def read(self, counts, after=0):
        if isinstance(counts, list):
            counts = {f"vm{n}": count for n, count in enumerate(counts)}
        self.now += after
        self._keep(
            *queue_outliers.apply_counts(
                counts, self.records, self.counts, self.settings, "tiles", self.now
            )
        )

    def fail(self):
        self._keep(*queue_outliers.note_unreadable("no route", self.records, self.counts, "tiles"))

    @property
    def outliers(self):
        return [record.machine.name for record in self.records if record.outlier]

    def _keep(self, changes, counts, events):
        self.records, self.counts = [change.record for change in changes], counts
        self.events += [event.event for event in events]


ZERO = [0] * 5


@table(
    "counts, readings, outliers",
    {
        "far ahead of its peers": ("failed", [ZERO, [10, 0, 0, 0, 0]], ["vm0"]),
        "not under `at_least`": ("failed", [ZERO, [9, 0, 0, 0, 0]], []),
        "`factor` times its peers": ("failed", [ZERO, [20, 4, 4, 4, 4]], ["vm0"]),
        "not under that": ("failed", [ZERO, [19, 4, 4, 4, 4]], []),
        "not for failures from before we looked": (
            "failed",
            [[500, 0, 0, 0, 0], [501, 0, 0, 0, 0]],
            [],
        ),
        "not with a single peer": ("failed", [[0, 0], [500, 0]], []),
        "not when many fail alike": ("failed", [ZERO, [50, 50, 50, 0, 0]], []),
        "not when a total is reset": ("failed", [[500, 0, 0, 0, 0], ZERO], []),
        "jobs in flight that grow": ("in_flight", [[20, 1, 1, 1, 1], [21, 1, 1, 1, 1]], ["vm0"]),
        "not at one reading": ("in_flight", [[20, 1, 1, 1, 1]], []),
        "not if they do not grow": ("in_flight", [[20, 1, 1, 1, 1]] * 2, []),
        "idle workers are nobody's peers": ("in_flight", [[20, 1, 0, 0, 0], [21, 1, 0, 0, 0]], []),
    },
)
def test_which_worker_fails_fast(counts, readings, outliers):
    queue = Queue(counts, workers=len(readings[0]))
    for reading in readings:
        queue.read(reading)
    assert queue.outliers == outliers


@pytest.fixture
def queue():
    """With vm0 found out."""
    queue = Queue()
    queue.read(ZERO)
    queue.read([20, 0, 0, 0, 0])
    assert queue.outliers == ["vm0"]
    return queue


@table(
    "minutes, outliers",
    {
        "it stays while they are recent": (1, ["vm0"]),
        "they fade to a third in 10 minutes": (10, []),
    },
)
def test_a_worker_that_fails_no_more(queue, minutes, outliers):
    queue.read([20, 0, 0, 0, 0], after=minutes * MINUTE)
    assert queue.outliers == outliers


def test_a_new_boot_starts_afresh(queue):
    queue.records[0] = replace(queue.records[0], boot_id="a new boot")
    queue.read([21, 0, 0, 0, 0])
    assert queue.outliers == []


def test_a_queue_that_cannot_be_read_blames_nobody(queue):
    queue.fail()
    assert queue.outliers == []


def test_each_change_in_whether_it_can_be_read_is_logged_once(queue):
    queue.fail()
    queue.fail()
    queue.read(ZERO)
    queue.read(ZERO)
    assert queue.events == ["fleet.queue_unreadable", "fleet.queue_readable"]


def test_a_failing_job_is_logged_once():
    queue = Queue()
    for count in (0, 50, 100):
        queue.read([count] * 5)
    assert queue.events == ["fleet.job_failing"]


@table(
    "worker, outliers",
    {
        "its name, in any case": ("VM0", ["vm0"]),
        "its name with a domain": ("vm0.example.com", ["vm0"]),
        "its id": ("id-vm0", ["vm0"]),
        "its address": ("10.0.0.0", ["vm0"]),
        "not a name that two share": ("twin", []),
    },
)
def test_what_a_worker_may_go_by(worker, outliers):
    queue = Queue()
    queue.records += [a_record(machine=a_machine("twin", id=key)) for key in "ab"]
    queue.read({worker: 0, "vm1": 0})
    queue.read({worker: 50, "vm1": 0})
    assert queue.outliers == outliers


def test_counts_that_name_no_machine_are_unreadable():
    queue = Queue()
    queue.read({"worker-7": 3})
    assert queue.events == ["fleet.queue_unreadable"]
