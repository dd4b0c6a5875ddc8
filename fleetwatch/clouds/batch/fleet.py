"""The config of a fleet of Azure Batch nodes, and which nodes it selects."""

from collections.abc import Hashable, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Literal, Self

from pydantic import StrictBool, model_validator

from fleetwatch.clouds.azure.fleet import AzureFleet, Tenant
from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import BaseUrl, OneOrMore, ReadableFile, Text
from fleetwatch.model.machine import Machine

JOBS_TAG = "jobs"  # on a node: the jobs that select it, separated by spaces


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Batch ignores case in ids."""
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


class BatchFleet(Fleet):
    """A [[fleet]] with cloud = "azure-batch"."""

    by_api_alone = True
    sizes_by_gpus = AzureFleet.sizes_by_gpus  # its nodes are Azure VMs

    cloud: Literal["azure-batch"]
    account_url: BaseUrl
    pools: Annotated[tuple[Text, ...], OneOrMore] = ()
    jobs: Annotated[tuple[Text, ...], OneOrMore] = ()
    all: StrictBool = False
    tenant: Tenant | None = None
    authority: BaseUrl | None = None
    ca_file: ReadableFile | None = None

    @model_validator(mode="after")
    def _has_a_selector(self) -> Self:
        if not (self.all or self.pools or self.jobs):
            raise ValueError("has no selector; add pools or jobs, or say all = true")
        return self

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.account_url.lower(), self.ca_file, self.authority, self.tenant)

    def selects(self, machine: Machine) -> bool:
        jobs = machine.tags.get(JOBS_TAG, "").split()
        return (
            machine.ref.lower().startswith(f"{self.account_url.lower()}/pools/")
            and self.allows_pool(machine.scope)
            and (not self.jobs or any(map(self.allows_job, jobs)))
        )

    def allows_pool(self, pool: str) -> bool:
        return not self.pools or matches(pool, self.pools)

    def allows_job(self, job: str) -> bool:
        return not self.jobs or matches(job, self.jobs)
