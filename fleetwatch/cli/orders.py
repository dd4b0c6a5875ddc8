"""`repair`, `down` and `up`: leave an order in the store, and follow it there to its end.

Whoever holds the fleet's lease carries it out: a daemon, a sweep, or else this process.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli import document, targets
from fleetwatch.cli.process import acting, duration_option, on_stop_signal, say
from fleetwatch.cli.targets import Target
from fleetwatch.config.settings import Config
from fleetwatch.engine.engine import Engine
from fleetwatch.model.block import BlockCode
from fleetwatch.model.event import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hooks import Hook
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Remedy
from fleetwatch.model.text import count, plain
from fleetwatch.notify.sentences import sentence, stamped
from fleetwatch.policy import standing
from fleetwatch.policy.situation import Situation

_VERBS = {
    OrderKind.MOVE: "move",
    OrderKind.REBOOT: "reboot",
    OrderKind.DOWN: "stop",
    OrderKind.UP: "start",
}
_POLL_SECONDS = 0.2


@dataclass
class Errand:
    kind: OrderKind
    as_json: bool
    events: list[Entry] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    untaken: bool = True
    failure: str | None = None  # of the listing that a whole fleet's order waits for
    _seq: int = 0
    _given_at: float = 0

    async def run(
        self, names: Sequence[str], config_file: Path | None, timeout: str, yes: bool
    ) -> ExitCode:
        seconds = duration_option("--timeout", timeout)
        config = app.read_config(config_file)
        # A fleet can be named before it was ever listed, but a machine cannot.
        by_fleet = all(name.rstrip("/") in {each.name for each in config.fleet} for name in names)
        async with app.opened(config, create=by_fleet) as state:
            chosen = await targets.resolve(names, config, state.store)
            if not yes:
                targets.confirm(_VERBS[self.kind], chosen)
            await self._give(chosen, state)
            fleets = {each.fleet for each in chosen}
            with acting():
                async with app.obeying(config, state, fleets, self.kind) as engine:
                    following = asyncio.create_task(self._follow(chosen, state, engine))
                    on_stop_signal(following.cancel, ExitCode.ATTENTION)
                    await asyncio.wait([following], timeout=seconds)
                    if following.done() and not following.cancelled():
                        following.result()
                    following.cancel()
            await self._read(chosen, state)
            return self._report(config, state.clock().steady)

    async def _give(self, chosen: Sequence[Target], state: app.State) -> None:
        at, by = state.clock(), targets.person()
        self._seq, self._given_at = await state.store.last_seq(), at.steady
        reason = f"{by} ordered a {_VERBS[self.kind]}"
        await state.store.desk.give(
            Order(self.kind, by, at.steady),
            [(each.fleet, each.machine_id) for each in chosen],
            [each.event("order.given", reason, code=self.kind) for each in chosen],
            at,
        )

    async def _follow(self, chosen: Sequence[Target], state: app.State, engine: Engine) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._read(chosen, state)
            if self.failure or not (self.untaken or any(map(_is_going, self.records))):
                break
        if any(entry.get("remedy") == Remedy.REPLACE for entry in self.events):
            await engine.settled(follow_through=True)  # a machine given up is owed its successor

    async def _read(self, chosen: Sequence[Target], state: app.State) -> None:
        store = state.store
        records: dict[str, Record] = {}
        self.untaken, self.failure = False, None
        for fleet in {each.fleet for each in chosen}:
            ids = {each.machine_id for each in chosen if each.fleet == fleet}
            # The tray first: an order leaves it only as it enters the records.
            untaken = any(slip.machine_id in ids for slip in (await store.desk.tray(fleet)).slips)
            listing, found = await store.load(fleet)
            records |= {r.machine.id: r for r in found if None in ids or r.machine.id in ids}
            self.untaken |= untaken
            if untaken and None in ids and listing.failure and listing.tried_at > self._given_at:
                self.failure = listing.failure.message
        self.records = list(records.values())
        named = {each.machine_id for each in chosen} | set(records)
        while entries := await store.events_after(self._seq):
            self._seq = entries[-1]["seq"]
            for entry in entries:
                in_fleet = any(each.fleet == entry["fleet"] for each in chosen)
                if in_fleet and entry.get("machine_id") in (None, *named):
                    self._tell(entry)

    def _tell(self, entry: Entry) -> None:
        self.events.append(entry)
        if (entry["event"], entry.get("hook")) != ("hook.succeeded", Hook.ON_EVENT):
            say(stamped(sentence(entry)), sys.stderr if self.as_json else sys.stdout)

    def _report(self, config: Config, now: float) -> ExitCode:
        fleets = {fleet.name: fleet for fleet in config.fleet}
        machines = [standing.standing(r, Situation(fleets[r.fleet], now)) for r in self.records]
        ended = [each["event"] for each in self.events]
        done, failed = ended.count("order.done"), ended.count("order.failed")
        pending = [each for each in machines if each.record.order]
        unwell = [each for each in machines if each.needs_attention and not each.record.order]

        lines = [plain(f"{each.record.machine.name}: {each.note}") for each in pending + unwell]
        summary = f"Done for {count(done, 'machine')}{f', and failed for {failed}' * bool(failed)}."
        if self.failure:
            lines.append(f"The fleet cannot be listed: {self.failure}")
        if pending or self.untaken:
            summary += " The rest of the order stands, for the daemon or the next sweep."
        unreachable = self.failure or any(_is_cut_off(each.record) for each in pending)
        unfinished = failed or pending or unwell or self.untaken or not done
        code = ExitCode.UNREACHABLE if unreachable else ExitCode(bool(unfinished))
        if self.as_json:
            report = {"machines": list(map(document.machine, machines)), "events": self.events}
            say(json.dumps({**report, "summary": summary, "exit_code": code}, indent=2))
        else:
            say("\n".join([*lines, summary]))
        return code


def _is_cut_off(record: Record) -> bool:
    return record.block is not None and record.block.code is BlockCode.CLOUD


def _is_going(record: Record) -> bool:
    if standing.is_under_way(record):
        return True
    if record.order:
        waits = (BlockCode.LIMIT, BlockCode.HANDOVER)
        waits_its_turn = record.block is not None and record.block.code in waits
        return record.repair is None and (record.block is None or waits_its_turn)
    unready = record.unready
    return record.is_fit and unready is not None and unready.ordered and not unready.retry_at
