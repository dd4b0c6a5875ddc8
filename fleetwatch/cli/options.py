"""Options that several commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwatch.services import UsageError

if TYPE_CHECKING:
    from fleetwatch.services.arguments import Target

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="Default: $FLEETWATCH_CONFIG, ./fleetwatch.toml, "
        "~/.config/fleetwatch/config.toml, /etc/fleetwatch/config.toml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Names = Annotated[
    list[str], typer.Argument(metavar="NAME...", help="Machines, by name or id, or fleets.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even for a whole fleet.")]
OrderTimeout = Annotated[
    str, typer.Option(metavar="DURATION", help="Stop waiting after this. The order stays.")
]


def confirm(verb: str, targets: Sequence["Target"]) -> None:
    """Without --yes, ask before acting on a whole fleet."""
    fleets = " and ".join(str(target) for target in targets if target.is_fleet)
    if not fleets:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"this would {verb} all of {fleets}; add --yes if you mean that")
    print(f"{verb.capitalize()} all of {fleets}? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was done")
