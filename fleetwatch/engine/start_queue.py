"""Lets a fleet's machines take turns to be started.

A start needs a fresh read and two commits, and the cloud takes only a few a second. If thousands of
evicted machines tried at once, their reads would use up the account's rate limit. Few reads would
then be fresh enough for a start, and a repair's reads would wait behind them all.
"""

from collections.abc import Callable


class StartQueue:
    """At most `at_once` machines have a turn. The others are woken in the order that they asked."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._turns: set[str] = set()
        self._waiting: dict[str, Callable[[], None]] = {}

    def take_turn(self, machine_id: str, wake: Callable[[], None]) -> bool:
        """Whether the machine may go ahead. If not, it is woken when it may."""
        if machine_id in self._turns or len(self._turns) < self._at_once:
            self._turns.add(machine_id)
            return True
        self._waiting[machine_id] = wake
        return False

    def end_turn(self, machine_id: str) -> None:
        """Hand the machine's turn, if it had one, to the next. That one may no longer need it."""
        if machine_id not in self._turns:
            return
        self._turns.remove(machine_id)
        if self._waiting:
            following = next(iter(self._waiting))
            self._turns.add(following)
            self._waiting.pop(following)()

    def leave(self, machine_id: str) -> None:
        self._waiting.pop(machine_id, None)
        self.end_turn(machine_id)
