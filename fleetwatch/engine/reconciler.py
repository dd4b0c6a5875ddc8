"""Each machine's task: observe it, let policy decide, store the intent, and make the call.

A fault is handled like this. `MachineReconciler.run` has the `MachineObserver` probe the guest and
commit the result. `policy.decide` is asked what it would do. If it would act, the evidence is
renewed and it is asked again, inside `FleetState.commit_decision`. Only once that intent is stored
does `_call_cloud` make the call, and the cloud's answer is then committed too.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

from structlog.contextvars import bind_contextvars

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine import fence
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.fleet_state import FleetState
from fleetwatch.engine.observer import MachineObserver, TripwireMonitor, can_probe
from fleetwatch.engine.start_queue import StartQueue
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.events import Change
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import hooks, idle, repair, status, storms
from fleetwatch.policy.decide import clear_retry_delays, decide
from fleetwatch.policy.disruption_budget import (
    AWAITING_CAPACITY,
    OUT_OF_WORK,
    REPAIRING,
    REPAIRING_URGENT,
)
from fleetwatch.policy.repair_conditions import CallAnswer, is_stop_an_eviction, is_stop_forced
from fleetwatch.util.aio import Throttle, collect_yielding, wait_for_event

_SHORTEST_PAUSE = 0.01
_CALL_GRACE = 2.0  # at shutdown, for calls in flight
_PASSES_AT_ONCE = 8
_STARTS_AT_ONCE = 20  # EC2 takes one a second, and a call waits at most 25 s for its turn
_BETWEEN_PEER_ROUNDS = 1.0
_DROP_READS_AT_ONCE = 8  # direct reads of machines whose connections have dropped
_EARLY_READS_AT_ONCE = 32  # of machines that have fallen silent, or are being started
_BUDGET_CATEGORIES = (OUT_OF_WORK, REPAIRING, REPAIRING_URGENT, AWAITING_CAPACITY)


class MachineReconciler:
    """Observes one machine, and carries out what policy decides. It holds no rules itself."""

    def __init__(
        self,
        machine_id: str,
        fleet_state: FleetState,
        cloud: fence.FencedCloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
        starts: StartQueue,
        early_reads: asyncio.Semaphore,
    ) -> None:
        self.id = machine_id
        self.observer = MachineObserver(machine_id, fleet_state, cloud, deps, early_reads, starts)
        self.has_work = True  # woken or acting, and the pass has not ended yet
        self.has_observed = asyncio.Event()
        self.acting: asyncio.Task[Change] | None = None  # the latest commit and call
        self._fleet_state = fleet_state
        self._cloud = cloud
        self._deps = deps
        self._supervisor = supervisor
        self._starts = starts
        self._woken = asyncio.Event()
        self._refresh_waiters: list[asyncio.Future[bool]] = []
        self._refresh_needs_read = False

    @property
    def record(self) -> MachineRecord:
        return self._fleet_state.records[self.id]

    @property
    def is_failing(self) -> bool:
        """Whether its last pass ended in an error of fleetwatch's own."""
        return self._supervisor.is_failing(self.id)

    async def run(
        self, throttle: Throttle, after_pass: Callable[["MachineReconciler"], None]
    ) -> None:
        """Make pass after pass, until the machine leaves the fleet."""
        with self._supervisor.contained(self.id):
            await self._fleet_state.commit_observation(self.id, clear_retry_delays)
        while not self.record.departed:
            await throttle.enter()
            self._woken.clear()
            with self._supervisor.contained(self.id):
                await self._observe()
                await self._decide_and_act()
            self.has_work = self._woken.is_set()
            if self.is_failing or not self.has_work:  # after `restart_if`, the start keeps its turn
                self._starts.end_turn(self.id)
            after_pass(self)
            if not self.record.departed:
                await wait_for_event(self._woken, self._until_next_pass())
        _resolve(self._refresh_waiters, True)

    def wake(self) -> None:
        """Start the next pass now."""
        self.has_work = True
        self._woken.set()
        self.observer.cancel_probe_if_off()

    async def refresh(self, *, guest_only: bool = False) -> bool:
        """Wait for a read and a probe that begin after now. Returns whether the read worked."""
        if self.id not in self._fleet_state.records:  # it has left since the caller chose it
            return True
        self._refresh_needs_read |= not guest_only
        was_read: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._refresh_waiters.append(was_read)
        self.wake()
        return self.record.departed or await was_read

    def would_act(self) -> bool:
        preview = self._preview()
        return bool(preview.call or preview.hook)

    async def _observe(self) -> None:
        waiters, self._refresh_waiters = self._refresh_waiters, []
        if waiters:
            self.observer.expire_probe()
            self.observer.needs_read |= self._refresh_needs_read
            self._refresh_needs_read = False
        was_read = False
        try:
            await self.observer.observe()
            if self.record.machine.power is not Power.RUNNING:
                self._deps.prober.forget(self.id)  # its connection may have died silently
            was_read = not self.observer.needs_read
        finally:
            self.has_observed.set()
            self._fleet_state.peers.unobserved.discard(self.id)
            _resolve(waiters, was_read)

    async def _decide_and_act(self) -> None:
        before = self.record
        if before.departed:
            return
        preview = self._preview()
        is_for_start = preview.call is Action.START or preview.hook is Hook.RESTART_IF
        if not is_for_start or preview.record.owed_start:  # a start that we owe never waits
            self._starts.leave(self.id)
        elif not self._starts.take_turn(self.id, self.wake, is_ordered=bool(before.order)):
            return
        if preview.call or preview.hook:
            self.has_work = True
            await self.observer.renew_evidence(to_act=True)
        elif _stage(preview.record) != _stage(before):
            self.has_work = True
            await self.observer.renew_evidence(to_act=False)
            if self.would_act():  # on what has just been seen
                await self.observer.renew_evidence(to_act=True)
        elif preview == Change(before):
            return

        # Shielded, so that at shutdown a call in flight can end and have its answer stored.
        self.acting = fence.spawn(self._fleet_state.lease, self._commit_and_call())
        change = await asyncio.shield(self.acting)
        if change.hook:
            await self._run_hook(change.hook)
        if change.hook or _stage(self.record) != _stage(before):
            self.wake()  # the next step, or the next decision, need not wait

    def _preview(self) -> Change:
        """What policy would do if the evidence were fresh. It is pure, so asking costs nothing."""
        return decide(self.record, self._fleet_state.situation(self.record, fresh=True))

    async def _commit_and_call(self) -> Change:
        def decide_now(record: MachineRecord) -> Change:
            fresh, failure = self.observer.is_fresh, self.observer.cloud_failure
            return decide(record, self._fleet_state.situation(record, fresh, failure))

        change = await self._fleet_state.commit_decision(self.id, decide_now)
        if change.call:
            await self._call_cloud(change.call)
        return change

    async def _call_cloud(self, action: Action) -> None:
        record, situation = self.record, self._fleet_state.situation
        try:
            if is_stop_an_eviction(record):
                await self._cloud.evict(record.machine)
                answer = CallAnswer()
            else:
                force = is_stop_forced(record)
                answer = CallAnswer(await self._cloud.begin(action, record.machine, force=force))
        except CloudError as error:
            answer = CallAnswer(failure=error.failure, jitter=self._deps.random.random())
        self.observer.expire_evidence()
        await self._fleet_state.commit_decision(
            self.id, lambda record: repair.after_call(record, answer, situation(record))
        )

    async def _run_hook(self, hook: Hook) -> None:
        record, fleet_state = self.record, self._fleet_state
        run = self._deps.commands.run_hook(
            hook, fleet_state.fleet, record.machine, hooks.hook_context(record, hook)
        )
        running = fence.spawn(fleet_state.lease, run)
        try:
            if hook.runs_on_guest and not await self._observe_during(hook, running):
                return
            result = await running
        finally:
            running.cancel()
        await fleet_state.commit_decision(
            self.id,
            lambda record: hooks.after_hook(record, hook, result, fleet_state.situation(record)),
        )

    async def _observe_during(self, hook: Hook, running: asyncio.Task[HookResult]) -> bool:
        """Keep observing the machine while a hook runs, since a drain can take hours.

        Returns True when the hook ends, or False as soon as its result is no longer wanted.
        """
        fleet_state, before = self._fleet_state, self.record
        running.add_done_callback(lambda _: self._woken.set())
        while True:
            await wait_for_event(self._woken, self._until_next_pass())
            self._woken.clear()
            if running.done():
                return True
            with self._supervisor.contained(self.id):
                await self._observe()
                await fleet_state.commit_decision(
                    self.id,
                    lambda record: hooks.while_running(record, hook, fleet_state.situation(record)),
                )
            if not hooks.is_still_awaited(hook, before, self.record):
                return False

    def _until_next_pass(self) -> float:
        if self.is_failing:
            return self._fleet_state.fleet.interval
        until_retry = _until_retry(self.record, self._deps.now())
        return max(min(self.observer.until_due(), until_retry), _SHORTEST_PAUSE)


class ReconcilerPool:
    """Starts and ends a fleet's reconcilers, and wakes those that wait for other machines."""

    def __init__(
        self,
        fleet_state: FleetState,
        cloud: fence.FencedCloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
        spawn: Callable[[Callable[[], Awaitable[None]]], asyncio.Task[None]],
        relist: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.reconcilers: dict[str, MachineReconciler] = {}
        self._fleet_state = fleet_state
        self._cloud = cloud
        self._deps = deps
        self._supervisor = supervisor
        self._spawn = spawn
        self._relist = relist
        self._on_progress = on_progress
        self._departed: deque[MachineRecord] = deque(maxlen=1000)
        self._queued: set[str] = set()  # machines that wait for another's repair to end
        # The budget as it was the last time that no queued machine could go ahead.
        self._budget_when_full: object = None
        self._awaiting_peers: set[str] = set()  # machines that wait for their peers' probes
        self._peer_rounds: asyncio.Task[None] | None = None
        self._throttle = Throttle(_PASSES_AT_ONCE)
        self._starts = StartQueue(_STARTS_AT_ONCE)
        self._early_reads = asyncio.Semaphore(_EARLY_READS_AT_ONCE)
        self._drop_reads = asyncio.Semaphore(_DROP_READS_AT_ONCE)

    @property
    def records(self) -> list[MachineRecord]:
        """The records of machines that this process has watched. Others may be out of date."""
        watched = (reconciler.record for reconciler in self.reconcilers.values())
        return [
            record
            for record in (*watched, *self._departed)
            if not record.departed or self._fleet_state.fleet.selects(record.machine)
        ]

    def is_settled(self, *, follow_through: bool) -> bool:
        # In reverse: reconcilers start in order, so the last are the likeliest to have work.
        return not self._awaiting_peers and not any(
            reconciler.has_work
            or self._awaits_second_probe(reconciler)
            or (follow_through and _is_under_way(reconciler))
            for reconciler in reversed(self.reconcilers.values())
        )

    def ensure_reconciler(self, machine_id: str) -> MachineReconciler:
        if machine_id in self.reconcilers:
            return self.reconcilers[machine_id]
        reconciler = MachineReconciler(
            machine_id,
            self._fleet_state,
            self._cloud,
            self._deps,
            self._supervisor,
            self._starts,
            self._early_reads,
        )
        self.reconcilers[machine_id] = reconciler
        self._fleet_state.peers.unobserved.add(machine_id)
        self._spawn(partial(self._run, reconciler))
        return reconciler

    async def ensure_reconcilers(self) -> None:
        records = self._fleet_state.records  # a machine may leave while this yields
        await collect_yielding(
            self.ensure_reconciler(machine_id)
            for machine_id in list(records)
            if machine_id in records
        )

    async def refresh(self, machine_ids: Collection[str]) -> set[str]:
        """Read and probe machines now. Returns the ids of those whose cloud could be read."""
        known = [machine_id for machine_id in machine_ids if machine_id in self.reconcilers]
        read = await asyncio.gather(
            *(self.reconcilers[machine_id].refresh() for machine_id in known)
        )
        return {machine_id for machine_id, was_read in zip(known, read, strict=True) if was_read}

    def reprobe(self, machine_ids: Collection[str]) -> None:
        """Schedule a new probe and decision for these machines, without waiting for either."""
        for reconciler in filter(None, map(self.reconcilers.get, machine_ids)):
            reconciler.observer.expire_probe()
            reconciler.wake()

    async def finish_calls(self) -> None:
        """Wait briefly for calls in flight, which are in no task group and outlive reconcilers."""
        calls = [reconciler.acting for reconciler in self.reconcilers.values() if reconciler.acting]
        if calls:
            await asyncio.wait(calls, timeout=_CALL_GRACE)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    async def _run(self, reconciler: MachineReconciler) -> None:
        _name_in_logs(reconciler)
        supervise = self._supervisor.supervise
        tripwire = self._spawn(
            partial(supervise, "tripwire", partial(self._monitor_tripwire, reconciler))
        )
        try:
            await supervise(reconciler.id, partial(self._reconcile, reconciler))
        finally:
            tripwire.cancel()
            self._deps.prober.forget(reconciler.id)
        self._departed.append(reconciler.record)
        reconciler.has_observed.set()
        del self.reconcilers[reconciler.id]
        self._queued.discard(reconciler.id)
        self._starts.leave(reconciler.id)
        self._fleet_state.peers.unobserved.discard(reconciler.id)
        self._fleet_state.forget(reconciler.id)
        self._on_progress()

    async def _reconcile(self, reconciler: MachineReconciler) -> None:
        try:
            await reconciler.run(self._throttle, self._after_pass)
        finally:
            reconciler.has_work = False  # or a sweep would wait for a task that keeps failing
            self._on_progress()

    async def _monitor_tripwire(self, reconciler: MachineReconciler) -> None:
        _name_in_logs(reconciler)
        fleet, tripwire = self._fleet_state.fleet, self._deps.tripwire
        monitor = TripwireMonitor(
            reconciler.observer, fleet, self._deps, reconciler.wake, self._relist, self._drop_reads
        )
        await reconciler.has_observed.wait()  # until then, thousands of monitors would only poll
        if tripwire and fleet.tripwire and not fleet.by_api_alone:
            await monitor.run(tripwire)

    def _after_pass(self, reconciler: MachineReconciler) -> None:
        record, fleet_state = reconciler.record, self._fleet_state
        awaits_peers = record.awaits_peers
        if record.block and record.block.code.is_queued:
            self._queued.add(reconciler.id)
            awaits_peers |= storms.awaits_peers(record, fleet_state.fleet_situation())
        else:
            self._queued.discard(reconciler.id)
        if awaits_peers and fleet_state.first_round_at is not None:
            self._compare_with_peers(reconciler)
        self._wake_next_in_queue()
        self._on_progress()

    def _wake_next_in_queue(self) -> None:
        """Wake one machine whose repair may now begin. The end of its pass wakes the next."""
        fleet_state = self._fleet_state
        counts = [fleet_state.counts[category] for category in _BUDGET_CATEGORIES]
        budget = (counts, fleet_state.fleet_record.storms)
        if budget == self._budget_when_full:
            return
        urgent = {
            machine_id
            for machine_id in self._queued
            if fleet_state.records[machine_id].urgency is Urgency.NOW
        }
        for machine_id in (*sorted(urgent), *sorted(self._queued - urgent)):
            reconciler = self.reconcilers[machine_id]
            if not reconciler.is_failing and reconciler.would_act():
                self._queued.discard(machine_id)
                reconciler.wake()
                return
        self._budget_when_full = budget

    def _compare_with_peers(self, reconciler: MachineReconciler) -> None:
        """Have the peers probed, to learn whether a finding is this machine's own or shared."""
        if can_probe(reconciler.record) and not reconciler.is_failing:
            self._awaiting_peers.add(reconciler.id)
            if self._peer_rounds is None or self._peer_rounds.done():
                self._peer_rounds = self._spawn(self._run_peer_rounds)

    async def _run_peer_rounds(self) -> None:
        """Probe some peers now, and then probe again the machines that were waiting for them."""
        fleet_state, peers = self._fleet_state, self._fleet_state.peers
        while self._awaiting_peers:
            waiting, began = set(self._awaiting_peers), self._deps.now()
            try:
                records = filter(None, map(fleet_state.records.get, waiting))
                situation = fleet_state.fleet_situation()
                if all(storms.is_sample_enough(record, situation) for record in records):
                    await self._probe_peers_of(waiting, storms.PEERS_IN_A_SAMPLE)
                    peers.sampled_at = began
                else:
                    await self._probe_peers_of(waiting, storms.PEERS_IN_A_ROUND)
                    peers.probed_at = began
                # Any that began to wait meanwhile, and needs a later round, will ask again.
                waiting |= self._awaiting_peers
                self.reprobe(waiting)
            finally:
                self._awaiting_peers -= waiting
                self._on_progress()
            await asyncio.sleep(_BETWEEN_PEER_ROUNDS)

    async def _probe_peers_of(self, waiting: Collection[str], most: int) -> None:
        peers = [
            peer
            for peer in self.reconcilers.values()
            if peer.id not in waiting
            and peer.observer.logged_in.is_set()
            and can_probe(peer.record)
        ]
        self._deps.random.shuffle(peers)  # a storm may cover only one part of the listing
        ssh = self._fleet_state.fleet.ssh
        with suppress(TimeoutError):
            async with asyncio.timeout(ssh.connect_timeout + ssh.probe_timeout):
                await asyncio.gather(*(peer.refresh(guest_only=True) for peer in peers[:most]))

    def _awaits_second_probe(self, reconciler: MachineReconciler) -> bool:
        """Whether the machine's first verdict needs another probe, which is due shortly."""
        record, wait = reconciler.record, reconciler.record.idle_wait
        if not record.findings or reconciler.is_failing or not can_probe(record):
            return False
        # Only if the machine was idle when first seen. In a large fleet some machine is always
        # between jobs, so a sweep might never settle.
        first_seen = max(self._fleet_state.first_round_at or 0, wait.since) if wait else 0
        was_idle = wait and (wait.idle_since or math.inf) <= first_seen
        return bool(was_idle and idle.awaits_second_probe(record)) or status.awaits_smi(record)


def _stage(record: MachineRecord) -> object:
    """The parts of a record that may change only on fresh evidence."""
    return record.repair and record.repair.step, record.refusal, record.order


def _until_retry(record: MachineRecord, now: float) -> float:
    parts = (record.repair, record.refusal, record.unready, record.cordon)
    times = [part.retry_at for part in parts if part]
    return min((time - now for time in times if time > now), default=math.inf)


def _is_under_way(reconciler: MachineReconciler) -> bool:
    """Whether the machine has a repair or order that can progress, so a sweep should wait."""
    failure = reconciler.observer.cloud_failure
    if reconciler.is_failing or (failure and not failure.kind.is_transient):
        return False
    return status.is_under_way(reconciler.record)


def _resolve(waiters: list[asyncio.Future[bool]], was_read: bool) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(was_read)


def _name_in_logs(reconciler: MachineReconciler) -> None:
    """Add the machine's name to everything that the current task logs."""
    bind_contextvars(machine=reconciler.record.machine.name)
