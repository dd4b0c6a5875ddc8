"""Validate a whole config file, and report every fault in it at once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, ValidationError

from fleetwatch.config import complaints, source
from fleetwatch.config.complaints import Complaint, FleetClasses
from fleetwatch.config.jobs import Job
from fleetwatch.config.settings import Config, Fleet, Inherited
from fleetwatch.config.source import ConfigError, KeyPath

_Table = TypeVar("_Table", bound=BaseModel)


def load(path: Path, fleet_classes: FleetClasses, check_key: Callable[[Path], None]) -> Config:
    """`clouds.load_config` calls this with every provider's fleet class.

    `check_key` raises ValueError for a file that is no use as an SSH key.
    """
    text = source.read(path)
    try:
        document = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        problem = complaints.about_syntax(error, text)
        raise ConfigError(f"{path}:{error.lineno}: {problem}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nests too deeply to be a config. Check the path.") from None

    # Absolute, but with links kept: /etc/fleetwatch/config.toml may point anywhere.
    reader = _Reader(path.absolute().parent.resolve() / path.name, fleet_classes, check_key)
    config = reader.config(document)
    if config is None or reader.complaints:
        located = sorted(
            (source.line_of(text, each.key) or 0, str(each)) for each in reader.complaints
        )
        raise ConfigError(
            "\n".join(f"{path}{f':{line}' if line else ''}: {said}" for line, said in located)
        )
    return config


def default_state_dir(config_path: Path) -> Path:
    """Depends on the path alone, so that a service, cron and a shell agree."""
    if config_path.is_relative_to("/etc"):
        return Path("/var/lib/fleetwatch")
    return config_path.with_name(f"{config_path.stem}.state")


class _Reader:
    def __init__(
        self, path: Path, fleet_classes: FleetClasses, check_key: Callable[[Path], None]
    ) -> None:
        self._path = path
        self._fleet_classes = fleet_classes
        self._context = {"folder": path.parent, "check_key": check_key}
        self.complaints: list[Complaint] = []

    def config(self, document: dict[str, Any]) -> Config | None:
        state_dir = document.get("state_dir", str(default_state_dir(self._path)))
        defaults = {"state_dir": state_dir, "event_log": f"{state_dir}/events.jsonl"}
        top = self._validate(Config, defaults | document | {"fleet": (), "job": ()}, at=())
        # Fleets inherit only from a sound top, or each would repeat its faults.
        inherited = {key: document[key] for key in Inherited.model_fields if key in document}
        fleets = self._fleets(document.get("fleet"), inherited if top else {})
        if top and not self.complaints:  # or a fleet may only seem to be missing
            self._check_channels(top, [fleet.name for fleet in fleets])
        jobs = self._jobs(document.get("job", []), fleets)
        fleets = [fleet.with_jobs(jobs) for fleet in fleets]
        return top.model_copy(update={"fleet": tuple(fleets), "job": tuple(jobs)}) if top else None

    def _check_channels(self, top: Config, fleets: list[str]) -> None:
        for index, channel in enumerate(top.notify):
            for name in (each for each in channel.fleets if each not in fleets):
                problem = f'has "{name}", which {complaints.not_one_of(name, fleets)}'
                self.complaints.append(Complaint(("notify", index, "fleets"), problem))

    def _jobs(self, tables: object, fleets: list[Fleet]) -> list[Job]:
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            self.complaints.append(Complaint(("job",), "must be headed [[job]], not [job]"))
            return []
        by_name = {fleet.name: fleet for fleet in fleets}
        all_read = not self.complaints  # or a job's fleet may only seem to be missing
        jobs: dict[str, Job] = {}
        for index, table in enumerate(tables):
            if not (job := self._validate(Job, table, at=("job", index))):
                continue
            key, fleet = ("job", index, "fleet"), by_name.get(job.fleet)
            if jobs.setdefault(job.name, job) is not job:
                problem = "is taken by an earlier job; give each its own name"
                self.complaints.append(Complaint(("job", index, "name"), problem, job.name))
            elif fleet is None and all_read:
                problem = complaints.not_one_of(job.fleet, by_name)
                self.complaints.append(Complaint(key, problem, job.fleet))
            elif fleet and fleet.by_api_alone:
                problem = "is never logged in to, so it cannot run a job; choose another fleet"
                self.complaints.append(Complaint(key, problem, job.fleet))
            elif fleet and not fleet.has_cloud and job.on_done == "down":
                problem = f"cannot stop {fleet.cloud} hosts; remove it"
                self.complaints.append(Complaint(("job", index, "on_done"), problem, job.on_done))
        return list(jobs.values())

    def _fleets(self, tables: object, inherited: dict[str, Any]) -> list[Fleet]:
        if not tables:
            self.complaints.append(Complaint(("fleet",), "is missing; add a [[fleet]] table"))
            return []
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            self.complaints.append(Complaint(("fleet",), "must be headed [[fleet]], not [fleet]"))
            return []
        fleets: dict[str, Fleet] = {}
        for index, table in enumerate(tables):
            fleet = self._fleet(_overlay(inherited, table), at=("fleet", index))
            if fleet and fleets.setdefault(fleet.name, fleet) is not fleet:
                problem = "is taken by an earlier fleet; give each its own name"
                self.complaints.append(Complaint(("fleet", index, "name"), problem, fleet.name))
        return list(fleets.values())

    def _fleet(self, table: dict[str, Any], at: KeyPath) -> Fleet | None:
        cloud = table.get("cloud")
        if isinstance(cloud, str) and cloud in self._fleet_classes:
            return self._validate(self._fleet_classes[cloud], table, at)
        if cloud is None:
            problem = f"is missing; add one of {', '.join(self._fleet_classes)}"
        else:
            problem = complaints.not_one_of(cloud, self._fleet_classes)
        self.complaints.append(Complaint((*at, "cloud"), problem, cloud))
        return None

    def _validate(self, kind: type[_Table], table: dict[str, Any], at: KeyPath) -> _Table | None:
        try:
            return kind.model_validate(table, context=self._context)
        except ValidationError as error:
            self.complaints += [
                complaints.about_value(fault, kind, at, self._fleet_classes)
                for fault in error.errors()
            ]
            return None


def _overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _overlay(base[key], value)
    return merged
