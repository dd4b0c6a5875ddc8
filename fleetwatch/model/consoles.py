"""What a machine's serial console showed while a boot offered no SSH."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SerialConsole:
    """The one reading of the console that a silent boot gets."""

    unanswered_since: float  # identifies the boot
    end: str = ""  # its last lines, safe to show; empty if it could not be read
