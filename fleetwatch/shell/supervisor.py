"""A small program that runs one command, enforces its timeout and saves its result.

It starts for every command, so it must import little.
"""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from fleetwatch.model.hooks import HookResult, hook_result
from fleetwatch.util.redaction import redact
from fleetwatch.util.users import give_to_folder_owner, sudo_note

_KEPT_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class CommandRun:
    """One run of a command, stored as a file. A lock file next to it is held while it runs.

    A later release may read the file, so add fields with defaults, and rename none.
    """

    id: str
    key: str  # in the config: move, reboot or replace
    fleet: str
    machine: str
    machine_id: str
    limit: float  # its timeout
    began: float  # seconds since the host booted; no command survives a reboot
    group: int | None = None  # the command's process group
    result: HookResult | None = None
    is_reported: bool = False  # its result has been handed to a fleet

    @property
    def was_cut_short(self) -> bool:
        return self.result is not None and self.result.status is None

    def describe(self) -> str:
        assert self.result
        return self.result.describe(f"the {self.key} command")

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        fields["result"] = fields["result"] and HookResult(**fields["result"])
        return cls(**{name: fields[name] for name in fields.keys() & cls.__slots__})

    def write(self, path: Path) -> None:
        for folder in (path.parent.parent, path.parent):  # either may have been deleted
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}")
        temporary.write_text(json.dumps(asdict(self)))
        give_to_folder_owner(temporary)
        temporary.replace(path)


def supervise(file: str, lock: str, command: str) -> None:
    """The supervisor's entry point. It leads its own process group, and inherits the fd `lock`."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # a handler, since the command would inherit SIG_IGN
    path = Path(file)
    run = replace(CommandRun.read(path), group=os.getpid())
    with suppress(OSError):
        run.write(path)
    run = replace(run, result=_execute(command, run.limit, int(lock)))
    with suppress(OSError):
        run.write(path)
    if run.was_cut_short:
        os.killpg(0, signal.SIGKILL)


def _execute(command: str, timeout: float, lock: int) -> HookResult:
    # Output goes to a file in memory. A pipe would kill the command if its reader died, and a file
    # on disk could expose secrets.
    output = os.open(f"/proc/self/fd/{os.memfd_create('output')}", os.O_RDWR | os.O_APPEND)
    shell = subprocess.Popen(
        ["/bin/sh", "-c", command], stdout=output, stderr=output, pass_fds=[lock]
    )
    deadline, earlier = time.monotonic() + timeout, b""
    while shell.poll() is None and (left := deadline - time.monotonic()) > 0:
        with suppress(subprocess.TimeoutExpired):
            shell.wait(min(left, 0.1))
        if os.fstat(output).st_size > _KEPT_BYTES:
            earlier = _tail(output)
            os.ftruncate(output, 0)
    status = shell.returncode
    said = redact((earlier + _tail(output)).decode(errors="replace"))
    result = hook_result(status, said, timeout)
    if status is not None and status < 0:
        return HookResult(None, f"was killed by signal {-status}", result.output)
    return replace(result, summary=result.summary + sudo_note(status, command, said))


def _tail(descriptor: int) -> bytes:
    return os.pread(descriptor, _KEPT_BYTES, max(os.fstat(descriptor).st_size - _KEPT_BYTES, 0))
