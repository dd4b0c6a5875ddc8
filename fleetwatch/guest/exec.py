"""Run a person's command on a guest, once, and be able to end it there."""

import asyncio
import os
import re
import secrets
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import IO

import asyncssh

from fleetwatch.guest import identity
from fleetwatch.model.machine import Machine
from fleetwatch.util.aio import background_tasks
from fleetwatch.util.text import plain

# PART command

KEPT_BYTES = 64_000  # of each end of each stream

_TIME_TO_END = 10
_LONGEST_MARK = 100

# The command gets a session of its own, and a mark in its environment for what leaves that session.
# Its time is kept here, so the limit holds even if the connection is lost. Any further line on
# standard input ends it too.
_SCRIPT = """\
members() {{
  {{ grep -lsE "[)] [^Z] [0-9]+ [0-9]+ $pid " /proc/[0-9]*/stat
    # One build of BusyBox's grep needs -z to see past a NUL, and another has no -z.
    for flags in -lsFz -lsF; do grep $flags FLEETWATCH_EXEC={nonce} /proc/[0-9]*/environ; done
  }} | cut -d/ -f3 | sort -u
}}
finish() {{
  trap '' USR1 ALRM
  kill $listener $timer
  [ -z "$made" ] || rm -rf {folder}
  printf '\\n{nonce} %s\\n' "$*" >&4
  printf '\\n{nonce} %s\\n' "$*"
  exit 0
}}
end() {{
  trap '' USR1 ALRM
  for signal in TERM 0 0 0 0 0 0 0 0 0 KILL KILL KILL; do
    left=$(members)
    kill -s $signal -- -$pid $left
    [ -n "$left" ] || finish $1
    sleep 0.2 || sleep 1
  done
  finish $1 survived
}}
main() {{
  exec 3<&0 4>&2 </dev/null 2>/dev/null
  made= listener= timer=
  echo {nonce}; echo {nonce} >&4
  mkdir -m 700 {folder} && made=1{files} || {without_files}
  shell=sh; command -v bash >/dev/null && shell=bash
  apart=; command -v setsid >/dev/null && apart=setsid
  FLEETWATCH_EXEC={nonce} {variables} $apart $shell -c {line} 2>&4 3<&- 4>&- &
  pid=$!
  trap '' PIPE; trap 'end interrupted' USR1; trap 'end timeout' ALRM
  {{ read -r _ && kill -s USR1 $$; }} <&3 >/dev/null 4>&- &
  listener=$!
  if [ -n "{seconds}" ]; then
    {{ trap 'kill $!; exit' TERM; sleep {seconds} & wait $! && kill -s ALRM $$; }} \\
      >/dev/null 3<&- 4>&- &
    timer=$!
  fi
  wait $pid
  finish $?
}}
main
"""


class ExecOutcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    LOST = "lost"  # it may have run, and may still be running
    UNREACHABLE = "unreachable"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class ExecResult:
    outcome: ExecOutcome
    note: str
    status: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class ExecCommand:
    line: str
    variables: Mapping[str, str]
    folder: str  # made for it on the guest, and removed after it
    files: Mapping[str, str]  # in that folder, by name
    needs_files: bool  # if not, a full disk must not keep it from running


def new_temp_folder() -> str:
    return f"/tmp/fleetwatch-{secrets.token_hex(8)}"


async def check_identity(
    connection: asyncssh.SSHClientConnection, machine: Machine, seconds: float
) -> str | None:
    """The complaint, if there is one. A guest that does not tell passes."""
    if identity.shell_function(machine) == identity.NO_ID:
        return None
    script = identity.lookup_script(machine) + r'printf "\nanother machine: %s\n" "$another"'
    said = b""
    with suppress(OSError, asyncssh.Error):
        async with asyncio.timeout(seconds):
            process = await connection.create_process(
                "sh -s", input=script.encode(), stderr=asyncssh.DEVNULL, encoding=None
            )
            while chunk := await process.stdout.read(KEPT_BYTES):
                said = (said + chunk)[-KEPT_BYTES:]
    found = re.search(r"\nanother machine: (.+)", said.decode(errors="replace"))
    return identity.wrong_machine_message(found[1]) if found else None


async def run_command(
    connection: asyncssh.SSHClientConnection,
    command: ExecCommand,
    seconds: float | None,
    stop: asyncio.Event,
) -> ExecResult:
    nonce = secrets.token_hex(8)
    out, err = _Stream(nonce), _Stream(nonce)

    async def converse() -> None:
        with suppress(OSError, asyncssh.Error):
            # On standard input, the script never meets the login shell's own syntax.
            process = await connection.create_process("sh -s", encoding=None)
            process.stdin.write(_script(command, seconds, nonce).encode(errors="surrogateescape"))
            telling = asyncio.create_task(_tell_to_end(process.stdin, out.begun, stop))
            try:
                await asyncio.gather(out.read(process.stdout), err.read(process.stderr))
            finally:
                telling.cancel()

    talk, stopped = asyncio.create_task(converse()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([talk, stopped], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([talk], timeout=_TIME_TO_END)
        if talk.done():
            talk.result()
    finally:
        talk.cancel()
        stopped.cancel()
    return ExecResult(*_judge(out.ending), out.text, err.text, bool(out.dropped or err.dropped))


def _script(command: ExecCommand, seconds: float | None, nonce: str) -> str:
    folder = shlex.quote(command.folder)
    return _SCRIPT.format(
        nonce=nonce,
        folder=folder,
        files="".join(
            f" && printf %s {shlex.quote(text)} >{folder}/{shlex.quote(name)}"
            for name, text in command.files.items()
        ),
        without_files="finish unprepared" if command.needs_files else ":",
        variables=" ".join(f"{k}={shlex.quote(text)}" for k, text in command.variables.items()),
        line=shlex.quote(command.line),
        seconds="" if seconds is None else f"{seconds:.3f}",
    )


async def _tell_to_end(
    stdin: asyncssh.SSHWriter[bytes], begun: asyncio.Event, stop: asyncio.Event
) -> None:
    await stop.wait()
    await begun.wait()  # any sooner, the shell would take it for more of the script
    with suppress(OSError, asyncssh.Error):
        stdin.write(b"end\n")


def _judge(ending: str | None) -> tuple[ExecOutcome, str, int | None]:
    match (ending or "").split():
        case [status] if status.isdecimal():
            return (
                ExecOutcome.FAILED if int(status) else ExecOutcome.OK,
                f"exited {status}",
                int(status),
            )
        case ["timeout" | "interrupted" as why, *survived]:
            what = "ran out of time" if why == "timeout" else "was interrupted"
            how = "could not be ended; it may run as another user" if survived else "was ended"
            return ExecOutcome(why), f"{what}, and {how}", None
        case ["unprepared"]:
            return ExecOutcome.FAILED, "was not run: /tmp cannot be written", None
    return ExecOutcome.LOST, "was cut off; the command may have run, and may still be running", None


class _Stream:
    """Both ends of what came between our two marks. A login may print first, and a worker after."""

    def __init__(self, nonce: str) -> None:
        self.begun = asyncio.Event()
        self.ending: str | None = None
        self.dropped = 0
        self._first = f"{nonce}\n".encode()
        self._last = re.compile(rf"\n{nonce} ([a-z0-9 ]{{1,40}})\n".encode())
        self._kept = bytearray()

    async def read(self, source: asyncssh.SSHReader[bytes]) -> None:
        kept = self._kept
        while self.ending is None and (chunk := await source.read(1 << 16)):
            searched = max(len(kept) - _LONGEST_MARK, 0)
            kept += chunk
            if not self.begun.is_set() and (at := kept.find(self._first, searched)) >= 0:
                del kept[: at + len(self._first)]
                searched = self.dropped = 0
                self.begun.set()
            if last := self._last.search(kept, searched):
                self.ending = last[1].decode()
                del kept[last.start() :]
            room = 2 * KEPT_BYTES + (0 if self.ending else _LONGEST_MARK)
            if (excess := len(kept) - room) > 0:
                del kept[KEPT_BYTES : KEPT_BYTES + excess]
                self.dropped += excess

    @property
    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[:KEPT_BYTES] + gap + self._kept[KEPT_BYTES:]).decode(errors="replace")


# PART parcel
# Copy files to guests, as one tar archive on standard input: not every sshd offers SFTP.

_CHUNK = 1 << 17
_KEPT_COMPLAINT = 2000
_UNPACK = 'mkdir -p -- "$1" && cd -- "$1" && exec tar -xpof - >/dev/null'


def pack_archive(paths: Sequence[Path], archive: IO[bytes]) -> None:
    """Once for all, so that every machine gets the same bytes. Raises OSError."""
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path in paths:
            # A link that is named is followed. Links within a folder stay links.
            tar.add(os.path.realpath(path), name_in_archive(path), filter=_without_devices)
    archive.flush()


def name_in_archive(path: Path) -> str:
    return Path(os.path.abspath(path)).name


async def upload_archive(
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
