"""Reads Azure's Resource Health: which running VMs are in trouble, and why others went off.

These reads never fail a listing. A listing waits for them only when a VM has just gone off, and
then only briefly.
"""

import asyncio
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from fleetwatch.clouds.azure.client import ArmClient, Json, list_cost
from fleetwatch.clouds.azure.log_entries import LogEntry, meaning_of_note
from fleetwatch.clouds.calls import LISTING_SECONDS, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import cancel_all
from fleetwatch.util.text import plain

HEALTH_STATUSES = "Microsoft.ResourceHealth/availabilityStatuses"
_REFRESH_SECONDS = 60
_STALE_SECONDS = 300  # an older reading is ignored
_LAG_SECONDS = 600  # for this long after a boot, a status may describe the previous boot
_WAIT_SECONDS = 5
_STOPS_KEPT_SECONDS = 86400  # how long a stop is kept after the list no longer shows it
# These phrases mean that Azure is recovering the VM itself, unless `_GIVEN_UP` also matches.
_RECOVERING = re.compile(
    r"reboot|redeploy|migration|maintenance|host failure|remote disk|resources allocated"
    r"|auto-?recovery|no (additional|further) action"
)
_GIVEN_UP = re.compile(r"preventing us|(couldn.t|could not|unable to) automatically")
# Azure's forecasts of a host's failure, by the words of their titles, summaries and names.
_FAILING_HOST = re.compile(
    r"degraded ?hardware|degradedduetohardware|scheduled ?for ?service ?healing"
    r"|(predicted to|will) fail soon|imminent risk|redeploy deadline"
)
_EXPECTED = ("customer", "user", "preempt")  # a stopped or evicted VM is "unavailable" too
# No warning for these: the right to read Resource Health is optional, and the listing itself
# reports the other two.
_UNREPORTED = (ErrorKind.DENIED, ErrorKind.CREDENTIALS, ErrorKind.NOT_FOUND)
_IMPAIRED = Symptom("cloud.impaired", "Azure's Resource Health calls it unavailable")


@dataclass(slots=True)
class _Reading:
    """The latest read of one group's statuses."""

    # By resource id: what is wrong, and since when.
    symptoms: dict[str, tuple[Symptom, float]] = field(default_factory=dict)
    read_at: float = 0  # wall clock
    asked_at: float = -math.inf  # monotonic
    query: asyncio.Task[None] | None = None


class ResourceHealth:
    """A subscription's availability statuses, read in the background by resource group."""

    def __init__(self, arm: ArmClient, read_warnings: ReadWarnings) -> None:
        self._arm = arm
        self._read_warnings = read_warnings
        self._readings: dict[str | None, _Reading] = {}
        self._down_at: dict[str, float] = {}
        # By resource id: each stop that Resource Health has shown, and when it was last shown.
        self._stops: dict[str, dict[LogEntry, float]] = {}
        self._asked_about: set[str] = set()

    def refresh(self, groups: Iterable[str | None]) -> None:
        for group in groups:
            self._ask(group, unless_since=time.monotonic() - _REFRESH_SECONDS)
        recent = time.time() - _LAG_SECONDS - _STALE_SECONDS
        self._down_at = {ref: at for ref, at in self._down_at.items() if at > recent}

    async def catch_up(self, off: Iterable[Machine], listing_began: float) -> None:
        """If a machine has gone off since the last listing, wait briefly for a fresh reading."""
        scopes = {machine.id: machine.scope for machine in off}
        newly_off = {
            scope for machine_id, scope in scopes.items() if machine_id not in self._asked_about
        }
        self._asked_about = set(scopes)
        groups = {scope if scope in self._readings else None for scope in newly_off}
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                for _ in range(2):  # the first query may be an older one, still under way
                    readings = [self._ask(group, unless_since=listing_began) for group in groups]
                    if queries := [reading.query for reading in readings if reading.query]:
                        await asyncio.wait(queries)

    def stops(self, machine: Machine) -> Iterable[LogEntry]:
        return self._stops.get(machine.ref.lower(), ())

    def note_down(self, machine: Machine) -> None:
        """The VM is off or being acted on, so an earlier status is about an old boot."""
        self._down_at[machine.ref.lower()] = time.time()

    def symptoms(self, machine: Machine) -> tuple[Symptom, ...]:
        if machine.power is not Power.RUNNING:
            return ()
        ref = machine.ref.lower()
        readings = (self._readings.get(group, _Reading()) for group in (machine.scope, None))
        reading = max(readings, key=lambda reading: reading.read_at)
        if ref not in reading.symptoms or reading.read_at < time.time() - _STALE_SECONDS:
            return ()
        (symptom, since), down_at = reading.symptoms[ref], self._down_at.get(ref, -math.inf)
        return (symptom,) if since > down_at or reading.read_at > down_at + _LAG_SECONDS else ()

    async def close(self) -> None:
        await cancel_all(reading.query for reading in self._readings.values() if reading.query)

    def _ask(self, group: str | None, unless_since: float) -> _Reading:
        reading = self._readings.setdefault(group, _Reading())
        if reading.asked_at < unless_since and (reading.query is None or reading.query.done()):
            reading.asked_at = time.monotonic()
            reading.query = asyncio.create_task(self._read(group, reading))
        return reading

    async def _read(self, group: str | None, reading: _Reading) -> None:
        now, url = time.time(), self._arm.url(self._arm.collection(HEALTH_STATUSES, group))
        symptoms = {}
        try:
            async with cloud_timeout(LISTING_SECONDS, "Azure"):
                async for item in self._arm.items(url, list_cost(HEALTH_STATUSES)):
                    ref = item["id"].lower().rpartition("/providers/")[0]
                    status = item["properties"]
                    if symptom := _symptom(status):
                        symptoms[ref] = symptom, _since(status)
                    elif stop := _stop(ref, status):
                        self._stops.setdefault(ref, {})[stop] = now
            reading.symptoms, reading.read_at = symptoms, now
        except CloudError as error:
            if error.failure.kind not in _UNREPORTED:
                self._read_warnings.warn("Azure's Resource Health is left out", error.failure)
        self._stops = {
            ref: kept
            for ref, stops in self._stops.items()
            if (kept := {stop: at for stop, at in stops.items() if at > now - _STOPS_KEPT_SECONDS})
        }


def _symptom(status: Json) -> Symptom | None:
    if _is_impaired(status):
        return _IMPAIRED
    if _FAILING_HOST.search(_words(status, "title", "summary", "detailedStatus", "reasonType")):
        code, message = "cloud.retirement", "Azure expects its host to fail, and advises a redeploy"
    elif status.get("availabilityState") == "Degraded":
        code, message = "cloud.degraded", "Azure's Resource Health calls it degraded"
    else:
        return None
    title, summary = (plain(str(status.get(key) or "")) for key in ("title", "summary"))
    return Symptom(code, message, {"kind": title, "description": summary})  # it has the deadline


def _is_impaired(status: Json) -> bool:
    if status.get("availabilityState") != "Unavailable":
        return False
    why = _words(status, "context", "reasonType", "title")
    description = _words(status, "title", "summary", "detailedStatus")
    is_recovering = _RECOVERING.search(description) and not _GIVEN_UP.search(description)
    return not (is_recovering or any(word in why for word in _EXPECTED))


def _stop(ref: str, status: Json) -> LogEntry | None:
    """The eviction or stop call that a status shows, if any.

    A guest's shutdown is ignored, since it may be only the first sign of either.
    """
    if status.get("availabilityState") == "Available" or not (since := _since(status)):
        return None
    cause = str(status.get("context") or status.get("reasonType"))
    meaning = meaning_of_note(_words(status, "title", "summary"), cause)
    if meaning is None or meaning.actor is Actor.GUEST:
        return None
    is_stop = meaning.what in (CloudEventKind.EVICTED, CloudEventKind.STOPPED)
    return LogEntry(ref, since, meaning, correlation_id="") if is_stop else None


def _words(status: Json, *keys: str) -> str:
    return " ".join(str(status.get(key) or "") for key in keys).lower()


def _since(status: Json) -> float:
    stamp = status.get("occuredTime") or status.get("occurredTime")  # versions spell it both ways
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0
