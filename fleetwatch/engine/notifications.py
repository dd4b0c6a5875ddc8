"""Sending notifications. The holder of a fleet's lease notifies each channel about that fleet.

Each pair of a fleet and a channel has its own task, so that a failing channel delays nothing else.
The task fills the channel's mailbox with the fleet's events and alerts, and sends what is due.
`policy.alerts` decides what is an alert, and `policy.notifications` decides what is due.
"""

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
from fleetwatch.policy.jobs.status import job_status
from fleetwatch.policy.status import Problem
from fleetwatch.store.database import Lease, LeaseHeld, LeaseLost, StoreError
from fleetwatch.store.jobs import read_stranded_jobs
from fleetwatch.store.store import EventTail, Store
from fleetwatch.util.aio import gather_or_cancel, monotonic
from fleetwatch.util.log import log
from fleetwatch.util.redaction import known_secrets, redact

# Bounds on the pause between passes, which is half of the channel's `gather` setting.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_SWEEP_HOLDS_BACK = 60  # seconds, so that a short sweep sends one message, at its end
_SEND_GRACE = 0.5  # at shutdown, for a message in flight, which would otherwise be sent again
_FINAL_COLLECTION_TIMEOUT = 2.0
_FINAL_SEND_TIMEOUT = 10.0  # for one message
_FINAL_CHANNEL_TIMEOUT = 15.0  # for all of a channel's messages
_LATE_LISTING = 60  # the heartbeat stops if a listing is older than two intervals plus this
# How long alerts wait for the fleet to be listed and probed, since stored records may be very old.
_FIRST_LISTING_TIMEOUT = 60
# An unchanged mailbox is saved only when its position is this many events behind, since skipping
# other fleets' events again is cheaper than a write.
_MOST_UNSAVED_EVENTS = 1000


class NotificationDispatcher:
    """Runs the notifications of each fleet that the engine holds, and the daemon's heartbeat."""

    def __init__(
        self, channels: Sequence[Channel], fleets: Sequence[str], since: int, *, is_daemon: bool
    ) -> None:
        """A new channel gets only the events whose sequence number is above `since`."""
        self.engine_alarms: Callable[[], Sequence[Alarm]] = tuple  # the engine sets it
        self._channels = channels
        self._fleets = fleets
        self._since = since
        self._is_daemon = is_daemon
        # Not a TaskGroup: each notifier ends with its own lease, and gets a grace period for its
        # last message.
        self._notifiers: dict[str, _FleetNotifier] = {}
        flaws = {channel.name: flaw for channel in channels if (flaw := channel.flaw())}
        for name, flaw in flaws.items():
            log.error("notifications to %s: %s", name, flaw)

    def add_fleet(self, fleet_state: FleetState, deps: Dependencies) -> None:
        """Begin to notify for a fleet whose lease this process has just taken."""
        name = fleet_state.fleet.name
        if earlier := self._notifiers.get(name):
            earlier.task.cancel()
        is_first = name == self._fleets[0]  # this one also reports fleets removed from the config
        self._notifiers[name] = _FleetNotifier(
            fleet_state,
            deps,
            _AlertCollector(fleet_state, deps, self._fleets if is_first else ()),
            [channel for channel in self._channels if channel.covers(name)],
            self._since,
            hold_back=0 if self._is_daemon else _SWEEP_HOLDS_BACK,
            alarm_alerts=partial(self._alarm_alerts, name),
        )

    def alarms(self) -> list[Alarm]:
        """The alarms of the notification tasks themselves."""
        return [alarm for notifier in self._active for alarm in notifier.supervisor.alarms()]

    def problems(self, fleet: str) -> list[str]:
        """A daemon's failing channels. A sweep gets its own from `send_final_notifications`."""
        return _failure_messages(self._notifiers[fleet].senders) if self._is_daemon else []

    async def run_heartbeat(
        self, heartbeat: Heartbeat, deps: Dependencies, is_responsive: Callable[[], bool]
    ) -> None:
        """Ping once per round of listings, while every fleet is listed and no alarm stops work."""
        pinged_for: dict[str, float | None] = {}
        while heartbeat.url:
            pause = 1.0
            states = [notifier.fleet_state for notifier in self._active]
            listed_at = {state.fleet.name: state.fleet_record.listed_at for state in states}
            is_well = all(_is_listed_lately(state, deps.now()) for state in states)
            is_well = is_well and not any(alarm.stops_work for alarm in self.engine_alarms())
            if states and is_well and listed_at != pinged_for and is_responsive():
                pinged_for, began = listed_at, monotonic()
                await heartbeat.ping()
                pause = began + min(state.fleet.interval for state in states) - monotonic()
            await asyncio.sleep(pause)

    async def close(self) -> None:
        """Stop notifying. Call this while the leases are still held."""
        notifiers = self._notifiers.values()
        await asyncio.gather(
            *(notifier.close(collect=not self._is_daemon) for notifier in notifiers)
        )

    @property
    def _active(self) -> list["_FleetNotifier"]:
        notifiers = self._notifiers.values()
        return [notifier for notifier in notifiers if notifier.fleet_state.lease.is_valid]

    def _alarm_alerts(self, fleet: str) -> list[Alert]:
        by_cause = {alarm.cause: alarm for alarm in self.engine_alarms() if alarm.fleet == fleet}
        return [
            Alert(AlertKind.FLEET, cause, f"Fleet {fleet}", alarm.message)
            for cause, alarm in by_cause.items()
        ]


class _FleetNotifier:
    """One fleet's task for each channel, until its lease ends."""

    def __init__(
        self,
        fleet_state: FleetState,
        deps: Dependencies,
        collector: "_AlertCollector",
        channels: Sequence[Channel],
        since: int,
        *,
        hold_back: float,
        alarm_alerts: Callable[[], list[Alert]],
    ) -> None:
        self.fleet_state = fleet_state
        self.senders: list[ChannelSender] = []
        self.supervisor = TaskSupervisor(fleet_state.fleet.name)
        self._deps = deps
        self._collector = collector
        self._alarm_alerts = alarm_alerts
        self._sends_from = monotonic() + hold_back
        self._has_mailboxes = asyncio.Event()
        work = self.supervisor.supervise("notifying", partial(self._run, channels, since))
        self.task = fence.spawn(fleet_state.lease, work)

    async def close(self, *, collect: bool) -> None:
        """`collect` fills the mailboxes one last time, for `send_final_notifications` to send."""
        collect = collect and self.fleet_state.lease.is_valid
        with suppress(TimeoutError):
            async with asyncio.timeout(_SEND_GRACE):
                while any(sender.is_sending for sender in self.senders):
                    await asyncio.sleep(0.02)
                if collect:
                    await self._has_mailboxes.wait()
        self.task.cancel()
        await asyncio.wait([self.task])
        if not collect:
            return
        for sender in self.senders:
            with self.supervisor.contained("mail"), suppress(TimeoutError, StoreError):
                async with asyncio.timeout(_FINAL_COLLECTION_TIMEOUT):
                    # A cancelled write may still have been committed.
                    stored = await self._deps.store.documents(sender.fleet, MAILBOXES)
                    sender.mailbox = stored.get(sender.channel.name, sender.mailbox)
                    await self._collector.collect(
                        sender, self._channel_alerts(sender), is_final=True
                    )

    async def _run(self, channels: Sequence[Channel], since: int) -> None:
        while self.fleet_state.lease.is_valid:
            with self.supervisor.contained("mail"), suppress(StoreError):  # the fleet reports those
                await self._open_mailboxes(channels, since)
                break
            await asyncio.sleep(1)
        async with asyncio.TaskGroup() as group:
            for sender in self.senders:
                name, work = f"following {sender.channel.name}", partial(self._notify, sender)
                group.create_task(self.supervisor.supervise(name, work))

    async def _open_mailboxes(self, channels: Sequence[Channel], since: int) -> None:
        fleet, write = self.fleet_state.fleet.name, self.fleet_state.write_documents
        stored = await self._deps.store.documents(fleet, MAILBOXES)
        mailboxes = {
            channel.name: stored.get(channel.name) or Mailbox(since) for channel in channels
        }
        writes = [MAILBOXES.drop(name) for name in stored if name not in mailboxes]
        writes += [MAILBOXES.put(name, mailboxes[name]) for name in mailboxes if name not in stored]
        if writes:
            await write(writes)
        self.senders = [
            ChannelSender(channel, fleet, mailboxes[channel.name], write, self._deps.clock)
            for channel in channels
        ]
        self._has_mailboxes.set()

    async def _notify(self, sender: ChannelSender) -> None:
        pause = min(max(sender.channel.settings.gather / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        while self.fleet_state.lease.is_valid:
            with self.supervisor.contained(sender.channel.name), suppress(StoreError):
                own_alerts = [*self._channel_alerts(sender), *self._alarm_alerts()]
                await self._collector.collect(sender, own_alerts, is_final=False)
                if monotonic() >= self._sends_from:
                    await sender.deliver()
                    sender.log_failure()
            await asyncio.sleep(pause)

    def _channel_alerts(self, recipient: ChannelSender) -> list[Alert]:
        """Alerts for `recipient` about the other channels that are failing."""
        return [
            Alert(AlertKind.CHANNEL, sender.channel.name, f"Fleet {sender.fleet}", message)
            for sender in self.senders
            if sender is not recipient and (message := sender.failure_message)
        ]


class _AlertCollector:
    """Fills one fleet's mailboxes with its events, and with alerts that have lasted long enough."""

    def __init__(
        self, fleet_state: FleetState, deps: Dependencies, configured: Collection[str]
    ) -> None:
        """If `configured` is not empty, also alert about fleets that are not in it."""
        self._fleet_state = fleet_state
        self._deps = deps
        self._configured = configured
        self._began = deps.now()
        self._read_up_to: dict[str, int] = {}  # by channel; it may be ahead of the stored mailbox

    async def collect(
        self, sender: ChannelSender, own_alerts: Iterable[Alert], *, is_final: bool
    ) -> None:
        """`own_alerts` are about fleetwatch itself: its alarms and its failing channels."""
        fleet_state, channel = self._fleet_state, sender.channel
        mailbox, read = await self._with_new_events(sender)
        failure = fleet_state.fleet_record.failure
        has_failed_to_list = failure and fleet_state.fleet_record.tried_at >= self._began
        sees_whole_fleet = fleet_state.first_round_at is not None and failure is None
        has_waited = self._deps.now() > self._began + _FIRST_LISTING_TIMEOUT
        if sees_whole_fleet or has_failed_to_list or is_final or has_waited:
            current = [*await self._current_alerts(sees_whole_fleet), *own_alerts]
            at, name, secrets = self._deps.clock(), fleet_state.fleet.name, known_secrets()
            mailbox, entries = alerts.alerts_to_send(
                mailbox, current, channel.settings, name, at, secrets, whole=sees_whole_fleet
            )
            mailbox = self._with_entries(channel, mailbox, entries)
        if mailbox != sender.mailbox or read > mailbox.read + _MOST_UNSAVED_EVENTS:
            await sender.save(replace(mailbox, read=read))
        self._read_up_to[channel.name] = read

    async def _with_new_events(self, sender: ChannelSender) -> tuple[Mailbox, int]:
        """The mailbox with the fleet's new events, and the number of the last event read."""
        mailbox, channel = sender.mailbox, sender.channel
        tail = EventTail(self._deps.store, max(mailbox.read, self._read_up_to.get(channel.name, 0)))
        async for page in tail:
            if ours := [entry for entry in page if entry["fleet"] == sender.fleet]:
                entries = [
                    entry | {"text": redact(sentence(entry))}
                    for entry in ours
                    if notifications.is_subscribed(channel.settings, entry["event"])
                ]
                entries += await self._loss_entries(ours)
                entries += self._offender_entries(ours)
                mailbox = self._with_entries(channel, replace(mailbox, read=tail.seq), entries)
        return mailbox, tail.seq

    def _with_entries(self, channel: Channel, mailbox: Mailbox, entries: list[Entry]) -> Mailbox:
        wanted = [
            entry
            for entry in entries
            if notifications.is_subscribed(channel.settings, entry["event"])
        ]
        if wanted and channel.is_pager:
            wanted = [entry for entry in wanted if notifications.is_bad_news(entry)]
        return notifications.add_to_digest(mailbox, wanted, self._deps.now())

    async def _loss_entries(self, entries: list[Entry]) -> list[Entry]:
        """A lost machine leaves no state to alert on, so its alert comes from the event."""
        losses = [entry for entry in entries if alerts.is_loss(entry)]
        if not losses:
            return []
        records = await self._deps.store.history.records([loss["machine_id"] for loss in losses])
        situation, at = self._fleet_state.fleet_situation(), self._deps.clock()
        found = (
            alerts.loss_alert(loss, records.get(loss["machine_id"]), situation) for loss in losses
        )
        fleet, secrets = situation.fleet.name, known_secrets()
        return [
            alerts.alert_entry(alert, fleet, at, at.steady, secrets) for alert in found if alert
        ]

    def _offender_entries(self, entries: list[Entry]) -> list[Entry]:
        situation, at = self._fleet_state.fleet_situation(), self._deps.clock()
        return [
            alerts.alert_entry(alert, situation.fleet.name, at, at.steady, known_secrets())
            for entry in entries
            if (alert := alerts.offender_alert(entry, situation))
        ]

    async def _current_alerts(self, sees_whole_fleet: bool) -> list[Alert]:
        fleet_state, store, configured = self._fleet_state, self._deps.store, self._configured
        abandoned = await store.abandoned_records(configured) if configured else []
        stranded_jobs = await read_stranded_jobs(store, configured) if configured else []
        jobs = await store.documents(fleet_state.fleet.name, JOBS)
        settings = {job.name: job for job in fleet_state.fleet.supervised}
        situation = fleet_state.fleet_situation()
        found: list[Alert | None] = [
            *alerts.listing_alerts(situation, listed=fleet_state.is_listed),
            *map(alerts.abandoned_alert, abandoned),
            *map(alerts.job_alert, stranded_jobs),
            *(alerts.job_alert(job_status(job, settings.get(name))) for name, job in jobs.items()),
        ]
        found += (
            alerts.machine_alert(record, fleet_state.situation(record))
            for record in fleet_state.records.values()
            if not record.departed and (sees_whole_fleet or record.owed_start)
        )
        if sees_whole_fleet:
            found += alerts.fleet_alerts(situation)
            found += (
                alerts.vacancy_alert(vacancy, situation)
                for vacancy in fleet_state.vacancies.values()
                if vacancy.successor not in fleet_state.records
            )
        return [alert for alert in found if alert]


async def send_final_notifications(
    config: Config,
    fleets: Sequence[str],
    store: Store,
    clock: Callable[[], Moment],
    holder: str,
    *,
    ping: bool,
) -> list[Problem]:
    """Send a sweep's collected notifications and its heartbeat. Returns any channel failures.

    The sweep's engine has already stopped, so no repair can begin while a slow endpoint is awaited.
    """
    channels = configured_channels(config)
    sending = asyncio.gather(*(_flush(fleet, channels, store, clock, holder) for fleet in fleets))
    if fleets and ping:
        await asyncio.gather(sending, Heartbeat(config).ping())
    return [
        Problem(fleet, message, ExitCode.ATTENTION, urgent=True)
        for fleet, messages in zip(fleets, await sending, strict=True)
        for message in messages
    ]


async def _flush(
    fleet: str, channels: Sequence[Channel], store: Store, clock: Callable[[], Moment], holder: str
) -> list[str]:
    """Send what is due, unless another process has the fleet. Returns the channels' failures."""
    lease: Lease | None = None

    async def write(writes: Sequence[DocumentWrite]) -> None:
        assert lease
        await store.commit(lease, clock(), writes=writes)

    async def load_senders() -> list[ChannelSender]:
        mailboxes = await store.documents(fleet, MAILBOXES)
        return [
            ChannelSender(channel, fleet, mailboxes[channel.name], write, clock)
            for channel in channels
            if channel.covers(fleet) and channel.name in mailboxes
        ]

    async def deliver(sender: ChannelSender) -> None:
        with suppress(TimeoutError, LeaseLost):
            async with asyncio.timeout(_FINAL_CHANNEL_TIMEOUT):
                await sender.deliver(_FINAL_SEND_TIMEOUT, is_final=True)

    senders = await load_senders()
    if any(sender.has_work(is_final=True) for sender in senders):
        try:
            lease = await store.acquire(fleet, holder)
        except LeaseHeld:
            return []
        try:
            senders = await load_senders()  # another process may have sent some meanwhile
            await gather_or_cancel(map(deliver, senders))  # no send may outlast the lease
        finally:
            await store.release(lease)
    return _failure_messages(senders)


def _failure_messages(senders: Iterable[ChannelSender]) -> list[str]:
    return [sender.failure_message for sender in senders if sender.failure_message]


def _is_listed_lately(fleet_state: FleetState, now: float) -> bool:
    fleet_record = fleet_state.fleet_record
    timeout = 2 * fleet_state.fleet.interval + _LATE_LISTING
    is_recent = now < (fleet_record.listed_at or 0) + timeout
    return fleet_state.is_listed and fleet_record.failure is None and is_recent
