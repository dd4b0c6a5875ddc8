"""When a start that found no capacity is tried again ahead of its own back-off.

Machines of one size wait for the same capacity. So when one of them comes up, the rest try at once.
And while capacity comes and goes, they take turns to try, so that its return is soon noticed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.events import Change
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import CallState, Repair, RepairStep
from fleetwatch.policy import repair as repairs

_REST_AFTER_A_SUCCESS = 30  # between one machine's tries: half of the rate that Azure allows
_BETWEEN_TURNS = 20
_REST_BETWEEN_TURNS = 75
_TURNS_LAST = 3600  # after a machine came up. A longer shortage is left to the back-off.


def retry_early(
    records: Iterable[MachineRecord], now: float, *, take_turns: bool
) -> tuple[list[Change], float]:
    """The changes that make starts due now, and when the next will be, which may be infinite."""
    by_size = defaultdict(list)
    for record in records:
        by_size[record.machine.size].append(record)
    tries = [early for alike in by_size.values() for early in _early_tries(alike, now, take_turns)]
    changes = [repairs.retry_now(Change(record)) for record, at in tries if at <= now]
    return changes, min((at for _, at in tries if at > now), default=math.inf)


def _early_tries(
    alike: Sequence[MachineRecord], now: float, take_turns: bool
) -> Iterator[tuple[MachineRecord, float]]:
    """Machines of one size that are to try early, each with its time."""
    came_up = max(map(_came_up_at, alike))
    starts = [
        (record, record.repair)
        for record in alike
        if record.repair and record.repair.step is RepairStep.START and not record.block
    ]
    waiting = [(record, repair) for record, repair in starts if _backs_off(repair, now)]
    for record, repair in waiting:
        if repair.called_at < came_up:
            yield record, repair.called_at + _REST_AFTER_A_SUCCESS

    if take_turns and waiting and now < came_up + _TURNS_LAST:
        record, repair = min(waiting, key=lambda start: start[1].called_at)
        last_try = max(now if _is_due(other, now) else other.called_at for _, other in starts)
        if repair.called_at >= came_up:
            yield record, max(last_try + _BETWEEN_TURNS, repair.called_at + _REST_BETWEEN_TURNS)


def _came_up_at(record: MachineRecord) -> float:
    """When we saw it get a host, whoever started it."""
    was_seen = record.machine.power is Power.RUNNING and record.power_since > record.adopted_at
    return record.power_since if was_seen else -math.inf


def _backs_off(repair: Repair, now: float) -> bool:
    """Whether the start waits after finding no capacity, and the cloud did not ask for the wait."""
    failure = repair.failure
    is_ours = failure is not None and failure.kind is ErrorKind.CAPACITY and not failure.retry_after
    return is_ours and repair.call is CallState.NONE and now < repair.retry_at


def _is_due(repair: Repair, now: float) -> bool:
    return repair.call is CallState.NONE and now >= repair.retry_at
