"""Lets `drill --record` see each answer that a cloud's client gets. Otherwise it does nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

OnAnswer = Callable[[str, int, Any], None]  # the call, the HTTP status and the parsed body

_listener: ContextVar[OnAnswer | None] = ContextVar("listener", default=None)


@contextmanager
def listening(on_answer: OnAnswer) -> Iterator[None]:
    """Hear the answers that this task gets, and any task that it starts."""
    token = _listener.set(on_answer)
    try:
        yield
    finally:
        _listener.reset(token)


def note_answer(call: str, status: int, body: Any) -> None:
    if on_answer := _listener.get():
        on_answer(call, status, body)
