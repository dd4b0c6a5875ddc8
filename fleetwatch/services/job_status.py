"""`job status`: how jobs stood when fleetwatch last looked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fleetwatch.config.settings import Config
from fleetwatch.jobs.ledger import standings
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import span
from fleetwatch.policy.jobs.standing import JobStanding
from fleetwatch.services.targets import job_named
from fleetwatch.store.store import Store


@dataclass(frozen=True, slots=True)
class JobStatus:
    jobs: Sequence[JobStanding]
    warnings: Sequence[str]  # that what is known of a job may be out of date

    @property
    def exit_code(self) -> ExitCode:
        needs_attention = any(standing.needs_attention for standing in self.jobs)
        return ExitCode.ATTENTION if needs_attention else ExitCode.OK

    def as_json(self) -> dict[str, Any]:
        return {"jobs": [standing.as_json() for standing in self.jobs], "exit_code": self.exit_code}


async def read(name: str | None, config: Config, store: Store, now: float) -> JobStatus:
    """Of the named job, or else of all."""
    jobs = await standings(store, config)
    if name is not None:
        jobs = [job_named(name, jobs)]
    busy = {standing.job.fleet for standing in jobs if standing.job.is_live}
    watched = {fleet for fleet, holder in (await store.holders()).items() if holder.alive}
    warnings = []
    for fleet in sorted(busy - watched):
        listing, _ = await store.load(fleet)
        age = span(max(now - (listing.listed_at or 0), 0))
        warnings.append(f"No fleetwatch is watching fleet {fleet}; it was last seen {age} ago.")
    return JobStatus(jobs, warnings)
