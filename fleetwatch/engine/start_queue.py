"""Lets a fleet's machines take turns to be started.

A start needs a fresh read and two commits, and the cloud takes only a few a second. If thousands of
evicted machines tried at once, their reads would use up the account's rate limit. Few reads would
then be fresh enough for a start, and a repair's reads would wait behind them all.
"""

from collections.abc import Callable

_TURNS_KEPT_FOR_ORDERS = 3  # so that slow `restart_if` hooks cannot hold up a person's `up`


class StartQueue:
    """At most `at_once` machines have a turn, and a few more if their starts were ordered.

    The others are woken in the order that they asked, but ordered starts go first.
    """

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._turns: set[str] = set()
        self._ordered: dict[str, Callable[[], None]] = {}
        self._others: dict[str, Callable[[], None]] = {}

    @property
    def backlog(self) -> int:
        """How many machines wait for a turn."""
        return len(self._ordered) + len(self._others)

    def take_turn(self, machine_id: str, wake: Callable[[], None], *, is_ordered: bool) -> bool:
        """Whether the machine may go ahead. If not, it is woken when it may."""
        if machine_id in self._turns:
            return True
        (self._others if is_ordered else self._ordered).pop(machine_id, None)
        if self._has_room(is_ordered=is_ordered):
            self._turns.add(machine_id)
            return True
        (self._ordered if is_ordered else self._others)[machine_id] = wake
        return False

    def end_turn(self, machine_id: str) -> None:
        """Hand the machine's turn, if it had one, to the next. That one may no longer need it."""
        self._turns.discard(machine_id)
        waiting = self._ordered or self._others
        if waiting and self._has_room(is_ordered=waiting is self._ordered):
            following = next(iter(waiting))
            self._turns.add(following)
            waiting.pop(following)()

    def leave(self, machine_id: str) -> None:
        self._ordered.pop(machine_id, None)
        self._others.pop(machine_id, None)
        self.end_turn(machine_id)

    def _has_room(self, *, is_ordered: bool) -> bool:
        return len(self._turns) < self._at_once + (_TURNS_KEPT_FOR_ORDERS if is_ordered else 0)
