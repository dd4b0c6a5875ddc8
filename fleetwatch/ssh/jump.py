"""Log in to the hosts of a ProxyJump, by ~/.ssh/config and known_hosts alone."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import parse_host
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.login import CONNECT_OPTIONS, Dial, dial_directly, hang_up
from fleetwatch.ssh.proxy import ProxyDialer
from fleetwatch.ssh.route import Route, plan_route, unenforceable_error

_MAX_HOPS = 8


async def log_in_to_jump(
    hops: str, timeout: float, passed: int = 0
) -> asyncssh.SSHClientConnection:
    """A connection to the last of these hops, through the others."""
    if passed >= _MAX_HOPS:
        raise SshError("ssh.config", "its ProxyJump leads in a loop", "check ~/.ssh/config")
    earlier, _, last = hops.rpartition(",")
    settings = SshSettings().model_copy(update={"connect_timeout": timeout})
    route = await asyncio.to_thread(plan_route, parse_host(last.removeprefix("ssh://")), settings)
    if earlier:
        route = replace(route, jump=earlier, proxy_command=None)
    files = [file for file in route.ssh_config.known_hosts_files if os.access(file, os.R_OK)]
    dial = choose_dial(route, passed + 1)
    async with (
        dial(route, settings) as transport,
        asyncio.timeout(timeout),
        route.keys.offered() as pairs,
    ):
        return await asyncssh.connect(
            **route.options | transport | CONNECT_OPTIONS,
            client_keys=pairs,
            known_hosts=files or ([], [], []),
            host_key_alias=route.ssh_config.get("hostkeyalias"),
        )


def choose_dial(route: Route, passed: int = 0) -> Dial:
    """How to reach a bastion or a jump host, which may be behind a proxy of its own."""

    @asynccontextmanager
    async def dial_by_jump(route: Route, settings: SshSettings) -> AsyncIterator[dict[str, Any]]:
        if settings.allowed_networks:
            raise unenforceable_error(route)
        jump = await log_in_to_jump(route.jump or "", settings.connect_timeout, passed)
        try:
            yield {"tunnel": _SingleUseTunnel(jump)}
        except BaseException:
            hang_up(jump)
            raise

    if route.jump:
        return dial_by_jump
    return ProxyDialer().dial if route.proxy_command else dial_directly


class _SingleUseTunnel:
    """A `tunnel` for asyncssh.connect, which is closed with the connection that it carries."""

    def __init__(self, jump: asyncssh.SSHClientConnection) -> None:
        self._jump = jump

    async def create_connection(self, factory: Callable[[], Any], host: str, port: int) -> Any:
        carried: Any
        channel, carried = await self._jump.create_connection(factory, host, port)
        carried.set_tunnel(self._jump)
        return channel, carried
