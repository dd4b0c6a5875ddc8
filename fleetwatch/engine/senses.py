"""What one machine's watcher learns, from its cloud and from its guest, and how old that is."""

import asyncio
import math
import zlib

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.engine import pace
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power
from fleetwatch.model.operation import Failure
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Step
from fleetwatch.model.report import Report
from fleetwatch.policy import cards, urgency
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.probed import probed, unprobed

_FRESH_SECONDS = 5  # the age past which evidence is gathered again before a call
_CARDS_ASKED_EVERY = 6 * 3600


class Senses:
    def __init__(self, machine_id: str, arbiter: Arbiter, cloud: Cloud, world: World) -> None:
        self.cloud_failure: Failure | None = None  # of the latest direct read
        self.in_doubt = False  # a listing has left it out, or someone wants it read
        self.went_off = asyncio.Event()
        self.answered = asyncio.Event()  # its last probe showed a boot
        self._id, self._arbiter, self._cloud, self._world = machine_id, arbiter, cloud, world
        self._fleet = arbiter.fleet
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
    def record(self) -> Record:
        return self._arbiter.records[self._id]

    async def observe(self) -> None:
        """Read whatever is due."""
        record = self.record
        neglected = monotonic() - self._looked_at >= self._fleet.interval
        in_hand = record.repair or record.order
        in_doubt = self.record.in_doubt or self.in_doubt
        if in_doubt or pace.is_moving(record, self._fleet) or (in_hand and neglected):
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
        probes = pace.can_probe(self.record)
        return monotonic() - min(self._looked_at, self._probed_at if probes else math.inf) <= limit

    def outdate(self, *, guest_only: bool = False) -> None:
        self._probe_began = -math.inf
        if not guest_only:
            self._arbiter.outdate_reads(self._id)
            self._moving_since = None
            self._poll_due = self._looked_at = -math.inf

    def rest(self) -> float:
        """How long until something is due."""
        now, waits = monotonic(), [self._fleet.interval]
        if pace.is_moving(self.record, self._fleet) or self.cloud_failure:
            self._moving_since = self._moving_since or now
            waits.append(pace.between_looks(self._fleet, now - self._moving_since))
        else:
            self._moving_since = None
        if pace.can_probe(self.record):
            waits.append(self._until_probe())
        return min(waits)

    def _until_probe(self) -> float:
        pause = pace.between_probes(self.record, self._fleet, self._answered)
        due = self._probe_began + pause
        if pause == self._fleet.interval and self._world.tripwire and due > -math.inf:
            due = pace.spread(due, pause, self._phase)
        return due - monotonic()

    async def look(self) -> None:
        if monotonic() < self._quiet_until:
            return
        asked_at = monotonic()
        try:
            machine = await self._cloud.get(self.record.machine)
        except CloudError as error:
            self.cloud_failure = failure = error.failure
            pause = failure.retry_after or (0 if failure.kind.is_passing else self._fleet.interval)
            self._quiet_until = monotonic() + pause
            return
        was = self.record.machine.power
        await self._arbiter.take_look(self._id, machine, asked_at)
        self.cloud_failure, self.in_doubt, self._looked_at = None, False, asked_at
        if machine and machine.power is Power.RUNNING:
            self._arbiter.saw_running(self._id, self._world.now())
        if self.record.machine.power is not Power.RUNNING:
            self._probed_at = -math.inf
        await self._poll(moved=self.record.machine.power is not was)

    async def _poll(self, moved: bool) -> None:
        """Ask after the call when the cloud said to, or sooner if the machine shows its end."""
        repair, world = self.record.repair, self._world
        if repair is None or repair.token is None:
            return
        is_off = self.record.machine.power is Power.STOPPED
        if monotonic() < self._poll_due and not (is_off and (moved or repair.step is Step.STOP)):
            return
        try:
            operation = await self._cloud.poll(repair.token)
        except CloudError as error:
            # The power state still shows how it goes, so this is no reason to halt.
            self._poll_due = monotonic() + (error.failure.retry_after or 0)
            return
        self._poll_due = monotonic() + (operation.retry_after or 0)
        jitter, situation = world.random.random(), self._arbiter.situation
        await self._arbiter.apply(
            self._id, lambda record: repairs.polled(record, operation, situation(record), jitter)
        )

    async def _probe(self) -> None:
        if not pace.can_probe(self.record):
            return
        self._probe_began, was_fit = monotonic(), self.record.is_fit
        began, self._dialled = self._world.now(), self._address
        by_api = self._fleet.by_api_alone or self.record.machine.is_windows
        report = unprobed(self.record) if by_api else await self._probe_while_running()
        if report and urgency.needs_second_look(self.record, report):
            second = await self._probe_while_running()
            report = second if second is None or second.gpus else report
        if report is None:
            return
        if report.boot_id and not by_api:
            self._arbiter.peers.answered_at = self._world.now()
        if report.boot_id is None and was_fit:
            await self.look()  # a machine that falls silent has often just been evicted
            if self._address != self._dialled:
                await self._probe()
                return
        known_bad = await self._bad_cards_in(report)
        change = await self._arbiter.note(
            self._id,
            lambda record: probed(record, report, self._arbiter.situation(record), known_bad),
        )
        self._judged = change.record.machine.symptoms
        if change.record.is_fit and not change.record.machine.is_windows:  # a listing may be old
            self._arbiter.saw_well(self._id, began)
        self._answered, self._probed_at = report.answered, monotonic()
        if report.boot_id and not by_api:
            self.answered.set()
        else:
            self.answered.clear()

    async def _bad_cards_in(self, report: Report) -> set[str]:
        """A card is condemned only as its machine leaves it, so a boot need seldom ask."""
        identities, now = (
            [gpu.identity for gpu in report.gpus or () if gpu.identity],
            self._world.now(),
        )
        asked = (report.boot_id, identities, now // _CARDS_ASKED_EVERY)
        if asked != self._cards_asked:
            store = self._world.store
            self._known_bad = await store.bad_cards(identities, now - cards.REMEMBERED_FOR)
            self._cards_asked = asked
        return self._known_bad

    async def _probe_while_running(self) -> Report | None:
        self.went_off.clear()
        probe = asyncio.create_task(self._world.prober.probe(self.record, self._fleet))
        off = asyncio.create_task(self.went_off.wait())
        try:
            await asyncio.wait([probe, off], return_when=asyncio.FIRST_COMPLETED)
            return None if off.done() else probe.result()
        finally:
            probe.cancel()
            off.cancel()
