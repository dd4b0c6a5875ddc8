"""`wait` on the virtual clock."""

import asyncio
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from random import Random

from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.services.wait import Wait
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store
from tests.support.fake_world import HOUR, MINUTE, fleet, in_fake_world


class RecordedProgress:
    def __init__(self):
        self.news = []

    def tell(self, news):
        self.news.append(news)

    def show(self, state, waited, *, in_pipes=True):
        pass


async def wait(world, *, progress=None, interrupted=None, **options):
    tiles = fleet(mode="observe", boot_grace="5m")
    deps = Dependencies(
        world.store, lambda _: world, world, world, world.clock, Random(0), "wait", lambda _: None
    )

    @asynccontextmanager
    async def rehearse(only):
        with closing(Store(Sqlite.in_memory())) as scratch:
            dry = replace(deps, store=scratch, dry_run=True)
            async with Engine([only], dry, wait_for_leases=False) as engine:
                yield engine

    waiting = Wait(tiles, [tiles], deps, rehearse, progress or RecordedProgress(), **options)
    return await waiting.run(interrupted or asyncio.Event())


@in_fake_world
async def test_a_straggler_is_rebooted_after_its_grace_and_then_handed_over(world):
    world.add(5).silent = True
    found = await wait(world, timeout=HOUR, repair=True)
    assert found.exit_code is ExitCode.OK
    assert world.calls == [("reboot", "vm4")]
    assert found.summary.startswith("Ready after 6 min")
    assert len(found.handed_over) == 5


@in_fake_world
async def test_without_repair_it_times_out_and_hands_over_nothing(world):
    world.add(5).silent = True
    found = await wait(world, timeout=20 * MINUTE)
    assert found.exit_code is ExitCode.ATTENTION
    assert found.summary == "Timed out after 20 min: 4 good, of 5 needed."
    assert not found.handed_over
    assert world.calls == []


@in_fake_world
async def test_an_interruption_ends_it_at_once(world):
    world.add(5).silent = True
    interrupted = asyncio.Event()
    asyncio.get_running_loop().call_later(2 * MINUTE, interrupted.set)
    found = await wait(world, timeout=HOUR, interrupted=interrupted)
    assert found.summary == "Interrupted after 2 min: 4 good, of 5 needed."


@in_fake_world
async def test_it_follows_a_daemon_that_holds_the_fleet(world):
    world.add(3)
    progress = RecordedProgress()
    async with world.running_engine(mode="observe"):
        found = await wait(world, timeout=HOUR, repair=True, progress=progress)
    assert found.exit_code is ExitCode.OK
    assert progress.news == ["Following me."]
