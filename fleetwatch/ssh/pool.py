"""Opens SSH connections, and keeps one open to each machine between commands."""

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
from fleetwatch.ssh.bastion import Bastion, sharing_key
from fleetwatch.ssh.errors import SshError
from fleetwatch.ssh.host_keys import HostKeyChecker, HostKeyStore, pin_on_first_use
from fleetwatch.ssh.login import FIRST_PAUSE, Dial, dial_directly, hang_up, log_in
from fleetwatch.ssh.proxy import ProxyDialer
from fleetwatch.ssh.route import plan_route
from fleetwatch.store.database import StoreError
from fleetwatch.util.aio import Throttle

_MAX_DIALS = 1024  # keeps the handshake queue short enough for sshd's LoginGraceTime
_MAX_HANDSHAKES = 64  # handshakes share one core, so too many at once would all time out
_LOGINS_AT_ONCE = 4  # begun in one iteration of the event loop, so that they do not run in step
# A change to any of these needs a new connection.
_connection_settings = attrgetter(
    *(name for name in SshSettings.model_fields if not name.endswith("_timeout"))
)


class Dialer:
    """Connects to a machine: plans the route, uses any bastion, and checks the host key."""

    def __init__(self, host_keys: HostKeyStore) -> None:
        self.host_keys = host_keys
        self.bastions: dict[Hashable, Bastion] = {}
        self._proxies = ProxyDialer()
        self._dials = asyncio.Semaphore(_MAX_DIALS)
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)
        self._throttle = Throttle(_LOGINS_AT_ONCE)

    async def connect(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> tuple[asyncssh.SSHClientConnection, HostKeyChecker]:
        """Raises SshError."""
        async with self._dials:
            route = await asyncio.to_thread(plan_route, endpoint, settings)
            checker = HostKeyChecker(await self.host_keys.host_key(machine_id))
            dial: Dial = self._proxies.dial if route.proxy_command else dial_directly
            if key := sharing_key(route, settings):
                if key not in self.bastions:
                    self.bastions[key] = Bastion(route, settings, self.host_keys)
                dial = self.bastions[key].dial
            await self._throttle.enter()
            connection = await log_in(route, settings, checker, dial, self._handshakes)
        try:
            await pin_on_first_use(self.host_keys, machine_id, checker)
        except BaseException:
            hang_up(connection)
            raise
        return connection, checker

    def close_bastions(self, *, only_unused: bool = False) -> None:
        for key, bastion in list(self.bastions.items()):
            if not (only_unused and bastion.is_in_use):
                self.bastions.pop(key).close()


class PooledConnection:
    """A pool entry, perhaps not connected yet. Once retired, it closes after its last command."""

    def __init__(self, endpoint: Endpoint, settings: SshSettings) -> None:
        self.made_with = endpoint, _connection_settings(settings)
        self.connection: asyncssh.SSHClientConnection | None = None
        self.host_key: str | None = None
        self.commands = self.streams = 0
        self.used_at = time.monotonic()
        self.is_retired = False
        self.was_lost = False  # the connection ended without our closing it
        self.connecting = asyncio.Lock()
        self.failure: SshError | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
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
    """One connection to each machine, up to `capacity`. Idle connections are closed."""

    def __init__(self, dialer: Dialer, capacity: int, idle: float) -> None:
        self._dialer, self._capacity, self._idle = dialer, capacity, idle
        self._by_machine: dict[str, PooledConnection] = {}
        self._open: set[PooledConnection] = set()  # includes retired ones that are still in use
        self._timer: asyncio.TimerHandle | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._warned = False

    def get(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings
    ) -> PooledConnection | None:
        """The machine's pool entry, which may not be connected yet. None if the pool is full."""
        pooled = self._by_machine.get(machine_id)
        wanted = endpoint, _connection_settings(settings)
        if pooled and not pooled.is_retired and pooled.made_with == wanted:
            return pooled
        self.forget(machine_id)
        if len(self._by_machine) >= self._capacity:
            self._warn()
            return None
        pooled = self._by_machine[machine_id] = PooledConnection(endpoint, settings)
        return pooled

    async def connect(
        self,
        pooled: PooledConnection,
        machine_id: str,
        endpoint: Endpoint,
        settings: SshSettings,
        *,
        jitter: bool = False,
    ) -> asyncssh.SSHClientConnection:
        """Call this inside `in_use`. If an attempt fails, all its waiters get the same error."""
        async with pooled.connecting:
            if pooled.failure:
                raise pooled.failure
            if pooled.connection:
                return pooled.connection
            try:
                if jitter:  # so that connections lost together do not all reconnect at once
                    await asyncio.sleep(random.uniform(0, FIRST_PAUSE))
                self.tidy_later()
                pooled.connection, checker = await self._dialer.connect(
                    machine_id, endpoint, settings
                )
            except SshError as error:
                pooled.failure = error
                self._drop(machine_id, pooled)
                raise
            pooled.host_key = checker.offered
            checker.on_lost = lambda: self._drop(machine_id, pooled)
            self._open.add(pooled)
            if pooled.connection.is_closed():
                self._drop(machine_id, pooled)
            return pooled.connection

    def forget(self, machine_id: str) -> None:
        if pooled := self._by_machine.pop(machine_id, None):
            pooled.retire()

    async def close(self) -> None:
        for pending in (self._timer, self._tidying):
            if pending:
                pending.cancel()
        self._timer = None
        connections = {*self._by_machine.values(), *self._open}
        self._by_machine.clear()
        for pooled in connections:
            pooled.end()
        for pooled in connections:
            if pooled.connection:
                await pooled.connection.wait_closed()

    def tidy_later(self) -> None:
        def begin() -> None:
            self._tidying = asyncio.create_task(self._tidy())

        self._timer = self._timer or asyncio.get_running_loop().call_later(self._idle / 3, begin)

    async def _tidy(self) -> None:
        """Close idle connections, and those whose host key another process has unpinned."""
        for machine_id, pooled in list(self._by_machine.items()):
            is_busy = pooled.commands or pooled.streams
            if not is_busy and time.monotonic() > pooled.used_at + self._idle:
                self._drop(machine_id, pooled, lost=False)
            elif pooled.host_key:
                with suppress(StoreError, SshError):
                    pinned = await self._dialer.host_keys.host_key(machine_id)
                    if pooled.host_key not in (pinned or "").splitlines():
                        self._drop(machine_id, pooled, lost=False)
        self._dialer.close_bastions(only_unused=True)
        self._timer = None
        if self._by_machine or self._dialer.bastions:
            self.tidy_later()

    def _drop(self, machine_id: str, pooled: PooledConnection, *, lost: bool = True) -> None:
        pooled.retire(lost=lost)
        if lost:
            self._open.discard(pooled)
        if self._by_machine.get(machine_id) is pooled:
            del self._by_machine[machine_id]

    def _warn(self) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("fleetwatch").warning(
                "the limit on open files leaves room to keep %s SSH connections, so other "
                "machines get a new one for each probe, and no tripwire; raise `ulimit -Hn`, "
                "or LimitNOFILE in the unit",
                f"{self._capacity:,}",
            )
