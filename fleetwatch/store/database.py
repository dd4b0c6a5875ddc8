"""What the store asks of a database: transactions, leases, and the errors that they raise.

Statements are portable SQL, with `?` for each value.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from fleetwatch.model import frozen_wording
from fleetwatch.model.alarms import Alarm
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.replicas import Membership, ReplicaOffer

_T = TypeVar("_T")


class StoreError(Exception):
    """The store cannot be used. The message says why, and what to do."""


class StoreUnreachable(StoreError):
    """The database does not answer, or is too busy. The problem may be temporary."""


class CommitInDoubt(StoreUnreachable):
    """A commit was sent and its answer never came, so it may or may not have been stored."""


class LeaseHeld(Exception):
    """Another fleetwatch is acting on the fleet. The message names it."""


class LeaseLost(Exception):
    """The fleet is no longer ours, and what we remember of it may be out of date."""


class Rows(Protocol):
    """The result of a statement."""

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    """The part of `sqlite3.Connection` that the store uses, which PostgreSQL has too."""

    def execute(self, statement: str, values: Sequence[Any] = ..., /) -> Rows: ...

    def executemany(self, statement: str, values: Iterable[Sequence[Any]], /) -> object: ...


@dataclass(slots=True, eq=False)
class Lease:
    """The right to act on one fleet, which one process has at a time."""

    fleet: str
    token: int  # grows with each new holder, and so fences off the last one
    is_unexpired: Callable[[], bool] = lambda: True
    # How the lease passed here from another process, if that is worth an event.
    takeover_reason: str | None = None
    replica: str | None = None  # our id among the replicas, on PostgreSQL
    next_holder: str | None = None  # the replica that gets it when it is released
    has_ended: bool = False

    @property
    def is_valid(self) -> bool:
        """Whether the holder may act right now. Makes no query, and once False stays False."""
        if not self.is_unexpired():
            self.has_ended = True
        return not self.has_ended


@dataclass(frozen=True, slots=True)
class LeaseHolder:
    """The process that holds a fleet, or held it last."""

    name: str  # such as "fleetwatch run, process 412 on ctl-1"
    alive: bool  # False: this was the last holder, and it has released the lease or died

    @property
    def is_daemon(self) -> bool:
        return frozen_wording.is_daemon(self.name)


class Leases(Protocol):
    """Grants leases. Each database has its own way to tell that a holder has died."""

    pause: float  # seconds between reviews of who holds what

    async def acquire(self, fleet: str, holder: str) -> Lease: ...

    async def release(self, lease: Lease) -> None: ...

    async def holders(self) -> dict[str, LeaseHolder]: ...

    async def join(self, offer: ReplicaOffer) -> Membership | None:
        """Offer to take fleets, and return the replicas. None if the database has no replicas."""

    async def leave(self) -> None:
        """Release every lease that is still held, and withdraw the offer."""

    def publish(self, alarms: Sequence[Alarm]) -> None:
        """Show alarms to other processes on this host, without writing to the store."""

    async def alarms(self) -> list[Alarm]:
        """The alarms that this store's lease holders have published."""

    def is_current(self, db: Transaction, lease: Lease) -> bool:
        """Whether the lease is still ours. If so, nobody can take it during this transaction."""

    def is_watched(self, db: Transaction, fleet: str) -> bool:
        """Whether the fleet has a holder. If not, it gets none during this write transaction."""

    def ensure_a_survivor(
        self, db: Transaction, lease: Lease, records: Sequence[MachineRecord]
    ) -> None:
        """Refuse to store a stop that, with those under way, might leave no replica running."""


class Database(Protocol):
    """SQLite or PostgreSQL."""

    @property
    def leases(self) -> Leases: ...

    @property
    def is_shared(self) -> bool:
        """Whether another process can write to this database."""

    @property
    def problem(self) -> str | None:
        """Why new writes will be lost when this process ends. None if they are safe."""

    async def run(self, work: Callable[[Transaction], _T], *, write: bool = True) -> _T:
        """One transaction, which may be rolled back and run again. A read sees one snapshot."""

    async def clock(self) -> Callable[[], Moment]:
        """The steady clock that all users of this database agree on."""

    def close(self) -> None: ...
