"""What one machine's watcher learns, from its cloud and from its guest, and how old that is."""

import asyncio
import math
import zlib
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, Tripwire
from fleetwatch.engine.fleet_state import FleetState
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.health import ProbeResult, Symptom, TripwireEnd
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState, RepairStep
from fleetwatch.policy import gpus, idle, urgency
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.observe_probe import apply_probe, result_without_probe
from fleetwatch.policy.status import awaits_smi
from fleetwatch.util.aio import monotonic, wait_for_event
from fleetwatch.util.backoff import backoff

# PART intervals
# How soon to ask again: eagerly while something is happening, within the clouds' rate limits.

_EAGER = 1.0


def is_moving(record: MachineRecord, fleet: Fleet) -> bool:
    """Whether the cloud's view is about to change, so that the next listing is too far off."""
    machine, repair = record.machine, record.repair
    if fleet.by_api_alone:
        return False  # there is nothing to be quick about
    if repair and repair.step not in (RepairStep.DRAIN, RepairStep.VERIFY):
        return repair.call is not CallState.NONE or machine.power in (
            Power.STARTING,
            Power.STOPPING,
        )
    if machine.power is Power.RUNNING:
        return record.booting_since is not None and not (
            machine.is_windows or fleet.ssh.address_of(machine)
        )
    awaited = record.order is not None and machine.power is Power.STOPPING
    return machine.power is Power.STARTING or awaited or repair is not None


def awaits_its_cloud(record: MachineRecord) -> bool:
    """Whether it was evicted, and will be started by its cloud at a time that nobody tells us."""
    machine = record.machine
    is_evicted = machine.stop is not None and machine.stop.cause is StopCause.EVICTED
    is_off = machine.power in (Power.STOPPING, Power.STOPPED) and not record.departed
    return is_off and is_evicted and bool(machine.owner) and Action.START not in machine.can


def can_probe(record: MachineRecord) -> bool:
    repair = record.repair
    # While a call is being carried out, the guest would only be caught between two states.
    in_a_call = repair and (
        repair.token
        or repair.step is RepairStep.START
        or (repair.step in (RepairStep.REBOOT, RepairStep.REDEPLOY) and repair.has_touched)
    )
    return not (in_a_call or record.departed or is_leaving(record))


def is_leaving(record: MachineRecord) -> bool:
    """Whether it is off or ordered off, so that no probe is worth waiting for."""
    ordered_down = record.order is not None and record.order.kind is OrderKind.DOWN
    return ordered_down or record.machine.power is not Power.RUNNING


def between_looks(fleet: Fleet, moving_for: float) -> float:
    return min(max(moving_for / 4, _eager(fleet)), fleet.lags.between_reads)


def between_probes(record: MachineRecord, fleet: Fleet, answered: bool) -> float:
    verifying = record.repair is not None and record.repair.step is RepairStep.VERIFY
    awaits_worker = record.repair and record.idle_wait and record.idle_wait.has_worker
    if not (verifying or awaits_worker) and record.booting_since is None:
        is_unsettled = idle.awaits_second_probe(record) or awaits_smi(record)
        return idle.second_probe_delay(fleet) if is_unsettled else fleet.interval
    # Knocking costs a silent machine nothing, but sshd penalises a run of refused logins.
    return min(_eager(fleet) * (3 if answered else 1), fleet.interval)


def spread(due: float, interval: float, phase: float) -> float:
    """Bring a probe forward to its machine's own place in the interval. `phase` is from 0 to 1."""
    early = (due - phase * interval) % interval
    return due - early if early < 0.9 * interval else due


def until_retry(record: MachineRecord, now: float) -> float:
    waiting = (record.repair, record.refusal, record.unready)
    return min(
        (each.retry_at - now for each in waiting if each and each.retry_at > now), default=math.inf
    )


def _eager(fleet: Fleet) -> float:
    return min(_EAGER, fleet.interval)


# PART observer

# PART senses

_FRESH_SECONDS = 5  # the age past which evidence is gathered again before a call
_CARDS_ASKED_EVERY = 6 * 3600


class MachineObserver:
    def __init__(
        self, machine_id: str, fleet_state: FleetState, cloud: Cloud, deps: Dependencies
    ) -> None:
        self.cloud_failure: CloudFailure | None = None  # of the latest direct read
        self.in_doubt = False  # a listing has left it out, or someone wants it read
        self.went_off = asyncio.Event()
        self.answered = asyncio.Event()  # its last probe showed a boot
        self._id, self._fleet_state, self._cloud, self._deps = machine_id, fleet_state, cloud, deps
        self._fleet = fleet_state.fleet
        self._answered = True
        self._judged: tuple[Symptom, ...] = ()  # the cloud's own, as of the last probe
        self._dialled = self._address  # likewise
        self._phase = zlib.crc32(machine_id.encode()) / 2**32
        self._cards_asked: tuple[object, ...] = ()
        self._known_bad: set[str] = set()
        self._moving_since: float | None = None
        self._looked_at = self._probed_at = self._probe_began = -math.inf
        self._quiet_until = self._poll_due = -math.inf

    @property
    def record(self) -> MachineRecord:
        return self._fleet_state.records[self._id]

    async def observe(self) -> None:
        """Read whatever is due."""
        record = self.record
        neglected = monotonic() - self._looked_at >= self._fleet.interval
        in_hand = record.repair or record.order
        in_doubt = self.record.in_doubt or self.in_doubt
        if in_doubt or is_moving(record, self._fleet) or (in_hand and neglected):
            await self.look()
        elif not in_hand and monotonic() >= self._quiet_until:
            self.cloud_failure = None  # if it matters still, `renew` will meet it again
        if self.record.findings is None or self._until_probe() <= 0 or self._has_news:
            await self._probe()

    async def renew(self) -> None:
        """Read both afresh, since something is about to be done."""
        if monotonic() - self._probed_at > _FRESH_SECONDS:
            await self._probe()
        if monotonic() - self._looked_at > _FRESH_SECONDS or self.cloud_failure:
            await self.look()
        if self._has_news:
            await self._probe()

    @property
    def _has_news(self) -> bool:
        # What was seen at another address may have been another machine.
        return self.record.machine.symptoms != self._judged or self._address != self._dialled

    @property
    def _address(self) -> str | None:
        return self._fleet.ssh.address_of(self.record.machine)

    @property
    def are_fresh(self) -> bool:
        # Each was renewed just now, but may have had to wait for the other.
        limit = _FRESH_SECONDS + self._fleet.ssh.connect_timeout + self._fleet.ssh.probe_timeout
        probes = can_probe(self.record)
        return monotonic() - min(self._looked_at, self._probed_at if probes else math.inf) <= limit

    def outdate(self, *, guest_only: bool = False) -> None:
        self._probe_began = -math.inf
        if not guest_only:
            self._fleet_state.outdate_reads(self._id)
            self._moving_since = None
            self._poll_due = self._looked_at = -math.inf

    def rest(self) -> float:
        """How long until something is due."""
        now, waits = monotonic(), [self._fleet.interval]
        if is_moving(self.record, self._fleet) or self.cloud_failure:
            self._moving_since = self._moving_since or now
            waits.append(between_looks(self._fleet, now - self._moving_since))
        else:
            self._moving_since = None
        if can_probe(self.record):
            waits.append(self._until_probe())
        return min(waits)

    def _until_probe(self) -> float:
        pause = between_probes(self.record, self._fleet, self._answered)
        due = self._probe_began + pause
        if pause == self._fleet.interval and self._deps.tripwire and due > -math.inf:
            due = spread(due, pause, self._phase)
        return due - monotonic()

    async def look(self) -> None:
        if monotonic() < self._quiet_until:
            return
        asked_at = monotonic()
        try:
            machine = await self._cloud.get(self.record.machine)
        except CloudError as error:
            self.cloud_failure = failure = error.failure
            pause = failure.retry_after or (
                0 if failure.kind.is_transient else self._fleet.interval
            )
            self._quiet_until = monotonic() + pause
            return
        was = self.record.machine.power
        await self._fleet_state.apply_read(self._id, machine, asked_at)
        self.cloud_failure, self.in_doubt, self._looked_at = None, False, asked_at
        if machine and machine.power is Power.RUNNING:
            self._fleet_state.saw_running(self._id, self._deps.now())
        if self.record.machine.power is not Power.RUNNING:
            self._probed_at = -math.inf
        await self._poll(moved=self.record.machine.power is not was)

    async def _poll(self, moved: bool) -> None:
        """Ask after the call when the cloud said to, or sooner if the machine shows its end."""
        repair, deps = self.record.repair, self._deps
        if repair is None or repair.token is None:
            return
        is_off = self.record.machine.power is Power.STOPPED
        if monotonic() < self._poll_due and not (
            is_off and (moved or repair.step is RepairStep.STOP)
        ):
            return
        try:
            operation = await self._cloud.poll(repair.token)
        except CloudError as error:
            # The power state still shows how it goes, so this is no reason to halt.
            self._poll_due = monotonic() + (error.failure.retry_after or 0)
            return
        self._poll_due = monotonic() + (operation.retry_after or 0)
        jitter, situation = deps.random.random(), self._fleet_state.situation
        await self._fleet_state.apply(
            self._id,
            lambda record: repairs.after_poll(record, operation, situation(record), jitter),
        )

    async def _probe(self) -> None:
        if not can_probe(self.record):
            return
        self._probe_began, was_fit = monotonic(), self.record.is_fit
        began, self._dialled = self._deps.now(), self._address
        by_api = self._fleet.by_api_alone or self.record.machine.is_windows
        report = result_without_probe(self.record) if by_api else await self._probe_while_running()
        if report and urgency.needs_second_look(self.record, report):
            second = await self._probe_while_running()
            report = second if second is None or second.gpus else report
        if report is None:
            return
        if report.boot_id and not by_api:
            self._fleet_state.peers.answered_at = self._deps.now()
        if report.boot_id is None and was_fit:
            await self.look()  # a machine that falls silent has often just been evicted
            if self._address != self._dialled:
                await self._probe()
                return
        known_bad = await self._bad_cards_in(report)
        change = await self._fleet_state.note(
            self._id,
            lambda record: apply_probe(
                record, report, self._fleet_state.situation(record), known_bad
            ),
        )
        self._judged = change.record.machine.symptoms
        if change.record.is_fit and not change.record.machine.is_windows:  # a listing may be old
            self._fleet_state.saw_well(self._id, began)
        self._answered, self._probed_at = report.answered, monotonic()
        if report.boot_id and not by_api:
            self.answered.set()
        else:
            self.answered.clear()

    async def _bad_cards_in(self, report: ProbeResult) -> set[str]:
        """A card is condemned only as its machine leaves it, so a boot need seldom ask."""
        identities, now = (
            [gpu.identity for gpu in report.gpus or () if gpu.identity],
            self._deps.now(),
        )
        asked = (report.boot_id, identities, now // _CARDS_ASKED_EVERY)
        if asked != self._cards_asked:
            store = self._deps.store
            self._known_bad = await store.bad_cards(identities, now - gpus.BAD_CARDS_KEPT_FOR)
            self._cards_asked = asked
        return self._known_bad

    async def _probe_while_running(self) -> ProbeResult | None:
        self.went_off.clear()
        probe = asyncio.create_task(self._deps.prober.probe(self.record, self._fleet))
        off = asyncio.create_task(self.went_off.wait())
        try:
            await asyncio.wait([probe, off], return_when=asyncio.FIRST_COMPLETED)
            return None if off.done() else probe.result()
        finally:
            probe.cancel()
            off.cancel()


# PART sentry
# Keep one machine's tripwire set. It only hastens a probe or a look: polling finds the same.

_LOOKS_AFTER_A_DROP = (0, 1, 1, 2, 4, 8, 15)  # pauses: a guest dies before its cloud says so
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15 * 60
_GLANCE = 10
_LASTED = 60  # a tripwire that held this long was no failure
_VIGIL = 5  # between looks at a machine that its cloud will start: less than any boot takes
_VIGILS_AT_ONCE = 8  # in one account; the next listing finds the others

_vigils: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()


class TripwireMonitor:
    def __init__(
        self,
        senses: MachineObserver,
        fleet: Fleet,
        deps: Dependencies,
        wake: Callable[[], None],
        relist: Callable[[], None],
        looks: asyncio.Semaphore,
    ) -> None:
        self._senses, self._fleet, self._deps = senses, fleet, deps
        self._wake, self._relist, self._looks = wake, relist, looks
        account = asyncio.get_running_loop(), fleet.account
        self._vigils = _vigils.setdefault(account, asyncio.Semaphore(_VIGILS_AT_ONCE))

    async def run(self, tripwire: Tripwire) -> None:
        senses, doublings, boot_id = self._senses, 0, None
        while True:
            await self._until_answered()
            if senses.record.boot_id != boot_id:
                doublings, boot_id = 0, senses.record.boot_id
            began = monotonic()
            # A probe once it is armed finds the lines that came before.
            ending = await tripwire.follow(senses.record, self._fleet, self._trip, self._trip)
            senses.answered.clear()
            if ending is TripwireEnd.DROPPED:
                await self._look_into_drop()
            doublings = 0 if monotonic() > began + _LASTED else doublings + 1
            pause = backoff(doublings, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
            rest_until = monotonic() + pause * (1 - self._deps.random.random() / 2)
            await self._until_answered()
            # A new boot deserves a new try at once.
            while monotonic() < rest_until and senses.record.boot_id == boot_id:
                await asyncio.sleep(min(rest_until - monotonic(), _GLANCE))

    async def _until_answered(self) -> None:
        senses = self._senses
        while not senses.answered.is_set():
            if self._vigils.locked() or not awaits_its_cloud(senses.record):
                await wait_for_event(senses.answered, _VIGIL)
                continue
            async with self._vigils:
                await senses.look()
                if not awaits_its_cloud(senses.record):
                    self._wake()
                await wait_for_event(senses.answered, _VIGIL)

    def _trip(self) -> None:
        self._senses.outdate(guest_only=True)
        self._wake()

    async def _look_into_drop(self) -> None:
        senses = self._senses
        self._trip()
        for pause in _LOOKS_AFTER_A_DROP:
            await wait_for_event(senses.answered, pause)
            if senses.answered.is_set() or senses.record.repair or senses.record.outage:
                return
            if self._looks.locked():
                self._relist()  # one listing is cheaper than a look at each of many
                continue
            async with self._looks:
                await senses.look()
            power = senses.record.machine.power
            if power is not Power.RUNNING:
                self._wake()
            if power not in (Power.RUNNING, Power.STOPPING):
                self._relist()  # only a listing tells whether it went off alone
                return
