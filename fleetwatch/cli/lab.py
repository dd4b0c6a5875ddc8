"""`fleetwatch lab`: run the pretend cloud, and control it from another terminal.

The lab is imported only once a command runs, so that `--help` stays quick.
"""

import os
import sys
from collections.abc import Coroutine
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from fleetwatch.config.lab_choices import DEFAULT_LAB_CLOUDS, LabClouds

T = TypeVar("T")

app = typer.Typer(rich_markup_mode=None, add_completion=False)


class Switch(StrEnum):
    """The argument of `lab capacity`."""

    ON = "on"
    OFF = "off"


_DEFAULT_FOLDER = Path("fleetwatch-lab")

Name = Annotated[str, typer.Argument(help="A machine, as `fleetwatch lab list` shows it.")]
Folder = Annotated[
    Path | None,
    typer.Option("--dir", metavar="DIR", help=f"The lab's folder.  [default: {_DEFAULT_FOLDER}]"),
]


@app.callback(invoke_without_command=True)
def lab(
    context: typer.Context,
    cloud: Annotated[
        LabClouds, typer.Option(help="Which cloud has machines.")
    ] = DEFAULT_LAB_CLOUDS,
    machines: Annotated[
        int, typer.Option(min=1, max=200, metavar="N", help="Machines in each cloud.")
    ] = 8,
    folder: Folder = None,
) -> None:
    """Run a pretend cloud to try fleetwatch on.

    With no command it runs until Ctrl-C. The commands act on it from another terminal.

    Example: fleetwatch lab --cloud both --machines 4
    """
    context.obj = folder or _DEFAULT_FOLDER
    if context.invoked_subcommand is None:
        from fleetwatch.lab.playground import run_playground

        _run(run_playground(context.obj, cloud, machines, _say), context.obj)


@app.command()
def evict(
    context: typer.Context,
    name: Name,
    onto_bad_card: Annotated[
        bool, typer.Option("--onto-bad-card", help="Bring it back on a card with ECC errors.")
    ] = False,
    folder: Folder = None,
) -> None:
    """Evict a spot machine.

    Example: fleetwatch lab evict a10-01 --onto-bad-card
    """
    _order(folder or context.obj, "evict-onto-bad-card" if onto_bad_card else "evict", name)


@app.command("break")
def break_gpu(context: typer.Context, name: Name, folder: Folder = None) -> None:
    """Give a machine's GPU uncorrectable ECC errors.

    Example: fleetwatch lab break a10-02
    """
    _order(folder or context.obj, "break", name)


@app.command()
def stop(context: typer.Context, name: Name, folder: Folder = None) -> None:
    """Stop a machine, as a person would.

    Example: fleetwatch lab stop a10-03
    """
    _order(folder or context.obj, "stop", name)


@app.command()
def start(context: typer.Context, name: Name, folder: Folder = None) -> None:
    """Start a machine, as a person would.

    Example: fleetwatch lab start a10-03
    """
    _order(folder or context.obj, "start", name)


@app.command()
def capacity(context: typer.Context, state: Switch, folder: Folder = None) -> None:
    """Let machines start (on), or run out of capacity (off).

    Example: fleetwatch lab capacity off
    """
    _order(folder or context.obj, "capacity", state)


@app.command("list")
def list_machines(context: typer.Context, folder: Folder = None) -> None:
    """Show the machines as they really are.

    Example: fleetwatch lab list
    """
    _order(folder or context.obj, "list")


def _order(folder: Path, *words: str) -> None:
    from fleetwatch.lab.playground import give_order

    _say(_run(give_order(folder, *words), folder))


def _run(work: Coroutine[Any, Any, T], folder: Path) -> T:
    import asyncio

    from fleetwatch.lab import LabError

    try:
        return asyncio.run(work)
    except LabError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"the lab cannot use {folder} ({error.strerror}); choose another with --dir")


def _refuse(message: str) -> NoReturn:
    typer.echo(f"fleetwatch: {message}", err=True)
    raise typer.Exit(2)


def _say(text: str) -> None:
    try:
        typer.echo(text)
    except BrokenPipeError:
        # The reader has closed the pipe, but the lab must keep running.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
