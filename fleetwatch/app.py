"""Wiring: builds a running engine from a config."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from random import Random

from fleetwatch import clouds
from fleetwatch.commands import UserCommands
from fleetwatch.config import source
from fleetwatch.config.settings import Config
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.fenced import FencedCommands, FencedSshClient
from fleetwatch.engine.mail import last_post
from fleetwatch.engine.mail.office import Office
from fleetwatch.engine.outcome import Outcome
from fleetwatch.engine.world import World
from fleetwatch.guest.prober import SshProber
from fleetwatch.model import frozen_wording
from fleetwatch.model.alarm import Alarm, Cause
from fleetwatch.model.event import Entry, timestamp
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.moment import Moment
from fleetwatch.model.text import span
from fleetwatch.notify import channels
from fleetwatch.notify.heartbeat import Heartbeat
from fleetwatch.notify.logfile import LogFile
from fleetwatch.policy import cards
from fleetwatch.policy.problems import Problem
from fleetwatch.shell.runner import Runner
from fleetwatch.ssh import route
from fleetwatch.store import logs, opening
from fleetwatch.store.errors import StoreError
from fleetwatch.store.store import LeaseLost, Store
from fleetwatch.util.log import log
from fleetwatch.util.tasks import background_tasks

OnEvents = Callable[[Sequence[Entry]], None]

_TIDY_EVERY = 60
_PUBLISH_EVERY = 0.5


@dataclass(frozen=True, slots=True)
class State:
    store: Store
    clock: Callable[[], Moment]
    log_file: LogFile
    runner: Runner
    faults: Faults = field(default_factory=lambda: Faults(None))

    def alarms(self) -> list[Alarm]:
        problems = {Cause.STORE: self.store.problem, Cause.LOG: self.log_file.problem}
        alarms = [Alarm(None, cause, message) for cause, message in problems.items() if message]
        return [*self.faults.alarms(), *alarms]


def read_config(given: Path | None) -> Config:
    route.forget_keys()
    return clouds.load_config(source.find(given), check_key=route.check_key)


@asynccontextmanager
async def opened(
    config: Config, *, create: bool = True, check: bool = True
) -> AsyncIterator[State]:
    """The store. With SQLite its log file is kept up to date too.

    With PostgreSQL only `run` and `sweep` keep one, so no other command needs a folder to write in.
    """
    database = await opening.open_database(config, create=create, check=check)
    with (
        closing(Store(database)) as store,
        closing(LogFile(config.event_log, store, logs.name_for(config))) as log_file,
    ):
        state = State(store, await database.clock(), log_file, _runner(config))
        async with AsyncExitStack() as stack:
            if config.store is None:
                await stack.enter_async_context(_logging(state))
            yield state


@asynccontextmanager
async def running(
    config: Config, on_events: OnEvents, *, daemon: bool = False
) -> AsyncIterator[Engine]:
    async with opened(config) as state, AsyncExitStack() as stack:
        supervise = state.faults.supervise
        if config.store:
            await stack.enter_async_context(_logging(state))
        tasks = await stack.enter_async_context(background_tasks())
        if config.store:
            tasks.create_task(supervise("following other replicas", state.log_file.heed_others))
        tasks.create_task(supervise("pruning history", partial(_tidy, config, state)))
        world = world_for(state, on_events, "run" if daemon else "sweep", stays=daemon)
        names, since = [fleet.name for fleet in config.fleet], await state.store.last_seq()
        office = Office(channels.configured(config), names, since, stays=daemon)
        engine = Engine(
            config.fleet,
            world,
            wait_for_leases=daemon,
            is_replica=daemon,
            other_alarms=state.alarms,
            office=office,
        )
        async with engine:
            publish = partial(_publish_alarms, config, state, engine)
            tasks.create_task(supervise("publishing alarms", publish))
            if daemon:
                beat = partial(office.beat, Heartbeat(config), world, lambda: engine.is_turning)
                tasks.create_task(supervise("the heartbeat", beat))
            yield engine


async def sign_off(config: Config, outcome: Outcome) -> list[Problem]:
    """A sweep's notifications and heartbeat, once its engine has stopped."""
    if not (config.notify or Heartbeat(config).url):
        return []
    busy = {problem.fleet for problem in outcome.problems if problem.exit_code is ExitCode.BUSY}
    fleets = [fleet.name for fleet in config.fleet if fleet.name not in busy]
    ping = outcome.exit_code is not ExitCode.UNREACHABLE
    async with opened(config, check=False) as state:
        return await last_post.sign_off(
            config, fleets, state.store, state.clock, _holder("sweep"), ping=ping
        )


@asynccontextmanager
async def rehearsing(config: Config, on_events: OnEvents) -> AsyncIterator[Engine]:
    """A dry run: the real engine, observing only, on a copy of the store that is thrown away."""
    fleets = [
        each.model_copy(update={"mode": "observe", "on_event": None}) for each in config.fleet
    ]
    database, clock = await opening.scratch_copy(config)
    with closing(Store(database)) as store:
        state = State(store, clock, LogFile(config.event_log, store), _runner(config))
        world = replace(world_for(state, on_events, "sweep"), dry_run=True, runner=None)
        async with Engine(fleets, world, wait_for_leases=False) as engine:
            yield engine


def world_for(state: State, on_events: OnEvents, command: str, *, stays: bool = False) -> World:
    def deliver(entries: Sequence[Entry]) -> None:
        state.log_file.nudge()
        on_events(entries)

    client = FencedSshClient(state.store)
    prober, runner = SshProber(client), state.runner
    return World(
        store=state.store,
        connect=lambda fleet: clouds.connect(fleet, runner),
        prober=prober,
        tripwire=prober if stays else None,
        commands=FencedCommands(UserCommands(client, runner)),
        clock=state.clock,
        random=Random(),
        holder=_holder(command),
        on_events=deliver,
        runner=runner,
    )


def _runner(config: Config) -> Runner:
    return Runner(config.state_dir / "commands")


def _holder(command: str) -> str:
    return frozen_wording.holder_name(command, os.getpid(), socket.gethostname())


@asynccontextmanager
async def _logging(state: State) -> AsyncIterator[None]:
    """Only at the end is a stuck log an error."""
    log_file = state.log_file
    with suppress(StoreError):  # it will complain; meanwhile, a start may be owed
        await log_file.catch_up()
    async with background_tasks() as tasks:
        tasks.create_task(state.faults.supervise("writing the event log", log_file.follow))
        yield
    await log_file.catch_up()


async def _publish_alarms(config: Config, state: State, engine: Engine) -> None:
    while True:
        state.store.leases.publish(engine.alarms())
        if config.store:
            with suppress(StoreError, LeaseLost):  # the fleets meet the same error, and report it
                await engine.file_alarms()
        await asyncio.sleep(_PUBLISH_EVERY)


async def _tidy(config: Config, state: State) -> None:
    skew = state.clock().skew
    while True:
        at = state.clock()
        if abs(at.skew - skew) > 60:
            log.warning("the clock has jumped by %s; no deadline has", span(abs(at.skew - skew)))
        skew = at.skew
        with suppress(StoreError):  # the fleets meet the same error, and report it
            await state.store.prune(
                at.steady - config.keep_history, at.steady - cards.REMEMBERED_FOR
            )
            await state.log_file.catch_up()
            await state.log_file.rotate_before(timestamp(max(at.wall - config.keep_history, 0)))
        await asyncio.sleep(_TIDY_EVERY)
