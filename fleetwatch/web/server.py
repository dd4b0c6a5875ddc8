"""The HTTP server: its routes, who may ask, and its thread.

It has a thread and a loop of its own. So no request runs on the engine's loop, and /healthz can
answer while that loop is stuck.
"""

import asyncio
import base64
import errno
import hashlib
import hmac
import logging
import re
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib.resources import files

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import ListenAddress, is_loopback, parse_listen, token_for
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.store.database import StoreError
from fleetwatch.util.aio import background_tasks
from fleetwatch.util.log import log
from fleetwatch.web.api import JsonApi
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.metrics import Metrics
from fleetwatch.web.replies import ERROR_STYLE_HASH, EncodedBody, HttpError
from fleetwatch.web.view import ViewCache

_SHUTDOWN_TIMEOUT = 0.25  # seconds for requests in progress to finish
_BIND_HINTS = {
    errno.EADDRINUSE: "Stop the program that has that port, perhaps a fleetwatch, or pick another",
    errno.EACCES: "Pick a port above 1023",
}

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; img-src 'self'; "
        f"style-src 'self' 'sha256-{ERROR_STYLE_HASH}'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "fleetwatch",
}
_HOST_HEADER = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")

_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


class WebServer:
    """The daemon's handle on a server that is running."""

    def __init__(self, routes: "_Routes", liveness: Liveness, address: ListenAddress) -> None:
        self._routes, self._liveness = routes, liveness
        self.url = f"http://{address}/"

    def reload(self, config: Config) -> None:
        """Raises ConfigError, and changes nothing, if it cannot serve this config."""
        assert config.listen
        self._routes.token = token_for(config.listen, config.token_file)
        self._routes.views.config = config

    @contextmanager
    def watching(self, engine: Engine) -> Iterator[None]:
        """Report on this engine's health while the block lasts."""
        self._liveness.engine = engine
        try:
            yield
        finally:
            self._liveness.engine = None


@asynccontextmanager
async def serving(config: Config, liveness: Liveness | None = None) -> AsyncIterator[WebServer]:
    """Run the server. Enter this on the engine's loop. It needs no store, and survives reloads."""
    assert config.listen
    liveness, address = liveness or Liveness(), parse_listen(config.listen)
    routes = _Routes(config, token_for(config.listen, config.token_file), liveness)
    stop: Future[None] = Future()
    with _bind(address) as listener:
        work = _serve(routes, listener, stop)
        thread = threading.Thread(target=asyncio.run, args=[work], name="web", daemon=True)
        thread.start()
        try:
            async with background_tasks() as tasks:
                tasks.create_task(liveness.run())
                yield WebServer(
                    routes, liveness, ListenAddress(address.host, listener.getsockname()[1])
                )
        finally:
            stop.set_result(None)
            await asyncio.to_thread(thread.join, 1)


async def _serve(routes: "_Routes", listener: socket.socket, stop: Future[None]) -> None:
    try:
        await TaskSupervisor(None).supervise(
            "the web server", partial(_listen, routes, listener, stop)
        )
    finally:
        await routes.views.close()


async def _listen(routes: "_Routes", listener: socket.socket, stop: Future[None]) -> None:
    # aiohttp logs each malformed request as an error, so any client could fill the journal.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(
        routes.application(),
        access_log=None,
        shutdown_timeout=_SHUTDOWN_TIMEOUT,
        keepalive_timeout=75,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener.dup()).start()
        await asyncio.wrap_future(stop)
    finally:
        await runner.cleanup()


def _bind(address: ListenAddress) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        hint = _BIND_HINTS.get(error.errno or 0, "Give an address that this computer has")
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(f'listen = "{address}" cannot be used: {cause}. {hint}.') from None


class _Routes:
    """The routes, and the checks, headers and error replies that every request passes through."""

    def __init__(self, config: Config, token: str | None, liveness: Liveness) -> None:
        self.views, self.token = ViewCache(config), token
        self._liveness = liveness
        self._metrics = Metrics(self.views, liveness)
        self._bugs: set[type[Exception]] = set()

    def application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            reply = await self._handle(request, handler)
            reply.headers.update(_SECURITY_HEADERS)
            return reply

        api, application = (
            JsonApi(self.views, self._liveness),
            web.Application(middlewares=[guarded]),
        )
        handlers: dict[str, Handler] = {
            "/healthz": self._health,
            "/metrics": self._metrics.scrape,
            "/api/v1/fleets": api.fleets,
            "/api/v1/machines": api.machines,
            "/api/v1/machines/{id:.+}": api.machine,
            "/api/v1/timeline": api.timeline,
            "/api/v1/workers/{worker:.+}": api.worker,
        }
        # Read the files now, so that no request opens a path, and an upgrade cannot mix versions.
        for file in (files(__package__) / "static").iterdir():
            if kind := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/static/{file.name}"
                handlers[path] = partial(_send, EncodedBody.of(file.read_bytes(), kind))
        application.add_routes(web.get(path, handler) for path, handler in handlers.items())
        return application

    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _authorize(request, self.token)
            return await handler(request)
        except HttpError as error:
            refusal = error
        except StoreError as error:
            refusal = HttpError(503, "store", str(error))
        except web.HTTPMethodNotAllowed:
            refusal = HttpError(405, "read_only", "Use GET.", {"Allow": "GET, HEAD"})
        except web.HTTPNotFound:
            refusal = HttpError(404, "no_route", "Try /, /healthz, /metrics or /api/v1/fleets.")
        except Exception as error:
            if type(error) not in self._bugs:
                log.exception("a bug kept a request from being answered")
            self._bugs.add(type(error))
            refusal = HttpError(500, "bug", "fleetwatch has a bug; its log has the details.")
        return refusal.page() if _is_from_a_visitor(request) else refusal.reply()

    async def _health(self, _: web.Request) -> web.Response:
        if trouble := self._liveness.why_stuck:
            return web.json_response({"status": "stuck", "reason": trouble}, status=503)
        if failure := self._liveness.why_failing:
            return web.json_response({"status": "failing", "reason": failure}, status=503)
        return web.json_response({"status": "ok" if self._liveness.engine else "waiting"})


async def _send(file: EncodedBody, request: web.Request) -> web.Response:
    return file.reply(request)


def _is_from_a_visitor(request: web.Request) -> bool:
    """Some HTTP libraries accept HTML by default, so the paths for programs always get JSON."""
    is_for_programs = request.path.startswith(("/api/", "/healthz", "/metrics"))
    return "text/html" in request.headers.get(hdrs.ACCEPT, "") and not is_for_programs


def _authorize(request: web.Request, token: str | None) -> None:
    """If a token is set, the request must carry it. If not, its Host must be a loopback name."""
    if token is None:
        _check_host(request.headers.get(hdrs.HOST, ""))
    elif not hmac.compare_digest(_digest(_offered_token(request)), _digest(token.encode())):
        raise HttpError(
            401,
            "unauthorized",
            "In a browser, reload and log in with any user name, and the token as the password. "
            "A program sends the header Authorization: Bearer TOKEN. The token is in the "
            "config's token_file, or in FLEETWATCH_TOKEN.",
            {hdrs.WWW_AUTHENTICATE: 'Basic realm="fleetwatch"'},
        )


def _check_host(header: str) -> None:
    """Block DNS rebinding: a site can point its name at 127.0.0.1, but Host still shows it."""
    match = _HOST_HEADER.fullmatch(header.lower())
    if not (match and is_loopback(match[1] or match[2])):
        raise HttpError(
            403,
            "wrong_host",
            "Use localhost or 127.0.0.1 in the URL. To use another name, set token_file.",
        )


def _offered_token(request: web.Request) -> bytes:
    scheme, _, value = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(value).partition(b":")[2].strip()
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    except ValueError:
        return b""


def _digest(secret: bytes) -> bytes:
    """Hash before comparing, so that timing does not reveal the token's length."""
    return hashlib.sha256(secret).digest()
