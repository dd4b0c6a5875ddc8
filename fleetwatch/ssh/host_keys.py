"""Which host keys are accepted: the first that a machine offers is pinned, and others are refused.

Keys are pinned by machine id, since addresses are reused and identify nothing. The store keeps
them; a command that has no store uses `KnownHosts`. Two things remove a pin: `fleetwatch repin`,
and a reimage that the cloud confirms (`notice_new_host_key` in `policy/causes.py`).
"""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import parse_host
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.route import ssh_config_for

# Plain keys only: a host certificate would hide the key that we pin.
_ALGORITHMS = [
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
    "ssh-rsa",
]
_REVOKED = "@revoked "
BASTION_PREFIX = "bastion "  # plus host and port: a bastion's stand-in for a machine id


class HostKeyStore(Protocol):
    """Where pinned keys are kept."""

    async def host_key(self, machine_id: str) -> str | None:
        """The machine's known host keys, one per line. "@revoked" marks a key to refuse."""

    async def pin_host_key(self, machine_id: str, public_key: str) -> None: ...


def is_host_key_accepted(offered: str, known: Sequence[str]) -> bool:
    """Accept a key that is pinned, or any key if none is pinned yet, but never a revoked key."""
    pinned = _pinned(known)
    return _REVOKED + offered not in known and (not pinned or offered in pinned)


class HostKeyChecker(asyncssh.SSHClient):
    """Applies `is_host_key_accepted` to one login, and remembers the key that was offered."""

    def __init__(self, known: str | None) -> None:
        self._known = (known or "").splitlines()
        self.pinned = _pinned(self._known)
        self.offered: str | None = None
        self.fingerprint = ""
        self.on_lost: Callable[[], None] | None = None

    @property
    def algorithms(self) -> list[str]:
        """Pinned key types come first, so that a server which gains a key is still recognised."""
        kinds = [key.split()[0].replace("ssh-rsa", "rsa") for key in self.pinned]
        return sorted(_ALGORITHMS, key=lambda name: not any(kind in name for kind in kinds))

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.offered = _public_text(key)
        self.fingerprint = key.get_fingerprint()
        return is_host_key_accepted(self.offered, self._known)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost()


async def pin_on_first_use(store: HostKeyStore, machine_id: str, checker: HostKeyChecker) -> None:
    """Call it only once the login has succeeded, so that a host which refuses us pins nothing."""
    if checker.offered and not checker.pinned:
        await store.pin_host_key(machine_id, checker.offered)


def _pinned(known: Sequence[str]) -> list[str]:
    return [line for line in known if not line.startswith(_REVOKED)]


def _public_text(key: asyncssh.SSHKey) -> str:
    return " ".join(key.export_public_key().decode(errors="replace").split()[:2])


@dataclass(frozen=True, slots=True)
class _KnownHost:
    """What the known_hosts files say of one host."""

    name: str  # as written in known_hosts: "host", or "[host]:port"
    keys: list[str]
    revoked: list[str]
    source: Path | None  # the first file that has a key for the host

    @property
    def lines(self) -> list[str]:
        return [*self.keys, *(_REVOKED + key for key in self.revoked)]


class KnownHosts:
    """A `HostKeyStore` in known_hosts files. A machine id is the host as the user typed it.

    The user's files are only read. Ours has the same format, so that ssh-keygen can edit it.
    """

    def __init__(self, settings: SshSettings) -> None:
        self._settings = settings
        self._own_file = _state_home() / "fleetwatch" / "known_hosts"
        self._load = cache(_load)
        self._found: dict[str, _KnownHost] = {}
        self._warned = False

    async def host_key(self, machine_id: str) -> str | None:
        try:
            found = self._found[machine_id] = await asyncio.to_thread(self._look_up, machine_id)
        except (ValueError, OSError) as error:
            raise SshError("ssh.config", f"~/.ssh/config cannot be used: {error}") from None
        return "\n".join(found.lines) or None

    async def prefer_ssh_files(self, machine_id: str, pinned: str | None) -> str:
        """The host's keys from ssh's own files, or the pinned keys if those files have none."""
        found = await asyncio.to_thread(self._look_up, machine_id, ours=False)
        return "\n".join([*found.lines, *([pinned] if pinned and not found.keys else [])])

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        try:
            _append(self._own_file, f"{self._found[machine_id].name} {public_key}")
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger("fleetwatch").warning(
                    "new host keys are not remembered (%s: %s); set XDG_STATE_HOME to fix that",
                    self._own_file,
                    error.strerror,
                )

    def hint(self, machine_id: str) -> str:
        """What to do about a key that was refused."""
        found = self._found[machine_id]
        if found.source is None:
            return "known_hosts has revoked that key, so give the host a new one"
        command = shlex.join(["ssh-keygen", "-R", found.name, "-f", str(found.source)])
        return f"if you expected that, run `{command}`"

    def _look_up(self, host: str, *, ours: bool = True) -> _KnownHost:
        name, files = self._name_and_files(host)
        keys: list[str] = []
        revoked: list[str] = []
        source = None
        for path in (*files, self._own_file) if ours else files:
            # The port is part of `name`. If it were passed separately, asyncssh would fall back on
            # the keys of port 22.
            trusted, _, withdrawn, *_ = self._load(path).match(name, "", None)
            revoked += map(_public_text, withdrawn)
            if trusted and not (keys and path is self._own_file):  # ssh's files come first
                keys += map(_public_text, trusted)
                source = source or path
        return _KnownHost(name, keys, revoked, source)

    def _name_and_files(self, host: str) -> tuple[str, list[Path]]:
        """The name to look for and the files to look in, after applying ~/.ssh/config."""
        endpoint = parse_host(host.removeprefix(BASTION_PREFIX))
        found = ssh_config_for(endpoint, self._settings)
        address = found.host if found.port == 22 else f"[{found.host}]:{found.port}"
        files = [Path(file) for file in found.known_hosts_files]
        return (found.get("hostkeyalias") or address).lower(), files


def _state_home() -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    return Path(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"))


def _load(path: Path) -> asyncssh.SSHKnownHosts:
    hosts = asyncssh.SSHKnownHosts()
    with suppress(OSError):
        for line in path.read_text("utf-8", errors="replace").splitlines():
            with suppress(ValueError):  # like ssh, skip only the broken line
                hosts.load(line)
    return hosts


def _append(path: Path, line: str) -> None:
    """One write, so that two commands at once do not mix their lines."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "a", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
        file.write(f"{line}\n")
