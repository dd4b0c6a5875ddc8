"""`fleetwatch hold`, `release` and `repin`. They work whether or not a daemon runs."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile, Names, Yes, confirm
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services.errors import UsageError

if TYPE_CHECKING:
    from fleetwatch.services.targets import Target

Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="For the event log.")]


def hold(
    names: Names,
    lasting: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Default: until released.")
    ] = None,
    reason: Reason = "",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop all action on machines or a fleet. They are still probed.

    Example: fleetwatch hold a10-17 --for 2h --reason "debugging"
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import holds, targets

    async def work() -> ExitCode:
        seconds, settings = holds.parse_term(lasting), app.read_config(config)
        async with app.opened(settings, create=False, check=False) as state:
            chosen = await targets.resolve(names, settings, state.store)
            if not yes:
                confirm("hold", chosen)
            notes = await holds.place(chosen, seconds, reason, state.store, state.clock())
        _print(notes, chosen, as_json)
        return ExitCode.OK

    process.finish(work(), as_json=as_json)


def release(
    names: Names,
    reason: Reason = "",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a hold.

    Example: fleetwatch release a10-17
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import holds, targets

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.opened(settings, create=False, check=False) as state:
            chosen = await targets.resolve(names, settings, state.store)
            if not yes:
                confirm("release", chosen)
            notes = await holds.release(chosen, reason, settings.fleet, state.store, state.clock())
        _print(notes, chosen, as_json)
        return ExitCode.OK

    process.finish(work(), as_json=as_json)


def repin(
    machine: Annotated[str, typer.Argument(help="Its name or id.")], config: ConfigFile = None
) -> None:
    """Accept a machine's new SSH host key at the next probe.

    Example: fleetwatch repin gpu1
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import holds, targets

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.opened(settings, create=False, check=False) as state:
            (target,) = await targets.resolve([machine], settings, state.store)
            if target.is_fleet:
                raise UsageError(f"{machine} is a fleet; name the machine whose key has changed")
            await holds.repin(target, state.store, state.clock())
        say(f"The next host key that {target} offers will be pinned.")
        return ExitCode.OK

    process.finish(work())


def _print(notes: Sequence[str], targets: Sequence["Target"], as_json: bool) -> None:
    named = [{"fleet": target.fleet, "machine_id": target.machine_id} for target in targets]
    say(json.dumps({"targets": named, "notes": notes}) if as_json else "\n".join(notes))
