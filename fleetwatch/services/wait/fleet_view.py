"""What is known of a fleet: from the store, or from a listing and probes of our own."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from fleetwatch import app
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.engine.engine import Engine
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.orders import Hold
from fleetwatch.model.record import Record
from fleetwatch.policy import gate
from fleetwatch.store.store import Store

# Makes a dry run of the engine on one fleet, such as `rehearser` does.
Rehearse = Callable[[Fleet], AbstractAsyncContextManager[Engine]]


class Source(Enum):
    """Where a view comes from."""

    STORE = auto()  # of any age
    OWN_ROUND = auto()  # this process has just listed and probed every machine
    FAILED_ROUND = auto()  # or has just tried to


@dataclass(frozen=True, slots=True)
class View:
    """A fleet's machines and holds at one moment."""

    records: tuple[Record, ...] = ()
    state: FleetRecord = field(default_factory=FleetRecord)
    holds: tuple[Hold, ...] = ()
    trouble: str | None = None  # why it cannot be relied on
    source: Source = Source.STORE


async def stored(store: Store, fleet: Fleet) -> View:
    # Read the inbox before the records, or an order that moves between them is missed.
    tray = await store.desk.tray(fleet.name)
    state, records = await store.load(fleet.name)
    for slip in tray.slips:
        records = [
            replace(record, order=slip.order)
            if slip.machine_id in (None, record.machine.id)
            else record
            for record in records
        ]
    return View(tuple(records), state, tray.holds, state.failure.message if state.failure else None)


def rehearser(config: Config) -> Rehearse:
    return lambda fleet: app.rehearsing(
        config.model_copy(update={"fleet": (fleet,)}), lambda _: None
    )


async def afresh(rehearse: Rehearse, fleet: Fleet, store: Store | None) -> View:
    """List and probe by a dry run of the engine, which needs no lease and changes nothing."""
    async with rehearse(fleet) as engine:
        await engine.settled(follow_through=False)
        seen, trouble = engine.records(), trouble_of(engine)
    known = await stored(store, fleet) if store else View()
    by_id = {record.machine.id: record for record in known.records}
    records = (
        gate.reconciled(record, by_id.get(record.machine.id), fleet, known.state) for record in seen
    )
    return replace(known, records=tuple(records), trouble=trouble)


def trouble_of(engine: Engine) -> str | None:
    grave = (
        problem
        for problem in engine.problems()
        if problem.urgent or problem.exit_code is ExitCode.UNREACHABLE
    )
    return next((problem.message for problem in grave), None)
