"""`wait` on the virtual clock."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from random import Random

from fleetwatch.engine.engine import Engine
from fleetwatch.engine.world import World
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services.wait.wait import Wait
from fleetwatch.store.sqlite import Database
from fleetwatch.store.store import Store
from tests.support.virtual import HOUR, MINUTE, fleet, virtual


class RecordedProgress:
    def __init__(self):
        self.news = []

    def tell(self, news):
        self.news.append(news)

    def show(self, state, waited, *, in_pipes=True):
        pass


async def wait(sky, *, progress=None, interrupted=None, **options):
    tiles = fleet(mode="observe", boot_grace="5m")
    world = World(sky.store, lambda _: sky, sky, sky, sky.clock, Random(0), "wait", lambda _: None)

    @asynccontextmanager
    async def rehearse(only):
        with closing(Store(Database.in_memory())) as scratch:
            dry = replace(world, store=scratch, dry_run=True)
            async with Engine([only], dry, wait_for_leases=False) as engine:
                yield engine

    waiting = Wait(tiles, [tiles], world, rehearse, progress or RecordedProgress(), **options)
    return await waiting.run(interrupted or asyncio.Event())


@virtual
async def test_a_straggler_is_rebooted_after_its_grace_and_then_handed_over(sky):
    sky.add(5).silent = True
    found = await wait(sky, timeout=HOUR, repair=True)
    assert found.exit_code is ExitCode.OK
    assert sky.calls == [("reboot", "vm4")]
    assert found.summary.startswith("Ready after 6 min")
    assert len(found.handed_over) == 5


@virtual
async def test_without_repair_it_times_out_and_hands_over_nothing(sky):
    sky.add(5).silent = True
    found = await wait(sky, timeout=20 * MINUTE)
    assert found.exit_code is ExitCode.ATTENTION
    assert found.summary == "Timed out after 20 min: 4 good, of 5 needed."
    assert not found.handed_over
    assert sky.calls == []


@virtual
async def test_an_interruption_ends_it_at_once(sky):
    sky.add(5).silent = True
    interrupted = asyncio.Event()
    asyncio.get_running_loop().call_later(2 * MINUTE, interrupted.set)
    found = await wait(sky, timeout=HOUR, interrupted=interrupted)
    assert found.summary == "Interrupted after 2 min: 4 good, of 5 needed."


@virtual
async def test_it_follows_a_daemon_that_holds_the_fleet(sky):
    sky.add(3)
    progress = RecordedProgress()
    async with sky.watched(mode="observe"):
        found = await wait(sky, timeout=HOUR, repair=True, progress=progress)
    assert found.exit_code is ExitCode.OK
    assert progress.news == ["Following me."]
