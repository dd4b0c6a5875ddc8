"""`job status`: read the store."""

import json
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli.process import UsageError, say
from fleetwatch.jobs.ledger import standings
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.job import Generation, Member, Stage
from fleetwatch.model.text import did_you_mean, plain, span
from fleetwatch.policy.jobs.standing import JobStanding
from fleetwatch.reports.terminal import layout


async def status(name: str | None, config_file: Path | None, as_json: bool) -> ExitCode:
    config = app.read_config(config_file)
    async with app.opened(config, create=False) as state:
        jobs = await standings(state.store, config)
        if name is not None:
            jobs = [named(name, jobs)]
        unwatched = await _unwatched({each.job.fleet for each in jobs if each.job.is_live}, state)
    for notice in unwatched:
        say(notice, sys.stderr)
    code = ExitCode(any(each.needs_attention for each in jobs))
    if as_json:
        say(json.dumps({"jobs": [each.as_json() for each in jobs], "exit_code": code}, indent=2))
        return code
    say(table(jobs) if jobs else "There are no jobs. Add a [[job]] table to the config.")
    if name is not None and (generation := jobs[0].job.generation):
        say(f"\n{_members(generation)}")
    return code


async def _unwatched(fleets: Collection[str], state: app.State) -> list[str]:
    holders, notices = await state.store.holders(), []
    for fleet in sorted(each for each in fleets if not (each in holders and holders[each].alive)):
        listing, _ = await state.store.load(fleet)
        age = span(max(state.clock().steady - (listing.listed_at or 0), 0))
        notices.append(f"No fleetwatch is watching fleet {fleet}; it was last seen {age} ago.")
    return notices


def named(name: str, jobs: Sequence[JobStanding]) -> JobStanding:
    by_name = {each.job.name: each for each in jobs}
    if name not in by_name:
        known = f"; these are: {', '.join(by_name)}" if jobs else "; add a [[job]] to the config"
        raise UsageError(plain(f"no job is named {name}{did_you_mean(name, by_name) or known}"))
    return by_name[name]


def table(jobs: Sequence[JobStanding]) -> str:
    rows = [("JOB", "FLEET", "STATE", "GENERATION", "MEMBERS", "HEAD", "NOTE")]
    for each in jobs:
        job, generation = each.job, each.job.generation
        number = str(generation.number) if generation else "-"
        head = generation.members[0].machine if generation and job.is_live else "-"
        rows.append((job.name, job.fleet, job.phase, number, str(each.running), head, each.note))
    return _columns(rows)


def _members(generation: Generation) -> str:
    rows = [("RANK", "MACHINE", "ADDRESS", "STATE", "NOTE")]
    for each in generation.members:
        state = "ended" if each.stage is Stage.DEAD else each.stage
        rows.append((str(each.rank), each.machine, each.address, state, _note(each)))
    return _columns(rows)


def _note(member: Member) -> str:
    return "does not answer" if member.silent_since is not None else member.detail


def _columns(rows: Sequence[Sequence[str]]) -> str:
    return layout.painted(layout.columns([[plain(cell, 1000) for cell in row] for row in rows]))
