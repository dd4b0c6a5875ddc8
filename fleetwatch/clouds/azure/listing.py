"""Lists an Azure subscription's VMs, by joining the lists of VMs, sets, statuses and addresses."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from fleetwatch.clouds.azure.client import (
    NO_GROUP,
    SET_LIST_COST,
    VM_LIST_COST,
    ArmClient,
    Json,
    address_cost,
    instance_view_cost,
    is_deleted,
    is_out_of_reach,
    list_cost,
)
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.machines import (
    SCALE_SETS,
    VMS,
    ScaleSet,
    Vm,
    VmStatus,
    group_of,
    parse_scale_set,
    parse_status,
    parse_vm,
    primary,
    set_ref_of,
    uniform_set_of,
)
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import collect_yielding, gather_or_cancel

_PARALLEL_READS = 8
_LIST_LAG_SECONDS = 600  # more than a list should ever trail a direct read

_NICS = "Microsoft.Network/networkInterfaces"
_PUBLIC_IPS = "Microsoft.Network/publicIPAddresses"

_TRANSIENT = (ErrorKind.UNCERTAIN, ErrorKind.THROTTLED)
# A fleet waits this long for the status list, plus the time that reading each VM would take.
_STATUS_SECONDS = 10
_VIEW_SECONDS = 0.1
_AUTOSCALE_SECONDS = 10
AUTOSCALE = "Microsoft.Insights/autoscaleSettings"


class AzureListing:
    """One listing of a subscription. Each read is made once, however many fleets need it."""

    def __init__(
        self,
        arm: ArmClient,
        reads: SharedReads,
        read_warnings: ReadWarnings,
        sets: ScaleSets,
        groups: ResourceGroups,
        direct_reads: DirectAddressReads,
        last_read: Mapping[str, Machine],
    ) -> None:
        self._last_read = last_read  # by id
        self._read_warnings = read_warnings
        self._arm = arm
        self._reads = reads
        self._sets = sets
        self._groups = groups
        self._addresses = AddressReader(arm, reads, read_warnings, direct_reads)
        self._slots = asyncio.Semaphore(_PARALLEL_READS)
        self._listed: dict[str, VmStatus | None] = {}  # the status list, as far as it has been read

    async def vms(self, fleet: AzureFleet) -> list[Vm]:
        """The fleet's VMs, with their power and addresses."""
        groups = groups_of(fleet)
        answers = await gather_or_cancel(
            self._reads.once((VMS, group), partial(self._models, group)) for group in groups
        )
        failures = (answer if isinstance(answer, CloudFailure) else None for answer in answers)
        present = self._groups.present(dict(zip(groups, failures, strict=True)))
        lists = (answer for answer in answers if not isinstance(answer, CloudFailure))
        selected = await collect_yielding(
            vm for vms in lists for vm in vms if fleet.selects(vm.machine)
        )
        vms = await self._with_power(list({vm.machine.id: vm for vm in selected}.values()))
        try:
            async with cloud_timeout(LISTING_SECONDS / 2, "Azure"):
                return await self._addresses.add(vms, present, public=fleet.ssh.address == "public")
        except CloudError as error:
            if error.failure.kind not in _TRANSIENT:
                raise
            # A start needs no address, and a repair's direct read asks for it again.
            self._read_warnings.warn(
                "Azure machines keep their last known addresses", error.failure
            )
            return await collect_yielding(map(self._with_last_addresses, vms))

    def _with_last_addresses(self, vm: Vm) -> Vm:
        last = self._last_read.get(vm.machine.id)
        if last is None or vm.machine.power is not Power.RUNNING:
            return vm
        return vm.having(private_address=last.private_address, public_address=last.public_address)

    async def _models(self, group: str | None) -> list[Vm] | CloudFailure:
        """A group's VMs and set members, or the failure if the group may have been deleted."""
        url = self._arm.url(self._arm.collection(VMS, group))
        vms, in_sets = [], []
        try:
            async for model in self._arm.items(url, VM_LIST_COST):
                if set_ref := set_ref_of(model):
                    in_sets.append((model, set_ref))
                else:
                    vms.append(parse_vm(model, None))  # parse now, since models are large
        except CloudError as error:
            if error.failure.code == NO_GROUP or error.failure.kind is ErrorKind.DENIED:
                return error.failure
            raise
        sets = await self._sets.list(group)
        vms += await collect_yielding(
            parse_vm(model, sets.get(set_ref)) for model, set_ref in in_sets
        )
        members = await gather_or_cancel(  # a flexible set's members are already in `vms`
            self._reads.once((SCALE_SETS, ref), partial(self._members, scale_set))
            for ref, scale_set in sets.items()
            if scale_set.uniform
        )
        return [*vms, *chain.from_iterable(members)]

    async def _members(self, scale_set: ScaleSet) -> list[Vm]:
        async with self._slots:
            return [
                parse_vm(model, scale_set).powered(
                    parse_status(model["properties"].get("instanceView"))
                )
                async for model in self._sets.members(scale_set)
            ]

    async def _with_power(self, vms: Sequence[Vm]) -> list[Vm]:
        if plain_vms := sum(not uniform_set_of(vm.machine.ref) for vm in vms):
            timeout = min(_STATUS_SECONDS + plain_vms * _VIEW_SECONDS, LISTING_SECONDS / 2)
            # The status list covers the whole subscription, and may be denied, failing or slow.
            with suppress(CloudError):
                async with cloud_timeout(timeout, "Azure"):
                    await self._reads.once("statuses", self._list_statuses)
        # A uniform set's members were listed with their power state.
        unknown = (vm.machine.ref for vm in vms if vm.machine.power is Power.UNKNOWN)
        statuses = {ref: self._listed.get(ref.lower()) for ref in unknown}
        missing = [ref for ref, status in statuses.items() if status is None]
        viewed = await gather_or_cancel(
            self._reads.once(ref.lower(), partial(self._view, ref)) for ref in missing
        )
        failures = [view for view in viewed if isinstance(view, CloudFailure)]
        if failures and len(failures) == len(vms):
            raise CloudError(failures[0])
        statuses.update(
            (ref, view)
            for ref, view in zip(missing, viewed, strict=True)
            if isinstance(view, VmStatus)
        )
        powered = await collect_yielding(vm.powered(statuses.get(vm.machine.ref)) for vm in vms)
        return [vm for vm in powered if vm.machine.power is not Power.GONE]

    async def _list_statuses(self) -> None:
        url = self._arm.url(self._arm.collection(VMS), {"statusOnly": "true"})
        async for item in self._arm.items(url, VM_LIST_COST):
            view = item.get("properties", {}).get("instanceView")
            self._listed[item["id"].lower()] = parse_status(view)

    async def _view(self, ref: str) -> VmStatus | CloudFailure | None:
        """Read one VM's status. A transient failure leaves only this VM's power unknown."""
        try:
            async with self._slots:
                url = self._arm.url(f"{ref}/instanceView")
                return parse_status(await self._arm.read(url, instance_view_cost(ref)), direct=True)
        except CloudError as error:
            if is_deleted(error):  # lists lag behind deletions
                return VmStatus(Power.GONE)
            if error.failure.kind in _TRANSIENT:
                return error.failure
            raise


def groups_of(fleet: AzureFleet) -> Sequence[str | None]:
    """The resource groups to list for the fleet. None stands for the whole subscription."""
    return list(dict.fromkeys(group.lower() for group in fleet.resource_group)) or [None]


class ResourceGroups:
    """Decides which of a fleet's resource groups a listing may skip when they cannot be read.

    Azure answers 404 for a deleted group, or 403 if our role was deleted with the group. A mistyped
    name and a missing role get the same answers, and those must fail the listing.
    """

    def __init__(self, read_warnings: ReadWarnings) -> None:
        self.known: set[str | None] = set()  # groups that were readable at some time
        self.denied: set[str | None] = set()  # groups whose latest listing was denied
        self._read_warnings = read_warnings

    def present(self, failures: Mapping[str | None, CloudFailure | None]) -> list[str | None]:
        """The fleet's groups that could be read. Raises unless the others can be skipped."""
        present = [group for group, failure in failures.items() if failure is None]
        self.known.update(present)
        self.denied.difference_update(present)
        missing = {group: failure for group, failure in failures.items() if failure}
        for group, failure in missing.items():
            if failure.kind is ErrorKind.DENIED:
                if not (present and group in self.known):
                    raise CloudError(failure)
                self.denied.add(group)
            elif self.known.isdisjoint(failures):
                raise CloudError(failure)
        for group, failure in missing.items():
            self._read_warnings.warn(
                f"The resource group {group} is left out (if it was deleted, take it out of "
                "the fleet's resource_group)",
                failure,
            )
        return present


class ScaleSets:
    """Reads scale sets, and the members of uniform ones.

    These reads are optional until one has returned a set. From then on a failure fails the listing,
    since otherwise the members would seem to have vanished.
    """

    def __init__(self, arm: ArmClient, read_warnings: ReadWarnings) -> None:
        self._arm = arm
        self._read_warnings = read_warnings
        self._latest: dict[str | None, dict[str, ScaleSet]] = {}  # by group, then by id
        self._with_members: set[str] = set()
        self._autoscaled_in: dict[str | None, set[str]] = {}  # by group

    async def list(self, group: str | None) -> dict[str, ScaleSet]:
        url = self._arm.url(self._arm.collection(SCALE_SETS, group))
        found: dict[str, ScaleSet] = {}
        try:
            async for model in self._arm.items(url, SET_LIST_COST):
                found[model["id"].lower()] = parse_scale_set(model)
        except CloudError as error:
            self._do_without(error, were_seen=bool(found or self._latest.get(group)))
        if any(scale_set.restores_for for scale_set in found.values()):
            for ref in found.keys() & await self._autoscaled(group):
                found[ref] = replace(found[ref], restores_for=0)  # autoscale turns restoring off
        self._with_members -= self._latest.get(group, {}).keys() - found.keys()
        self._latest[group] = found
        return found

    async def of(self, set_ref: str) -> ScaleSet | None:
        """The scale set from the latest listing. If its group has not been listed, list it now."""
        group = group_of(set_ref)
        listed = self._latest.get(group, self._latest.get(None))
        return (await self.list(group) if listed is None else listed).get(set_ref)

    async def members(self, scale_set: ScaleSet) -> AsyncIterator[Json]:
        url = self._arm.url(f"{scale_set.ref}/virtualMachines", {"$expand": "instanceView"})
        has_yielded = False
        try:
            async for member in self._arm.items(url, SET_LIST_COST):
                has_yielded = True
                self._with_members.add(scale_set.ref.lower())
                yield member
        except CloudError as error:
            if has_yielded or not is_deleted(error):
                self._do_without(error, were_seen=scale_set.ref.lower() in self._with_members)

    async def _autoscaled(self, group: str | None) -> set[str]:
        url = self._arm.url(self._arm.collection(AUTOSCALE, group))
        try:
            async with cloud_timeout(_AUTOSCALE_SECONDS, "Azure"):
                self._autoscaled_in[group] = {
                    setting["properties"]["targetResourceUri"].lower()
                    async for setting in self._arm.items(url, list_cost(AUTOSCALE))
                    if setting["properties"].get("enabled")
                }
        except CloudError as error:
            self._read_warnings.warn(
                "A set that autoscales is expected to restore its members, though it never will, "
                f"without {AUTOSCALE}/read",
                error.failure,
            )
        return self._autoscaled_in.get(group, set())

    def _do_without(self, error: CloudError, *, were_seen: bool) -> None:
        if were_seen or not is_out_of_reach(error):
            raise error
        self._read_warnings.warn(
            "Members of uniform scale sets are left out, and flexible ones count as plain VMs",
            error.failure,
        )


class AddressReader:
    """Finds each VM's addresses: first its NIC, and from the NIC its public IP.

    Addresses can change when a VM starts, so a reader serves one listing and caches nothing longer.
    """

    def __init__(
        self,
        arm: ArmClient,
        reads: SharedReads,
        read_warnings: ReadWarnings,
        direct_reads: DirectAddressReads,
    ) -> None:
        self._direct_reads = direct_reads
        self._arm = arm
        self._reads = reads
        self._read_warnings = read_warnings
        self._slots = asyncio.Semaphore(_PARALLEL_READS)

    async def add(
        self, vms: Sequence[Vm], groups: Sequence[str | None], *, public: bool
    ) -> list[Vm]:
        """Add addresses to the running VMs. Addresses in `groups` are listed, not read singly."""
        running = {vm.machine.id: vm.nic for vm in vms if vm.machine.power is Power.RUNNING}
        nics = await self._look_up(_NICS, running, groups)
        wanted = {vm_id: nic.public_ip_id for vm_id, nic in nics.items()} if public else {}
        public_ips = await self._look_up(_PUBLIC_IPS, wanted, groups)
        nowhere = _Address()
        return await collect_yielding(
            vm.having(
                private_address=nics.get(vm.machine.id, nowhere).ip,
                public_address=public_ips.get(vm.machine.id, nowhere).ip,
            )
            for vm in vms
        )

    async def _look_up(
        self, kind: str, ids: dict[str, str | None], groups: Sequence[str | None]
    ) -> dict[str, _Address]:
        """Given the id of each machine's NIC or public IP, return its address, by machine id."""
        wanted = {vm_id: ref for vm_id, ref in ids.items() if ref}
        if not wanted:
            return {}
        known: dict[str, _Address] = {}
        sets = {uniform_set_of(ref) for ref in wanted.values()} if groups else set()
        in_groups = [self._arm.collection(kind, group) for group in groups if None in sets]
        in_sets = [f"{set_ref}/{kind.partition('/')[2]}" for set_ref in sets if set_ref]
        reads = [(path, self._list) for path in in_groups]
        reads += [(path, self._list_set) for path in in_sets]
        for listed in await gather_or_cancel(
            self._reads.once(path, partial(read, kind, path)) for path, read in reads
        ):
            known |= listed
        # Assume that a member missing from its set's list has no address: checking costs a call
        # each.
        known = {
            ref.lower(): _Address() for ref in wanted.values() if in_sets and uniform_set_of(ref)
        } | known
        if known:
            known = self._direct_reads.undisputed(known)
        elsewhere = {ref.lower(): ref for ref in wanted.values() if ref.lower() not in known}
        fetched = await gather_or_cancel(
            self._reads.once(key, partial(self._fetch, kind, ref)) for key, ref in elsewhere.items()
        )
        known.update(zip(elsewhere, fetched, strict=True))
        return {vm_id: known[ref.lower()] for vm_id, ref in wanted.items()}

    async def _list(self, kind: str, path: str) -> dict[str, _Address]:
        items = self._arm.items(self._arm.url(path), list_cost(kind))
        return {item["id"].lower(): _parse_address(kind, item) async for item in items}

    async def _list_set(self, kind: str, path: str) -> dict[str, _Address]:
        try:
            async with self._slots:
                return await self._list(kind, path)
        except CloudError as error:
            self._do_without(error)
            return {}

    async def _fetch(self, kind: str, ref: str) -> _Address:
        try:
            async with self._slots:
                body = await self._arm.read(self._arm.url(ref), address_cost(kind))
        except CloudError as error:
            self._do_without(error)
            return _Address()
        address = _parse_address(kind, body)
        self._direct_reads.note(ref, address)
        return address

    def _do_without(self, error: CloudError) -> None:
        # One unreadable NIC must not keep a whole fleet from being watched.
        if not is_out_of_reach(error):
            raise error
        if error.failure.kind is not ErrorKind.NOT_FOUND:
            self._read_warnings.warn("Some Azure machines will have no address", error.failure)


class DirectAddressReads:
    """Recent reads of single NICs and public IPs, kept only to spot a list that lags behind."""

    def __init__(self) -> None:
        self._reads: dict[str, tuple[_Address, float]] = {}

    def note(self, ref: str, address: _Address) -> None:
        self._reads[ref.lower()] = address, time.monotonic()

    def undisputed(self, listed: dict[str, _Address]) -> dict[str, _Address]:
        """Drop each listed address that a direct read contradicts, or found on another NIC."""
        recent = time.monotonic() - _LIST_LAG_SECONDS
        self._reads = {ref: read for ref, read in self._reads.items() if read[1] > recent}
        direct = {ref: address for ref, (address, _) in self._reads.items()}
        changed = {ref for ref in direct if ref in listed and listed[ref] != direct[ref]}
        taken = {direct[ref].ip for ref in changed} - {None}
        return {
            ref: address
            for ref, address in listed.items()
            if ref not in changed and address.ip not in taken
        }


@dataclass(frozen=True, slots=True)
class _Address:
    """What a NIC or a public IP resource says."""

    ip: str | None = None
    public_ip_id: str | None = None


def _parse_address(kind: str, resource: Json) -> _Address:
    if kind == _PUBLIC_IPS:
        return _Address(resource["properties"].get("ipAddress"))
    settings = primary(resource["properties"].get("ipConfigurations")).get("properties", {})
    public_ip = settings.get("publicIPAddress") or {}
    return _Address(settings.get("privateIPAddress"), public_ip.get("id"))
