"""Leases on PostgreSQL. A fleet's row names a replica, which holds the fleet while it lives.

Every write for a fleet takes a shared lock on that row, and a takeover takes an exclusive lock. So
a write either commits before the takeover, and the next holder reads it, or is refused.
"""

import asyncio
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from fleetwatch.model.alarms import Alarm
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import CallState, RepairStep
from fleetwatch.model.replicas import HostIdentity, Membership, Replica, ReplicaOffer
from fleetwatch.policy import replicas
from fleetwatch.store import tables
from fleetwatch.store.clock import since_boot
from fleetwatch.store.database import (
    Database,
    Lease,
    LeaseHeld,
    LeaseHolder,
    StoreError,
    StoreUnreachable,
    Transaction,
)
from fleetwatch.store.postgres import clock
from fleetwatch.store.postgres.connection import NOW, BufferedTransaction, Transactor
from fleetwatch.util.text import plain

_OFFER = TypeAdapter(ReplicaOffer)

_RENEWALS_PER_LEASE = 5
_MARGIN = 0.2  # a fraction of the lease: we stop acting this long before another may start
_RETRY_SECONDS = 0.5
_HUNG_LEASES = 6  # stop renewing if the event loop has not run for this many leases: it is hung

# The steps that turn a machine off. A reboot is left out, since a replica comes back by itself.
_STEPS_TO_OFF = (RepairStep.STOP, RepairStep.REPLACE)

_ALIVE = f"replicas.id = leases.replica AND replicas.expires > {NOW}"
_HELD = f"leases JOIN replicas ON {_ALIVE}"


class TimedLeases:
    """Leases that expire unless the `LeaseRenewer` keeps their replica's row alive."""

    def __init__(
        self, database: Database, new_renewer: Callable[[], "LeaseRenewer"], length: float
    ) -> None:
        self._database, self._new_renewer = database, new_renewer
        self._renewer = new_renewer()
        self.pause = min(length / 10, 0.5)

    async def acquire(self, fleet: str, holder: str) -> Lease:
        offer = replace(self._renewer.offer, name=holder)
        term = await self._renewer.term(offer)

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
            last, replica = _lock_lease(db, fleet)
            if rival := _living_holder(db, fleet, besides=term.id, is_locked=True):
                raise LeaseHeld(rival)
            (token,) = db.execute(
                """UPDATE leases SET holder = ?, replica = ?, token = token + 1 WHERE fleet = ?
                RETURNING token""",
                (holder, term.id, fleet),
            ).fetchone()
            takeover_reason = None
            if replica and last != holder:
                how = "which handed it over" if replica == term.id else "whose lease ran out"
                takeover_reason = f"{holder} took it from {last}, {how}"
            return Lease(fleet, token, term.is_running, takeover_reason, term.id)

        return await self._database.run(work)

    async def release(self, lease: Lease) -> None:
        if lease.is_unexpired():  # otherwise the database is unreachable; the row will expire
            query = "UPDATE leases SET replica = ? WHERE fleet = ? AND token = ? AND replica = ?"
            values = (lease.next_holder, lease.fleet, lease.token, lease.replica)
            await self._database.run(lambda db: db.execute(query, values))

    async def holders(self) -> dict[str, LeaseHolder]:
        def work(db: Transaction) -> dict[str, LeaseHolder]:
            found = db.execute(
                f"SELECT fleet, holder, offer FROM leases LEFT JOIN replicas ON {_ALIVE}"
            )
            return {
                fleet: LeaseHolder(
                    tables.decode(_OFFER, offer).name if offer else last, bool(offer)
                )
                for fleet, last, offer in found
            }

        return await self._database.run(work, write=False)

    async def join(self, offer: ReplicaOffer) -> Membership:
        term = await self._renewer.term(offer)

        def work(db: Transaction) -> Membership:
            living, holders = _living(db), dict(db.execute("SELECT fleet, replica FROM leases"))
            ids = {replica.id for replica in living}
            held = {fleet: holder for fleet, holder in holders.items() if holder in ids}
            return Membership(term.id, living, held)

        return await self._database.run(work, write=False)

    async def leave(self) -> None:
        self.close()
        term, self._renewer = self._renewer.last_term, self._new_renewer()
        if term and term.is_running():
            term.deadline = 0

            def work(db: Transaction) -> None:
                db.execute("UPDATE leases SET replica = NULL WHERE replica = ?", (term.id,))
                db.execute("DELETE FROM replicas WHERE id = ?", (term.id,))

            await self._database.run(work)

    def close(self) -> None:
        self._renewer.stop()

    def publish(self, alarms: Sequence[Alarm]) -> None:
        """Nothing to do: a holder that cannot write loses its lease, which everyone can see."""

    async def alarms(self) -> list[Alarm]:
        return []

    def is_current(self, db: Transaction, lease: Lease) -> bool:
        query = f"SELECT 1 FROM {_HELD} WHERE fleet = ? AND token = ? AND replica = ?"
        values = (lease.fleet, lease.token, lease.replica)
        return bool(db.execute(f"{query} FOR SHARE OF leases", values).fetchone())

    def is_watched(self, db: Transaction, fleet: str) -> bool:
        """Whether the fleet has a holder, or a daemon that offers to take it.

        The offer counts, or other fleets could claim the fleet's machines during a takeover.
        """
        if _living_holder(db, fleet) or _willing_daemon(db, fleet):
            return True
        _lock_lease(db, fleet)
        if _living_holder(db, fleet, is_locked=True):
            return True
        db.execute("UPDATE leases SET replica = NULL WHERE fleet = ?", (fleet,))
        return False

    def ensure_a_survivor(
        self, db: Transaction, lease: Lease, records: Sequence[MachineRecord]
    ) -> None:
        _ensure_a_survivor(db, lease.replica, records)


@dataclass(slots=True)
class RenewalTerm:
    """One unbroken stretch of renewals."""

    id: str
    deadline: float  # by `since_boot`, which also counts time spent suspended

    def is_running(self) -> bool:
        return since_boot() < self.deadline


class LeaseRenewer:
    """Keeps this process's row in `replicas` alive. Its leases last for as long as that row does.

    It has its own thread and connection, and touches no row that a fleet's transaction locks. So
    neither a busy event loop nor a long transaction can make it late.
    """

    def __init__(
        self, url: str, lease: float, now: clock.SharedClock, on_lapse: Callable[[], None]
    ) -> None:
        self._lease, self._clock, self._on_lapse = lease, now, on_lapse
        self._transactor = Transactor(url, lease, timeout=lease * 0.4)
        self._offer = self._offered = ReplicaOffer("")
        self._term: RenewalTerm | None = None
        self._failure: StoreError | None = None
        self._loop_ran_at = since_boot()
        self._ticker: asyncio.TimerHandle | None = None
        self._due, self._has_stopped = threading.Event(), False

    @property
    def offer(self) -> ReplicaOffer:
        return self._offer

    @property
    def last_term(self) -> RenewalTerm | None:
        return self._term

    async def term(self, offer: ReplicaOffer) -> RenewalTerm:
        """Wait for a running term in which this offer is stored. Raises if renewals are failing."""
        if offer != self._offer:
            self._offer = offer
            self._due.set()
        if self._ticker is None:
            self._tick()
            threading.Thread(target=self._keep_renewing, name="heartbeat", daemon=True).start()
        while not ((term := self._term) and term.is_running() and self._offered == self._offer):
            if failure := self._failure:
                raise type(failure)(*failure.args)
            await asyncio.sleep(0.02)
        return term

    def stop(self) -> None:
        self._has_stopped = True
        if self._ticker:
            self._ticker.cancel()
        self._transactor.connection.interrupt()
        self._due.set()

    def _tick(self) -> None:
        self._loop_ran_at = since_boot()
        self._ticker = asyncio.get_running_loop().call_later(self._lease / 10, self._tick)

    def _keep_renewing(self) -> None:
        while not self._has_stopped:
            self._due.clear()
            began, pause = since_boot(), self._lease / _RENEWALS_PER_LEASE
            try:
                if began < self._loop_ran_at + _HUNG_LEASES * self._lease:
                    self._renew()
                    self._failure = None
            except Exception as error:  # if this thread died, callers would wait for ever
                failure = error if isinstance(error, StoreError) else StoreError(repr(error))
                self._failure, pause = failure, min(pause, _RETRY_SECONDS)
            self._due.wait(max(began + pause - since_boot(), 0.05))
        self._transactor.connection.close()

    def _renew(self) -> None:
        last, offer = self._term, self._offer
        running = last if last and last.is_running() else None
        if last and not running and last.deadline:
            last.deadline = 0
            self._on_lapse()
        replica = running.id if running else secrets.token_hex(8)

        def work(db: BufferedTransaction) -> tuple[float, float, bool]:
            asked_at, text = since_boot(), tables.encode(_OFFER, offer)
            if running:
                db.execute(
                    f"""UPDATE replicas SET expires = {NOW} + ?, offer = ?
                    WHERE id = ? AND expires > {NOW}""",
                    (self._lease, text, replica),
                )
            else:
                self._register(db, replica, text)
            clock.keep_from_going_back(db, self._clock().steady)
            alive = f"EXISTS (SELECT 1 FROM replicas WHERE id = ? AND expires > {NOW})"
            reading, is_alive = db.execute_and_commit(
                f"SELECT {clock.READING}, {alive}", [replica]
            ).fetchone()
            return asked_at, reading, is_alive

        asked_at, reading, is_alive = self._transactor.run(work)
        self._clock.correct(reading, asked_at)
        deadline = asked_at + self._lease * (1 - _MARGIN) if is_alive else asked_at
        if running is None:
            self._term = RenewalTerm(replica, deadline)
        elif running.is_running():  # once over, a term stays over
            running.deadline = deadline
        self._offered = offer
        if since_boot() >= deadline:
            raise StoreUnreachable(
                "the lease could not be renewed in time. Consider a longer `lease`."
            )

    def _register(self, db: BufferedTransaction, replica: str, offer: str) -> None:
        db.execute(
            f"""DELETE FROM replicas WHERE id IN
            (SELECT id FROM replicas WHERE expires <= {NOW} FOR UPDATE SKIP LOCKED)"""
        )
        if self._term:  # a renewal that we gave up on may have gone through
            db.execute(
                f"UPDATE replicas SET expires = least(expires, {NOW} + ?) WHERE id = ?",
                (self._lease * _MARGIN, self._term.id),
            )
        db.execute(
            f"INSERT INTO replicas VALUES (?, ?, {NOW}, {NOW} + ?, ?)",
            (replica, self._lease, self._lease, offer),
        )


def _lock_lease(db: Transaction, fleet: str) -> tuple[str, str | None]:
    """Wait for the fleet's writes, and delete its holder's row if that has expired.

    Returns the last holder's name and replica id.
    """
    query = "SELECT holder, replica FROM leases WHERE fleet = ? FOR UPDATE"
    name, replica = db.execute(query, (fleet,)).fetchone() or ("", None)
    # A last-moment renewal locks the same row, so only one of the two can succeed.
    db.execute(f"DELETE FROM replicas WHERE id = ? AND expires <= {NOW}", (replica,))
    return name, replica


def _living_holder(
    db: Transaction, fleet: str, besides: str = "", *, is_locked: bool = False
) -> str | None:
    """The name of the fleet's live holder, if there is one other than `besides`.

    Pass `is_locked` after `_lock_lease`. Any replica that still has a row then counts as alive,
    since only one with no row is sure to stay dead.
    """
    held = "leases JOIN replicas ON replicas.id = leases.replica" if is_locked else _HELD
    query = f"SELECT offer FROM {held} WHERE fleet = ? AND replica <> ?"
    row = db.execute(query, (fleet, besides)).fetchone()
    return tables.decode(_OFFER, row[0]).name if row else None


def _willing_daemon(db: Transaction, fleet: str) -> str | None:
    """The name of a replica that offers to take the fleet."""
    offers = (replica.offer for replica in _living(db))
    return next((offer.name for offer in offers if fleet in offer.fleets), None)


def _living(db: Transaction) -> tuple[Replica, ...]:
    found = db.execute(
        f"""SELECT id, offer, expires > {NOW} + lease / 2, joined + lease < {NOW}
        FROM replicas WHERE expires > {NOW} ORDER BY id"""
    )
    return tuple(Replica(key, tables.decode(_OFFER, offer), *rest) for key, offer, *rest in found)


def _ensure_a_survivor(
    db: Transaction, our_id: str | None, records: Sequence[MachineRecord]
) -> None:
    """Two replicas must not stop each other's machines, or neither would be left to start them.

    Each may run in a fleet that the other holds. So such stops are serialised, and a replica's stop
    is refused if its own machine is already being stopped. The last replica whose stop is accepted
    therefore always survives.
    """
    stopping = [
        record
        for record in records
        if record.repair
        and record.repair.step in _STEPS_TO_OFF
        and record.repair.call is CallState.SENT
    ]
    hosts = {replica.id: replica.offer.host for replica in _living(db)} if stopping else {}
    ours = hosts.pop(our_id or "", None)
    for record in stopping:
        hosts_a_replica = any(replicas.runs_on(host, record) for host in hosts.values())
        if ours and hosts_a_replica and not _was_let_through(db, record):
            tables.lock_machines(db)
            if _is_being_stopped(db, ours):
                raise StoreError(
                    f"{plain(record.machine.name)} is left running for now: another replica runs "
                    "on it, and this replica's own machine is being stopped."
                )


def _was_let_through(db: Transaction, record: MachineRecord) -> bool:
    row = db.execute("SELECT record FROM machines WHERE id = ?", (record.machine.id,)).fetchone()
    repair = row and tables.decode(tables.MACHINE_RECORD, row[0]).repair
    return bool(repair and repair.has_touched)


def _is_being_stopped(db: Transaction, host: HostIdentity) -> bool:
    found = db.execute(
        """SELECT record FROM machines
        WHERE departed = 0 AND (owed_start = 1 OR strpos(record, ?) > 0)""",
        (host.boot_id,),
    )
    for (text,) in found:
        record = tables.decode(tables.MACHINE_RECORD, text)
        if (repair := record.repair) and repair.has_touched and repair.step in _STEPS_TO_OFF:
            is_its_boot = host.boot_id is not None and repair.boot_id == host.boot_id
            if is_its_boot or replicas.runs_on(host, record):
                return True
    return False
