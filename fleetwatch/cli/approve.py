"""`fleetwatch approve`. It works whether or not a daemon runs."""

from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.model.exit_code import ExitCode


def approve(
    machines: Annotated[
        list[str], typer.Argument(metavar="MACHINE...", help="Machines, by name or id.")
    ],
    timeout: Annotated[
        str,
        typer.Option(metavar="DURATION", help="Stop waiting after this. The approval stays."),
    ] = "30m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Let a repair that waits in ask mode go ahead.

    An approval is for the fault that `status` shows, in this boot. It lapses if either changes.

    Example: fleetwatch approve a10-17
    """
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments
    from fleetwatch.services.approve import RepairApproval

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        async with app.open_resources(settings, create=False) as resources:
            chosen = await arguments.stored_targets(machines, settings, resources.store)
            deps = app.build_dependencies(resources, lambda _: None, "approve")
            approval = RepairApproval(chosen, settings.fleet, deps)
            return await progress.follow_order(approval, seconds, as_json=as_json)

    process.run_and_exit(work(), as_json=as_json)
