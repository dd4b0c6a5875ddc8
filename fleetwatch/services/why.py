"""`why`: answer from the store, and ask the clouds for whatever the store lacks."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet
from fleetwatch.reports.times import local_timestamp
from fleetwatch.reports.why import why
from fleetwatch.reports.why.answer import Answer
from fleetwatch.reports.why.evidence import BadName, Sources
from fleetwatch.services import UsageError, read_only
from fleetwatch.services.arguments import duration_option, time_option
from fleetwatch.store.database import StoreError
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
            f"--at {plain(at or '')} is {local_timestamp(period.start)}, which is yet to come"
        )
    config = read_only.read_config(config_file)
    with closing(await read_only.open_store_or_empty(config)) as store:
        sources = Sources(
            config.fleet, store, now, config.keep_history, None if offline else connect, seconds
        )
        try:
            return await why(name.strip().encode(errors="replace").decode(), period, sources)
        except BadName as error:
            problems = [
                plain(f"fleet {fleet} could not be asked about it: {history.problem}")
                for fleet, history in sources.cloud_histories.items()
                if history.problem
            ]
            error_type = StoreError if problems else UsageError  # StoreError exits 3: unreachable
            raise error_type("\n".join([str(error), *problems])) from None
