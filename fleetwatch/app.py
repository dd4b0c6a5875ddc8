"""Wiring: builds a running engine from a config."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path
from random import Random

from fleetwatch import clouds
from fleetwatch.config import source
from fleetwatch.config.load import load
from fleetwatch.config.settings import Config
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.world import World
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.event import Entry
from fleetwatch.notify.logfile import LogFile
from fleetwatch.ssh import route
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Database, StoreError
from fleetwatch.store.store import Store

OnEvents = Callable[[Sequence[Entry]], None]


def read_config(given: Path | None) -> Config:
    route.forget_keys()
    return load(source.find(given), check_key=route.check_key)


@asynccontextmanager
async def running(
    config: Config, on_events: OnEvents, *, daemon: bool = False
) -> AsyncIterator[Engine]:
    with closing(Store(Database.open(config.state_dir))) as store:
        log_file = LogFile(config.event_log, store)
        try:
            await log_file.catch_up()
        except StoreError:
            log_file.nudge()  # it will complain; meanwhile, a start may be owed

        def deliver(entries: Sequence[Entry]) -> None:
            log_file.nudge()
            on_events(entries)

        follower = asyncio.create_task(log_file.follow())
        world = _world(store, deliver, "run" if daemon else "sweep")
        try:
            async with Engine(config.fleet, world, wait_for_leases=daemon) as engine:
                yield engine
        finally:
            follower.cancel()
            await asyncio.wait([follower])
        await log_file.catch_up()


@asynccontextmanager
async def rehearsing(config: Config, on_events: OnEvents) -> AsyncIterator[Engine]:
    """A dry run: the real engine, observing only, on a copy of the store that is thrown away."""
    fleets = [fleet.model_copy(update={"mode": "observe"}) for fleet in config.fleet]
    with closing(Store(Database.in_memory(copy_of=config.state_dir))) as store:
        world = _world(store, on_events, "sweep")
        async with Engine(fleets, world, wait_for_leases=False) as engine:
            yield engine


def _world(store: Store, on_events: OnEvents, command: str) -> World:
    return World(
        store=store,
        connect=clouds.connect,
        prober=SshProber(SshClient(store)),
        now=time.time,
        random=Random(),
        holder=f"fleetwatch {command}, process {os.getpid()} on {socket.gethostname()}",
        on_events=on_events,
    )
