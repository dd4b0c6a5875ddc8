"""The list of commands. Each command imports its work when it runs, so that --help stays quick."""

from typing import Annotated

import typer

from fleetwatch import __version__
from fleetwatch.cli import (
    approve,
    check,
    completion,
    demo,
    doctor,
    drill,
    events,
    hold,
    init,
    inspect,
    job,
    lab,
    repair,
    report,
    run,
    service,
    status,
    store,
    sweep,
    wait,
    why,
)
from fleetwatch.cli import exec as exec_

app = typer.Typer(
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, credentials among them
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fleetwatch {__version__}")
        raise typer.Exit


@app.callback()
def fleetwatch(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Keep a fleet of spot and GPU machines working.

    New here? `fleetwatch demo` shows a night's work, and needs no cloud account.
    `fleetwatch init` writes a config for yours.

    Example: fleetwatch sweep --help
    """


# In the order of --help.
app.command()(sweep.sweep)
app.command()(run.run)
app.command()(check.check)
app.command()(inspect.inspect)
app.command()(hold.hold)
app.command()(hold.release)
app.command()(approve.approve)
app.command()(repair.repair)
app.command()(repair.down)
app.command()(repair.up)
app.command()(hold.repin)
app.command("init", cls=init.InitCommand, help=init.init.__doc__)(lambda: None)
app.command()(doctor.doctor)
app.command()(drill.drill)
app.command()(status.status)
app.command()(report.report)
app.command()(why.why)
app.command()(events.events)
app.command()(wait.wait)
app.command()(wait.hosts)
app.command("exec", cls=exec_.ExecCommandParser)(exec_.execute)
app.add_typer(job.group, name="job")
app.add_typer(service.group, name="service")
app.add_typer(store.group, name="store")
app.command()(demo.demo)
app.add_typer(lab.app, name="lab")
app.command()(completion.completion)
