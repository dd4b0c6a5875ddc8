"""Checks of the host that fleetwatch runs on: its files, its store, its notification channels,
its token, and what this shell has that a service would lack. Nothing is made or written.
"""

import os
import pwd
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.config import env_file
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import TOKEN_VARIABLE, token_for
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hooks import Hook
from fleetwatch.notify import channels, heartbeat
from fleetwatch.policy import notifications
from fleetwatch.services.doctor.checks import Check, Status
from fleetwatch.services.wording import split_hint
from fleetwatch.store import earlier_state, opening, sqlite
from fleetwatch.store.database import Database, StoreError
from fleetwatch.store.migrations import may_migrate_postgres
from fleetwatch.util.shipped import shipped
from fleetwatch.util.text import name_list
from fleetwatch.util.users import is_sudo_forbidden, mentions_sudo

_LOW_DISK_BYTES = 100 << 20
_SHARED_DISKS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "fuse.sshfs")

_OWED_START_ALERT = "attention.owed"
_ADD_CHANNEL_HINT = "add a [[notify]] table to the config"
_CHANNEL_HINT = "check its [[notify]] table, and that this host can reach it"

_SERVICE_USER = "fleetwatch"
_SYSTEM_ENV = Path("/etc/fleetwatch/env")
_NETWORK_VARIABLES = ["HTTPS_PROXY", "https_proxy", "REQUESTS_CA_BUNDLE"]
_IDENTITY_HINT = (
    "give this host a managed identity or an instance role, put keys in {env}, or use "
    "`fleetwatch service install --user`"
)
_KEY_HINT = "name the key under [ssh]; `fleetwatch service install` then copies it for the service"


class _UnusableStore(Exception):
    def __init__(self, cause: str, hint: str) -> None:
        self.cause, self.hint = cause, hint


def check_files(config: Config) -> Iterator[Check]:
    if config.store is None:
        folder = config.state_dir
        yield _check_writable("state folder", folder, "state_dir", is_folder=True)
        if (system := _file_system(folder)) in (*_SHARED_DISKS, "tmpfs"):
            harm = "a reboot would lose it" if system == "tmpfs" else "its locks are not safe"
            message = f"is on {system}, where {harm}"
            yield Check("state folder", Status.WARN, message, "set state_dir to a local disk")
    yield _check_writable("event log", config.event_log, "event_log", is_folder=False)


def _check_writable(topic: str, path: Path, key: str, *, is_folder: bool) -> Check:
    nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
    needs_folder = is_folder or nearest != path
    if os.path.isdir(nearest) != needs_folder:
        message = f"{nearest} is {'not ' if needs_folder else ''}a folder"
        return Check(topic, Status.FAIL, message, f"move it, or set {key}", ExitCode.UNREACHABLE)
    if not os.access(nearest, os.W_OK | (os.X_OK if needs_folder else 0)):
        hint = f"run as its owner, or set {key}"
        return Check(topic, Status.FAIL, f"{nearest} cannot be written", hint, ExitCode.UNREACHABLE)
    is_on_disk = needs_folder or os.path.isfile(nearest)
    if is_on_disk and (free := shutil.disk_usage(nearest).free) < _LOW_DISK_BYTES:
        return Check(topic, Status.WARN, f"{nearest} has only {free >> 20} MB free", "make room")
    return Check(topic, Status.OK, f"{path} can be {'written' if nearest == path else 'made'}")


def _file_system(path: Path) -> str:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return ""
    real = Path(os.path.realpath(path))
    systems = {Path(words[1].replace("\\040", " ")): words[2] for words in map(str.split, lines)}
    return next((systems[mount] for mount in (real, *real.parents) if mount in systems), "")


async def check_store(config: Config) -> tuple[Check, Database]:
    """Also returns an in-memory copy, so that SSH sees the pinned host keys but saves none."""
    try:
        message = await (_describe_postgres(config) if config.store else _describe_sqlite(config))
        copy, _ = await opening.scratch_copy(config)
        if not await copy.run(sqlite.is_intact, write=False):
            raise _UnusableStore(f"the state in {config.state_dir} is damaged", "Restore a backup.")
    except _UnusableStore as error:
        cause, hint, code = error.cause, error.hint, ExitCode.UNREACHABLE
    except (StoreError, ConfigError) as error:
        cause, hint = split_hint(str(error), in_sentences=True)
        code = ExitCode.USAGE if isinstance(error, ConfigError) else ExitCode.UNREACHABLE
    else:
        return Check("store", Status.OK, message), copy
    return Check("store", Status.FAIL, cause, hint, code), sqlite.Sqlite.in_memory()


async def _describe_sqlite(config: Config) -> str:
    file = config.state_dir / sqlite.STATE_FILE
    if earlier_state.begins_system_state(config):
        earlier_state.refuse_to_leave_behind(config)
    if not sqlite.state_exists(config.state_dir):
        return "SQLite; the first sweep will make it"
    if not os.access(file, os.R_OK | os.W_OK):
        raise _UnusableStore(f"{file} cannot be written", "Run as its owner, or set state_dir.")
    return "SQLite, intact, in a format that this release reads"


async def _describe_postgres(config: Config) -> str:
    with closing(opening.connect_postgres(config)) as database:
        version = await database.version()
        if not await database.run(may_migrate_postgres, write=False):
            raise _UnusableStore(
                f"{database.where} cannot be written", "Make this user the database's owner."
            )
        if not version and sqlite.state_exists(config.state_dir):
            raise _UnusableStore(
                f"{database.where} is empty, but there is a state in {config.state_dir}",
                "Bring it along with `fleetwatch store copy`.",
            )
        return f"{database.where} can be written{'' if version else ', and is empty as yet'}"


async def check_notifications(config: Config, *, send: bool) -> list[Check]:
    """Nothing is sent unless `send` is set."""
    if not config.notify:
        status = Status.FAIL if send else Status.NOTE
        return [
            Check(
                "notify",
                status,
                "nobody is notified when a machine needs a person",
                _ADD_CHANNEL_HINT,
            )
        ]
    if send:
        problems = await channels.send_test(config)
        status, template = Status.OK, "{} took a test notification"
    else:
        problems = [
            (channel.name, channel.flaw()) for channel in channels.configured_channels(config)
        ]
        status, template = Status.UNCHECKED, "{}; --notify sends it a test"
    checks = [
        _channel_failure(name, problem)
        if problem
        else Check("notify", status, template.format(name))
        for name, problem in problems
    ]
    return [*checks, *_check_owed_alerts(config)]


def _check_owed_alerts(config: Config) -> Iterator[Check]:
    """Warn if no channel reports owed starts.

    It is easy to miss that setting `events` replaces the default list rather than adding to it.
    """
    subscribed = [
        channel
        for channel in channels.configured_channels(config)
        if notifications.is_subscribed(channel.settings, _OWED_START_ALERT)
    ]
    fleets = [fleet.name for fleet in config.fleet]
    if names := [
        name for name in fleets if not any(channel.covers(name) for channel in subscribed)
    ]:
        message = (
            f"no channel is notified if a machine of {name_list(names)} is stopped and left off"
        )
        hint = 'give a channel "attention.*" among its events, and those fleets'
        yield Check("notify", Status.WARN, message, hint)


def _channel_failure(name: str, problem: str) -> Check:
    cause, hint = split_hint(problem, _CHANNEL_HINT)
    if channels.APPRISE_MISSING in problem:
        return Check("extras", Status.FAIL, f"{name}: {cause}", hint, ExitCode.USAGE)
    return Check("notify", Status.FAIL, f"{name}: {cause}", hint)


def check_listen(config: Config) -> Iterator[Check]:
    """Only `run` reads the token, so no other command would report a bad one."""
    if not config.listen:
        return
    try:
        token = token_for(config.listen, config.token_file)
    except ConfigError as error:
        hint = "`run` will not start until it has a valid token"
        yield Check("listen", Status.FAIL, str(error), hint, ExitCode.USAGE)
    else:
        whom = "whoever has the token" if token else "every user of this host"
        yield Check("listen", Status.NOTE, f"`run` serves {config.listen} to {whom}")


def check_service(config_file: Path, config: Config, fleets: Sequence[Fleet]) -> list[Check]:
    """What this shell has, and a systemd service or cron would lack."""
    env = env_file.beside(config_file) or _SYSTEM_ENV
    given = set(env_file.read(env))
    is_user_service = env != _SYSTEM_ENV and "INVOCATION_ID" in os.environ and is_sudo_forbidden()
    lacks = [
        lack
        for fleet in (() if is_user_service else fleets)  # it has its user's login and keys
        for lack in (*_credentials_lacking(fleet, env, given), *_ssh_lacking(fleet, given))
    ]
    lacks += (lack for fleet in fleets for lack in _commands_lacking(fleet))
    if env_file.beside(config_file) and os.path.exists(env) and not os.access(env, os.R_OK):
        hint = f"give it the group {_SERVICE_USER} and mode 640, or run this with sudo"
        lacks.append((f"{env} cannot be read, so its variables were not used", hint))
    used = variables_used(config, fleets)
    if unset := [name for name in used if name in os.environ and name not in given]:
        lacks.append((f"a service or cron would lack {', '.join(unset)}", f"set that in {env}"))
    checks = [Check("service", Status.WARN, *lack) for lack in dict.fromkeys(lacks)]
    return checks or [Check("service", Status.OK, "needs no login, agent or key of this shell's")]


def _commands_lacking(fleet: Fleet) -> Iterator[tuple[str, str]]:
    """What the user's commands on this host may count on, and the units do not give."""
    keys = [*(hook.value for hook in Hook if not hook.runs_on_guest), "move", "reboot"]
    commands = {key: getattr(fleet, key, None) for key in keys}
    commands["queue.command"] = fleet.queue and fleet.queue.command
    may_sudo = _is_the_service() and "INVOCATION_ID" in os.environ and not is_sudo_forbidden()
    for key, command in commands.items():
        if not command:
            continue
        program = command.split()[0]
        if mentions_sudo(command) and program != "ssh" and not may_sudo:
            yield (
                f"{key} of {fleet.name} uses sudo, which a service's sandbox forbids on this host",
                f"to allow it, see {shipped('systemd/allow-sudo.conf')}",
            )
        if program.startswith(("./", "../")):
            yield (
                f"a service would not find {program}, in {key} of {fleet.name}",
                "give its full path",
            )


def variables_used(config: Config, fleets: Sequence[Fleet]) -> Iterator[str]:
    """The environment variables that this config reads, other than credentials."""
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
                _IDENTITY_HINT.format(env=env),
            )
    elif source.expires:
        yield f"{source.name} hold a session, which will expire", _IDENTITY_HINT.format(env=env)
    elif source.variable not in given:
        yield f"a service or cron would lack {source.name}", f"put them in {env}"


def _ssh_lacking(fleet: Fleet, given: set[str]) -> Iterator[tuple[str, str]]:
    if fleet.by_api_alone:
        return
    ssh = fleet.ssh
    if ssh.key is None and os.environ.get("SSH_AUTH_SOCK") and "SSH_AUTH_SOCK" not in given:
        yield "a service or cron would lack your SSH agent", _KEY_HINT
    elif ssh.key is None and not _is_the_service():
        yield "a system service would lack your ~/.ssh, with its keys and config", _KEY_HINT
    if _is_the_service():
        return
    for file in (ssh.key, ssh.certificate, ssh.bastion_key):
        if file and any(map(file.resolve().is_relative_to, _homes())):
            yield f"a system service could not read {file}, in a home folder", _KEY_HINT


def _homes() -> list[Path]:
    own = Path(os.path.expanduser("~")).resolve()
    return [home for home in (own, Path("/home"), Path("/root")) if home != Path("/")]


def _is_the_service() -> bool:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name == _SERVICE_USER
    return False
