"""The commands by which a person steps in. They work whether or not a daemon runs."""

from pathlib import Path
from typing import Annotated

import typer

from fleetwatch.cli.options import AsJson, ConfigFile

Names = Annotated[
    list[str], typer.Argument(metavar="NAME...", help="Machines, by name or id, or fleets.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even for a whole fleet.")]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="For the event log.")]
Timeout = Annotated[
    str, typer.Option(metavar="DURATION", help="Stop following after this. The order stands.")
]


def hold(
    names: Names,
    lasting: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Default: until released.")
    ] = None,
    reason: Reason = "",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop all action on machines or a fleet. They are still probed.

    Example: fleetwatch hold a10-17 --for 2h --reason "debugging"
    """
    from fleetwatch.cli import holds, process

    process.finish(holds.hold(names, config, lasting, reason, yes, as_json), as_json=as_json)


def release(
    names: Names,
    reason: Reason = "",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a hold.

    Example: fleetwatch release a10-17
    """
    from fleetwatch.cli import holds, process

    process.finish(holds.release(names, config, reason, yes, as_json), as_json=as_json)


def repair(
    names: Names,
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot, instead of moving.")] = False,
    timeout: Timeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Move machines to new hardware now, whatever their verdict.

    A move wipes scratch disks. A fleet is moved a fifth at a time.

    Example: fleetwatch repair a10-17
    """
    _order("reboot" if reboot else "move", names, config, timeout, yes, as_json)


def down(
    names: Names,
    timeout: Timeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop machines or a fleet, and leave them off.

    Example: fleetwatch down tiles --yes
    """
    _order("down", names, config, timeout, yes, as_json)


def up(
    names: Names,
    timeout: Timeout = "30m",
    yes: Yes = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Start machines or a fleet, and probe them.

    Example: fleetwatch up tiles --yes
    """
    _order("up", names, config, timeout, yes, as_json)


def repin(
    machine: Annotated[str, typer.Argument(help="Its name or id.")], config: ConfigFile = None
) -> None:
    """Accept a machine's new SSH host key at the next probe.

    Example: fleetwatch repin gpu1
    """
    from fleetwatch.cli import holds, process

    process.finish(holds.repin(machine, config))


def _order(
    kind: str, names: list[str], config: Path | None, timeout: str, yes: bool, as_json: bool
) -> None:
    from fleetwatch.cli import orders, process
    from fleetwatch.model.orders import OrderKind

    errand = orders.Errand(OrderKind(kind), as_json)
    process.finish(errand.run(names, config, timeout, yes), as_json=as_json)


COMMANDS = (hold, release, repair, down, up, repin)
