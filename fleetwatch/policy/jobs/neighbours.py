"""What the jobs of one fleet owe each other: machines, and leave to switch the fleet off."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from fleetwatch.config.jobs import Job
from fleetwatch.model.event import Event
from fleetwatch.model.job import JobEvent, JobRecord, Phase
from fleetwatch.model.search import Sighting
from fleetwatch.policy import limit
from fleetwatch.policy.jobs.scene import AT_REST
from fleetwatch.policy.situation import Situation

_KEPT_FOR = 60  # between generations, so that a job that waits cannot take a failover's machines


def taken_from(spec: Job | None, jobs: Collection[JobRecord], situation: Situation) -> set[str]:
    """A job with a size has its machines to itself. One without runs everywhere, beside any."""
    if spec is None or spec.size is None:
        return set()
    unsized = {each.name for each in situation.fleet.supervised if each.size is None}
    taken = set()
    for job in jobs:
        if job.name == spec.name or job.name in unsized or job.generation is None:
            continue
        returning = job.phase is Phase.WAITING and situation.now < job.retry_at + _KEPT_FOR
        if job.is_live or returning:
            taken |= {
                member.machine_id
                for member in job.generation.members
                if member.is_live or not member.loss
            }
    return taken


def old_self(spec: Job | None, jobs: Collection[JobRecord], situation: Situation) -> str | None:
    """A new name in the config must not put a second copy beside the one that runs."""
    configured = {each.name for each in situation.fleet.supervised}
    commands = {
        job.generation.command: job.name
        for job in jobs
        if job.generation and job.is_live and job.name not in configured
    }
    return commands.get(spec.command) if spec else None


def former_names(sightings: Iterable[Sighting], situation: Situation) -> set[str]:
    """The names that are not in the config, under which one of its commands is running."""
    specs = situation.fleet.supervised
    return {
        sighting.job
        for sighting in sightings
        if sighting.is_live and any(sighting.runs(spec.command) for spec in specs)
    } - {spec.name for spec in specs}


def may_go_down(done: JobRecord, jobs: Collection[JobRecord], situation: Situation) -> bool:
    """Not while another job runs or waits, and not under a hold."""
    configured = {each.name for each in situation.fleet.supervised}
    busy = any(job.may_run or (job.name in configured and _waits(job, done)) for job in jobs)
    return not (busy or situation.hold or situation.orders_only)


def _waits(job: JobRecord, done: JobRecord) -> bool:
    """So does one that a person has stopped meanwhile: their next word is often `job start`."""
    is_paused = job.phase is Phase.STOPPED and job.order and job.order.at > done.rested_at
    return bool(is_paused) or job.phase not in AT_REST


def down_forgone(job: JobRecord, situation: Situation) -> tuple[JobRecord, list[Event]] | None:
    """Observe mode drops the debt, or a later change of mode would stop the fleet by surprise."""
    asks = any(
        each.name == job.name and each.on_done == "down" for each in situation.fleet.supervised
    )
    # A person's `up` wins, and our own `down` is not given again after a crash.
    switched = situation.state.order
    asks = asks and not (switched and switched.at >= job.rested_at)
    block = limit.observe(situation)
    if asks and not block:
        return None
    events = []
    if asks and block:
        reason = f"it is done, so the fleet would be stopped, but {block.reason}"
        events.append(Event(JobEvent.PLANNED, job.fleet, job=job.name, code="down", reason=reason))
    return replace(job, owes_down=False), events
