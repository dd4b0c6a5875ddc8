"""`job logs`: fetch the end of each member's output. It stays text."""

import asyncio
import json
import re
import sys
import unicodedata
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli.job_status import named
from fleetwatch.cli.process import UsageError, say
from fleetwatch.jobs.launcher import SshLauncher
from fleetwatch.jobs.ledger import standings
from fleetwatch.jobs.protocol import Place
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.job import GENERATIONS, Generation, JobRecord, Member
from fleetwatch.model.machine import Power
from fleetwatch.model.text import did_you_mean, plain
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.store import Store

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


async def logs(
    name: str,
    config_file: Path | None,
    machine: str | None,
    number: int | None,
    lines: int,
    as_json: bool,
) -> ExitCode:
    config = app.read_config(config_file)
    async with app.opened(config, create=False) as state:
        job = named(name, await standings(state.store, config, also=name)).job
        fleet = next((each for each in config.fleet if each.name == job.fleet), None)
        if fleet is None:
            raise UsageError(f"fleet {job.fleet} has job {name}; put that fleet back in the config")
        generation = await _generation(job, number, state.store)
        members = _chosen(generation, machine)
        _, records = await state.store.load(fleet.name)
        machines = {record.machine.id: record.machine for record in records}
        launcher = SshLauncher(SshClient(state.store))

        async def fetch(member: Member) -> tuple[str, str | None]:
            found = machines.get(member.machine_id) or (member.seen if member.is_live else None)
            if found is None or found.power is not Power.RUNNING:
                return "", f"the machine is {found.power if found else 'gone'}"
            return await launcher.log(Place(fleet, found, generation, member), lines)

        fetched = list(zip(members, await asyncio.gather(*map(fetch, members)), strict=True))

    code = ExitCode(any(error for _, (_, error) in fetched))
    if as_json:
        rows = [{**each.as_json(), "log": text, "error": error} for each, (text, error) in fetched]
        report = {"job": name, "generation": generation.number, "members": rows, "exit_code": code}
        say(json.dumps(report, indent=2))
        return code
    for member, (text, error) in fetched:
        if error:
            say(plain(f"fleetwatch: no log from {member.machine}: {error}"), sys.stderr)
        prefix = f"{plain(member.machine, 64)}: " if len(members) > 1 else ""
        if text:
            say("\n".join(prefix + _as_text(line) for line in text.removesuffix("\n").split("\n")))
    return code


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
    members = [each for each in runners if machine in (None, each.machine, each.machine_id)]
    if not members:
        names = [each.machine for each in runners]
        cure = did_you_mean(machine or "", names) or f"; try {names[0]}"
        raise UsageError(plain(f"generation {generation.number} has no log on {machine}{cure}"))
    return members


def _as_text(line: str) -> str:
    """What a terminal would have been left showing of a progress bar, with nothing to obey."""
    line = _COLOUR.sub("", line).rstrip("\r").rpartition("\r")[2]
    return "".join(
        "?" if char != "\t" and unicodedata.category(char)[0] == "C" else char for char in line
    )
