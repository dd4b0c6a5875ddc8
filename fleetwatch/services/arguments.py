"""Turn what a person typed into durations, times, fleets, machines and jobs."""

import getpass
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleetwatch.config.hosts import expand_hosts
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.values import parse_duration
from fleetwatch.model.events import Change, Event
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.reports import times
from fleetwatch.services import UsageError
from fleetwatch.store.store import Store
from fleetwatch.util.text import did_you_mean, plain, plural


def duration_option(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{flag} {plain(text)} {error}") from None


def time_option(flag: str, typed: str | None, now: float) -> times.Period | None:
    if typed is None:
        return None
    try:
        return times.parse_period(typed, now)
    except times.BadTime as error:
        raise UsageError(f'{flag} "{plain(typed, 80)}" {error}') from None


@dataclass(frozen=True, slots=True)
class Target:
    """One machine, or one whole fleet."""

    fleet: str
    records: tuple[MachineRecord, ...]
    is_fleet: bool

    @property
    def machine_id(self) -> str | None:
        return None if self.is_fleet else self.records[0].machine.id

    def event(self, name: str, reason: str, **fields: Any) -> Event:
        if self.is_fleet:
            return Event(name, self.fleet, reason=reason, **fields)
        return Change(self.records[0]).log(name, reason, **fields).events[0]

    def __str__(self) -> str:
        if not self.records:
            return f"fleet {self.fleet}"  # it may never have been listed
        if self.is_fleet:
            return f"fleet {self.fleet} ({plural(len(self.records), 'machine')})"
        return plain(self.records[0].machine.name)


def fleet_named(name: str, config: Config) -> Fleet:
    fleets = {fleet.name: fleet for fleet in config.fleet}
    if found := fleets.get(name.removesuffix("/")):
        return found
    hint = did_you_mean(name, fleets) or f"; the config has {', '.join(fleets)}"
    raise UsageError(plain(f"no fleet is named {name}{hint}"))


def job_named(name: str, jobs: Sequence[JobStatus]) -> JobStatus:
    by_name = {status.job.name: status for status in jobs}
    if name not in by_name:
        known = f"; these are: {', '.join(by_name)}" if jobs else "; add a [[job]] to the config"
        raise UsageError(plain(f"no job is named {name}{did_you_mean(name, by_name) or known}"))
    return by_name[name]


async def stored_targets(names: Sequence[str], config: Config, store: Store) -> list[Target]:
    """Look the names up among the machines in the store."""
    stored = {fleet.name: (await store.load(fleet.name))[1] for fleet in config.fleet}
    return targets_among(names, stored)


def targets_among(
    names: Sequence[str],
    fleets: Mapping[str, Sequence[MachineRecord]],
    hint: str = "; a machine is known once a sweep has listed it",
) -> list[Target]:
    """Resolve the names. Raises UsageError unless each matches exactly one machine or fleet."""
    known: dict[str, list[Target]] = {}
    for fleet, records in fleets.items():
        whole = Target(fleet, tuple(records), is_fleet=True)
        for name in (fleet, f"{fleet}/"):
            known.setdefault(name, []).append(whole)
        for record in records:
            machine = record.machine
            for name in {machine.name, machine.id, f"{fleet}/{machine.name}"}:
                known.setdefault(name, []).append(Target(fleet, (record,), is_fleet=False))
    targets: list[Target] = []
    for typed in names:
        expanded = [typed] if typed in known else _expand_range(typed)
        targets += [_only_target(name, known, hint) for name in expanded]
    return list({(target.fleet, target.machine_id): target for target in targets}.values())


def _expand_range(name: str) -> list[str]:
    """Expand a range such as node[01-16], since fleetwatch prints names in that form."""
    if "[" not in name:
        return [name]
    fleet, slash, machines = name.rpartition("/")
    try:
        return [fleet + slash + machine for machine in expand_hosts(machines)]
    except ValueError as error:
        raise UsageError(plain(f"{name} {error}")) from None


def _only_target(name: str, known: dict[str, list[Target]], hint: str) -> Target:
    found = known.get(name, [])
    if not found:
        hint = did_you_mean(name, known) or hint
        raise UsageError(plain(f"no machine or fleet is named {name}{hint}"))
    if len(found) > 1:
        choices = ", ".join(target.machine_id or f"{target.fleet}/" for target in found)
        raise UsageError(plain(f"{name} is ambiguous; give one of {choices}", 1000))
    return found[0]


def user_name() -> str:
    """Who typed the command, for the event log."""
    try:
        return plain(os.environ.get("SUDO_USER") or getpass.getuser(), 64)
    except (KeyError, OSError):
        return f"user {os.getuid()}"
