"""The serial console of a boot that offers no SSH."""

from asyncio import sleep

import pytest

from fleetwatch.clouds.protocol import cloud_error
from fleetwatch.model.cloud_calls import ErrorKind
from tests.support.fake_world import HOUR, MINUTE, in_fake_world

PANIC = "Kernel panic - not syncing"


def give_consoles(world, takes=1, error=None):
    reads = []

    async def console(machine):
        reads.append(machine.name)
        await sleep(takes)
        if error:
            raise error
        return f"Booting\r\n{PANIC}\r\n"

    world.console = console
    world.add().silent_boots = 1
    world.add(4)
    return reads


@in_fake_world
async def test_the_reboot_of_a_silent_boot_has_its_console_in_the_evidence(world):
    reads = give_consoles(world)
    async with world.running_engine():
        world.evict("vm0")
        world.evict("vm1")
        await sleep(HOUR)
    [logged] = world.events_named("machine.console")
    [reboot] = [
        plan for plan in world.events_named("action.planned") if plan["code"] == "ssh.never_up"
    ]
    assert logged["evidence"]["console"] == reboot["evidence"]["console"] == f"Booting\n{PANIC}"
    assert reads == ["vm0"]


@pytest.mark.parametrize(
    "reading", [{"takes": HOUR}, {"error": cloud_error(ErrorKind.DENIED, "Denied", "no")}]
)
@in_fake_world
async def test_a_slow_or_refused_read_delays_no_reboot(world, reading):
    reads = give_consoles(world, **reading)
    async with world.running_engine():
        world.evict("vm0")
        await sleep(8 * MINUTE)
    assert world.called("reboot") == reads == ["vm0"]
    assert world.events_named("machine.console") == []
