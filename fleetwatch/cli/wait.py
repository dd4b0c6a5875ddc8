"""`fleetwatch wait` and `hosts`, which both print or write a list of hosts."""

import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import HostfileFormat

if TYPE_CHECKING:
    from fleetwatch.services.hosts import HostFile, HostList


FleetName = Annotated[str, typer.Argument(metavar="FLEET", help="As named in the config.")]
HostFilePath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Write the hosts here. Default: print them."),
]
HostFormat = Annotated[
    HostfileFormat, typer.Option("--format", case_sensitive=False, help="The host file's format.")
]
Slots = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Slots per host. Default: its GPUs.")
]

_TIME_TO_STOP = 15  # longer than usual, so that `wait` can report machines left stopped


def wait(
    fleet: FleetName,
    at_least: Annotated[
        int | None,
        typer.Option("--min", metavar="N", min=1, help="Default: the fleet's size, else all."),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Then exit 1.")] = "20m",
    repair: Annotated[
        bool, typer.Option("--repair", help="Reboot, then move, stragglers in any mode.")
    ] = False,
    hostfile: HostFilePath = None,
    form: HostFormat = HostfileFormat.PLAIN,
    slots: Slots = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Wait until enough machines are good, and print their addresses.

    A good machine runs, answers SSH and needs no repair. In repair mode, one that offers no SSH
    within boot_grace is rebooted, and moved if that fails.

    Example: fleetwatch wait train --min 125 --repair --hostfile hosts --format openmpi
    """
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments
    from fleetwatch.services.hosts import HostFile, dry_runner
    from fleetwatch.services.wait import Wait

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        chosen = arguments.fleet_named(fleet, settings)
        host_file = HostFile(_unless_dash(hostfile), form, slots)
        host_file.check()
        # A terminal that closes must not leave a machine between its stop and its start.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        async with app.open_resources(settings) as resources:
            shown = progress.StderrProgress()
            waiting = Wait(
                chosen,
                settings.fleet,
                app.build_dependencies(resources, lambda _: None, "wait"),
                dry_runner(settings),
                shown,
                timeout=seconds,
                at_least=at_least,
                repair=repair,
            )
            with process.acting():
                found = await waiting.run(process.stop_event(ExitCode.ATTENTION, _TIME_TO_STOP))
            shown.clear()
            return _hand_over(found, host_file, as_json)

    process.run_and_exit(work(), as_json=as_json)


def hosts(
    fleet: FleetName,
    hostfile: HostFilePath = None,
    form: HostFormat = HostfileFormat.PLAIN,
    slots: Slots = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the addresses of the machines that are good now.

    It lists and probes afresh, and changes nothing. It exits 1 if none is good.

    Example: fleetwatch hosts train --format deepspeed
    """
    from fleetwatch import app
    from fleetwatch.cli import process
    from fleetwatch.services import arguments
    from fleetwatch.services.hosts import HostFile, list_fit_hosts

    async def work() -> ExitCode:
        settings = app.read_config(config)
        chosen = arguments.fleet_named(fleet, settings)
        host_file = HostFile(_unless_dash(hostfile), form, slots)
        host_file.check()
        return _hand_over(await list_fit_hosts(chosen, settings), host_file, as_json)

    process.run_and_exit(work(), as_json=as_json)


def _hand_over(found: "HostList", host_file: "HostFile", as_json: bool) -> ExitCode:
    """Standard output gets only the hosts, or the JSON document."""
    say("\n".join(found.explanation(with_lacks=not as_json)), sys.stderr)
    host_file.write(found)
    if as_json:
        say(json.dumps(found.as_json(host_file), indent=2))
    elif found.handed_over and not host_file.path:
        say(host_file.text(found).rstrip("\n"))
    return found.exit_code


def _unless_dash(path: Path | None) -> Path | None:
    return None if path == Path("-") else path
