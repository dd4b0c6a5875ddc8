"""Why one machine is off: the Activity Log's deeds, and what can be told where it has none."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from fleetwatch.clouds.azure import machines
from fleetwatch.clouds.azure.cloud_events import (
    NOTE_SECONDS,
    Activity,
    ActivityHistory,
    LogEntry,
    activity_of_note,
)
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.machine import Power, StopCause, StopRecord

# PART azure.stops

_STOPS = {CloudEventKind.EVICTED: StopCause.EVICTED, CloudEventKind.STOPPED: StopCause.REQUESTED}
_FRESH_STARTS = (CloudEventKind.STARTED, CloudEventKind.CREATED, CloudEventKind.DELETED)
_HALTED = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
_HIBERNATED = StopRecord(StopCause.REQUESTED, "hibernated")
_IN_ITS_SET = "probably evicted by Azure, which logged an eviction in its scale set"


@dataclass(frozen=True, slots=True)
class KnownVm:
    """A machine's latest reading, and when this process last saw each state of it."""

    vm: Vm
    at: float
    running_at: float = -math.inf
    went_off: tuple[float, float] | None = None  # between these two readings
    failed_at: float = -math.inf  # with its last call failed


class StopEvidence:
    """`statuses` are the stops that Resource Health's list has shown for the machine."""

    def __init__(
        self, seen: KnownVm, history: ActivityHistory, statuses: Iterable[LogEntry]
    ) -> None:
        self._seen, self._vm, self._history = seen, seen.vm, history
        self._ref = seen.vm.machine.ref.lower()
        self._logged = [
            activity
            for resource in (self._ref, seen.vm.set_ref or "")
            for activity in history.activities.get(resource, ())
            if activity.event.what in (*_STOPS, *_FRESH_STARTS)
            # In doubt, a member stays off: a stop that names no member counts for it.
            and (not activity.names_no_member or activity.event.what is CloudEventKind.STOPPED)
        ]
        self._noted = self._notes(statuses)
        self.eviction_in_set = self._eviction_in_set()

    @property
    def unlogged(self) -> list[Activity]:
        """What the log's own deeds leave out."""
        return [*self._noted, *filter(None, [self.eviction_in_set])]

    def record(self) -> StopRecord | None:
        power = self._vm.machine.power
        if power is Power.HALTED:
            return self._halt()
        if power is not Power.STOPPED:
            return None
        activity = self._last_change(self.unlogged if self._is_dated else self._noted)
        record = _record_of(activity) if activity and activity.event.what in _STOPS else None
        if not self._vm.hibernated:
            return record
        if record and record.cause is StopCause.REQUESTED:
            return replace(record, detail=record.detail.replace("deallocated", "hibernated", 1))
        return _HIBERNATED

    def _halt(self) -> StopRecord:
        activity = self._last_change(self._noted)
        if activity is None:
            return _HALTED
        # After a later call, the eviction is of an earlier boot, whose end the log has yet to show.
        is_current = self._vm.called_at <= activity.ended
        if activity.event.what is CloudEventKind.EVICTED and self._vm.machine.spot and is_current:
            return _record_of(activity)
        if activity.keeps_host and not activity.names_no_member:
            return replace(_HALTED, detail=activity.event.detail, actor=activity.event.actor)
        return _HALTED

    def _last_change(self, unlogged: Sequence[Activity]) -> Activity | None:
        changes = [*self._logged, *unlogged]
        last = max(changes, key=lambda activity: activity.ended, default=None)
        if last is None or last.event.actor is not Actor.GUEST:
            return last
        # An eviction may shut the guest down, which is then not the reason.
        starts = (activity.ended for activity in changes if activity.event.what in _FRESH_STARTS)
        started = max(starts, default=0)
        evictions = (
            activity for activity in changes if activity.event.what is CloudEventKind.EVICTED
        )
        return next((it for it in evictions if it.ended > started and it.is_near(last.ended)), last)

    def _notes(self, statuses: Iterable[LogEntry]) -> list[Activity]:
        """Resource Health's word on stops for which the log has no call or eviction yet."""
        in_log = self._history.unclaimed_stops.get(self._ref, [])
        listed = (
            activity
            for activity in map(activity_of_note, statuses)
            if not any(
                note.event.what is activity.event.what and note.is_near(activity.ended)
                for note in in_log
            )
        )
        # A start that fails ends in a deallocation too, which nobody asked for.
        doubtful_until = self._seen.failed_at + NOTE_SECONDS
        return [
            note
            for note in (*in_log, *listed)
            if (note.event.what is CloudEventKind.EVICTED or note.ended > doubtful_until)
            and not self._is_logged(note.ended)
        ]

    def _is_logged(self, noted_at: float) -> bool:
        """Whether a note of that time tells again of a stop that the log has."""
        earlier, later = self._around(noted_at)
        if earlier and _is_outside_stop(earlier):
            return not earlier.keeps_host or earlier.is_near(noted_at)
        if later and (_is_outside_stop(later) or later.event.what is CloudEventKind.DELETED):
            return later.is_near(noted_at)
        return False

    def _around(self, moment: float) -> tuple[Activity | None, Activity | None]:
        """The logged changes just before and just after."""
        earlier = (activity for activity in self._logged if activity.event.at <= moment)
        later = (activity for activity in self._logged if activity.event.at > moment)
        return (
            max(earlier, key=lambda activity: activity.event.at, default=None),
            min(later, key=lambda activity: activity.event.at, default=None),
        )

    @property
    def _went_off(self) -> tuple[float, float] | None:
        """As closely as is known. It begins at -inf if the machine was never seen running."""
        if self._seen.went_off is None:
            return None
        after, before = self._seen.went_off
        last, _ = self._around(before)
        if last and last.event.actor is Actor.GUEST and last.ended > after:
            return last.ended, last.ended
        return after, before

    @property
    def _is_dated(self) -> bool:
        """If not, only the engine, which may know when it last ran, can match it to a trace."""
        return self._went_off is not None and self._went_off[0] > -math.inf

    def _eviction_in_set(self) -> Activity | None:
        """One that names no member, from when this one went off, and with no stop near it."""
        vm, went_off = self._vm, self._went_off
        survives = vm.machine.spot and not vm.deleted_on_eviction
        if went_off is None or not survives or vm.machine.power is Power.HALTED:
            return None
        after, before = went_off
        eviction = max(
            (
                activity
                for activity in self._history.unclaimed_evictions.get(vm.set_ref or "", ())
                if after - NOTE_SECONDS <= activity.ended
                and activity.event.at <= before + NOTE_SECONDS
            ),
            key=lambda activity: activity.ended,
            default=None,
        )
        if eviction is None or eviction.ended < vm.created_at:
            return None
        was_called_since = vm.called_at > eviction.ended + NOTE_SECONDS
        if was_called_since and vm.machine.power is Power.STOPPED and not vm.last_call_failed:
            return None
        known = (*self._logged, *self._noted)
        starts = (it.ended for it in known if it.event.what in _FRESH_STARTS and it.ended < before)
        started = max(starts, default=-math.inf)
        since = max(started, min(after, eviction.event.at) - NOTE_SECONDS)
        if started > eviction.ended or any(
            _is_outside_stop(activity)
            and since <= activity.ended
            and activity.event.at <= before + NOTE_SECONDS
            for activity in known
        ):
            return None
        named = eviction.on(self._ref)
        return replace(named, event=replace(named.event, detail=_IN_ITS_SET))


def _is_outside_stop(activity: Activity) -> bool:
    return activity.event.what in _STOPS and activity.event.actor is not Actor.GUEST


def _record_of(activity: Activity) -> StopRecord:
    event = activity.event
    actor = Actor.CALLER if activity.names_no_member else event.actor
    return StopRecord(_STOPS[event.what], event.detail, activity.ended, actor)


# PART azure.roster
# The machines that we have listed, so that a deed on a whole set or group can be laid on each.

_REMEMBERED_SECONDS = 86400  # after a machine was last listed
_STILL_THERE_SECONDS = 900  # as a machine is taken to be, after it was last listed
_OFF = (Power.STOPPING, Power.STOPPED, Power.HALTED)


class KnownVms:
    def __init__(self) -> None:
        self._known: dict[str, KnownVm] = {}

    def __iter__(self) -> Iterator[KnownVm]:
        return iter(self._known.values())

    def note(self, vm: Vm) -> KnownVm:
        now, ref, power = time.time(), vm.machine.ref.lower(), vm.machine.power
        last = self._known.get(ref)
        if last is None or last.vm.machine.id != vm.machine.id:
            last = KnownVm(vm, now)
        went_off = last.went_off
        if power in _OFF and (went_off is None or went_off[1] < last.running_at):
            went_off = last.running_at, now
        running_at = now if power is Power.RUNNING else last.running_at
        failed_at = now if vm.last_call_failed else last.failed_at
        self._known[ref] = KnownVm(vm, now, running_at, went_off, failed_at)
        return self._known[ref]

    def forget_old(self) -> None:
        recent = time.time() - _REMEMBERED_SECONDS
        self._known = {ref: seen for ref, seen in self._known.items() if seen.at > recent}

    @property
    def groups(self) -> set[str]:
        return set(map(machines.group_of, self._known))

    def cloud_events(
        self, history: ActivityHistory, unlogged: Sequence[Activity], since: float
    ) -> Iterator[CloudEvent]:
        activities = dict(history.activities)
        for activity in unlogged:
            activities[activity.event.ref] = [*activities.get(activity.event.ref, ()), activity]
        for activity in chain(*activities.values()):
            if activity.ended >= since:
                yield from map(self._named, self._spread(activity, activities))

    def _spread(
        self, activity: Activity, activities: Mapping[str, Sequence[Activity]]
    ) -> list[CloudEvent]:
        """A set or group keeps a trace of its own where its machines cannot all be named."""
        event = activity.event
        if machines.is_vm_ref(event.ref):
            return [event]
        inside = [
            ref for ref in self._known.keys() | activities.keys() if self._holds(event.ref, ref)
        ]
        told = {ref for ref in inside if _has_its_own(activity, activities.get(ref, ()))}
        if activity.names_no_member:
            return [] if told else [event]
        reached = [
            activity.on(ref).event
            for ref in sorted(inside)
            if ref not in told and self._was_there(ref, activity, activities.get(ref, ()))
        ]
        is_whole = (reached or told) and event.what is not CloudEventKind.DELETED
        return reached if is_whole else [*reached, event]

    def _holds(self, container: str, ref: str) -> bool:
        known = self._known.get(ref)
        inside = ref.startswith(f"{container}/") or bool(known and known.vm.set_ref == container)
        return inside and machines.is_vm_ref(ref)

    def _was_there(self, ref: str, activity: Activity, own: Iterable[Activity]) -> bool:
        at = activity.event.at
        before = max((each for each in own if each.ended < at), key=lambda e: e.ended, default=None)
        if before and before.event.what is CloudEventKind.DELETED:
            return False
        if known := self._known.get(ref):
            return known.vm.created_at <= at <= known.at + _STILL_THERE_SECONDS
        return before is not None and before.event.what is not CloudEventKind.EVICTED

    def _named(self, event: CloudEvent) -> CloudEvent:
        known = self._known.get(event.ref)
        return replace(event, name=known.vm.machine.name) if known else event


def _has_its_own(activity: Activity, own: Iterable[Activity]) -> bool:
    """Azure may log a set's or group's deed again for each machine."""
    return any(each.event.what is activity.event.what and activity.overlaps(each) for each in own)
