"""Log in to one host, over a socket or a tunnel."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.ssh.errors import CONNECT_ERRORS, SshError, as_ssh_error
from fleetwatch.ssh.host_keys import HostKeyChecker
from fleetwatch.ssh.route import Route, allowed_addresses, open_socket
from fleetwatch.util.backoff import backoff

# Waits for the host's first bytes, then yields the arguments for asyncssh.connect.
Dial = Callable[[Route, SshSettings], AbstractAsyncContextManager[dict[str, Any]]]

FIRST_PAUSE = 0.2
CONNECT_OPTIONS: dict[str, Any] = {
    "keepalive_interval": 32,  # just over the usual probe interval, so none is normally sent
    "keepalive_count_max": 1,  # so a silent peer is dropped after a minute
    "agent_forwarding": False,
    "x11_forwarding": False,
    "request_pty": False,
}


@asynccontextmanager
async def dial_directly(route: Route, settings: SshSettings) -> AsyncIterator[dict[str, Any]]:
    addresses, sock = await allowed_addresses(route, settings), None
    try:
        async with asyncio.timeout(settings.connect_timeout):
            sock = await open_socket(addresses, route.port, settings.connect_timeout)
            await _readable(sock)  # a silent machine must not occupy a handshake slot
        yield {"sock": sock}
    except BaseException:
        if sock:
            sock.close()
        raise


async def log_in(
    route: Route,
    settings: SshSettings,
    checker: HostKeyChecker,
    dial: Dial,
    handshakes: asyncio.Semaphore,
) -> asyncssh.SSHClientConnection:
    """Raises SshError."""
    loop, timeout = asyncio.get_running_loop(), settings.connect_timeout
    deadline, drops = loop.time() + timeout, 0
    while True:
        pause = backoff(drops, first=FIRST_PAUSE, longest=timeout)
        try:
            async with dial(route, settings) as transport, handshakes, asyncio.timeout(timeout):
                return await _handshake(route, checker, transport)
        except CONNECT_ERRORS as error:
            if isinstance(error, TimeoutError) and checker.offered:
                await _check_agent(route)
            # A busy sshd drops new connections at random (MaxStartups).
            dropped = isinstance(
                error, ConnectionResetError | BrokenPipeError | asyncssh.ConnectionLost
            )
            if not dropped or loop.time() + pause > deadline:
                hint = "check the SSH user and key"
                if isinstance(error, asyncssh.PermissionDenied):
                    hint = await route.keys.certificate_problem() or hint
                raise as_ssh_error(
                    error,
                    str(route),
                    timeout,
                    user=route.user,
                    login_hint=hint,
                    new_key=checker.fingerprint,
                ) from None
        await asyncio.sleep(random.uniform(pause / 2, pause))
        drops += 1


async def _check_agent(route: Route) -> None:
    if route.keys.agent and await route.keys.agent_hangs():
        cause = f"the login to {route} waits for the SSH agent"
        raise SshError("ssh.config", cause, "unlock or restart it, or set key", answered=True)


async def _handshake(
    route: Route, checker: HostKeyChecker, transport: dict[str, Any]
) -> asyncssh.SSHClientConnection:
    async with route.keys.offered() as pairs:
        return await asyncssh.connect(
            **route.options | transport | CONNECT_OPTIONS,
            client_keys=pairs,  # a list even if empty, or asyncssh fails on a missing IdentityFile
            client_factory=lambda: checker,
            known_hosts=([], [], []),
            server_host_key_algs=checker.algorithms,
            x509_trusted_certs=None,
            gss_host=None,
            preferred_auth="publickey",
        )


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


def hang_up(connection: asyncssh.SSHClientConnection) -> None:
    connection.close()
    connection.abort()  # a graceful close would wait for a hung command
