"""When fleetwatch was watching a fleet, whether as a daemon or by sweeps from cron."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

from fleetwatch.config.settings import Fleet
from fleetwatch.model.fleet_record import ObservedPeriod
from fleetwatch.reports.times import Period

SWEEPS_APART = 15 * 60  # any schedule this tight counts as watching
_LONGEST_SCHEDULE = 2 * 3600  # a looser one counts if it is regular, up to this
_DRIFT = 1.25


def daemon_stale_after(fleet: Fleet) -> float:
    """The oldest that a working daemon's latest listing gets."""
    return 3 * fleet.interval + 60


def sweep_stale_after(starts: Sequence[float]) -> float:
    """The same for sweeps that began at these times. One of a regular schedule may be missed."""
    periods = [later - earlier for earlier, later in pairwise(starts[-3:])]
    if len(periods) == 2 and _are_regular(*periods):
        return max(SWEEPS_APART, 2 * max(periods) + 60)
    return SWEEPS_APART


def _are_regular(one: float, other: float) -> bool:
    return max(one, other) <= min(_DRIFT * min(one, other), _DRIFT * _LONGEST_SCHEDULE)


@dataclass(frozen=True)
class Coverage:
    """The times in which a fleet was watched, by the wall clock.

    Nothing is seen between two scheduled sweeps, so `gaps` has that time, and it clears no machine.
    Hours can still be estimated across it: `split` counts it, and `is_sampled` says that it did.
    """

    fleet: Fleet
    watches: Sequence[ObservedPeriod]  # oldest first
    now: float

    @property
    def lag(self) -> float:
        """How long after it happens a watching fleetwatch has seen a thing."""
        return 2 * self.fleet.interval + self.fleet.ssh.probe_timeout

    @property
    def is_current(self) -> bool:
        """Whether the next look is not yet overdue."""
        overdue_after = min(self.lag, daemon_stale_after(self.fleet))
        return bool(self.watches) and self.now - self.watches[-1].ended <= overdue_after

    def after(self, moment: float) -> Self:
        kept = [
            ObservedPeriod(max(watch.began, moment), watch.ended)
            for watch in self.watches
            if watch.ended >= moment
        ]
        return replace(self, watches=kept)

    def gaps(self, start: float, end: float) -> list[Period]:
        found = []
        for watch in self.watches:
            if start < watch.began and start < end:
                found.append(Period(start, min(watch.began, end)))
            start = max(start, watch.ended)
        return [*found, Period(start, end)] if start < end else found

    def look_before(self, noticed: float) -> float | None:
        """A time at which what was noticed then had not yet happened, if we were there to see."""
        index = bisect_left(self.watches, noticed - self.lag, key=lambda watch: watch.began)
        if index == 0:
            return None
        is_first_look = index < len(self.watches) and self.watches[index].began <= noticed + 1
        return min(noticed - self.lag, self.watches[index - 1].ended if is_first_look else noticed)

    def next_look(self, moment: float) -> float | None:
        later = (max(watch.began, moment) for watch in self.watches if watch.ended >= moment)
        return next(later, None)

    def split(self, start: float, end: float) -> Iterator[tuple[float, float, bool]]:
        """That time in pieces, each with whether the machines' states are known for it."""
        first = bisect_right(self._stretches, start, key=lambda stretch: stretch.ended)
        for index in range(first, len(self._stretches)):
            stretch = self._stretches[index]
            if stretch.began >= end:
                break
            if stretch.began > start:
                yield start, stretch.began, False
            start, watched_from = min(stretch.ended, end), max(stretch.began, start)
            if start > watched_from:
                yield watched_from, start, True
        if start < end:
            yield start, end, False

    def is_sampled(self, start: float, end: float) -> bool:
        """Whether some of that time is known only from the sweeps on either side of it."""
        return any(pause.start < end and pause.end > start for pause in self._pauses.values())

    def last_return(self, before: float, absence: float) -> float:
        """When watching last resumed after so long an absence, or 0."""
        returns = (
            later.began
            for earlier, later in pairwise(self._stretches)
            if later.began - earlier.ended >= absence and later.began <= before
        )
        return max(returns, default=0)

    @cached_property
    def _pauses(self) -> dict[int, Period]:
        """The waits for the next sweep of a schedule, by the index of the watch before each."""
        starts = [watch.began for watch in self.watches]
        periods = [later - earlier for earlier, later in pairwise(starts)]
        pauses: dict[int, Period] = {}
        for index, watch in enumerate(self.watches):
            lasted = watch.ended - watch.began
            if lasted > SWEEPS_APART:
                continue  # a daemon's
            if index < len(periods):
                beside = [
                    periods[near] for near in (index - 1, index + 1) if 0 <= near < len(periods)
                ]
                is_regular = any(_are_regular(periods[index], period) for period in beside)
                if is_regular or starts[index + 1] - watch.ended <= SWEEPS_APART:
                    pauses[index] = Period(watch.ended, starts[index + 1])
            # One that outlasts the schedule's period is a daemon that was tried after a sweep.
            elif (
                index - 1 in pauses
                and lasted <= periods[-1]
                and self.now - watch.ended <= sweep_stale_after(starts)
            ):
                pauses[index] = Period(watch.ended, self.now)
        return pauses

    @cached_property
    def _stretches(self) -> list[ObservedPeriod]:
        """The watches, joined across those pauses."""
        stretches: list[ObservedPeriod] = []
        for index, watch in enumerate(self.watches):
            ended = watch.ended
            if pause := self._pauses.get(index):
                ended = max(ended, pause.end)
            elif index == len(self.watches) - 1 and self.is_current:
                ended = max(ended, self.now)
            if stretches and watch.began <= stretches[-1].ended:
                stretches[-1] = ObservedPeriod(stretches[-1].began, max(ended, stretches[-1].ended))
            else:
                stretches.append(ObservedPeriod(watch.began, ended))
        return stretches
