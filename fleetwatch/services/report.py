"""`report`: what happened, and what it cost."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fleetwatch.config.settings import Config
from fleetwatch.reports.times import local_timestamp
from fleetwatch.reports.usage import Usage, gather_usage
from fleetwatch.reports.usage.page import DOCTYPE
from fleetwatch.services import UsageError, arguments, read_only
from fleetwatch.services.arguments import time_option
from fleetwatch.util.text import plain

_WEEK = 7 * 86400


async def read_usage(
    names: Sequence[str], since: str | None, until: str | None, config: Config
) -> Usage:
    """Read the usage of the named fleets, or of all fleets."""
    named = {fleet.name: fleet for fleet in (arguments.fleet_named(name, config) for name in names)}
    with closing(await read_only.open_store(config)) as store:
        at = (await store.clock())()
        start, end = _time_range(since, until, at.wall)
        kept = at.wall - config.keep_history
        if end <= kept:
            raise UsageError(f"keep_history keeps nothing from before {local_timestamp(kept)}")
        fleets = [*named.values()] or config.fleet
        usage = await gather_usage(fleets, store, at, max(start, kept), end, config.currency)
    return replace(usage, is_cut=start < kept)


def save_page(text: str, path: Path) -> None:
    """An existing file is overwritten only if it is empty or HTML."""
    named = plain(str(path))
    try:
        if path.is_file():
            with path.open("rb") as old:
                if old.read(len(DOCTYPE)).lower() not in (b"", DOCTYPE.encode()):
                    raise UsageError(f"{named} exists and is not a page; give --html another name")
        path.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(f"cannot write {named}: {error.strerror}; name another file") from None


def _time_range(
    typed_since: str | None, typed_until: str | None, now: float
) -> tuple[float, float]:
    since, until = (
        time_option("--since", typed_since, now),
        time_option("--until", typed_until, now),
    )
    end = min(until.end, now) if until else now
    start = since.start if since else end - _WEEK
    if start >= end:
        raise UsageError(
            f"--since, {local_timestamp(start)}, must be before the end, {local_timestamp(end)}"
        )
    return start, end
