"""One connection to a bastion, shared by all the machines behind it.

A failed connection counts as an unreachable machine only if the bastion still answers afterwards.
"""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Any
from weakref import WeakSet

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import parse_host
from fleetwatch.ssh.errors import CONNECT_ERRORS, NO_ANSWER, SshError, as_ssh_error
from fleetwatch.ssh.host_keys import BASTION_PREFIX, HostKeyChecker, HostKeyStore, KnownHosts
from fleetwatch.ssh.jump import choose_dial, log_in_to_jump
from fleetwatch.ssh.login import hang_up, log_in
from fleetwatch.ssh.route import Route, allowed_addresses, plan_bastion_route
from fleetwatch.util.backoff import backoff

_MAX_DIALS = 256  # each dial uses a file descriptor in one process on the bastion
_MAX_HANDSHAKES = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30  # a bastion may ban clients that keep failing


def sharing_key(route: Route, settings: SshSettings) -> Hashable:
    """Routes with equal keys share one bastion connection. None if the route has no bastion."""
    if not settings.bastion:
        return route.jump
    keys = settings.bastion_key or (settings.key, settings.certificate)
    user = parse_host(settings.bastion).user or settings.user
    return settings.bastion, user, keys, settings.allowed_networks


class Bastion:
    """`ssh.bastion`, or else a ProxyJump. A ProxyJump uses only ~/.ssh/config and known_hosts."""

    def __init__(self, route: Route, settings: SshSettings, host_keys: HostKeyStore) -> None:
        self._name = settings.bastion or route.jump or ""
        self._host_keys = host_keys
        self._connection: asyncssh.SSHClientConnection | None = None
        self._connecting = asyncio.Lock()
        self._dials = asyncio.Semaphore(_MAX_DIALS)
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)
        self._tunnels: WeakSet[_Tunnel] = WeakSet()
        self._failure: SshError | None = None
        self._failed_logins = 0  # in a row
        self._retry_at = 0.0

    @property
    def is_in_use(self) -> bool:
        return any(tunnel.is_open for tunnel in self._tunnels)

    def close(self) -> None:
        if self._connection:
            hang_up(self._connection)
        self._connection = None

    @asynccontextmanager
    async def dial(self, route: Route, settings: SshSettings) -> AsyncIterator[dict[str, Any]]:
        host = await _checked_host(route, settings)
        tunnel, connection = _Tunnel(), None
        self._tunnels.add(tunnel)
        try:
            async with self._dials:
                connection = await self._connected(settings)
                async with asyncio.timeout(settings.connect_timeout):
                    await tunnel.open(connection, host, route.port)
                async with self._handshakes:
                    yield {"tunnel": tunnel}
        except BaseException as error:
            tunnel.close()
            if connection and isinstance(error, CONNECT_ERRORS):
                await self._assign_blame(error, connection, route, settings)
            raise

    async def _assign_blame(
        self,
        error: Exception,
        connection: asyncssh.SSHClientConnection,
        route: Route,
        ssh: SshSettings,
    ) -> None:
        if not await _answers(connection, ssh.connect_timeout):
            hang_up(connection)
            raise self._fault("it has stopped answering")
        if isinstance(error, asyncssh.ChannelOpenError):
            reason = error.reason.lower()
            if NO_ANSWER.search(reason):
                message = f"SSH to {route} from the bastion {self._name} failed: {reason}"
                raise SshError("ssh.unreachable", message)
            hint = "check its AllowTcpForwarding and PermitOpen, and that it knows the address"
            raise self._fault(f"it does not forward to {route} ({reason})", hint)

    def _fault(self, cause: str, hint: str = "", code: str = "ssh.config") -> SshError:
        return SshError(code, f"the bastion {self._name} cannot be used: {cause}", hint)

    async def _connected(self, settings: SshSettings) -> asyncssh.SSHClientConnection:
        async with self._connecting:
            if self._connection and not self._connection.is_closed():
                return self._connection
            clock = asyncio.get_running_loop().time
            if self._failure is None or clock() >= self._retry_at:
                try:
                    self._connection = await self._connect(settings)
                except SshError as error:
                    self._failure = error
                    pause = backoff(self._failed_logins, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
                    self._failed_logins += 1
                    self._retry_at = clock() + random.uniform(pause / 2, pause)
                else:
                    self._failure, self._failed_logins = None, 0
                    return self._connection
            forbidden = self._failure.code == "ssh.not_allowed"
            code = "ssh.not_allowed" if forbidden else "ssh.config"
            raise self._fault(self._failure.cause, self._failure.hint, code)

    async def _connect(self, settings: SshSettings) -> asyncssh.SSHClientConnection:
        try:
            if settings.bastion:
                return await self._log_in(settings)
            return await log_in_to_jump(self._name, settings.connect_timeout)
        except CONNECT_ERRORS as error:
            hint = "check ~/.ssh/config and the agent"
            raise as_ssh_error(
                error, self._name, settings.connect_timeout, login_hint=hint
            ) from None

    async def _log_in(self, settings: SshSettings) -> asyncssh.SSHClientConnection:
        route = await asyncio.to_thread(plan_bastion_route, settings)
        host = parse_host(self._name).host
        pin = BASTION_PREFIX + (f"[{host}]:{route.port}" if ":" in host else f"{host}:{route.port}")
        pinned = await self._host_keys.host_key(pin)
        checker = HostKeyChecker(await KnownHosts(SshSettings()).prefer_ssh_files(pin, pinned))
        dial = choose_dial(route)
        try:
            connection = await log_in(route, settings, checker, dial, asyncio.Semaphore())
        except SshError as error:
            if error.code != "ssh.host_key_changed":
                raise
            accept = f"accept it into ~/.ssh/known_hosts with `ssh -p {route.port} {host}`"
            raise SshError(error.code, error.cause, f"if you expected that, {accept}") from None
        try:
            if pinned is None and checker.offered:
                await self._host_keys.pin_host_key(pin, checker.offered)
        except BaseException:
            hang_up(connection)
            raise
        return connection


async def _checked_host(route: Route, settings: SshSettings) -> str:
    """The host for the bastion to dial. With `allowed_networks`, we resolve and check it first."""
    if not settings.allowed_networks:
        return route.host
    try:
        return str((await allowed_addresses(route, settings))[0])
    except (socket.gaierror, UnicodeError):
        message = f"{route.host} is not known here, so allowed_networks cannot be enforced on it"
        raise SshError("ssh.not_allowed", message, "give its address") from None


async def _answers(connection: asyncssh.SSHClientConnection, timeout: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            # This API is private, so asyncssh's version is capped. Its own keep-alives return no
            # result, and opening a channel or a forward would run, dial or log something on the
            # bastion.
            await connection._make_global_request(b"keepalive@openssh.com")
            await asyncio.sleep(0)  # the request also returns if the connection is closing
            return not connection.is_closed()
    return False


class _Tunnel(asyncssh.SSHTCPSession[bytes]):
    """A channel to a machine through a bastion, opened ahead of the handshake like a socket.

    It buffers the machine's SSH banner until asyncssh.connect takes over, given this as `tunnel`.
    """

    def __init__(self) -> None:
        self._channel: asyncssh.SSHTCPChannel[bytes] | None = None
        self._client: asyncssh.SSHTCPSession[bytes] | None = None
        self._greeting = b""
        self._greeted = asyncio.Event()
        self._is_closed = False

    async def open(self, bastion: asyncssh.SSHClientConnection, host: str, port: int) -> None:
        # A request cannot be withdrawn. If it succeeds after we gave up, the channel is closed.
        request = asyncio.ensure_future(bastion.create_connection(lambda: self, host, port))
        request.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.shield(request)
        await self._greeted.wait()

    def close(self) -> None:
        self._is_closed = True
        if self._channel:
            self._channel.abort()

    async def create_connection(
        self, factory: Callable[[], asyncssh.SSHTCPSession[bytes]], host: str, port: int
    ) -> tuple[Any, asyncssh.SSHTCPSession[bytes]]:
        if self._is_closed or self._channel is None:
            raise asyncssh.ConnectionLost("it hung up")
        self._client = client = factory()
        client.connection_made(self._channel)
        client.data_received(self._greeting, None)
        self._channel.resume_reading()
        return self._channel, client

    def connection_made(self, chan: asyncssh.SSHTCPChannel[bytes]) -> None:
        self._channel = chan
        if self._is_closed:
            chan.abort()

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if self._client:
            self._client.data_received(data, datatype)
        elif self._channel:
            self._greeting += data
            self._channel.pause_reading()
            self._greeted.set()

    def eof_received(self) -> bool:
        self.connection_lost(None)
        self.close()
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closed = True
        self._greeted.set()
        client, self._client = self._client, None
        if client:
            client.connection_lost(exc)

    @property
    def is_open(self) -> bool:
        return not self._is_closed
