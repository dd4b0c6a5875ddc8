"""Background tasks that end with the lab, and XML from plain values."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar
from xml.etree.ElementTree import Element

T = TypeVar("T")


class Tasks:
    """A set of tasks. Unlike in a TaskGroup, an error reaches only whoever awaits that task."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def close(self, grace: float = 0) -> None:
        if grace and self._running:
            await asyncio.wait(self._running, timeout=grace)
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


def element(tag: str, value: object) -> Element:
    """A mapping gives one child for each key that is not None; a list gives `item` children."""
    node = Element(tag)
    if isinstance(value, Mapping):
        node.extend([element(key, child) for key, child in value.items() if child is not None])
    elif isinstance(value, list):
        node.extend([element("item", child) for child in value])
    else:
        node.text = str(value)
    return node
