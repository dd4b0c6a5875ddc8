"""What two workloads would have got from the machines, given what each machine did and when.

An interruption loses the average: half a job, or half the time between checkpoints. So no policy
gains by the luck of where a job happened to be.
"""

from bisect import bisect_right
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from benchmarks.replay.world import Period, State
from tests.support.fake_world import HOUR, MINUTE
from tests.support.simulated_guest import FAILS_AFTER

JOB = 2 * MINUTE
CHECKPOINT_EVERY, RELAUNCH = 10 * MINUTE, MINUTE
_AT_ONCE = 0.01  # work that lasts less is only a step between two other states


class Interruption(NamedTuple):
    """A machine stopped working."""

    at: float
    by_policy: bool


class History:
    """What one machine did, from the start of the trace to its end."""

    def __init__(self, periods, length):
        self.work = []  # (from, until)
        self.interruptions = []
        self.seconds = Counter()  # by state
        self.faulty_for = Counter()  # seconds, by cause
        self.failing_for = 0
        end = Period(length, State.WORKING, False, False)
        was_working = False
        for period, following in pairwise([*periods, end]):
            since, until = (min(max(at, 0), length) for at in (period.since, following.since))
            is_working = period.state is State.WORKING
            if is_working and until - since < _AT_ONCE:
                continue
            self.seconds[period.state] += until - since
            self.failing_for += period.fails_jobs * (until - since)
            if period.cause:
                self.faulty_for[period.cause] += until - since
            if is_working:
                self.work.append((since, until))
            elif was_working:
                self.interruptions.append(Interruption(since, period.by_policy))
            was_working = is_working


def queue(histories):
    """Each machine takes short jobs from a queue that is never empty."""
    interruptions = [cut for history in histories for cut in history.interruptions]
    useful = sum(
        _kept(history.work, [(cut.at - JOB / 2, cut.at) for cut in history.interruptions])
        for history in histories
    )
    failed_fast = sum(history.failing_for for history in histories) / FAILS_AFTER
    return _figures(useful, interruptions, failed_fast)


def one_job(histories, interruptions):
    """One elastic job has every working machine. The loss of any sends it back to a checkpoint."""
    failures = []
    for cut in sorted(interruptions):
        if not failures or cut.at > failures[-1].at + RELAUNCH:
            failures.append(cut)
    lost = [(cut.at - CHECKPOINT_EVERY / 2, cut.at + RELAUNCH) for cut in sorted(interruptions)]
    return _figures(_kept([span for history in histories for span in history.work], lost), failures)


def _figures(useful, interruptions, failed_fast=0):
    ended = sum(cut.by_policy for cut in interruptions)
    return {
        "useful_hours": round(useful / HOUR, 3),
        "failed_jobs": len(interruptions) - ended + int(failed_fast),
        "jobs_ended_by_policy": ended,
    }


def _kept(work, lost):
    """The seconds of work that lie outside the lost spans, which are in order and may overlap."""
    begins, ends, totals = [], [], [0]
    for since, until in lost:
        begins.append(max([since, *ends[-1:]]))
        ends.append(until)
        totals.append(totals[-1] + until - begins[-1])

    def lost_before(at):
        begun = bisect_right(begins, at)
        return totals[begun] - max(ends[begun - 1] - at, 0) if begun else 0

    return sum(until - since - lost_before(until) + lost_before(since) for since, until in work)
