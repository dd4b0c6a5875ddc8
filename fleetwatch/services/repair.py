"""`repair`, `down` and `up`: an order for machines or whole fleets."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hooks import Hook
from fleetwatch.model.jobs import JOBS
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import status
from fleetwatch.policy.jobs.situation import FINAL_PHASES
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.reports.status import machine_json
from fleetwatch.services.arguments import Target, user_name
from fleetwatch.services.orders import OnEvent, OrderFollower, OrderResult, engine_for_orders
from fleetwatch.util.aio import run_for
from fleetwatch.util.text import plain, plural

VERBS = {
    OrderKind.MOVE: "move",
    OrderKind.REBOOT: "reboot",
    OrderKind.DOWN: "stop",
    OrderKind.UP: "start",
}


@dataclass(frozen=True, slots=True)
class _OrderState:
    """What the store says of an order's machines."""

    records: dict[str, MachineRecord]  # by machine id
    is_in_inbox: bool = True  # some fleet has yet to take the order
    failure: str | None = None  # why the listing that a whole fleet's order waits for failed
    restrictions: dict[str, Restrictions] = field(default_factory=dict)  # by fleet


class MachineOrder:
    """An order for some machines: given through the store, and followed to its result."""

    def __init__(
        self,
        kind: OrderKind,
        targets: Sequence[Target],
        fleets: Sequence[Fleet],
        deps: Dependencies,
    ) -> None:
        self._kind, self._targets, self._fleets, self._deps = kind, targets, fleets, deps
        self._fleet_named = {fleet.name: fleet for fleet in fleets}
        self._machine_ids: dict[str, set[str | None]] = {}  # by fleet; None means the whole fleet
        for target in targets:
            self._machine_ids.setdefault(target.fleet, set()).add(target.machine_id)
        self._named = {target.machine_id for target in targets}
        self._given_at = 0.0
        self._latest = _OrderState({})

    async def run(
        self, timeout: float, listen_for_stop: Callable[[], asyncio.Event], on_event: OnEvent
    ) -> OrderResult:
        def tell(entry: Entry) -> None:
            if (entry["event"], entry.get("hook")) != ("hook.succeeded", Hook.ON_EVENT):
                on_event(entry)

        follower = await OrderFollower.start(self._deps.store, self._is_relevant, tell)
        await self._give()
        interrupted = listen_for_stop()  # not earlier: until now, Ctrl-C must abort the order
        async with engine_for_orders(self._fleets, self._deps, self._machine_ids) as engine:
            await run_for(timeout, self._follow(follower, engine), interrupted)
        self._latest = await self._read()
        await follower.catch_up()
        result = self._result(follower.events)
        return replace(result, notes=[*result.notes, *await self._ended_jobs_notes()])

    async def _give(self) -> None:
        at, by, kind = self._deps.clock(), user_name(), self._kind
        self._given_at = at.steady
        reason = f"{by} ordered a {VERBS[kind]}"
        await self._deps.store.inbox.give(
            Order(kind, by, at.steady),
            [(target.fleet, target.machine_id) for target in self._targets],
            [target.event("order.given", reason, code=kind) for target in self._targets],
            at,
        )

    async def _follow(self, follower: OrderFollower, engine: Engine) -> None:
        await follower.until(self._is_over)
        if any(entry.get("remedy") == Remedy.REPLACE for entry in follower.events):
            await engine.settled(follow_through=True)  # until the replacement is launched

    async def _is_over(self) -> bool:
        latest = self._latest = await self._read()
        is_in_progress = any(map(status.is_order_in_progress, latest.records.values()))
        return bool(latest.failure) or not (latest.is_in_inbox or is_in_progress)

    async def _read(self) -> _OrderState:
        store = self._deps.store
        records: dict[str, MachineRecord] = {}
        is_in_inbox, failure, restrictions = False, None, {}
        for fleet, ids in self._machine_ids.items():
            # Read the inbox before the records, or an order that moves between them is missed.
            snapshot = await store.inbox.snapshot(fleet)
            waiting = [pending for pending in snapshot.pending_orders if pending.machine_id in ids]
            restrictions[fleet] = Restrictions(
                self._fleet_named[fleet], self._fleets, snapshot.holds
            )
            fleet_record, stored = await store.load(fleet)
            is_whole = None in ids
            records |= {
                record.machine.id: record
                for record in stored
                if is_whole or record.machine.id in ids
            }
            is_in_inbox |= bool(waiting)
            if (
                waiting
                and is_whole
                and fleet_record.failure
                and fleet_record.tried_at > self._given_at
            ):
                failure = fleet_record.failure.message
        return _OrderState(records, is_in_inbox, failure, restrictions)

    def _is_relevant(self, entry: Entry) -> bool:
        machine_id = entry.get("machine_id")
        return entry["fleet"] in self._machine_ids and (
            machine_id is None or machine_id in self._named or machine_id in self._latest.records
        )

    def _situation(self, record: MachineRecord) -> Situation:
        return Situation(
            self._fleet_named[record.fleet],
            self._deps.now(),
            machine=record.machine,
            restrictions=self._latest.restrictions[record.fleet],
        )

    async def _ended_jobs_notes(self) -> list[str]:
        """`up` starts machines, but no job that has ended, which is easy to miss."""
        notes = []
        for fleet in self._machine_ids if self._kind is OrderKind.UP else ():
            jobs = await self._deps.store.documents(fleet, JOBS)
            notes += [
                f"Job {job.name} is not launched, because its state is {job.phase}. "
                f"To run it again: fleetwatch job start {job.name}"
                for spec in self._fleet_named[fleet].supervised
                if (job := jobs.get(spec.name)) and job.phase in FINAL_PHASES
            ]
        return notes

    def _result(self, events: Sequence[Entry]) -> OrderResult:
        latest = self._latest
        machines = [
            status.machine_status(record, self._situation(record))
            for record in latest.records.values()
        ]
        kinds = [entry["event"] for entry in events]
        done, failed = kinds.count("order.done"), kinds.count("order.failed")
        pending = [machine for machine in machines if machine.record.order]
        in_trouble = [
            machine for machine in machines if machine.needs_attention and not machine.record.order
        ]

        notes = [
            plain(f"{machine.record.machine.name}: {machine.note}", 1000)
            for machine in pending + in_trouble
        ]
        if latest.failure:
            notes.append(f"The fleet cannot be listed: {latest.failure}")
        summary = f"Done for {plural(done, 'machine')}"
        summary += f", and failed for {failed}." if failed else "."
        if pending or latest.is_in_inbox:
            summary += " The daemon or the next sweep will carry out the rest of the order."

        if latest.failure or any(status.is_blocked_by_cloud(machine.record) for machine in pending):
            code = ExitCode.UNREACHABLE
        elif failed or pending or in_trouble or latest.is_in_inbox or not done:
            code = ExitCode.ATTENTION
        else:
            code = ExitCode.OK
        subjects = {"machines": [machine_json(machine) for machine in machines]}
        return OrderResult(subjects, events, notes, summary, code)
