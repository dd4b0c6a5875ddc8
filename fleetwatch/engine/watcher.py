"""One machine's task: observe, let policy decide, carry that out. It holds no rules itself."""

import asyncio
from collections.abc import Callable

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.engine import fence, pace
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.senses import Senses
from fleetwatch.engine.world import Turnstile, World, wait_for
from fleetwatch.model.event import Change
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.record import Record
from fleetwatch.policy import calls, hooks
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.decide import decide, resumed
from fleetwatch.policy.steps import Answer

_SHORTEST_REST = 0.01


class Watcher:
    def __init__(
        self, machine_id: str, arbiter: Arbiter, cloud: Cloud, world: World, faults: Faults
    ) -> None:
        self.id = machine_id
        self.senses = Senses(machine_id, arbiter, cloud, world)
        self.has_work = True  # it was woken or is acting, and that turn has not ended
        self.has_observed = asyncio.Event()
        self.acting: asyncio.Task[Change] | None = None
        self._arbiter, self._cloud, self._world, self._faults = arbiter, cloud, world, faults
        self._woken = asyncio.Event()
        self._askers: list[asyncio.Future[bool]] = []
        self._read_asked = False

    @property
    def record(self) -> Record:
        return self._arbiter.records[self.id]

    def wake(self) -> None:
        self.has_work = True
        self._woken.set()
        if pace.is_leaving(self.record):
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

    async def run(self, turnstile: Turnstile, after_turn: Callable[["Watcher"], None]) -> None:
        with self._faults.contained(self.id):
            await self._arbiter.note(self.id, resumed)
        while not self.record.departed:
            await turnstile.enter()
            self._woken.clear()
            with self._faults.contained(self.id):
                await self._observe()
                await self._decide()
            self.has_work = self._woken.is_set()
            after_turn(self)
            if not self.record.departed:
                await wait_for(self._woken, self._rest())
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
                self._world.prober.forget(self.id)  # its connection may have died without a word
            was_read = not self.senses.in_doubt
        finally:
            self.has_observed.set()
            _answer(askers, was_read)

    def _rest(self) -> float:
        if self.id in self._faults:
            return self._arbiter.fleet.interval
        retry = pace.until_retry(self.record, self._world.now())
        return max(min(self.senses.rest(), retry), _SHORTEST_REST)

    def _preview(self) -> Change:
        """Policy is pure, so it can be asked what it would do before the evidence is renewed."""
        return decide(self.record, self._arbiter.situation(self.record, fresh=True))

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
        self.acting = fence.spawn(self._arbiter.lease, self._act())
        change = await asyncio.shield(self.acting)
        if change.hook:
            await self._run_hook(change.hook)
        if change.hook or _stage(self.record) != _stage(before):
            self.wake()  # the next step, or the next decision, need not wait

    async def _act(self) -> Change:
        def rule(record: Record) -> Change:
            senses = self.senses
            situation = self._arbiter.situation(record, senses.are_fresh, senses.cloud_failure)
            return decide(record, situation)

        change = await self._arbiter.apply(self.id, rule)
        if change.call:
            await self._send(change.call)
        return change

    async def _send(self, action: Action) -> None:
        record, situation = self.record, self._arbiter.situation
        try:
            token = await self._cloud.begin(action, record.machine, force=calls.is_forced(record))
            answer = Answer(token)
        except CloudError as error:
            answer = Answer(failure=error.failure, jitter=self._world.random.random())
        self.senses.outdate()
        await self._arbiter.apply(
            self.id, lambda record: repairs.answered(record, answer, situation(record))
        )

    async def _run_hook(self, hook: Hook) -> None:
        record, arbiter = self.record, self._arbiter
        run = self._world.commands.run_hook(
            hook, arbiter.fleet, record.machine, hooks.facts(record)
        )
        running = fence.spawn(arbiter.lease, run)
        try:
            if hook.runs_on_guest and not await self._watch_during(hook, running):
                return
            result = await running
        finally:
            running.cancel()
        await arbiter.apply(
            self.id, lambda record: hooks.ran(record, hook, result, arbiter.situation(record))
        )

    async def _watch_during(self, hook: Hook, running: asyncio.Task[HookResult]) -> bool:
        """A drain can take hours. Returns False as soon as it is no longer worth waiting for."""
        arbiter, before = self._arbiter, self.record
        running.add_done_callback(lambda _: self._woken.set())
        while True:
            await wait_for(self._woken, self._rest())
            self._woken.clear()
            if running.done():
                return True
            with self._faults.contained(self.id):
                await self._observe()
                await arbiter.apply(
                    self.id,
                    lambda record: hooks.while_running(record, hook, arbiter.situation(record)),
                )
            if not hooks.is_still_awaited(hook, before, self.record):
                return False


def _answer(askers: list[asyncio.Future[bool]], was_read: bool) -> None:
    for asker in askers:
        if not asker.done():
            asker.set_result(was_read)


def _stage(record: Record) -> object:
    return record.repair and record.repair.step, record.refusal, record.order
