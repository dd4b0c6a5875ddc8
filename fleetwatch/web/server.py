"""The server has a thread and a loop of its own.

So no request runs on the engine's loop, and /healthz can answer while that loop is stuck.
"""

import asyncio
import errno
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from aiohttp import web

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import Address, parse_listen, token_for
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.faults import Faults
from fleetwatch.util.tasks import background_tasks
from fleetwatch.web.pulse import Pulse
from fleetwatch.web.site import Site

_LAST_REQUESTS = 0.25  # seconds for them to end in
_CURES = {
    errno.EADDRINUSE: "Stop the program that has that port, perhaps a fleetwatch, or pick another",
    errno.EACCES: "Pick a port above 1023",
}


class Server:
    def __init__(self, site: Site, pulse: Pulse, address: Address) -> None:
        self._site, self._pulse = site, pulse
        self.url = f"http://{address}/"

    def reload(self, config: Config) -> None:
        """Raises ConfigError, and changes nothing, if it cannot serve this config."""
        assert config.listen
        self._site.token = token_for(config.listen, config.token_file)
        self._site.reader.config = config

    @contextmanager
    def watching(self, engine: Engine) -> Iterator[None]:
        self._pulse.engine = engine
        try:
            yield
        finally:
            self._pulse.engine = None


@asynccontextmanager
async def serving(config: Config, pulse: Pulse | None = None) -> AsyncIterator[Server]:
    """Enter it on the engine's loop. It needs no store to begin, and outlasts any engine."""
    assert config.listen
    pulse, address = pulse or Pulse(), parse_listen(config.listen)
    site = Site(config, token_for(config.listen, config.token_file), pulse)
    stop: Future[None] = Future()
    with _bound(address) as listener:
        work = _serve(site, listener, stop)
        thread = threading.Thread(target=asyncio.run, args=[work], name="web", daemon=True)
        thread.start()
        try:
            async with background_tasks() as tasks:
                tasks.create_task(pulse.beat())
                yield Server(site, pulse, Address(address.host, listener.getsockname()[1]))
        finally:
            stop.set_result(None)
            await asyncio.to_thread(thread.join, 1)


async def _serve(site: Site, listener: socket.socket, stop: Future[None]) -> None:
    try:
        await Faults(None).supervise("the web server", partial(_listen, site, listener, stop))
    finally:
        await site.reader.close()


async def _listen(site: Site, listener: socket.socket, stop: Future[None]) -> None:
    # It logs each malformed request as an error, so any client could fill the journal.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(
        site.application(), access_log=None, shutdown_timeout=_LAST_REQUESTS, keepalive_timeout=75
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener.dup()).start()
        await asyncio.wrap_future(stop)
    finally:
        await runner.cleanup()


def _bound(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        cure = _CURES.get(error.errno or 0, "Give an address that this computer has")
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(f'listen = "{address}" cannot be used: {cause}. {cure}.') from None
