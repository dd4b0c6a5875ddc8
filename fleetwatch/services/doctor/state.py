"""The state folder, the event log and the store. None of them is made or written."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services.doctor.checks import Check, Status
from fleetwatch.store import glance, opening, sqlite
from fleetwatch.store.database import Database
from fleetwatch.store.errors import StoreError

_LITTLE_ROOM = 100 << 20
_SHARED_DISKS = ("nfs", "nfs4", "cifs", "smb3", "lustre", "fuse.sshfs")


def files(config: Config) -> Iterator[Check]:
    if config.store is None:
        folder = config.state_dir
        yield _writable("state folder", folder, "state_dir", is_folder=True)
        if (system := _file_system(folder)) in (*_SHARED_DISKS, "tmpfs"):
            harm = "a reboot would lose it" if system == "tmpfs" else "its locks are not safe"
            message = f"is on {system}, where {harm}"
            yield Check("state folder", Status.WARN, message, "set state_dir to a local disk")
    yield _writable("event log", config.event_log, "event_log", is_folder=False)


async def store(config: Config) -> tuple[Check, Database]:
    """With a copy in memory, which knows the pinned host keys and forgets any new ones."""
    try:
        message = await (_postgres(config) if config.store else _sqlite(config))
        copy, _ = await opening.scratch_copy(config)
        if not await copy.run(glance.is_whole, write=False):
            raise StoreError(f"the state in {config.state_dir} is damaged. Restore a backup.")
    except (StoreError, ConfigError) as error:
        cause, _, hint = str(error).partition(". ")
        code = ExitCode.USAGE if isinstance(error, ConfigError) else ExitCode.UNREACHABLE
        return Check("store", Status.FAIL, cause, hint, code), sqlite.Database.in_memory()
    return Check("store", Status.OK, message), copy


async def _sqlite(config: Config) -> str:
    file = config.state_dir / glance.STATE_FILE
    if not sqlite.exists(config.state_dir):
        return "SQLite; the first sweep will make it"
    if not os.access(file, os.R_OK | os.W_OK):
        raise StoreError(f"{file} cannot be written. Run as its owner, or set state_dir.")
    return "SQLite, whole, in a format that this release reads"


async def _postgres(config: Config) -> str:
    with closing(opening.postgres(config)) as database:
        version = await database.version()
        if not await database.run(glance.may_write, write=False):
            raise StoreError(
                f"{database.where} cannot be written. Make this user the database's owner."
            )
        if not version and sqlite.exists(config.state_dir):
            raise StoreError(
                f"{database.where} is empty, but there is a state in {config.state_dir}. "
                "Bring it along with `fleetwatch store copy`."
            )
        return f"{database.where} can be written{'' if version else ', and is empty as yet'}"


def _writable(topic: str, path: Path, key: str, *, is_folder: bool) -> Check:
    nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
    needs_folder = is_folder or nearest != path
    if os.path.isdir(nearest) != needs_folder:
        message = f"{nearest} is {'not ' if needs_folder else ''}a folder"
        return Check(topic, Status.FAIL, message, f"move it, or set {key}", ExitCode.UNREACHABLE)
    if not os.access(nearest, os.W_OK | (os.X_OK if needs_folder else 0)):
        hint = f"run as its owner, or set {key}"
        return Check(topic, Status.FAIL, f"{nearest} cannot be written", hint, ExitCode.UNREACHABLE)
    is_on_disk = needs_folder or os.path.isfile(nearest)
    if is_on_disk and (free := shutil.disk_usage(nearest).free) < _LITTLE_ROOM:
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
