"""What the store asks of a database. Statements are portable SQL, with `?` for each value."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from fleetwatch.model.moment import Moment

if TYPE_CHECKING:
    from fleetwatch.store.leases import Leases

_T = TypeVar("_T")


class Rows(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    def execute(self, statement: str, values: Sequence[Any] = ..., /) -> Rows: ...

    def executemany(self, statement: str, values: Iterable[Sequence[Any]], /) -> object: ...


class Database(Protocol):
    @property
    def leases(self) -> "Leases": ...

    @property
    def is_shared(self) -> bool:
        """Whether another process can write to it."""

    @property
    def problem(self) -> str | None:
        """Why what is written now will be lost when this process ends."""

    async def run(self, work: Callable[[Transaction], _T], *, write: bool = True) -> _T:
        """One transaction, which may be rolled back and run again. A read sees one snapshot."""

    async def clock(self) -> Callable[[], Moment]:
        """The steady clock that all who use this database agree on."""

    def close(self) -> None: ...
