"""Metrics for Prometheus. Each label's values come from the config or from a fixed list."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from fleetwatch import __version__
from fleetwatch.model.alarms import AlarmCause
from fleetwatch.model.events import SENTENCES, Entry
from fleetwatch.model.jobs import JobPhase
from fleetwatch.model.machine import Action
from fleetwatch.store.database import StoreError
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import EventTail
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.view import STATES, STORE_TIMEOUT, StoreView, ViewCache, jobs_in_flight

_RESULTS = ("succeeded", "failed", "no_capacity")
_TOTALS = {
    "fit_for_work": "Machines that are fit for work.",
    "needs_attention": "Machines that are faulty, under repair, or waiting for a person.",
    "owed_start": "Machines that fleetwatch has stopped and has yet to start.",
    "parked": "Machines that are parked, because repairs did not fix them.",
    "resting": "Parked machines that are off on purpose, and will be started later.",
    "held": "Machines that a person has put on hold.",
    "idle": "Machines that are fit for work, and have done none for idle_after.",
    "stopped_for_idleness": "Machines that on_idle has stopped.",
}


class Metrics(Collector):
    """Serves /metrics: gauges from a view of the store, and counters from its events."""

    def __init__(self, views: ViewCache, liveness: Liveness) -> None:
        self._views, self._liveness = views, liveness
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(liveness.lag)
        self._registry.register(self)
        self._view: StoreView | None = None
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._began, self._counting = time.time(), asyncio.Lock()
        self._seq: int | None = None

    async def scrape(self, request: web.Request) -> web.Response:
        """Serve the metrics even if the store cannot be read; `store_up` is then 0."""
        try:
            view = await self._views.view()
            with suppress(TimeoutError):  # the next scrape counts the remaining events
                async with asyncio.timeout(STORE_TIMEOUT / 2), self._counting:
                    await self._count_events()
        except StoreError:
            view = None
        self._view = view
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    def collect(self) -> Iterator[Metric]:
        view = self._view
        yield _gauge("build_info", "Its version.", ["version"], {(__version__,): 1})
        is_healthy = not (self._liveness.why_stuck or self._liveness.why_failing)
        yield _gauge("healthy", "What /healthz says.", [], {(): is_healthy})
        is_up = view is not None and all(
            alarm.cause is not AlarmCause.STORE for alarm in self._liveness.alarms
        )
        yield _gauge("store_up", "Whether the store can be read and written.", [], {(): is_up})
        yield from self._counters([fleet.name for fleet in self._views.config.fleet])
        if view:
            yield from _of_machines(view)
            troubled = {problem.fleet for problem in self._liveness.problems}
            troubled |= {alarm.fleet for alarm in self._liveness.alarms}
            yield from _of_fleets(view, troubled)
            yield from _of_jobs(view)

    async def _count_events(self) -> None:
        """Count from the store, so every replica counts every fleet and a reload loses nothing."""
        store = self._views.store
        if self._seq is None:
            last = await store.last_seq()
            earlier = await store.history.events(EventFilter(until=self._began), last=1)
            self._seq = min(earlier[0]["seq"], last) if earlier else 0
        async for entries in EventTail(store, self._seq):
            self._counts.update(key for entry in entries for key in _counted_as(entry))
            self._seq = entries[-1]["seq"]

    def _counters(self, fleets: Sequence[str]) -> Iterator[Metric]:
        # Each series is there from the start, at 0, or increase() would miss its first event.
        events = CounterMetricFamily(
            "fleetwatch_events", "Events since this process began.", labels=["fleet", "event"]
        )
        for pair in product(fleets, SENTENCES):
            events.add_metric(pair, self._counts[pair])
        actions = CounterMetricFamily(
            "fleetwatch_actions",
            "Calls to the cloud whose end has been logged since this process began.",
            labels=["fleet", "action", "result"],
        )
        for triple in product(fleets, map(str, Action), _RESULTS):
            actions.add_metric(triple, self._counts[triple])
        yield from (events, actions)


def _counted_as(entry: Entry) -> Iterator[tuple[str, ...]]:
    yield entry["fleet"], entry["event"]
    if entry["event"] in ("action.succeeded", "action.failed"):
        result = entry["event"].removeprefix("action.")
        lacked_capacity = (result, entry.get("code")) == ("failed", "capacity")
        yield entry["fleet"], entry.get("action", ""), "no_capacity" if lacked_capacity else result


def _of_machines(view: StoreView) -> Iterator[Metric]:
    # A fleet that was removed from the config is included while a machine of it is owed a start.
    fleets = sorted({*view.fleets, *(machine.record.fleet for machine in view.snapshot.abandoned)})
    states = {(name, state): view.states[name][state] for name, state in product(fleets, STATES)}
    yield _gauge(
        "machines", "Machines by verdict, or by why they have none.", ["fleet", "state"], states
    )
    for total, meaning in _TOTALS.items():
        samples = {(name,): view.totals[name][total] for name in fleets}
        yield _gauge(f"machines_{total}", meaning, ["fleet"], samples)


def _of_fleets(view: StoreView, troubled: set[str | None]) -> Iterator[Metric]:
    def by_fleet(name: str, meaning: str, values: Iterable[float | None]) -> Metric:
        pairs = zip(view.fleets, values, strict=True)
        samples = {(fleet,): value for fleet, value in pairs if value is not None}
        return _gauge(name, meaning, ["fleet"], samples)

    fleets = view.snapshot.fleets
    about = {(fleet.name, fleet.fleet.cloud, fleet.fleet.mode): 1 for fleet in fleets}
    yield _gauge(
        "fleet_info",
        "Always 1. The labels give the fleet's cloud and mode.",
        ["fleet", "cloud", "mode"],
        about,
    )
    ages = (math.inf if fleet.age is None else fleet.age for fleet in fleets)
    yield by_fleet("fleet_listing_age_seconds", "Time since the last good listing, or +Inf.", ages)
    stale = (fleet.is_stale for fleet in fleets)
    yield by_fleet("fleet_stale", "Whether the fleet's last good listing is too old.", stale)
    failed = (fleet.state.failure is not None for fleet in fleets)
    yield by_fleet("fleet_unreachable", "Whether the fleet's last listing failed.", failed)
    storms = (len(fleet.state.storms) for fleet in fleets)
    yield by_fleet("fleet_storms", "Faults that many of the fleet's machines share.", storms)
    vacancies = (len(fleet.vacancies) for fleet in fleets)
    yield by_fleet("fleet_vacancies", "Lost machines that have no successor yet.", vacancies)
    problems = (bool(fleet.problems) or fleet.name in troubled for fleet in fleets)
    yield by_fleet("fleet_needs_attention", "Whether the whole fleet has a problem.", problems)
    loads = (sum(load.values()) if (load := jobs_in_flight(fleet)) else None for fleet in fleets)
    yield by_fleet(
        "fleet_jobs_in_flight", "Jobs in flight, as the fleet's queue counts them.", loads
    )


def _of_jobs(view: StoreView) -> Iterator[Metric]:
    # The label is `name`, because Prometheus reserves `job`.
    states = {
        (status.job.fleet, status.job.name, phase.value): status.job.phase is phase
        for status, phase in product(view.jobs, JobPhase)
    }
    yield _gauge("job_state", "1 for the job's current state.", ["fleet", "name", "state"], states)
    waiting = {(status.job.fleet, status.job.name): status.needs_attention for status in view.jobs}
    yield _gauge(
        "job_needs_attention", "Whether the job needs a person.", ["fleet", "name"], waiting
    )


def _gauge(
    name: str, meaning: str, labels: Sequence[str], samples: Mapping[Any, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"fleetwatch_{name}", meaning, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, float(value))
    return family
