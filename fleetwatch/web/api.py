"""Version 1 of the JSON API. Its fields and statuses are public: add to them, and change none."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from fleetwatch import __version__
from fleetwatch.config.values import parse_duration
from fleetwatch.model.events import timestamp
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.notify.messages import sentence
from fleetwatch.policy import readiness
from fleetwatch.reports.timeline import timelines
from fleetwatch.store.database import StoreError
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import plain
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.replies import HttpError
from fleetwatch.web.view import MachineRow, StoreView, ViewCache, worker_aliases, worker_spellings

# PART api

_HISTORY = 100
_MOST_TIMELINES = 50
_LONGEST_TIMELINE = 31 * 86400


class JsonApi:
    def __init__(self, reader: ViewCache, pulse: Liveness) -> None:
        self._reader, self._pulse = reader, pulse
        self._one_timeline = asyncio.Lock()  # or a crowd of them would keep the workers waiting

    async def fleets(self, _: web.Request) -> web.Response:
        document = (await self._reader.view()).overview()
        stored = document["problems"]
        stored += [
            {
                "fleet": own.fleet,
                "code": own.code,
                "message": own.message,
                "exit_code": own.exit_code,
            }
            for own in self._pulse.problems
            if not any(
                each["fleet"] == own.fleet and own.message in each["message"] for each in stored
            )
        ]
        daemon = {
            "version": __version__,
            "stuck": self._pulse.trouble,
            "failing": self._pulse.failure,
        }
        return web.json_response(document | {"daemon": daemon})

    async def machines(self, request: web.Request) -> web.Response:
        return (await self._reader.view()).listing.document.reply(request)

    async def machine(self, request: web.Request) -> web.Response:
        key = request.match_info["id"]
        row = _row(await self._reader.view(), key)
        entries = await self._reader.store.history.events(
            EventFilter(machine_ids=[key]), last=_HISTORY
        )
        events = [each | {"sentence": sentence(each)} for each in entries]
        return web.json_response(json.loads(row.json) | {"events": events})

    async def timeline(self, request: web.Request) -> web.Response:
        ids, length = _timeline_query(request)
        view = await self._reader.view(hurried=True)
        by_fleet = defaultdict(set)
        for key in ids:
            if key in view.rows:
                by_fleet[view.rows[key].record.fleet].add(key)
        found: list[dict[str, Any]] = []
        async with self._one_timeline:
            store, at = self._reader.store, self._reader.now()
            for name in by_fleet.keys() & view.fleets.keys():
                fleet = view.fleets[name].fleet
                some = await timelines(fleet, store, at, at.wall - length, None, by_fleet[name])
                found += [each.as_json() for each in some]
        since, until = timestamp(at.wall - length), timestamp(at.wall)
        return web.json_response({"since": since, "until": until, "machines": found})


def _row(view: StoreView, key: str) -> MachineRow:
    if key not in view.rows:
        raise HttpError(404, "unknown", f'No fleet has a machine with the id "{plain(key, 200)}".')
    return view.rows[key]


def _timeline_query(request: web.Request) -> tuple[Sequence[str], float]:
    ids: Sequence[str] = request.query.getall("id", [])
    if not 0 < len(ids) <= _MOST_TIMELINES:
        raise HttpError(400, "bad_request", f"Give from 1 to {_MOST_TIMELINES} of id=MACHINE_ID.")
    try:
        length = parse_duration(request.query.get("last", "12h"))
    except ValueError as error:
        raise HttpError(400, "bad_request", f"`last` {error}.") from None
    if length > _LONGEST_TIMELINE:
        raise HttpError(
            400, "bad_request", "`last` may be up to 31d; `fleetwatch report` has more."
        )
    return ids, length


# PART admission
# A queue's question: should this worker be given work? Only 200 says yes, and only 423 says no.

_WORKER_TIMEOUT = 2.0
_MOST_CANDIDATES = 20
_STALE = "its fleet has not been listed lately, or fleetwatch cannot watch it"
_CATCHING_UP = "watching has only just resumed, and its last probe may be from before"


async def answer_worker(reader: ViewCache, request: web.Request) -> web.Response:
    worker = request.match_info["worker"]
    try:
        async with asyncio.timeout(_WORKER_TIMEOUT):
            status, document = await _judge_worker(reader, worker, request.query.get("fleet"))
    except (StoreError, TimeoutError) as error:
        reason = str(error) or "the store has not answered in time"
        status, document = 503, {"code": "store", "reason": reason}
    give_work = {200: True, 423: False}.get(status)
    return web.json_response({"worker": worker, "give_work": give_work} | document, status=status)


async def _judge_worker(
    reader: ViewCache, worker: str, fleet: str | None
) -> tuple[int, dict[str, Any]]:
    view = await reader.view(hurried=True)
    if fleet is not None and fleet not in view.fleets:
        return 400, {"code": "bad_request", "reason": f"the fleets are {', '.join(view.fleets)}"}
    rows = _candidates(view, worker, fleet)
    if len(rows) > 1:
        return 409, {
            "code": "ambiguous",
            "reason": f"{len(rows)} machines go by that; give an id, or add ?fleet=NAME",
            "candidates": [_identity(row.record) for row in rows[:_MOST_CANDIDATES]],
        }
    # The view only finds it. It is judged as it is stored now, so a fault counts at once.
    stored = await reader.store.history.records([row.record.machine.id for row in rows])
    record = next(iter(stored.values()), None)
    if record is None or worker_aliases(record.machine).isdisjoint(worker_spellings(worker)):
        if any(each.is_stale for each in view.fleets.values() if fleet in (None, each.name)):
            return 503, {"code": "stale", "reason": "it may be in a fleet whose listing is stale"}
        return 404, {"code": "unknown", "reason": "no machine has that name, id or address"}
    objection = readiness.why_unfit(record, readiness.Use.QUEUE)
    known = {"code": "fit", "reason": "nothing speaks against it"}
    if objection:
        known = {"code": objection.code, "reason": objection.reason}
    urgency = record.verdict and record.urgency
    document = {"machine": _identity(record) | {"verdict": record.verdict, "urgency": urgency}}
    facts = rows[0].facts
    if facts.stale or (facts.catching_up and not objection):
        reason = _STALE if facts.stale else _CATCHING_UP
        return 503, {"code": "stale", "reason": reason, "last_known": known} | document
    return 423 if objection else 200, known | document


def _candidates(view: StoreView, worker: str, fleet: str | None) -> Sequence[MachineRow]:
    for spelling in worker_spellings(worker):
        named = view.listing.by_alias.get(spelling, ())
        if rows := [row for row in named if fleet in (None, row.record.fleet)]:
            # A deleted machine stays listed for a while, beside the heir to its name.
            return [row for row in rows if row.record.machine.power is not Power.GONE] or rows[:1]
    return ()


def _identity(record: MachineRecord) -> dict[str, Any]:
    return {"name": record.machine.name, "id": record.machine.id, "fleet": record.fleet}
