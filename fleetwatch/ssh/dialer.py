"""Make a connection to a machine: its route, its bastion and its host key."""

import asyncio
from collections.abc import Hashable

import asyncssh

from fleetwatch.config.settings import Ssh
from fleetwatch.config.values import Endpoint
from fleetwatch.ssh import route as routes
from fleetwatch.ssh.bastion import Bastion, sharing_key
from fleetwatch.ssh.host_keys import Checker, HostKeys
from fleetwatch.ssh.login import Dial, directly, hang_up, log_in
from fleetwatch.ssh.proxy import Proxies

_MAX_DIALS = 1024  # so that few wait for a handshake, and none for sshd's LoginGraceTime
_MAX_HANDSHAKES = 64  # they share one core, and too many at once all time out


class Dialer:
    def __init__(self, host_keys: HostKeys) -> None:
        self.host_keys = host_keys
        self.bastions: dict[Hashable, Bastion] = {}
        self._proxies = Proxies()
        self._dials = asyncio.Semaphore(_MAX_DIALS)
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)

    async def connect(
        self, machine_id: str, endpoint: Endpoint, settings: Ssh
    ) -> tuple[asyncssh.SSHClientConnection, Checker]:
        """Raises SshError."""
        async with self._dials:
            route = await asyncio.to_thread(routes.plan, endpoint, settings)
            checker = Checker(await self.host_keys.host_key(machine_id))
            dial: Dial = self._proxies.dial if route.proxy_command else directly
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
