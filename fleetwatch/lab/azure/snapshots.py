"""Each machine as Resource Manager knew it at earlier times, for lists that lag."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace

from fleetwatch.lab.vm import Vm

_KEPT_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A machine, and what only Resource Manager knows of it."""

    vm: Vm
    busy: bool  # with a call
    called_at: float  # when its last call ended
    windows: bool
    hibernated: bool
    shows_power: bool


class Snapshots:
    def __init__(self) -> None:
        self._taken: defaultdict[Vm, deque[tuple[float, Snapshot]]] = defaultdict(deque)

    def keep(self, live: Snapshot) -> None:
        """A machine's first snapshot stands for all earlier times."""
        now, taken = time.time(), self._taken[live.vm]
        copy = replace(live.vm, tags=dict(live.vm.tags))
        taken.append((now if taken else -math.inf, replace(live, vm=copy)))
        while len(taken) > 1 and taken[1][0] < now - _KEPT_SECONDS:
            taken[1] = -math.inf, taken[1][1]
            taken.popleft()

    def at(self, vm: Vm, moment: float) -> Snapshot:
        return next(snapshot for at, snapshot in reversed(self._taken[vm]) if at <= moment)
