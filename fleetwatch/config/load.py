"""Validate a whole config file, and report every mistake in it at once."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fleetwatch.config import size_limits, source
from fleetwatch.config.limits import Limits
from fleetwatch.config.settings import Config, Fleet, Inherited, JobSettings, SshSettings
from fleetwatch.config.source import ConfigError, KeyPath
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import did_you_mean, plain

_SECRET = re.compile(r"secret|passw|passphrase|token|access_key|credential", re.IGNORECASE)
_DATABASE = re.compile(r"postgres(ql)?://", re.IGNORECASE)
_HIDDEN = re.compile(
    rf"{_SECRET.pattern}|{_DATABASE.pattern}|\burl\b|heartbeat_url|notify", re.IGNORECASE
)
_EXPECTED = {
    "string_type": "must be text in quotes",
    "int_type": "must be a whole number, without quotes",
    "float_type": "must be a number, without quotes",
    "bool_type": "must be true or false, without quotes",
    "tuple_type": 'must be a list, such as ["a", "b"]',
    "dict_type": 'must be a table, such as { role = "gpu" }',
    "model_type": "must be a table: put its keys under a [heading]",
}

_MOST_MISTAKES = 100

SYSTEM_STATE_DIR = Path("/var/lib/fleetwatch")

FleetClasses = Mapping[str, type[Fleet]]  # by the value of `cloud`


@dataclass(frozen=True, slots=True)
class Mistake:
    """One thing wrong in a config: its key, and a clause that says what to do about it."""

    key: KeyPath
    problem: str
    value: object = None

    def __str__(self) -> str:
        name = plain(".".join(part for part in self.key if isinstance(part, str)))
        if self.value is None or isinstance(self.value, dict):
            return f"{name} {self.problem}"
        value = json.dumps(self.value, default=str, ensure_ascii=False)
        shown = (
            "***" if _HIDDEN.search(name) or _DATABASE.search(value) else plain(redact(value), 200)
        )
        return f"{name} = {shown} {self.problem}"


def not_one_of(value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return f"is not one of {listed}{did_you_mean(str(value), choices)}"


def value_mistake(
    error: ErrorDetails, table: type[BaseModel], at: KeyPath, fleet_classes: FleetClasses
) -> Mistake:
    key, value, context = (*at, *error["loc"]), error["input"], error.get("ctx", {})
    if key[-1:] == ("[key]",):  # the mistake is in the key itself
        key, value = key[:-1], None
    match error["type"]:
        case "missing":
            return Mistake(key, "is missing; add it")
        case "extra_forbidden":
            problem = _unknown_key(str(key[-1]), _table_at(table, error["loc"][:-1]), fleet_classes)
        case "literal_error" | "enum":
            problem = not_one_of(value, re.findall(r"'([^']*)'", context["expected"]))
        case "value_error":
            problem = str(context["error"])
        case kind:
            problem = _EXPECTED.get(kind, error["msg"].replace("Input should", "must"))
    return Mistake(key, problem, value)


def _table_at(table: type[BaseModel], key: KeyPath) -> type[BaseModel]:
    for part in key:
        if isinstance(part, str):
            table = tables_in(table.model_fields[part].annotation)[0]
    return table


def tables_in(annotation: object) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for inner in get_args(annotation) for table in tables_in(inner)]


def _unknown_key(key: str, table: type[BaseModel], fleet_classes: FleetClasses) -> str:
    if _SECRET.search(key):
        return "is not a setting; credentials come from each cloud's own variables and files"
    tables: dict[str, type[BaseModel]] = {
        "at the top of the file, above the first [heading]": Config,
        "under [ssh]": SshSettings,
        **{f'in a [[fleet]] with cloud = "{name}"': kind for name, kind in fleet_classes.items()},
        "under [fleet.limits]": Limits,
        "in a [[job]]": JobSettings,
    }
    homes = [home for home, other in tables.items() if key in other.model_fields]
    if homes:
        everywhere = all(key in kind.model_fields for kind in fleet_classes.values())
        everywhere &= key not in Config.model_fields
        return f"does not belong here; put it {'in a [[fleet]]' if everywhere else homes[0]}"
    known = sorted(table.model_fields)
    return f"is not a setting{did_you_mean(key, known) or '; these are: ' + ', '.join(known)}"


def syntax_mistake(error: tomli.TOMLDecodeError, text: str) -> str:
    line = text.split("\n")[error.lineno - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = 'Replace the curly quotes with straight ones (").'
    elif re.search("[\u00a0\u200b\u3000\ufeff]", line):
        hint = "Retype the line: it holds an invisible or non-breaking space."
    elif "\\" in line:
        hint = "Use forward slashes, or 'single quotes' around text with backslashes."
    elif error.msg.startswith("Cannot"):
        hint = "Give each key once, and head each fleet with [[fleet]] and each job with [[job]]."
    else:
        hint = 'Write key = "value", with text and durations in quotes, and close every bracket.'
    shown = "" if _HIDDEN.search(line) or not line.strip() else f" in `{plain(redact(line), 200)}`"
    return f"{error.msg} at column {error.colno}{shown}. {hint}"


_Table = TypeVar("_Table", bound=BaseModel)


def load(path: Path, fleet_classes: FleetClasses, check_key: Callable[[Path], None]) -> Config:
    """Read and validate a config. `clouds.load_config` passes every provider's fleet class.

    `check_key` raises ValueError for a file that cannot be used as an SSH key.
    """
    text = source.read(path)
    try:
        document = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        problem = syntax_mistake(error, text)
        raise ConfigError(f"{path}:{error.lineno}: {problem}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nests too deeply to be a config. Check the path.") from None
    except ValueError:  # Python refuses to read thousands of digits
        raise ConfigError(f"{path}: {size_limits.NUMBER_TOO_LONG}") from None
    if excess := size_limits.exceeded_by(document):
        raise ConfigError(f"{path}: {excess}")

    # Absolute, but with links kept: /etc/fleetwatch/config.toml may point anywhere.
    reader = _Reader(path.absolute().parent.resolve() / path.name, fleet_classes, check_key)
    config = reader.config(document)
    if config is None or reader.mistakes:
        raise ConfigError(_describe(reader.mistakes, path, text))
    return config


def _describe(mistakes: list[Mistake], path: Path, text: str) -> str:
    shown = mistakes[:_MOST_MISTAKES]
    numbers = source.lines_of(text, (mistake.key for mistake in shown))
    located = sorted(zip(numbers, map(str, shown), strict=True))
    lines = [f"{path}{f':{number}' if number else ''}: {said}" for number, said in located]
    if len(mistakes) > len(shown):
        lines.append(f"{path}: has more mistakes than these {len(shown)}. Correct these first.")
    return "\n".join(lines)


def default_state_dir(config_path: Path) -> Path:
    """Depends on the path alone, so that a service, cron and a shell agree."""
    if config_path.is_relative_to("/etc"):
        return SYSTEM_STATE_DIR
    return config_path.with_name(f"{config_path.stem}.state")


class _Reader:
    """Validates a parsed config table by table, and collects the mistakes."""

    def __init__(
        self, path: Path, fleet_classes: FleetClasses, check_key: Callable[[Path], None]
    ) -> None:
        self._path = path
        self._fleet_classes = fleet_classes
        self._context = {"folder": path.parent, "check_key": check_key}
        self.mistakes: list[Mistake] = []

    def config(self, document: dict[str, Any]) -> Config | None:
        state_dir = document.get("state_dir", str(default_state_dir(self._path)))
        defaults = {"state_dir": state_dir, "event_log": f"{state_dir}/events.jsonl"}
        top = self._validate(Config, defaults | document | {"fleet": (), "job": ()}, at=())
        # Fleets inherit the top-level keys only if those are valid, or each would repeat the
        # errors.
        inherited = {key: document[key] for key in Inherited.model_fields if key in document}
        fleets = self._fleets(document.get("fleet"), inherited if top else {})
        if top and not self.mistakes:  # a fleet with a mistake would look missing
            self._check_channels(top, [fleet.name for fleet in fleets])
        jobs = self._jobs(document.get("job", []), fleets)
        fleets = [fleet.with_jobs(jobs).with_config_file(self._path) for fleet in fleets]
        return top.model_copy(update={"fleet": tuple(fleets), "job": tuple(jobs)}) if top else None

    def _check_channels(self, top: Config, fleets: list[str]) -> None:
        for index, channel in enumerate(top.notify):
            for name in (fleet for fleet in channel.fleets if fleet not in fleets):
                problem = f'has "{name}", which {not_one_of(name, fleets)}'
                self.mistakes.append(Mistake(("notify", index, "fleets"), problem))

    def _jobs(self, tables: object, fleets: list[Fleet]) -> list[JobSettings]:
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            self.mistakes.append(Mistake(("job",), "must be headed [[job]], not [job]"))
            return []
        by_name = {fleet.name: fleet for fleet in fleets}
        all_read = not self.mistakes  # a fleet with a mistake would look missing
        jobs: dict[str, JobSettings] = {}
        for index, table in enumerate(tables):
            if not (job := self._validate(JobSettings, table, at=("job", index))):
                continue
            key, fleet = ("job", index, "fleet"), by_name.get(job.fleet)
            if jobs.setdefault(job.name, job) is not job:
                problem = "is taken by an earlier job; give each its own name"
                self.mistakes.append(Mistake(("job", index, "name"), problem, job.name))
            elif fleet is None and all_read:
                problem = not_one_of(job.fleet, by_name)
                self.mistakes.append(Mistake(key, problem, job.fleet))
            elif fleet and fleet.by_api_alone:
                problem = "is never logged in to, so it cannot run a job; choose another fleet"
                self.mistakes.append(Mistake(key, problem, job.fleet))
            elif fleet and not fleet.has_cloud and "down" in (job.on_done, job.on_fail):
                stops = "on_done" if job.on_done == "down" else "on_fail"
                problem = f"cannot stop {fleet.cloud} hosts; remove it"
                self.mistakes.append(Mistake(("job", index, stops), problem, "down"))
        return list(jobs.values())

    def _fleets(self, tables: object, inherited: dict[str, Any]) -> list[Fleet]:
        if not tables:
            self.mistakes.append(Mistake(("fleet",), "is missing; add a [[fleet]] table"))
            return []
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            self.mistakes.append(Mistake(("fleet",), "must be headed [[fleet]], not [fleet]"))
            return []
        fleets: dict[str, Fleet] = {}
        for index, table in enumerate(tables):
            fleet = self._fleet(_overlay(inherited, table), at=("fleet", index))
            if fleet and fleets.setdefault(fleet.name, fleet) is not fleet:
                problem = "is taken by an earlier fleet; give each its own name"
                self.mistakes.append(Mistake(("fleet", index, "name"), problem, fleet.name))
        return list(fleets.values())

    def _fleet(self, table: dict[str, Any], at: KeyPath) -> Fleet | None:
        cloud = table.get("cloud")
        if isinstance(cloud, str) and cloud in self._fleet_classes:
            return self._validate(self._fleet_classes[cloud], table, at)
        if cloud is None:
            problem = f"is missing; add one of {', '.join(self._fleet_classes)}"
        else:
            problem = not_one_of(cloud, self._fleet_classes)
        self.mistakes.append(Mistake((*at, "cloud"), problem, cloud))
        return None

    def _validate(self, kind: type[_Table], table: dict[str, Any], at: KeyPath) -> _Table | None:
        try:
            return kind.model_validate(table, context=self._context)
        except ValidationError as error:
            # Wording a mistake is slow, so stop at one more than will be shown.
            room = max(_MOST_MISTAKES + 1 - len(self.mistakes), 0)
            self.mistakes += [
                value_mistake(fault, kind, at, self._fleet_classes)
                for fault in error.errors()[:room]
            ]
            return None


def _overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _overlay(base[key], value)
    return merged
