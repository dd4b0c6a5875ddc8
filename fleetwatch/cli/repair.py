"""`fleetwatch repair`, `down` and `up`. They work whether or not a daemon runs."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile, Names, OrderTimeout, Yes, confirm
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.orders import OrderKind


def repair(
    names: Names,
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot, instead of moving.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be done; change and store nothing.")
    ] = False,
    timeout: OrderTimeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Move machines to new hardware now, whatever their verdict.

    A move wipes scratch disks. A fleet is moved at_once at a time: by default, a fifth.

    Example: fleetwatch repair a10-17
    """
    kind = OrderKind.REBOOT if reboot else OrderKind.MOVE
    if dry_run:
        _dry_run(kind, names, config, timeout, as_json)
    else:
        _order(kind, names, config, timeout, yes, as_json)


def down(
    names: Names,
    timeout: OrderTimeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop machines or a fleet, and leave them off.

    Example: fleetwatch down tiles --yes
    """
    _order(OrderKind.DOWN, names, config, timeout, yes, as_json)


def up(
    names: Names,
    timeout: OrderTimeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Start machines or a fleet, and probe them.

    Example: fleetwatch up tiles --yes
    """
    _order(OrderKind.UP, names, config, timeout, yes, as_json)


def _dry_run(
    kind: OrderKind, names: list[str], config: Path | None, timeout: str, as_json: bool
) -> None:
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import arguments
    from fleetwatch.services.repair_dry_run import dry_run_repair

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        result = await dry_run_repair(kind, names, app.read_config(config), seconds)
        say(json.dumps(result.as_json() | {"dry_run": True}, indent=2) if as_json else str(result))
        return result.exit_code

    process.run_and_exit(work(), as_json=as_json)


def _order(
    kind: OrderKind, names: list[str], config: Path | None, timeout: str, yes: bool, as_json: bool
) -> None:
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments
    from fleetwatch.services.repair import VERBS, MachineOrder

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        # A fleet can be named before it was ever listed, but a machine cannot.
        by_fleet = {name.rstrip("/") for name in names} <= {fleet.name for fleet in settings.fleet}
        async with app.open_resources(settings, create=by_fleet) as resources:
            chosen = await arguments.stored_targets(names, settings, resources.store)
            if not yes:
                confirm(VERBS[kind], chosen)
            deps = app.build_dependencies(resources, lambda _: None, kind)
            order = MachineOrder(kind, chosen, settings.fleet, deps)
            return await progress.follow_order(order, seconds, as_json=as_json)

    process.run_and_exit(work(), as_json=as_json)
