"""Jobs as the store has them. This needs no lease, so it works beside a daemon or without one."""

from collections.abc import Collection

from fleetwatch.config.settings import Config
from fleetwatch.model.job import ALL_FLEETS, JOB_HOMES, JOBS, JobRecord
from fleetwatch.policy.jobs.standing import JobStanding, standing
from fleetwatch.store.store import Store


async def standings(store: Store, config: Config, also: str = "") -> list[JobStanding]:
    """Every job in the config, and then those that have left it and may still be running.

    `also` names one that is wanted even if it has left the config and ended.
    """
    specs = {spec.name: spec for spec in config.job}
    homes = await store.papers(ALL_FLEETS, JOB_HOMES)
    fleets = {fleet.name for fleet in config.fleet}
    watched = await _watched(store)
    found = []
    for name, fleet in ({spec.name: spec.fleet for spec in config.job} | homes).items():
        job = (await store.papers(fleet, JOBS, name)).get(name) or JobRecord(name, fleet)
        if fleet not in fleets and fleet in watched:
            continue
        if job.may_run and fleet not in fleets:
            found.append(_stranded(job))
        elif job.may_run or name in specs or name == also:
            found.append(standing(job, specs.get(name)))
    return found


async def outside(store: Store, fleets: Collection[str]) -> list[JobStanding]:
    """The jobs that may still run in any other fleet than these, which nobody watches."""
    found, fleets = [], {*fleets, *await _watched(store)}
    for name, fleet in (await store.papers(ALL_FLEETS, JOB_HOMES)).items():
        job = None if fleet in fleets else (await store.papers(fleet, JOBS, name)).get(name)
        if job and job.may_run:
            found.append(_stranded(job))
    return found


async def _watched(store: Store) -> set[str]:
    """Another replica may have a fleet that our config lacks."""
    return {fleet for fleet, holder in (await store.holders()).items() if holder.alive}


def _stranded(job: JobRecord) -> JobStanding:
    note = f"it may still run, but fleet {job.fleet} is no longer in the config; put it back"
    return JobStanding(job, True, note)
