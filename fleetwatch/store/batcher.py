"""Requests that wait for one lock go through it together.

One by one, each would cost a turn of the event loop, a change of thread and a sync of the disk,
and those are slowest just when thousands are waiting.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_Ask = TypeVar("_Ask")
_Answer = TypeVar("_Answer")


@dataclass(slots=True)
class _Batch(Generic[_Ask, _Answer]):
    asks: list[_Ask]
    answers: Sequence[_Answer] = ()
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher(Generic[_Ask, _Answer]):
    """If a party's work fails or is cancelled, each tries alone, and so meets its own errors."""

    def __init__(
        self,
        work: Callable[[Sequence[_Ask]], Awaitable[Sequence[_Answer]]],
        lock: asyncio.Lock | None = None,
    ) -> None:
        self._work, self._lock = work, lock or asyncio.Lock()
        self._waiting: _Batch[_Ask, _Answer] | None = None

    async def join(self, ask: _Ask) -> _Answer:
        if party := self._waiting:
            place = len(party.asks)
            party.asks.append(ask)
            await party.is_over.wait()
        else:
            party, place = _Batch([ask]), 0
            await self._lead(party)
        if party.answers:
            return party.answers[place]
        async with self._lock:
            return (await self._work([ask]))[0]

    async def _lead(self, party: _Batch[_Ask, _Answer]) -> None:
        self._waiting = party
        try:
            async with self._lock:
                self._waiting = None
                party.answers = await self._work(party.asks)
        except Exception:
            if len(party.asks) == 1:
                raise
        finally:
            if self._waiting is party:
                self._waiting = None
            party.is_over.set()
