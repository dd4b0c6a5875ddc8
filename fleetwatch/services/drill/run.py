"""Run a drill: test what is safe to test first, give the order, and watch the cloud meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from fleetwatch import clouds
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.provider import Right
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.drill import DRILL, Drill, DrillCheck, DrillOutcome, failed, not_seen, passed
from fleetwatch.model.events import Change, Entry
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import drill, status
from fleetwatch.policy.diagnose import diagnose
from fleetwatch.policy.situation import Situation
from fleetwatch.services import Progress
from fleetwatch.services.arguments import user_name
from fleetwatch.services.drill.plan import DrillPlan
from fleetwatch.services.drill.recording import Recording, RecordingSshClient
from fleetwatch.services.drill.result import DrillResult
from fleetwatch.services.orders import OnEvent, OrderFollower, engine_for_orders
from fleetwatch.services.wording import split_hint
from fleetwatch.util.aio import background_tasks, run_for, wait_for_event
from fleetwatch.util.text import plural

_POLL_SECONDS = 0.2
_SEE_DOCTOR = "`fleetwatch doctor` says more"


class DrillRun:
    """One drill. Whoever holds the fleet's lease makes the calls: a daemon, or this process."""

    def __init__(
        self,
        plan: DrillPlan,
        fleets: Sequence[Fleet],
        deps: Dependencies,
        recording: Recording | None,
        progress: Progress,
        on_event: OnEvent,
    ) -> None:
        self._plan, self._fleets, self._deps = plan, fleets, deps
        self._recording, self._progress, self._on_event = recording, progress, on_event
        self._fleet, self._machine = plan.fleet, plan.machine
        self._provider = clouds.provider_of(plan.fleet)
        self._watcher = self._provider.drill_watcher(plan.fleet, plan.machine, evicts=plan.evicts)
        self._wakers: list[asyncio.Event] = []  # of the watcher's reads
        self._rights: list[Right] = []
        self._rights_took: float | None = None
        self._probe = not_seen("probe", "it had not finished when the drill ended")
        self._follower: OrderFollower | None = None  # set just before the order is given
        self._order: Order | None = None
        self._refusal: DrillCheck | None = None
        self._is_withdrawn = False
        self._record: MachineRecord | None = None
        self._pending: list[Order] = []  # for this machine, in the inbox
        self._is_finished = False

    async def run(self, timeout: float, interrupted: asyncio.Event) -> DrillResult:
        began = time.monotonic()
        try:
            await run_for(timeout, self._drill(self._deps.now() + timeout), interrupted)
        finally:
            await self._watcher.close()
        if self._follower:
            await self._read_store()
            if interrupted.is_set():
                await self._withdraw()
            await self._follower.catch_up()
        return self._result(time.monotonic() - began)

    async def _drill(self, deadline: float) -> None:
        await self._test_rights()
        self._probe = await self._probe_guest(self._machine)
        lacks_right = any(right.granted is False and not right.otherwise for right in self._rights)
        if lacks_right or self._probe.outcome is not DrillOutcome.PASS:
            self._is_finished = True  # never stop what we could not start, or could not verify
            return
        await asyncio.gather(*(read() for read in self._watcher.reads()))
        async with background_tasks() as tasks:
            for read in self._watcher.reads():
                tasks.create_task(self._keep_reading(read))
            # The engine ends with the repair, so that cron's sweeps go on while the log is awaited.
            async with engine_for_orders(self._fleets, self._deps, [self._fleet.name]):
                await self._give_and_follow(deadline)
            if self._refusal:
                return
            if self._recording and self._record and self._record.verdict:
                await self._probe_guest(self._record.machine)
            await self._await_cloud()
        self._is_finished = True

    async def _test_rights(self) -> None:
        began, machines = time.monotonic(), [self._machine]
        actions = dict.fromkeys(self._plan.remedy.actions, machines)
        try:
            self._rights = await self._provider.rights(self._fleet, machines, actions)
        except CloudError as error:
            self._rights = [Right("any permission", None, error.failure.message)]
        self._rights_took = time.monotonic() - began

    async def _probe_guest(self, machine: Machine) -> DrillCheck:
        """The repair's own probes run your checks and read your jobs' logs. This one does not."""
        fleet = self._fleet.model_copy(update={"check": (), "logs": (), "log_units": ()})
        record, began = MachineRecord(fleet.name, machine), time.monotonic()
        client = RecordingSshClient(self._deps.store, self._recording)
        prober = SshProber(client)
        try:
            result = await prober.probe(record, fleet)
            while (codes := {symptom.code for symptom in result.symptoms}) >= {"smi.timeout"}:
                if "smi.hung" in codes:
                    break
                await asyncio.sleep(_POLL_SECONDS)
                result = await prober.probe(record, fleet)
        finally:
            await prober.close()
        took = time.monotonic() - began
        for finding in diagnose(result, record, Situation(fleet, self._deps.now())):
            if finding.verdict.is_fault:
                return failed("probe", finding.message, "choose a healthy machine", took)
            if not finding.verdict.is_fit:
                return failed("probe", *split_hint(finding.message, _SEE_DOCTOR), took)
        return passed(
            "probe", f"it is fit for work, with {plural(len(result.gpus or ()), 'GPU')}", took
        )

    async def _keep_reading(self, read: Callable[[], Awaitable[None]]) -> None:
        woken = asyncio.Event()
        self._wakers.append(woken)
        while True:
            await wait_for_event(woken, min(self._fleet.interval, self._fleet.lags.between_reads))
            woken.clear()
            await read()

    async def _give_and_follow(self, deadline: float) -> None:
        while await self._read_store() is None:  # an order for an unlisted machine is dropped
            await asyncio.sleep(_POLL_SECONDS)
        assert self._record
        # The question may have waited long for its answer, and a new order replaces an earlier one.
        if self._pending or drill.is_busy(self._record) or self._record.faults:
            message = "it has had a fault, a repair or an order since the drill was planned"
            self._refusal = failed("order", message, "`fleetwatch status` shows which")
            return
        self._follower = await OrderFollower.start(
            self._deps.store, self._is_relevant, self._on_event
        )
        at, by = self._deps.clock(), user_name()
        kind = OrderKind.REBOOT if self._plan.remedy is Remedy.REBOOT else OrderKind.MOVE
        self._order = Order(kind, by, at.steady, drill=Drill(deadline, self._plan.evicts))
        await self._deps.store.inbox.give(
            self._order,
            [(self._fleet.name, self._machine.id)],
            Change(self._record).log("order.given", f"{by} ordered a drill", code=DRILL).events,
            at,
        )
        await self._follower.until(self._is_over)

    async def _withdraw(self) -> None:
        """Replace our order with one that has lapsed, so that nothing stops the machine later."""
        order, record, at = self._order, self._record, self._deps.clock()
        if order and record and drill.can_withdraw(order, record, self._pending):
            lapsed = replace(order, at=at.steady, drill=Drill(begin_by=0))
            to = [(self._fleet.name, self._machine.id)]
            await self._deps.store.inbox.give(lapsed, to, (), at)
            self._is_withdrawn = True

    def _is_relevant(self, entry: Entry) -> bool:
        return entry.get("machine_id") == self._machine.id and entry.get("hook") != Hook.ON_EVENT

    async def _is_over(self) -> bool:
        """Unlike `repair`, a drill stays for a start that waits for capacity."""
        record = await self._read_store()
        is_going_on = record and (record.owed_start or status.is_order_in_progress(record))
        return not (self._pending or is_going_on)

    async def _read_store(self) -> MachineRecord | None:
        store, before = self._deps.store, self._record
        # Read the inbox before the records, or an order that moves between them is missed.
        inbox = await store.inbox.snapshot(self._fleet.name)
        self._pending = [
            pending.order
            for pending in inbox.pending_orders
            if pending.machine_id in (self._machine.id, None)
        ]
        found = await store.history.fleet_records(self._fleet.name, [self._machine.id])
        record = self._record = next((record for record in found if not record.departed), None)
        if before and record and before.machine.power is not record.machine.power:
            for woken in self._wakers:  # some states last only seconds
                woken.set()
        return record

    async def _await_cloud(self) -> None:
        assert self._follower
        if not drill.has_made_every_call(self._follower.events, self._plan.remedy):
            return
        if awaited := self._watcher.awaited():
            self._progress.tell(f"The repair is over. Waiting for {awaited}; Ctrl-C is safe.")
        while self._watcher.awaited():
            await asyncio.sleep(_POLL_SECONDS)

    def _result(self, took: float) -> DrillResult:
        plan, record = self._plan, self._record
        events = self._follower.events if self._follower else []
        has_called = drill.has_made_every_call(events, plan.remedy)
        checks = [*self._check_rights(has_called=has_called), self._probe]
        checks += [self._refusal] if self._refusal else []
        if events:
            checks += drill.check_steps(events, plan.remedy, self._fleet, evicts=plan.evicts)
            checks += [*drill.check_outcome(events, plan.remedy), *self._watcher.checks()]
        is_unfinished = record and (
            record.order or record.unready or status.is_order_in_progress(record)
        )
        return DrillResult(
            plan,
            checks,
            events,
            took,
            is_finished=self._is_finished,
            owes_start=bool(events and record and record.owed_start),
            order_stands=bool(events and (self._pending or is_unfinished)),
            is_withdrawn=self._is_withdrawn,
        )

    def _check_rights(self, *, has_called: bool) -> Iterator[DrillCheck]:
        took, rights = self._rights_took, list(dict.fromkeys(self._rights))
        denied: dict[tuple[str, str, str], list[str]] = {}
        for right in (right for right in rights if right.granted is False):
            denied.setdefault((right.detail, right.otherwise, right.hint), []).append(right.name)
        for (detail, otherwise, hint), names in denied.items():
            message = f"denied {', '.join(names)} {detail}"
            if otherwise:  # a repair works without it
                yield not_seen("rights", f"{message}, so {otherwise}", hint or _SEE_DOCTOR, took)
            else:
                yield failed("rights", message, hint or _SEE_DOCTOR, took)
        if denied or not rights:
            return
        if has_called:
            yield passed("rights", "the cloud accepted every call of the repair", took)
        else:
            yield not_seen("rights", "no call was denied, but not every call was made")
