"""Find the worker that fails fast: far out of line with its peers, by the queue's own counts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import QueueSettings
from fleetwatch.model.events import Change, Event
from fleetwatch.model.fleet_record import QueueCounts, WorkerCounts
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord

_MEMORY = 600  # seconds in which a failure fades to a third of its weight
_FEWEST_PEERS = 2


def apply_counts(
    counts: Mapping[str, float],
    records: Sequence[MachineRecord],
    work: QueueCounts,
    queue: QueueSettings,
    fleet: str,
    now: float,
) -> tuple[list[Change], QueueCounts, list[Event]]:
    named = _by_machine(counts, records)
    if counts and not named and any(each.verdict for each in records):
        example = next(iter(counts))
        return note_unreadable(
            f'no worker, such as "{example}", names a machine', records, work, fleet
        )

    running = [each for each in records if each.machine.power is Power.RUNNING and each.boot_id]
    tallies = {
        each.machine.id: _tally(each, named.get(each.machine.id, 0), work, queue, now)
        for each in running
    }
    scores = sorted(tally.score for tally in tallies.values())
    # An idle worker says nothing of how many jobs a busy one should hold.
    peers = [score for score in scores[:-1] if score > 0 or queue.counts == "failed"]
    comparable = len(peers) >= _FEWEST_PEERS
    usual = peers[len(peers) * 3 // 4] if comparable else 0  # the upper quartile
    changes = [
        Change(each).set(
            outlier=_outlier(each, tallies.get(each.machine.id), work, usual, queue)
            if comparable
            else None
        )
        for each in records
    ]

    events = []
    if work.problem:
        events.append(Event("fleet.queue_readable", fleet, reason="its counts were read"))
    threshold = queue.at_least / 2 if work.all_failing else queue.at_least  # or it would flap
    all_failing = queue.counts == "failed" and usual >= threshold
    if all_failing and not work.all_failing:
        reason = "many workers fail alike, so the job is at fault, and no machine is blamed"
        events.append(Event("fleet.job_failing", fleet, reason=reason))
    return changes, QueueCounts(now, tallies, all_failing), events


def note_unreadable(
    problem: str, records: Sequence[MachineRecord], work: QueueCounts, fleet: str
) -> tuple[list[Change], QueueCounts, list[Event]]:
    changes = [Change(each).set(outlier=None) for each in records]
    events = [] if work.problem else [Event("fleet.queue_unreadable", fleet, reason=problem)]
    return changes, replace(work, problem=problem), events


def _by_machine(counts: Mapping[str, float], records: Sequence[MachineRecord]) -> dict[str, float]:
    """A worker may go by its machine's name, id or address. A shared name convicts nobody."""
    owners: dict[str, set[str]] = {}
    for machine in (record.machine for record in records):
        for name in (machine.name, machine.id, machine.private_address, machine.public_address):
            if name:
                owners.setdefault(name.lower(), set()).add(machine.id)
    totals: dict[str, float] = {}
    for worker, number in counts.items():
        ids = owners.get(worker.lower()) or owners.get(worker.lower().partition(".")[0], set())
        if len(ids) == 1:
            (machine_id,) = ids
            totals[machine_id] = totals.get(machine_id, 0) + number
    return totals


def _tally(
    record: MachineRecord, count: float, work: QueueCounts, queue: QueueSettings, now: float
) -> WorkerCounts:
    """What was counted before we looked, or before this boot, is not held against it."""
    last = work.tallies.get(record.machine.id)
    if last is None or last.boot_id != record.boot_id:
        from_the_start = queue.counts == "in_flight" and not work.read_at
        floor = 0 if from_the_start else count
        return WorkerCounts(count, count - floor, floor, record.boot_id)
    if queue.counts == "in_flight":
        floor = min(last.floor, count)
        return WorkerCounts(count, count - floor, floor, record.boot_id)
    fading = math.exp(-max(now - work.read_at, 0) / _MEMORY)
    score = last.score * fading + max(count - last.count, 0)
    return WorkerCounts(count, round(score, 2), 0, record.boot_id)


def _outlier(
    record: MachineRecord,
    tally: WorkerCounts | None,
    work: QueueCounts,
    usual: float,
    queue: QueueSettings,
) -> Symptom | None:
    if tally is None or tally.score < max(queue.at_least, queue.factor * usual):
        return None
    if record.outlier:
        return record.outlier
    last = work.tallies.get(record.machine.id)
    if last is None or tally.count <= last.count:
        return None  # it must be seen to get worse
    what = "recent failures" if queue.counts == "failed" else "jobs in flight"
    return Symptom(
        "work.fails_fast",
        f"it has {tally.score:.0f} {what} where most of its peers have {usual:.0f} or fewer",
        {"count": round(tally.score), "peers": round(usual)},
    )
