"""Why an Azure VM is off: evicted, or stopped by someone. `StopEvidence.stop_record` decides.

The VM itself does not say, so the latest stop or start in three sources decides:

- the Activity Log, which names the caller, but is minutes late;
- Resource Health, which is faster, but does not name the caller;
- an eviction that the log shows on the VM's scale set, from the time when this VM went off.

log_entries.py says which entries mean an eviction.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fleetwatch.clouds.azure.cloud_events import (
    NOTE_SECONDS,
    Activity,
    ActivityHistory,
    KnownVm,
    activity_of_note,
)
from fleetwatch.clouds.azure.log_entries import LogEntry
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.machine import Power, StopCause, StopRecord

_STOPS = {CloudEventKind.EVICTED: StopCause.EVICTED, CloudEventKind.STOPPED: StopCause.REQUESTED}
# After one of these, no earlier stop explains why the VM is off.
_FRESH_STARTS = (CloudEventKind.STARTED, CloudEventKind.CREATED, CloudEventKind.DELETED)
_HALTED = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
_HIBERNATED = StopRecord(StopCause.REQUESTED, "hibernated")
_IN_ITS_SET = "probably evicted by Azure, which logged an eviction in its scale set"


class StopEvidence:
    """All that is known of one VM's stops.

    `health_stops` are the stops that Resource Health's status list has shown for the VM.
    """

    def __init__(
        self, known_vm: KnownVm, history: ActivityHistory, health_stops: Iterable[LogEntry]
    ) -> None:
        self._known_vm, self._vm, self._history = known_vm, known_vm.vm, history
        self._ref = known_vm.vm.machine.ref.lower()
        self._logged = [
            activity
            for resource in (self._ref, known_vm.vm.set_ref or "")
            for activity in history.activities.get(resource, ())
            if activity.event.what in (*_STOPS, *_FRESH_STARTS)
            # A stop on the set that names no member counts for this VM: if in doubt, leave it off.
            and (not activity.names_no_member or activity.event.what is CloudEventKind.STOPPED)
        ]
        self._noted = self._unlogged_notes(health_stops)
        self.eviction_in_set = self._eviction_in_set()

    @property
    def unlogged(self) -> list[Activity]:
        """The stops that are known, but that the Activity Log lacks for this VM."""
        return [*self._noted, *filter(None, [self.eviction_in_set])]

    def stop_record(self) -> StopRecord | None:
        """Why the VM is off. None if it is not, or if no source says yet."""
        power = self._vm.machine.power
        if power is Power.HALTED:
            return self._halt_record()
        if power is not Power.STOPPED:
            return None
        activity = self._last_change(self.unlogged if self._is_dated else self._noted)
        record = _record_of(activity) if activity and activity.event.what in _STOPS else None
        if not self._vm.hibernated:
            return record
        if record and record.cause is StopCause.REQUESTED:
            return replace(record, detail=record.detail.replace("deallocated", "hibernated", 1))
        return _HIBERNATED

    def _halt_record(self) -> StopRecord:
        """For a VM that is off but not deallocated."""
        activity = self._last_change(self._noted)
        if activity is None:
            return _HALTED
        # If a call ended after the eviction, the VM has booted since, and the log is behind.
        is_current = self._vm.last_call_ended_at <= activity.ended
        if activity.event.what is CloudEventKind.EVICTED and self._vm.machine.spot and is_current:
            return _record_of(activity)
        if activity.keeps_host and not activity.names_no_member:
            return replace(_HALTED, detail=activity.event.detail, actor=activity.event.actor)
        return _HALTED

    def _last_change(self, unlogged: Sequence[Activity]) -> Activity | None:
        """The VM's latest stop or start."""
        changes = [*self._logged, *unlogged]
        last = max(changes, key=lambda activity: activity.ended, default=None)
        if last is None or last.event.actor is not Actor.GUEST:
            return last
        # An eviction may shut the guest down. The reason is then the eviction, not the shutdown.
        starts = (activity.ended for activity in changes if activity.event.what in _FRESH_STARTS)
        started = max(starts, default=0)
        for activity in changes:
            is_eviction = activity.event.what is CloudEventKind.EVICTED
            if is_eviction and activity.ended > started and activity.is_near(last.ended):
                return activity
        return last

    def _unlogged_notes(self, health_stops: Iterable[LogEntry]) -> list[Activity]:
        """Stops that Resource Health reports, and for which the log has no call or eviction yet."""
        in_log = self._history.unclaimed_stops.get(self._ref, [])
        listed = (
            activity
            for activity in map(activity_of_note, health_stops)
            if not any(
                note.event.what is activity.event.what and note.is_near(activity.ended)
                for note in in_log
            )
        )
        # A start that fails ends in a deallocation too, which nobody asked for.
        doubtful_until = self._known_vm.failed_at + NOTE_SECONDS
        return [
            note
            for note in (*in_log, *listed)
            if (note.event.what is CloudEventKind.EVICTED or note.ended > doubtful_until)
            and not self._is_logged(note.ended)
        ]

    def _is_logged(self, noted_at: float) -> bool:
        """Whether a note at that time duplicates a stop that is already in the log."""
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
        """The VM went off between these times. The first is -inf if it was never seen running."""
        if self._known_vm.went_off is None:
            return None
        after, before = self._known_vm.went_off
        last, _ = self._around(before)
        if last and last.event.actor is Actor.GUEST and last.ended > after:
            return last.ended, last.ended
        return after, before

    @property
    def _is_dated(self) -> bool:
        """Whether we know when the VM went off.

        If we do not, matching a cloud event to this stop is left to the engine, which may know when
        the VM last ran.
        """
        return self._went_off is not None and self._went_off[0] > -math.inf

    def _eviction_in_set(self) -> Activity | None:
        """The eviction on the VM's set that names no member and best explains why it is off."""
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
        was_called_since = vm.last_call_ended_at > eviction.ended + NOTE_SECONDS
        if was_called_since and vm.machine.power is Power.STOPPED and not vm.last_call_failed:
            return None
        known = (*self._logged, *self._noted)
        starts = (activity.ended for activity in known if activity.event.what in _FRESH_STARTS)
        started = max((ended for ended in starts if ended < before), default=-math.inf)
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
    """A stop or an eviction that did not come from inside the guest."""
    return activity.event.what in _STOPS and activity.event.actor is not Actor.GUEST


def _record_of(activity: Activity) -> StopRecord:
    event = activity.event
    actor = Actor.CALLER if activity.names_no_member else event.actor
    return StopRecord(_STOPS[event.what], event.detail, activity.ended, actor)
