"""A machine whose fabric manager is late, or does not come up at all."""

import math
from asyncio import sleep
from dataclasses import replace

from fleetwatch.model.health import FabricManager, Symptom
from tests.support.fake_world import MINUTE, FakeWorld, in_world

MISMATCH = Symptom("driver.mismatch", "NVIDIA's libraries do not match the loaded driver")


class SwitchedWorld(FakeWorld):
    """In every boot after the first, the fabric manager is absent until `up_after` seconds."""

    up_after = math.inf

    async def probe(self, record, fleet):
        result = await super().probe(record, fleet)
        is_up = result.boot_id in (None, "boot-1") or result.uptime >= self.up_after
        return result if is_up else replace(result, fabric_manager=FabricManager.DEAD)


@in_world(SwitchedWorld)
async def test_a_reboot_that_breaks_the_fabric_manager_is_no_success(world):
    world.add().symptoms = (MISMATCH,)
    async with world.running_engine():
        await sleep(120 * MINUTE)
    assert "fabric manager is not running" in world.events_named("repair.failed")[0]["reason"]
    assert not world.events_named("repair.succeeded")


@in_world(SwitchedWorld)
async def test_a_fabric_manager_that_is_only_slow_to_start_gets_no_second_reboot(world):
    world.up_after = 8 * MINUTE
    world.add().symptoms = (MISMATCH,)
    async with world.running_engine():
        await sleep(60 * MINUTE)
    assert world.calls == [("reboot", "vm0")]
    assert world.events_named("repair.succeeded")
