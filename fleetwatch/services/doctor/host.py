"""The state folder, the event log and the store. None of them is made or written."""

import os
import pwd
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import TOKEN_VARIABLE, token_for
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.notify import channels, heartbeat
from fleetwatch.policy import notifications
from fleetwatch.services.doctor.checks import Check, CheckStatus, cause_and_hint
from fleetwatch.store import opening, sqlite
from fleetwatch.store.database import Database, StoreError
from fleetwatch.store.migrations import may_migrate_postgres
from fleetwatch.util.text import name_list

# PART doctor.state

_LITTLE_ROOM = 100 << 20
_SHARED_DISKS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "fuse.sshfs")


def check_files(config: Config) -> Iterator[Check]:
    if config.store is None:
        folder = config.state_dir
        yield _check_writable("state folder", folder, "state_dir", is_folder=True)
        if (system := _file_system(folder)) in (*_SHARED_DISKS, "tmpfs"):
            harm = "a reboot would lose it" if system == "tmpfs" else "its locks are not safe"
            message = f"is on {system}, where {harm}"
            yield Check("state folder", CheckStatus.WARN, message, "set state_dir to a local disk")
    yield _check_writable("event log", config.event_log, "event_log", is_folder=False)


async def check_store(config: Config) -> tuple[Check, Database]:
    """With a copy in memory, which knows the pinned host keys and forgets any new ones."""
    try:
        message = await (_describe_postgres(config) if config.store else _describe_sqlite(config))
        copy, _ = await opening.scratch_copy(config)
        if not await copy.run(sqlite.is_intact, write=False):
            raise StoreError(f"the state in {config.state_dir} is damaged. Restore a backup.")
    except (StoreError, ConfigError) as error:
        cause, _, hint = str(error).partition(". ")
        code = ExitCode.USAGE if isinstance(error, ConfigError) else ExitCode.UNREACHABLE
        return Check("store", CheckStatus.FAIL, cause, hint, code), sqlite.Sqlite.in_memory()
    return Check("store", CheckStatus.OK, message), copy


async def _describe_sqlite(config: Config) -> str:
    file = config.state_dir / sqlite.STATE_FILE
    if not sqlite.state_exists(config.state_dir):
        return "SQLite; the first sweep will make it"
    if not os.access(file, os.R_OK | os.W_OK):
        raise StoreError(f"{file} cannot be written. Run as its owner, or set state_dir.")
    return "SQLite, whole, in a format that this release reads"


async def _describe_postgres(config: Config) -> str:
    with closing(opening.connect_postgres(config)) as database:
        version = await database.version()
        if not await database.run(may_migrate_postgres, write=False):
            raise StoreError(
                f"{database.where} cannot be written. Make this user the database's owner."
            )
        if not version and sqlite.state_exists(config.state_dir):
            raise StoreError(
                f"{database.where} is empty, but there is a state in {config.state_dir}. "
                "Bring it along with `fleetwatch store copy`."
            )
        return f"{database.where} can be written{'' if version else ', and is empty as yet'}"


def _check_writable(topic: str, path: Path, key: str, *, is_folder: bool) -> Check:
    nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
    needs_folder = is_folder or nearest != path
    if os.path.isdir(nearest) != needs_folder:
        message = f"{nearest} is {'not ' if needs_folder else ''}a folder"
        return Check(
            topic, CheckStatus.FAIL, message, f"move it, or set {key}", ExitCode.UNREACHABLE
        )
    if not os.access(nearest, os.W_OK | (os.X_OK if needs_folder else 0)):
        hint = f"run as its owner, or set {key}"
        return Check(
            topic, CheckStatus.FAIL, f"{nearest} cannot be written", hint, ExitCode.UNREACHABLE
        )
    is_on_disk = needs_folder or os.path.isfile(nearest)
    if is_on_disk and (free := shutil.disk_usage(nearest).free) < _LITTLE_ROOM:
        return Check(
            topic, CheckStatus.WARN, f"{nearest} has only {free >> 20} MB free", "make room"
        )
    return Check(topic, CheckStatus.OK, f"{path} can be {'written' if nearest == path else 'made'}")


def _file_system(path: Path) -> str:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return ""
    real = Path(os.path.realpath(path))
    systems = {Path(words[1].replace("\\040", " ")): words[2] for words in map(str.split, lines)}
    return next((systems[mount] for mount in (real, *real.parents) if mount in systems), "")


# PART doctor.notifications
# The notification channels. Only on request is anything sent.

_GRAVEST = "attention.owed"
_ADD_ONE = "add a [[notify]] table to the config"
_MEND_IT = "check its [[notify]] table, and that this host can reach it"


async def check_notifications(config: Config, *, send: bool) -> list[Check]:
    if not config.notify:
        status = CheckStatus.FAIL if send else CheckStatus.NOTE
        return [Check("notify", status, "nobody is told when a machine needs a person", _ADD_ONE)]
    if send:
        problems = await channels.send_test(config)
        sound = CheckStatus.OK, "{} took a test notification"
    else:
        problems = [
            (channel.name, channel.flaw()) for channel in channels.configured_channels(config)
        ]
        sound = CheckStatus.UNCHECKED, "{}; --notify sends it a test"
    checks = [
        _channel_failure(name, problem)
        if problem
        else Check("notify", sound[0], sound[1].format(name))
        for name, problem in problems
    ]
    return [*checks, *_check_owed_alerts(config)]


def _check_owed_alerts(config: Config) -> Iterator[Check]:
    """Setting `events` replaces the default, which is easily taken for adding to it."""
    alarms = [
        channel
        for channel in channels.configured_channels(config)
        if notifications.is_subscribed(channel.settings, _GRAVEST)
    ]
    fleets = [fleet.name for fleet in config.fleet]
    if names := [name for name in fleets if not any(channel.covers(name) for channel in alarms)]:
        said = f"no channel is told if a machine of {name_list(names)} is left owed a start"
        hint = 'give a channel "attention.*" among its events, and those fleets'
        yield Check("notify", CheckStatus.WARN, said, hint)


def _channel_failure(name: str, problem: str) -> Check:
    cause, hint = cause_and_hint(problem, _MEND_IT)
    if channels.APPRISE_MISSING in problem:
        return Check("extras", CheckStatus.FAIL, f"{name}: {cause}", hint, ExitCode.USAGE)
    return Check("notify", CheckStatus.FAIL, f"{name}: {cause}", hint)


# PART doctor.listen
# The token, which only `run` reads, so that no other command would find fault with it.


def check_listen(config: Config) -> Iterator[Check]:
    if not config.listen:
        return
    try:
        token = token_for(config.listen, config.token_file)
    except ConfigError as error:
        hint = "`run` will not start until it has a sound token"
        yield Check("listen", CheckStatus.FAIL, str(error), hint, ExitCode.USAGE)
    else:
        whom = "whoever has the token" if token else "every user of this host"
        yield Check("listen", CheckStatus.NOTE, f"`run` serves {config.listen} to {whom}")


# PART doctor.systemd
# What this shell has, and a service would lack.

_SERVICE_USER = "fleetwatch"
_SYSTEM_ENV = Path("/etc/fleetwatch/env")
_NETWORK_VARIABLES = ["HTTPS_PROXY", "https_proxy", "REQUESTS_CA_BUNDLE"]
_OWN_IDENTITY = (
    "give this host a managed identity or an instance role, put keys in {env}, or use the user "
    "service in docs/service.md"
)
_OWN_KEY = "copy the key to /etc/fleetwatch, for the user fleetwatch, and name it under [ssh]"


def check_service(config_file: Path, config: Config, fleets: Sequence[Fleet]) -> list[Check]:
    """The units read a file named env, beside the config."""
    beside = config_file.absolute().with_name("env")
    env = beside if beside.parent.name == "fleetwatch" else _SYSTEM_ENV
    given: set[str] = set()
    with suppress(OSError):
        given = set(re.findall(r"^\s*(\w+)=", env.read_text(errors="replace"), re.MULTILINE))
    lacks = [
        lack
        for fleet in fleets
        for lack in (*_credentials_lacking(fleet, env, given), *_ssh_lacking(fleet, given))
    ]
    used = _variables_used(config, fleets)
    if unset := [name for name in used if name in os.environ and name not in given]:
        lacks.append((f"a service or cron would lack {', '.join(unset)}", f"set that in {env}"))
    checks = [Check("service", CheckStatus.WARN, *lack) for lack in dict.fromkeys(lacks)]
    return checks or [
        Check("service", CheckStatus.OK, "needs no login, agent or key of this shell's")
    ]


def _variables_used(config: Config, fleets: Sequence[Fleet]) -> Iterator[str]:
    """Those that this config would have read, credentials aside."""
    yield from (channel.url_env for channel in config.notify if channel.url_env)
    if not config.heartbeat_url:
        yield heartbeat.URL_VARIABLE
    if config.listen and not config.token_file:
        yield TOKEN_VARIABLE
    for provider in dict.fromkeys(map(clouds.provider_of, fleets)):
        yield from provider.variables
    if config.store:
        yield "PGPASSWORD"
    if any(fleet.has_cloud for fleet in fleets):
        yield from _NETWORK_VARIABLES


def _credentials_lacking(fleet: Fleet, env: Path, given: set[str]) -> Iterator[tuple[str, str]]:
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


def _ssh_lacking(fleet: Fleet, given: set[str]) -> Iterator[tuple[str, str]]:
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
