"""Gathering one machine's evidence: direct reads of its cloud, probes of its guest, and when.

A machine is polled often while something is happening to it, within the clouds' rate limits, and
otherwise once per interval. Its tripwire only brings a probe or a read forward: polling would find
the same faults.
"""

import asyncio
import math
import zlib
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, Tripwire
from fleetwatch.engine.fleet_state import FleetState
from fleetwatch.engine.start_queue import StartQueue
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.health import ProbeResult, Symptom, TripwireEnd
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import disruption_budget, gpus, idle, slow_gpus, urgency
from fleetwatch.policy.observe_probe import apply_probe, result_without_probe
from fleetwatch.policy.repair import after_poll
from fleetwatch.policy.status import awaits_smi
from fleetwatch.util.aio import monotonic, wait_for_event
from fleetwatch.util.backoff import backoff

_EAGER_INTERVAL = 1.0
_FRESH_SECONDS = 5  # the age past which evidence is gathered again before a call
_LONG_BACKLOG = 250  # machines that wait for their first probe, or for a start
_LONGEST_UNPROBED = 120  # while that many wait for a start
_LONGEST_UNREAD = 120  # of a start that is left to the listings, which may not show its failure
_BAD_CARDS_CACHED_FOR = 6 * 3600

_TRIPWIRE_FIRST_PAUSE, _TRIPWIRE_LONGEST_PAUSE = 1.0, 15 * 60
_TRIPWIRE_STABLE_AFTER = 60  # a tripwire that stayed up this long resets the back-off
_NEW_BOOT_CHECKED_EVERY = 10
# Pauses between cloud reads after a dropped connection. A guest dies before its cloud reports it.
_PAUSES_AFTER_A_DROP = (0, 1, 1, 2, 4, 8, 15)
_RESTART_POLLED_EVERY = 5  # for a machine that its cloud will restart; shorter than any boot
_RESTART_POLLS_AT_ONCE = 8  # per account; the next listing covers the other machines

_restart_polls: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


class MachineObserver:
    """Reads and probes one machine, commits the results, and tracks how old they are."""

    def __init__(
        self,
        machine_id: str,
        fleet_state: FleetState,
        cloud: Cloud,
        deps: Dependencies,
        early_reads: asyncio.Semaphore,  # the fleet's limit on reads that only forestall a listing
        starts: StartQueue,
    ) -> None:
        self.cloud_failure: CloudFailure | None = None  # of the latest direct read
        self.needs_read = False  # a listing omitted the machine, or a controller wants a read
        self.logged_in = asyncio.Event()  # set while the latest probe logged in and read a boot id
        self._id = machine_id
        self._fleet_state = fleet_state
        self._fleet = fleet_state.fleet
        self._cloud = cloud
        self._deps = deps
        self._early_reads = early_reads
        self._starts = starts

        self._read_at = self._read_ended_at = -math.inf
        self._no_read_before = -math.inf
        self._poll_due = -math.inf
        self._changing_since: float | None = None

        self._probe_began = self._probed_at = -math.inf
        self._phase = zlib.crc32(machine_id.encode()) / 2**32
        self._went_off = asyncio.Event()
        self._guest_answered = True
        self._symptoms_when_probed: tuple[Symptom, ...] = ()  # those that the cloud reports
        self._address_when_probed = self._address

        self._bad_cards: set[str] = set()
        self._bad_cards_key: tuple[object, ...] = ()

    @property
    def record(self) -> MachineRecord:
        return self._fleet_state.records[self._id]

    @property
    def is_fresh(self) -> bool:
        """Whether both the read and the probe are recent enough to act on."""
        # Both were just renewed, but one may have aged while the other was running.
        limit = _FRESH_SECONDS + self._fleet.ssh.connect_timeout + self._fleet.ssh.probe_timeout
        probed_at = self._probed_at if can_probe(self.record) else math.inf
        return monotonic() - min(self._read_at, probed_at) <= limit

    async def observe(self) -> None:
        """Read the cloud and probe the guest, each if it is due."""
        record = self.record
        is_read_old = monotonic() - self._read_at >= self._fleet.interval
        is_under_way = record.repair or record.order
        needs_read = record.in_doubt or self.needs_read
        is_read_due = _is_changing(record, self._fleet) or (is_under_way and is_read_old)
        if needs_read or (is_read_due and _relies_on_reads(record)):
            await self.read_cloud()
        elif is_read_due and not self._gives_way_to_starts:
            await self._read_early()
        elif not is_under_way and monotonic() >= self._no_read_before:
            self.cloud_failure = None  # if it matters, `renew_evidence` will hit it again
        if self.record.findings is None or self._is_probe_outdated:
            await self._probe_guest()
        elif self._until_probe() <= 0:
            if self._skips_routine_probe:
                self._probe_began = monotonic()
            else:
                await self._probe_guest()

    async def renew_evidence(self, *, to_act: bool) -> None:
        """Before an action or a repair's next step: repeat the probe and the read, unless recent.

        If no action follows, a read is as recent as its answer. Otherwise one that has waited for
        the rate limit would always be made twice.
        """
        if monotonic() - self._probed_at > _FRESH_SECONDS:
            await self._probe_guest()
        read_at = self._read_at if to_act else self._read_ended_at
        if monotonic() - read_at > _FRESH_SECONDS or self.cloud_failure:
            await self.read_cloud()
        if self._is_probe_outdated:
            await self._probe_guest()

    def expire_probe(self) -> None:
        """Make a probe due now."""
        self._probe_began = -math.inf

    def expire_evidence(self) -> None:
        """A call has been made, so all that was seen before it is out of date."""
        self.expire_probe()
        self._fleet_state.expire_reads(self._id)
        self._changing_since = None
        self._poll_due = self._read_at = self._read_ended_at = -math.inf

    def cancel_probe_if_off(self) -> None:
        if _is_off_or_ordered_off(self.record):
            self._went_off.set()

    def until_due(self) -> float:
        """Seconds until the next read or probe."""
        now, waits = monotonic(), [self._fleet.interval]
        if _is_changing(self.record, self._fleet) or self.cloud_failure:
            self._changing_since = self._changing_since or now
            waits.append(_read_interval(self._fleet, now - self._changing_since))
        else:
            self._changing_since = None
        if can_probe(self.record):
            waits.append(self._until_probe())
        return min(waits)

    async def read_cloud(self) -> None:
        """Ask the cloud about this one machine, and about any call that is being carried out."""
        if monotonic() < self._no_read_before:
            return
        asked_at = monotonic()
        try:
            machine = await self._cloud.get(self.record.machine)
        except CloudError as error:
            self.cloud_failure = failure = error.failure
            usual_pause = 0 if failure.kind.is_transient else self._fleet.interval
            self._no_read_before = monotonic() + (failure.retry_after or usual_pause)
            return
        power_before = self.record.machine.power
        await self._fleet_state.apply_read(self._id, machine, asked_at)
        self.cloud_failure, self.needs_read, self._read_at = None, False, asked_at
        self._read_ended_at = monotonic()
        if machine and machine.power is Power.RUNNING:
            self._fleet_state.note_running(self._id, self._deps.now())
        if self.record.machine.power is not Power.RUNNING:
            self._probed_at = -math.inf
        await self._poll_call(power_changed=self.record.machine.power is not power_before)

    async def _read_early(self) -> None:
        """Read what the next listing would show, unless many machines are doing so.

        Thousands of these would use up the rate limit, and the reads that calls need would fail.
        """
        if not self._early_reads.locked():
            async with self._early_reads:
                await self.read_cloud()

    async def _poll_call(self, *, power_changed: bool) -> None:
        """Poll the call when the cloud said to, or sooner if the power state suggests it ended."""
        repair = self.record.repair
        if repair is None or repair.token is None:
            return
        if repair.step is RepairStep.START and self.record.machine.power is Power.RUNNING:
            return  # that ends the step, whatever the poll would say
        is_off = self.record.machine.power is Power.STOPPED
        seems_over = is_off and (power_changed or repair.step is RepairStep.STOP)
        if monotonic() < self._poll_due and not seems_over:
            return
        try:
            operation = await self._cloud.poll(repair.token)
        except CloudError as error:
            # The power state still shows the call's progress, so carry on.
            self._poll_due = monotonic() + (error.failure.retry_after or 0)
            return
        self._poll_due = monotonic() + (operation.retry_after or 0)
        jitter, situation = self._deps.random.random(), self._fleet_state.situation
        await self._fleet_state.commit_decision(
            self._id, lambda record: after_poll(record, operation, situation(record), jitter)
        )

    async def _probe_guest(self) -> None:
        if not can_probe(self.record):
            return
        self._probe_began, began = monotonic(), self._deps.now()
        self._address_when_probed, was_fit = self._address, self.record.is_fit
        by_api = self._fleet.by_api_alone or self.record.machine.is_windows
        result = result_without_probe(self.record) if by_api else await self._run_probe()
        if result and urgency.needs_second_look(self.record, result):
            second = await self._run_probe()
            result = second if second is None or second.gpus else result
        if result is None:
            return
        logged_in = bool(result.boot_id) and not by_api
        if logged_in:
            self._fleet_state.peers.answered_at = self._deps.now()
        if result.boot_id is None and was_fit:
            await self._read_early()  # a machine that falls silent has often just been evicted
            if self._address != self._address_when_probed:
                await self._probe_guest()
                return
        bad_cards, situation = await self._bad_cards_in(result), self._fleet_state.situation
        change = await self._fleet_state.commit_observation(
            self._id, lambda record: apply_probe(record, result, situation(record), bad_cards)
        )
        self._symptoms_when_probed = change.record.machine.symptoms
        if clocks := slow_gpus.read_clocks(result, began):
            self._fleet_state.clocks[self._id] = clocks
        else:
            self._fleet_state.clocks.pop(self._id, None)
        # A Windows machine's fitness comes only from a listing, which may be old.
        if change.record.is_fit and not change.record.machine.is_windows:
            self._fleet_state.note_fit(self._id, began)
        self._guest_answered, self._probed_at = result.answered, monotonic()
        if logged_in:
            self.logged_in.set()
        else:
            self.logged_in.clear()

    async def _run_probe(self) -> ProbeResult | None:
        """None if the machine went off meanwhile."""
        self._went_off.clear()
        probe = asyncio.create_task(self._deps.prober.probe(self.record, self._fleet))
        went_off = asyncio.create_task(self._went_off.wait())
        try:
            await asyncio.wait([probe, went_off], return_when=asyncio.FIRST_COMPLETED)
            return None if went_off.done() else probe.result()
        finally:
            probe.cancel()
            went_off.cancel()

    async def _bad_cards_in(self, result: ProbeResult) -> set[str]:
        """The probed GPUs that are known to be bad.

        A card is marked bad only when a machine is moved off it, so the answer is cached within a
        boot.
        """
        identities = [gpu.identity for gpu in result.gpus or () if gpu.identity]
        now = self._deps.now()
        key = (result.boot_id, identities, now // _BAD_CARDS_CACHED_FOR)
        if key != self._bad_cards_key:
            since = now - gpus.BAD_CARDS_KEPT_FOR
            self._bad_cards = await self._deps.store.bad_cards(identities, since)
            self._bad_cards_key = key
        return self._bad_cards

    @property
    def _gives_way_to_starts(self) -> bool:
        """Whether to leave a start's progress to the listings, because other starts are waiting.

        Following one start takes dozens of reads, from the rate limit that each start needs too.
        """
        repair, counts = self.record.repair, self._fleet_state.counts
        if not (repair and repair.is_accepted_start and self._starts.backlog):
            return False
        unread_for = min(monotonic() - self._read_at, self._deps.now() - repair.called_at)
        return disruption_budget.has_many_starts(counts) and unread_for < _LONGEST_UNREAD

    @property
    def _skips_routine_probe(self) -> bool:
        """Whether to skip it, because many machines wait for their first probe or for a start.

        In a large fleet, routine probes would otherwise leave little of the core for those.
        """
        fleet_state, record = self._fleet_state, self.record
        is_routine = self._probe_began > -math.inf and record.is_fit and not record.repair
        if fleet_state.first_round_at is None:
            return is_routine and len(fleet_state.peers.unobserved) > _LONG_BACKLOG
        is_recent = monotonic() - self._probed_at < _LONGEST_UNPROBED
        return is_routine and is_recent and self._starts.backlog > _LONG_BACKLOG

    @property
    def _is_probe_outdated(self) -> bool:
        # What was seen at another address may have been another machine.
        return (
            self.record.machine.symptoms != self._symptoms_when_probed
            or self._address != self._address_when_probed
        )

    @property
    def _address(self) -> str | None:
        return self._fleet.ssh.address_of(self.record.machine)

    def _until_probe(self) -> float:
        interval = _probe_interval(self.record, self._fleet, self._guest_answered)
        due = self._probe_began + interval
        is_daemon = self._deps.tripwire is not None
        if interval == self._fleet.interval and is_daemon and due > -math.inf:
            due = _spread(due, interval, self._phase)
        return due - monotonic()


class TripwireMonitor:
    """Keeps one machine's tripwire armed, and wakes the reconciler on a trip or a disconnect."""

    def __init__(
        self,
        observer: MachineObserver,
        fleet: Fleet,
        deps: Dependencies,
        wake: Callable[[], None],
        relist: Callable[[], None],
        drop_reads: asyncio.Semaphore,  # the fleet's limit on reads after dropped connections
    ) -> None:
        self._observer = observer
        self._fleet = fleet
        self._deps = deps
        self._wake = wake
        self._relist = relist
        self._drop_reads = drop_reads
        account = asyncio.get_running_loop(), fleet.account
        self._restart_polls = _restart_polls.setdefault(
            account, asyncio.Semaphore(_RESTART_POLLS_AT_ONCE)
        )

    async def run(self, tripwire: Tripwire) -> None:
        observer, doublings, boot_id = self._observer, 0, None
        while True:
            await self._wait_for_login()
            if observer.record.boot_id != boot_id:
                doublings, boot_id = 0, observer.record.boot_id
            began = monotonic()
            # Arming the tripwire also triggers a probe, which finds any lines logged before that.
            end = await tripwire.follow(
                observer.record, self._fleet, self._probe_now, self._probe_now
            )
            observer.logged_in.clear()
            if end is TripwireEnd.DROPPED:
                await self._read_after_drop()
            doublings = 0 if monotonic() > began + _TRIPWIRE_STABLE_AFTER else doublings + 1
            pause = backoff(doublings, first=_TRIPWIRE_FIRST_PAUSE, longest=_TRIPWIRE_LONGEST_PAUSE)
            retry_at = monotonic() + pause * (1 - self._deps.random.random() / 2)
            await self._wait_for_login()
            while monotonic() < retry_at and observer.record.boot_id == boot_id:
                await asyncio.sleep(min(retry_at - monotonic(), _NEW_BOOT_CHECKED_EVERY))

    def _probe_now(self) -> None:
        self._observer.expire_probe()
        self._wake()

    async def _wait_for_login(self) -> None:
        """Wait for a probe to log in. Meanwhile, poll the machine if its cloud may restart it."""
        observer = self._observer
        while not observer.logged_in.is_set():
            if self._restart_polls.locked() or not _awaits_restart_by_cloud(observer.record):
                await wait_for_event(observer.logged_in, _RESTART_POLLED_EVERY)
                continue
            async with self._restart_polls:
                await observer.read_cloud()
                if not _awaits_restart_by_cloud(observer.record):
                    self._wake()
                await wait_for_event(observer.logged_in, _RESTART_POLLED_EVERY)

    async def _read_after_drop(self) -> None:
        """A dropped connection is often the first sign of an eviction."""
        observer = self._observer
        self._probe_now()
        for pause in _PAUSES_AFTER_A_DROP:
            await wait_for_event(observer.logged_in, pause)
            if observer.logged_in.is_set() or observer.record.repair or observer.record.outage:
                return
            if self._drop_reads.locked():
                self._relist()  # one listing is cheaper than reading many machines
                continue
            async with self._drop_reads:
                await observer.read_cloud()
            power = observer.record.machine.power
            if power is not Power.RUNNING:
                self._wake()
            if power not in (Power.RUNNING, Power.STOPPING):
                self._relist()  # only a listing shows whether other machines went off too
                return


def can_probe(record: MachineRecord) -> bool:
    repair = record.repair
    # While a call is being carried out, the guest would only be caught between two states.
    in_a_call = repair and (
        repair.token
        or repair.step is RepairStep.START
        or (repair.step in (RepairStep.REBOOT, RepairStep.REDEPLOY) and repair.has_touched)
    )
    return not (in_a_call or record.departed or _is_off_or_ordered_off(record))


def _is_off_or_ordered_off(record: MachineRecord) -> bool:
    ordered_down = record.order is not None and record.order.kind is OrderKind.DOWN
    return ordered_down or record.machine.power is not Power.RUNNING


def _is_changing(record: MachineRecord, fleet: Fleet) -> bool:
    """Whether the machine's cloud state is about to change, too soon to wait for a listing."""
    machine, repair = record.machine, record.repair
    if fleet.by_api_alone:
        return False  # there is nothing to be quick about
    if repair and repair.step not in (RepairStep.DRAIN, RepairStep.VERIFY):
        is_in_transition = machine.power in (Power.STARTING, Power.STOPPING)
        return repair.call is not CallState.NONE or is_in_transition
    if machine.power is Power.RUNNING:
        is_booting = record.booting_since is not None
        return is_booting and not machine.is_windows and not fleet.ssh.address_of(machine)
    is_stop_awaited = record.order is not None and machine.power is Power.STOPPING
    return machine.power is Power.STARTING or is_stop_awaited or repair is not None


def _relies_on_reads(record: MachineRecord) -> bool:
    """Whether its repair or order must be followed by direct reads, however many others want one.

    A start that we do not owe can be left to the listing, unless only the power state can show
    whether its call arrived.
    """
    repair = record.repair
    if repair and repair.need.remedy is Remedy.START and not record.order:
        was_called = repair.step is RepairStep.START and repair.call is not CallState.NONE
        return was_called and not repair.token and record.machine.power is not Power.STARTING
    return bool(repair or record.order)


def _awaits_restart_by_cloud(record: MachineRecord) -> bool:
    """Whether the machine was evicted, and only its cloud can start it."""
    machine = record.machine
    is_evicted = machine.stop is not None and machine.stop.cause is StopCause.EVICTED
    is_off = machine.power in (Power.STOPPING, Power.STOPPED) and not record.departed
    return is_off and is_evicted and bool(machine.owner) and Action.START not in machine.can


def _read_interval(fleet: Fleet, changing_for: float) -> float:
    return min(max(changing_for / 4, _eager_interval(fleet)), fleet.lags.between_reads)


def _probe_interval(record: MachineRecord, fleet: Fleet, answered: bool) -> float:
    verifying = record.repair is not None and record.repair.step is RepairStep.VERIFY
    awaits_worker = record.repair and record.idle_wait and record.idle_wait.has_worker
    if not (verifying or awaits_worker) and record.booting_since is None:
        is_unsettled = idle.awaits_second_probe(record) or awaits_smi(record)
        return idle.second_probe_delay(fleet) if is_unsettled else fleet.interval
    # Probing a silent machine is harmless, but sshd penalises a run of refused logins.
    return min(_eager_interval(fleet) * (3 if answered else 1), fleet.interval)


def _eager_interval(fleet: Fleet) -> float:
    return min(_EAGER_INTERVAL, fleet.interval)


def _spread(due: float, interval: float, phase: float) -> float:
    """Move a probe earlier, to its machine's offset in the interval. `phase` is from 0 to 1."""
    early = (due - phase * interval) % interval
    return due - early if early < 0.9 * interval else due
