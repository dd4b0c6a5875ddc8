"""`hold`, `release` and `repin`: notes left in the store, for whoever acts next."""

import json
from collections.abc import Sequence
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli import targets
from fleetwatch.cli.process import UsageError, duration_option, say
from fleetwatch.cli.targets import Target
from fleetwatch.model.event import timestamp
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.orders import Hold
from fleetwatch.model.record import Record
from fleetwatch.model.text import plain, span
from fleetwatch.policy import limit
from fleetwatch.reports import renames

_LONGEST_TERM = 3650 * 86400


async def hold(
    names: Sequence[str],
    config_file: Path | None,
    lasting: str | None,
    reason: str,
    yes: bool,
    as_json: bool,
) -> ExitCode:
    seconds = duration_option("--for", lasting) if lasting is not None else None
    if seconds and seconds > _LONGEST_TERM:
        raise UsageError("--for is over ten years; leave it out to hold until released")
    config, by, reason = app.read_config(config_file), targets.person(), plain(reason, 200)
    async with app.opened(config, create=False, check=False) as state:
        chosen = await targets.resolve(names, config, state.store)
        if not yes:
            targets.confirm("hold", chosen)
        at = state.clock()
        until = seconds and at.steady + seconds
        term = f"for {span(seconds)}" if seconds else "until released"
        evidence = {"by": by, "until": seconds and timestamp(at.wall + seconds)}
        said = f"{by} holds it {term}{f': {reason}' if reason else ''}"
        await state.store.desk.hold(
            [Hold(each.fleet, each.machine_id, by, reason, until) for each in chosen],
            [each.event("hold.placed", said, evidence=evidence) for each in chosen],
            at,
        )
    lines = [f"Holding {each} {term}." for each in chosen]
    lines += [
        f"{plain(record.machine.name)} is owed a start, and gets none while it is held."
        for each in chosen
        for record in each.records
        if record.owed_start
    ]
    return _report(lines, chosen, as_json)


async def release(
    names: Sequence[str], config_file: Path | None, reason: str, yes: bool, as_json: bool
) -> ExitCode:
    config, by, reason = app.read_config(config_file), targets.person(), plain(reason, 200)
    async with app.opened(config, create=False, check=False) as state:
        chosen = await targets.resolve(names, config, state.store)
        if not yes:
            targets.confirm("release", chosen)
        at, holds = state.clock(), (await state.store.desk.tray("")).holds
        ending = {
            each: [hold for hold in holds if _is_on(hold, each)] for each in map(_key, chosen)
        }
        whole = {target.fleet for target in chosen if target.is_fleet}
        for hold, heirs in (await renames.heirs(holds, config.fleet, state.store)).items():
            for heir in heirs if heirs <= whole else ():
                ending[heir, None].append(hold)
        held = [each for each in chosen if any(h.stands(at.steady) for h in ending[_key(each)])]
        lifted = [hold for group in ending.values() for hold in group]
        said = f"{by} released it{f': {reason}' if reason else ''}"
        events = [each.event("hold.released", said, evidence={"by": by}) for each in held]
        await state.store.desk.release(lifted, events, at)
    lines = [f"Released {each}." if each in held else f"{each} had no hold." for each in chosen]
    left = [hold for hold in holds if hold not in lifted and hold.stands(at.steady)]
    lines += [line for each in chosen for record in each.records if (line := _still(record, left))]
    return _report(lines, chosen, as_json)


async def repin(name: str, config_file: Path | None) -> ExitCode:
    config = app.read_config(config_file)
    async with app.opened(config, create=False, check=False) as state:
        (target,) = await targets.resolve([name], config, state.store)
        if target.is_fleet:
            raise UsageError(f"{name} is a fleet; name the machine whose key has changed")
        event = target.event("machine.repinned", f"{targets.person()} ran `fleetwatch repin`")
        await state.store.unpin_host_key(target.records[0], event, state.clock())
    say(f"The next host key that {target} offers will be pinned.")
    return ExitCode.OK


def _key(target: Target) -> tuple[str, str | None]:
    return target.fleet, target.machine_id


def _is_on(hold: Hold, key: tuple[str, str | None]) -> bool:
    fleet, machine_id = key
    return hold.machine_id == machine_id and (machine_id is not None or hold.fleet == fleet)


def _still(record: Record, holds: Sequence[Hold]) -> str | None:
    name = plain(record.machine.name)
    if any(_is_on(hold, (record.fleet, record.machine.id)) for hold in holds):
        return f"{name} still has a hold of its own."
    if any(_is_on(hold, (record.fleet, None)) for hold in holds):
        return f"{name} is still held with its fleet, {record.fleet}."
    if limit.has_hold_tag(record.machine):
        return f"{name} is still held by its tag fleetwatch=hold."
    return None


def _report(lines: Sequence[str], chosen: Sequence[Target], as_json: bool) -> ExitCode:
    named = [{"fleet": each.fleet, "machine_id": each.machine_id} for each in chosen]
    say(json.dumps({"targets": named, "notes": lines}) if as_json else "\n".join(lines))
    return ExitCode.OK
