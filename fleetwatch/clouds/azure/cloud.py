"""The `Cloud` of Azure, with the actions on a VM and the long-running operations they become."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing

from fleetwatch.clouds.azure.activity_log import ActivityLog
from fleetwatch.clouds.azure.client import (
    ACTION_VERBS,
    ArmClient,
    action_cost,
    is_deleted,
    parse_error,
    poll_cost,
    vm_read_cost,
)
from fleetwatch.clouds.azure.cloud_events import Activity, ActivityHistory, KnownVm, KnownVms
from fleetwatch.clouds.azure.console import read_console
from fleetwatch.clouds.azure.fleet import AzureFleet, why_not_evict
from fleetwatch.clouds.azure.http import AzureResponse
from fleetwatch.clouds.azure.listing import (
    AddressReader,
    AzureListing,
    DirectAddressReads,
    ResourceGroups,
    ScaleSets,
    groups_of,
)
from fleetwatch.clouds.azure.machines import (
    is_vm_ref,
    parse_status,
    parse_vm,
    set_ref_of,
    uniform_set_of,
    with_abilities,
)
from fleetwatch.clouds.azure.resource_health import ResourceHealth
from fleetwatch.clouds.azure.stops import StopEvidence
from fleetwatch.clouds.calls import (
    LISTING_SECONDS,
    REQUEST_SECONDS,
    STEP_SECONDS,
    SharedReads,
    cloud_timeout,
)
from fleetwatch.clouds.protocol import (
    CloudError,
    Listing,
    ReadWarnings,
    bad_answer,
    cloud_error,
    refuse_if_unsafe,
)
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.util.aio import collect_yielding, gather_or_cancel

_FORCE = {"forceDeallocate": "true", "api-version": "2025-11-01"}  # the first version to have it
# The codes with which a cloud that lacks that version or feature rejects the request, unexecuted.
_CANNOT_FORCE = (
    "NoRegisteredProviderFound",
    "InvalidApiVersionParameter",
    "InvalidResourceType",
    "InvalidParameter",
    "BadRequest",
)
# Marks a token from the Location header. That URL reports progress by HTTP status, not in a body.
_LOCATION_SUFFIX = "#location"
# These say that the poll failed, and nothing about the operation.
_POLL_ERRORS = (ErrorKind.UNCERTAIN, ErrorKind.THROTTLED, ErrorKind.CREDENTIALS)

_VmListing = Sequence[KnownVm] | CloudFailure
_OFF = (Power.STOPPED, Power.HALTED)


class AzureCloud:
    """One Azure subscription, as the engine sees it."""

    def __init__(self, fleet: AzureFleet) -> None:
        self._arm = ArmClient(fleet)
        self._read_warnings = ReadWarnings()
        self._sets = ScaleSets(self._arm, self._read_warnings)
        self._activity_log = ActivityLog(self._arm, self._read_warnings)
        self._health = ResourceHealth(self._arm, self._read_warnings)
        self._groups = ResourceGroups(self._read_warnings)
        self._direct_reads = DirectAddressReads()
        self._known_vms = KnownVms()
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
            known.vm for found in listings if not isinstance(found, CloudFailure) for known in found
        )
        off = [vm for vm in listed if vm.machine.power in _OFF]
        await gather_or_cancel(
            [
                self._activity_log.refresh(off),
                self._health.catch_up((vm.machine for vm in off), began),
            ]
        )
        by_fleet: dict[str, Listing] = {}
        for name, found in zip(ours, listings, strict=True):
            if isinstance(found, CloudFailure):
                by_fleet[name] = found
            else:
                by_fleet[name] = await collect_yielding(map(self._complete, found))
        return by_fleet

    async def get(self, machine: Machine) -> Machine | None:
        async with cloud_timeout(STEP_SECONDS, "Azure"), aclosing(SharedReads()) as reads:
            url = self._arm.url(machine.ref, {"$expand": "instanceView"})
            try:
                model = await self._arm.read(url, vm_read_cost(machine.ref))
            except CloudError as error:
                if is_deleted(error):
                    return None
                raise
            set_ref = set_ref_of(model)
            vm = parse_vm(model, await self._sets.of(set_ref) if set_ref else None)
            if vm.machine.id.lower() != machine.id.lower():
                return None
            vm = vm.powered(parse_status(model["properties"].get("instanceView"), direct=True))
            addresses = AddressReader(self._arm, reads, self._read_warnings, self._direct_reads)
            [found] = await addresses.add([vm], groups=(), public=self._is_public(machine))
            return self._complete(self._known_vms.note(found))

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        refuse_if_unsafe(action, machine)
        self._health.note_down(machine)
        async with cloud_timeout(STEP_SECONDS, "Azure"):
            if force and action is Action.STOP:
                return await _begin_forced_stop(self._arm, machine)
            return await _begin_action(self._arm, action, machine)

    async def evict(self, machine: Machine) -> None:
        if why := why_not_evict(machine):
            cause = f"will not evict {machine.name}: {why}"
            raise cloud_error(ErrorKind.UNSUPPORTED, "Unsafe", cause)
        self._health.note_down(machine)
        url = self._arm.url(f"{machine.ref}/simulateEviction")
        async with cloud_timeout(STEP_SECONDS, "Azure"):
            await self._arm.send("POST", url, action_cost(Action.STOP, machine.ref))

    async def console(self, machine: Machine) -> str:
        async with cloud_timeout(REQUEST_SECONDS, "Azure"):
            return await read_console(self._arm, machine)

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
            found: list[CloudEvent] = []
            for group, history in histories.items():
                unlogged = self._unlogged(group, history)
                found += self._known_vms.cloud_events(history, unlogged, since)
            return sorted(found, key=lambda event: event.at)

    async def close(self) -> None:
        await self._health.close()
        await self._activity_log.close()
        await self._arm.close()

    async def _list_vms(self, fleets: Sequence[AzureFleet]) -> Sequence[_VmListing]:
        self._known_vms.forget_old()
        last_read = self._stored | {
            known.vm.machine.id: known.vm.machine for known in self._known_vms
        }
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

    async def _list_fleet(self, listing: AzureListing, fleet: AzureFleet) -> _VmListing:
        try:
            async with cloud_timeout(LISTING_SECONDS, "Azure"):
                vms = await listing.vms(fleet)
        except CloudError as error:
            return error.failure
        finally:
            self._listed_fleets.add(fleet.name)
        return await collect_yielding(map(self._known_vms.note, vms))

    async def _learn_machines(self, fleet: AzureFleet) -> None:
        if fleet.name not in self._listed_fleets:
            await self._list_vms([fleet])

    async def _histories(
        self, fleet: AzureFleet, since: float
    ) -> dict[str | None, ActivityHistory]:
        async def read(groups: Sequence[str | None]) -> dict[str | None, ActivityHistory]:
            histories = await gather_or_cancel(
                self._activity_log.history(group, since) for group in groups
            )
            return dict(zip(groups, histories, strict=True))

        groups = groups_of(fleet)
        readable = [group for group in groups if group not in self._groups.denied]
        try:
            return await read(readable or groups)
        except CloudError as error:
            if fleet.resource_group or error.failure.kind is not ErrorKind.DENIED:
                raise
            await self._learn_machines(fleet)  # we may have rights only on the VMs' groups
            if not self._known_vms.groups:
                raise
        return await read(sorted(self._known_vms.groups))

    def _unlogged(self, group: str | None, history: ActivityHistory) -> Sequence[Activity]:
        """The stops of a group's VMs that are known, but that the Activity Log lacks."""
        return [
            activity
            for known in self._known_vms
            if group in (None, known.vm.machine.scope)
            for activity in self._stop_evidence(known, history).unlogged
        ]

    def _stop_evidence(self, known: KnownVm, history: ActivityHistory) -> StopEvidence:
        return StopEvidence(known, history, self._health.stops(known.vm.machine))

    def _is_public(self, machine: Machine) -> bool:
        return any(
            fleet.ssh.address == "public" and fleet.selects(machine)
            for fleet in self._fleets.values()
        )

    def _complete(self, known: KnownVm) -> Machine:
        """Add symptoms, the stop record and abilities. Listings and direct reads both use this."""
        vm = known.vm
        if vm.machine.power not in (Power.RUNNING, Power.UNKNOWN):
            self._health.note_down(vm.machine)
        vm = vm.having(symptoms=vm.machine.symptoms + self._health.symptoms(vm.machine))
        if vm.machine.power not in _OFF:
            return with_abilities(vm)
        evidence = self._stop_evidence(known, self._activity_log.known(vm.machine.scope))
        eviction = evidence.eviction_in_set
        vm = vm.having(stop=evidence.stop_record())
        return with_abilities(vm, eviction.ended if eviction else None)


def _needs_machines(history: ActivityHistory) -> bool:
    """Whether we must list the VMs of a set or group to know which VMs the events concern."""
    return bool(history.unclaimed_stops) or not all(map(is_vm_ref, history.activities))


async def _begin_action(
    arm: ArmClient, action: Action, machine: Machine, query: Mapping[str, str] | None = None
) -> str | None:
    url = arm.url(f"{machine.ref}/{ACTION_VERBS[action]}", query)
    return _poll_token(arm, await arm.send("POST", url, action_cost(action, machine.ref)))


async def _begin_forced_stop(arm: ArmClient, machine: Machine) -> str | None:
    if uniform_set_of(machine.ref):  # a uniform set's members cannot be force-stopped
        return await _begin_action(arm, Action.STOP, machine)
    try:
        return await _begin_action(arm, Action.STOP, machine, _FORCE)
    except CloudError as error:
        if error.failure.code not in _CANNOT_FORCE:
            raise
    return await _begin_action(arm, Action.STOP, machine)


def _poll_token(arm: ArmClient, answer: AzureResponse) -> str | None:
    for header, suffix in (("azure-asyncoperation", ""), ("location", _LOCATION_SUFFIX)):
        if arm.owns(url := answer.headers.get(header, "")):
            return url + suffix
    return None


async def _poll_operation(arm: ArmClient, token: str) -> Operation:
    url = token.removesuffix(_LOCATION_SUFFIX)
    by_status = url != token
    if not arm.owns(url):
        return Operation(OperationProgress.FORGOTTEN)
    try:
        answer = await arm.send("GET", url, poll_cost(url))
    except CloudError as error:
        if error.failure.kind in _POLL_ERRORS:
            raise
        if by_status and error.failure.kind not in (ErrorKind.NOT_FOUND, ErrorKind.DENIED):
            return Operation(OperationProgress.FAILED, error.failure)
        return Operation(OperationProgress.FORGOTTEN)
    return _parse_operation(answer, by_status)


def _parse_operation(answer: AzureResponse, by_status: bool) -> Operation:
    status = str(answer.body.get("status", "")).lower() if isinstance(answer.body, dict) else ""
    if status in ("failed", "canceled"):
        return Operation(OperationProgress.FAILED, parse_error(answer.status, answer.body).failure)
    if status == "succeeded":
        return Operation(OperationProgress.SUCCEEDED)
    if status or answer.status == 202:
        return Operation(OperationProgress.RUNNING, retry_after=answer.retry_after)
    if by_status:
        return Operation(OperationProgress.SUCCEEDED)
    raise bad_answer("Azure did not give the operation's status")
