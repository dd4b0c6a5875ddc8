"""Work out what `service install` will write and move. Nothing is changed here."""

import os
import stat
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import BaseModel

from fleetwatch import clouds
from fleetwatch.config import env_file, source
from fleetwatch.config.settings import Config
from fleetwatch.services import UsageError
from fleetwatch.services.doctor.host import variables_used
from fleetwatch.services.service.units import Service
from fleetwatch.store import earlier_state, moving, sqlite

_LOG_DIR = Path("/var/log/fleetwatch")
_HIDDEN_FROM_SERVICE = ("/tmp", "/var/tmp", "/home", "/root", "/run/user")
_PROXY_VARIABLES = ("HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE")
_SESSION_VARIABLES = ("PATH", "SSH_AUTH_SOCK")  # of use only to a service that runs as this user


@dataclass(frozen=True, slots=True)
class File:
    """A file that the service needs."""

    path: Path
    content: bytes
    summary: str  # what it is, with no secret
    is_private: bool = True


@dataclass(frozen=True, slots=True)
class Plan:
    """All that an installation does."""

    service: Service
    config: Config  # the one in use
    files: list[File]
    state_dir: Path  # the service's
    moves_state: bool
    unit_text: str

    def conflicts(self) -> Iterator[str]:
        """What is in the way, since nothing is ever overwritten."""
        for file in self.files:
            if os.path.lexists(file.path) and not _holds(file.path, file.content):
                yield f"{file.path} exists, and differs from what would be written"
        if elsewhere := sqlite.moved_to(self.state_dir):
            yield f"{self.state_dir} was closed when its state moved to {elsewhere}"
        elif self.moves_state and sqlite.state_exists(self.state_dir):
            yield f"{self.state_dir} holds another state than {self.config.state_dir}"


def make_plan(service: Service, config_file: Path, config: Config) -> Plan:
    copies = _Copies(service)
    files: list[File] = []
    writable: list[Path] = []
    if os.path.realpath(config_file) == os.path.realpath(service.config_file):
        state_dir = config.state_dir
        if earlier_state.begins_system_state(config):
            earlier_state.refuse_to_leave_behind(config)
        if not service.for_user:
            folders = dict.fromkeys((state_dir, config.event_log.parent))
            writable = [path for path in folders if path not in (service.state_dir, _LOG_DIR)]
    else:
        state_dir = service.state_dir
        text = _config_for(service, config_file, config, copies)
        files.append(File(service.config_file, text.encode(), f"the config, from {config_file}"))
    if not service.env_file.exists():
        variables = _variables(service, config, copies)
        summary = f"this shell's {', '.join(variables)}" if variables else "no variables as yet"
        files.append(File(service.env_file, env_file.render(variables).encode(), summary))
    units = service.unit_files(writable)
    files += [File(path, text.encode(), "a unit", is_private=False) for path, text in units.items()]
    moves = _must_move(config, state_dir)
    unit_text = next(iter(units.values()))
    return Plan(service, config, [*copies.files.values(), *files], state_dir, moves, unit_text)


def _must_move(config: Config, new: Path) -> bool:
    old = config.state_dir
    if (elsewhere := sqlite.moved_to(old)) and elsewhere != str(new):
        raise UsageError(
            f"the state in {old} has already moved to {elsewhere}. Name the config that uses it "
            "with --config."
        )
    if config.store or os.path.realpath(old) == os.path.realpath(new) or moving.is_moved(old, new):
        return False
    return (old / sqlite.STATE_FILE).exists()  # raises if we may not look


class _Copies:
    """Copies of the keys and other files that a system service could not read where they are."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.files: dict[Path, File] = {}  # by the original

    def path_for(self, original: Path) -> Path:
        """Where the service will find this file."""
        folder = self._service.config_file.parent
        if self._service.for_user or _is_public(original) or original.is_relative_to(folder):
            return original
        if original not in self.files:
            path = folder / "files" / original.name
            if any(file.path == path for file in self.files.values()):
                path = path.with_name(f"{len(self.files)}-{original.name}")
            self._add(original, path)
            if (certificate := Path(f"{original}-cert.pub")).is_file():  # SSH looks beside a key
                self._add(certificate, Path(f"{path}-cert.pub"))
        return self.files[original].path

    def _add(self, original: Path, path: Path) -> None:
        self.files[original] = File(path, original.read_bytes(), f"a copy of {original}")


def _is_public(file: Path) -> bool:
    real = file.resolve()
    return (
        not any(path.is_relative_to(top) for path in (file, real) for top in _HIDDEN_FROM_SERVICE)
        and bool(real.stat().st_mode & stat.S_IROTH)
        and all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
    )


def _config_for(service: Service, config_file: Path, config: Config, copies: _Copies) -> str:
    """The config with its comments, and with each path made to work from its new place."""
    document = tomlkit.parse(source.read(config_file))
    _refuse_wrong_home(str(document.pop("state_dir", "")))
    event_log = document.pop("event_log", None)
    _repoint(document, config, copies)
    is_outside_state = event_log and not config.event_log.is_relative_to(config.state_dir)
    is_writable = service.for_user or config.event_log.is_relative_to(_LOG_DIR)
    kept = {"event_log": str(config.event_log)} if is_outside_state and is_writable else {}
    # Named, so that the state stays the same if this file is moved again.
    top = tomlkit.dumps({"state_dir": str(service.state_dir), **kept})
    return f"{top}\n{tomlkit.dumps(document)}"


def _refuse_wrong_home(state_dir: str) -> None:
    user = os.environ.get("SUDO_USER")
    if user and state_dir.startswith("~/") and Path.home() != Path(os.path.expanduser(f"~{user}")):
        raise UsageError(
            f"state_dir begins with ~, which sudo has changed to {Path.home()}, so the state "
            "would be left behind. Use `sudo -E`, or write state_dir in full."
        )


def _repoint(table: MutableMapping[str, Any], settings: BaseModel, copies: _Copies) -> None:
    for key in list(table):
        value = getattr(settings, key)
        if isinstance(value, Path):
            table[key] = str(copies.path_for(value) if value.exists() else value)
        elif isinstance(value, BaseModel):
            _repoint(table[key], value, copies)
        elif isinstance(value, tuple) and isinstance(table[key], list):
            for inner, inner_settings in zip(table[key], value, strict=False):
                if isinstance(inner, MutableMapping) and isinstance(inner_settings, BaseModel):
                    _repoint(inner, inner_settings, copies)


def _variables(service: Service, config: Config, copies: _Copies) -> dict[str, str]:
    """The variables of this shell that the config and its clouds' SDKs read."""
    names = {*variables_used(config, config.fleet), *_PROXY_VARIABLES}
    names.update(_SESSION_VARIABLES if service.for_user else ())
    prefixes = tuple(
        prefix for fleet in config.fleet for prefix in clouds.provider_of(fleet).variable_prefixes
    ) + (("PG",) if config.store else ())
    return {
        name: str(copies.path_for(Path(value))) if _names_a_file(value) else value
        for name, value in sorted(os.environ.items())
        if name in names or name.startswith(prefixes)
    }


def _names_a_file(value: str) -> bool:
    return os.path.isabs(value) and os.path.isfile(value)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
