"""`fleetwatch wait`. The store says when the fleet seems ready, and a look of our own decides."""

import asyncio
import math
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli import targets
from fleetwatch.cli.process import acting, duration_option, on_stop_signal
from fleetwatch.cli.progress import Progress
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.event import Change, Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.operation import Trouble
from fleetwatch.model.orders import Order
from fleetwatch.model.record import Record
from fleetwatch.model.text import span
from fleetwatch.notify.sentences import sentence
from fleetwatch.policy import gate
from fleetwatch.services.wait import look, words
from fleetwatch.services.wait.handover import Handover
from fleetwatch.services.wait.keeper import Keeper
from fleetwatch.services.wait.look import Source, View
from fleetwatch.store.errors import StoreError

_POLL_SECONDS = 0.5
_LONGEST_UNSEEN = 60  # however long the fleet's interval is
_TIME_FOR_A_LOOK = 60
_TIME_TO_STOP = 15  # it may have a stopped machine to tell of
_HOPELESS = (Trouble.DENIED, Trouble.CREDENTIALS, Trouble.NOT_FOUND, Trouble.UNSUPPORTED)
_TOLD = ("action.started", "action.failed", "order.failed", "repair.succeeded", "repair.failed")


async def run(
    name: str,
    config_file: Path | None,
    at_least: int | None,
    timeout: str,
    repair: bool,
    handover: Handover,
) -> ExitCode:
    seconds = duration_option("--timeout", timeout)
    config = app.read_config(config_file)
    fleet = targets.fleet_named(name, config)
    handover.check()
    # A terminal that closes must not leave a machine between its stop and its start.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    async with app.opened(config) as state:
        wait = Wait(config, fleet, state, at_least, repair, seconds)
        try:
            return await wait.run(handover)
        except StoreError as error:
            left = words.left_behind(wait.last_seen, is_alone=True)
            raise StoreError("\n".join([str(error), *left])) from None


class Wait:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        state: app.State,
        at_least: int | None,
        repair: bool,
        seconds: float,
    ) -> None:
        self._config, self._fleet, self._store, self._clock = (
            config,
            fleet,
            state.store,
            state.clock,
        )
        self._at_least, self._may_repair = at_least, repair or fleet.mode == "repair"
        self._began, self._seconds = state.clock().steady, seconds
        self._progress = Progress()
        self._keeper = Keeper(config, fleet, state, self._progress.tell)
        self._view: View | None = None  # the latest, once the first round is over
        self._looked_at, self._pause = -math.inf, 1.0
        self._answered: set[tuple[str, float | None]] = set()
        self._given: set[tuple[str, Order]] = set()
        self._events: list[Entry] = []
        self._seq = 0

    async def run(self, handover: Handover) -> ExitCode:
        self._seq = await self._store.last_seq()
        if advice := words.advice(self._fleet, self._may_repair, self._seconds):
            self._progress.tell(advice)
        with acting():
            async with self._keeper:
                waiting = asyncio.create_task(self._until_ready())
                on_stop_signal(waiting.cancel, ExitCode.ATTENTION, within=_TIME_TO_STOP)
                while not waiting.done() and (left := self._seconds - self._waited) > 0:
                    await self._show()
                    await asyncio.wait([waiting], timeout=min(left, _POLL_SECONDS))
                ending = "Interrupted" if waiting.cancelled() else "Timed out"
                waiting.cancel()
                await asyncio.wait([waiting])
        is_alone = await self._keeper.holder() is None
        await self._hear()
        self._progress.clear()

        last = await look.stored(self._store, self._fleet)
        view = self._view or last
        code = ExitCode.UNREACHABLE if view.trouble else ExitCode.ATTENTION
        if not waiting.cancelled():
            code, ending = (ExitCode.OK, "Ready") if waiting.result() else (code, "Gave up")
        tally = self._tally(view)
        summary = words.summary(f"{ending} after {span(self._waited)}", tally, view, code)
        notes = [*words.left_behind(last.records, is_alone), summary]
        more = {"needed": tally.needed, "events": self._events}
        return handover.finish(self._scene(view), tally, code, notes, **more)

    @property
    def last_seen(self) -> Sequence[Record]:
        return self._view.records if self._view else ()

    @property
    def _waited(self) -> float:
        return self._clock().steady - self._began

    async def _until_ready(self) -> bool:
        """False: no waiting will help."""
        # An engine would begin to repair machines that are not needed, and may leave one stopped.
        if self._at_least and self._fleet.mode == "repair" and await self._looks_ready():
            return True
        while True:
            stored = await self._keeper.view()
            self._answered |= {gate.boot_of(r) for r in stored.records if gate.has_answered(r)}
            failure = stored.state.failure
            # Only at the first listing: credentials that worked may be about to be renewed.
            if stored.source is Source.FAILED_ROUND and failure and failure.kind in _HOPELESS:
                self._view = stored
                return False
            if await self._is_ready(stored):
                latest = await look.stored(self._store, self._fleet)
                if not self._must_stay(latest):  # a repair may have begun while we looked
                    return True
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_ready(self, stored: View) -> bool:
        keeper, now, tally = self._keeper, self._clock().steady, self._tally(stored)
        is_current = keeper.is_current(stored)
        listed_at = stored.state.listed_at or 0
        if listed_at > self._looked_at or (keeper.is_us and not (is_current and tally.is_enough)):
            self._view = stored
        if not is_current:
            return not keeper.is_us and await self._looks_ready()  # our look would fare no better
        if tally.is_enough:
            if self._must_stay(stored):
                return False
            return stored.source is Source.OWN_ROUND or await self._looks_ready()
        await self._give(tally.orders, stored)
        is_overdue = now > max(listed_at, self._looked_at) + _LONGEST_UNSEEN
        return is_overdue and not self._must_stay(stored) and await self._looks_ready()

    async def _looks_ready(self) -> bool:
        if self._clock().steady < self._looked_at + self._pause:
            return False
        self._view = await look.afresh(self._config, self._fleet, self._store)
        self._looked_at = self._clock().steady
        self._pause = min(self._pause * 2, _LONGEST_UNSEEN)
        return not self._view.trouble and self._tally(self._view).is_enough

    def _must_stay(self, view: View) -> bool:
        """With us gone, nobody would start a machine that we stopped, or ready a drained one."""
        moving = gate.is_mid_repair(self._scene(view))
        return moving and self._keeper.is_us and self._waited < self._seconds - _TIME_FOR_A_LOOK

    async def _give(self, due: Mapping[str, Order], view: View) -> None:
        """Each order once, after one last knock: the store may not know that it has come up."""
        due = {key: order for key, order in due.items() if (key, order) not in self._given}
        if not (records := [each for each in view.records if each.machine.id in due]):
            return
        probe = self._keeper.world.prober.probe
        reports = await asyncio.gather(*(probe(record, self._fleet) for record in records))
        knocks = zip(records, reports, strict=True)
        self._answered |= {gate.boot_of(record) for record, report in knocks if report.answered}
        for record in records:
            key = record.machine.id
            latest = self._tally(await look.stored(self._store, self._fleet))
            if latest.orders.get(key) == (order := due[key]):
                self._given.add((key, order))
                reason = words.grounds(order, self._fleet)
                events = Change(record).log("order.given", reason, code=order.kind).events
                await self._store.desk.give(order, [(self._fleet.name, key)], events, self._clock())

    async def _show(self) -> None:
        await self._hear()
        if self._view:
            self._progress.show(words.state(self._tally(self._view), self._view), self._waited)
        else:
            self._progress.show("Listing and probing.", self._waited, in_pipes=False)

    async def _hear(self) -> None:
        while entries := await self._store.events_after(self._seq):
            self._seq = entries[-1]["seq"]
            for entry in entries:
                if entry["fleet"] == self._fleet.name:
                    self._events.append(entry)
                    if entry["event"] in _TOLD:
                        self._progress.tell(sentence(entry))

    def _tally(self, view: View) -> gate.Tally:
        return gate.tally(self._scene(view), self._at_least)

    def _scene(self, view: View) -> gate.Scene:
        return gate.Scene(
            self._fleet,
            self._clock().steady,
            view.records,
            view.holds,
            others=[each for each in self._config.fleet if each is not self._fleet],
            waiting_since=self._began,
            may_repair=self._may_repair,
            answered=self._answered,
        )
