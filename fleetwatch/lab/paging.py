"""Pages of a listing. The second is always empty, as both clouds allow any page to be."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Cursor:
    """It names the last item sent, so a deletion between two pages hides no other item."""

    page: int = 1
    after: int | None = None

    @classmethod
    def parse(cls, token: str | None) -> Self | None:
        if not token:
            return cls()
        try:
            page, after = map(int, token.split("_"))
        except ValueError:
            return None
        return cls(page, after)

    def take(
        self, items: Iterable[T], position: Callable[[T], int], size: int
    ) -> tuple[list[T], str | None]:
        """This page's items, and the token for the next page if there is one."""
        if self.page == 2:
            return [], f"3_{self.after}"
        rest = [item for item in items if self.after is None or position(item) > self.after]
        page = sorted(rest, key=position)[:size]
        return page, f"{self.page + 1}_{position(page[-1])}" if len(rest) > size else None
