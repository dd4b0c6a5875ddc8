"""Leases on PostgreSQL. A fleet's row names a replica, and is held for as long as that one lives.

Every write for a fleet locks its row to share, and a takeover locks it alone. So a write is
either wholly before the takeover, where the heir reads it, or refused.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fleetwatch.model.alarm import Alarm
from fleetwatch.model.record import Record
from fleetwatch.model.replica import Offer, Replica, Roster
from fleetwatch.store import rows
from fleetwatch.store.database import Database, Transaction
from fleetwatch.store.leases import Holder, Lease, LeaseHeld
from fleetwatch.store.postgres import survivor
from fleetwatch.store.postgres.heartbeat import OFFER, Heartbeat
from fleetwatch.store.postgres.transaction import NOW

_ALIVE = f"replicas.id = leases.replica AND replicas.expires > {NOW}"
_HELD = f"leases JOIN replicas ON {_ALIVE}"


class TimedLeases:
    def __init__(
        self, database: Database, new_heartbeat: Callable[[], Heartbeat], length: float
    ) -> None:
        self._database, self._new_heartbeat = database, new_heartbeat
        self._heartbeat = new_heartbeat()
        self.pause = min(length / 10, 0.5)

    async def acquire(self, fleet: str, holder: str) -> Lease:
        offer = replace(self._heartbeat.offer, name=holder)
        term = await self._heartbeat.term(offer)

        def work(db: Transaction) -> Lease:
            # A sweep or an order must not slip in while a fleet passes between two daemons.
            rival = _living_holder(db, fleet, besides=term.id) or (
                None if offer.fleets else _willing_daemon(db, fleet)
            )
            if rival:
                raise LeaseHeld(rival)
            db.execute(
                """INSERT INTO leases (fleet, holder, token) VALUES (?, '', 0)
                ON CONFLICT (fleet) DO NOTHING""",
                (fleet,),
            )
            last, replica = _seize(db, fleet)
            if rival := _living_holder(db, fleet, besides=term.id, surely=True):
                raise LeaseHeld(rival)
            (token,) = db.execute(
                """UPDATE leases SET holder = ?, replica = ?, token = token + 1 WHERE fleet = ?
                RETURNING token""",
                (holder, term.id, fleet),
            ).fetchone()
            succession = None
            if replica and last != holder:
                how = "which handed it over" if replica == term.id else "whose lease ran out"
                succession = f"{holder} took it from {last}, {how}"
            return Lease(fleet, token, term.is_running, succession, term.id)

        return await self._database.run(work)

    async def release(self, lease: Lease) -> None:
        if lease.is_in_time():  # or else the database is away, and it will run out by itself
            query = "UPDATE leases SET replica = ? WHERE fleet = ? AND token = ? AND replica = ?"
            values = (lease.heir, lease.fleet, lease.token, lease.replica)
            await self._database.run(lambda db: db.execute(query, values))

    async def holders(self) -> dict[str, Holder]:
        def work(db: Transaction) -> dict[str, Holder]:
            found = db.execute(
                f"SELECT fleet, holder, offer FROM leases LEFT JOIN replicas ON {_ALIVE}"
            )
            return {
                fleet: Holder(rows.decode(OFFER, offer).name if offer else last, bool(offer))
                for fleet, last, offer in found
            }

        return await self._database.run(work, write=False)

    async def roster(self, offer: Offer) -> Roster:
        term = await self._heartbeat.term(offer)

        def work(db: Transaction) -> Roster:
            replicas, holders = _living(db), dict(db.execute("SELECT fleet, replica FROM leases"))
            ids = {each.id for each in replicas}
            held = {fleet: holder for fleet, holder in holders.items() if holder in ids}
            return Roster(term.id, replicas, held)

        return await self._database.run(work, write=False)

    async def leave(self) -> None:
        self.close()
        term, self._heartbeat = self._heartbeat.last_term, self._new_heartbeat()
        if term and term.is_running():
            term.deadline = 0

            def work(db: Transaction) -> None:
                db.execute("UPDATE leases SET replica = NULL WHERE replica = ?", (term.id,))
                db.execute("DELETE FROM replicas WHERE id = ?", (term.id,))

            await self._database.run(work)

    def close(self) -> None:
        self._heartbeat.stop()

    def publish(self, alarms: Sequence[Alarm]) -> None:
        """A holder that cannot write loses its lease, and all can see that."""

    async def alarms(self) -> list[Alarm]:
        return []

    def is_current(self, db: Transaction, lease: Lease) -> bool:
        query = f"SELECT 1 FROM {_HELD} WHERE fleet = ? AND token = ? AND replica = ?"
        values = (lease.fleet, lease.token, lease.replica)
        return bool(db.execute(f"{query} FOR SHARE OF leases", values).fetchone())

    def is_watched(self, db: Transaction, fleet: str) -> bool:
        """One that a daemon is about to take counts, or a takeover would free its machines."""
        if _living_holder(db, fleet) or _willing_daemon(db, fleet):
            return True
        _seize(db, fleet)
        if _living_holder(db, fleet, surely=True):
            return True
        db.execute("UPDATE leases SET replica = NULL WHERE fleet = ?", (fleet,))
        return False

    def ensure_a_survivor(self, db: Transaction, lease: Lease, records: Sequence[Record]) -> None:
        survivor.ensure(db, lease.replica, records, _living)


def _seize(db: Transaction, fleet: str) -> tuple[str, str | None]:
    """Wait out the fleet's writes, and bury its holder if that has expired. Returns the holder."""
    query = "SELECT holder, replica FROM leases WHERE fleet = ? FOR UPDATE"
    name, replica = db.execute(query, (fleet,)).fetchone() or ("", None)
    # A last-moment renewal locks the same row, so only one of the two can succeed.
    db.execute(f"DELETE FROM replicas WHERE id = ? AND expires <= {NOW}", (replica,))
    return name, replica


def _living_holder(
    db: Transaction, fleet: str, besides: str = "", *, surely: bool = False
) -> str | None:
    """`surely`: after `_seize`, when only a replica with no row at all is certain to stay dead."""
    held = "leases JOIN replicas ON replicas.id = leases.replica" if surely else _HELD
    query = f"SELECT offer FROM {held} WHERE fleet = ? AND replica <> ?"
    row = db.execute(query, (fleet, besides)).fetchone()
    return rows.decode(OFFER, row[0]).name if row else None


def _willing_daemon(db: Transaction, fleet: str) -> str | None:
    return next((each.offer.name for each in _living(db) if fleet in each.offer.fleets), None)


def _living(db: Transaction) -> tuple[Replica, ...]:
    found = db.execute(
        f"""SELECT id, offer, expires > {NOW} + lease / 2, joined + lease < {NOW}
        FROM replicas WHERE expires > {NOW} ORDER BY id"""
    )
    return tuple(Replica(key, rows.decode(OFFER, offer), *rest) for key, offer, *rest in found)
