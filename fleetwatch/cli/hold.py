"""`fleetwatch hold`, `release` and `repin`. They work whether or not a daemon runs."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile, Names, Yes, confirm
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError

if TYPE_CHECKING:
    from fleetwatch.services.arguments import Target

Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Why, for the event log.")]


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
    from fleetwatch.services import arguments
    from fleetwatch.services.hold import parse_hold_duration, place_holds

    async def work() -> ExitCode:
        seconds, settings = parse_hold_duration(lasting), app.read_config(config)
        async with app.open_resources(settings, create=False, check=False) as resources:
            targets = await arguments.stored_targets(names, settings, resources.store)
            if not yes:
                confirm("hold", targets)
            notes = await place_holds(targets, seconds, reason, resources.store, resources.clock())
        _print(notes, targets, as_json)
        return ExitCode.OK

    process.run_and_exit(work(), as_json=as_json)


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
    from fleetwatch.services import arguments
    from fleetwatch.services.hold import release_holds

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.open_resources(settings, create=False, check=False) as resources:
            targets = await arguments.stored_targets(names, settings, resources.store)
            if not yes:
                confirm("release", targets)
            notes = await release_holds(
                targets, reason, settings.fleet, resources.store, resources.clock()
            )
        _print(notes, targets, as_json)
        return ExitCode.OK

    process.run_and_exit(work(), as_json=as_json)


def repin(
    machine: Annotated[str, typer.Argument(help="Its name or id.")], config: ConfigFile = None
) -> None:
    """Accept a machine's new SSH host key at the next probe.

    Example: fleetwatch repin gpu1
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import arguments
    from fleetwatch.services.hold import unpin_host_key

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.open_resources(settings, create=False, check=False) as resources:
            (target,) = await arguments.stored_targets([machine], settings, resources.store)
            if target.is_fleet:
                raise UsageError(f"{machine} is a fleet; name the machine whose key has changed")
            await unpin_host_key(target, resources.store, resources.clock())
        say(f"The next host key that {target} offers will be pinned.")
        return ExitCode.OK

    process.run_and_exit(work())


def _print(notes: Sequence[str], targets: Sequence["Target"], as_json: bool) -> None:
    named = [{"fleet": target.fleet, "machine_id": target.machine_id} for target in targets]
    say(json.dumps({"targets": named, "notes": notes}) if as_json else "\n".join(notes))
