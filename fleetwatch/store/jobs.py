"""Read the status of jobs. This needs no lease, so it works beside a daemon or without one."""

from collections.abc import Collection

from fleetwatch.config.settings import Config
from fleetwatch.model.jobs import ALL_FLEETS, JOB_HOMES, JOBS, JobRecord
from fleetwatch.policy.jobs.status import JobStatus, job_status
from fleetwatch.store.store import Store


async def read_job_statuses(store: Store, config: Config, also: str = "") -> list[JobStatus]:
    """Every job in the config, and then any removed jobs that may still be running.

    `also` names a job to include even if it was removed from the config and has ended.
    """
    specs = {spec.name: spec for spec in config.job}
    homes = await store.documents(ALL_FLEETS, JOB_HOMES)
    fleets = {fleet.name for fleet in config.fleet}
    leased = await _leased_fleets(store)
    statuses = []
    for name, fleet in ({spec.name: spec.fleet for spec in config.job} | homes).items():
        job = (await store.documents(fleet, JOBS, name)).get(name) or JobRecord(name, fleet)
        if fleet not in fleets and fleet in leased:
            continue
        if job.may_be_running and fleet not in fleets:
            statuses.append(_stranded(job))
        elif job.may_be_running or name in specs or name == also:
            statuses.append(job_status(job, specs.get(name)))
    return statuses


async def read_stranded_jobs(store: Store, fleets: Collection[str]) -> list[JobStatus]:
    """The jobs that may still be running in a fleet that is not in `fleets` and has no holder."""
    statuses, fleets = [], {*fleets, *await _leased_fleets(store)}
    for name, fleet in (await store.documents(ALL_FLEETS, JOB_HOMES)).items():
        job = None if fleet in fleets else (await store.documents(fleet, JOBS, name)).get(name)
        if job and job.may_be_running:
            statuses.append(_stranded(job))
    return statuses


async def _leased_fleets(store: Store) -> set[str]:
    """The fleets with a live holder. Another replica may hold one that our config lacks."""
    return {fleet for fleet, holder in (await store.holders()).items() if holder.alive}


def _stranded(job: JobRecord) -> JobStatus:
    note = f"it may still run, but fleet {job.fleet} is no longer in the config; put it back"
    return JobStatus(job, True, note)
