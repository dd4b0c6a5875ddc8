"""What the Activity Log's entries add up to: one deed for each thing that happened."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from fleetwatch.clouds.azure import refs
from fleetwatch.clouds.azure.entries import EVERY_MEMBER, Entry
from fleetwatch.clouds.azure.requests import Attribution, Request, requests_in
from fleetwatch.model.text import plain
from fleetwatch.model.trace import Actor, Happening, Trace

NOTE_SECONDS = 120  # how far outside a request Resource Health may date its note of it


@dataclass(frozen=True, slots=True)
class Deed:
    trace: Trace  # of a machine, a scale set or a group
    ended: float
    vague: bool = False  # done to some members of a set, and the log does not say which
    keeps_host: bool = False

    def on(self, resource: str) -> "Deed":
        return replace(self, trace=_aimed(self.trace, resource), vague=False)

    def is_near(self, moment: float) -> bool:
        return self.trace.at - NOTE_SECONDS <= moment <= self.ended + NOTE_SECONDS

    def overlaps(self, other: "Deed") -> bool:
        until = self.ended + NOTE_SECONDS if self.vague else self.ended
        return self.trace.at <= other.ended and other.trace.at <= until


class History:
    def __init__(self, entries: Collection[Entry] = (), ours: frozenset[str] = frozenset()) -> None:
        self.deeds: dict[str, list[Deed]] = {}  # by resource id in lower case
        self._notes = _notes(each for each in entries if not each.verb)
        attribution = Attribution(entries, ours)
        requests = requests_in(each for each in entries if each.verb)
        # A request that names its machine has the first claim on a note.
        for request in sorted(requests, key=lambda each: not refs.is_machine(each.first.resource)):
            for deed in self._deeds_of(request, attribution.actor(request)):
                self.deeds.setdefault(deed.trace.ref, []).append(deed)
        # Notes of a call to stop a machine, whose own entries may be late, or on its set.
        self.unclaimed_stops: dict[str, list[Deed]] = {}
        for ref, notes in self._notes.items():
            own = self.deeds.setdefault(ref, [])
            for note in notes:
                if note.meaning.actor is not Actor.CALLER:
                    own.append(of_note(note))
                elif note.meaning.what is Happening.STOPPED:
                    self.unclaimed_stops.setdefault(ref, []).append(of_note(note))
        self.unclaimed_evictions = self._evictions_of_nobody()  # by set

    def _evictions_of_nobody(self) -> dict[str, list[Deed]]:
        """Those on a set, where they outnumber the members that are known to have been evicted."""
        on_sets: defaultdict[str, list[Deed]] = defaultdict(list)
        on_members: defaultdict[str | None, list[float]] = defaultdict(list)
        for deed in sorted(chain(*self.deeds.values()), key=lambda deed: deed.trace.at):
            if deed.trace.what is not Happening.EVICTED:
                continue
            if deed.vague:
                on_sets[deed.trace.ref].append(deed)
            else:
                on_members[refs.uniform_set_of(deed.trace.ref)].append(deed.trace.at)
        found = {}
        for set_ref, deeds in on_sets.items():
            logged, named = [deed.trace.at for deed in deeds], on_members[set_ref]
            found[set_ref] = [
                it for it in deeds if _count_near(logged, it) > _count_near(named, it)
            ]
        return found

    def _deeds_of(self, request: Request, actor: Actor) -> Iterator[Deed]:
        first = request.first
        who = "fleetwatch" if actor is Actor.FLEETWATCH else request.caller or "an unnamed caller"
        detail = first.meaning.wording.format(who)
        trace = Trace(
            "", "", first.at, first.meaning.what, actor, detail, "Activity Log", request.caller
        )
        deed = Deed(trace, request.entries[-1].at, keeps_host=first.verb == "poweroff").on(
            first.resource
        )
        if refs.is_machine(first.resource):
            if request.was_accepted or request.took_effect:
                self._claim_note(deed)
            if request.took_effect:
                yield deed
        elif request.took_effect and request.members == EVERY_MEMBER:
            yield deed
        elif request.took_effect and request.members:
            for member in request.members:
                named = deed.on(refs.member_of(first.resource, member))
                self._claim_note(named)
                yield named
        elif request.took_effect:
            yield from self._noted_members(deed)
            yield replace(deed, vague=True)
        elif request.was_accepted and first.meaning.what is Happening.STOPPED:
            yield from self._noted_members(deed)  # it fails as a whole if one member fails

    def _noted_members(self, deed: Deed) -> Iterator[Deed]:
        """Resource Health shows which members a request on their set reached."""
        # Only the time links the two, so the note might be of a call of ours that is yet to show.
        actor = Actor.CALLER if deed.trace.actor is Actor.PERSON else deed.trace.actor
        for ref in self._notes:
            if ref.startswith(f"{deed.trace.ref}/") and (note := self._claim_note(deed.on(ref))):
                trace = replace(_aimed(deed.trace, note.resource), at=note.at, actor=actor)
                yield replace(deed, trace=trace, ended=max(note.at, deed.ended))

    def _claim_note(self, deed: Deed) -> Entry | None:
        """Take away the note that tells of the same deed."""
        notes = self._notes.get(deed.trace.ref, [])
        alike = (
            each
            for each in notes
            if each.meaning.what is deed.trace.what
            and deed.is_near(each.at)
            and (each.meaning.actor is not Actor.PLATFORM or deed.trace.actor is Actor.PLATFORM)
        )
        note = min(alike, key=lambda each: abs(each.at - deed.trace.at), default=None)
        if note:
            notes.remove(note)
        return note


def _count_near(moments: Sequence[float], deed: Deed) -> int:
    first = bisect_left(moments, deed.trace.at - NOTE_SECONDS)
    return bisect_right(moments, deed.ended + NOTE_SECONDS) - first


def _notes(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """By machine. A health event is logged again at each update, and when it is resolved."""
    events: defaultdict[str, dict[object, Entry]] = defaultdict(dict)
    for each in sorted(entries, key=lambda each: each.at):
        key = each.correlation_id or each.at, each.meaning.what
        events[each.resource.lower()].setdefault(key, each)
    return {ref: list(found.values()) for ref, found in events.items()}


def of_note(note: Entry) -> Deed:
    meaning = note.meaning
    trace = Trace("", "", note.at, meaning.what, meaning.actor, meaning.wording, "Resource Health")
    is_halt = meaning.what is Happening.STOPPED and meaning.actor is Actor.GUEST
    return Deed(trace, note.at, keeps_host=is_halt).on(note.resource)


def _aimed(trace: Trace, resource: str) -> Trace:
    return replace(trace, ref=resource.lower(), name=plain(refs.name_of(resource)))
