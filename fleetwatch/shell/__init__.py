"""Run a shell command on the controller, within limits of time and size."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fleetwatch.util.text import plain

if TYPE_CHECKING:  # `shell.supervisor` imports this package, and must start quickly
    from fleetwatch.config.settings import Fleet
    from fleetwatch.model.events import Entry
    from fleetwatch.model.machine import Machine

KEPT_BYTES = 4 << 20
_DRAIN_WAIT = 0.2  # seconds to wait for output once the shell has ended
# Removed from commands' environment, since only fleetwatch itself may notify systemd.
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


@dataclass(frozen=True, slots=True)
class ShellResult:
    """How a command ended, and the end of its output."""

    status: int | None  # None: it ran out of time
    out: str
    err: str


class _Listener(asyncio.SubprocessProtocol):
    """Reports the shell's exit and its pipes' closing separately: a child can keep them open."""

    def __init__(self) -> None:
        self.output = {1: bytearray(), 2: bytearray()}
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output[fd] += data
        del self.output[fd][:-KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key not in _SYSTEMD_VARIABLES} | {
        **variables
    }


async def run(
    command: str, timeout: float, variables: Mapping[str, str], stdin_text: str = ""
) -> ShellResult:
    """Run a command, and kill it on timeout or cancellation.

    For a command that must outlive this process, use `runner`.
    """
    transport, listener = await asyncio.get_running_loop().subprocess_exec(
        _Listener,
        "/bin/sh",
        "-c",
        command,
        env=environment(variables),
        start_new_session=True,
    )
    try:
        stdin = transport.get_pipe_transport(0)
        assert isinstance(stdin, asyncio.WriteTransport)
        stdin.write(stdin_text.encode())
        stdin.close()
        for event, seconds in ((listener.exited, timeout), (listener.drained, _DRAIN_WAIT)):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await event.wait()
        out, err = (output.decode(errors="replace") for output in listener.output.values())
        return ShellResult(transport.get_returncode(), out, err)
    finally:
        if transport.get_returncode() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
        transport.close()


def hook_variables(
    hook: str, fleet: Fleet, machine: Machine | None, facts: Entry
) -> dict[str, str]:
    """A hook's environment variables. Facts go here or in JSON, never into the command's text."""
    values = {
        "hook": hook,
        "fleet": fleet.name,
        "cloud": fleet.cloud,
        "mode": fleet.mode,
        "machine": machine.name if machine else facts.get("machine"),
        "machine_id": machine.id if machine else facts.get("machine_id"),
        "address": machine and machine.private_address,
    }
    for name in ("event", "seq", "action", "remedy", "verdict", "urgency", "code", "reason"):
        values[name] = facts.get(name)
    for name in ("fault", "finding"):  # an event has them in its evidence
        values[name] = facts.get(name) or facts.get("evidence", {}).get(name)
    return {
        f"FLEETWATCH_{name.upper()}": plain(str(value or ""), 1000)
        for name, value in values.items()
    }
