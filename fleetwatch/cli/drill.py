"""`fleetwatch drill`. It works in any mode, and whether or not a daemon runs."""

import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services import UsageError


def drill(
    machine: Annotated[str, typer.Argument(metavar="MACHINE", help="By name or id.")],
    evict: Annotated[
        bool, typer.Option("--evict", help="Have the cloud evict it, instead of stopping it.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    timeout: Annotated[
        str,
        typer.Option(metavar="DURATION", help="Stop waiting after this. An owed start is kept."),
    ] = "45m",
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write what was seen, anonymized, for a bug report."),
    ] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Repair one healthy machine, to prove that fleetwatch can do its job there.

    It says what that will cost, and asks. Then it probes, drains, stops, starts, probes and readies
    the machine, and tests what fleetwatch assumes of your cloud.

    Exits 0 if nothing failed, 1 if a check failed or the drill was refused or cut short, 2 for bad
    usage or if you do not confirm, 3 if the cloud or the store cannot be reached.

    Example: fleetwatch drill a10-17
    """
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.clouds.recording import listening
    from fleetwatch.reports.terminal import wrap_prose
    from fleetwatch.services.arguments import duration_option
    from fleetwatch.services.drill.plan import Refused, plan_drill
    from fleetwatch.services.drill.recording import Recording
    from fleetwatch.services.drill.run import DrillRun

    async def work() -> ExitCode:
        seconds, settings = duration_option("--timeout", timeout), app.read_config(config)
        if record:
            _check_writable(record)
        recording = Recording() if record else None
        async with app.open_resources(settings) as resources:
            deps = app.build_dependencies(resources, lambda _: None, "drill")
            try:
                plan = await plan_drill(machine, settings, deps, evicts=evict)
            except Refused as refusal:
                return _report_refusal(str(refusal), as_json=as_json)
            say(wrap_prose(str(plan)), sys.stderr if as_json else sys.stdout)
            if not yes:
                _confirm()
            news = progress.StderrProgress()
            on_event = partial(progress.print_event, as_json=as_json)
            run = DrillRun(plan, settings.fleet, deps, recording, news, on_event)
            with process.acting(), listening(recording.note_answer) if recording else nullcontext():
                result = await run.run(seconds, process.stop_event(ExitCode.ATTENTION))
        say(json.dumps(result.as_json(), indent=2) if as_json else str(result))
        if record and recording:
            try:
                record.write_text(recording.as_text(result))
            except OSError as error:
                process.say_error(f"cannot write {record}: {error.strerror}")
                return ExitCode.ATTENTION
            say(f"Wrote {record}. Read it before you share it.", sys.stderr)
        return result.exit_code

    process.run_and_exit(work(), as_json=as_json)


def _report_refusal(reason: str, *, as_json: bool) -> ExitCode:
    say(f"fleetwatch: {reason}", sys.stderr)
    if as_json:
        say(json.dumps({"checks": [], "error": reason, "exit_code": ExitCode.ATTENTION}))
    return ExitCode.ATTENTION


def _check_writable(path: Path) -> None:
    """Before the drill, since what it records cannot be had again without another."""
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not (is_writable and path.parent.is_dir()):
        raise UsageError(f"--record {path} cannot be written; name a file in a folder of yours")


def _confirm() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("nothing was done, since there is no terminal to ask on; add --yes")
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was done")
