"""`repair`, `down` and `up`: an order for machines or whole fleets."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.world import World
from fleetwatch.model.event import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hooks import Hook
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Remedy
from fleetwatch.model.text import count, plain
from fleetwatch.policy import order_progress, standing
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.reports import status_json
from fleetwatch.services.order_follower import (
    OnEvent,
    OrderFollower,
    OrderResult,
    engine_for_orders,
)
from fleetwatch.services.targets import Target, person
from fleetwatch.util.time_limit import run_for

VERBS = {
    OrderKind.MOVE: "move",
    OrderKind.REBOOT: "reboot",
    OrderKind.DOWN: "stop",
    OrderKind.UP: "start",
}


@dataclass(frozen=True, slots=True)
class _Reading:
    """What the store says of an order's machines."""

    records: dict[str, Record]  # by machine id
    is_in_inbox: bool = True  # some fleet has yet to take the order
    failure: str | None = None  # of the listing that a whole fleet's order waits for
    restrictions: dict[str, Restrictions] = field(default_factory=dict)  # by fleet


class MachineOrder:
    """One order, from when it is given until its result."""

    def __init__(
        self, kind: OrderKind, targets: Sequence[Target], fleets: Sequence[Fleet], world: World
    ) -> None:
        self._kind, self._targets, self._fleets, self._world = kind, targets, fleets, world
        self._fleet_named = {fleet.name: fleet for fleet in fleets}
        self._machine_ids: dict[str, set[str | None]] = {}  # by fleet; None is all of it
        for target in targets:
            self._machine_ids.setdefault(target.fleet, set()).add(target.machine_id)
        self._named = {target.machine_id for target in targets}
        self._given_at = 0.0
        self._latest = _Reading({})

    async def run(
        self, timeout: float, interrupted: asyncio.Event, on_event: OnEvent
    ) -> OrderResult:
        def tell(entry: Entry) -> None:
            if (entry["event"], entry.get("hook")) != ("hook.succeeded", Hook.ON_EVENT):
                on_event(entry)

        follower = await OrderFollower.start(self._world.store, self._is_relevant, tell)
        await self._give()
        async with engine_for_orders(self._fleets, self._world, self._machine_ids) as engine:
            await run_for(timeout, self._follow(follower, engine), interrupted)
        self._latest = await self._read()
        await follower.catch_up()
        return self._result(follower.events)

    async def _give(self) -> None:
        at, by, kind = self._world.clock(), person(), self._kind
        self._given_at = at.steady
        reason = f"{by} ordered a {VERBS[kind]}"
        await self._world.store.desk.give(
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
        is_in_progress = any(map(order_progress.is_in_progress, latest.records.values()))
        return bool(latest.failure) or not (latest.is_in_inbox or is_in_progress)

    async def _read(self) -> _Reading:
        store = self._world.store
        records: dict[str, Record] = {}
        is_in_inbox, failure, restrictions = False, None, {}
        for fleet, ids in self._machine_ids.items():
            # Read the inbox before the records, or an order that moves between them is missed.
            tray = await store.desk.tray(fleet)
            waiting = [slip for slip in tray.slips if slip.machine_id in ids]
            restrictions[fleet] = Restrictions(self._fleet_named[fleet], self._fleets, tray.holds)
            listing, stored = await store.load(fleet)
            is_whole = None in ids
            records |= {
                record.machine.id: record
                for record in stored
                if is_whole or record.machine.id in ids
            }
            is_in_inbox |= bool(waiting)
            if waiting and is_whole and listing.failure and listing.tried_at > self._given_at:
                failure = listing.failure.message
        return _Reading(records, is_in_inbox, failure, restrictions)

    def _is_relevant(self, entry: Entry) -> bool:
        machine_id = entry.get("machine_id")
        return entry["fleet"] in self._machine_ids and (
            machine_id is None or machine_id in self._named or machine_id in self._latest.records
        )

    def _situation(self, record: Record) -> Situation:
        return Situation(
            self._fleet_named[record.fleet],
            self._world.now(),
            machine=record.machine,
            restrictions=self._latest.restrictions[record.fleet],
        )

    def _result(self, events: Sequence[Entry]) -> OrderResult:
        latest = self._latest
        machines = [
            standing.standing(record, self._situation(record)) for record in latest.records.values()
        ]
        kinds = [entry["event"] for entry in events]
        done, failed = kinds.count("order.done"), kinds.count("order.failed")
        pending = [machine for machine in machines if machine.record.order]
        unwell = [
            machine for machine in machines if machine.needs_attention and not machine.record.order
        ]

        notes = [
            plain(f"{machine.record.machine.name}: {machine.note}") for machine in pending + unwell
        ]
        if latest.failure:
            notes.append(f"The fleet cannot be listed: {latest.failure}")
        summary = f"Done for {count(done, 'machine')}"
        summary += f", and failed for {failed}." if failed else "."
        if pending or latest.is_in_inbox:
            summary += " The rest of the order stands, for the daemon or the next sweep."

        if latest.failure or any(
            order_progress.is_blocked_by_cloud(machine.record) for machine in pending
        ):
            code = ExitCode.UNREACHABLE
        elif failed or pending or unwell or latest.is_in_inbox or not done:
            code = ExitCode.ATTENTION
        else:
            code = ExitCode.OK
        subjects = {"machines": [status_json.machine(machine) for machine in machines]}
        return OrderResult(subjects, events, notes, summary, code)
