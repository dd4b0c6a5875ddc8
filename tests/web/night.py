"""A night of 43 spot workers, played by the real engine on the virtual clock, and ending now."""

import asyncio
import sqlite3
import time
from contextlib import closing
from random import Random
from unittest.mock import patch

from fleetwatch.clouds import load_config
from fleetwatch.model.health import Symptom
from tests.support.fake_world import BAD, HOUR, MINUTE, FakeWorld, VirtualLoop, now

CONFIG = """
listen = "127.0.0.1:0"
interval = "{interval}"

[[fleet]]
name = "tiles"
cloud = "azure"
subscription = "s"
resource_group = "rg"
mode = "repair"
queue = {{ command = "true", counts = "in_flight" }}
"""


def add(world, name, number, **fields):
    vm = world.add(private_address=f"127.1.{number // 250}.{number % 250 + 4}", **fields)
    del world.vms[vm.machine.name]
    vm.set(name=name, id=f"id-{name}")
    vm.booted_at = now() - 2 * HOUR
    world.vms[name] = vm


def play(folder, story, lasting, interval="5m"):
    """Leaves a config and its state in the folder, and returns the config."""
    path = folder / "fleetwatch.toml"
    path.write_text(CONFIG.format(interval=interval))
    config = load_config(path)
    config.state_dir.mkdir()

    async def run():
        world = FakeWorld()
        await story(world, config.fleet[0], now() + lasting)
        with closing(sqlite3.connect(config.state_dir / "state.db")) as copy:
            world.database._connection.backup(copy)
        world.store.close()

    earlier_epoch = patch("tests.support.fake_world.EPOCH", time.time() - lasting)
    with earlier_epoch, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(run())
    return config


async def night(world, fleet, ends_at):
    random = Random(7)
    names = [f"a10-{number:02}" for number in range(1, 44)]
    for number, name in enumerate(names):
        add(world, name, number)
    world.counts = {name: random.randint(2, 4) for name in names}
    world.start_takes, world.stop_takes, world.boot_takes = 150, 120, 45
    whole = ends_at - now()

    async def at(share):
        await asyncio.sleep(ends_at - whole * (1 - share) - now())

    async with world.running_engine(fleet):
        for share, lost, without_capacity in (
            (0.1, 2, 0.03),
            (0.3, 9, 0.1),
            (0.52, 3, 0.02),
            (0.7, 5, 0.06),
        ):
            await at(share)
            world.capacity = False
            for name in [*random.sample(names[:16], lost), "a10-17"]:
                world.evict(name)
                await asyncio.sleep(whole * 0.004 * random.random())
            world.vms["a10-17"].next_gpus = [BAD, BAD] if share == 0.3 else []
            await asyncio.sleep(whole * without_capacity)
            world.capacity = True
        await at(0.8)
        await world.hold("a10-31")
        world.vms["a10-31"].log.append(Symptom("xid.79", "GPU 0 has fallen off the bus (Xid 79)"))
        await world.order("down", "a10-43")
        world.vms["a10-22"].symptoms = (Symptom("host.disk_full", "/mnt is 93% full"),)
        await at(0.93)
        world.capacity = False
        for name in ("a10-08", "a10-35"):
            world.evict(name)
        await asyncio.sleep(ends_at - 16 * MINUTE - now())
        world.vms["a10-26"].gpu = BAD
        world.counts = {name: jobs for name, jobs in world.counts.items() if name != "a10-31"}
        await at(1)
