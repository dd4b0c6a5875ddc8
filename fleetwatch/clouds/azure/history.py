"""What the Activity Log's entries add up to for each VM."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from datetime import datetime

from fleetwatch.clouds.azure.arm import Json
from fleetwatch.model.machine import StopCause, StopRecord
from fleetwatch.model.text import plain

# By a fragment of the operation's name. Those with no cause wipe the slate.
_OPERATIONS: dict[str, tuple[StopCause | None, str]] = {
    "evictspotvm": (StopCause.EVICTED, "evicted by Azure"),
    "/virtualmachines/simulateeviction/": (StopCause.EVICTED, "evicted as a test by {caller}"),
    "/virtualmachines/deallocate/": (StopCause.REQUESTED, "deallocated by {caller}"),
    "/virtualmachines/poweroff/": (StopCause.REQUESTED, "powered off by {caller}"),
    "/virtualmachines/start/": (None, ""),
    "/virtualmachines/delete": (None, ""),  # the name may come back as another VM
}
_FAILED = ("failed", "canceled", "cancelled")


@dataclass(frozen=True, slots=True)
class _Entry:
    at: float
    status: str
    call: str  # the several entries of one call share it
    stop: StopRecord | None


class PowerHistory:
    def __init__(self) -> None:
        self._entries: dict[str, list[_Entry]] = {}  # by resource id, oldest first

    async def extend(self, events: AsyncIterable[Json]) -> None:
        """Take in a whole query or none of it. Entries may be late, repeated, and in any order."""
        news: dict[str, set[_Entry]] = {}
        async for event in events:
            if entry := _parse(event):
                news.setdefault(event["resourceId"].lower(), set()).add(entry)
        for ref, entries in news.items():
            entries.update(self._entries.get(ref, ()))
            # Nothing that came before the last completed call matters any more.
            settled = max((each.at for each in entries if each.status == "succeeded"), default=0)
            kept = (each for each in entries if each.at >= settled)
            self._entries[ref] = sorted(kept, key=lambda each: each.at)

    def last_stop(self, ref: str) -> StopRecord | None:
        entries = self._entries.get(ref.lower(), [])
        failed_at = {each.call: each.at for each in entries if each.status in _FAILED}
        for entry in reversed(entries):
            if entry.status == "succeeded":
                return entry.stop
            if entry.stop and _under_way(entry) and failed_at.get(entry.call, 0) < entry.at:
                return entry.stop
        return None


def _under_way(entry: _Entry) -> bool:
    # A person's call is "started" even if it is then refused. Nothing refuses an eviction.
    evicted = entry.stop is not None and entry.stop.cause is StopCause.EVICTED
    return evicted or entry.status == "accepted"


def _parse(event: Json) -> _Entry | None:
    operation = _value(event, "operationName")
    fragment = next((each for each in _OPERATIONS if each in operation), None)
    if fragment is None or not event.get("resourceId"):
        return None
    cause, wording = _OPERATIONS[fragment]
    at = datetime.fromisoformat(event["eventTimestamp"]).timestamp()
    detail = plain(wording.format(caller=event.get("caller") or "an unnamed caller"))
    return _Entry(
        at=at,
        status=_value(event, "status"),
        call=event.get("correlationId") or operation,
        stop=StopRecord(cause, detail, at) if cause else None,
    )


def _value(event: Json, key: str) -> str:
    return str((event.get(key) or {}).get("value") or "").lower()
