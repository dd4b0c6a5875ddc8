"""Our own keys and certificates. Each file is parsed once, and again when it is renewed."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

import asyncssh

# These are private, so asyncssh's version is capped. Its public SSHCertificate exposes neither the
# key nor the validity period.
from asyncssh.public_key import CERT_TYPE_USER, SSHOpenSSHCertificate, decode_ssh_certificate

from fleetwatch.ssh.ssh_config import SshConfig

_DEFAULT_FILES = [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
_UNUSABLE = (asyncssh.KeyImportError, asyncssh.KeyEncryptionError, OSError)
_parsing = threading.Lock()  # stops concurrent first connections from each parsing the same file
_Parsed = TypeVar("_Parsed")


@dataclass(frozen=True, slots=True)
class ClientKeys:
    """The keys for one login. asyncssh modifies a key pair as it uses it, so none is shared."""

    pairs: list[asyncssh.SSHKeyPair]
    certificates: dict[str, SSHOpenSSHCertificate]  # by file
    agent: str  # the SSH agent's socket, or "" if no agent is to be used
    agent_identities: list[bytes] | None = None  # with IdentitiesOnly, the public keys to use of it

    async def certificate_problem(self) -> str | None:
        """Why one of the certificates cannot be used now, or None if all can."""
        for file, certificate in [*self.certificates.items(), *await self._in_the_agent()]:
            try:
                certificate.validate(CERT_TYPE_USER, None)
            except ValueError as error:
                if "expired" in str(error):
                    return f"the certificate {file} has expired; renew it"
                if "yet" in str(error):
                    return f"the certificate {file} is not valid yet; check the clocks"
                return f"the certificate {file} is not a user's; have it signed without -h"
        return None

    async def agent_hangs(self) -> bool:
        try:
            async with asyncio.timeout(1):
                with suppress(ValueError, OSError):
                    async with asyncssh.SSHAgentClient(self.agent) as agent:
                        await agent.get_keys()
        except TimeoutError:
            return True
        return False

    async def _in_the_agent(self) -> list[tuple[str, SSHOpenSSHCertificate]]:
        found = []
        if self.agent:
            with suppress(ValueError, OSError):
                async with asyncio.timeout(1), asyncssh.SSHAgentClient(self.agent) as agent:
                    for pair in await agent.get_keys():
                        if pair.has_cert:
                            found.append(decode_ssh_certificate(pair.public_data))
        return [("in the agent", cert) for cert in found if isinstance(cert, SSHOpenSSHCertificate)]

    @asynccontextmanager
    async def offered(self) -> AsyncIterator[list[asyncssh.SSHKeyPair]]:
        """The key pairs to offer. Agent keys that match a certificate file come first."""
        wanted = {cert.key.public_data: cert for cert in self.certificates.values()}
        for pair in self.pairs:
            wanted.pop(pair.key_public_data, None)
        if not (wanted and self.agent):
            yield self.pairs
            return
        async with asyncssh.SSHAgentClient(self.agent) as agent:
            held: Sequence[asyncssh.SSHKeyPair] = ()
            with suppress(ValueError, OSError):  # like ssh, go on without a dead agent
                held = await agent.get_keys(list(wanted))
            yield [*asyncssh.load_keypairs(held, certlist=list(wanted.values())), *self.pairs]


def check_key(path: Path) -> None:
    """Raises ValueError with the cause and a hint."""
    try:
        _read(_private_key, str(path))
    except _UNUSABLE as error:
        if "passphrase" in str(error).lower():
            raise ValueError(
                "has a passphrase; load it with ssh-add and remove this setting"
            ) from None
        raise ValueError("is not a private key; name the private half, not the .pub") from None


def forget_keys() -> None:
    _parse.cache_clear()


def load_client_keys(key: Path | None, certificate: Path | None, config: SshConfig) -> ClientKeys:
    """A file named in our settings must be usable. Other unusable files are skipped."""
    if key:
        files, keys = [str(key)], [_read(_private_key, str(key))]
    else:
        files = config.files("identityfile") or [
            os.path.expanduser(file) for file in _DEFAULT_FILES
        ]
        keys = list(_usable(_private_key, files).values())
    if certificate:
        named = _read(_certificate, str(certificate))
        if key and named.key.public_data != keys[0].public_data:
            raise ValueError(f"{certificate} does not certify {key}")
        certificates = {str(certificate): named}
    else:
        beside = [f"{file}-cert.pub" for file in files]
        listed = [] if key else config.files("certificatefile")
        certificates = _usable(_certificate, listed + beside)
    pairs = asyncssh.load_keypairs(keys, certlist=list(certificates.values()))
    if key or not config.get("identitiesonly"):
        return ClientKeys(list(pairs), certificates, "" if key else config.agent)
    # A key that only the agent holds is named by its public half.
    public = _usable(asyncssh.read_public_key, [*files, *(f"{file}.pub" for file in files)])
    identities = [known.public_data for known in public.values()]
    identities += [known.public_data for known in certificates.values()]
    return ClientKeys(list(pairs), certificates, config.agent if identities else "", identities)


def _usable(parse: Callable[[str], _Parsed], files: Sequence[str]) -> dict[str, _Parsed]:
    parsed = {}
    for file in files:
        with suppress(ValueError, OSError):
            parsed[file] = _read(parse, file)
    return parsed


def _read(parse: Callable[[str], _Parsed], file: str) -> _Parsed:
    status = os.stat(file)
    with _parsing:
        return cast(_Parsed, _parse(parse, file, status.st_ino, status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=256)
def _parse(parse: Callable[[str], Any], file: str, *version: int) -> Any:
    return parse(file)


def _private_key(file: str) -> asyncssh.SSHKey:
    # The key is our own, and validating its primes takes as long as twenty handshakes.
    return asyncssh.read_private_key(file, unsafe_skip_rsa_key_validation=True)


def _certificate(file: str) -> SSHOpenSSHCertificate:
    with suppress(asyncssh.KeyImportError):
        if isinstance(read := asyncssh.read_certificate(file), SSHOpenSSHCertificate):
            return read
    raise ValueError(f"{file} is not an OpenSSH certificate")
