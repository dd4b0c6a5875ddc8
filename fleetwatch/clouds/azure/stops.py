"""Why one machine is off: the Activity Log's deeds, and what can be told where it has none."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fleetwatch.clouds.azure.entries import Entry
from fleetwatch.clouds.azure.history import NOTE_SECONDS, Deed, History, of_note
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.trace import Actor, Happening

_STOPS = {Happening.EVICTED: StopCause.EVICTED, Happening.STOPPED: StopCause.REQUESTED}
_FRESH_STARTS = (Happening.STARTED, Happening.CREATED, Happening.DELETED)
_HALTED = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
_HIBERNATED = StopRecord(StopCause.REQUESTED, "hibernated")
_IN_ITS_SET = "probably evicted by Azure, which logged an eviction in its scale set"


@dataclass(frozen=True, slots=True)
class Seen:
    """A machine's latest reading, and when this process last saw each state of it."""

    vm: Vm
    at: float
    running_at: float = -math.inf
    went_off: tuple[float, float] | None = None  # between these two readings
    failed_at: float = -math.inf  # with its last call failed


class Stops:
    """`statuses` are the stops that Resource Health's list has shown for the machine."""

    def __init__(self, seen: Seen, history: History, statuses: Iterable[Entry]) -> None:
        self._seen, self._vm, self._history = seen, seen.vm, history
        self._ref = seen.vm.machine.ref.lower()
        self._logged = [
            deed
            for resource in (self._ref, seen.vm.set_ref or "")
            for deed in history.deeds.get(resource, ())
            if deed.trace.what in (*_STOPS, *_FRESH_STARTS)
            # In doubt, a member stays off: a stop that names no member counts for it.
            and (not deed.vague or deed.trace.what is Happening.STOPPED)
        ]
        self._noted = self._notes(statuses)
        self.eviction_in_set = self._eviction_in_set()

    @property
    def unlogged(self) -> list[Deed]:
        """What the log's own deeds leave out."""
        return [*self._noted, *filter(None, [self.eviction_in_set])]

    def record(self) -> StopRecord | None:
        power = self._vm.machine.power
        if power is Power.HALTED:
            return self._halt()
        if power is not Power.STOPPED:
            return None
        deed = self._last_change(self.unlogged if self._is_dated else self._noted)
        record = _record_of(deed) if deed and deed.trace.what in _STOPS else None
        if not self._vm.hibernated:
            return record
        if record and record.cause is StopCause.REQUESTED:
            return replace(record, detail=record.detail.replace("deallocated", "hibernated", 1))
        return _HIBERNATED

    def _halt(self) -> StopRecord:
        deed = self._last_change(self._noted)
        if deed is None:
            return _HALTED
        # After a later call, the eviction is of an earlier boot, whose end the log has yet to show.
        is_current = self._vm.called_at <= deed.ended
        if deed.trace.what is Happening.EVICTED and self._vm.machine.spot and is_current:
            return _record_of(deed)
        if deed.keeps_host and not deed.vague:
            return replace(_HALTED, detail=deed.trace.detail, actor=deed.trace.actor)
        return _HALTED

    def _last_change(self, unlogged: Sequence[Deed]) -> Deed | None:
        changes = [*self._logged, *unlogged]
        last = max(changes, key=lambda deed: deed.ended, default=None)
        if last is None or last.trace.actor is not Actor.GUEST:
            return last
        # An eviction may shut the guest down, which is then not the reason.
        starts = (deed.ended for deed in changes if deed.trace.what in _FRESH_STARTS)
        started = max(starts, default=0)
        evictions = (deed for deed in changes if deed.trace.what is Happening.EVICTED)
        return next((it for it in evictions if it.ended > started and it.is_near(last.ended)), last)

    def _notes(self, statuses: Iterable[Entry]) -> list[Deed]:
        """Resource Health's word on stops for which the log has no call or eviction yet."""
        in_log = self._history.unclaimed_stops.get(self._ref, [])
        listed = (
            deed
            for deed in map(of_note, statuses)
            if not any(
                note.trace.what is deed.trace.what and note.is_near(deed.ended) for note in in_log
            )
        )
        # A start that fails ends in a deallocation too, which nobody asked for.
        doubtful_until = self._seen.failed_at + NOTE_SECONDS
        return [
            note
            for note in (*in_log, *listed)
            if (note.trace.what is Happening.EVICTED or note.ended > doubtful_until)
            and not self._is_logged(note.ended)
        ]

    def _is_logged(self, noted_at: float) -> bool:
        """Whether a note of that time tells again of a stop that the log has."""
        earlier, later = self._around(noted_at)
        if earlier and _is_outside_stop(earlier):
            return not earlier.keeps_host or earlier.is_near(noted_at)
        if later and (_is_outside_stop(later) or later.trace.what is Happening.DELETED):
            return later.is_near(noted_at)
        return False

    def _around(self, moment: float) -> tuple[Deed | None, Deed | None]:
        """The logged changes just before and just after."""
        earlier = (deed for deed in self._logged if deed.trace.at <= moment)
        later = (deed for deed in self._logged if deed.trace.at > moment)
        return (
            max(earlier, key=lambda deed: deed.trace.at, default=None),
            min(later, key=lambda deed: deed.trace.at, default=None),
        )

    @property
    def _went_off(self) -> tuple[float, float] | None:
        """As closely as is known. It begins at -inf if the machine was never seen running."""
        if self._seen.went_off is None:
            return None
        after, before = self._seen.went_off
        last, _ = self._around(before)
        if last and last.trace.actor is Actor.GUEST and last.ended > after:
            return last.ended, last.ended
        return after, before

    @property
    def _is_dated(self) -> bool:
        """If not, only the engine, which may know when it last ran, can match it to a trace."""
        return self._went_off is not None and self._went_off[0] > -math.inf

    def _eviction_in_set(self) -> Deed | None:
        """One that names no member, from when this one went off, and with no stop near it."""
        vm, went_off = self._vm, self._went_off
        survives = vm.machine.spot and not vm.deleted_on_eviction
        if went_off is None or not survives or vm.machine.power is Power.HALTED:
            return None
        after, before = went_off
        eviction = max(
            (
                deed
                for deed in self._history.unclaimed_evictions.get(vm.set_ref or "", ())
                if after - NOTE_SECONDS <= deed.ended and deed.trace.at <= before + NOTE_SECONDS
            ),
            key=lambda deed: deed.ended,
            default=None,
        )
        if eviction is None or eviction.ended < vm.created_at:
            return None
        was_called_since = vm.called_at > eviction.ended + NOTE_SECONDS
        if was_called_since and vm.machine.power is Power.STOPPED and not vm.last_call_failed:
            return None
        known = (*self._logged, *self._noted)
        starts = (it.ended for it in known if it.trace.what in _FRESH_STARTS and it.ended < before)
        started = max(starts, default=-math.inf)
        since = max(started, min(after, eviction.trace.at) - NOTE_SECONDS)
        if started > eviction.ended or any(
            _is_outside_stop(deed)
            and since <= deed.ended
            and deed.trace.at <= before + NOTE_SECONDS
            for deed in known
        ):
            return None
        named = eviction.on(self._ref)
        return replace(named, trace=replace(named.trace, detail=_IN_ITS_SET))


def _is_outside_stop(deed: Deed) -> bool:
    return deed.trace.what in _STOPS and deed.trace.actor is not Actor.GUEST


def _record_of(deed: Deed) -> StopRecord:
    trace = deed.trace
    actor = Actor.CALLER if deed.vague else trace.actor
    return StopRecord(_STOPS[trace.what], trace.detail, deed.ended, actor)
