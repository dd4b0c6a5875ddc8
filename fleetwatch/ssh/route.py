"""Work out where a connection goes and as whom, and open its socket if that is allowed."""

import asyncio
import errno
import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint, parse_host
from fleetwatch.ssh import client_keys
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.text import plain

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_SPECIAL_TO_A_SHELL = re.compile(r"^-|[^\w.@+=:,-]")
# Prefer the cheapest secure algorithms, unless ~/.ssh/config has its own list.
_PREFERRED = (
    ("KexAlgorithms", "kex_algs", "^curve25519-sha256,curve25519-sha256@libssh.org"),
    ("Ciphers", "encryption_algs", "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"),
    ("Compression", "compression_algs", "^none"),
)


@dataclass(frozen=True, slots=True)
class Route:
    """Where one connection goes, as whom, and through what."""

    host: str
    port: int
    user: str
    keys: client_keys.ClientKeys
    jump: str | None  # ProxyJump
    proxy_command: str | None
    options: dict[str, Any]  # for asyncssh.connect

    @property
    def proxied(self) -> bool:
        """Whether a proxy is used, in which case the proxy chooses the address to dial."""
        return bool(self.jump or self.proxy_command)

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"


def plan_route(endpoint: Endpoint, settings: SshSettings) -> Route:
    """Our settings override ~/.ssh/config. This reads files, so call it off the event loop."""
    options: dict[str, Any] = {
        "host": endpoint.host,
        "port": endpoint.port or settings.port or (),
        "username": endpoint.user or settings.user or (),
    }
    try:
        found = read_ssh_config(**options)
        keys = client_keys.load_client_keys(settings.key, settings.certificate, found)
    except (ValueError, OSError) as error:
        raise SshError("ssh.config", f"a key or ~/.ssh/config cannot be used: {error}") from None
    options |= {ours: first for name, ours, first in _PREFERRED if found.config.get(name) is None}
    options |= {"agent_path": keys.agent, "client_certs": []}
    proxied = bool(found.tunnel or found.proxy_command) and not settings.bastion
    if not proxied:  # connect() rereads ~/.ssh/config, and must not pick up a proxy from it
        options |= {"tunnel": None, "proxy_command": None}
    jump = str(found.tunnel) if proxied and found.tunnel else None
    command = _proxy_command(found) if proxied else None
    return Route(found.host, found.port, found.username, keys, jump, command, options)


def _proxy_command(found: asyncssh.SSHClientConnectionOptions) -> str | None:
    """The ProxyCommand as one string, with its tokens expanded. asyncssh's copy is split up."""
    command = None if found.tunnel else found.config.get("ProxyCommand")
    if not command:
        return None
    # The host name is already known to be shell-safe, but a host file may give any user name.
    if found.username in str(command) and _SPECIAL_TO_A_SHELL.search(found.username):
        message = f"a ProxyCommand's shell would interpret the user name {plain(found.username)}"
        raise SshError("ssh.config", message, "correct it, or take %r out of that command")
    return str(command).lstrip("= \t")


def plan_bastion_route(settings: SshSettings) -> Route:
    """The bastion never uses the machines' port, and uses their user only if it has none."""
    endpoint = parse_host(settings.bastion or "")
    own: dict[str, object] = {"bastion": None, "port": None}
    if settings.bastion_key:
        own |= {"key": settings.bastion_key, "certificate": None}
    if read_ssh_config(host=endpoint.host).config.get("User"):
        own["user"] = None
    return plan_route(endpoint, settings.model_copy(update=own))


def read_ssh_config(host: str, **given: Any) -> asyncssh.SSHClientConnectionOptions:
    """The options that ssh itself would use for this host."""
    # Unlike connect(), this class reads ~/.ssh/config only if given `config=()`, and skips the
    # second pass that `Match final` needs.
    found = asyncssh.SSHClientConnectionOptions(
        host=host, **given, config=(), client_keys=None, x509_trusted_certs=None
    )
    if found.config.has_match_final():  # not public, so asyncssh's version is capped
        found.update(host=host, reload=True, final=True)
    return found


def unenforceable_error(route: Route) -> SshError:
    return SshError(
        "ssh.not_allowed",
        f"~/.ssh/config sends {route.host} through a proxy, where allowed_networks "
        "cannot be enforced",
        "use ssh.bastion, or remove one or the other",
    )


async def allowed_addresses(route: Route, settings: SshSettings) -> list[Address]:
    """The host's addresses, within `allowed_networks` if that is set."""
    allowed = settings.allowed_networks
    if route.proxied:
        raise unenforceable_error(route)
    addresses = await _resolve(route.host, settings.connect_timeout)
    usable = [
        address for address in addresses if not allowed or any(address in net for net in allowed)
    ]
    if not usable:
        raise SshError(
            "ssh.not_allowed", f"{addresses[0]} is outside allowed_networks, and was not dialled"
        )
    return usable


async def open_socket(addresses: list[Address], port: int, timeout: float) -> socket.socket:
    """Try the addresses that were checked, without resolving again. Skips any with no route."""
    routed = [address for address in addresses if _has_route(address, port)]
    if not routed:
        raise OSError(errno.ENETUNREACH, "no route")
    for address in routed[:-1]:
        with suppress(OSError):
            async with asyncio.timeout(timeout / len(routed)):
                return await _connect(address, port)
    return await _connect(routed[-1], port)


def _has_route(address: Address, port: int) -> bool:
    """TCP can report a missing route like a dead host, so check with UDP, which sends nothing."""
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as sock:
            sock.connect((str(address), port))
    except OSError as error:
        return error.errno not in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAFNOSUPPORT)
    return True


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


async def _resolve(host: str, timeout: float) -> list[Address]:
    with suppress(ValueError):
        return [ipaddress.ip_address(host)]
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout):
            found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except TimeoutError:
        raise socket.gaierror(socket.EAI_AGAIN, "DNS gave no answer") from None
    return [ipaddress.ip_address(address[0]) for *_, address in found]


async def _connect(address: Address, port: int) -> socket.socket:
    sock = socket.socket(_family(address))
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, (str(address), port))
    except BaseException:
        sock.close()
        raise
    return sock
