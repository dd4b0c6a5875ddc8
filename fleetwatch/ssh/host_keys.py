"""Trust on first use, by machine id: addresses are reused, so they identify nothing."""

from typing import Protocol

import asyncssh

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


class HostKeys(Protocol):
    async def host_key(self, machine_id: str) -> str | None: ...

    async def pin_host_key(self, machine_id: str, public_key: str) -> None: ...


class Checker(asyncssh.SSHClient):
    def __init__(self, pinned: str | None) -> None:
        self.pinned = pinned
        self.offered: str | None = None
        self.fingerprint = ""

    @property
    def algorithms(self) -> list[str]:
        """The pinned kind first, so that a server which gains a key is still recognised."""
        kind = self.pinned.split()[0].replace("ssh-rsa", "rsa") if self.pinned else ""
        return sorted(_ALGORITHMS, key=lambda algorithm: kind not in algorithm)

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        self.offered = " ".join(key.export_public_key().decode().split()[:2])
        self.fingerprint = key.get_fingerprint()
        return self.pinned in (None, self.offered)
