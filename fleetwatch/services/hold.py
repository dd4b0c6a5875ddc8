"""`hold`, `release` and `repin`. Each only writes to the store, so it needs no daemon.

`place_holds` and `release_holds` return the lines to print.
"""

from collections.abc import Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import timestamp
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold
from fleetwatch.policy import guards
from fleetwatch.reports import status
from fleetwatch.services import UsageError
from fleetwatch.services.arguments import Target, duration_option, user_name
from fleetwatch.store.store import Store
from fleetwatch.util.text import duration, plain

_LONGEST_HOLD = 3650 * 86400
_LONGEST_REASON = 200

_Key = tuple[str, str | None]  # a fleet, and a machine's id or None for the whole fleet


def parse_hold_duration(typed: str | None) -> float | None:
    """The seconds that `--for` gives. None: until released."""
    seconds = duration_option("--for", typed) if typed is not None else None
    if seconds and seconds > _LONGEST_HOLD:
        raise UsageError("--for is over ten years; leave it out to hold until released")
    return seconds


async def place_holds(
    targets: Sequence[Target], seconds: float | None, reason: str, store: Store, at: Moment
) -> list[str]:
    by, reason = user_name(), plain(reason, _LONGEST_REASON)
    until = seconds and at.steady + seconds
    term = f"for {duration(seconds)}" if seconds else "until released"
    evidence = {"by": by, "until": seconds and timestamp(at.wall + seconds)}
    message = _with_reason(f"{by} holds it {term}", reason)
    await store.inbox.hold(
        [Hold(target.fleet, target.machine_id, by, reason, until) for target in targets],
        [target.event("hold.placed", message, evidence=evidence) for target in targets],
        at,
    )
    notes = [f"Holding {target} {term}." for target in targets]
    notes += [
        f"{plain(record.machine.name)} is owed a start, and gets none while it is held."
        for target in targets
        for record in target.records
        if record.owed_start
    ]
    return notes


async def release_holds(
    targets: Sequence[Target], reason: str, fleets: Sequence[Fleet], store: Store, at: Moment
) -> list[str]:
    by, holds = user_name(), (await store.inbox.snapshot("")).holds
    ending = {key: [hold for hold in holds if _is_on(hold, key)] for key in map(_key, targets)}
    # A hold on a fleet that was renamed ends once every fleet that took its place is released.
    whole = {target.fleet for target in targets if target.is_fleet}
    for hold, successors in (await status.successors_by_hold(holds, fleets, store)).items():
        if successors <= whole:
            for successor in successors:
                ending[successor, None].append(hold)
    held = [
        target for target in targets if any(hold.stands(at.steady) for hold in ending[_key(target)])
    ]
    lifted = [hold for group in ending.values() for hold in group]
    message = _with_reason(f"{by} released it", plain(reason, _LONGEST_REASON))
    events = [target.event("hold.released", message, evidence={"by": by}) for target in held]
    await store.inbox.release(lifted, events, at)

    notes = [
        f"Released {target}." if target in held else f"{target} had no hold." for target in targets
    ]
    left = [hold for hold in holds if hold not in lifted and hold.stands(at.steady)]
    records = (record for target in targets for record in target.records)
    return notes + [note for record in records if (note := _why_still_held(record, left))]


async def unpin_host_key(target: Target, store: Store, at: Moment) -> None:
    event = target.event("machine.repinned", f"{user_name()} ran `fleetwatch repin`")
    await store.unpin_host_key(target.records[0], event, at)


def _with_reason(message: str, reason: str) -> str:
    return f"{message}: {reason}" if reason else message


def _key(target: Target) -> _Key:
    return target.fleet, target.machine_id


def _is_on(hold: Hold, key: _Key) -> bool:
    fleet, machine_id = key
    return hold.machine_id == machine_id and (machine_id is not None or hold.fleet == fleet)


def _why_still_held(record: MachineRecord, holds: Sequence[Hold]) -> str | None:
    name = plain(record.machine.name)
    if any(_is_on(hold, (record.fleet, record.machine.id)) for hold in holds):
        return f"{name} still has a hold of its own."
    if any(_is_on(hold, (record.fleet, None)) for hold in holds):
        return f"{name} is still held with its fleet, {record.fleet}."
    if guards.has_hold_tag(record.machine):
        return f"{name} is still held by its tag fleetwatch=hold."
    return None
