"""What a fleet keeps besides its machines' records: jobs, tasks, open questions.

Each is a frozen value, stored as JSON under the same terms as a machine's record.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class DocumentKind(Generic[_T]):
    """One kind of paper. Its name is stored, so it must never change."""

    name: str
    holds: type[_T]
    is_history: bool = False  # a paper that has not changed for `keep_history` is then pruned

    def put(self, key: str, value: _T) -> "DocumentWrite":
        return DocumentWrite(self, key, value)

    def drop(self, key: str) -> "DocumentWrite":
        return DocumentWrite(self, key, None)


@dataclass(frozen=True, slots=True)
class DocumentWrite:
    folder: DocumentKind[Any]
    key: str
    value: object | None
