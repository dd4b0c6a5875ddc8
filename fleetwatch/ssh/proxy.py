"""A ProxyCommand, run through a shell with its errors kept apart from the SSH stream.

A machine is called unreachable only if the proxy says that the machine itself did not answer.
"""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.ssh.errors import CONNECT_ERRORS, NO_ANSWER, ProxyHungUp, SshError, as_ssh_error
from fleetwatch.ssh.route import Route, unenforceable_error
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import duration, plain

_MAX_STARTS = 64  # each start is a process, and too many at once would all time out
_KEPT_BYTES = 4096
_QUOTED = 250  # characters
_EXIT_WAIT = 1
_STDIN, _STDOUT, _STDERR = range(3)
_BANNER = re.compile(rb"^SSH-", re.MULTILINE)
_BY_BASTION = re.compile(r"channel \d+: open failed: ")  # from `ssh -W`, once it has logged in
_NAMES_NOBODY = re.compile(
    r"(\S+: )*(\[errno \d+\] )?(connect failed: )?(connection |operation )?"
    rf"({NO_ANSWER.pattern})\.?"
)
_AN_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d+|[a-z\]]:\d|port \d|://")


class ProxyDialer:
    """Starts a ProxyCommand for each connection, a limited number at a time."""

    def __init__(self) -> None:
        self._starts = asyncio.Semaphore(_MAX_STARTS)

    @asynccontextmanager
    async def dial(self, route: Route, settings: SshSettings) -> AsyncIterator[dict[str, Any]]:
        if settings.allowed_networks:
            raise unenforceable_error(route)
        async with self._starts:
            proxy, timeout = await _start(route), settings.connect_timeout
            try:
                async with asyncio.timeout(timeout):
                    await proxy.until_greeted()
                yield {"tunnel": proxy}
            except BaseException as error:
                proxy.close()
                if isinstance(error, CONNECT_ERRORS) and _looks_unreachable(error):
                    raise _assign_blame(error, proxy, route, timeout) from None
                raise


class _Proxy(asyncio.SubprocessProtocol):
    """A running ProxyCommand: the `tunnel` for asyncssh.connect, then its transport."""

    def __init__(self) -> None:
        self.errors = b""
        self.greeting = b""
        self.has_ended = asyncio.Event()
        self._greeted = asyncio.Event()
        self._is_closed = False
        self._client: asyncssh.SSHTCPSession[bytes] | None = None
        self._process: asyncio.SubprocessTransport

    @property
    def status(self) -> int | None:
        return self._process.get_returncode()

    async def until_greeted(self) -> None:
        await self._greeted.wait()
        if self._is_closed:
            with suppress(TimeoutError):  # the proxy's stderr may still be arriving
                async with asyncio.timeout(_EXIT_WAIT):
                    await self.has_ended.wait()
            raise asyncssh.ConnectionLost("it hung up")

    async def create_connection(
        self, factory: Callable[[], asyncssh.SSHTCPSession[bytes]], host: str, port: int
    ) -> tuple[Any, asyncssh.SSHTCPSession[bytes]]:
        if self._is_closed:
            raise asyncssh.ConnectionLost("it hung up")
        self._client = client = factory()
        client.connection_made(cast(Any, self))
        client.data_received(self.greeting, None)
        self.greeting = b""
        return self, client

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return default

    def write(self, data: bytes) -> None:
        stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(_STDIN))
        if not stdin.is_closing():
            stdin.write(data)

    def close(self) -> None:
        """Kill the shell. Its children get SIGHUP, and EOF on their input."""
        if self._process.is_closing():
            return
        self._process.close()
        if not self.has_ended.is_set():  # after the shell ends, its pid may be reused
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), signal.SIGHUP)

    abort = close

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            self.errors = (self.errors + data)[-_KEPT_BYTES:]
        elif self._client:
            self._client.data_received(data, None)
        else:
            self.greeting = (self.greeting + data)[-_KEPT_BYTES:]
            if _BANNER.search(self.greeting):
                self._greeted.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._is_closed = True
            self._greeted.set()
            client, self._client = self._client, None
            if client:
                client.connection_lost(exc)
                self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.has_ended.set()


async def _start(route: Route) -> _Proxy:
    command = ("/bin/sh", "-c", route.proxy_command or "")
    try:
        loop = asyncio.get_running_loop()
        _, proxy = await loop.subprocess_exec(_Proxy, *command, start_new_session=True)
    except (OSError, ValueError) as error:
        message = f"the ProxyCommand for {route} cannot be run: {error}"
        raise SshError("ssh.config", message) from None
    return proxy


def _looks_unreachable(error: Exception) -> bool:
    return as_ssh_error(error, "", 0).code == "ssh.unreachable"


def _assign_blame(error: Exception, proxy: _Proxy, route: Route, timeout: float) -> Exception:
    was_greeted = bool(_BANNER.search(proxy.greeting))
    output = proxy.errors or (b"" if was_greeted else proxy.greeting)
    stderr = redact(output.decode(errors="replace"))
    for line in stderr.splitlines():
        if _is_about_machine(line.strip().lower(), route):
            message = f"SSH to {route} through its ProxyCommand failed: {plain(line, _QUOTED)}"
            return SshError("ssh.unreachable", message)
    if isinstance(error, TimeoutError):
        cause = f"brought no answer in {duration(timeout)}"
    else:
        cause = f"failed with status {proxy.status}" if proxy.status else "lost the connection"
    quote = " ".join(stderr.split())[-_QUOTED:] or "it gave no reason; try it with `ssh -v`"
    message = f"the ProxyCommand for {route} {cause}: {quote}"
    if proxy.status or isinstance(error, TimeoutError):
        return SshError("ssh.config", message)
    return ProxyHungUp(message)


def _is_about_machine(line: str, route: Route) -> bool:
    """Whether the line says that the machine did not answer, rather than the proxy's own server."""
    if not NO_ANSWER.search(line):
        return False
    if _BY_BASTION.match(line) or _NAMES_NOBODY.fullmatch(line):
        return True
    host, before_port = re.escape(route.host.lower()), r"\W{1,3}(port )?"
    machine = rf"(?<![\w.-]){host}({before_port}{route.port}\b|(?![\w.-]|{before_port}\d))"
    rest, mentions = re.subn(machine, "", line)
    return mentions > 0 and not _AN_ADDRESS.search(rest)
