"""`run`: the daemon, which keeps an engine running. A reload is a new engine on the same store."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fleetwatch import __version__, app
from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.store import without_password
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.events import Entry
from fleetwatch.notify.messages import sentence
from fleetwatch.reports import terminal
from fleetwatch.store.database import StoreError, StoreUnreachable
from fleetwatch.util import systemd
from fleetwatch.util.aio import background_tasks, wait_for_event
from fleetwatch.util.gc_tuning import GcTuner
from fleetwatch.util.log import log
from fleetwatch.util.text import plain

if TYPE_CHECKING:
    from fleetwatch.web.server import WebServer


_LONGEST_WATCHDOG_INTERVAL = 10.0
_RECONNECT_EVERY = 1.0


class Daemon:
    """Runs until it is told to stop. It survives a lost database and a bad config on reload."""

    def __init__(self, config_file: Path, tell: Callable[[str], None]) -> None:
        self._config_file, self._tell = config_file, tell
        self._signalled = asyncio.Event()  # to stop or to reload
        self._gc_tuner = GcTuner()
        self._stopping = False
        self._awaits_store = False
        self._web: WebServer | None = None

    def stop(self) -> None:
        self._stopping = True
        self._signalled.set()
        systemd.notify("STOPPING=1")

    def ask_to_reload(self) -> None:
        self._signalled.set()

    async def serve(self) -> None:
        config = app.read_config(self._config_file)
        async with AsyncExitStack() as stack:
            if config.listen:
                from fleetwatch.web.server import serving

                self._web = await stack.enter_async_context(serving(config))
                self._tell(f"The page, the API and the metrics are at {self._web.url}")
            await self._run(config)

    async def _run(self, config: Config) -> None:
        while not self._stopping:
            try:
                fresh = await self._run_engine(config)
            except StoreUnreachable as error:
                config = await self._await_store(error, config)
            else:
                if fresh:
                    config = fresh
                    self._gc_tuner.start_over()
        self._tell("Stopped.")

    async def _run_engine(self, config: Config) -> Config | None:
        """Returns the config to go on with, or None to stop."""
        fresh, ended = None, False
        try:
            async with app.run_engine(config, self._tell_events, daemon=True) as engine:
                with self._web.watching(engine) if self._web else nullcontext():
                    fresh, ended = await self._watch(engine, config), True
        except StoreError as error:
            if not ended:
                raise
            log.error("%s", error)  # only the log file is behind; the next run updates it
        return fresh

    async def _await_store(self, error: StoreUnreachable, config: Config) -> Config:
        if not self._awaits_store:
            log.error("%s Waiting for it.", error)
        self._awaits_store = True
        # Report READY anyway, or systemd would kill the daemon while it waits for the database.
        systemd.notify("READY=1", "WATCHDOG=1", "STATUS=Waiting for the database")
        await wait_for_event(self._signalled, _RECONNECT_EVERY)
        return self._take_reload(config) or config

    async def _watch(self, engine: Engine, config: Config) -> Config | None:
        self._awaits_store = False
        fleets = ", ".join(f"{fleet.name} ({fleet.mode})" for fleet in config.fleet)
        self._tell(f"Version {__version__} is watching {fleets}. Events: {config.event_log}")
        if config.store:
            self._tell(f"It shares them with every replica on {without_password(config.store)}.")
        systemd.notify("READY=1")
        report = partial(self._report_first_round, engine)
        interval = _watchdog_interval()
        async with background_tasks() as tasks:
            tasks.create_task(TaskSupervisor(None).supervise("the first round", report))
            while not self._stopping:
                if engine.is_responsive:
                    systemd.notify("WATCHDOG=1", f"STATUS={_systemd_status(engine)}")
                await wait_for_event(self._signalled, interval)
                if fresh := self._take_reload(config, engine.store_problem):
                    return fresh
        return None

    def _tell_events(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._tell(sentence(entry))

    async def _report_first_round(self, engine: Engine) -> None:
        await engine.settled(follow_through=False)
        self._gc_tuner.accept_size()
        systemd.notify(f"STATUS={_systemd_status(engine)}")
        self._tell(f"First round done. {terminal.verdict_summary(engine.records())}.")
        with suppress(StoreError):  # the fleets meet the same error, and report it
            for abandoned in await engine.abandoned():
                log.error("%s", plain(f"{abandoned.record.machine.name} was {abandoned.note}"))
            for problem in await engine.abandoned_jobs():
                log.error("%s", plain(problem.message))

    def _take_reload(self, config: Config, store_problem: str | None = None) -> Config | None:
        if self._stopping or not self._signalled.is_set():
            return None
        self._signalled.clear()
        return self._reload(config, store_problem)

    def _reload(self, config: Config, store_problem: str | None) -> Config | None:
        systemd.notify("RELOADING=1")
        try:
            if store_problem:  # the open database is the only copy, and a reload would close it
                raise ConfigError(store_problem)
            fresh = app.read_config(self._config_file)
            if fresh.state_dir != config.state_dir:
                raise ConfigError("state_dir has changed, which needs a restart")
            if fresh.store != config.store:
                raise ConfigError("store has changed, which needs a restart")
            if fresh.listen != config.listen:
                raise ConfigError("listen has changed, which needs a restart")
            if self._web:
                self._web.reload(fresh)
        except ConfigError as error:
            log.error("%s", error)
            log.error("the reload was refused; keeping the old config")
            systemd.notify("READY=1")
            return None
        self._tell(f"Reloaded {self._config_file}.")
        return fresh


def _watchdog_interval() -> float:
    """At most a third of systemd's limit, so that one late ping does not end the daemon."""
    limit = systemd.watchdog_seconds() or math.inf
    return min(limit / 3, _LONGEST_WATCHDOG_INTERVAL)


def _systemd_status(engine: Engine) -> str:
    records = engine.records()
    summary = terminal.verdict_summary(records) if records else "No machine has been listed yet"
    if alarm := max(engine.alarms(), key=lambda alarm: alarm.stops_work, default=None):
        return plain(f"FAILING: fleet {alarm.fleet}: {alarm.message} ({summary})", 1000)
    return summary
