"""Find a worker that fails fast: one whose count in the queue is far above its peers'."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import QueueSettings
from fleetwatch.model.events import Change, Event
from fleetwatch.model.fleet_record import QueueCounts, WorkerCounts
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord

_FADES_IN = 600  # seconds in which a failure fades to a third of its weight
_FEWEST_PEERS = 2


def apply_counts(
    counts: Mapping[str, float],
    records: Sequence[MachineRecord],
    previous: QueueCounts,
    queue: QueueSettings,
    fleet: str,
    now: float,
) -> tuple[list[Change], QueueCounts, list[Event]]:
    """Score each worker from a reading of the queue, and mark the outliers."""
    named = _counts_by_machine(counts, records)
    if counts and not named and any(record.verdict for record in records):
        example = next(iter(counts))
        problem = f'no worker, such as "{example}", names a machine'
        return note_unreadable(problem, records, previous, fleet)

    workers = {}
    for record in records:
        if record.machine.power is Power.RUNNING and record.boot_id:
            count = named.get(record.machine.id, 0)
            workers[record.machine.id] = _count_worker(record, count, previous, queue, now)
    scores = sorted(worker.score for worker in workers.values())
    # An idle worker says nothing about how many jobs a busy one should hold.
    peers = [score for score in scores[:-1] if score > 0 or queue.counts == "failed"]
    comparable = len(peers) >= _FEWEST_PEERS
    usual = peers[len(peers) * 3 // 4] if comparable else 0  # the upper quartile
    changes = []
    for record in records:
        worker = workers.get(record.machine.id) if comparable else None
        changes.append(Change(record).set(outlier=_outlier(record, worker, previous, usual, queue)))

    events = []
    if previous.problem:
        events.append(Event("fleet.queue_readable", fleet, reason="its counts were read"))
    # The threshold for clearing is lower, so that the state does not flap.
    threshold = queue.at_least / 2 if previous.all_failing else queue.at_least
    all_failing = queue.counts == "failed" and usual >= threshold
    if all_failing and not previous.all_failing:
        reason = "many workers fail in the same way, so the job is blamed, and no machine"
        events.append(Event("fleet.job_failing", fleet, reason=reason))
    return changes, QueueCounts(now, workers, all_failing), events


def note_unreadable(
    problem: str, records: Sequence[MachineRecord], previous: QueueCounts, fleet: str
) -> tuple[list[Change], QueueCounts, list[Event]]:
    """With no counts, no machine stays an outlier."""
    changes = [Change(record).set(outlier=None) for record in records]
    events = [] if previous.problem else [Event("fleet.queue_unreadable", fleet, reason=problem)]
    return changes, replace(previous, problem=problem), events


def _counts_by_machine(
    counts: Mapping[str, float], records: Sequence[MachineRecord]
) -> dict[str, float]:
    """Match workers to machines by name, id or address. A name that machines share is ignored."""
    owners: dict[str, set[str]] = {}
    for machine in (record.machine for record in records):
        for name in (machine.name, machine.id, machine.private_address, machine.public_address):
            if name:
                owners.setdefault(name.lower(), set()).add(machine.id)
    totals: dict[str, float] = {}
    for worker_name, number in counts.items():
        ids = owners.get(worker_name.lower()) or owners.get(
            worker_name.lower().partition(".")[0], set()
        )
        if len(ids) == 1:
            (machine_id,) = ids
            totals[machine_id] = totals.get(machine_id, 0) + number
    return totals


def _count_worker(
    record: MachineRecord, count: float, previous: QueueCounts, queue: QueueSettings, now: float
) -> WorkerCounts:
    """Score one worker, leaving out what was counted before our first reading or this boot.

    The exception is jobs in flight at the fleet's very first reading, which all count.
    """
    last = previous.tallies.get(record.machine.id)
    if last is None or last.boot_id != record.boot_id:
        from_the_start = queue.counts == "in_flight" and not previous.read_at
        floor = 0 if from_the_start else count
        return WorkerCounts(count, count - floor, floor, record.boot_id)
    if queue.counts == "in_flight":
        floor = min(last.floor, count)
        return WorkerCounts(count, count - floor, floor, record.boot_id)
    fading = math.exp(-max(now - previous.read_at, 0) / _FADES_IN)
    score = last.score * fading + max(count - last.count, 0)
    return WorkerCounts(count, round(score, 2), 0, record.boot_id)


def _outlier(
    record: MachineRecord,
    worker: WorkerCounts | None,
    previous: QueueCounts,
    usual: float,
    queue: QueueSettings,
) -> Symptom | None:
    if worker is None or worker.score < max(queue.at_least, queue.factor * usual):
        return None
    if record.outlier:
        return record.outlier
    last = previous.tallies.get(record.machine.id)
    if last is None or worker.count <= last.count:
        return None  # a new outlier's count must have risen since the last reading
    what = "recent failures" if queue.counts == "failed" else "jobs in flight"
    return Symptom(
        "work.fails_fast",
        f"it has {worker.score:.0f} {what} where most of its peers have {usual:.0f} or fewer",
        {"count": round(worker.score), "peers": round(usual)},
    )
