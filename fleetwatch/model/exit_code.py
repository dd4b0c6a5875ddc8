"""How a command ends."""

from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    """The exit codes of every command. They are public."""

    OK = 0
    ATTENTION = 1
    USAGE = 2
    UNREACHABLE = 3
    BUSY = 4


_WORST_FIRST = (
    ExitCode.USAGE,
    ExitCode.UNREACHABLE,
    ExitCode.BUSY,
    ExitCode.ATTENTION,
    ExitCode.OK,
)


def worst(codes: Iterable[ExitCode]) -> ExitCode:
    """The code to exit with when several apply."""
    return min(codes, key=_WORST_FIRST.index, default=ExitCode.OK)
