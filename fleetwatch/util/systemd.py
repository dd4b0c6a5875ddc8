"""systemd's protocols: notifications, which do nothing outside systemd, and journal output."""

import os
import socket
from contextlib import suppress
from typing import TextIO

_PATIENCE = 0.25  # systemd's queue can be full at boot, and READY=1 is sent only once


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.settimeout(_PATIENCE)
        sock.connect(f"\0{address[1:]}" if address.startswith("@") else address)
        sock.send("\n".join(assignments).encode())


def watchdog_seconds() -> float | None:
    """How long systemd will wait for a sign of life."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    for_us = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(microseconds) / 1e6 if microseconds.isdecimal() and for_us else None


def is_journal(stream: TextIO | None) -> bool:
    """Whether the stream goes to the journal.

    JOURNAL_STREAM being set is not enough: a child inherits it, wherever its output goes.
    """
    journal = os.environ.get("JOURNAL_STREAM")
    if not (journal and stream):
        return False
    file = os.fstat(stream.fileno())
    return journal == f"{file.st_dev}:{file.st_ino}"


def with_priority(priority: int, text: str) -> str:
    """Prefix every line with the priority, since the journal makes an entry of each line."""
    return "\n".join(f"<{priority}>{line}" for line in text.split("\n"))
