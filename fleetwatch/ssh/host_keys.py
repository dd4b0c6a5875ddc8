"""Trust on first use, by machine id: addresses are reused, so they identify nothing."""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Protocol, cast

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import parse_host
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.route import read_ssh_config
from fleetwatch.util.text import decode

# PART host_keys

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
REVOKED = "@revoked "
BASTION = "bastion "  # before its host and port, in place of a machine id


class HostKeyStore(Protocol):
    async def host_key(self, machine_id: str) -> str | None:
        """The keys that it may offer, one a line. `REVOKED` marks one that it may not."""

    async def pin_host_key(self, machine_id: str, public_key: str) -> None: ...


def public_text(key: asyncssh.SSHKey) -> str:
    return " ".join(key.export_public_key().decode(errors="replace").split()[:2])


class HostKeyChecker(asyncssh.SSHClient):
    def __init__(self, known: str | None) -> None:
        self._known = (known or "").splitlines()
        self.pinned = [line for line in self._known if not line.startswith(REVOKED)] or None
        self.offered: str | None = None
        self.fingerprint = ""
        self.on_lost: Callable[[], None] | None = None

    @property
    def algorithms(self) -> list[str]:
        """The pinned kinds first, so that a server which gains a key is still recognised."""
        kinds = [key.split()[0].replace("ssh-rsa", "rsa") for key in self.pinned or ()]
        return sorted(_ALGORITHMS, key=lambda name: not any(kind in name for kind in kinds))

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.offered = public_text(key)
        self.fingerprint = key.get_fingerprint()
        if REVOKED + self.offered in self._known:
            return False
        return self.pinned is None or self.offered in self.pinned

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost()


# PART known_hosts
# Host keys without a store: those that ssh knows, and those that we met first.
#
# The user's files are only read. Ours has the same format, so that ssh-keygen can edit it.

_SSH_FILES = {
    "UserKnownHostsFile": ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"],
    "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts"],
}


@dataclass(frozen=True, slots=True)
class _KnownHost:
    name: str  # as ssh files it: "host", or "[host]:port"
    keys: list[str]
    revoked: list[str]
    source: Path | None  # the first file that has a key for it

    @property
    def lines(self) -> list[str]:
        return [*self.keys, *(REVOKED + key for key in self.revoked)]


class KnownHosts:
    """A `HostKeys` whose machine ids are hosts as typed."""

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

    async def overrule(self, machine_id: str, pinned: str | None) -> str:
        """The keys in ssh's own files, and only for want of any, those that are pinned."""
        found = await asyncio.to_thread(self._look_up, machine_id, ours=False)
        return "\n".join([*found.lines, *([pinned] if pinned and not found.keys else [])])

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        try:
            _append(self._own_file, f"{self._found[machine_id].name} {public_key}")
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger("fleetwatch").warning(
                    "new host keys are not remembered (%s: %s); set XDG_STATE_HOME to mend that",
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
        name, files = self._as_ssh_would(host)
        keys: list[str] = []
        revoked: list[str] = []
        source = None
        for path in (*files, self._own_file) if ours else files:
            # Given the port apart, asyncssh would fall back on the keys of port 22.
            trusted, _, withdrawn, *_ = self._load(path).match(name, "", None)
            revoked += map(public_text, withdrawn)
            if trusted and not (keys and path is self._own_file):  # ssh's word beats ours
                keys += map(public_text, trusted)
                source = source or path
        return _KnownHost(name, keys, revoked, source)

    def _as_ssh_would(self, host: str) -> tuple[str, list[Path]]:
        """The name to look for, and the files to look in, once ~/.ssh/config has had its say."""
        endpoint = parse_host(host.removeprefix(BASTION))
        found = read_ssh_config(
            endpoint.host,
            port=endpoint.port or self._settings.port or (),
            username=endpoint.user or self._settings.user or (),
        )
        address = found.host if found.port == 22 else f"[{found.host}]:{found.port}"
        files = [
            Path(os.path.expanduser(each))
            for option, usual in _SSH_FILES.items()
            for each in cast(list[str], found.config.get(option, usual))
        ]
        return (found.host_key_alias or address).lower(), files


def _state_home() -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    return Path(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"))


def _load(path: Path) -> asyncssh.SSHKnownHosts:
    hosts = asyncssh.SSHKnownHosts()
    with suppress(OSError):
        for line in decode(path.read_bytes()).splitlines():
            with suppress(ValueError):  # like ssh, lose only the broken line
                hosts.load(line)
    return hosts


def _append(path: Path, line: str) -> None:
    """One write, so that two commands at once do not mix their lines."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "a", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
        file.write(f"{line}\n")
