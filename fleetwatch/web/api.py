"""Version 1 of the JSON API. Its fields and statuses are public: add to them, and change none."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from fleetwatch import __version__
from fleetwatch.config.values import parse_duration
from fleetwatch.model.event import timestamp
from fleetwatch.model.text import plain
from fleetwatch.notify.sentences import sentence
from fleetwatch.reports.timeline import timelines
from fleetwatch.store.selection import Selection
from fleetwatch.web.pulse import Pulse
from fleetwatch.web.reader import Reader
from fleetwatch.web.replies import Refusal
from fleetwatch.web.view import Row, View

_HISTORY = 100
_MOST_TIMELINES = 50
_LONGEST_TIMELINE = 31 * 86400


class Api:
    def __init__(self, reader: Reader, pulse: Pulse) -> None:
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
            Selection(machine_ids=[key]), last=_HISTORY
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


def _row(view: View, key: str) -> Row:
    if key not in view.rows:
        raise Refusal(404, "unknown", f'No fleet has a machine with the id "{plain(key, 200)}".')
    return view.rows[key]


def _timeline_query(request: web.Request) -> tuple[Sequence[str], float]:
    ids: Sequence[str] = request.query.getall("id", [])
    if not 0 < len(ids) <= _MOST_TIMELINES:
        raise Refusal(400, "bad_request", f"Give from 1 to {_MOST_TIMELINES} of id=MACHINE_ID.")
    try:
        length = parse_duration(request.query.get("last", "12h"))
    except ValueError as error:
        raise Refusal(400, "bad_request", f"`last` {error}.") from None
    if length > _LONGEST_TIMELINE:
        raise Refusal(400, "bad_request", "`last` may be up to 31d; `fleetwatch report` has more.")
    return ids, length
