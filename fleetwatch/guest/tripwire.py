"""Hold one quiet channel to a guest, and say when its logs call for a probe."""

import asyncio
import math
from collections.abc import Callable

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import Endpoint
from fleetwatch.guest import tripwire_script
from fleetwatch.model.report import Unfollowed
from fleetwatch.ssh.channel import Shell
from fleetwatch.ssh.client import NoRoom, SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.backoff import backoff
from fleetwatch.util.tasks import background_tasks

_HEARTBEAT, _PATIENCE = 60, 200
_BETWEEN_READS = 0.1
_FIRST_PAUSE = 1.0
_ARMED, _TRIPPED = tripwire_script.ARMED.encode(), tripwire_script.TRIPPED.encode()


async def follow(
    client: SshClient,
    machine_id: str,
    endpoint: Endpoint,
    fleet: Fleet,
    on_trip: Callable[[], object],
    on_armed: Callable[[], object],
) -> Unfollowed:
    if not (fleet.kernel_log or fleet.logs or fleet.log_units):
        return Unfollowed.UNAVAILABLE
    try:
        async with client.stream(machine_id, endpoint, fleet.ssh) as (shell, link):
            shell.write(tripwire_script.build(fleet, _PATIENCE))
            damper = Damper(on_trip, fleet.interval, fleet.ssh.probe_timeout)
            try:
                async with background_tasks() as tasks:
                    tasks.create_task(_beat(shell))
                    was_armed = await _listen(shell, damper.trip, on_armed)
            finally:
                damper.cancel()
            if link.was_lost:
                return Unfollowed.DROPPED
            return Unfollowed.ENDED if was_armed or link.is_retired else Unfollowed.UNAVAILABLE
    except NoRoom:
        return Unfollowed.UNAVAILABLE
    except SshError as error:
        return Unfollowed.DROPPED if error.code == "ssh.unreachable" else Unfollowed.ENDED


async def _listen(shell: Shell, trip: Callable[[], None], on_armed: Callable[[], object]) -> bool:
    is_armed, unfinished = False, b""
    while data := await shell.read():
        lines, _, unfinished = (unfinished[-len(_TRIPPED) :] + data).rpartition(b"\n")
        if not is_armed and _ARMED in lines:
            is_armed = True
            on_armed()
        if _TRIPPED in lines:
            trip()
        await asyncio.sleep(_BETWEEN_READS)  # whatever a guest sends, it gets a window at a time
    return is_armed


async def _beat(shell: Shell) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT)
        shell.write("\n")


class Damper:
    """Passes a trip on at once. While they keep coming, it joins them over ever longer pauses.

    A trip within `echo` seconds of the last one passed on may come from the probe that it caused.
    """

    def __init__(self, on_trip: Callable[[], object], longest: float, echo: float) -> None:
        self._on_trip, self._longest = on_trip, max(longest, _FIRST_PAUSE)
        self._echo = echo
        self._pauses = 0  # in a row
        self._heard_at, self._passed_at = -math.inf, -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def trip(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        if self._timer is None:
            is_fresh = (
                now - self._heard_at > 3 * _FIRST_PAUSE and now - self._passed_at > self._echo
            )
            if is_fresh:
                pause, self._pauses = 0.0, 0
            else:
                pause = backoff(self._pauses, first=_FIRST_PAUSE, longest=self._longest)
                self._pauses += 1
            self._timer = loop.call_at(max(now, self._passed_at + pause), self._pass)
        self._heard_at = now

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _pass(self) -> None:
        self._timer, self._passed_at = None, asyncio.get_running_loop().time()
        self._on_trip()
