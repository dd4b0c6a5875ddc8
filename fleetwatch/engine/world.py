"""Everything outside the engine, handed in so that it can also run on a virtual clock."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Protocol

from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet
from fleetwatch.model.event import Entry
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.store.store import Store


class Prober(Protocol):
    async def probe(self, record: Record, fleet: Fleet) -> Report: ...


@dataclass(frozen=True, slots=True)
class World:
    store: Store
    connect: Callable[[Fleet], Cloud]
    prober: Prober
    now: Callable[[], float]  # dates what is stored; waits use the event loop's clock
    random: Random
    holder: str  # how this process is named to others that want its fleets
    on_events: Callable[[Sequence[Entry]], None]


def monotonic() -> float:
    return asyncio.get_running_loop().time()


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
