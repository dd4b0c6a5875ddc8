"""`job logs`: fetch the end of each member's output. It stays text."""

import asyncio
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fleetwatch.config.settings import Config
from fleetwatch.jobs.launcher import SshLauncher
from fleetwatch.jobs.ledger import standings
from fleetwatch.jobs.protocol import Place
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.job import GENERATIONS, Generation, JobRecord, Member
from fleetwatch.model.machine import Power
from fleetwatch.model.text import did_you_mean, plain
from fleetwatch.services.errors import UsageError
from fleetwatch.services.targets import job_named
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.store import Store

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


@dataclass(frozen=True, slots=True)
class MemberLog:
    member: Member
    text: str
    error: str | None  # why it could not be fetched

    @property
    def lines(self) -> list[str]:
        """Safe to print."""
        return list(map(_as_text, self.text.removesuffix("\n").split("\n"))) if self.text else []


@dataclass(frozen=True, slots=True)
class JobLogs:
    job: str
    generation: int
    members: Sequence[MemberLog]

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.ATTENTION if any(log.error for log in self.members) else ExitCode.OK

    def as_json(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "generation": self.generation,
            "members": [
                {**log.member.as_json(), "log": log.text, "error": log.error}
                for log in self.members
            ],
            "exit_code": self.exit_code,
        }


async def fetch(
    name: str, machine: str | None, number: int | None, lines: int, config: Config, store: Store
) -> JobLogs:
    """By default, from every member of the latest generation."""
    job = job_named(name, await standings(store, config, also=name)).job
    fleet = next((fleet for fleet in config.fleet if fleet.name == job.fleet), None)
    if fleet is None:
        raise UsageError(f"fleet {job.fleet} has job {name}; put that fleet back in the config")
    generation = await _generation(job, number, store)
    members = _chosen(generation, machine)
    _, records = await store.load(fleet.name)
    machines = {record.machine.id: record.machine for record in records}
    launcher = SshLauncher(SshClient(store))

    async def fetch_one(member: Member) -> MemberLog:
        found = machines.get(member.machine_id) or (member.seen if member.is_live else None)
        if found is None or found.power is not Power.RUNNING:
            return MemberLog(member, "", f"the machine is {found.power if found else 'gone'}")
        return MemberLog(
            member, *await launcher.log(Place(fleet, found, generation, member), lines)
        )

    return JobLogs(name, generation.number, await asyncio.gather(*map(fetch_one, members)))


async def _generation(job: JobRecord, number: int | None, store: Store) -> Generation:
    latest = job.generation
    if latest is None:
        raise UsageError(f"job {job.name} has not been launched; `fleetwatch job status` says why")
    if number in (None, latest.number):
        return latest
    key = f"{job.name}/{number}"
    if found := (await store.papers(job.fleet, GENERATIONS, key)).get(key):
        return found
    raise UsageError(f"job {job.name} has no generation {number}; its latest is {latest.number}")


def _chosen(generation: Generation, machine: str | None) -> list[Member]:
    runners = [member for member in generation.runners if not member.is_missing]
    if not runners:
        raise UsageError(f"the head of generation {generation.number} was found on no machine")
    members = [member for member in runners if machine in (None, member.machine, member.machine_id)]
    if not members:
        names = [member.machine for member in runners]
        hint = did_you_mean(machine or "", names) or f"; try {names[0]}"
        raise UsageError(plain(f"generation {generation.number} has no log on {machine}{hint}"))
    return members


def _as_text(line: str) -> str:
    """What a terminal would have been left showing of a progress bar, with nothing to obey."""
    line = _COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2]
    return "".join(
        "?" if char != "\t" and unicodedata.category(char)[0] == "C" else char for char in line
    )
