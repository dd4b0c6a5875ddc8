"""`fleetwatch why`. It only reads, so it works whether or not a daemon runs."""

import json
import sys
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say, write_result
from fleetwatch.model.exit_code import ExitCode


def why(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A machine, job, fleet, Slurm job id or Batch JOB/TASK."
        ),
    ],
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When it went wrong. Default: the latest failure."),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for a cloud's records.")
    ] = "30s",
    offline: Annotated[
        bool, typer.Option("--offline", help="Ask neither a cloud nor Slurm.")
    ] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say why a machine, a job or a Batch task failed, with the evidence.

    For a time that fleetwatch did not watch, it asks the cloud's own records.

    Example: fleetwatch why a10-17 --at "yesterday 14:02"
    """
    from fleetwatch.cli import process
    from fleetwatch.reports.why.answer import answer_lines
    from fleetwatch.services.why import explain

    async def work() -> ExitCode:
        answer = await explain(name, at, timeout, config, offline=offline, on_asking=_say_asking)
        text = json.dumps(answer.as_json()) if as_json else "\n".join(answer_lines(answer))
        write_result(f"{text}\n")
        return ExitCode.UNREACHABLE if answer.problems else ExitCode.OK

    process.run_and_exit(work(), as_json=as_json)


def _say_asking(fleet: str) -> None:
    if sys.stderr.isatty():
        say(f"Asking the cloud about fleet {fleet}...", sys.stderr)
