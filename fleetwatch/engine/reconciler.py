"""One machine's task: observe, let policy decide, carry that out. It holds no rules itself."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice

from structlog.contextvars import bind_contextvars

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.engine import fence, observer
from fleetwatch.engine.dependencies import Dependencies, Turnstile
from fleetwatch.engine.fleet_state import FleetState
from fleetwatch.engine.observer import MachineObserver, TripwireMonitor
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.events import Change
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import hooks, idle, repair, status
from fleetwatch.policy.decide import clear_retry_delays, decide
from fleetwatch.policy.disruption_budget import (
    AWAITING_CAPACITY,
    OUT_OF_WORK,
    REPAIRING,
    REPAIRING_URGENT,
)
from fleetwatch.policy.repair_conditions import CallAnswer, is_stop_forced
from fleetwatch.util.aio import collect_yielding, wait_for_event

# PART watcher

_SHORTEST_REST = 0.01


class MachineReconciler:
    def __init__(
        self,
        machine_id: str,
        fleet_state: FleetState,
        cloud: Cloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
    ) -> None:
        self.id = machine_id
        self.senses = MachineObserver(machine_id, fleet_state, cloud, deps)
        self.has_work = True  # it was woken or is acting, and that turn has not ended
        self.has_observed = asyncio.Event()
        self.acting: asyncio.Task[Change] | None = None
        self._fleet_state, self._cloud, self._deps, self._supervisor = (
            fleet_state,
            cloud,
            deps,
            supervisor,
        )
        self._woken = asyncio.Event()
        self._askers: list[asyncio.Future[bool]] = []
        self._read_asked = False

    @property
    def record(self) -> MachineRecord:
        return self._fleet_state.records[self.id]

    def wake(self) -> None:
        self.has_work = True
        self._woken.set()
        if observer.is_leaving(self.record):
            self.senses.went_off.set()

    async def refresh(self, *, guest_only: bool = False) -> bool:
        """Wait for a read and a probe that begin after now. Returns whether the read worked."""
        self._read_asked |= not guest_only
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._askers.append(answer)
        self.wake()
        return self.record.departed or await answer

    def would_act(self) -> bool:
        preview = self._preview()
        return bool(preview.call or preview.hook)

    async def run(
        self, turnstile: Turnstile, after_turn: Callable[["MachineReconciler"], None]
    ) -> None:
        with self._supervisor.contained(self.id):
            await self._fleet_state.note(self.id, clear_retry_delays)
        while not self.record.departed:
            await turnstile.enter()
            self._woken.clear()
            with self._supervisor.contained(self.id):
                await self._observe()
                await self._decide()
            self.has_work = self._woken.is_set()
            after_turn(self)
            if not self.record.departed:
                await wait_for_event(self._woken, self._rest())
        _answer(self._askers, True)

    async def _observe(self) -> None:
        askers, self._askers, was_read = self._askers, [], False
        if askers:
            self.senses.outdate(guest_only=True)
            self.senses.in_doubt |= self._read_asked
            self._read_asked = False
        try:
            await self.senses.observe()
            if self.record.machine.power is not Power.RUNNING:
                self._deps.prober.forget(self.id)  # its connection may have died without a word
            was_read = not self.senses.in_doubt
        finally:
            self.has_observed.set()
            _answer(askers, was_read)

    def _rest(self) -> float:
        if self.id in self._supervisor:
            return self._fleet_state.fleet.interval
        retry = observer.until_retry(self.record, self._deps.now())
        return max(min(self.senses.rest(), retry), _SHORTEST_REST)

    def _preview(self) -> Change:
        """Policy is pure, so it can be asked what it would do before the evidence is renewed."""
        return decide(self.record, self._fleet_state.situation(self.record, fresh=True))

    async def _decide(self) -> None:
        before = self.record
        if before.departed:
            return
        preview = self._preview()
        if preview.call or preview.hook or _stage(preview.record) != _stage(before):
            self.has_work = True
            await self.senses.renew()
        elif preview == Change(before):
            return

        # Shielded, so that a shutdown can let a stored intent become a stored answer.
        self.acting = fence.spawn(self._fleet_state.lease, self._act())
        change = await asyncio.shield(self.acting)
        if change.hook:
            await self._run_hook(change.hook)
        if change.hook or _stage(self.record) != _stage(before):
            self.wake()  # the next step, or the next decision, need not wait

    async def _act(self) -> Change:
        def rule(record: MachineRecord) -> Change:
            senses = self.senses
            situation = self._fleet_state.situation(record, senses.are_fresh, senses.cloud_failure)
            return decide(record, situation)

        change = await self._fleet_state.apply(self.id, rule)
        if change.call:
            await self._send(change.call)
        return change

    async def _send(self, action: Action) -> None:
        record, situation = self.record, self._fleet_state.situation
        try:
            token = await self._cloud.begin(action, record.machine, force=is_stop_forced(record))
            answer = CallAnswer(token)
        except CloudError as error:
            answer = CallAnswer(failure=error.failure, jitter=self._deps.random.random())
        self.senses.outdate()
        await self._fleet_state.apply(
            self.id, lambda record: repair.after_call(record, answer, situation(record))
        )

    async def _run_hook(self, hook: Hook) -> None:
        record, fleet_state = self.record, self._fleet_state
        run = self._deps.commands.run_hook(
            hook, fleet_state.fleet, record.machine, hooks.hook_context(record)
        )
        running = fence.spawn(fleet_state.lease, run)
        try:
            if hook.runs_on_guest and not await self._watch_during(hook, running):
                return
            result = await running
        finally:
            running.cancel()
        await fleet_state.apply(
            self.id,
            lambda record: hooks.after_hook(record, hook, result, fleet_state.situation(record)),
        )

    async def _watch_during(self, hook: Hook, running: asyncio.Task[HookResult]) -> bool:
        """A drain can take hours. Returns False as soon as it is no longer worth waiting for."""
        fleet_state, before = self._fleet_state, self.record
        running.add_done_callback(lambda _: self._woken.set())
        while True:
            await wait_for_event(self._woken, self._rest())
            self._woken.clear()
            if running.done():
                return True
            with self._supervisor.contained(self.id):
                await self._observe()
                await fleet_state.apply(
                    self.id,
                    lambda record: hooks.while_running(record, hook, fleet_state.situation(record)),
                )
            if not hooks.is_still_awaited(hook, before, self.record):
                return False


def _answer(askers: list[asyncio.Future[bool]], was_read: bool) -> None:
    for asker in askers:
        if not asker.done():
            asker.set_result(was_read)


def _stage(record: MachineRecord) -> object:
    return record.repair and record.repair.step, record.refusal, record.order


# PART crew
# A fleet's watchers: starting and ending them, and whose turn it is when repairs must queue.

_CALL_GRACE = 2.0  # at shutdown, for calls in flight
_TURNS_AT_ONCE = 64
_PEERS_PROBED = 64
_BETWEEN_ROUNDS = 1.0
_LOOKS_AT_ONCE = 8  # for dropped connections
_ROOM = (OUT_OF_WORK, REPAIRING, REPAIRING_URGENT, AWAITING_CAPACITY)


class ReconcilerPool:
    def __init__(
        self,
        fleet_state: FleetState,
        cloud: Cloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
        spawn: Callable[[Callable[[], Awaitable[None]]], asyncio.Task[None]],
        relist: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.watchers: dict[str, MachineReconciler] = {}
        self._fleet_state, self._cloud, self._deps, self._supervisor = (
            fleet_state,
            cloud,
            deps,
            supervisor,
        )
        self._spawn, self._relist, self._on_progress = spawn, relist, on_progress
        self._departed: deque[MachineRecord] = deque(maxlen=1000)
        self._queued: set[str] = set()  # machines that wait for another's repair to end
        self._room: object = None
        self._doubtful: set[str] = set()  # machines that wait for a round of their peers' probes
        self._round: asyncio.Task[None] | None = None
        self._turnstile = Turnstile(_TURNS_AT_ONCE)
        self._looks = asyncio.Semaphore(_LOOKS_AT_ONCE)

    @property
    def records(self) -> list[MachineRecord]:
        """Those that this process has been watching. The rest are only hearsay."""
        watched, selects = (
            (each.record for each in self.watchers.values()),
            self._fleet_state.fleet.selects,
        )
        return [
            each
            for each in (*watched, *self._departed)
            if not each.departed or selects(each.machine)
        ]

    def is_settled(self, *, follow_through: bool) -> bool:
        # From the end, since they begin in order, and so the last are the likeliest to have work.
        return not self._doubtful and not any(
            watcher.has_work
            or self._is_half_probed(watcher)
            or (follow_through and self._is_under_way(watcher))
            for watcher in reversed(self.watchers.values())
        )

    def watch(self, machine_id: str) -> MachineReconciler:
        if machine_id in self.watchers:
            return self.watchers[machine_id]
        watcher = MachineReconciler(
            machine_id, self._fleet_state, self._cloud, self._deps, self._supervisor
        )
        self.watchers[machine_id] = watcher
        self._spawn(partial(self._run, watcher))
        return watcher

    async def watch_all(self) -> None:
        records = self._fleet_state.records
        await collect_yielding(self.watch(each) for each in list(records) if each in records)

    async def refresh(self, machine_ids: Collection[str]) -> set[str]:
        """Read and probe machines now. Returns the ids of those whose cloud could be read."""
        watchers = [self.watchers[each] for each in machine_ids if each in self.watchers]
        read = await asyncio.gather(*(watcher.refresh() for watcher in watchers))
        return {watcher.id for watcher, was_read in zip(watchers, read, strict=True) if was_read}

    def reprobe(self, machine_ids: Collection[str]) -> None:
        for watcher in filter(None, map(self.watchers.get, machine_ids)):
            watcher.senses.outdate(guest_only=True)
            watcher.wake()

    async def finish_calls(self) -> None:
        """Once the watchers' tasks have ended. These are in no group, so as to outlast them."""
        acts = [each.acting for each in self.watchers.values() if each.acting]
        if acts:
            await asyncio.wait(acts, timeout=_CALL_GRACE)
        for act in acts:
            act.cancel()
        await asyncio.gather(*acts, return_exceptions=True)

    def _is_half_probed(self, watcher: MachineReconciler) -> bool:
        """Whether its first look needs another probe, which is moments away."""
        record, wait = watcher.record, watcher.record.idle_wait
        if not record.findings or watcher.id in self._supervisor or not observer.can_probe(record):
            return False
        # In a large fleet, some machine is always between two jobs.
        first_look = max(self._fleet_state.first_round_at or 0, wait.since) if wait else 0
        was_idle = wait and (wait.idle_since or math.inf) <= first_look
        return bool(was_idle and idle.awaits_second_probe(record)) or status.awaits_smi(record)

    def _is_under_way(self, watcher: MachineReconciler) -> bool:
        failure = watcher.senses.cloud_failure
        if watcher.id in self._supervisor or (failure and not failure.kind.is_transient):
            return False
        return status.is_under_way(watcher.record)

    async def _run(self, watcher: MachineReconciler) -> None:
        _bind_machine(watcher)
        guard = self._spawn(
            partial(self._supervisor.supervise, "tripwire", partial(self._guard, watcher))
        )
        try:
            await self._supervisor.supervise(watcher.id, partial(self._take_turns, watcher))
        finally:
            guard.cancel()
            self._deps.prober.forget(watcher.id)
        self._departed.append(watcher.record)
        watcher.has_observed.set()
        del self.watchers[watcher.id]
        self._queued.discard(watcher.id)
        self._fleet_state.forget(watcher.id)
        self._on_progress()

    async def _take_turns(self, watcher: MachineReconciler) -> None:
        try:
            await watcher.run(self._turnstile, self._after_turn)
        finally:
            watcher.has_work = False  # or a sweep would wait for a task that keeps failing
            self._on_progress()

    async def _guard(self, watcher: MachineReconciler) -> None:
        _bind_machine(watcher)
        fleet, tripwire = self._fleet_state.fleet, self._deps.tripwire
        sentry = TripwireMonitor(
            watcher.senses, fleet, self._deps, watcher.wake, self._relist, self._looks
        )
        await watcher.has_observed.wait()  # till then, thousands of sentries would only poll
        if tripwire and fleet.tripwire and not fleet.by_api_alone:
            await sentry.run(tripwire)

    def _after_turn(self, watcher: MachineReconciler) -> None:
        block = watcher.record.block
        if block and block.code.is_queued:
            self._queued.add(watcher.id)
        else:
            self._queued.discard(watcher.id)
        if watcher.record.awaits_peers and self._fleet_state.first_round_at is not None:
            self._ask_peers(watcher)
        self._admit_next()
        self._on_progress()

    def _ask_peers(self, watcher: MachineReconciler) -> None:
        if observer.can_probe(watcher.record) and watcher.id not in self._supervisor:
            self._doubtful.add(watcher.id)
            if self._round is None or self._round.done():
                self._round = self._spawn(self._probe_rounds)

    async def _probe_rounds(self) -> None:
        """Probe some peers now, and then once more the machines that waited for that."""
        while self._doubtful:
            doubtful, began = set(self._doubtful), self._deps.now()
            try:
                await self._probe_peers(doubtful)
                self._fleet_state.peers.probed_at = began
                self.reprobe(doubtful)
            finally:
                self._doubtful -= doubtful
                self._on_progress()
            await asyncio.sleep(_BETWEEN_ROUNDS)

    async def _probe_peers(self, doubtful: Collection[str]) -> None:
        peers = (
            watcher
            for watcher in self.watchers.values()
            if watcher.id not in doubtful and watcher.senses.answered.is_set()
            if observer.can_probe(watcher.record)
        )
        probes = [peer.refresh(guest_only=True) for peer in islice(peers, _PEERS_PROBED)]
        ssh = self._fleet_state.fleet.ssh
        with suppress(TimeoutError):
            async with asyncio.timeout(ssh.connect_timeout + ssh.probe_timeout):
                await asyncio.gather(*probes)

    def _admit_next(self) -> None:
        """Wake one that may now go ahead. Its turn ends here too, so the next follows it."""
        counts = self._fleet_state.counts
        room = (*(counts[label] for label in _ROOM), self._fleet_state.fleet_record.storms)
        if room == self._room:
            return
        records = self._fleet_state.records
        urgent = {key for key in self._queued if records[key].urgency is Urgency.NOW}
        for machine_id in (*sorted(urgent), *sorted(self._queued - urgent)):
            watcher = self.watchers[machine_id]
            if machine_id not in self._supervisor and watcher.would_act():
                self._queued.discard(machine_id)
                watcher.wake()
                return
        self._room = room


def _bind_machine(watcher: MachineReconciler) -> None:
    """Name it in whatever the current task logs."""
    bind_contextvars(machine=watcher.record.machine.name)
