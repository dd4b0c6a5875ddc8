"""The connections that stay open between commands, one to a machine."""

import asyncio
import logging
import random
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

import asyncssh

from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.ssh import route as routes
from fleetwatch.ssh.bastion import Bastion, sharing_key
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.host_keys import HostKeyChecker, HostKeyStore
from fleetwatch.ssh.login import FIRST_PAUSE, Dial, dial_directly, hang_up, log_in
from fleetwatch.ssh.proxy import ProxyDialer
from fleetwatch.store.database import StoreError

# PART dialer
# Make a connection to a machine: its route, its bastion and its host key.

_MAX_DIALS = 1024  # so that few wait for a handshake, and none for sshd's LoginGraceTime
_MAX_HANDSHAKES = 64  # they share one core, and too many at once all time out


class Dialer:
    def __init__(self, host_keys: HostKeyStore) -> None:
        self.host_keys = host_keys
        self.bastions: dict[Hashable, Bastion] = {}
        self._proxies = ProxyDialer()
        self._dials = asyncio.Semaphore(_MAX_DIALS)
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)

    async def connect(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> tuple[asyncssh.SSHClientConnection, HostKeyChecker]:
        """Raises SshError."""
        async with self._dials:
            route = await asyncio.to_thread(routes.plan_route, endpoint, settings)
            checker = HostKeyChecker(await self.host_keys.host_key(machine_id))
            dial: Dial = self._proxies.dial if route.proxy_command else dial_directly
            if key := sharing_key(route, settings):
                if key not in self.bastions:
                    self.bastions[key] = Bastion(route, settings, self.host_keys)
                dial = self.bastions[key].dial
            connection = await log_in(route, settings, checker, dial, self._handshakes)
        try:
            if checker.pinned is None and checker.offered:
                await self.host_keys.pin_host_key(machine_id, checker.offered)
        except BaseException:
            hang_up(connection)
            raise
        return connection, checker

    def close_bastions(self, *, only_unused: bool = False) -> None:
        for key, bastion in list(self.bastions.items()):
            if not (only_unused and bastion.is_in_use):
                self.bastions.pop(key).close()


# PART kept

_connection_settings = attrgetter(
    *(name for name in SshSettings.model_fields if not name.endswith("_timeout"))
)


class PooledConnection:
    """A connection, from before it is made. Once retired, it ends with its last command."""

    def __init__(self, endpoint: Endpoint, settings: SshSettings) -> None:
        self.way = endpoint, _connection_settings(settings)
        self.connection: asyncssh.SSHClientConnection | None = None
        self.host_key: str | None = None
        self.commands = self.streams = 0
        self.used_at = time.monotonic()
        self.is_retired = False
        self.was_lost = False  # it ended, and not by our choice
        self.making = asyncio.Lock()
        self.failure: SshError | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        self.commands += 1
        try:
            yield
        finally:
            self.commands -= 1
            self.used_at = time.monotonic()
            if self.is_retired:
                self.retire()

    def retire(self, *, lost: bool = False) -> None:
        self.was_lost |= lost and not self.is_retired
        self.is_retired = True
        if not self.commands:
            self.end()

    def end(self) -> None:
        self.is_retired = True
        if self.connection:
            hang_up(self.connection)


class ConnectionPool:
    def __init__(self, dialer: Dialer, room: int, idle: float) -> None:
        self._dialer, self._room, self._idle = dialer, room, idle
        self._links: dict[str, PooledConnection] = {}
        self._open: set[PooledConnection] = set()  # with those that are retired, but still in use
        self._timer: asyncio.TimerHandle | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._warned = False

    def link(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> PooledConnection | None:
        """None if there is no room for another."""
        link = self._links.get(machine_id)
        if link and not link.is_retired and link.way == (endpoint, _connection_settings(settings)):
            return link
        self.forget(machine_id)
        if len(self._links) >= self._room:
            self._warn()
            return None
        link = self._links[machine_id] = PooledConnection(endpoint, settings)
        return link

    async def connect(
        self,
        link: PooledConnection,
        machine_id: str,
        endpoint: Endpoint,
        settings: SshSettings,
        *,
        again: bool = False,
    ) -> asyncssh.SSHClientConnection:
        """Call it while the link is held. Those who wait for one attempt share its failure."""
        async with link.making:
            if link.failure:
                raise link.failure
            if link.connection:
                return link.connection
            try:
                if again:  # connections that were lost together must not return together
                    await asyncio.sleep(random.uniform(0, FIRST_PAUSE))
                self.tidy_later()
                link.connection, checker = await self._dialer.connect(
                    machine_id, endpoint, settings
                )
            except SshError as error:
                link.failure = error
                self._drop(machine_id, link)
                raise
            link.host_key, checker.on_lost = checker.offered, lambda: self._drop(machine_id, link)
            self._open.add(link)
            if link.connection.is_closed():
                self._drop(machine_id, link)
            return link.connection

    def forget(self, machine_id: str) -> None:
        if link := self._links.pop(machine_id, None):
            link.retire()

    async def close(self) -> None:
        for pending in (self._timer, self._tidying):
            if pending:
                pending.cancel()
        self._timer = None
        links = {*self._links.values(), *self._open}
        self._links.clear()
        for link in links:
            link.end()
        for link in links:
            if link.connection:
                await link.connection.wait_closed()

    def tidy_later(self) -> None:
        def begin() -> None:
            self._tidying = asyncio.create_task(self._tidy())

        self._timer = self._timer or asyncio.get_running_loop().call_later(self._idle / 3, begin)

    async def _tidy(self) -> None:
        """Drop what nobody uses, and what another process has unpinned."""
        for machine_id, link in list(self._links.items()):
            if not (link.commands or link.streams) and time.monotonic() > link.used_at + self._idle:
                self._drop(machine_id, link, lost=False)
            elif link.host_key:
                with suppress(StoreError, SshError):
                    pinned = await self._dialer.host_keys.host_key(machine_id)
                    if link.host_key not in (pinned or "").splitlines():
                        self._drop(machine_id, link, lost=False)
        self._dialer.close_bastions(only_unused=True)
        self._timer = None
        if self._links or self._dialer.bastions:
            self.tidy_later()

    def _drop(self, machine_id: str, link: PooledConnection, *, lost: bool = True) -> None:
        link.retire(lost=lost)
        if lost:
            self._open.discard(link)
        if self._links.get(machine_id) is link:
            del self._links[machine_id]

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("fleetwatch").warning(
                "the limit on open files leaves room to keep %s SSH connections, so other "
                "machines get a new one for each probe, and no tripwire; raise `ulimit -Hn`, "
                "or LimitNOFILE in the unit",
                f"{self._room:,}",
            )
