"""Follow the store's events as they are committed."""

from typing import Self

from fleetwatch.model.event import Entry
from fleetwatch.store.store import Store


class EventTail:
    """A position in the event table.

    `async for entries in tail` gives what is new, a page at a time, and ends when it has caught up.
    The next loop goes on from there.
    """

    def __init__(self, store: Store, after: int) -> None:
        self._store = store
        self.seq = after  # of the last event that was handed out

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Entry]:
        entries = await self._store.events_after(self.seq)
        if not entries:
            raise StopAsyncIteration
        self.seq = entries[-1]["seq"]
        return entries
