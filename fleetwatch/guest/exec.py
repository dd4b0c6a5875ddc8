"""The guest's side of `fleetwatch exec`: copy files there, run a command once, and end it there.

Files go as one tar archive on standard input, since not every sshd offers SFTP.
"""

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

_KEPT_BYTES = 64_000  # kept from both the start and the end of each stream

_END_TIMEOUT = 10  # seconds for the guest to end the command and confirm it
_LONGEST_MARK = 100

# The command runs in its own session, with an environment variable that identifies any process
# which leaves that session. The guest enforces the timeout, so it applies even if the connection is
# lost. Any further line on standard input also ends the command.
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

_CHUNK = 1 << 17
_KEPT_TAR_ERRORS = 2000
_UNPACK = 'mkdir -p -- "$1" && cd -- "$1" && exec tar -xpof - >/dev/null'


class ExecOutcome(StrEnum):
    """How a command ended on one machine. The values are public, in `exec --json`."""

    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    LOST = "lost"  # the command may have run, and may still be running
    UNREACHABLE = "unreachable"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class ExecResult:
    """What a command did on one machine. `note` completes "the command ..."."""

    outcome: ExecOutcome
    note: str
    status: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class ExecCommand:
    """A shell line, with the variables and files that it needs on the guest."""

    line: str
    variables: Mapping[str, str]
    folder: str  # created on the guest before the command, and removed afterwards
    files: Mapping[str, str]  # the contents of the files to write in that folder, by name
    needs_files: bool  # if False, the command runs even when a full disk prevents writing them


async def run_command(
    connection: asyncssh.SSHClientConnection,
    command: ExecCommand,
    seconds: float | None,
    stop: asyncio.Event,
) -> ExecResult:
    """Run the command until it exits. If `seconds` pass or `stop` is set, end it on the guest."""
    nonce = secrets.token_hex(8)
    out, err = _CapturedOutput(nonce), _CapturedOutput(nonce)

    async def run_script() -> None:
        with suppress(OSError, asyncssh.Error):
            # Sending the script on standard input keeps the login shell from parsing it.
            process = await connection.create_process("sh -s", encoding=None)
            process.stdin.write(_script(command, seconds, nonce).encode(errors="surrogateescape"))
            ending = asyncio.create_task(_end_when_stopped(process.stdin, out.begun, stop))
            try:
                await asyncio.gather(out.read(process.stdout), err.read(process.stderr))
            finally:
                ending.cancel()

    running, stopped = asyncio.create_task(run_script()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([running, stopped], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([running], timeout=_END_TIMEOUT)
        if running.done():
            running.result()
    finally:
        running.cancel()
        stopped.cancel()
    return ExecResult(
        *_outcome_of(out.ending), out.text, err.text, bool(out.dropped or err.dropped)
    )


async def check_identity(
    connection: asyncssh.SSHClientConnection, machine: Machine, seconds: float
) -> str | None:
    """An error message if another machine answers. A guest that shows no id passes."""
    if identity.shell_function(machine) == identity.NO_ID:
        return None
    script = identity.lookup_script(machine) + r'printf "\nanother machine: %s\n" "$another"'
    said = b""
    with suppress(OSError, asyncssh.Error):
        async with asyncio.timeout(seconds):
            process = await connection.create_process(
                "sh -s", input=script.encode(), stderr=asyncssh.DEVNULL, encoding=None
            )
            while chunk := await process.stdout.read(_KEPT_BYTES):
                said = (said + chunk)[-_KEPT_BYTES:]
    found = re.search(r"\nanother machine: (.+)", said.decode(errors="replace"))
    return identity.wrong_machine_message(found[1]) if found else None


def new_temp_folder() -> str:
    return f"/tmp/fleetwatch-{secrets.token_hex(8)}"


def pack_archive(paths: Sequence[Path], archive: IO[bytes]) -> None:
    """Write the tar archive once, so that every machine gets the same bytes. Raises OSError."""
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path in paths:
            # A symlink given in `paths` is followed. Symlinks inside a folder stay symlinks.
            tar.add(os.path.realpath(path), name_in_archive(path), filter=_without_devices)
    archive.flush()


def name_in_archive(path: Path) -> str:
    return Path(os.path.abspath(path)).name


async def upload_archive(
    connection: asyncssh.SSHClientConnection, archive: IO[bytes], folder: str
) -> str | None:
    """Unpack the archive in `folder`, which may be relative to home. Returns any error message."""
    folder = "." if folder == "~" else folder.removeprefix("~/") or "."
    errors = b""
    try:
        command = shlex.join(["sh", "-c", _UNPACK, "sh", folder])
        process = await connection.create_process(command, stdout=asyncssh.DEVNULL, encoding=None)
        async with background_tasks() as tasks:
            tasks.create_task(_send_archive(process.stdin, archive))
            while chunk := await process.stderr.read(_CHUNK):
                errors = (errors + chunk)[-_KEPT_TAR_ERRORS:]
            await process.wait_closed()
    except (OSError, asyncssh.Error):
        return "the connection was lost"
    if process.exit_status is None:
        return "the connection was lost"
    if process.exit_status == 0:
        return None
    said = plain(errors.decode(errors="replace"))
    return said or f"tar exited {process.exit_status}"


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
        variables=" ".join(
            f"{name}={shlex.quote(text)}" for name, text in command.variables.items()
        ),
        line=shlex.quote(command.line),
        seconds="" if seconds is None else f"{seconds:.3f}",
    )


async def _end_when_stopped(
    stdin: asyncssh.SSHWriter[bytes], begun: asyncio.Event, stop: asyncio.Event
) -> None:
    await stop.wait()
    await begun.wait()  # any earlier, the shell would read the line as part of the script
    with suppress(OSError, asyncssh.Error):
        stdin.write(b"end\n")


def _outcome_of(ending: str | None) -> tuple[ExecOutcome, str, int | None]:
    match (ending or "").split():
        case [status] if status.isdecimal():
            outcome = ExecOutcome.FAILED if int(status) else ExecOutcome.OK
            return outcome, f"exited {status}", int(status)
        case ["timeout" | "interrupted" as why, *survived]:
            what = "ran out of time" if why == "timeout" else "was interrupted"
            how = "could not be ended; it may run as another user" if survived else "was ended"
            return ExecOutcome(why), f"{what}, and {how}", None
        case ["unprepared"]:
            return ExecOutcome.FAILED, "was not run: /tmp cannot be written", None
    return ExecOutcome.LOST, "was cut off; the command may have run, and may still be running", None


class _CapturedOutput:
    """The start and the end of a stream's output between the script's two marker lines.

    The markers exclude what the login prints before, and what a background worker prints after.
    """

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
            room = 2 * _KEPT_BYTES + (0 if self.ending else _LONGEST_MARK)
            if (excess := len(kept) - room) > 0:
                del kept[_KEPT_BYTES : _KEPT_BYTES + excess]
                self.dropped += excess

    @property
    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[:_KEPT_BYTES] + gap + self._kept[_KEPT_BYTES:]).decode(errors="replace")


async def _send_archive(stdin: asyncssh.SSHWriter[bytes], archive: IO[bytes]) -> None:
    sent = 0
    with suppress(OSError, asyncssh.Error):  # the caller reports how tar ended
        while chunk := os.pread(archive.fileno(), _CHUNK, sent):
            stdin.write(chunk)
            sent += len(chunk)
            await stdin.drain()
        stdin.write_eof()


def _without_devices(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.isdev() else member
