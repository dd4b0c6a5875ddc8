"""`fleetwatch job`: status, start, stop and logs."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fleetwatch.cli.options import AsJson, ConfigFile, OrderTimeout
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.util.text import plain

if TYPE_CHECKING:
    from fleetwatch.services.job import JobLogs

Name = Annotated[str, typer.Argument(metavar="JOB", help="The name of a [[job]].")]
AssumeDead = Annotated[
    bool,
    typer.Option(
        "--assume-dead", help="Assume that it no longer runs on the machines that do not answer."
    ),
]

group = typer.Typer(rich_markup_mode=None, no_args_is_help=True)


@group.callback()
def job() -> None:
    """Show and control the commands that fleetwatch keeps running.

    Example: fleetwatch job status
    """


@group.command()
def status(
    name: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="Show this one, with its members.")
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the last known state of each job.

    Exits 1 if one needs attention.

    Example: fleetwatch job status llm
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.reports import terminal
    from fleetwatch.services.job import read_jobs

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.open_resources(settings, create=False) as resources:
            found = await read_jobs(name, settings, resources.store, resources.clock().steady)
        for warning in found.warnings:
            say(warning, sys.stderr)
        if as_json:
            say(json.dumps(found.as_json(), indent=2))
        elif not found.jobs:
            say("There are no jobs. Add a [[job]] table to the config.")
        else:
            say(terminal.job_table(found.jobs))
            if name is not None and (generation := found.jobs[0].job.generation):
                say(f"\n{terminal.member_table(generation)}")
        return found.exit_code

    process.run_and_exit(work(), as_json=as_json)


@group.command()
def start(
    name: Name,
    assume_dead: AssumeDead = False,
    timeout: OrderTimeout = "5m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Launch a job that is stopped, done or failed, or in observe mode.

    A job that is running is left as it is.

    Example: fleetwatch job start llm
    """
    _order("start", name, assume_dead, timeout, config, as_json)


@group.command()
def stop(
    name: Name,
    assume_dead: AssumeDead = False,
    timeout: OrderTimeout = "5m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a job on all its machines, until `job start`.

    Example: fleetwatch job stop llm
    """
    _order("stop", name, assume_dead, timeout, config, as_json)


@group.command()
def logs(
    name: Name,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: every member that runs it.")
    ] = None,
    generation: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: the latest.")
    ] = None,
    lines: Annotated[
        int,
        typer.Option("--lines", "-n", min=1, max=10**6, metavar="N", help="From each machine."),
    ] = 100,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the end of a job's output, from its machines.

    Example: fleetwatch job logs llm --machine gpu-3 --generation 2
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services.job import fetch_logs

    async def work() -> ExitCode:
        settings = app.read_config(config)
        async with app.open_resources(settings, create=False) as resources:
            found = await fetch_logs(name, machine, generation, lines, settings, resources.store)
        if as_json:
            say(json.dumps(found.as_json(), indent=2))
        else:
            _print_logs(found)
        return found.exit_code

    process.run_and_exit(work(), as_json=as_json)


def _order(
    kind: Literal["start", "stop"],
    name: str,
    assume_dead: bool,
    timeout: str,
    config: Path | None,
    as_json: bool,
) -> None:
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments
    from fleetwatch.services.job import JobStartOrStop

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        is_configured = any(spec.name == name for spec in settings.job)
        async with app.open_resources(settings, create=is_configured) as resources:
            deps = app.build_dependencies(resources, lambda _: None, f"job {kind}")
            order = JobStartOrStop(kind, name, settings, deps, assume_dead=assume_dead)
            return await progress.follow_order(order, seconds, as_json=as_json)

    process.run_and_exit(work(), as_json=as_json)


def _print_logs(found: "JobLogs") -> None:
    for log in found.members:
        machine = log.member.machine
        if log.error:
            say(plain(f"fleetwatch: no log from {machine}: {log.error}"), sys.stderr)
        prefix = f"{plain(machine, 64)}: " if len(found.members) > 1 else ""
        if log.text:
            say("\n".join(prefix + line for line in log.lines))
