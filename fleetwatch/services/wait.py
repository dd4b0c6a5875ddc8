"""`wait`: wait until enough of a fleet is fit for work.

The store is polled until the fleet seems ready. Its records may be old, so a dry run of our own
then lists and probes every machine to confirm it. If no daemon watches the fleet, this process
does so while it waits. What counts as fit, and which straggler is rebooted, is in `policy/wait`.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.events import Change, Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.notify.messages import sentence
from fleetwatch.policy import listings, wait
from fleetwatch.policy.wait import FleetReadiness
from fleetwatch.services import Progress, hosts
from fleetwatch.services.arguments import user_name
from fleetwatch.services.hosts import DryRunner, FleetView, HostList, ViewSource, describe_lacks
from fleetwatch.services.orders import OrderFollower
from fleetwatch.store.database import StoreError
from fleetwatch.util.aio import Cutoff, run_for
from fleetwatch.util.backoff import backoff
from fleetwatch.util.text import duration, plain, plural

_LISTING_SLACK = 10  # seconds by which a listing may be late
_FIRST_LISTING_TIMEOUT = 30

_MOST_LACKS_SHOWN = 3

_POLL_SECONDS = 0.5
_LONGEST_UNPROBED = 60  # seconds between probes, however long the fleet's interval is
_TIME_TO_CONFIRM = 60
_PERMANENT_ERRORS = (
    ErrorKind.DENIED,
    ErrorKind.CREDENTIALS,
    ErrorKind.NOT_FOUND,
    ErrorKind.UNSUPPORTED,
)
_EVENTS_SHOWN = (
    "action.started",
    "action.failed",
    "order.failed",
    "repair.succeeded",
    "repair.failed",
)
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
        deps: Dependencies,
        dry_run: DryRunner,
        progress: Progress,
        *,
        timeout: float,
        at_least: int | None = None,
        repair: bool = False,
    ) -> None:
        self._fleet, self._configured = fleet, configured
        self._deps, self._store, self._dry_run = deps, deps.store, dry_run
        self._progress = progress
        self._at_least, self._may_repair = at_least, repair or fleet.mode.repairs_unasked
        self._began, self._timeout = deps.now(), timeout
        self._takeover = _Takeover(fleet, configured, deps, progress.tell)
        self._view: FleetView | None = None  # the latest view; None until the first round ends
        self._dry_runs, self._dry_run_at = 0, -math.inf  # how many, and when the last ended
        self._answered: set[tuple[str, float | None]] = set()  # boots seen to offer SSH
        self._given: set[tuple[str, Order]] = set()  # the orders given so far, by machine id

    async def run(self, interrupted: asyncio.Event) -> HostList:
        try:
            return await self._run(interrupted)
        except StoreError as error:
            left = _unfinished_work(self._view.records if self._view else (), is_alone=True)
            raise StoreError("\n".join([str(error), *left])) from None

    async def _run(self, interrupted: asyncio.Event) -> HostList:
        follower = await OrderFollower.start(self._store, self._is_relevant, self._tell)
        if advice := _opening_advice(self._fleet, self._may_repair, self._timeout):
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

        last = await hosts.stored_view(self._store, self._fleet)
        view = self._view or last
        if ending is True:
            code = ExitCode.OK
        else:
            code = ExitCode.UNREACHABLE if view.error else ExitCode.ATTENTION
        readiness = self._readiness(view)
        opening = f"{_ENDINGS[ending]} after {duration(self._waited)}"
        return HostList(
            self._context(view),
            readiness,
            code,
            _summary_line(opening, readiness, view, code),
            notes=list(_unfinished_work(last.records, is_alone)),
            extra_json={"needed": readiness.needed, "events": follower.events},
        )

    @property
    def _waited(self) -> float:
        return self._deps.now() - self._began

    async def _until_ready(self) -> bool:
        """Returns True once the fleet is ready, or False if no waiting will help."""
        # Try a dry run first. An engine would begin to repair machines that --min does not need,
        # and might leave one stopped.
        if self._at_least and self._fleet.mode.acts and await self._confirm_ready():
            return True
        while True:
            stored = await self._takeover.view()
            self._answered |= {
                wait.boot_of(record) for record in stored.records if wait.has_answered(record)
            }
            failure = stored.fleet_record.failure
            # Give up only on the first listing. Credentials that worked once may soon be renewed.
            if (
                stored.source is ViewSource.FAILED_ROUND
                and failure
                and failure.kind in _PERMANENT_ERRORS
            ):
                self._view = stored
                return False
            if await self._is_ready(stored):
                latest = await hosts.stored_view(self._store, self._fleet)
                if not self._must_stay(latest):  # a repair may have begun during the dry run
                    return True
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_ready(self, stored: FleetView) -> bool:
        takeover, now, readiness = self._takeover, self._deps.now(), self._readiness(stored)
        is_current = takeover.is_current(stored)
        listed_at = stored.fleet_record.listed_at or 0
        seems_ready = is_current and readiness.is_enough
        if listed_at > self._dry_run_at or (takeover.holds_lease and not seems_ready):
            self._view = stored
        if not is_current:
            # If it is our own engine that cannot list the fleet, a dry run would fail too.
            return not takeover.holds_lease and await self._confirm_ready()
        if readiness.is_enough:
            if self._must_stay(stored):
                return False
            return stored.source is ViewSource.OWN_ROUND or await self._confirm_ready()
        await self._give_orders(readiness.orders, stored)
        is_overdue = now > max(listed_at, self._dry_run_at) + _LONGEST_UNPROBED
        return is_overdue and not self._must_stay(stored) and await self._confirm_ready()

    async def _confirm_ready(self) -> bool:
        """List and probe by a dry run. Returns False at once if the last dry run is too recent."""
        pause = backoff(self._dry_runs, first=1, longest=_LONGEST_UNPROBED)
        if self._deps.now() < self._dry_run_at + pause:
            return False
        self._view = await hosts.fresh_view(self._dry_run, self._fleet, self._store)
        self._dry_run_at = self._deps.now()
        self._dry_runs += 1
        return not self._view.error and self._readiness(self._view).is_enough

    def _must_stay(self, view: FleetView) -> bool:
        """Whether to stay for a repair that this process is making.

        If we exited, nobody would start a machine that we stopped, or run `ready` on a drained one.
        """
        is_mid_repair = wait.is_mid_repair(self._context(view))
        return (
            is_mid_repair
            and self._takeover.holds_lease
            and self._waited < self._timeout - _TIME_TO_CONFIRM
        )

    async def _give_orders(self, due: Mapping[str, Order], view: FleetView) -> None:
        """Give each order once, after a last probe: the machine may have come up meanwhile."""
        due = {
            machine_id: order
            for machine_id, order in due.items()
            if (machine_id, order) not in self._given
        }
        if not (records := [record for record in view.records if record.machine.id in due]):
            return
        probe = self._deps.prober.probe
        reports = await asyncio.gather(*(probe(record, self._fleet) for record in records))
        probed = zip(records, reports, strict=True)
        self._answered |= {wait.boot_of(record) for record, report in probed if report.answered}
        for record in records:
            machine_id = record.machine.id
            latest = self._readiness(await hosts.stored_view(self._store, self._fleet))
            if latest.orders.get(machine_id) == (order := due[machine_id]):
                self._given.add((machine_id, order))
                reason = _order_reason(order, self._fleet)
                events = Change(record).log("order.given", reason, code=order.kind).events
                await self._store.inbox.give(
                    order, [(self._fleet.name, machine_id)], events, self._deps.clock()
                )

    async def _show(self, follower: OrderFollower) -> None:
        await follower.catch_up()
        if self._view:
            self._progress.show(
                _progress_line(self._readiness(self._view), self._view), self._waited
            )
        else:
            self._progress.show("Listing and probing.", self._waited, in_pipes=False)

    def _is_relevant(self, entry: Entry) -> bool:
        return bool(entry["fleet"] == self._fleet.name)

    def _tell(self, entry: Entry) -> None:
        if entry["event"] in _EVENTS_SHOWN:
            self._progress.tell(sentence(entry))

    def _readiness(self, view: FleetView) -> FleetReadiness:
        return wait.assess_fleet(self._context(view), self._at_least)

    def _context(self, view: FleetView) -> wait.WaitContext:
        return wait.WaitContext(
            self._fleet,
            self._deps.now(),
            view.records,
            view.holds,
            self._configured,
            waiting_since=self._began,
            may_repair=self._may_repair,
            answered=self._answered,
        )


class _Takeover(AsyncExitStack):
    """Runs an engine for the fleet once nobody else holds its lease, until this stack exits."""

    def __init__(
        self,
        fleet: Fleet,
        configured: Sequence[Fleet],
        deps: Dependencies,
        tell: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._fleet, self._configured, self._deps, self._tell = fleet, configured, deps, tell
        self._engine: Engine | None = None
        self._holder: str | None = None
        self._was_current = True

    @property
    def holds_lease(self) -> bool:
        engine = self._engine
        return bool(
            engine and all(problem.exit_code is not ExitCode.BUSY for problem in engine.problems())
        )

    async def view(self) -> FleetView:
        source = ViewSource.STORE
        if self._engine is None and await self._is_free():
            source = await self._take_over()
        view = await hosts.stored_view(self._deps.store, self._fleet)
        if self._engine and self.holds_lease:
            return replace(view, source=source, error=hosts.engine_error(self._engine))
        return view

    def is_current(self, view: FleetView) -> bool:
        """Whether the listing is recent, and has no error.

        A process that is stopped, stuck or cut off can keep its lease without listing anything.
        """
        age = self._deps.now() - (view.fleet_record.listed_at or -math.inf)
        current = not view.error and age <= 2 * self._fleet.interval + _LISTING_SLACK
        if self._was_current and not current and not self.holds_lease:
            self._tell("The other fleetwatch is out of date, so this one checks the fleet itself.")
        self._was_current = current
        return current

    async def holder(self) -> str | None:
        holder = (await self._deps.store.holders()).get(self._fleet.name)
        return holder.name if holder and holder.alive else None

    async def _is_free(self) -> bool:
        holder = await self.holder()
        if holder and holder != self._holder:
            self._holder = holder
            self._tell(plain(f"Following {holder}."))
        return holder is None

    async def _take_over(self) -> ViewSource:
        if self._holder:
            self._tell("The other fleetwatch has ended, so this one watches the fleet.")
        fleet = self._fleet
        # Act on a job only by order: its machines may not be set up yet, and `wait` exits soon.
        fleets = [
            configured.with_jobs(job.unattended() for job in configured.supervised)
            for configured in self._configured
        ]
        engine = Engine(fleets, self._deps, wait_for_leases=True, only=[fleet.name])
        # A different task closes the engine. That is safe for the engine's task group only
        # because a supervised task never fails.
        self._engine = await self.enter_async_context(engine)
        timeout = _FIRST_LISTING_TIMEOUT + fleet.ssh.connect_timeout + fleet.ssh.probe_timeout
        if self.holds_lease:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await engine.settled(follow_through=False)
                has_failed = hosts.engine_error(engine)
                return ViewSource.FAILED_ROUND if has_failed else ViewSource.OWN_ROUND
        return ViewSource.STORE


def _opening_advice(fleet: Fleet, may_repair: bool, seconds: float) -> str | None:
    if not may_repair:
        return (
            f"Fleet {fleet.name} is in {fleet.mode} mode, so wait may not reboot a machine "
            "that offers no SSH; --repair allows that."
        )
    if seconds <= fleet.boot_grace:
        grace = duration(fleet.boot_grace)
        return f"This wait may end before a silent machine has had its boot_grace of {grace}."
    return None


def _order_reason(order: Order, fleet: Fleet) -> str:
    silence = f"it has offered no SSH for {duration(fleet.boot_grace)}"
    again = " since its reboot" if order.kind is OrderKind.MOVE else ""
    return f"{user_name()} waits for the fleet, which orders a {order.kind}: {silence}{again}"


def _progress_line(readiness: FleetReadiness, view: FleetView) -> str:
    lines = [] if view.error else describe_lacks(readiness)
    more = ["More besides"] if len(lines) > _MOST_LACKS_SHOWN else []
    return ". ".join([_score(readiness, view), *lines[:_MOST_LACKS_SHOWN], *more]) + "."


def _summary_line(opening: str, readiness: FleetReadiness, view: FleetView, code: ExitCode) -> str:
    unconfirmed = readiness.is_enough and code is ExitCode.ATTENTION
    caveat = ", but not confirmed in time" if unconfirmed else ""
    return f"{opening}: {_score(readiness, view)}{caveat}."


def _score(readiness: FleetReadiness, view: FleetView) -> str:
    if view.error:
        return plain(f"the fleet cannot be read: {view.error}", 1000).rstrip(".")
    score = f"{len(readiness.fit):,} good, of {readiness.needed:,} needed"
    if view.fleet_record.listed_at is None and not view.records:
        return f"{score}; the cloud has not listed the fleet"
    if not (readiness.fit or readiness.unfit):
        return f"{score}; {listings.NO_MACHINE_MATCHES}"
    listed = plural(readiness.needed - readiness.unlisted, "machine")
    return f"{score}; the fleet has only {listed}" if readiness.unlisted else score


def _unfinished_work(records: Sequence[MachineRecord], is_alone: bool) -> Iterator[str]:
    who = "run `fleetwatch sweep` to finish" if is_alone else "the other fleetwatch will finish"
    for record in records:
        name = plain(record.machine.name)
        if record.owed_start:
            yield f"{name} was stopped by fleetwatch, and is owed a start; {who}."
        elif record.is_drained:
            yield f"{name} was drained by fleetwatch, and takes no work; {who}."
        elif record.cordon and record.is_fit:
            yield f"{name} was cordoned by fleetwatch, and is owed an uncordon; {who}."
        elif record.order and not record.repair:
            yield f"{name} has an unfinished order ({record.order.kind}); {who}."
