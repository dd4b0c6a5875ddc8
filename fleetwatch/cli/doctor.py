"""`fleetwatch doctor`: test a set-up."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.util.text import plural

if TYPE_CHECKING:
    from fleetwatch.services.doctor import Doctor


def doctor(
    config: ConfigFile = None,
    fleet: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this fleet.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Log in to every running machine, not 5 per fleet.")
    ] = False,
    for_repair: Annotated[
        bool, typer.Option("--for-repair", help='Check as if every fleet had mode = "repair".')
    ] = False,
    notify: Annotated[bool, typer.Option("--notify", help="Send a test notification.")] = False,
    as_json: AsJson = False,
) -> None:
    """Test credentials, permissions, selectors, SSH and the state. Change nothing.

    Exits 0 if all is well or only warns, 1 if a check fails, 2 for a bad config or a missing
    extra, 3 if a cloud or the store cannot be reached.

    Example: fleetwatch doctor --for-repair
    """
    from fleetwatch.cli.process import run_and_exit
    from fleetwatch.services.doctor import Doctor

    checker = Doctor(every_machine=everything, for_repair=for_repair, send_test=notify)
    run_and_exit(_doctor(checker, config, fleet or [], as_json=as_json), as_json=as_json)


async def _doctor(
    checker: "Doctor", config_file: Path | None, only: list[str], *, as_json: bool
) -> ExitCode:
    from fleetwatch import app
    from fleetwatch.config import source
    from fleetwatch.services.arguments import fleet_named
    from fleetwatch.services.doctor import checks

    config = app.read_config(config_file)
    fleets = [fleet_named(name, config) for name in dict.fromkeys(only)] or config.fleet
    if sys.stderr.isatty():
        say(f"Checking {plural(len(fleets), 'fleet')}...\n", sys.stderr)
    sections = await checker.run(config, source.find(config_file), fleets)
    say(checks.report_json(sections) if as_json else checks.report_text(sections))
    return checks.exit_code(sections)
