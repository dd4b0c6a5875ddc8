"""Keep a task going for each fleet and channel, so that a dead channel holds up nothing else."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fleetwatch.config.settings import Config
from fleetwatch.engine import fence
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.fleet_state import FleetState
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.alarms import Alarm
from fleetwatch.model.documents import DocumentWrite
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.jobs import JOBS
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import MAILBOXES, Alert, AlertKind, Mailbox
from fleetwatch.notify.channels import Channel, ChannelSender, configured_channels
from fleetwatch.notify.heartbeat import Heartbeat
from fleetwatch.notify.messages import sentence
from fleetwatch.policy import alerts, notifications
from fleetwatch.policy.alerts import alert_entry, alerts_to_send
from fleetwatch.policy.jobs import status
from fleetwatch.policy.status import Problem
from fleetwatch.store import jobs
from fleetwatch.store.database import Lease, LeaseHeld, LeaseLost, StoreError
from fleetwatch.store.store import EventTail, Store
from fleetwatch.util.aio import gather_or_cancel, monotonic
from fleetwatch.util.log import log
from fleetwatch.util.redaction import known_secrets, redact

# PART mail.reporter
# Fill a fleet's mailboxes: with its events, and with the matters that have lasted.

_FIRST_LISTING = 60  # until then, what is on record may be left over from long ago
_SKIPPED_UNSAVED = 1000  # other fleets' events, which are cheaper to pass again than to note


class _AlertCollector:
    def __init__(
        self, fleet_state: FleetState, deps: Dependencies, configured: Collection[str]
    ) -> None:
        """Given the `configured` fleets, it also speaks for those that have left the config."""
        self._fleet_state, self._deps, self._configured = fleet_state, deps, configured
        self._began = deps.now()
        self._passed: dict[str, int] = {}  # by channel

    async def report(self, sender: ChannelSender, more: Iterable[Alert], *, is_final: bool) -> None:
        fleet_state, channel = self._fleet_state, sender.channel
        mailbox, read = await self._with_events(sender)
        has_tried = (
            fleet_state.fleet_record.failure and fleet_state.fleet_record.tried_at >= self._began
        )
        whole = fleet_state.first_round_at is not None and fleet_state.fleet_record.failure is None
        if whole or has_tried or is_final or self._deps.now() > self._began + _FIRST_LISTING:
            found = [*await self._matters(whole=whole), *more]
            at, name = self._deps.clock(), fleet_state.fleet.name
            mailbox, news = alerts_to_send(
                mailbox, found, channel.settings, name, at, known_secrets(), whole=whole
            )
            mailbox = self._posted(sender, mailbox, news)
        if mailbox != sender.mailbox or read > mailbox.read + _SKIPPED_UNSAVED:
            await sender.save(replace(mailbox, read=read))
        self._passed[channel.name] = read

    async def _with_events(self, sender: ChannelSender) -> tuple[Mailbox, int]:
        mailbox, settings = sender.mailbox, sender.channel.settings
        passed = self._passed.get(sender.channel.name, 0)
        tail = EventTail(self._deps.store, max(mailbox.read, passed))
        async for entries in tail:
            if ours := [entry for entry in entries if entry["fleet"] == sender.fleet]:
                news = [
                    _told(entry)
                    for entry in ours
                    if notifications.is_subscribed(settings, entry["event"])
                ]
                mailbox = self._posted(
                    sender, replace(mailbox, read=tail.seq), news + await self._losses(ours)
                )
        return mailbox, tail.seq

    def _posted(self, sender: ChannelSender, mailbox: Mailbox, news: list[Entry]) -> Mailbox:
        news = [
            each
            for each in news
            if notifications.is_subscribed(sender.channel.settings, each["event"])
        ]
        if news and sender.channel.is_pager:
            news = [each for each in news if notifications.is_bad_news(each)]
        return notifications.add_to_digest(mailbox, news, self._deps.now())

    async def _losses(self, entries: list[Entry]) -> list[Entry]:
        if not (losses := [entry for entry in entries if alerts.is_loss(entry)]):
            return []
        records = await self._deps.store.history.records([each["machine_id"] for each in losses])
        situation, at = self._fleet_state.fleet_situation(), self._deps.clock()
        found = (
            alerts.loss_alert(each, records.get(each["machine_id"]), situation) for each in losses
        )
        fleet, secrets = situation.fleet.name, known_secrets()
        return [alert_entry(loss, fleet, at, at.steady, secrets) for loss in found if loss]

    async def _matters(self, *, whole: bool) -> list[Alert]:
        fleet_state, store = self._fleet_state, self._deps.store
        debts = await store.abandoned_records(self._configured) if self._configured else []
        strays = await jobs.read_stranded_jobs(store, self._configured) if self._configured else []
        documents = await store.documents(fleet_state.fleet.name, JOBS)
        specs = {spec.name: spec for spec in fleet_state.fleet.supervised}
        situation = fleet_state.fleet_situation()
        found: list[Alert | None] = [
            *alerts.listing_alerts(situation, listed=fleet_state.listed),
            *map(alerts.abandoned_alert, debts),
            *map(alerts.job_alert, strays),
            *(
                alerts.job_alert(status.job_status(job, specs.get(name)))
                for name, job in documents.items()
            ),
        ]
        found += (
            alerts.machine_alert(record, fleet_state.situation(record))
            for record in fleet_state.records.values()
            if not record.departed and (whole or record.owed_start)
        )
        if whole:
            found += alerts.fleet_alerts(situation)
            found += (
                alerts.vacancy_alert(vacancy, situation)
                for vacancy in fleet_state.vacancies.values()
                if vacancy.successor not in fleet_state.records
            )
        return [matter for matter in found if matter]


def _told(entry: Entry) -> Entry:
    return entry | {"text": redact(sentence(entry))}


# PART mail.office

_LOOK_EVERY = (0.05, 10.0)  # half of `gather`, within these
_SWEEP_HOLDS_BACK = 60  # a short sweep says all in one message, at its end
_GRACE = 0.5  # at the end, for a message in flight, which would otherwise be sent again
_LAST_LOOK = 2.0
_LATE_LISTING = 60


class NotificationDispatcher:
    """`since` is the last event that is no news to a new channel."""

    def __init__(
        self, channels: Sequence[Channel], fleets: Sequence[str], since: int, *, is_daemon: bool
    ) -> None:
        self._channels, self._fleets, self._since, self._is_daemon = (
            channels,
            fleets,
            since,
            is_daemon,
        )
        self.all_alarms: Callable[[], Sequence[Alarm]] = tuple  # the engine's, to be told of
        # Not a TaskGroup: each ends with its own lease, and has a grace period for a last message.
        self._counters: dict[str, _FleetNotifier] = {}
        self._flaws = {each.name: flaw for each in channels if (flaw := each.flaw())}
        for name, flaw in self._flaws.items():
            log.error("notifications to %s: %s", name, flaw)

    def enrol(self, fleet_state: FleetState, deps: Dependencies) -> None:
        """This process has just taken the fleet's lease."""
        name = fleet_state.fleet.name
        if old := self._counters.get(name):
            old.task.cancel()
        channels = [channel for channel in self._channels if channel.covers(name)]
        reporter = _AlertCollector(
            fleet_state, deps, self._fleets if name == self._fleets[0] else ()
        )
        hold_back = 0 if self._is_daemon else _SWEEP_HOLDS_BACK
        self._counters[name] = _FleetNotifier(
            fleet_state,
            deps,
            reporter,
            channels,
            self._since,
            hold_back,
            partial(self._alarms_as_matters, name),
        )

    def alarms(self) -> list[Alarm]:
        """Of its own tasks."""
        ours = (counter for counter in self._counters.values() if counter.fleet_state.lease.stands)
        return [alarm for counter in ours for alarm in counter.supervisor.alarms()]

    def _alarms_as_matters(self, fleet: str) -> list[Alert]:
        return [
            Alert(AlertKind.FLEET, alarm.cause, f"Fleet {fleet}", alarm.message)
            for alarm in {a.cause: a for a in self.all_alarms() if a.fleet == fleet}.values()
        ]

    def problems(self, fleet: str) -> list[str]:
        """A sweep learns of its own as it signs off."""
        senders = self._counters[fleet].senders if self._is_daemon else []
        return [each.failure_message for each in senders if each.failure_message]

    async def close(self) -> None:
        """While the leases are still held."""
        counters = self._counters.values()
        await asyncio.gather(
            *(counter.close(last_look=not self._is_daemon) for counter in counters)
        )

    async def beat(
        self, heartbeat: Heartbeat, deps: Dependencies, is_responsive: Callable[[], bool]
    ) -> None:
        """Ping for each round of listings, while all of our fleets are listed and well."""
        pinged: dict[str, float | None] = {}
        while heartbeat.url:
            pause = 1.0
            ours = [
                each.fleet_state
                for each in self._counters.values()
                if each.fleet_state.lease.stands
            ]
            listed = {each.fleet.name: each.fleet_record.listed_at for each in ours}
            is_well = all(_is_listed(each, deps.now()) for each in ours)
            is_well = is_well and not any(alarm.stops_work for alarm in self.all_alarms())
            if ours and is_well and listed != pinged and is_responsive():
                pinged, began = listed, monotonic()
                await heartbeat.ping()
                pause = began + min(each.fleet.interval for each in ours) - monotonic()
            await asyncio.sleep(pause)


def _is_listed(fleet_state: FleetState, now: float) -> bool:
    fleet_record, patience = (
        fleet_state.fleet_record,
        2 * fleet_state.fleet.interval + _LATE_LISTING,
    )
    return (
        fleet_state.listed
        and fleet_record.failure is None
        and now < (fleet_record.listed_at or 0) + patience
    )


class _FleetNotifier:
    """One fleet's mail, until its lease ends."""

    def __init__(
        self,
        fleet_state: FleetState,
        deps: Dependencies,
        reporter: _AlertCollector,
        channels: Sequence[Channel],
        since: int,
        hold_back: float,
        alarms: Callable[[], list[Alert]],
    ) -> None:
        self.fleet_state = fleet_state
        self.senders: list[ChannelSender] = []
        self._deps, self._reporter, self._alarms = deps, reporter, alarms
        self.supervisor = TaskSupervisor(fleet_state.fleet.name)
        self._sends_from = monotonic() + hold_back
        self._is_open = asyncio.Event()
        work = self.supervisor.supervise("notifying", partial(self._run, channels, since))
        self.task = fence.spawn(fleet_state.lease, work)

    async def close(self, *, last_look: bool) -> None:
        last_look = last_look and self.fleet_state.lease.stands
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE):
                while any(sender.is_sending for sender in self.senders):
                    await asyncio.sleep(0.02)
                if last_look:
                    await self._is_open.wait()
        self.task.cancel()
        await asyncio.wait([self.task])
        for sender in self.senders if last_look else ():
            with self.supervisor.contained("mail"), suppress(TimeoutError, StoreError):
                async with asyncio.timeout(_LAST_LOOK):
                    # A write that was cancelled may have landed all the same.
                    stored = await self._deps.store.documents(sender.fleet, MAILBOXES)
                    sender.mailbox = stored.get(sender.channel.name, sender.mailbox)
                    await self._reporter.report(sender, self._dead(sender), is_final=True)

    async def _run(self, channels: Sequence[Channel], since: int) -> None:
        while self.fleet_state.lease.stands:
            with self.supervisor.contained("mail"), suppress(StoreError):  # the fleet reports those
                await self._open(channels, since)
                break
            await asyncio.sleep(1)
        async with asyncio.TaskGroup() as group:
            for sender in self.senders:
                name = f"following {sender.channel.name}"
                group.create_task(self.supervisor.supervise(name, partial(self._follow, sender)))

    async def _open(self, channels: Sequence[Channel], since: int) -> None:
        name, write_documents = self.fleet_state.fleet.name, self.fleet_state.write_documents
        stored = await self._deps.store.documents(name, MAILBOXES)
        boxes = {each.name: stored.get(each.name) or Mailbox(since) for each in channels}
        writes = [MAILBOXES.drop(key) for key in stored if key not in boxes]
        writes += [
            MAILBOXES.put(key, mailbox) for key, mailbox in boxes.items() if key not in stored
        ]
        if writes:
            await write_documents(writes)
        clock = self._deps.clock
        self.senders = [
            ChannelSender(each, name, boxes[each.name], write_documents, clock) for each in channels
        ]
        self._is_open.set()

    async def _follow(self, sender: ChannelSender) -> None:
        pause = min(max(sender.channel.settings.gather / 2, _LOOK_EVERY[0]), _LOOK_EVERY[1])
        while self.fleet_state.lease.stands:
            with self.supervisor.contained(sender.channel.name), suppress(StoreError):
                more = [*self._dead(sender), *self._alarms()]
                await self._reporter.report(sender, more, is_final=False)
                if monotonic() >= self._sends_from:
                    await sender.deliver()
                    sender.log_failure()
            await asyncio.sleep(pause)

    def _dead(self, listener: ChannelSender) -> list[Alert]:
        return [
            Alert(AlertKind.CHANNEL, each.channel.name, f"Fleet {each.fleet}", each.failure_message)
            for each in self.senders
            if each is not listener and each.failure_message
        ]


# PART mail.last_post
# The end of a sweep. Its engine has stopped, so waiting for an endpoint lets nothing new begin.

_EACH = 10.0
_IN_ALL = 15.0


async def send_final_notifications(
    config: Config,
    fleets: Sequence[str],
    store: Store,
    clock: Callable[[], Moment],
    holder: str,
    *,
    ping: bool,
) -> list[Problem]:
    """Send what the sweep has to say, and ping if it looked. Returns the dead channels."""
    channels = configured_channels(config)
    rounds = asyncio.gather(*(_send(name, channels, store, clock, holder) for name in fleets))
    if fleets and ping:
        await asyncio.gather(rounds, Heartbeat(config).ping())
    return [
        Problem(fleet, concern, ExitCode.ATTENTION, urgent=True)
        for fleet, problems in zip(fleets, await rounds, strict=True)
        for concern in problems
    ]


async def _send(
    fleet: str, channels: Sequence[Channel], store: Store, clock: Callable[[], Moment], holder: str
) -> list[str]:
    """Send what is due, unless another process has the fleet. Returns the concerns."""
    lease: Lease | None = None

    async def write_documents(writes: Sequence[DocumentWrite]) -> None:
        assert lease
        await store.commit(lease, clock(), writes=writes)

    async def muster() -> list[ChannelSender]:
        boxes = await store.documents(fleet, MAILBOXES)
        known = [each for each in channels if each.covers(fleet) and each.name in boxes]
        return [
            ChannelSender(each, fleet, boxes[each.name], write_documents, clock) for each in known
        ]

    async def deliver(sender: ChannelSender) -> None:
        with suppress(TimeoutError, LeaseLost):
            async with asyncio.timeout(_IN_ALL):
                await sender.deliver(_EACH, is_final=True)

    senders = await muster()
    if any(sender.has_work(is_final=True) for sender in senders):
        try:
            lease = await store.acquire(fleet, holder)
        except LeaseHeld:
            return []
        try:
            senders = await muster()  # another may have been and gone
            await gather_or_cancel(
                map(deliver, senders)
            )  # none may go on once the lease is released
        finally:
            await store.release(lease)
    return [sender.failure_message for sender in senders if sender.failure_message]
