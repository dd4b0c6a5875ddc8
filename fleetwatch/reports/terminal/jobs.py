"""The tables of `job status`."""

from collections.abc import Sequence

from fleetwatch.model.job import Generation, Member, Stage
from fleetwatch.model.text import plain
from fleetwatch.policy.jobs.standing import JobStanding
from fleetwatch.reports.terminal import layout


def table(jobs: Sequence[JobStanding]) -> str:
    rows = [("JOB", "FLEET", "STATE", "GENERATION", "MEMBERS", "HEAD", "NOTE")]
    for standing in jobs:
        job, generation = standing.job, standing.job.generation
        number = str(generation.number) if generation else "-"
        head = generation.members[0].machine if generation and job.is_live else "-"
        rows.append(
            (job.name, job.fleet, job.phase, number, str(standing.running), head, standing.note)
        )
    return _columns(rows)


def members(generation: Generation) -> str:
    rows = [("RANK", "MACHINE", "ADDRESS", "STATE", "NOTE")]
    for member in generation.members:
        state = "ended" if member.stage is Stage.DEAD else member.stage
        rows.append((str(member.rank), member.machine, member.address, state, _note(member)))
    return _columns(rows)


def _note(member: Member) -> str:
    return "does not answer" if member.silent_since is not None else member.detail


def _columns(rows: Sequence[Sequence[str]]) -> str:
    return layout.painted(layout.columns([[plain(cell, 1000) for cell in row] for row in rows]))
