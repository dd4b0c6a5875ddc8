"""`fleetwatch sweep`."""

import json
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode

if TYPE_CHECKING:
    from fleetwatch.model.events import Entry
    from fleetwatch.services.sweep import SweepResult


def sweep(
    config: ConfigFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would be done; change and store nothing.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Stop after this; the next sweep does the rest.")
    ] = "10m",
    no_wait: Annotated[
        bool,
        typer.Option("--no-wait", help="Make the calls that are due, and do not wait for them."),
    ] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Print only if something changed or was done.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check every machine once, and carry out any repairs.

    Exits 0 if all is well, 1 if something needs attention, 2 for bad usage or config, 3 if a cloud
    or the store cannot be reached, 4 if another fleetwatch is acting on a fleet.

    Example: fleetwatch sweep --config fleetwatch.toml --dry-run
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.notify.messages import sentence
    from fleetwatch.services import arguments
    from fleetwatch.services.sweep import Sweep

    def on_event(entry: "Entry") -> None:
        if not quiet:
            process.say_news(sentence(entry), sys.stderr if as_json else sys.stdout)

    def on_progress(news: str) -> None:
        if not quiet:
            process.say_news(news, sys.stderr)

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        if quiet:
            process.log_only_errors()
        listen_for_stop = partial(process.stop_event, ExitCode.ATTENTION)
        sweeping = Sweep(settings, dry_run, not no_wait, on_event, on_progress, listen_for_stop)
        with process.acting():
            result = await sweeping.run(seconds)
        if as_json:
            say(json.dumps(result.as_json(), indent=2))
        elif not quiet or result.events or result.outcome.is_urgent:
            _print(result, quiet)
        return result.outcome.exit_code

    process.run_and_exit(work(), as_json=as_json)


def _print(result: "SweepResult", quiet: bool) -> None:
    from fleetwatch.cli.process import say_error
    from fleetwatch.notify.messages import sentence, with_time

    if quiet:  # the events were not printed as they came
        for entry in result.events:
            say(with_time(sentence(entry), entry["ts"]))
    if table := result.table(brief=quiet):
        say(f"\n{table}\n" if result.events else f"{table}\n")
    for problem in result.outcome.problems:
        if problem.exit_code is ExitCode.OK:
            say(str(problem))
        else:
            say_error(str(problem))
    say(result.summary())
