"""The commands that put a fleet to work."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fleetwatch.cli.options import AsJson, ConfigFile
from fleetwatch.model.hostfile import Format

FleetName = Annotated[str, typer.Argument(metavar="FLEET", help="As named in the config.")]
HostFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Write the hosts here. Default: print them."),
]
HostFormat = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="Whose host file it is.")
]
Slots = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="For each host. Default: its GPUs.")
]

_COMMAND = "fleetwatch.command"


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
    hostfile: HostFile = None,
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
    from fleetwatch.cli.process import finish
    from fleetwatch.services.wait import handover, wait

    to = handover.Handover(_unless_dash(hostfile), form, slots, as_json)
    finish(wait.run(fleet, config, at_least, timeout, repair, to), as_json=as_json)


def hosts(
    fleet: FleetName,
    hostfile: HostFile = None,
    form: HostFormat = Format.PLAIN,
    slots: Slots = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print the addresses of the machines that are good now.

    It lists and probes afresh, and changes nothing. It exits 1 if none is good.

    Example: fleetwatch hosts train --format deepspeed
    """
    from fleetwatch.cli.process import finish
    from fleetwatch.services.wait import handover, hosts

    to = handover.Handover(_unless_dash(hostfile), form, slots, as_json)
    finish(hosts.run(fleet, config, to), as_json=as_json)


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
        str | None, typer.Option(metavar="FOLDER", help="Where copies go. Default: the home.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Then end it. Default: no limit.")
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
    from fleetwatch.cli.parallel.run import Exec
    from fleetwatch.cli.process import finish

    words = context.meta[_COMMAND]
    work = Exec(words, script, copy or (), to, timeout, include_held, as_json)
    finish(work.run(names, config), as_json=as_json)


class _WithCommand(TyperCommand):
    """Keeps what follows `--` apart from the names, which the parser would run together."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[at + 1 :]
        return super().parse_args(ctx, args[:at])


def _unless_dash(path: Path | None) -> Path | None:
    return None if path == Path("-") else path


def register(app: typer.Typer) -> None:
    app.command()(wait)
    app.command()(hosts)
    app.command("exec", cls=_WithCommand)(execute)
