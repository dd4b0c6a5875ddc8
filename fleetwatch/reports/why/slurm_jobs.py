"""`why` for a Slurm job id: its runs, from our own log of requeues and from Slurm."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Entry
from fleetwatch.model.machine import Machine
from fleetwatch.model.slurm import SlurmJob
from fleetwatch.reports.times import Period, seconds_of
from fleetwatch.reports.why import job_cause
from fleetwatch.reports.why.answer import Answer, Conclusion
from fleetwatch.reports.why.evidence import BadName, Sources, Subject
from fleetwatch.reports.why.failures import FailedRun, RunPart
from fleetwatch.slurm.parse import host_names
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import plain

# Returns a job's runs, or why Slurm could not be asked.
AskSlurm = Callable[[Fleet, str], Awaitable[Sequence[SlurmJob] | str]]

_JOB_ID = re.compile(r"(?:(?P<fleet>.+)/)?(?P<job>\d+(?:[_+]\d+)?)", re.ASCII)
_HAS_NOT_FAILED = ("COMPLETED", "COMPLETING", "CONFIGURING", "PENDING", "RUNNING", "SUSPENDED")


async def explain(typed: str, at: Period | None, sources: Sources, ask: AskSlurm) -> Answer | None:
    """None if `typed`, as JOBID or FLEET/JOBID, is not the id of a job in any fleet's Slurm."""
    named = _JOB_ID.fullmatch(typed)
    if named is None:
        return None
    fleets = [
        fleet for fleet in sources.fleets if fleet.slurm and named["fleet"] in (None, fleet.name)
    ]
    if not fleets or await sources.store.history.machines(typed):  # a machine's name comes first
        return None
    answers = [await _in_fleet(named["job"], fleet, at, sources, ask) for fleet in fleets]
    known = [answer for answer in answers if answer]
    if not known:
        raise BadName(
            plain(
                f"no job {typed} is known from Slurm, or from the jobs that fleetwatch requeued; "
                "without accounting, Slurm forgets a job minutes after it ends"
            )
        )
    # Several fleets may be parts of one cluster. The one that the job ran on knows most.
    return max(
        known,
        key=lambda answer: (len(answer.causes), bool(answer.failure and answer.failure.parts)),
    )


async def _in_fleet(
    job_id: str, fleet: Fleet, at: Period | None, sources: Sources, ask: AskSlurm
) -> Answer | None:
    history, subject = sources.store.history, Subject("slurm-job", fleet.name, job_id)
    records = sorted(await history.fleet_records(fleet.name, None), key=lambda it: it.adopted_at)
    machines = {
        record.slurm.node.name: record.machine
        for record in records
        if record.slurm and record.slurm.node
    }
    requeues = await history.events(
        EventFilter(fleets=[fleet.name], kinds=["machine.job_requeued"])
    )
    ours = [entry for entry in requeues if _is_meant(entry["evidence"]["slurm_job"], job_id)]
    told = await ask(fleet, job_id)
    runs, problems = ([], [told]) if isinstance(told, str) else (told, [])

    logged = {entry["evidence"]["began"] for entry in ours}
    failures = [
        *(_requeued(entry, machines) for entry in ours),
        *(
            _failed(run, run.began, run.ended, machines)
            for run in runs
            if run.began and run.ended and run.began not in logged
            if run.state not in _HAS_NOT_FAILED
        ),
    ]
    if failures:
        failure = min(failures, key=lambda run: (at.distance(run.at) if at else 0, -run.at))
        answer = await job_cause.explain(subject, fleet, failure, sources)
    elif runs:
        said = f"Slurm job {job_id} is not known to have failed."
        answer = Answer(subject, Conclusion.NO_FAILURE, [said])
    elif problems:
        answer = Answer(subject, Conclusion.UNKNOWN, [f"fleetwatch has not requeued job {job_id}."])
    else:
        return None
    if runs:
        answer.sentences.append(f"Slurm now shows it as {runs[-1].state}.")
    answer.sentences += (f"Slurm could not be asked: {problem}" for problem in problems)
    answer.problems = problems
    return answer


def _is_meant(found: str, typed: str) -> bool:
    """An array's id stands for each of its tasks, such as 12_3."""
    return found == typed or found.startswith((f"{typed}_", f"{typed}+"))


def _requeued(entry: Entry, machines: Mapping[str, Machine]) -> FailedRun:
    evidence, at = entry["evidence"], seconds_of(entry["ts"])
    began = evidence["began"] or at
    parts = _parts(evidence["nodes"], began, machines)
    parts[entry["machine_id"]] = RunPart(entry["machine"], began, loss="was drained by fleetwatch")
    title = f"Slurm job {evidence['slurm_job']}"
    return FailedRun(title, "job", at, parts, verb="was requeued", source="Slurm")


def _failed(
    run: SlurmJob, began: float, ended: float, machines: Mapping[str, Machine]
) -> FailedRun:
    parts = _parts(run.nodes, began, machines)
    return FailedRun(f"Slurm job {run.id}", "job", ended, parts, run.state, "ended", source="Slurm")


def _parts(nodes: str, began: float, machines: Mapping[str, Machine]) -> dict[str, RunPart]:
    ours = filter(None, map(machines.get, host_names(nodes)))
    return {machine.id: RunPart(machine.name, began) for machine in ours}
