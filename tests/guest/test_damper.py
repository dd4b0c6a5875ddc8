import asyncio

from fleetwatch.guest.tripwire import Debouncer
from tests.support.fake_world import VirtualLoop

INTERVAL = 30


def on_the_virtual_clock(story):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(story())


def test_probes_that_trip_it_themselves_back_off_to_the_interval():
    async def story():
        loop, probes = asyncio.get_running_loop(), []

        def probe():
            probes.append(loop.time())
            loop.call_later(4, damper.trip)

        damper = Debouncer(probe, INTERVAL, echo=30)
        damper.trip()
        await asyncio.sleep(600)
        return probes

    assert len([at for at in on_the_virtual_clock(story) if at > 60]) <= 540 / INTERVAL + 1


def test_a_trip_after_a_quiet_spell_is_passed_on_at_once():
    async def story():
        loop, probes = asyncio.get_running_loop(), []
        damper = Debouncer(lambda: probes.append(loop.time()), 3600, echo=30)
        for pause in [1] * 20 + [120]:
            await asyncio.sleep(pause)
            damper.trip()
        tripped_at = loop.time()
        await asyncio.sleep(1)
        return probes[-1] - tripped_at

    assert 0 <= on_the_virtual_clock(story) < 0.1
