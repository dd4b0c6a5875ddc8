"""`fleetwatch wait`. The store says when the fleet seems ready, and a look of our own decides."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.world import World
from fleetwatch.model.event import Change, Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.operation import Trouble
from fleetwatch.model.orders import Order
from fleetwatch.model.text import span
from fleetwatch.notify.sentences import sentence
from fleetwatch.policy import gate
from fleetwatch.services.order_follower import OrderFollower
from fleetwatch.services.progress import Progress
from fleetwatch.services.wait import fleet_view, messages
from fleetwatch.services.wait.fleet_view import Rehearse, Source, View
from fleetwatch.services.wait.host_list import HostList
from fleetwatch.services.wait.takeover import Takeover
from fleetwatch.store.errors import StoreError
from fleetwatch.util.backoff import backoff
from fleetwatch.util.time_limit import Cutoff, run_for

_POLL_SECONDS = 0.5
_LONGEST_UNSEEN = 60  # however long the fleet's interval is
_TIME_FOR_A_LOOK = 60
_HOPELESS = (Trouble.DENIED, Trouble.CREDENTIALS, Trouble.NOT_FOUND, Trouble.UNSUPPORTED)
_TOLD = ("action.started", "action.failed", "order.failed", "repair.succeeded", "repair.failed")
_ENDINGS = {
    True: "Ready",
    False: "Gave up",
    Cutoff.TIMED_OUT: "Timed out",
    Cutoff.INTERRUPTED: "Interrupted",
}


class Wait:
    """Waits until enough of a fleet is fit for work, and orders reboots for its stragglers."""

    def __init__(
        self,
        fleet: Fleet,
        configured: Sequence[Fleet],
        world: World,
        rehearse: Rehearse,
        progress: Progress,
        *,
        timeout: float,
        at_least: int | None = None,
        repair: bool = False,
    ) -> None:
        self._fleet, self._configured = fleet, configured
        self._world, self._store, self._rehearse = world, world.store, rehearse
        self._progress = progress
        self._at_least, self._may_repair = at_least, repair or fleet.mode == "repair"
        self._began, self._timeout = world.now(), timeout
        self._takeover = Takeover(fleet, configured, world, progress.tell)
        self._view: View | None = None  # the latest, once the first round is over
        self._looks, self._looked_at = 0, -math.inf  # our own dry runs
        self._answered: set[tuple[str, float | None]] = set()  # boots seen to offer SSH
        self._given: set[tuple[str, Order]] = set()  # with the machine's id

    async def run(self, interrupted: asyncio.Event) -> HostList:
        try:
            return await self._run(interrupted)
        except StoreError as error:
            left = messages.left_behind(self._view.records if self._view else (), is_alone=True)
            raise StoreError("\n".join([str(error), *left])) from None

    async def _run(self, interrupted: asyncio.Event) -> HostList:
        follower = await OrderFollower.start(self._store, self._is_relevant, self._tell)
        if advice := messages.advice(self._fleet, self._may_repair, self._timeout):
            self._progress.tell(advice)
        show = partial(self._show, follower)
        async with self._takeover:
            await show()
            ending = await run_for(
                self._timeout - self._waited,
                self._until_ready(),
                interrupted,
                meanwhile=show,
                every=_POLL_SECONDS,
            )
        is_alone = await self._takeover.holder() is None
        await follower.catch_up()

        last = await fleet_view.stored(self._store, self._fleet)
        view = self._view or last
        if ending is True:
            code = ExitCode.OK
        else:
            code = ExitCode.UNREACHABLE if view.trouble else ExitCode.ATTENTION
        tally = self._tally(view)
        return HostList(
            self._scene(view),
            tally,
            code,
            messages.summary(f"{_ENDINGS[ending]} after {span(self._waited)}", tally, view, code),
            notes=list(messages.left_behind(last.records, is_alone)),
            extra_json={"needed": tally.needed, "events": follower.events},
        )

    @property
    def _waited(self) -> float:
        return self._world.now() - self._began

    async def _until_ready(self) -> bool:
        """False: no waiting will help."""
        # An engine would begin to repair machines that are not needed, and may leave one stopped.
        if self._at_least and self._fleet.mode == "repair" and await self._looks_ready():
            return True
        while True:
            stored = await self._takeover.view()
            self._answered |= {
                gate.boot_of(record) for record in stored.records if gate.has_answered(record)
            }
            failure = stored.state.failure
            # Only at the first listing: credentials that worked may be about to be renewed.
            if stored.source is Source.FAILED_ROUND and failure and failure.kind in _HOPELESS:
                self._view = stored
                return False
            if await self._is_ready(stored):
                latest = await fleet_view.stored(self._store, self._fleet)
                if not self._must_stay(latest):  # a repair may have begun while we looked
                    return True
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_ready(self, stored: View) -> bool:
        takeover, now, tally = self._takeover, self._world.now(), self._tally(stored)
        is_current = takeover.is_current(stored)
        listed_at = stored.state.listed_at or 0
        if listed_at > self._looked_at or (
            takeover.holds_lease and not (is_current and tally.is_enough)
        ):
            self._view = stored
        if not is_current:
            return (
                not takeover.holds_lease and await self._looks_ready()
            )  # our look would fare no better
        if tally.is_enough:
            if self._must_stay(stored):
                return False
            return stored.source is Source.OWN_ROUND or await self._looks_ready()
        await self._give(tally.orders, stored)
        is_overdue = now > max(listed_at, self._looked_at) + _LONGEST_UNSEEN
        return is_overdue and not self._must_stay(stored) and await self._looks_ready()

    async def _looks_ready(self) -> bool:
        pause = backoff(self._looks, first=1, longest=_LONGEST_UNSEEN)
        if self._world.now() < self._looked_at + pause:
            return False
        self._view = await fleet_view.afresh(self._rehearse, self._fleet, self._store)
        self._looked_at = self._world.now()
        self._looks += 1
        return not self._view.trouble and self._tally(self._view).is_enough

    def _must_stay(self, view: View) -> bool:
        """With us gone, nobody would start a machine that we stopped, or ready a drained one."""
        moving = gate.is_mid_repair(self._scene(view))
        return (
            moving
            and self._takeover.holds_lease
            and self._waited < self._timeout - _TIME_FOR_A_LOOK
        )

    async def _give(self, due: Mapping[str, Order], view: View) -> None:
        """Each order once, after one last probe: the store may not know that it has come up."""
        due = {key: order for key, order in due.items() if (key, order) not in self._given}
        if not (records := [record for record in view.records if record.machine.id in due]):
            return
        probe = self._world.prober.probe
        reports = await asyncio.gather(*(probe(record, self._fleet) for record in records))
        probed = zip(records, reports, strict=True)
        self._answered |= {gate.boot_of(record) for record, report in probed if report.answered}
        for record in records:
            key = record.machine.id
            latest = self._tally(await fleet_view.stored(self._store, self._fleet))
            if latest.orders.get(key) == (order := due[key]):
                self._given.add((key, order))
                reason = messages.grounds(order, self._fleet)
                events = Change(record).log("order.given", reason, code=order.kind).events
                await self._store.desk.give(
                    order, [(self._fleet.name, key)], events, self._world.clock()
                )

    async def _show(self, follower: OrderFollower) -> None:
        await follower.catch_up()
        if self._view:
            self._progress.show(messages.state(self._tally(self._view), self._view), self._waited)
        else:
            self._progress.show("Listing and probing.", self._waited, in_pipes=False)

    def _is_relevant(self, entry: Entry) -> bool:
        return bool(entry["fleet"] == self._fleet.name)

    def _tell(self, entry: Entry) -> None:
        if entry["event"] in _TOLD:
            self._progress.tell(sentence(entry))

    def _tally(self, view: View) -> gate.Tally:
        return gate.tally(self._scene(view), self._at_least)

    def _scene(self, view: View) -> gate.Scene:
        return gate.Scene(
            self._fleet,
            self._world.now(),
            view.records,
            view.holds,
            self._configured,
            waiting_since=self._began,
            may_repair=self._may_repair,
            answered=self._answered,
        )
