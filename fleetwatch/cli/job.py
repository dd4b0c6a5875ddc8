"""The commands for jobs."""

from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.people import Timeout

Name = Annotated[str, typer.Argument(metavar="JOB", help="The name of a [[job]].")]
AssumeDead = Annotated[
    bool,
    typer.Option(
        "--assume-dead", help="Vouch that it no longer runs on the machines that do not answer."
    ),
]

jobs = typer.Typer(rich_markup_mode=None, no_args_is_help=True)


@jobs.callback()
def job() -> None:
    """See and steer the commands that fleetwatch keeps running.

    Example: fleetwatch job status
    """


@jobs.command()
def status(
    name: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="Show this one, with its members.")
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Say how jobs stood when fleetwatch last looked.

    Exits 1 if one needs attention.

    Example: fleetwatch job status llm
    """
    from fleetwatch.cli import job_status, process

    process.finish(job_status.status(name, config, as_json), as_json=as_json)


@jobs.command()
def start(
    name: Name,
    assume_dead: AssumeDead = False,
    timeout: Timeout = "5m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Launch a job that is stopped, done or failed, or in observe mode.

    A job that is running is left as it is.

    Example: fleetwatch job start llm
    """
    from fleetwatch.cli import job_orders, process

    errand = job_orders.JobErrand("start", as_json)
    process.finish(errand.run(name, config, timeout, assume_dead), as_json=as_json)


@jobs.command()
def stop(
    name: Name,
    assume_dead: AssumeDead = False,
    timeout: Timeout = "5m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a job on all its machines, until `job start`.

    Example: fleetwatch job stop llm
    """
    from fleetwatch.cli import job_orders, process

    errand = job_orders.JobErrand("stop", as_json)
    process.finish(errand.run(name, config, timeout, assume_dead), as_json=as_json)


@jobs.command()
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
    from fleetwatch.cli import job_logs, process

    work = job_logs.logs(name, config, machine, generation, lines, as_json)
    process.finish(work, as_json=as_json)


def register(app: typer.Typer) -> None:
    app.add_typer(jobs, name="job")
