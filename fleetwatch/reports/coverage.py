"""When fleetwatch was watching a fleet, whether as a daemon or by sweeps from cron."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

from fleetwatch.config.settings import Fleet
from fleetwatch.model.fleet_record import ObservedPeriod, Watcher
from fleetwatch.reports.times import Period
from fleetwatch.store.store import Store

_SWEEPS_APART = 15 * 60  # sweeps at most this far apart always count as continuous watching
_LONGEST_SCHEDULE = 2 * 3600  # sweeps further apart count if they are regular, up to this interval
_DRIFT_RATIO = 1.25  # the most by which two intervals of a regular schedule may differ


def daemon_stale_after(fleet: Fleet) -> float:
    """The age at which a daemon's latest listing counts as stale."""
    return 3 * fleet.interval + 60


def sweep_stale_after(starts: Sequence[float]) -> float:
    """The age at which a sweep's listing is stale. A regular schedule may miss one sweep."""
    intervals = [later - earlier for earlier, later in pairwise(starts[-3:])]
    if len(intervals) == 2 and _are_regular(*intervals):
        return max(_SWEEPS_APART, 2 * max(intervals) + 60)
    return _SWEEPS_APART


def _are_regular(one: float, other: float) -> bool:
    return max(one, other) <= min(_DRIFT_RATIO * min(one, other), _DRIFT_RATIO * _LONGEST_SCHEDULE)


def _is_sweep(period: ObservedPeriod) -> bool:
    if period.watcher is None:  # from an early release, so only its length can tell
        return period.ended - period.began <= _SWEEPS_APART
    return period.watcher is Watcher.SWEEP


@dataclass(frozen=True)
class Coverage:
    """The times in which a fleet was watched, by the wall clock.

    Nothing is seen between two scheduled sweeps, so `gaps` includes that time: a machine may have
    been interrupted during it. Hours can still be estimated across it, so `split` counts it as
    known, and `is_sampled` reports whether a range includes such time.
    """

    fleet: Fleet
    periods: Sequence[ObservedPeriod]  # oldest first
    now: float
    is_running: bool = True  # a live process has the fleet's lease

    @property
    def lag(self) -> float:
        """The longest that fleetwatch takes to notice something, while it is watching."""
        return 2 * self.fleet.interval + self.fleet.ssh.probe_timeout

    @property
    def is_current(self) -> bool:
        """Whether the fleet is being watched now: the next observation is not overdue."""
        overdue_after = min(self.lag, daemon_stale_after(self.fleet))
        return bool(self.periods) and self.now - self.periods[-1].ended <= overdue_after

    def after(self, moment: float) -> Self:
        kept = [
            replace(period, began=max(period.began, moment))
            for period in self.periods
            if period.ended >= moment
        ]
        return replace(self, periods=kept)

    def gaps(self, start: float, end: float) -> list[Period]:
        found = []
        for period in self.periods:
            if start < period.began and start < end:
                found.append(Period(start, min(period.began, end)))
            start = max(start, period.ended)
        return [*found, Period(start, end)] if start < end else found

    def look_before(self, noticed: float) -> float | None:
        """The earliest that something noticed at `noticed` can have happened.

        None if fleetwatch had not been watching before then.
        """
        index = bisect_left(self.periods, noticed - self.lag, key=lambda period: period.began)
        if index == 0:
            return None
        is_first_look = index < len(self.periods) and self.periods[index].began <= noticed + 1
        return min(noticed - self.lag, self.periods[index - 1].ended if is_first_look else noticed)

    def next_look(self, moment: float) -> float | None:
        later = (max(period.began, moment) for period in self.periods if period.ended >= moment)
        return next(later, None)

    def split(self, start: float, end: float) -> Iterator[tuple[float, float, bool]]:
        """Split the range into (start, end, whether the machines' states are known) pieces."""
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
        """Whether part of the range is known only from the sweeps on either side of it."""
        return any(pause.start < end and pause.end > start for pause in self._pauses.values())

    def last_return(self, before: float, absence: float) -> float:
        """When watching last resumed, up to `before`, after a gap of `absence` or more; else 0."""
        returns = (
            later.began
            for earlier, later in pairwise(self._stretches)
            if later.began - earlier.ended >= absence and later.began <= before
        )
        return max(returns, default=0)

    @cached_property
    def _pauses(self) -> dict[int, Period]:
        """The waits between scheduled sweeps, keyed by the index of the period before each."""
        # A command that was typed between two sweeps does not break their schedule.
        runs = [run for run in enumerate(self.periods) if run[1].watcher is not Watcher.COMMAND]
        starts = [period.began for _, period in runs]
        intervals = [later - earlier for earlier, later in pairwise(starts)]
        pauses: dict[int, Period] = {}
        follows_a_pause = False
        for place, ((index, period), (_, following)) in enumerate(pairwise(runs)):
            beside = [intervals[at] for at in (place - 1, place + 1) if 0 <= at < len(intervals)]
            is_regular = any(_are_regular(intervals[place], interval) for interval in beside)
            is_close = following.began - period.ended <= _SWEEPS_APART
            are_sweeps = _is_sweep(period) and _is_sweep(following)
            follows_a_pause = are_sweeps and (is_regular or is_close)
            if follows_a_pause and period.ended < following.began:
                pauses[index] = Period(period.ended, following.began)
        if follows_a_pause:
            index, last = runs[-1]
            # An early release's period that outlasts the schedule's interval is a daemon's.
            is_sweep = last.watcher is not None or last.ended - last.began <= intervals[-1]
            if is_sweep and self.now - last.ended <= sweep_stale_after(starts):
                pauses[index] = Period(last.ended, self.now)
        return pauses

    @property
    def _lasts_until_now(self) -> bool:
        """Whether the latest look still counts. A daemon's does not, once the daemon has ended."""
        return self.is_current and (
            self.is_running or self.periods[-1].watcher is not Watcher.DAEMON
        )

    @cached_property
    def _stretches(self) -> list[ObservedPeriod]:
        """The observed periods, joined across the waits between scheduled sweeps."""
        stretches: list[ObservedPeriod] = []
        for index, period in enumerate(self.periods):
            ended = period.ended
            if pause := self._pauses.get(index):
                ended = max(ended, pause.end)
            elif index == len(self.periods) - 1 and self._lasts_until_now:
                ended = max(ended, self.now)
            if stretches and period.began <= stretches[-1].ended:
                stretches[-1] = ObservedPeriod(stretches[-1].began, max(ended, stretches[-1].ended))
            else:
                stretches.append(ObservedPeriod(period.began, ended))
        return stretches


async def read_coverage(fleet: Fleet, store: Store, now: float) -> Coverage:
    holder = (await store.holders()).get(fleet.name)
    periods = await store.history.observed_periods(fleet.name)
    return Coverage(fleet, periods, now, is_running=holder is not None and holder.alive)
