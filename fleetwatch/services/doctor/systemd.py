"""What this shell has, and a service would lack."""

import os
import pwd
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.web import TOKEN_VARIABLE
from fleetwatch.notify import heartbeat
from fleetwatch.services.doctor.checks import Check, Status

_SERVICE_USER = "fleetwatch"
_SYSTEM_ENV = Path("/etc/fleetwatch/env")
_NETWORK_VARIABLES = ["HTTPS_PROXY", "https_proxy", "REQUESTS_CA_BUNDLE"]
_OWN_IDENTITY = (
    "give this host a managed identity or an instance role, put keys in {env}, or use the user "
    "service in docs/service.md"
)
_OWN_KEY = "copy the key to /etc/fleetwatch, for the user fleetwatch, and name it under [ssh]"


def service(config_file: Path, config: Config, fleets: Sequence[Fleet]) -> list[Check]:
    """The units read a file named env, beside the config."""
    beside = config_file.absolute().with_name("env")
    env = beside if beside.parent.name == "fleetwatch" else _SYSTEM_ENV
    given: set[str] = set()
    with suppress(OSError):
        given = set(re.findall(r"^\s*(\w+)=", env.read_text(errors="replace"), re.MULTILINE))
    lacks = [lack for fleet in fleets for lack in (*_cloud(fleet, env, given), *_ssh(fleet, given))]
    used = _variables(config, fleets)
    if unset := [name for name in used if name in os.environ and name not in given]:
        lacks.append((f"a service or cron would lack {', '.join(unset)}", f"set that in {env}"))
    checks = [Check("service", Status.WARN, *lack) for lack in dict.fromkeys(lacks)]
    return checks or [Check("service", Status.OK, "needs no login, agent or key of this shell's")]


def _variables(config: Config, fleets: Sequence[Fleet]) -> Iterator[str]:
    """Those that this config would have read, credentials aside."""
    yield from (channel.url_env for channel in config.notify if channel.url_env)
    if not config.heartbeat_url:
        yield heartbeat.VARIABLE
    if config.listen and not config.token_file:
        yield TOKEN_VARIABLE
    for provider in dict.fromkeys(map(clouds.provider_of, fleets)):
        yield from provider.variables
    if config.store:
        yield "PGPASSWORD"
    if any(fleet.has_cloud for fleet in fleets):
        yield from _NETWORK_VARIABLES


def _cloud(fleet: Fleet, env: Path, given: set[str]) -> Iterator[tuple[str, str]]:
    if (source := clouds.provider_of(fleet).credential_source(fleet)) is None:
        return
    if source.variable is None:
        if source.expires or not _is_the_service():
            lapses = ", which also expires" if source.expires else ""
            yield (
                f"a system service would lack {source.name}{lapses}",
                _OWN_IDENTITY.format(env=env),
            )
    elif source.expires:
        yield f"{source.name} hold a session, which will expire", _OWN_IDENTITY.format(env=env)
    elif source.variable not in given:
        yield f"a service or cron would lack {source.name}", f"put them in {env}"


def _ssh(fleet: Fleet, given: set[str]) -> Iterator[tuple[str, str]]:
    if fleet.by_api_alone:
        return
    ssh = fleet.ssh
    if ssh.key is None and os.environ.get("SSH_AUTH_SOCK") and "SSH_AUTH_SOCK" not in given:
        yield "a service or cron would lack your SSH agent", _OWN_KEY
    elif ssh.key is None and not _is_the_service():
        yield "a system service would lack your ~/.ssh, with its keys and config", _OWN_KEY
    if _is_the_service():
        return
    for file in (ssh.key, ssh.certificate, ssh.bastion_key):
        if file and any(map(file.resolve().is_relative_to, _homes())):
            yield f"a system service could not read {file}, in a home folder", _OWN_KEY


def _homes() -> list[Path]:
    own = Path(os.path.expanduser("~")).resolve()
    return [home for home in (own, Path("/home"), Path("/root")) if home != Path("/")]


def _is_the_service() -> bool:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name == _SERVICE_USER
    return False
