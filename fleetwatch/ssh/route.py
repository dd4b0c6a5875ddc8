"""Work out where a connection goes and as whom, and open its socket if that is allowed."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import asyncssh

from fleetwatch.config.settings import Ssh
from fleetwatch.config.values import Endpoint
from fleetwatch.ssh.errors import SshError


@dataclass(frozen=True, slots=True)
class Route:
    host: str
    port: int
    user: str
    proxied: bool  # by ProxyJump or ProxyCommand, which choose the address themselves
    options: dict[str, Any]  # for asyncssh.connect

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"


def check_key(path: Path) -> None:
    """Raises ValueError with the cause and the cure."""
    try:
        _keypairs((str(path),), strict=True)
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError, OSError) as error:
        if "passphrase" in str(error).lower():
            raise ValueError(
                "has a passphrase; load it with ssh-add and remove this setting"
            ) from None
        raise ValueError("is not a private key; name the private half, not the .pub") from None


def plan(endpoint: Endpoint, settings: Ssh) -> Route:
    """Our settings first, then ~/.ssh/config. It reads files, so call it off the event loop."""
    options: dict[str, Any] = {
        "host": endpoint.host,
        "port": endpoint.port or settings.port or (),
        "username": endpoint.user or settings.user or (),
    }
    try:
        # Unlike connect(), this reads ~/.ssh/config only if asked, and makes no final pass.
        found = asyncssh.SSHClientConnectionOptions(**options, config=(), client_keys=None)
        if found.config.has_match_final():
            found.update(host=endpoint.host, reload=True, final=True)
        if settings.key:
            options |= {"client_keys": _keypairs((str(settings.key),), True), "agent_path": None}
        else:
            files = cast(Sequence[str], found.config.get("IdentityFile", ()))
            # A list even if empty: given (), asyncssh would fail on a missing IdentityFile.
            options["client_keys"] = list(_keypairs(tuple(files), False))
    except (ValueError, OSError) as error:
        raise SshError("ssh.config", f"a key or ~/.ssh/config cannot be used: {error}") from None
    proxied = bool(found.tunnel or found.proxy_command)
    if not proxied:  # connect() reads the file again, and must not find a proxy that we did not
        options |= {"tunnel": None, "proxy_command": None}
    return Route(found.host, found.port, found.username, proxied, options)


def forget_keys() -> None:
    _keypairs.cache_clear()


@lru_cache(maxsize=256)
def _keypairs(files: tuple[str, ...], strict: bool) -> Sequence[asyncssh.SSHKeyPair]:
    # Parsing an RSA key takes twenty times as long as a whole handshake.
    if strict:
        asyncssh.read_private_key(files[0])
        return asyncssh.load_keypairs(list(files))
    names = files or [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
    present = [path for name in names if os.path.isfile(path := os.path.expanduser(name))]
    return asyncssh.load_keypairs(present, skip_public=True, ignore_encrypted=True)


async def dial(route: Route, settings: Ssh) -> socket.socket | None:
    """Connect to the very address that was checked. None: a proxy will do the dialling."""
    allowed = settings.allowed_networks
    if route.proxied:
        if allowed:
            raise SshError(
                "ssh.not_allowed",
                f"~/.ssh/config sends {route.host} through a proxy, where allowed_networks "
                "cannot be enforced; remove one or the other",
            )
        return None
    addresses = await _resolve(route.host)
    usable = [each for each in addresses if not allowed or any(each in net for net in allowed)]
    if not usable:
        raise SshError(
            "ssh.not_allowed", f"{addresses[0]} is outside allowed_networks, and was not dialled"
        )
    for address in usable[:-1]:
        try:
            async with asyncio.timeout(settings.connect_timeout / len(usable)):
                return await _connect(address, route.port)
        except OSError:
            continue
    return await _connect(usable[-1], route.port)


async def _resolve(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(host)]
    except ValueError:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [ipaddress.ip_address(address[0]) for *_, address in found]


async def _connect(
    address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int
) -> socket.socket:
    sock = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, (str(address), port))
    except BaseException:
        sock.close()
        raise
    return sock
