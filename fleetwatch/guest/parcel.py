"""Copy files to guests, as one tar archive on standard input: not every sshd offers SFTP."""

import os
import shlex
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import asyncssh

from fleetwatch.model.text import plain
from fleetwatch.util.tasks import background_tasks

_CHUNK = 1 << 17
_KEPT_COMPLAINT = 2000
_UNPACK = 'mkdir -p -- "$1" && cd -- "$1" && exec tar -xpof - >/dev/null'


def pack(paths: Sequence[Path], archive: IO[bytes]) -> None:
    """Once for all, so that every machine gets the same bytes. Raises OSError."""
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path in paths:
            # A link that is named is followed. Links within a folder stay links.
            tar.add(os.path.realpath(path), name_of(path), filter=_without_devices)
    archive.flush()


def name_of(path: Path) -> str:
    return Path(os.path.abspath(path)).name


async def send(
    connection: asyncssh.SSHClientConnection, archive: IO[bytes], folder: str
) -> str | None:
    """Into a folder, which may be relative to the home. Returns why not, if it failed."""
    folder = "." if folder == "~" else folder.removeprefix("~/") or "."
    complaint = b""
    try:
        command = shlex.join(["sh", "-c", _UNPACK, "sh", folder])
        process = await connection.create_process(command, stdout=asyncssh.DEVNULL, encoding=None)
        async with background_tasks() as tasks:
            tasks.create_task(_feed(process.stdin, archive))
            while chunk := await process.stderr.read(_CHUNK):
                complaint = (complaint + chunk)[-_KEPT_COMPLAINT:]
            await process.wait_closed()
    except (OSError, asyncssh.Error):
        return "the connection was lost"
    if process.exit_status is None:
        return "the connection was lost"
    said = plain(complaint.decode(errors="replace"))
    return (said or f"tar exited {process.exit_status}") if process.exit_status else None


async def _feed(stdin: asyncssh.SSHWriter[bytes], archive: IO[bytes]) -> None:
    sent = 0
    with suppress(OSError, asyncssh.Error):  # how tar ended will tell
        while chunk := os.pread(archive.fileno(), _CHUNK, sent):
            stdin.write(chunk)
            sent += len(chunk)
            await stdin.drain()
        stdin.write_eof()


def _without_devices(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.isdev() else member
