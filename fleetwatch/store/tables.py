"""The statements for each table. Most run in a transaction that the caller has begun."""

import json
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fleetwatch.config.settings import Config
from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Entry, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold
from fleetwatch.model.repair import CallState
from fleetwatch.store.database import Database, StoreError, Transaction

_T = TypeVar("_T")

HOLD = TypeAdapter(Hold)
MACHINE_RECORD = TypeAdapter(MachineRecord)
_FLEET_RECORD = TypeAdapter(FleetRecord)

_CLAIMED_AT_ONCE = 200
# A fleet's hold follows a machine that another fleet claims within this many seconds of leaving.
_JUST_LEFT = 3600

SQLITE_LOG_NAME = ""  # the name of a SQLite state's one log
# How long beyond `keep_history` events are kept for a replica's log file. A replica that is away
# for longer is taken to be retired.
_LOG_AWAITED_FOR = 30 * 86400
_PRUNED_AT_ONCE = 100_000

_NEVER_COPIED = ("clocks", "replicas")  # these tables mean nothing in another database
_COPIED_AT_ONCE = 200


def encode(adapter: TypeAdapter[_T], value: _T) -> str:
    try:
        return adapter.dump_json(value).decode()
    except ValueError:  # a lone surrogate, which a cloud's JSON can contain
        return _without_surrogates(
            json.dumps(adapter.dump_python(value, mode="json"), ensure_ascii=False)
        )


def decode(adapter: TypeAdapter[_T], text: str) -> _T:
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        raise StoreError(
            "the state holds a record that this fleetwatch cannot read. "
            "Upgrade fleetwatch, or restore the state from a backup."
        ) from error


def placeholders(values: Collection[object]) -> str:
    return ", ".join("?" for _ in values)


def _without_surrogates(text: str) -> str:
    """Neither database can store a lone surrogate."""
    return text.encode(errors="replace").decode()


def read_counter(db: Transaction, name: str) -> int:
    return int(db.execute("SELECT value FROM counters WHERE name = ?", (name,)).fetchone()[0])


def increment_counter(db: Transaction, name: str, by: int = 1) -> int:
    """The row stays locked until the commit, so numbers are committed in order and without gaps."""
    db.execute("UPDATE counters SET value = value + ? WHERE name = ?", (by, name))
    return read_counter(db, name)


# Fleets and machines


def read_fleet(db: Transaction, name: str) -> FleetRecord:
    row = db.execute("SELECT record FROM fleets WHERE name = ?", (name,)).fetchone()
    return decode(_FLEET_RECORD, row[0]) if row else FleetRecord()


def save_fleet(db: Transaction, name: str, record: FleetRecord) -> None:
    db.execute(
        """INSERT INTO fleets VALUES (?, ?)
        ON CONFLICT (name) DO UPDATE SET record = excluded.record""",
        (name, encode(_FLEET_RECORD, record)),
    )


def save_machines(db: Transaction, records: Iterable[MachineRecord], at: Moment) -> None:
    db.executemany(
        """INSERT INTO machines VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        fleet = excluded.fleet, name = excluded.name, departed = excluded.departed,
        owed_start = excluded.owed_start, saved_at = excluded.saved_at, record = excluded.record""",
        (
            (
                record.machine.id,
                record.fleet,
                _without_surrogates(record.machine.name),
                int(record.departed),
                int(record.owed_start),
                at.steady,
                encode(MACHINE_RECORD, record),
            )
            for record in records
        ),
    )


def claim_machines(
    db: Transaction,
    fleet: str,
    records: Sequence[MachineRecord],
    at: Moment,
    is_watched: Callable[[str], bool],
) -> list[MachineRecord]:
    taken = []
    present = "SELECT 1 FROM machines WHERE fleet = ? AND departed = 0 LIMIT 1"
    is_new = not db.execute(present, (fleet,)).fetchone()
    by_old_fleet: dict[str, list[str]] = defaultdict(list)
    for start in range(0, len(records), _CLAIMED_AT_ONCE):
        page = {record.machine.id: record for record in records[start : start + _CLAIMED_AT_ONCE]}
        among = f"FROM machines WHERE id IN ({placeholders(page)})"
        # Check the owners first. A dead owner can write no more, so the records read next are
        # final.
        owners = db.execute(f"SELECT DISTINCT fleet {among} AND departed = 0", [*page]).fetchall()
        rivals = {owner for (owner,) in owners if owner != fleet and is_watched(owner)}
        found = db.execute(f"SELECT id, fleet, departed, saved_at, record {among}", [*page])
        stored = {key: rest for key, *rest in found}
        for key, record in page.items():
            if key not in stored:
                save_machines(db, [record], at)
                taken.append(record)
                continue
            owner, departed, saved_at, text = stored[key]
            if departed or owner not in rivals:
                db.execute("UPDATE machines SET fleet = ?, departed = 0 WHERE id = ?", (fleet, key))
                taken.append(decode(MACHINE_RECORD, text))
                if owner != fleet and (not departed or at.steady < saved_at + _JUST_LEFT):
                    by_old_fleet[owner].append(key)
    for owner, machine_ids in by_old_fleet.items():
        keys = [None] if is_new and not is_watched(owner) else machine_ids
        pass_on_fleet_hold(db, owner, [(fleet, key) for key in keys], at.steady)
    return taken


def intends_a_call(db: Transaction, records: Iterable[MachineRecord]) -> bool:
    """Whether a call is about to be made for any machine that is not owed a start already."""
    query = "SELECT 1 FROM machines WHERE id = ? AND owed_start = 1"
    return any(
        record.repair
        and record.repair.call is CallState.SENT
        and not db.execute(query, (record.machine.id,)).fetchone()
        for record in records
    )


def owed_or_drained(db: Transaction, fleet: str) -> list[MachineRecord]:
    # The LIKE is only an optimisation: it avoids decoding records that cannot match.
    query = """SELECT record FROM machines WHERE fleet = ?
        AND (owed_start = 1
            OR (departed = 0 AND (record LIKE ? OR record LIKE ? OR record LIKE ?)))"""
    rows = db.execute(query, (fleet, '%"drained":%', '%"cordon":%', '%"idle_stop":%'))
    records = (decode(MACHINE_RECORD, text) for (text,) in rows)
    return [
        record
        for record in records
        if record.owed_start or record.is_drained or record.cordon or record.is_stopped_for_idleness
    ]


def prune_machines(db: Transaction, before: float) -> None:
    departed = "SELECT id FROM machines WHERE departed = 1 AND saved_at < ?"
    for table in ("host_keys", "holds"):
        db.execute(f"DELETE FROM {table} WHERE machine_id IN ({departed})", (before,))
    db.execute(f"DELETE FROM machines WHERE id IN ({departed})", (before,))


def lock_machines(db: Transaction) -> None:
    """Serialise claims and prunes, since both decide whether a machine belongs to a fleet."""
    db.execute("UPDATE counters SET value = value WHERE name = 'schema'")


# Documents


def read_documents(
    db: Transaction, fleet: str, kind: DocumentKind[_T], key: str | None
) -> dict[str, _T]:
    query = "SELECT key, record FROM papers WHERE fleet = ? AND folder = ?"
    found = (
        db.execute(query, (fleet, kind.name))
        if key is None
        else db.execute(f"{query} AND key = ?", (fleet, kind.name, key))
    )
    return {key: decode(_adapter(kind), text) for key, text in found}


def write_documents(
    db: Transaction, fleet: str, writes: Iterable[DocumentWrite], at: Moment
) -> None:
    for write in writes:
        kind = write.kind
        place = (fleet, kind.name, write.key)
        if write.value is None:
            db.execute("DELETE FROM papers WHERE fleet = ? AND folder = ? AND key = ?", place)
            continue
        db.execute(
            """INSERT INTO papers VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (fleet, folder, key)
            DO UPDATE SET saved_at = excluded.saved_at, record = excluded.record""",
            (
                *place,
                int(kind.is_history),
                at.steady,
                encode(_adapter(kind), write.value),
            ),
        )


@cache
def _adapter(kind: DocumentKind[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(kind.value_type)


# Holds


def put_hold(db: Transaction, hold: Hold) -> None:
    lift_hold(db, hold)
    values = (hold.fleet, hold.machine_id or "", encode(HOLD, hold))
    db.execute("INSERT INTO holds VALUES (?, ?, ?)", values)


def lift_hold(db: Transaction, hold: Hold) -> None:
    if hold.machine_id:
        db.execute("DELETE FROM holds WHERE machine_id = ?", (hold.machine_id,))
    else:
        db.execute("DELETE FROM holds WHERE fleet = ? AND machine_id = ''", (hold.fleet,))


def pass_on_fleet_hold(
    db: Transaction, old: str, to: Collection[tuple[str, str | None]], now: float
) -> None:
    """Copy a fleet's hold to the fleets that took its machines.

    `to` pairs a new fleet with a machine's id, or with None if it is the old fleet renamed. A hold
    on a single machine needs no copying, since it is found by the machine's id.
    """
    query = "SELECT record FROM holds WHERE fleet = ? AND machine_id = ''"
    if not db.execute(query, (old,)).fetchone():
        return
    # This makes lease holders read the holds again, and blocks any release until the commit.
    increment_counter(db, "orders")
    found = [decode(HOLD, text) for (text,) in db.execute("SELECT record FROM holds")]
    on_fleets = {hold.fleet: hold for hold in found if hold.machine_id is None}
    on_machines = {hold.machine_id: hold for hold in found if hold.machine_id}
    if (hold := on_fleets.get(old)) is None or not hold.stands(now):
        return
    for new, machine_id in to:
        present = on_machines.get(machine_id) if machine_id else on_fleets.get(new)
        if present is None or _outlasts(hold, present):
            put_hold(db, replace(hold, fleet=new, machine_id=machine_id))
    remains = "SELECT 1 FROM machines WHERE fleet = ? AND departed = 0 LIMIT 1"
    is_renamed = any(machine_id is None for _, machine_id in to)
    if is_renamed and not db.execute(remains, (old,)).fetchone():
        # Otherwise the hold would come back with the old name, even if released under the new one.
        lift_hold(db, hold)


def _outlasts(hold: Hold, other: Hold) -> bool:
    return other.until is not None and (hold.until is None or hold.until > other.until)


# Host keys, many to a transaction


async def read_host_keys(database: Database, machine_ids: Sequence[str]) -> list[str | None]:
    def work(db: Transaction) -> list[str | None]:
        query = "SELECT public_key FROM host_keys WHERE machine_id = ?"
        found = (db.execute(query, (key,)).fetchone() for key in machine_ids)
        return [row[0] if row else None for row in found]

    return await database.run(work, write=False)


async def pin_host_keys(database: Database, pins: Sequence[tuple[str, str]]) -> list[None]:
    """Pin host keys. A machine that already has a pinned key keeps it."""
    query = "INSERT INTO host_keys VALUES (?, ?) ON CONFLICT (machine_id) DO NOTHING"
    in_order = sorted(pins, key=itemgetter(0))  # or two processes could deadlock
    await database.run(lambda db: db.executemany(query, in_order))
    return [None] * len(pins)


# Events, and the log files that they are copied to


def append_events(db: Transaction, events: Sequence[Event], at: Moment) -> list[Entry]:
    """Call this last in a transaction: other writers of events are blocked until the commit."""
    first = increment_counter(db, "seq", len(events)) - len(events) + 1 if events else 0
    entries = [event.entry(seq, at.wall) for seq, event in enumerate(events, first)]
    for event, entry in zip(events, entries, strict=True):
        columns = (entry["seq"], entry["ts"], event.event, event.fleet, event.machine_id)
        db.execute(
            "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)",
            (*columns, json.dumps(entry), at.steady),
        )
    return entries


def event_log_name(config: Config) -> str:
    """The name under which the store notes how far this process's log file has got."""
    return f"{socket.gethostname()}:{config.event_log}" if config.store else SQLITE_LOG_NAME


def logged_seq(db: Transaction, name: str) -> int:
    row = db.execute("SELECT seq FROM logs WHERE name = ?", (name,)).fetchone()
    return int(row[0]) if row else 0


def set_logged_seq(db: Transaction, name: str, seq: int) -> bool:
    """Note how far a log file has got. Returns False if the file must be another state's.

    If the file is ahead of the store, the store continues from the file's numbering. On PostgreSQL
    that is allowed only before the first event, or other log files would have a gap.
    """
    if read_counter(db, "seq") < seq:
        below = seq if name == SQLITE_LOG_NAME else 1
        db.execute("UPDATE counters SET value = ? WHERE name = 'seq' AND value < ?", (seq, below))
        if read_counter(db, "seq") < seq:
            return False
    db.execute(
        """INSERT INTO logs VALUES (?, ?)
        ON CONFLICT (name) DO UPDATE SET seq = excluded.seq WHERE logs.seq < excluded.seq""",
        (name, seq),
    )
    return True


def prune_events(db: Transaction, before: float) -> None:
    """Delete old events, but none before every log file has it."""
    db.execute(
        """DELETE FROM logs WHERE name <> ?
        AND (SELECT at FROM events WHERE seq > logs.seq ORDER BY seq LIMIT 1) < ?""",
        (SQLITE_LOG_NAME, before - _LOG_AWAITED_FOR),
    )
    first, first_young, logged = db.execute(
        """SELECT (SELECT coalesce(min(seq), 0) FROM events),
        (SELECT seq FROM events WHERE at >= ? ORDER BY seq LIMIT 1),
        (SELECT coalesce(min(seq), 0) FROM logs)""",
        (before,),
    ).fetchone()
    first_kept = min(logged + 1, first_young or logged + 1, first + _PRUNED_AT_ONCE)
    db.execute("DELETE FROM events WHERE seq < ?", (first_kept,))


# Whole tables


def table_names(sqlite: Transaction) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return [name for (name,) in sqlite.execute(query) if name not in _NEVER_COPIED]


def are_tables_empty(db: Transaction, names: Collection[str]) -> bool:
    return not any(_count(db, name) for name in names if name != "counters")


def copy_tables(source: Transaction, target: Transaction, names: Collection[str]) -> dict[str, int]:
    """Copy these tables. Returns each one's row count, checked to match on both sides."""
    counts = {}
    target.execute("DELETE FROM counters")
    for name in names:
        rows = iter(source.execute(f"SELECT * FROM {name}"))
        while page := list(islice(rows, _COPIED_AT_ONCE)):
            marks = ", ".join(f"({placeholders(row)})" for row in page)
            values = [value for row in page for value in row]
            target.execute(f"INSERT INTO {name} VALUES {marks}", values)
        counts[name], arrived = _count(source, name), _count(target, name)
        if arrived != counts[name]:
            raise StoreError(
                f"{arrived:,} of the {counts[name]:,} rows of {name} arrived, so nothing was "
                "copied. Look for rules or triggers in the database, or use a new one."
            )
    return counts


def _count(db: Transaction, table: str) -> int:
    return int(db.execute(f"SELECT count(*) FROM {table}").fetchone()[0])
