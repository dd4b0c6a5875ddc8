"""Reading and writing machines' records."""

from collections.abc import Callable, Iterable, Sequence

from pydantic import TypeAdapter

from fleetwatch.model.moment import Moment
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Call
from fleetwatch.store import rows
from fleetwatch.store.database import Transaction

RECORD = TypeAdapter(Record)
_ASKED_AT_ONCE = 200


def save(db: Transaction, records: Iterable[Record], at: Moment) -> None:
    db.executemany(
        """INSERT INTO machines VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        fleet = excluded.fleet, name = excluded.name, departed = excluded.departed,
        owed_start = excluded.owed_start, saved_at = excluded.saved_at, record = excluded.record""",
        (
            (
                record.machine.id,
                record.fleet,
                rows.whole(record.machine.name),
                int(record.departed),
                int(record.owed_start),
                at.steady,
                rows.encode(RECORD, record),
            )
            for record in records
        ),
    )


def intends_a_call(db: Transaction, records: Iterable[Record]) -> bool:
    """Other than for a machine that is owed a start already."""
    query = "SELECT 1 FROM machines WHERE id = ? AND owed_start = 1"
    return any(
        record.repair and record.repair.call is Call.SENT and not db.execute(query, (record.machine.id,)).fetchone()
        for record in records
    )


def claim(
    db: Transaction,
    fleet: str,
    records: Sequence[Record],
    at: Moment,
    is_watched: Callable[[str], bool],
) -> list[Record]:
    taken = []
    for start in range(0, len(records), _ASKED_AT_ONCE):
        some = {each.machine.id: each for each in records[start : start + _ASKED_AT_ONCE]}
        among = f"FROM machines WHERE id IN ({', '.join('?' * len(some))})"
        # Owners first: one that proves dead can write no more, so the records read next are final.
        owners = db.execute(f"SELECT DISTINCT fleet {among} AND departed = 0", [*some]).fetchall()
        rivals = {owner for (owner,) in owners if owner != fleet and is_watched(owner)}
        found = db.execute(f"SELECT id, fleet, departed, record {among}", [*some])
        stored = {key: rest for key, *rest in found}
        for key, record in some.items():
            if key not in stored:
                save(db, [record], at)
                taken.append(record)
            elif stored[key][1] or stored[key][0] not in rivals:
                db.execute("UPDATE machines SET fleet = ?, departed = 0 WHERE id = ?", (fleet, key))
                taken.append(rows.decode(RECORD, stored[key][2]))
    return taken


def prune(db: Transaction, before: float) -> None:
    departed = "SELECT id FROM machines WHERE departed = 1 AND saved_at < ?"
    for table in ("host_keys", "holds"):
        db.execute(f"DELETE FROM {table} WHERE machine_id IN ({departed})", (before,))
    db.execute(f"DELETE FROM machines WHERE id IN ({departed})", (before,))


def take_turn(db: Transaction) -> None:
    """Claims and prunes go one at a time, since both decide whether a machine is anybody's."""
    db.execute("UPDATE counters SET value = value WHERE name = 'schema'")
