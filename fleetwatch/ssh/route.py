"""Work out where a connection goes and as whom, and open its socket if that is allowed."""

import asyncio
import errno
import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint, parse_host
from fleetwatch.ssh import client_keys
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.ssh_config import SshConfig, names_a_user, read_ssh_config

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

# By keyword: asyncssh's option, all that it supports, and the cheapest secure choices, which come
# first unless ~/.ssh/config has its own list.
_ALGORITHMS = {
    "kexalgorithms": ("kex_algs", get_kex_algs, "^curve25519-sha256,curve25519-sha256@libssh.org"),
    "ciphers": (
        "encryption_algs",
        get_encryption_algs,
        "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
    ),
    "macs": ("mac_algs", get_mac_algs, ()),
}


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
    ssh_config: SshConfig

    @property
    def proxied(self) -> bool:
        """Whether a proxy is used, in which case the proxy chooses the address to dial."""
        return bool(self.jump or self.proxy_command)

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"


def plan_route(endpoint: Endpoint, settings: SshSettings) -> Route:
    """Our settings override ~/.ssh/config. This blocks, so call it off the event loop."""
    found = ssh_config_for(endpoint, settings)
    try:
        keys = client_keys.load_client_keys(settings.key, settings.certificate, found)
    except (ValueError, OSError) as error:
        raise SshError("ssh.config", f"a key or ~/.ssh/config cannot be used: {error}") from None
    jump, command = (None, None) if settings.bastion else (found.proxy_jump, found.proxy_command)
    if settings.address == "id" and not (jump or command) and found.host == endpoint.host:
        # A DNS server that answers for any name would make a healthy machine look unreachable.
        message = f'address = "id" is set, but ~/.ssh/config does not say how to reach {found.host}'
        hint = "give it a ProxyCommand or a Hostname there, as the user who runs fleetwatch"
        raise SshError("ssh.config", message, hint)
    options = _connect_options(found, keys)
    return Route(found.host, found.port, found.user, keys, jump, command, options, found)


def ssh_config_for(endpoint: Endpoint, settings: SshSettings) -> SshConfig:
    port, user = endpoint.port or settings.port, endpoint.user or settings.user
    return read_ssh_config(endpoint.host, port, user, settings.connect_timeout)


def _connect_options(found: SshConfig, keys: client_keys.ClientKeys) -> dict[str, Any]:
    options: dict[str, Any] = {
        "config": None,
        "host": found.host,
        "port": found.port,
        "username": found.user,
        "agent_path": keys.agent,
        "agent_identities": keys.agent_identities,
        "client_certs": [],
        "pkcs11_provider": found.get("pkcs11provider"),
        "compression_algs": "zlib@openssh.com,zlib,none" if found.get("compression") else "^none",
        "env": list(found.options.get("setenv", ())),
        "send_env": list(found.options.get("sendenv", ())),
    }
    for keyword, (option, supported, preferred) in _ALGORITHMS.items():
        options[option] = preferred
        if listed := found.get(keyword):
            options[option] = [name for name in listed.split(",") if name.encode() in supported()]
            if not options[option]:
                message = f"fleetwatch supports none of the {keyword} in ~/.ssh/config: {listed}"
                raise SshError("ssh.config", message, "add another to that list")
    return options


def plan_bastion_route(settings: SshSettings) -> Route:
    """The bastion never uses the machines' port, and uses their user only if it has none."""
    endpoint = parse_host(settings.bastion or "")
    own: dict[str, object] = {"bastion": None, "port": None, "address": "private"}
    if settings.bastion_key:
        own |= {"key": settings.bastion_key, "certificate": None}
    if not endpoint.user and names_a_user(endpoint.host, settings.connect_timeout):
        own["user"] = None
    return plan_route(endpoint, settings.model_copy(update=own))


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
