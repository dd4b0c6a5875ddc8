"""One Azure subscription, as the engine sees it."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing

from fleetwatch.clouds.azure import client, machines
from fleetwatch.clouds.azure.activity_log import ActivityLog
from fleetwatch.clouds.azure.client import ArmClient, is_deleted, parse_error
from fleetwatch.clouds.azure.cloud_events import Activity, ActivityHistory
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import AzureResponse
from fleetwatch.clouds.azure.listing import (
    AddressReader,
    AzureListing,
    DirectAddressReads,
    ResourceGroups,
    groups_of,
)
from fleetwatch.clouds.azure.machines import (
    ScaleSets,
    parse_status,
    parse_vm,
    set_ref_of,
    with_abilities,
)
from fleetwatch.clouds.azure.resource_health import ResourceHealth
from fleetwatch.clouds.azure.stops import KnownVm, KnownVms, StopEvidence
from fleetwatch.clouds.calls import LISTING_SECONDS, STEP_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.protocol import (
    CloudError,
    Listing,
    ReadWarnings,
    cloud_error,
    refuse_if_unsafe,
)
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.util.aio import collect_yielding, gather_or_cancel

# PART azure.operations
# Actions on a VM, and the long-running operations that they become.

ACTION_VERBS = {
    Action.START: "start",
    Action.STOP: "deallocate",
    Action.REBOOT: "restart",
    Action.REDEPLOY: "redeploy",
}
_FORCE = {"forceDeallocate": "true", "api-version": "2025-11-01"}  # the first version to have it
# How a cloud without that version, or that feature, turns the request away before acting on it.
_CANNOT_FORCE = (
    "NoRegisteredProviderFound",
    "InvalidApiVersionParameter",
    "InvalidResourceType",
    "InvalidParameter",
    "BadRequest",
)
# Marks a token from the Location header, which answers by HTTP status and not by a body.
_BY_STATUS = "#location"
_ABOUT_THE_POLL = (ErrorKind.UNCERTAIN, ErrorKind.THROTTLED, ErrorKind.CREDENTIALS)


async def _begin_action(
    arm: ArmClient, action: Action, machine: Machine, query: Mapping[str, str] | None = None
) -> str | None:
    url = arm.url(f"{machine.ref}/{ACTION_VERBS[action]}", query)
    return _poll_token(arm, await arm.send("POST", url, client.action_cost(action, machine.ref)))


async def _begin_forced_stop(arm: ArmClient, machine: Machine) -> str | None:
    if machines.uniform_set_of(machine.ref):  # whose members cannot be forced
        return await _begin_action(arm, Action.STOP, machine)
    try:
        return await _begin_action(arm, Action.STOP, machine, _FORCE)
    except CloudError as problem:
        if problem.failure.code not in _CANNOT_FORCE:
            raise
    return await _begin_action(arm, Action.STOP, machine)


def _poll_token(arm: ArmClient, answer: AzureResponse) -> str | None:
    for header, mark in (("azure-asyncoperation", ""), ("location", _BY_STATUS)):
        if arm.owns(url := answer.headers.get(header, "")):
            return url + mark
    return None


async def _poll_operation(arm: ArmClient, token: str) -> Operation:
    url = token.removesuffix(_BY_STATUS)
    by_status = url != token
    if not arm.owns(url):
        return Operation(OperationProgress.FORGOTTEN)
    try:
        answer = await arm.send("GET", url, client.poll_cost(url))
    except CloudError as problem:
        if problem.failure.kind in _ABOUT_THE_POLL:
            raise
        if by_status and problem.failure.kind not in (ErrorKind.NOT_FOUND, ErrorKind.DENIED):
            return Operation(OperationProgress.FAILED, problem.failure)
        return Operation(OperationProgress.FORGOTTEN)
    return _outcome(answer, by_status)


def _outcome(answer: AzureResponse, by_status: bool) -> Operation:
    status = str(answer.body.get("status", "")).lower() if isinstance(answer.body, dict) else ""
    if status in ("failed", "canceled"):
        return Operation(OperationProgress.FAILED, parse_error(answer.status, answer.body).failure)
    if status == "succeeded":
        return Operation(OperationProgress.SUCCEEDED)
    if status or answer.status == 202:
        return Operation(OperationProgress.RUNNING, retry_after=answer.retry_after)
    if by_status:
        return Operation(OperationProgress.SUCCEEDED)
    raise cloud_error(
        ErrorKind.UNCERTAIN, "BadAnswer", "Azure did not say how the operation stands"
    )


# PART azure.cloud

_Found = Sequence[KnownVm] | CloudFailure
_OFF = (Power.STOPPED, Power.HALTED)


class AzureCloud:
    def __init__(self, fleet: AzureFleet) -> None:
        self._arm = ArmClient(fleet)
        self._read_warnings = ReadWarnings()
        self._sets = ScaleSets(self._arm, self._read_warnings)
        self._log = ActivityLog(self._arm, self._read_warnings)
        self._health = ResourceHealth(self._arm, self._read_warnings)
        self._groups = ResourceGroups(self._read_warnings)
        self._direct_reads = DirectAddressReads()
        self._known = KnownVms()
        self._fleets = {fleet.name: fleet}  # tells `get` which machines need a public address
        self._listed_fleets: set[str] = set()
        self._stored: dict[str, Machine] = {}  # by id, as an earlier process read them

    def recall(self, machines: Iterable[Machine]) -> None:
        self._stored |= {machine.id: machine for machine in machines}
        self._groups.known.update(machine.scope for machine in self._stored.values())

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        ours = {fleet.name: fleet for fleet in fleets if isinstance(fleet, AzureFleet)}
        self._fleets |= ours
        began = time.monotonic()
        self._health.refresh(group for fleet in ours.values() for group in groups_of(fleet))
        listings = await self._list_vms(tuple(ours.values()))
        listed = (
            seen.vm for found in listings if not isinstance(found, CloudFailure) for seen in found
        )
        off = [vm for vm in listed if vm.machine.power in _OFF]
        await gather_or_cancel(
            [self._log.refresh(off), self._health.catch_up((vm.machine for vm in off), began)]
        )
        return {
            name: found
            if isinstance(found, CloudFailure)
            else await collect_yielding(map(self._complete, found))
            for name, found in zip(ours, listings, strict=True)
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with cloud_timeout(STEP_SECONDS, "Azure"), aclosing(SharedReads()) as reads:
            url = self._arm.url(machine.ref, {"$expand": "instanceView"})
            try:
                model = await self._arm.read(url, client.vm_read_cost(machine.ref))
            except CloudError as problem:
                if is_deleted(problem):
                    return None
                raise
            set_ref = set_ref_of(model)
            vm = parse_vm(model, await self._sets.of(set_ref) if set_ref else None)
            if vm.machine.id.lower() != machine.id.lower():
                return None
            vm = vm.powered(parse_status(model["properties"].get("instanceView"), direct=True))
            addresses = AddressReader(self._arm, reads, self._read_warnings, self._direct_reads)
            [found] = await addresses.add([vm], groups=(), public=self._is_public(machine))
            return self._complete(self._known.note(found))

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        refuse_if_unsafe(action, machine)
        self._health.note_down(machine)
        async with cloud_timeout(STEP_SECONDS, "Azure"):
            if force and action is Action.STOP:
                return await _begin_forced_stop(self._arm, machine)
            return await _begin_action(self._arm, action, machine)

    async def poll(self, token: str) -> Operation:
        async with cloud_timeout(STEP_SECONDS, "Azure"):
            return await _poll_operation(self._arm, token)

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        if not isinstance(fleet, AzureFleet):
            return ()
        async with cloud_timeout(2 * LISTING_SECONDS, "Azure"):
            histories = await self._histories(fleet, since)
            if any(map(_needs_machines, histories.values())):
                await self._learn_machines(fleet)
            found = (
                event
                for group, history in histories.items()
                for event in self._known.cloud_events(
                    history, self._unlogged(group, history), since
                )
            )
            return sorted(found, key=lambda event: event.at)

    async def close(self) -> None:
        await self._health.close()
        await self._log.close()
        await self._arm.close()

    async def _list_vms(self, fleets: Sequence[AzureFleet]) -> Sequence[_Found]:
        self._known.forget_old()
        last_read = self._stored | {seen.vm.machine.id: seen.vm.machine for seen in self._known}
        async with aclosing(SharedReads()) as reads:
            listing = AzureListing(
                self._arm,
                reads,
                self._read_warnings,
                self._sets,
                self._groups,
                self._direct_reads,
                last_read,
            )
            return await gather_or_cancel(self._list_fleet(listing, fleet) for fleet in fleets)

    async def _list_fleet(self, listing: AzureListing, fleet: AzureFleet) -> _Found:
        try:
            async with cloud_timeout(LISTING_SECONDS, "Azure"):
                vms = await listing.vms(fleet)
        except CloudError as problem:
            return problem.failure
        finally:
            self._listed_fleets.add(fleet.name)
        return await collect_yielding(map(self._known.note, vms))

    async def _learn_machines(self, fleet: AzureFleet) -> None:
        if fleet.name not in self._listed_fleets:
            await self._list_vms([fleet])

    async def _histories(
        self, fleet: AzureFleet, since: float
    ) -> dict[str | None, ActivityHistory]:
        async def read(groups: Sequence[str | None]) -> dict[str | None, ActivityHistory]:
            histories = await gather_or_cancel(self._log.history(group, since) for group in groups)
            return dict(zip(groups, histories, strict=True))

        groups = groups_of(fleet)
        try:
            return await read([it for it in groups if it not in self._groups.denied] or groups)
        except CloudError as problem:
            if fleet.resource_group or problem.failure.kind is not ErrorKind.DENIED:
                raise
            await self._learn_machines(fleet)  # our rights may be on their groups alone
            if not self._known.groups:
                raise
        return await read(sorted(self._known.groups))

    def _unlogged(self, group: str | None, history: ActivityHistory) -> Sequence[Activity]:
        return [
            activity
            for seen in self._known
            if group in (None, seen.vm.machine.scope)
            for activity in self._stops(seen, history).unlogged
        ]

    def _stops(self, seen: KnownVm, history: ActivityHistory) -> StopEvidence:
        return StopEvidence(seen, history, self._health.stops(seen.vm.machine))

    def _is_public(self, machine: Machine) -> bool:
        return any(
            fleet.ssh.address == "public" and fleet.selects(machine)
            for fleet in self._fleets.values()
        )

    def _complete(self, seen: KnownVm) -> Machine:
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


def _needs_machines(history: ActivityHistory) -> bool:
    """Whether it tells of a set or a group, or has notes that may repeat a deed on one."""
    return bool(history.unclaimed_stops) or not all(map(machines.is_vm_ref, history.activities))
