"""`fleetwatch wait`."""

import signal
from typing import Annotated

import typer

from fleetwatch.cli.hosts import FleetName, HostFilePath, HostFormat, Slots, hand_over, unless_dash
from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import Format

_TIME_TO_STOP = 15  # it may have a stopped machine to tell of


def wait(
    fleet: FleetName,
    at_least: Annotated[
        int | None,
        typer.Option("--min", metavar="N", min=1, help="Default: the fleet's size, else all."),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Then exit 1.")] = "20m",
    repair: Annotated[
        bool, typer.Option("--repair", help="Reboot, then move, stragglers in observe mode too.")
    ] = False,
    hostfile: HostFilePath = None,
    form: HostFormat = Format.PLAIN,
    slots: Slots = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Wait until enough machines are good, and hand over their addresses.

    A good machine runs, answers SSH and needs no repair. In repair mode, one that offers no SSH
    within boot_grace is rebooted, and moved if that fails.

    Example: fleetwatch wait train --min 125 --repair --hostfile hosts --format openmpi
    """
    from fleetwatch import app
    from fleetwatch.cli import process, progress
    from fleetwatch.services import arguments, targets
    from fleetwatch.services.wait import fleet_view, host_list
    from fleetwatch.services.wait.wait import Wait

    async def work() -> ExitCode:
        seconds = arguments.duration_option("--timeout", timeout)
        settings = app.read_config(config)
        chosen = targets.fleet_named(fleet, settings)
        host_file = host_list.HostFile(unless_dash(hostfile), form, slots)
        host_file.check()
        # A terminal that closes must not leave a machine between its stop and its start.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        async with app.opened(settings) as state:
            shown = progress.StderrProgress()
            waiting = Wait(
                chosen,
                settings.fleet,
                app.world_for(state, lambda _: None, "wait"),
                fleet_view.rehearser(settings),
                shown,
                timeout=seconds,
                at_least=at_least,
                repair=repair,
            )
            with process.acting():
                found = await waiting.run(process.stop_event(ExitCode.ATTENTION, _TIME_TO_STOP))
            shown.clear()
            return hand_over(found, host_file, as_json)

    process.finish(work(), as_json=as_json)
