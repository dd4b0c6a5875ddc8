"""`fleetwatch hosts`, and the options and printing that `wait` shares with it."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.cli.output import say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import Format

if TYPE_CHECKING:
    from fleetwatch.services.wait.host_list import HostFile, HostList

FleetName = Annotated[str, typer.Argument(metavar="FLEET", help="As named in the config.")]
HostFilePath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Write the hosts here. Default: print them."),
]
HostFormat = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="Whose host file it is.")
]
Slots = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="For each host. Default: its GPUs.")
]


def hosts(
    fleet: FleetName,
    hostfile: HostFilePath = None,
    form: HostFormat = Format.PLAIN,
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
    from fleetwatch.services import targets
    from fleetwatch.services.wait.host_list import HostFile
    from fleetwatch.services.wait.hosts import good_now

    async def work() -> ExitCode:
        settings = app.read_config(config)
        chosen = targets.fleet_named(fleet, settings)
        host_file = HostFile(unless_dash(hostfile), form, slots)
        host_file.check()
        return hand_over(await good_now(chosen, settings), host_file, as_json)

    process.finish(work(), as_json=as_json)


def hand_over(found: "HostList", host_file: "HostFile", as_json: bool) -> ExitCode:
    """Standard output gets only the hosts, or the JSON document."""
    say("\n".join(found.explanation(with_lacks=not as_json)), sys.stderr)
    host_file.write(found)
    if as_json:
        say(json.dumps(found.as_json(host_file), indent=2))
    elif found.handed_over and not host_file.path:
        say(host_file.text(found).rstrip("\n"))
    return found.exit_code


def unless_dash(path: Path | None) -> Path | None:
    return None if path == Path("-") else path
