"""`fleetwatch events`. It only reads, so it works whether or not a daemon runs."""

import sys
import time
from contextlib import closing
from typing import Annotated

import typer

from fleetwatch.cli.options import ConfigFile
from fleetwatch.cli.output import reader_has_gone, say, write_result
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError

_LIMIT_IN_A_TERMINAL = 50
_LIMIT_BEFORE_FOLLOWING = 10


def events(
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help='Such as 2h, 14:02 or "yesterday 3pm".')
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Inclusive.")] = None,
    fleet: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    machine: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name, pattern or id. Repeatable.")
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help='Such as evicted or "action.*". Repeatable.'),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", min=0, max=10**12, metavar="N", help="Only the latest N."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="One per line, as logged.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="For a spreadsheet.")] = False,
    config: ConfigFile = None,
) -> None:
    """Show what has happened, oldest first.

    Example: fleetwatch events --since yesterday --machine "a10-*" --kind evicted
    """
    from fleetwatch.cli import process
    from fleetwatch.reports.events import CSV_HEADER, csv_rows, json_lines, sentences
    from fleetwatch.services import read_only
    from fleetwatch.services.events import TypedFilters, event_filter, follow_events

    filters = TypedFilters(since, until, fleet or (), machine or (), kind or ())
    render = sentences
    if as_json or as_csv:
        render = json_lines if as_json else csv_rows
    for_person = render is sentences and sys.stdout.isatty()
    last = limit
    if limit is None and since is None:
        if follow:
            last = _LIMIT_BEFORE_FOLLOWING
        elif for_person:
            last = _LIMIT_IN_A_TERMINAL

    async def work() -> ExitCode:
        if as_json and as_csv:
            raise UsageError("--json and --csv are two formats; give one")
        if follow and until:
            raise UsageError("--follow has no end; leave out --until")
        settings = read_only.read_config(config)
        with closing(await read_only.open_store(settings)) as store:
            head, shown = await store.last_seq(), 0
            selection = await event_filter(filters, settings, store.history, time.time())
            write_result(CSV_HEADER if as_csv else "")
            async for page in store.history.pages(selection, last=last, up_to=head):
                if not write_result(render(page)):
                    return ExitCode.OK
                shown += len(page)
            if follow:
                stop = process.stop_event(ExitCode.OK)
                async for page in follow_events(store, head, selection, filters, stop):
                    if reader_has_gone():
                        break
                    write_result(render(page))
            elif for_person and not shown:
                say("No event matches.", sys.stderr)
            elif for_person and shown == last and limit is None:
                say(f"These are the latest {shown}; --since or -n gives more.", sys.stderr)
        return ExitCode.OK

    process.run_and_exit(work())
