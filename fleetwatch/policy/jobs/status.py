"""What `job status` says of a job: what is going on, and whether a person should look."""

from dataclasses import dataclass
from typing import Any

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.jobs import EndCause, JobPhase, JobRecord
from fleetwatch.policy.jobs.members import machine_names
from fleetwatch.util.text import plain, plural


@dataclass(frozen=True, slots=True)
class JobStatus:
    """A job's record, with a note for people."""

    job: JobRecord
    needs_attention: bool
    note: str

    @property
    def running(self) -> int:
        """How many members may be running."""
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


def job_status(job: JobRecord, spec: JobSettings | None) -> JobStatus:
    """`spec` is None for a job that has left the config."""
    generation = job.generation
    notes = [_note(job)]
    if spec and generation and job.is_live and spec.command != generation.command:
        notes.append("its command has changed; `job stop` and then `job start` apply that now")
    needs_attention = job.concern is not None or (job.phase is JobPhase.FAILED and spec is not None)
    return JobStatus(job, needs_attention, plain("; ".join(filter(None, notes)), 1000))


def _note(job: JobRecord) -> str:
    reason = job.generation.reason if job.generation else ""
    if job.is_live and job.generation and job.generation.cause is EndCause.DONE and not job.concern:
        return f"{reason}, and whatever it left behind has yet to be ended"
    if block := job.concern or job.block:
        return block.reason
    if job.strays:
        where = machine_names([stray.members[0] for stray in job.strays])
        return f"a second copy or a remnant is being stopped on {where}"
    match job.phase:
        case JobPhase.RUNNING if job.generation and job.generation.restart == "member":
            finished = [member for member in job.generation.members if member.is_finished]
            return f"it has exited 0 on {machine_names(finished)}" if finished else reason
        case JobPhase.FAILED:
            return f"{reason}; no retry is left: read `job logs`, then `job start`"
        case JobPhase.STOPPED:
            return f"{job.order.by} stopped it" if job.order else reason
        case JobPhase.DONE if job.owes_down:
            return f"{reason}; the fleet is stopped once no job or hold needs it"
        case JobPhase.DONE:
            return f"{reason}; `fleetwatch job start {job.name}` runs it again"
        case JobPhase.WAITING if job.failures:
            return f"to be retried after {plural(job.failures, 'failure')}: {reason}"
        case JobPhase.WAITING:
            return "not launched yet"
    return reason
