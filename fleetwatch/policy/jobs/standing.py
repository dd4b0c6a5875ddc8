"""How a job stands: what is going on, and whether a person should look."""

from dataclasses import dataclass
from typing import Any

from fleetwatch.config.jobs import Job
from fleetwatch.model.job import Cause, JobRecord, Phase
from fleetwatch.model.text import count, plain
from fleetwatch.policy.jobs.members import names


@dataclass(frozen=True, slots=True)
class JobStanding:
    job: JobRecord
    needs_attention: bool
    note: str

    @property
    def running(self) -> int:
        """The members that may be running."""
        generation = self.job.generation
        return sum(member.is_live for member in generation.members) if generation else 0

    def as_json(self) -> dict[str, Any]:
        job = self.job
        generation = job.generation.as_json() if job.generation else {}
        return {
            "name": job.name,
            "fleet": job.fleet,
            "state": job.phase.value,
            "needs_attention": self.needs_attention,
            "note": self.note,
            "waiting_for": job.block and job.block.code,
            "failures": job.failures,
            "running": self.running,
            "generation": None,
            "head": None,
            "members": [],
            **generation,
        }


def standing(job: JobRecord, spec: Job | None) -> JobStanding:
    generation = job.generation
    notes = [_note(job)]
    if spec and generation and job.is_live and spec.command != generation.command:
        notes.append("its command has changed; `job stop` and then `job start` apply that now")
    needs_attention = job.concern is not None or (job.phase is Phase.FAILED and spec is not None)
    return JobStanding(job, needs_attention, plain("; ".join(filter(None, notes)), 1000))


def _note(job: JobRecord) -> str:
    reason = job.generation.reason if job.generation else ""
    if job.is_live and job.generation and job.generation.cause is Cause.DONE and not job.concern:
        return f"{reason}, and whatever it left behind has yet to be ended"
    if trouble := job.concern or job.block:
        return trouble.reason
    if job.strays:
        where = names([stray.members[0] for stray in job.strays])
        return f"a second copy or a remnant is being stopped on {where}"
    match job.phase:
        case Phase.FAILED:
            return f"{reason}; no retry is left: read `job logs`, then `job start`"
        case Phase.STOPPED:
            return f"{job.order.by} stopped it" if job.order else reason
        case Phase.DONE if job.owes_down:
            return f"{reason}; the fleet is stopped once no job or hold needs it"
        case Phase.WAITING if job.failures:
            return f"to be retried after {count(job.failures, 'failure')}: {reason}"
        case Phase.WAITING:
            return "yet to be launched"
    return reason
