"""systemd's notification protocol: one datagram per message. Silent outside systemd."""

import os
import socket
from contextlib import suppress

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
