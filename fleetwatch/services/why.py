"""`why`: answer from the store, and ask the clouds for whatever the store lacks."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet
from fleetwatch.model.slurm import SlurmJob
from fleetwatch.reports.times import local_timestamp
from fleetwatch.reports.why import slurm_jobs, why
from fleetwatch.reports.why.answer import Answer
from fleetwatch.reports.why.evidence import BadName, Sources
from fleetwatch.services import UsageError, read_only
from fleetwatch.services.arguments import duration_option, time_option
from fleetwatch.slurm.client import SlurmClient, SlurmError, run_here
from fleetwatch.store.database import StoreError
from fleetwatch.store.store import Store
from fleetwatch.util.text import plain


async def explain(
    name: str,
    at: str | None,
    timeout: str,
    config_file: Path | None,
    *,
    offline: bool,
    on_asking: Callable[[str], None],  # called with a fleet's name before its cloud is asked
) -> Answer:
    def connect(fleet: Fleet) -> Cloud:
        on_asking(fleet.name)
        return clouds.connect(fleet)

    now, seconds = time.time(), duration_option("--timeout", timeout)
    period = time_option("--at", at, now)
    if period and period.start > now:
        raise UsageError(
            f"--at {plain(at or '')} is {local_timestamp(period.start)}, which is in the future"
        )
    config = read_only.read_config(config_file)
    with closing(await read_only.open_store_or_empty(config)) as store:
        sources = Sources(
            config.fleet, store, now, config.keep_history, None if offline else connect, seconds
        )

        async def ask_slurm(fleet: Fleet, job_id: str) -> Sequence[SlurmJob] | str:
            return () if offline else await _runs_of(job_id, fleet, store, seconds)

        try:
            typed = name.strip().encode(errors="replace").decode()
            of_slurm_job = await slurm_jobs.explain(typed, period, sources, ask_slurm)
            return of_slurm_job or await why(typed, period, sources)
        except BadName as error:
            problems = [
                plain(f"fleet {fleet} could not be asked about it: {history.problem}")
                for fleet, history in sources.cloud_histories.items()
                if history.problem
            ]
            error_type = StoreError if problems else UsageError  # StoreError exits 3: unreachable
            raise error_type("\n".join([str(error), *problems])) from None


async def _runs_of(
    job_id: str, fleet: Fleet, store: Store, timeout: float
) -> Sequence[SlurmJob] | str:
    """A Slurm job's runs, or why Slurm could not be asked."""
    assert fleet.slurm
    try:
        if not fleet.slurm.via:
            return await SlurmClient(run_here, timeout).runs_of(job_id)
        from fleetwatch.slurm import via  # these two are slow to import
        from fleetwatch.ssh.client import SshClient

        client = SshClient(_PinnedKeys(store))
        try:
            return await via.connect(
                fleet.model_copy(update={"hook_timeout": timeout}), client
            ).runs_of(job_id)
        finally:
            await client.close()
    except SlurmError as error:
        return str(error)


class _PinnedKeys:
    """The store's host keys, for a command that must not write to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def host_key(self, machine_id: str) -> str | None:
        return await self._store.host_key(machine_id)

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        """Left to the daemon or the next sweep."""
