"""Keep one machine's tripwire set. It only hastens a probe or a look: polling finds the same."""

import asyncio
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from fleetwatch.config.settings import Fleet
from fleetwatch.engine import pace
from fleetwatch.engine.senses import Senses
from fleetwatch.engine.world import Tripwire, World, monotonic, wait_for
from fleetwatch.model.machine import Power
from fleetwatch.model.report import Unfollowed
from fleetwatch.util.backoff import backoff

_LOOKS_AFTER_A_DROP = (0, 1, 1, 2, 4, 8, 15)  # pauses: a guest dies before its cloud says so
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15 * 60
_GLANCE = 10
_LASTED = 60  # a tripwire that held this long was no failure
_VIGIL = 5  # between looks at a machine that its cloud will start: less than any boot takes
_VIGILS_AT_ONCE = 8  # in one account; the next listing finds the others

_vigils: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


class Sentry:
    def __init__(
        self,
        senses: Senses,
        fleet: Fleet,
        world: World,
        wake: Callable[[], None],
        relist: Callable[[], None],
        looks: asyncio.Semaphore,
    ) -> None:
        self._senses, self._fleet, self._world = senses, fleet, world
        self._wake, self._relist, self._looks = wake, relist, looks
        account = asyncio.get_running_loop(), fleet.account
        self._vigils = _vigils.setdefault(account, asyncio.Semaphore(_VIGILS_AT_ONCE))

    async def run(self, tripwire: Tripwire) -> None:
        senses, doublings, boot_id = self._senses, 0, None
        while True:
            await self._until_answered()
            if senses.record.boot_id != boot_id:
                doublings, boot_id = 0, senses.record.boot_id
            began = monotonic()
            # A probe once it is armed finds the lines that came before.
            ending = await tripwire.follow(senses.record, self._fleet, self._trip, self._trip)
            senses.answered.clear()
            if ending is Unfollowed.DROPPED:
                await self._look_into_drop()
            doublings = 0 if monotonic() > began + _LASTED else doublings + 1
            pause = backoff(doublings, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
            rest_until = monotonic() + pause * (1 - self._world.random.random() / 2)
            await self._until_answered()
            # A new boot deserves a new try at once.
            while monotonic() < rest_until and senses.record.boot_id == boot_id:
                await asyncio.sleep(min(rest_until - monotonic(), _GLANCE))

    async def _until_answered(self) -> None:
        senses = self._senses
        while not senses.answered.is_set():
            if self._vigils.locked() or not pace.awaits_its_cloud(senses.record):
                await wait_for(senses.answered, _VIGIL)
                continue
            async with self._vigils:
                await senses.look()
                if not pace.awaits_its_cloud(senses.record):
                    self._wake()
                await wait_for(senses.answered, _VIGIL)

    def _trip(self) -> None:
        self._senses.outdate(guest_only=True)
        self._wake()

    async def _look_into_drop(self) -> None:
        senses = self._senses
        self._trip()
        for pause in _LOOKS_AFTER_A_DROP:
            await wait_for(senses.answered, pause)
            if senses.answered.is_set() or senses.record.repair or senses.record.outage:
                return
            if self._looks.locked():
                self._relist()  # one listing is cheaper than a look at each of many
                continue
            async with self._looks:
                await senses.look()
            power = senses.record.machine.power
            if power is not Power.RUNNING:
                self._wake()
            if power not in (Power.RUNNING, Power.STOPPING):
                self._relist()  # only a listing tells whether it went off alone
                return
