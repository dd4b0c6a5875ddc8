"""A queue's question: should this worker be given work? Only 200 says yes, and only 423 says no."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from fleetwatch.model.machine import Power
from fleetwatch.model.record import Record
from fleetwatch.policy import readiness
from fleetwatch.store.errors import StoreError
from fleetwatch.web import workers
from fleetwatch.web.reader import Reader
from fleetwatch.web.view import Row, View

_PATIENCE = 2.0
_MOST_CANDIDATES = 20
_STALE = "its fleet has not been listed lately, or fleetwatch cannot watch it"
_CATCHING_UP = "watching has only just resumed, and its last probe may be from before"


async def answer(reader: Reader, request: web.Request) -> web.Response:
    worker = request.match_info["worker"]
    try:
        async with asyncio.timeout(_PATIENCE):
            status, document = await _judge(reader, worker, request.query.get("fleet"))
    except (StoreError, TimeoutError) as error:
        reason = str(error) or "the store has not answered in time"
        status, document = 503, {"code": "store", "reason": reason}
    give_work = {200: True, 423: False}.get(status)
    return web.json_response({"worker": worker, "give_work": give_work} | document, status=status)


async def _judge(reader: Reader, worker: str, fleet: str | None) -> tuple[int, dict[str, Any]]:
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
    if record is None or workers.aliases(record.machine).isdisjoint(workers.spellings(worker)):
        if any(each.is_stale for each in view.fleets.values() if fleet in (None, each.name)):
            return 503, {"code": "stale", "reason": "it may be in a fleet whose listing is stale"}
        return 404, {"code": "unknown", "reason": "no machine has that name, id or address"}
    objection = readiness.why_not(record, readiness.Use.QUEUE)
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


def _candidates(view: View, worker: str, fleet: str | None) -> Sequence[Row]:
    for spelling in workers.spellings(worker):
        named = view.listing.by_alias.get(spelling, ())
        if rows := [row for row in named if fleet in (None, row.record.fleet)]:
            # A deleted machine stays listed for a while, beside the heir to its name.
            return [row for row in rows if row.record.machine.power is not Power.GONE] or rows[:1]
    return ()


def _identity(record: Record) -> dict[str, Any]:
    return {"name": record.machine.name, "id": record.machine.id, "fleet": record.fleet}
