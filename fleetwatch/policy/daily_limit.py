"""`per_day`: how many repairs fleetwatch may begin in a whole fleet, in any 24 hours.

A repair is counted as it begins, in the transaction that stores it, so two machines cannot both
take the last place. A person's orders are neither counted nor blocked.
"""

from collections.abc import Iterable
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode, Need
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration, plural

_DAY = 24 * 3600


def check_daily_limit(need: Need, situation: Situation) -> Block | None:
    per_day, now = situation.fleet.limits.per_day, situation.now
    if per_day is None or not _counts(need):
        return None
    begun = _within_a_day(situation.state.repairs_begun, now)
    if len(begun) < per_day:
        return None
    return Block(
        BlockCode.PER_DAY,
        f"the fleet has had {plural(len(begun), 'repair')} in 24 hours, and per_day is {per_day}; "
        f"the next may begin in {duration(begun[-per_day] + _DAY - now)}, "
        "or by `fleetwatch repair`",
    )


def with_repairs_begun(
    state: FleetRecord,
    fleet: Fleet,
    changed: Iterable[tuple[MachineRecord | None, MachineRecord]],
    now: float,
) -> FleetRecord:
    """Count the repairs that these changes begin, and forget those that end with nothing done."""
    if fleet.limits.per_day is None:
        return state
    begun = list(state.repairs_begun)
    for before, after in changed:
        old, new = before.repair if before else None, after.repair
        if old and new and old.began == new.began:
            continue
        if before and old and _counts(old.need) and old.began in begun:
            was_refused = after.refusal not in (None, before.refusal)
            if was_refused or not old.has_touched:
                begun.remove(old.began)
        if new and _counts(new.need):
            begun.append(new.began)
    if tuple(begun) == state.repairs_begun:
        return state
    return replace(state, repairs_begun=_within_a_day(begun, now))


def _counts(need: Need) -> bool:
    return need.order is None and need.remedy.is_limited and need.remedy.is_repair_attempt


def _within_a_day(times: Iterable[float], now: float) -> tuple[float, ...]:
    return tuple(sorted(at for at in times if now < at + _DAY))
