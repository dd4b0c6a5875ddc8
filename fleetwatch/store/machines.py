"""Reading and writing machines' records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from pydantic import TypeAdapter

from fleetwatch.model.moment import Moment
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Call
from fleetwatch.store import holds, rows
from fleetwatch.store.database import Transaction

RECORD = TypeAdapter(Record)
_ASKED_AT_ONCE = 200
_JUST_LEFT = 3600  # one fleet may let a machine go a little before another takes it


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
        record.repair
        and record.repair.call is Call.SENT
        and not db.execute(query, (record.machine.id,)).fetchone()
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
    present = "SELECT 1 FROM machines WHERE fleet = ? AND departed = 0 LIMIT 1"
    is_new = not db.execute(present, (fleet,)).fetchone()
    by_old_fleet: dict[str, list[str]] = defaultdict(list)
    for start in range(0, len(records), _ASKED_AT_ONCE):
        some = {each.machine.id: each for each in records[start : start + _ASKED_AT_ONCE]}
        among = f"FROM machines WHERE id IN ({', '.join('?' * len(some))})"
        # Owners first: one that proves dead can write no more, so the records read next are final.
        owners = db.execute(f"SELECT DISTINCT fleet {among} AND departed = 0", [*some]).fetchall()
        rivals = {owner for (owner,) in owners if owner != fleet and is_watched(owner)}
        found = db.execute(f"SELECT id, fleet, departed, saved_at, record {among}", [*some])
        stored = {key: rest for key, *rest in found}
        for key, record in some.items():
            if key not in stored:
                save(db, [record], at)
                taken.append(record)
                continue
            owner, departed, saved_at, text = stored[key]
            if departed or owner not in rivals:
                db.execute("UPDATE machines SET fleet = ?, departed = 0 WHERE id = ?", (fleet, key))
                taken.append(rows.decode(RECORD, text))
                if owner != fleet and (not departed or at.steady < saved_at + _JUST_LEFT):
                    by_old_fleet[owner].append(key)
    for owner, machine_ids in by_old_fleet.items():
        keys = [None] if is_new and not is_watched(owner) else machine_ids
        holds.pass_on(db, owner, [(fleet, key) for key in keys], at.steady)
    return taken


def owed_something(db: Transaction, fleet: str) -> list[Record]:
    # The pattern only spares decoding the rest.
    query = """SELECT record FROM machines WHERE fleet = ?
        AND (owed_start = 1 OR (departed = 0 AND record LIKE ?))"""
    records = (rows.decode(RECORD, text) for (text,) in db.execute(query, (fleet, '%"drained":%')))
    return [record for record in records if record.owed_start or record.is_drained]


def prune(db: Transaction, before: float) -> None:
    departed = "SELECT id FROM machines WHERE departed = 1 AND saved_at < ?"
    for table in ("host_keys", "holds"):
        db.execute(f"DELETE FROM {table} WHERE machine_id IN ({departed})", (before,))
    db.execute(f"DELETE FROM machines WHERE id IN ({departed})", (before,))


def take_turn(db: Transaction) -> None:
    """Claims and prunes go one at a time, since both decide whether a machine is anybody's."""
    db.execute("UPDATE counters SET value = value WHERE name = 'schema'")
