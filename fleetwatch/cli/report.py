"""`fleetwatch report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say, write_result
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError
from fleetwatch.util.text import plain


def report(
    fleets: Annotated[
        list[str] | None, typer.Argument(metavar="[FLEET]...", help="Default: every fleet.")
    ] = None,
    config: ConfigFile = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help='Such as 12h, yesterday or "1 Mar". Default: 7d.'),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")] = None,
    in_full: Annotated[
        bool, typer.Option("--all", "-a", help="List every machine, not only the worst.")
    ] = False,
    as_json: AsJson = False,
    as_csv: Annotated[
        bool, typer.Option("--csv", help="Print a row for each fleet and each machine.")
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one page with charts; - is standard output."),
    ] = None,
) -> None:
    """Say what happened, and what it cost.

    Availability, evictions, faults, repairs, failed jobs and bad cards, per fleet and machine.
    Money needs hourly_price on the fleet.

    Example: fleetwatch report --since 12h --html night.html
    """
    from fleetwatch.cli import process
    from fleetwatch.reports.usage import export, page, text
    from fleetwatch.reports.usage.text import usage_text
    from fleetwatch.services import read_only
    from fleetwatch.services.report import read_usage, save_page

    async def work() -> ExitCode:
        if [as_json, as_csv, html is not None].count(True) > 1:
            raise UsageError("give only one of --json, --csv and --html")
        usage = await read_usage(fleets or (), since, until, read_only.read_config(config))
        if as_json:
            write_result(f"{json.dumps(export.usage_json(usage))}\n")
        elif as_csv:
            write_result(export.usage_csv(usage).encode())  # a file is UTF-8 in any locale
        elif html is None:
            write_result(f"{usage_text(usage, in_full=in_full)}\n")
        elif str(html) == "-":
            write_result(page.usage_html(usage, in_full=in_full).encode())
        else:
            save_page(page.usage_html(usage, in_full=in_full), html)
            say(f"{text.headline(usage)}\nWrote {plain(str(html))}.")
        return ExitCode.OK

    process.run_and_exit(work(), as_json=as_json)
