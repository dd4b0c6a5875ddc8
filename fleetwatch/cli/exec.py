"""`fleetwatch exec`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError

_COMMAND = "fleetwatch.command"
_TIME_TO_STOP = 15


class ExecCommandParser(TyperCommand):
    """Splits off the command after `--`, which the parser would otherwise add to the names."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def execute(
    context: typer.Context,
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME... -- COMMAND", help="Fleets or machines, then what to run."),
    ],
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this; its arguments follow --.")
    ] = None,
    copy: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A file or folder to copy first. May be repeated."),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where copies go. Default: the home folder."),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="End the command after this. Default: no limit."),
    ] = None,
    include_held: Annotated[
        bool, typer.Option("--include-held", help="Run on machines that are on hold too.")
    ] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Run a command on every machine at once.

    One quoted argument is a line for the shell; several are passed word for word. {head}, {rank},
    {size} and {hostfile} are filled in. It exits 0 only if the command did on every machine.

    Example: fleetwatch exec train --timeout 10m -- 'nvidia-smi -L | wc -l'
    """
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments
    from fleetwatch.services.exec import ExecRequest, Execution, choose_targets, pack_copies

    async def work() -> ExitCode:
        seconds = None if timeout is None else arguments.duration_option("--timeout", timeout)
        if to is not None and not copy:
            raise UsageError("--to says where --copy puts things; add --copy, or leave it out")
        command = ExecRequest.read(context.meta[_COMMAND], script, bool(copy))
        settings = app.read_config(config)
        with pack_copies(copy or ()) as archive:
            async with app.open_resources(settings, check=False) as resources:
                store, now = resources.store, resources.clock().steady
                targets = await choose_targets(names, settings, store, now, include_held)
                execution = Execution(command, targets, archive=archive, folder=to, timeout=seconds)
                await execution.log(store, resources.clock())
                process.on_stop_signal(execution.interrupt, ExitCode.ATTENTION, _TIME_TO_STOP)
                process.on_hangup(execution.interrupt)
                shown = progress.StderrProgress()
                report = await execution.run(store, shown)
                shown.clear()
                if as_json:
                    say(json.dumps(report.as_json(), indent=2))
                else:
                    say("\n".join([*report.paragraphs(), report.summary]))
                return report.exit_code

    process.run_and_exit(work(), as_json=as_json)
