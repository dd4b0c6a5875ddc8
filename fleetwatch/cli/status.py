"""`fleetwatch status`."""

import gc
import json
import sys
from collections.abc import AsyncIterator
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import reader_has_gone, say, write_result
from fleetwatch.model.exit_code import ExitCode

if TYPE_CHECKING:
    from fleetwatch.reports.status_board import StatusBoard


def status(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FLEET|MACHINE]...", help="Default: every fleet."),
    ] = None,
    config: ConfigFile = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it live. In a pipe, print each change.")
    ] = False,
    in_full: Annotated[
        bool, typer.Option("--all", "-a", help="A row for every machine, with its whole name.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the state of each machine, and when it was last checked.

    It reads only the store. Exits 0 if all is well, 1 if something needs attention or no fleetwatch
    has run lately, 2 for bad usage or config, 3 if the store cannot be read or the last listing
    failed.

    Example: fleetwatch status tiles --watch
    """
    gc.set_threshold(200_000 if watch else 0)  # records have no reference cycles to collect

    from fleetwatch.cli import process
    from fleetwatch.reports.status_board import board_text
    from fleetwatch.services import read_only
    from fleetwatch.services.status import StatusReader

    async def work() -> ExitCode:
        settings = read_only.read_config(config)
        with closing(await read_only.open_store(settings)) as store:
            reader = StatusReader(settings, store, await store.clock())
            first = await reader.read(names or ())
            if watch:
                readings = reader.watch(first, process.stop_event(ExitCode.OK))
                await _keep_showing(readings, in_full, as_json)
                return ExitCode.OK
        text = json.dumps(first.as_json()) if as_json else board_text(first, in_full=in_full)
        write_result(f"{text}\n")
        return first.exit_code

    process.run_and_exit(work(), as_json=as_json)


async def _keep_showing(
    readings: AsyncIterator[tuple["StatusBoard", str]], in_full: bool, as_json: bool
) -> None:
    """On a terminal, redraw the screen. In a pipe, print only when something has changed."""
    from rich.console import Console

    from fleetwatch.notify.messages import with_time
    from fleetwatch.reports.status_board import board_screen, board_text

    console, printed = Console(), None
    is_live = sys.stdout.isatty() and not console.is_dumb_terminal and not as_json
    if is_live:
        console.set_alt_screen(True)
    try:
        async for latest, stale_reason in readings:
            if reader_has_gone():
                return
            if is_live:
                print(board_screen(latest, stale_reason, in_full=in_full), end="", flush=True)
            elif (fingerprint := (latest.fingerprint, stale_reason)) != printed:
                printed = fingerprint
                if stale_reason:
                    say(f"fleetwatch: {stale_reason}", sys.stderr)
                elif as_json:
                    say(json.dumps(latest.as_json()))
                else:
                    say(f"{with_time('')}\n{board_text(latest, in_full=in_full)}\n")
    finally:
        if is_live:
            console.set_alt_screen(False)
