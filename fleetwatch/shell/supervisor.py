"""The small process that stays with one command: it keeps its time limit and saves its result."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fleetwatch.model.hooks import HookResult, result_of
from fleetwatch.shell.runs import Run
from fleetwatch.util.redaction import redact

_KEPT_BYTES = 1 << 20


def supervise(file: str, lock: str, command: str) -> None:
    """It leads its own process group, and has inherited the descriptor `lock`."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # a handler, since the command would inherit SIG_IGN
    path = Path(file)
    run = replace(Run.read(path), group=os.getpid())
    with suppress(OSError):
        run.write(path)
    run = replace(run, result=_execute(command, run.limit, int(lock)))
    with suppress(OSError):
        run.write(path)
    if run.was_cut_short:
        os.killpg(0, signal.SIGKILL)


def _execute(command: str, limit: float, lock: int) -> HookResult:
    # Not a pipe, whose end would kill the command, nor a file on disk, since it may hold secrets.
    output = os.open(f"/proc/self/fd/{os.memfd_create('output')}", os.O_RDWR | os.O_APPEND)
    shell = subprocess.Popen(
        ["/bin/sh", "-c", command], stdout=output, stderr=output, pass_fds=[lock]
    )
    deadline, earlier = time.monotonic() + limit, b""
    while shell.poll() is None and (left := deadline - time.monotonic()) > 0:
        with suppress(subprocess.TimeoutExpired):
            shell.wait(min(left, 0.1))
        if os.fstat(output).st_size > _KEPT_BYTES:
            earlier = _tail(output)
            os.ftruncate(output, 0)
    status = shell.returncode
    result = result_of(status, redact((earlier + _tail(output)).decode(errors="replace")), limit)
    if status is not None and status < 0:
        return HookResult(None, f"was killed by signal {-status}", result.output)
    return result


def _tail(descriptor: int) -> bytes:
    return os.pread(descriptor, _KEPT_BYTES, max(os.fstat(descriptor).st_size - _KEPT_BYTES, 0))
