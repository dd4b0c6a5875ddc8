"""The work of each command, in a module of the command's name. `cli` parses and prints.

`--help` imports this file, so it holds only what the two layers share: two errors that end a
command with a message and no traceback, and the way to report progress.
"""

from typing import Protocol


class UsageError(Exception):
    """What was asked for cannot be done. The message names the cause, and gives a hint."""


class Unreachable(Exception):
    """A cloud could not be read, so nothing was done."""


class Progress(Protocol):
    """How a long command reports its progress to the user."""

    def tell(self, news: str) -> None:
        """Print a line about something that has happened."""

    def show(self, state: str, waited: float, *, in_pipes: bool = True) -> None:
        """Show the current state. On a terminal, it replaces the previous one."""
