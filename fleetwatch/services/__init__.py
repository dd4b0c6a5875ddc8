"""The work of the commands that do more than read: wait, exec, doctor, init and orders."""

from typing import Protocol

# PART errors
# The errors that end a command with a message and no traceback.


class UsageError(Exception):
    """What was asked for cannot be done. The message names the cause, and gives a hint."""


class Unreachable(Exception):
    """A cloud could not be read, so nothing was done."""


# PART progress
# How a long command tells a person what is going on.


class Progress(Protocol):
    def tell(self, news: str) -> None:
        """Something has happened."""

    def show(self, state: str, waited: float, *, in_pipes: bool = True) -> None:
        """How things stand now. It replaces the last state, where it can."""
