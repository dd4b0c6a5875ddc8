"""Documents: what a fleet stores besides its machines' records, such as jobs and vacancies."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class DocumentKind(Generic[_T]):
    """One kind of document: frozen values of one type, each stored as JSON under a key."""

    name: str  # stored, so it must never change
    value_type: type[_T]
    is_history: bool = False  # pruned once it has not changed for `keep_history`

    def put(self, key: str, value: _T) -> "DocumentWrite":
        return DocumentWrite(self, key, value)

    def drop(self, key: str) -> "DocumentWrite":
        return DocumentWrite(self, key, None)


@dataclass(frozen=True, slots=True)
class DocumentWrite:
    """A document to store, or to delete, in the same transaction as other changes."""

    kind: DocumentKind[Any]
    key: str
    value: object | None  # None deletes it
