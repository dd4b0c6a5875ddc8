"""The errors that end a command with a message and no traceback."""


class UsageError(Exception):
    """What was asked for cannot be done. The message names the cause, and gives a hint."""


class Unreachable(Exception):
    """A cloud could not be read, so nothing was done."""
