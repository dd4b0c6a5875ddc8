"""A socket by which a process that acts on a state can be found, and asked what is wrong.

It is in Linux's abstract namespace, so it works with the folder deleted or its disk full.
"""

import os
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from pydantic import TypeAdapter

from fleetwatch.model.alarm import Alarm
from fleetwatch.store import rows

_ALARMS: TypeAdapter[Sequence[Alarm]] = TypeAdapter(Sequence[Alarm])
_MOST_PROCESSES = 16  # on one state; more of them work, but are not found
_PATIENCE = 1.0
_LONGEST_ANSWER = 16 << 20
_CREDENTIALS = struct.Struct("iII")  # process, user, group


class Presence:
    def __init__(self, folder: Path) -> None:
        self.alarms: Sequence[Alarm] = ()
        self._folder = folder
        self._listener: socket.socket | None = None

    def announce(self) -> None:
        if self._listener:
            return
        listener = socket.socket(socket.AF_UNIX)
        for address in _addresses(self._folder):
            with suppress(OSError):  # it is taken
                listener.bind(address)
                listener.listen()
                self._listener = listener
                threading.Thread(target=self._answer, args=[listener], daemon=True).start()
                return
        listener.close()

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _answer(self, listener: socket.socket) -> None:
        while self._listener is listener:
            try:
                with listener.accept()[0] as asker:
                    asker.settimeout(_PATIENCE)
                    if _is_trusted(asker):
                        asker.sendall(rows.encode(_ALARMS, self.alarms).encode())
            except OSError:
                if self._listener is listener:
                    time.sleep(0.01)  # it may be out of descriptors


def processes(folder: Path) -> list[int]:
    return [_peer(connection)[0] for connection in _connections(folder)]


def alarms(folder: Path) -> list[Alarm]:
    found: list[Alarm] = []
    for connection in _connections(folder):
        with suppress(OSError, ValueError), connection.makefile("rb") as answer:
            found += _ALARMS.validate_json(answer.read(_LONGEST_ANSWER))
    return found


def _connections(folder: Path) -> Iterator[socket.socket]:
    for address in _addresses(folder):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_PATIENCE)
            connection.connect(address)
            if _is_trusted(connection):
                yield connection


def _addresses(folder: Path) -> list[str]:
    name = sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return [f"\0fleetwatch/{name}/{slot}" for slot in range(_MOST_PROCESSES)]


def _is_trusted(connection: socket.socket) -> bool:
    """Any user may take or dial such an address. A state is used by its owner, and by root."""
    ours, theirs = os.geteuid(), _peer(connection)[1]
    return theirs in (0, ours) or ours == 0


def _peer(connection: socket.socket) -> tuple[int, ...]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)
