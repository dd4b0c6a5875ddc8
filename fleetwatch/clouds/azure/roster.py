"""The machines that we have listed, so that a deed on a whole set or group can be laid on each."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from fleetwatch.clouds.azure import refs
from fleetwatch.clouds.azure.history import Deed, History
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.clouds.azure.stops import Seen
from fleetwatch.model.machine import Power
from fleetwatch.model.trace import Happening, Trace

_REMEMBERED_SECONDS = 86400  # after a machine was last listed
_STILL_THERE_SECONDS = 900  # as a machine is taken to be, after it was last listed
_OFF = (Power.STOPPING, Power.STOPPED, Power.HALTED)


class Roster:
    def __init__(self) -> None:
        self._known: dict[str, Seen] = {}

    def __iter__(self) -> Iterator[Seen]:
        return iter(self._known.values())

    def note(self, vm: Vm) -> Seen:
        now, ref, power = time.time(), vm.machine.ref.lower(), vm.machine.power
        last = self._known.get(ref)
        if last is None or last.vm.machine.id != vm.machine.id:
            last = Seen(vm, now)
        went_off = last.went_off
        if power in _OFF and (went_off is None or went_off[1] < last.running_at):
            went_off = last.running_at, now
        running_at = now if power is Power.RUNNING else last.running_at
        failed_at = now if vm.last_call_failed else last.failed_at
        self._known[ref] = Seen(vm, now, running_at, went_off, failed_at)
        return self._known[ref]

    def forget_old(self) -> None:
        recent = time.time() - _REMEMBERED_SECONDS
        self._known = {ref: seen for ref, seen in self._known.items() if seen.at > recent}

    @property
    def groups(self) -> set[str]:
        return set(map(refs.group_of, self._known))

    def traces(self, history: History, unlogged: Sequence[Deed], since: float) -> Iterator[Trace]:
        deeds = dict(history.deeds)
        for deed in unlogged:
            deeds[deed.trace.ref] = [*deeds.get(deed.trace.ref, ()), deed]
        for deed in chain(*deeds.values()):
            if deed.ended >= since:
                yield from map(self._named, self._spread(deed, deeds))

    def _spread(self, deed: Deed, deeds: Mapping[str, Sequence[Deed]]) -> list[Trace]:
        """A set or group keeps a trace of its own where its machines cannot all be named."""
        trace = deed.trace
        if refs.is_machine(trace.ref):
            return [trace]
        inside = [ref for ref in self._known.keys() | deeds.keys() if self._holds(trace.ref, ref)]
        told = {ref for ref in inside if _has_its_own(deed, deeds.get(ref, ()))}
        if deed.vague:
            return [] if told else [trace]
        reached = [
            deed.on(ref).trace
            for ref in sorted(inside)
            if ref not in told and self._was_there(ref, deed, deeds.get(ref, ()))
        ]
        is_whole = (reached or told) and trace.what is not Happening.DELETED
        return reached if is_whole else [*reached, trace]

    def _holds(self, container: str, ref: str) -> bool:
        known = self._known.get(ref)
        inside = ref.startswith(f"{container}/") or bool(known and known.vm.set_ref == container)
        return inside and refs.is_machine(ref)

    def _was_there(self, ref: str, deed: Deed, own: Iterable[Deed]) -> bool:
        at = deed.trace.at
        before = max((each for each in own if each.ended < at), key=lambda e: e.ended, default=None)
        if before and before.trace.what is Happening.DELETED:
            return False
        if known := self._known.get(ref):
            return known.vm.created_at <= at <= known.at + _STILL_THERE_SECONDS
        return before is not None and before.trace.what is not Happening.EVICTED

    def _named(self, trace: Trace) -> Trace:
        known = self._known.get(trace.ref)
        return replace(trace, name=known.vm.machine.name) if known else trace


def _has_its_own(deed: Deed, own: Iterable[Deed]) -> bool:
    """Azure may log a set's or group's deed again for each machine."""
    return any(each.trace.what is deed.trace.what and deed.overlaps(each) for each in own)
