"""One Azure subscription, as the engine sees it."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing

from fleetwatch.clouds.azure import operations, rates, refs
from fleetwatch.clouds.azure.abilities import with_abilities
from fleetwatch.clouds.azure.activity import ActivityLog
from fleetwatch.clouds.azure.addresses import Addresses, DirectReads
from fleetwatch.clouds.azure.arm import Arm
from fleetwatch.clouds.azure.errors import is_deleted
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.groups import Groups, groups_of
from fleetwatch.clouds.azure.health import ResourceHealth
from fleetwatch.clouds.azure.history import Deed, History
from fleetwatch.clouds.azure.machines import parse_status, parse_vm, set_ref_of
from fleetwatch.clouds.azure.roster import Roster
from fleetwatch.clouds.azure.sets import ScaleSets
from fleetwatch.clouds.azure.stops import Seen, Stops
from fleetwatch.clouds.azure.survey import Survey
from fleetwatch.clouds.calls import LISTING_SECONDS, STEP_SECONDS, SharedReads, limited
from fleetwatch.clouds.protocol import CloudError, Listing
from fleetwatch.clouds.reporting import Notices, refuse_if_unsafe
from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.operation import Failure, Operation, Trouble
from fleetwatch.model.trace import Trace
from fleetwatch.util.aio import gently, together

_Found = Sequence[Seen] | Failure
_OFF = (Power.STOPPED, Power.HALTED)


class AzureCloud:
    def __init__(self, fleet: AzureFleet) -> None:
        self._arm = Arm(fleet)
        self._notices = Notices()
        self._sets = ScaleSets(self._arm, self._notices)
        self._log = ActivityLog(self._arm, self._notices)
        self._health = ResourceHealth(self._arm, self._notices)
        self._groups = Groups(self._notices)
        self._direct_reads = DirectReads()
        self._roster = Roster()
        self._fleets = {fleet.name: fleet}  # tells `get` which machines need a public address
        self._surveyed: set[str] = set()
        self._stored: dict[str, Machine] = {}  # by id, as an earlier process read them

    def recall(self, machines: Iterable[Machine]) -> None:
        self._stored |= {machine.id: machine for machine in machines}
        self._groups.known.update(machine.scope for machine in self._stored.values())

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        ours = {fleet.name: fleet for fleet in fleets if isinstance(fleet, AzureFleet)}
        self._fleets |= ours
        began = time.monotonic()
        self._health.refresh(group for fleet in ours.values() for group in groups_of(fleet))
        listings = await self._survey(tuple(ours.values()))
        listed = (seen.vm for found in listings if not isinstance(found, Failure) for seen in found)
        off = [vm for vm in listed if vm.machine.power in _OFF]
        await together(
            [self._log.refresh(off), self._health.catch_up((vm.machine for vm in off), began)]
        )
        return {
            name: found if isinstance(found, Failure) else await gently(map(self._complete, found))
            for name, found in zip(ours, listings, strict=True)
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with limited(STEP_SECONDS, "Azure"), aclosing(SharedReads()) as reads:
            url = self._arm.url(machine.ref, {"$expand": "instanceView"})
            try:
                model = await self._arm.read(url, rates.vm(machine.ref))
            except CloudError as problem:
                if is_deleted(problem):
                    return None
                raise
            set_ref = set_ref_of(model)
            vm = parse_vm(model, await self._sets.of(set_ref) if set_ref else None)
            if vm.machine.id.lower() != machine.id.lower():
                return None
            vm = vm.powered(parse_status(model["properties"].get("instanceView"), direct=True))
            addresses = Addresses(self._arm, reads, self._notices, self._direct_reads)
            [found] = await addresses.add([vm], groups=(), public=self._is_public(machine))
            return self._complete(self._roster.note(found))

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        refuse_if_unsafe(action, machine)
        self._health.note_down(machine)
        async with limited(STEP_SECONDS, "Azure"):
            if force and action is Action.STOP:
                return await operations.begin_forced_stop(self._arm, machine)
            return await operations.begin(self._arm, action, machine)

    async def poll(self, token: str) -> Operation:
        async with limited(STEP_SECONDS, "Azure"):
            return await operations.poll(self._arm, token)

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        if not isinstance(fleet, AzureFleet):
            return ()
        async with limited(2 * LISTING_SECONDS, "Azure"):
            histories = await self._histories(fleet, since)
            if any(map(_needs_machines, histories.values())):
                await self._learn_machines(fleet)
            found = (
                trace
                for group, history in histories.items()
                for trace in self._roster.traces(history, self._unlogged(group, history), since)
            )
            return sorted(found, key=lambda trace: trace.at)

    async def close(self) -> None:
        await self._health.close()
        await self._log.close()
        await self._arm.close()

    async def _survey(self, fleets: Sequence[AzureFleet]) -> Sequence[_Found]:
        self._roster.forget_old()
        last_read = self._stored | {seen.vm.machine.id: seen.vm.machine for seen in self._roster}
        async with aclosing(SharedReads()) as reads:
            survey = Survey(
                self._arm,
                reads,
                self._notices,
                self._sets,
                self._groups,
                self._direct_reads,
                last_read,
            )
            return await together(self._whole(survey, fleet) for fleet in fleets)

    async def _whole(self, survey: Survey, fleet: AzureFleet) -> _Found:
        try:
            async with limited(LISTING_SECONDS, "Azure"):
                vms = await survey.vms(fleet)
        except CloudError as problem:
            return problem.failure
        finally:
            self._surveyed.add(fleet.name)
        return await gently(map(self._roster.note, vms))

    async def _learn_machines(self, fleet: AzureFleet) -> None:
        if fleet.name not in self._surveyed:
            await self._survey([fleet])

    async def _histories(self, fleet: AzureFleet, since: float) -> dict[str | None, History]:
        async def read(groups: Sequence[str | None]) -> dict[str | None, History]:
            histories = await together(self._log.history(group, since) for group in groups)
            return dict(zip(groups, histories, strict=True))

        groups = groups_of(fleet)
        try:
            return await read([it for it in groups if it not in self._groups.denied] or groups)
        except CloudError as problem:
            if fleet.resource_group or problem.failure.kind is not Trouble.DENIED:
                raise
            await self._learn_machines(fleet)  # our rights may be on their groups alone
            if not self._roster.groups:
                raise
        return await read(sorted(self._roster.groups))

    def _unlogged(self, group: str | None, history: History) -> Sequence[Deed]:
        return [
            deed
            for seen in self._roster
            if group in (None, seen.vm.machine.scope)
            for deed in self._stops(seen, history).unlogged
        ]

    def _stops(self, seen: Seen, history: History) -> Stops:
        return Stops(seen, history, self._health.stops(seen.vm.machine))

    def _is_public(self, machine: Machine) -> bool:
        return any(
            fleet.ssh.address == "public" and fleet.selects(machine)
            for fleet in self._fleets.values()
        )

    def _complete(self, seen: Seen) -> Machine:
        """Add what is read apart from the machine, alike for a listing and a direct read."""
        vm = seen.vm
        if vm.machine.power not in (Power.RUNNING, Power.UNKNOWN):
            self._health.note_down(vm.machine)
        vm = vm.having(symptoms=vm.machine.symptoms + self._health.symptoms(vm.machine))
        if vm.machine.power not in _OFF:
            return with_abilities(vm)
        stops = self._stops(seen, self._log.known(vm.machine.scope))
        eviction = stops.eviction_in_set
        return with_abilities(vm.having(stop=stops.record()), eviction.ended if eviction else None)


def _needs_machines(history: History) -> bool:
    """Whether it tells of a set or a group, or has notes that may repeat a deed on one."""
    return bool(history.unclaimed_stops) or not all(map(refs.is_machine, history.deeds))
