"""Wiring: from a config to an open store, and to an engine with the real clouds and SSH."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random

from fleetwatch import clouds
from fleetwatch.config import env_file, source
from fleetwatch.config.settings import Config, SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.engine import fence, notifications
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine, EngineOutcome
from fleetwatch.engine.fence import FencedCommands
from fleetwatch.engine.notifications import NotificationDispatcher
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.guest.prober import SshProber
from fleetwatch.model import frozen_wording
from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import Watcher
from fleetwatch.model.modes import Mode
from fleetwatch.model.moment import Moment
from fleetwatch.notify import channels
from fleetwatch.notify.event_log import EventLog, EventLogLocked
from fleetwatch.notify.heartbeat import Heartbeat
from fleetwatch.policy import gpus
from fleetwatch.policy.status import Problem
from fleetwatch.shell.runner import CommandRunner
from fleetwatch.ssh.client import SshClient, SshOutput
from fleetwatch.ssh.client_keys import check_key, forget_keys
from fleetwatch.store import opening, tables
from fleetwatch.store.database import LeaseLost, StoreError
from fleetwatch.store.store import Store
from fleetwatch.user_commands import UserCommands
from fleetwatch.util.aio import background_tasks
from fleetwatch.util.log import log
from fleetwatch.util.text import duration

OnEvents = Callable[[Sequence[Entry]], None]

_WATCHERS = {"run": Watcher.DAEMON, "sweep": Watcher.SWEEP}  # by command
_PRUNE_EVERY = 60
_PUBLISH_EVERY = 0.5
_CLOCK_JUMP = 60  # warn if the wall clock moves more seconds than this against the steady clock


@dataclass(frozen=True, slots=True)
class Resources:
    """What a command holds open: the store, its clock and event log, and the command runner."""

    store: Store
    clock: Callable[[], Moment]
    event_log: EventLog
    runner: CommandRunner
    supervisor: TaskSupervisor = field(default_factory=lambda: TaskSupervisor(None))

    def alarms(self) -> list[Alarm]:
        problems = {AlarmCause.STORE: self.store.problem, AlarmCause.LOG: self.event_log.problem}
        alarms = [Alarm(None, cause, message) for cause, message in problems.items() if message]
        return [*self.supervisor.alarms(), *alarms]


def read_config(given: Path | None) -> Config:
    forget_keys()
    file = source.find(given)
    env_file.apply(file)
    return clouds.load_config(file, check_key=check_key)


@asynccontextmanager
async def open_resources(
    config: Config, *, create: bool = True, check: bool = True, needs_log: bool = False
) -> AsyncIterator[Resources]:
    """Open the store. With SQLite, also keep the event log file up to date.

    With PostgreSQL only `run` and `sweep` write an event log, so no other command needs a writable
    folder. A log that cannot be written is only a warning, unless `needs_log` is set.
    """
    database = await opening.open_database(config, create=create, check=check)
    with (
        closing(Store(database)) as store,
        closing(EventLog(config.event_log, store, tables.event_log_name(config))) as event_log,
    ):
        resources = Resources(store, await database.clock(), event_log, _command_runner(config))
        async with AsyncExitStack() as stack:
            if config.store is None:
                await stack.enter_async_context(_writing_event_log(resources, needs_log=needs_log))
            yield resources


@asynccontextmanager
async def run_engine(
    config: Config, on_events: OnEvents, *, daemon: bool = False
) -> AsyncIterator[Engine]:
    """The engine of `run` or `sweep`, with the process's other background tasks."""
    if daemon:
        # Notifications need aiohttp. A later import would stall the event loop, or fail for lack of
        # file descriptors.
        import_module("aiohttp")
    async with open_resources(config, needs_log=True) as resources, AsyncExitStack() as stack:
        if config.store:
            await stack.enter_async_context(_writing_event_log(resources, needs_log=True))
        tasks = await stack.enter_async_context(background_tasks())

        def start(name: str, work: Callable[[], Awaitable[object]]) -> None:
            tasks.create_task(resources.supervisor.supervise(name, work))

        if config.store:
            start("following other replicas", resources.event_log.follow_other_replicas)
        start("pruning history", partial(_prune_history, config, resources))
        command = "run" if daemon else "sweep"
        deps = build_dependencies(resources, on_events, command, is_daemon=daemon)
        names, since = [fleet.name for fleet in config.fleet], await resources.store.last_seq()
        dispatcher = NotificationDispatcher(
            channels.configured_channels(config), names, since, is_daemon=daemon
        )
        engine = Engine(
            config.fleet,
            deps,
            wait_for_leases=daemon,
            is_replica=daemon,
            other_alarms=resources.alarms,
            dispatcher=dispatcher,
        )
        async with engine:
            start("publishing alarms", partial(_publish_alarms, config, resources, engine))
            if daemon:
                beat = partial(
                    dispatcher.run_heartbeat, Heartbeat(config), deps, lambda: engine.is_responsive
                )
                start("the heartbeat", beat)
            yield engine


async def notify_after_sweep(config: Config, outcome: EngineOutcome) -> list[Problem]:
    """Send a sweep's notifications and heartbeat, once its engine has stopped."""
    if not (config.notify or Heartbeat(config).url):
        return []
    busy = {problem.fleet for problem in outcome.problems if problem.exit_code is ExitCode.BUSY}
    fleets = [fleet.name for fleet in config.fleet if fleet.name not in busy]
    ping = outcome.exit_code is not ExitCode.UNREACHABLE
    async with open_resources(config, check=False) as resources:
        return await notifications.send_final_notifications(
            config, fleets, resources.store, resources.clock, _holder_name("sweep"), ping=ping
        )


@asynccontextmanager
async def dry_run_engine(config: Config, on_events: OnEvents) -> AsyncIterator[Engine]:
    """A dry run: the real engine, observing only, on a copy of the store that is thrown away."""
    fleets = [
        fleet.model_copy(update={"mode": Mode.OBSERVE, "on_event": None}) for fleet in config.fleet
    ]
    database, clock = await opening.scratch_copy(config)
    with closing(Store(database)) as store:
        resources = Resources(
            store, clock, EventLog(config.event_log, store), _command_runner(config)
        )
        deps = replace(build_dependencies(resources, on_events, "sweep"), dry_run=True, runner=None)
        async with Engine(fleets, deps, wait_for_leases=False) as engine:
            yield engine


def build_dependencies(
    resources: Resources, on_events: OnEvents, command: str, *, is_daemon: bool = False
) -> Dependencies:
    """The real clouds, SSH and commands. `command` names this process to other lease holders."""

    def deliver(entries: Sequence[Entry]) -> None:
        resources.event_log.nudge()
        on_events(entries)

    client = _FencedSshClient(resources.store)
    prober, runner = SshProber(client), resources.runner
    return Dependencies(
        store=resources.store,
        connect=lambda fleet: clouds.connect(fleet, runner),
        prober=prober,
        tripwire=prober if is_daemon else None,
        commands=FencedCommands(UserCommands(client, runner)),
        clock=resources.clock,
        random=Random(),
        holder=_holder_name(command),
        on_events=deliver,
        runner=runner,
        watcher=_WATCHERS.get(command, Watcher.COMMAND),
    )


def _command_runner(config: Config) -> CommandRunner:
    return CommandRunner(config.state_dir / "commands")


def _holder_name(command: str) -> str:
    return frozen_wording.holder_name(command, os.getpid(), socket.gethostname())


@asynccontextmanager
async def _writing_event_log(resources: Resources, *, needs_log: bool) -> AsyncIterator[None]:
    """Copy new events to the log file. A stuck log is reported only when the block ends."""
    event_log = resources.event_log
    with suppress(StoreError):  # a failure shows as an alarm, and must not delay an owed start
        await event_log.catch_up()
    async with background_tasks() as tasks:
        tasks.create_task(resources.supervisor.supervise("writing the event log", event_log.follow))
        yield
    try:
        await event_log.catch_up()
    except StoreError as error:
        if needs_log and not isinstance(error, EventLogLocked):
            raise
        # The command's work is done and stored, and the next process writes these events.
        if str(error) != event_log.problem:
            log.warning("%s", error)


async def _publish_alarms(config: Config, resources: Resources, engine: Engine) -> None:
    while True:
        resources.store.leases.publish(engine.alarms())
        if config.store:
            with suppress(StoreError, LeaseLost):  # the fleets meet the same error, and report it
                await engine.store_alarms()
        await asyncio.sleep(_PUBLISH_EVERY)


async def _prune_history(config: Config, resources: Resources) -> None:
    skew = resources.clock().skew
    while True:
        at = resources.clock()
        jump = abs(at.skew - skew)
        if jump > _CLOCK_JUMP:
            log.warning("the clock has jumped by %s; no deadline has", duration(jump))
        skew = at.skew
        with suppress(StoreError):  # the fleets meet the same error, and report it
            await resources.store.prune(
                at.steady - config.keep_history, at.steady - gpus.BAD_CARDS_KEPT_FOR
            )
            await resources.event_log.catch_up()
            oldest_kept = timestamp(max(at.wall - config.keep_history, 0))
            await resources.event_log.rotate_before(oldest_kept)
        await asyncio.sleep(_PRUNE_EVERY)


class _FencedSshClient(SshClient):
    """An SSH client that checks the lease. Defined here so that `engine` need not import SSH."""

    async def run(
        self, machine_id: str, endpoint: Endpoint, settings: SshSettings, script: str
    ) -> SshOutput:
        return await fence.checked(super().run(machine_id, endpoint, settings, script))
