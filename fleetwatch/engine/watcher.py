"""One machine's task: look, probe, let policy decide, make the call. It holds no rules itself."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.engine import pace
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.world import World, monotonic, wait_for
from fleetwatch.model.event import Change
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.operation import Failure
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Step
from fleetwatch.model.report import Report
from fleetwatch.policy import calls, diagnose
from fleetwatch.policy.decide import decide

_FRESH_SECONDS = 5  # the age past which evidence is gathered again before a call


class Watcher:
    def __init__(
        self, machine_id: str, arbiter: Arbiter, cloud: Cloud, world: World, faults: Faults
    ) -> None:
        self.id = machine_id
        self.has_work = True  # it was woken, and has not yet had that turn
        self.has_observed = asyncio.Event()
        self.cloud_failure: Failure | None = None  # of the latest direct read
        self.call: asyncio.Task[None] | None = None
        self._arbiter, self._cloud, self._world, self._faults = arbiter, cloud, world, faults
        self._fleet = arbiter.fleet
        self._woken = asyncio.Event()
        self._went_off = asyncio.Event()
        self._in_doubt = False
        self._answered = True
        self._moving_since: float | None = None
        self._looked_at = self._probed_at = self._probe_due = -math.inf
        self._quiet_until = self._poll_due = -math.inf

    @property
    def record(self) -> Record:
        return self._arbiter.records[self.id]

    def wake(self, *, look: bool = False) -> None:
        self.has_work = True
        self._in_doubt |= look
        self._woken.set()
        if self.record.machine.power is not Power.RUNNING:
            self._went_off.set()

    async def run(self, after_turn: Callable[["Watcher"], None]) -> None:
        with self._faults.contained(self.id):
            await self._arbiter.apply(self.id, calls.resumed)
        while not self.record.departed:
            self._woken.clear()
            with self._faults.contained(self.id):
                await self._observe()
                self.has_observed.set()
                await self._decide()
            self.has_observed.set()
            self.has_work = self._woken.is_set()
            after_turn(self)
            if not self.record.departed:
                await wait_for(self._woken, self._rest())

    async def _observe(self) -> None:
        record = self.record
        if self._in_doubt or pace.is_moving(record, self._fleet) or self._first_of_a_repair():
            await self._look()
        new_boot = self.record.findings is None
        if new_boot or monotonic() >= self._probe_due:
            await self._probe()

    def _first_of_a_repair(self) -> bool:
        return self.record.repair is not None and self._looked_at == -math.inf

    async def _decide(self) -> None:
        def rule(record: Record, fresh: bool, failure: Failure | None) -> Change:
            return decide(record, self._arbiter.situation(record, fresh, failure))

        # Policy is pure, so it can be asked what it would do before the evidence is renewed.
        if not self.record.departed and rule(self.record, fresh=True, failure=None).call:
            self.has_work = True
            if monotonic() - self._looked_at > _FRESH_SECONDS or self.cloud_failure:
                await self._look()
            if monotonic() - self._probed_at > _FRESH_SECONDS:
                await self._probe()
        else:
            self.cloud_failure = self.cloud_failure if self._needs_cloud() else None

        async def act() -> None:
            change = await self._arbiter.apply(
                self.id, lambda record: rule(record, self._is_fresh(), self.cloud_failure)
            )
            if change.call:
                await self._send(change.call)

        before, refusal = self.record.repair, self.record.refusal
        # Shielded, so that a shutdown can let a stored intent become a stored answer.
        self.call = asyncio.create_task(act())
        await asyncio.shield(self.call)
        after = self.record.repair
        if (before and before.step) != (after and after.step) or self.record.refusal != refusal:
            self.wake()  # the next step, or the next decision, need not wait

    def _needs_cloud(self) -> bool:
        return self._in_doubt or self.record.repair is not None

    def _is_fresh(self) -> bool:
        # Both were renewed just now, but each may have had to wait for the other.
        limit = _FRESH_SECONDS + self._fleet.ssh.connect_timeout + self._fleet.ssh.probe_timeout
        running = self.record.machine.power is Power.RUNNING
        oldest = min(self._looked_at, self._probed_at) if running else self._looked_at
        return monotonic() - oldest <= limit

    async def _send(self, action: Action) -> None:
        answer: Callable[[Record], Change]
        try:
            token = await self._cloud.begin(action, self.record.machine)
            answer = partial(calls.accepted, token=token)
        except CloudError as error:
            now, jitter = self._world.now(), self._world.random.random()
            answer = partial(calls.rejected, failure=error.failure, now=now, jitter=jitter)
        self._arbiter.outdate_reads(self.id)
        self._moving_since = None
        self._poll_due = self._looked_at = -math.inf
        await self._arbiter.apply(self.id, answer)

    async def _look(self) -> None:
        if monotonic() < self._quiet_until:
            return
        asked_at, before = monotonic(), self.record.machine
        try:
            machine = await self._cloud.get(before)
            await self._arbiter.take_look(self.id, machine, asked_at)
            await self._poll(moved=machine is not None and machine.power is not before.power)
        except CloudError as error:
            self.cloud_failure = failure = error.failure
            pause = failure.retry_after or (0 if failure.kind.is_passing else self._fleet.interval)
            self._quiet_until = monotonic() + pause
            return
        self.cloud_failure, self._in_doubt, self._looked_at = None, False, asked_at
        if self.record.machine.power is not Power.RUNNING:
            self._probe_due = self._probed_at = -math.inf

    async def _poll(self, moved: bool) -> None:
        """Ask after the call when the cloud said to, or sooner if the machine shows its end."""
        repair, world = self.record.repair, self._world
        if repair is None or repair.token is None:
            return
        shows_end = self.record.machine.power is Power.STOPPED and (
            moved or repair.step is Step.STOP
        )
        if monotonic() < self._poll_due and not shows_end:
            return
        try:
            operation = await self._cloud.poll(repair.token)
        except CloudError as error:
            # The power state still shows how it goes, so this is no reason to halt.
            self._poll_due = monotonic() + (error.failure.retry_after or 0)
            return
        self._poll_due = monotonic() + (operation.retry_after or 0)
        jitter = world.random.random()
        await self._arbiter.apply(
            self.id, lambda record: calls.polled(record, operation, world.now(), jitter)
        )

    async def _probe(self) -> None:
        record = self.record
        if not pace.can_probe(record):
            return
        began = monotonic()
        report = await self._probe_while_running()
        if report and report.boot_id is None and record.verdict and record.verdict.is_fit:
            await self._look()  # a machine that falls silent has often just been evicted
        if report is None:
            return
        await self._arbiter.apply(
            self.id, lambda record: diagnose.probed(record, report, self._fleet, self._world.now())
        )
        self._answered, self._probed_at = report.answered, monotonic()
        self._probe_due = began + pace.between_probes(self.record, self._fleet, report.answered)

    async def _probe_while_running(self) -> Report | None:
        self._went_off.clear()
        probe = asyncio.create_task(self._world.prober.probe(self.record, self._fleet))
        off = asyncio.create_task(self._went_off.wait())
        try:
            await asyncio.wait([probe, off], return_when=asyncio.FIRST_COMPLETED)
            return probe.result() if probe.done() else None
        finally:
            probe.cancel()
            off.cancel()

    def _rest(self) -> float:
        record, now = self.record, monotonic()
        waits = [self._fleet.interval]
        if self.id in self._faults:
            return self._fleet.interval
        if retry := pace.until_retry(record, self._world.now()):
            waits.append(retry)
        if pace.is_moving(record, self._fleet) or self.cloud_failure:
            self._moving_since = self._moving_since or now
            waits.append(pace.between_looks(self._fleet, now - self._moving_since))
        else:
            self._moving_since = None
        if pace.can_probe(record):
            soonest = self._probed_at + pace.between_probes(record, self._fleet, self._answered)
            self._probe_due = min(self._probe_due, soonest)
            waits.append(self._probe_due - now)
        return max(min(waits), 0.01)
