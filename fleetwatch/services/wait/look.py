"""What is known of a fleet: from the store, or from a listing and probes of our own."""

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


class Source(Enum):
    STORE = auto()  # of any age
    OWN_ROUND = auto()  # this process has just listed and probed every machine
    FAILED_ROUND = auto()  # or has just tried to


@dataclass(frozen=True, slots=True)
class View:
    records: tuple[Record, ...] = ()
    state: FleetRecord = field(default_factory=FleetRecord)
    holds: tuple[Hold, ...] = ()
    trouble: str | None = None  # why it cannot be relied on
    source: Source = Source.STORE


async def stored(store: Store, fleet: Fleet) -> View:
    # The tray first: an order leaves it only as it enters the records.
    tray = await store.desk.tray(fleet.name)
    state, records = await store.load(fleet.name)
    for slip in tray.slips:
        records = [
            replace(each, order=slip.order) if slip.machine_id in (None, each.machine.id) else each
            for each in records
        ]
    return View(tuple(records), state, tray.holds, state.failure.message if state.failure else None)


async def afresh(config: Config, fleet: Fleet, store: Store | None) -> View:
    """A dry run of the engine: it needs no lease, and changes nothing."""
    only = config.model_copy(update={"fleet": (fleet,)})
    async with app.rehearsing(only, lambda _: None) as engine:
        await engine.settled(follow_through=False)
        seen, trouble = [each.record for each in engine.standings()], trouble_of(engine)
    known = await stored(store, fleet) if store else View()
    by_id = {record.machine.id: record for record in known.records}
    records = (gate.reconciled(r, by_id.get(r.machine.id), fleet, known.state) for r in seen)
    return replace(known, records=tuple(records), trouble=trouble)


def trouble_of(engine: Engine) -> str | None:
    grave = (p for p in engine.problems() if p.urgent or p.exit_code is ExitCode.UNREACHABLE)
    return next((problem.message for problem in grave), None)
