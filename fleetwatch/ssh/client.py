"""Run one script on one machine, within limits of time and size."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.ssh.errors import CONNECT_ERRORS, SshError
from fleetwatch.ssh.host_keys import HostKeyStore
from fleetwatch.ssh.login import hang_up
from fleetwatch.ssh.pool import ConnectionPool, Dialer, PooledConnection

_MAX_OUTPUT = 2 << 20  # a machine with eight B200s prints about a sixth of this
_EXIT_WAIT = 1
_MAX_UNPOOLED = 512
_IDLE = 900  # seconds before an unused pooled connection is closed
_STREAM_WINDOW = 4096


@dataclass(frozen=True, slots=True)
class SshOutput:
    """The output that arrived, even if the command never finished."""

    text: str
    timed_out: bool = False


class StreamUnavailable(Exception):
    """No stream can be opened: we are short of file descriptors, or sshd is short of sessions."""


class RemoteShell(asyncssh.SSHClientSession[bytes]):
    """One `sh` on a connection. The script goes to its stdin, so no login shell parses it."""

    def __init__(self) -> None:
        self.has_ended = False  # until it ends, the shell uses one of sshd's MaxSessions
        self._received = bytearray()
        self._at_eof = self._is_streaming = False
        self._changed = asyncio.Event()
        self._channel: asyncssh.SSHClientChannel[bytes]

    @classmethod
    async def start(
        cls, connection: asyncssh.SSHClientConnection, timeout: float, window: int = _MAX_OUTPUT
    ) -> "RemoteShell":
        """If this fails, nothing has been run: the shell has no script yet."""
        shell = cls()
        async with asyncio.timeout(timeout):
            await connection.create_session(lambda: shell, "sh -s", encoding=None, window=window)
        return shell

    async def run(self, script: str, timeout: float) -> SshOutput:
        timed_out = False
        self.write(script, last=True)
        try:
            async with asyncio.timeout(timeout) as timer:
                while not self.has_ended and len(self._received) < _MAX_OUTPUT:
                    if self._at_eof:
                        timer.reschedule(asyncio.get_running_loop().time() + _EXIT_WAIT)
                    await self._changed.wait()
                    self._changed.clear()
        except TimeoutError:
            timed_out = not self._at_eof
        finally:
            self.close()
        return SshOutput(self._received.decode(errors="replace"), timed_out)

    def write(self, text: str, *, last: bool = False) -> None:
        with suppress(OSError):  # the channel has closed, which its reader will see
            self._channel.write(text.encode())
            if last:
                self._channel.write_eof()

    async def read(self) -> bytes:
        """The next stdout and stderr data, or b"" at the end. Unread data waits on the machine."""
        self._is_streaming = True
        self._channel.resume_reading()
        while not (self._received or self._at_eof):
            await self._changed.wait()
            self._changed.clear()
        data = bytes(self._received)
        self._received.clear()
        return data

    def close(self) -> None:
        self._channel.abort()

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if (datatype is None or self._is_streaming) and len(self._received) < _MAX_OUTPUT:
            self._received += data
        if self._is_streaming and len(self._received) > 1024:
            self._channel.pause_reading()
        if self._is_streaming or len(self._received) >= _MAX_OUTPUT:
            self._changed.set()

    def eof_received(self) -> bool:
        self._at_eof = True
        self._changed.set()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.has_ended = self._at_eof = True
        self._changed.set()


class SshClient:
    """Runs scripts on machines, with one pooled connection each if the open-file limit allows."""

    def __init__(self, host_keys: HostKeyStore, *, idle: float = _IDLE) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Reserve this many files for unpooled connections, and as many again for the store,
        # clouds and hooks. The pool gets the rest.
        unpooled = min(_MAX_UNPOOLED, open_files // 4)
        self._dialer = Dialer(host_keys)
        self._pool = ConnectionPool(self._dialer, open_files - 2 * unpooled, idle)
        self._unpooled = asyncio.Semaphore(unpooled)
        self._crowded: set[str] = set()  # machines where a stream left no session for a command

    async def run(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings, script: str
    ) -> SshOutput:
        """Run a script at most once, on the pooled connection if there is one. Raises SshError."""
        is_retry = False
        while pooled := self._pool.get(machine_id, endpoint, settings):
            is_new, shell = pooled.connection is None, None
            with pooled.in_use():
                connection = await self._pool.connect(
                    pooled, machine_id, endpoint, settings, jitter=is_retry
                )
                try:
                    shell = await RemoteShell.start(connection, settings.connect_timeout)
                    return await shell.run(script, settings.probe_timeout)
                except CONNECT_ERRORS as error:
                    refused = _is_refusal(error, connection)
                    if refused and pooled.streams and pooled.commands == 1:
                        self._crowded.add(machine_id)
                    pooled.retire(lost=not refused)
                    if is_retry or (is_new and not refused):
                        return SshOutput("", isinstance(error, TimeoutError))
                finally:
                    if not (shell and shell.has_ended):
                        pooled.retire()  # only disconnecting frees a hung command's session
            is_retry = True
        async with self.connection(machine_id, endpoint, settings) as connection:
            try:
                shell = await RemoteShell.start(connection, settings.connect_timeout)
            except CONNECT_ERRORS as error:
                return SshOutput("", isinstance(error, TimeoutError))
            return await shell.run(script, settings.probe_timeout)

    @asynccontextmanager
    async def connection(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> AsyncIterator[asyncssh.SSHClientConnection]:
        """An unpooled connection, which ends with the block. Raises SshError."""
        async with self._unpooled:
            self._pool.tidy_later()
            connection, _ = await self._dialer.connect(machine_id, endpoint, settings)
            try:
                yield connection
            finally:
                hang_up(connection)

    @asynccontextmanager
    async def stream(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> AsyncIterator[tuple[RemoteShell, PooledConnection]]:
        """A long-lived shell on the pooled connection. Raises SshError or StreamUnavailable."""
        pooled = self._pool.get(machine_id, endpoint, settings)
        if pooled is None or machine_id in self._crowded:
            raise StreamUnavailable
        with pooled.in_use():
            connection = await self._pool.connect(
                pooled, machine_id, endpoint, settings, jitter=True
            )
            try:
                shell = await RemoteShell.start(
                    connection, settings.connect_timeout, _STREAM_WINDOW
                )
            except CONNECT_ERRORS as error:
                if _is_refusal(error, connection):
                    raise StreamUnavailable from None
                pooled.retire(lost=True)
                raise SshError("ssh.unreachable", "the connection was lost") from None
            except asyncio.CancelledError:
                pooled.retire()  # the session may yet open, and nobody would close it
                raise
        pooled.streams += 1
        try:
            yield shell, pooled
        finally:
            pooled.streams -= 1
            shell.close()

    def forget(self, machine_id: str) -> None:
        """Close the machine's pooled connection once its running commands have finished."""
        self._pool.forget(machine_id)
        self._crowded.discard(machine_id)

    async def close(self) -> None:
        await self._pool.close()
        self._dialer.close_bastions()


def _is_refusal(error: Exception, connection: asyncssh.SSHClientConnection) -> bool:
    if not isinstance(error, asyncssh.ChannelOpenError):
        return False
    return not (connection.is_closed() or "connection closed" in error.reason)
