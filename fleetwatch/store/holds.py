"""A fleet's hold follows its machines into another fleet. A machine's own goes by its id."""

from collections.abc import Collection
from dataclasses import replace

from pydantic import TypeAdapter

from fleetwatch.model.orders import Hold
from fleetwatch.store import rows
from fleetwatch.store.database import Transaction

HOLD = TypeAdapter(Hold)


def put(db: Transaction, hold: Hold) -> None:
    lift(db, hold)
    values = (hold.fleet, hold.machine_id or "", rows.encode(HOLD, hold))
    db.execute("INSERT INTO holds VALUES (?, ?, ?)", values)


def lift(db: Transaction, hold: Hold) -> None:
    if hold.machine_id:
        db.execute("DELETE FROM holds WHERE machine_id = ?", (hold.machine_id,))
    else:
        db.execute("DELETE FROM holds WHERE fleet = ? AND machine_id = ''", (hold.fleet,))


def pass_on(db: Transaction, old: str, to: Collection[tuple[str, str | None]], now: float) -> None:
    """`to` pairs a fleet with a machine's id, or with None if it is the old fleet renamed."""
    query = "SELECT record FROM holds WHERE fleet = ? AND machine_id = ''"
    if not db.execute(query, (old,)).fetchone():
        return
    rows.count_up(db, "orders")  # so that holders read the holds again, and no release slips in
    found = [rows.decode(HOLD, text) for (text,) in db.execute("SELECT record FROM holds")]
    on_fleets = {hold.fleet: hold for hold in found if hold.machine_id is None}
    on_machines = {hold.machine_id: hold for hold in found if hold.machine_id}
    if (hold := on_fleets.get(old)) is None or not hold.stands(now):
        return
    for new, machine_id in to:
        present = on_machines.get(machine_id) if machine_id else on_fleets.get(new)
        if present is None or _outlasts(hold, present):
            put(db, replace(hold, fleet=new, machine_id=machine_id))
    remains = "SELECT 1 FROM machines WHERE fleet = ? AND departed = 0 LIMIT 1"
    is_renamed = any(machine_id is None for _, machine_id in to)
    if is_renamed and not db.execute(remains, (old,)).fetchone():
        lift(db, hold)  # or it would return with the old name, after a release under the new


def _outlasts(hold: Hold, other: Hold) -> bool:
    return other.until is not None and (hold.until is None or hold.until > other.until)
