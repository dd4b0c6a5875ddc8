"""Version 1 of the JSON API. Its fields and statuses are public: add to them, and change none."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from aiohttp import web

from fleetwatch import __version__
from fleetwatch.config.values import parse_duration
from fleetwatch.model.events import timestamp
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.notify.messages import sentence
from fleetwatch.policy import readiness
from fleetwatch.policy.status import Problem
from fleetwatch.reports.status import problem_json
from fleetwatch.reports.timeline import timelines
from fleetwatch.store.database import StoreError
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import plain
from fleetwatch.web.hardware import gpus_json
from fleetwatch.web.history import MOST_EVENTS, history_json
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.replies import HttpError
from fleetwatch.web.view import MachineRow, StoreView, ViewCache, worker_aliases, worker_spellings

_MOST_TIMELINES = 50
_LONGEST_TIMELINE = 31 * 86400

_WORKER_TIMEOUT = 2.0
_MOST_CANDIDATES = 20


class JsonApi:
    """The handlers under /api/v1."""

    def __init__(self, views: ViewCache, liveness: Liveness) -> None:
        self._views, self._liveness = views, liveness
        self._one_timeline = asyncio.Lock()  # many at once would delay the `worker` route

    async def fleets(self, _: web.Request) -> web.Response:
        view = await self._views.view()
        document = view.overview()
        document["problems"] += map(problem_json, _not_stored(self._liveness.problems, view))
        daemon = {
            "version": __version__,
            "stuck": self._liveness.why_stuck,
            "failing": self._liveness.why_failing,
        }
        return web.json_response(document | {"daemon": daemon})

    async def machines(self, request: web.Request) -> web.Response:
        return (await self._views.view()).index.document.reply(request)

    async def machine(self, request: web.Request) -> web.Response:
        row = _row(await self._views.view(), request.match_info["id"])
        record, queries = row.record, self._views.store.history
        own = EventFilter(machine_ids=[record.machine.id])
        entries = await queries.events(own, last=MOST_EVENTS)
        details = {
            "gpus": gpus_json(record),
            "events": [entry | {"sentence": sentence(entry)} for entry in entries],
            "history": await history_json(record, entries, queries, self._views.now()),
        }
        return web.json_response(json.loads(row.json) | details)

    async def timeline(self, request: web.Request) -> web.Response:
        ids, length = _timeline_query(request)
        view = await self._views.view(hurried=True)
        by_fleet = defaultdict(set)
        for machine_id in ids:
            if machine_id in view.rows:
                by_fleet[view.rows[machine_id].record.fleet].add(machine_id)
        found: list[dict[str, Any]] = []
        async with self._one_timeline:
            store, at = self._views.store, self._views.now()
            for name in by_fleet.keys() & view.fleets.keys():
                fleet = view.fleets[name].fleet
                some = await timelines(fleet, store, at, at.wall - length, None, by_fleet[name])
                found += [timeline.as_json() for timeline in some]
        since, until = timestamp(at.wall - length), timestamp(at.wall)
        return web.json_response({"since": since, "until": until, "machines": found})

    async def worker(self, request: web.Request) -> web.Response:
        """Should a queue give this worker work? Only 200 says yes, and only 423 says no."""
        worker, fleet = request.match_info["worker"], request.query.get("fleet")
        try:
            async with asyncio.timeout(_WORKER_TIMEOUT):
                status, document = await _judge_worker(self._views, worker, fleet)
        except (StoreError, TimeoutError) as error:
            reason = str(error) or "the store has not answered in time"
            status, document = 503, {"code": "store", "reason": reason}
        answer = {"worker": worker, "give_work": {200: True, 423: False}.get(status)}
        return web.json_response(answer | document, status=status)


def _not_stored(problems: Sequence[Problem], view: StoreView) -> Iterator[Problem]:
    """Those of the engine's problems that the store does not show already."""
    shown = {(problem.fleet, problem.message) for problem in view.snapshot.problems}
    # The engine reports a failed listing with only the cloud's message, while `status` adds to it.
    shown |= {
        (fleet.name, fleet.state.failure.message)
        for fleet in view.snapshot.fleets
        if fleet.state.failure
    }
    return (problem for problem in problems if (problem.fleet, problem.message) not in shown)


def _row(view: StoreView, wanted: str) -> MachineRow:
    """The machine with that id, or else the only one with that name or address."""
    rows = [view.rows[wanted]] if wanted in view.rows else _candidates(view, wanted, None)
    quoted = f'"{plain(wanted, 200)}"'
    if not rows:
        raise HttpError(404, "unknown", f"No machine has the name, id or address {quoted}.")
    if len(rows) > 1:
        raise HttpError(409, "ambiguous", f"{len(rows)} machines match {quoted}. Give an id.")
    return rows[0]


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


async def _judge_worker(
    views: ViewCache, worker: str, fleet: str | None
) -> tuple[int, dict[str, Any]]:
    view = await views.view(hurried=True)
    if fleet is not None and fleet not in view.fleets:
        return 400, {"code": "bad_request", "reason": f"the fleets are {', '.join(view.fleets)}"}
    rows = _candidates(view, worker, fleet)
    if len(rows) > 1:
        return 409, {
            "code": "ambiguous",
            "reason": f"{len(rows)} machines match; give an id, or add ?fleet=NAME",
            "candidates": [_identity(row.record) for row in rows[:_MOST_CANDIDATES]],
        }
    # The cached view only finds the machine. Judge its current record, so a fault counts at once.
    stored = await views.store.history.records([row.record.machine.id for row in rows])
    record = next(iter(stored.values()), None)
    if record is None or worker_aliases(record.machine).isdisjoint(worker_spellings(worker)):
        if any(status.is_stale for status in view.fleets.values() if fleet in (None, status.name)):
            return 503, {"code": "stale", "reason": "it may be in a fleet whose listing is stale"}
        return 404, {"code": "unknown", "reason": "no machine has that name, id or address"}
    unfit = readiness.why_unfit(record, readiness.Use.QUEUE)
    known = {"code": "fit", "reason": "nothing is known to be wrong with it"}
    if unfit:
        known = {"code": unfit.code, "reason": unfit.reason}
    urgency = record.verdict and record.urgency
    document = {"machine": _identity(record) | {"verdict": record.verdict, "urgency": urgency}}
    if reason := rows[0].facts.why_not_known(unfit):
        return 503, {"code": "stale", "reason": reason, "last_known": known} | document
    return 423 if unfit else 200, known | document


def _candidates(view: StoreView, worker: str, fleet: str | None) -> Sequence[MachineRow]:
    for spelling in worker_spellings(worker):
        named = view.index.by_alias.get(spelling, ())
        if rows := [row for row in named if fleet in (None, row.record.fleet)]:
            # A deleted machine stays listed for a while, beside the one that took its name.
            return [row for row in rows if row.record.machine.power is not Power.GONE] or rows[:1]
    return ()


def _identity(record: MachineRecord) -> dict[str, Any]:
    return {"name": record.machine.name, "id": record.machine.id, "fleet": record.fleet}
