"""The routes, and what every request passes through."""

from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from fleetwatch.config.settings import Config
from fleetwatch.store.errors import StoreError
from fleetwatch.util.log import log
from fleetwatch.web import admission, guards
from fleetwatch.web.api import Api
from fleetwatch.web.metrics import Metrics
from fleetwatch.web.pulse import Pulse
from fleetwatch.web.reader import Reader
from fleetwatch.web.replies import Prepared, Refusal

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Site:
    def __init__(self, config: Config, token: str | None, pulse: Pulse) -> None:
        self.reader, self.token = Reader(config), token
        self._pulse = pulse
        self._metrics = Metrics(self.reader, pulse)
        self._bugs: set[type[Exception]] = set()

    def application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            reply = await self._handle(request, handler)
            reply.headers.update(guards.HEADERS)
            return reply

        api, application = Api(self.reader, self._pulse), web.Application(middlewares=[guarded])
        routes: dict[str, Handler] = {
            "/healthz": self._health,
            "/metrics": self._metrics.scrape,
            "/api/v1/fleets": api.fleets,
            "/api/v1/machines": api.machines,
            "/api/v1/machines/{id:.+}": api.machine,
            "/api/v1/timeline": api.timeline,
            "/api/v1/workers/{worker:.+}": partial(admission.answer, self.reader),
        }
        # Read now, so that no request names a file, and an upgrade cannot mix two versions.
        for file in (files(__package__) / "static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/static/{file.name}"
                routes[path] = partial(_send, Prepared.of(file.read_bytes(), kind))
        application.add_routes(web.get(path, handler) for path, handler in routes.items())
        return application

    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            guards.admit(request, self.token)
            return await handler(request)
        except Refusal as refusal:
            return refusal.reply()
        except StoreError as error:
            return Refusal(503, "store", str(error)).reply()
        except web.HTTPMethodNotAllowed:
            return Refusal(405, "read_only", "Use GET.", {"Allow": "GET, HEAD"}).reply()
        except web.HTTPNotFound:
            return Refusal(404, "no_route", "Try /, /healthz, /metrics or /api/v1/fleets.").reply()
        except Exception as error:
            if type(error) not in self._bugs:
                log.exception("a bug kept a request from being answered")
            self._bugs.add(type(error))
            return Refusal(500, "bug", "fleetwatch has a bug; its log has the details.").reply()

    async def _health(self, _: web.Request) -> web.Response:
        if trouble := self._pulse.trouble:
            return web.json_response({"status": "stuck", "reason": trouble}, status=503)
        if failure := self._pulse.failure:
            return web.json_response({"status": "failing", "reason": failure}, status=503)
        return web.json_response({"status": "ok" if self._pulse.engine else "waiting"})


async def _send(file: Prepared, request: web.Request) -> web.Response:
    return file.reply(request)
