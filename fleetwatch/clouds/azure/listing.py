"""One listing of an account: a join of the lists of VMs, scale sets, statuses and addresses."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from fleetwatch.clouds.azure import client, machines
from fleetwatch.clouds.azure.client import NO_GROUP, ArmClient, Json, is_deleted, is_out_of_reach
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.machines import (
    ScaleSet,
    ScaleSets,
    Vm,
    VmStatus,
    parse_status,
    parse_vm,
    primary,
    set_ref_of,
)
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import collect_yielding, gather_or_cancel

# PART azure.groups
# Which of a fleet's resource groups a listing may go on without.


def groups_of(fleet: AzureFleet) -> Sequence[str | None]:
    """Where its lists are read. None is the whole subscription."""
    return list(dict.fromkeys(group.lower() for group in fleet.resource_group)) or [None]


class ResourceGroups:
    """Azure answers 404 for a deleted group, or 403 if our role on it went with it.

    A mistyped name and a missing role get the same answers, and those must fail the listing.
    """

    def __init__(self, read_warnings: ReadWarnings) -> None:
        self.known: set[str | None] = set()  # to have been readable
        self.denied: set[str | None] = set()  # at their latest listing
        self._read_warnings = read_warnings

    def present(self, refusals: Mapping[str | None, CloudFailure | None]) -> list[str | None]:
        """Those of one fleet that answered. Raises unless the rest can be done without."""
        present = [group for group, refusal in refusals.items() if refusal is None]
        self.known.update(present)
        self.denied.difference_update(present)
        missing = {group: refusal for group, refusal in refusals.items() if refusal}
        for group, refusal in missing.items():
            if refusal.kind is ErrorKind.DENIED:
                if not (present and group in self.known):
                    raise CloudError(refusal)
                self.denied.add(group)
            elif self.known.isdisjoint(refusals):
                raise CloudError(refusal)
        for group, refusal in missing.items():
            self._read_warnings.warn(
                f"The resource group {group} is left out (if it was deleted, take it out of "
                "the fleet's resource_group)",
                refusal,
            )
        return present


# PART azure.addresses
# From a VM to its addresses: by way of its NIC, and from there its public IP.

_PARALLEL_READS = 8
_LIST_LAG_SECONDS = 600  # more than a list should ever trail a direct read


@dataclass(frozen=True, slots=True)
class _Address:
    ip: str | None = None
    public_ip_id: str | None = None


def _of_nic(nic: Json) -> _Address:
    settings = primary(nic["properties"].get("ipConfigurations")).get("properties", {})
    public_ip = settings.get("publicIPAddress") or {}
    return _Address(settings.get("privateIPAddress"), public_ip.get("id"))


def _of_public_ip(public_ip: Json) -> _Address:
    return _Address(public_ip["properties"].get("ipAddress"))


_NICS = "Microsoft.Network/networkInterfaces"
_PUBLIC_IPS = "Microsoft.Network/publicIPAddresses"
_PARSERS: dict[str, Callable[[Json], _Address]] = {_NICS: _of_nic, _PUBLIC_IPS: _of_public_ip}


class DirectAddressReads:
    """What recent reads of single NICs and public IPs showed. It is never given as an address."""

    def __init__(self) -> None:
        self._reads: dict[str, tuple[_Address, float]] = {}

    def note(self, ref: str, address: _Address) -> None:
        self._reads[ref.lower()] = address, time.monotonic()

    def undisputed(self, listed: dict[str, _Address]) -> dict[str, _Address]:
        """Less those that a direct read found at another address, or whose address it found."""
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


class AddressReader:
    """The addresses of one moment. They change across a start, so none is kept for later."""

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
        """The machines, with addresses for those that run. `groups` are read as whole lists."""
        running = {vm.machine.id: vm.nic for vm in vms if vm.machine.power is Power.RUNNING}
        nics = await self._look_up(_NICS, running, groups)
        wanted = {owner: nic.public_ip_id for owner, nic in nics.items()} if public else {}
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
        """From resource ids to their addresses, both by machine id."""
        wanted = {owner: ref for owner, ref in ids.items() if ref}
        if not wanted:
            return {}
        known: dict[str, _Address] = {}
        sets = {machines.uniform_set_of(ref) for ref in wanted.values()} if groups else set()
        in_groups = [self._arm.collection(kind, group) for group in groups if None in sets]
        in_sets = [f"{each}/{kind.partition('/')[2]}" for each in sets if each]
        reads = [(path, self._list) for path in in_groups] + [
            (path, self._list_set) for path in in_sets
        ]
        for listed in await gather_or_cancel(
            self._reads.once(path, partial(read, kind, path)) for path, read in reads
        ):
            known |= listed
        # What its set does not list, a member lacks: to ask for each would cost a call each.
        known = {
            ref.lower(): _Address()
            for ref in wanted.values()
            if in_sets and machines.uniform_set_of(ref)
        } | known
        if known:
            known = self._direct_reads.undisputed(known)
        elsewhere = {ref.lower(): ref for ref in wanted.values() if ref.lower() not in known}
        fetched = await gather_or_cancel(
            self._reads.once(key, partial(self._fetch, kind, ref)) for key, ref in elsewhere.items()
        )
        known.update(zip(elsewhere, fetched, strict=True))
        return {owner: known[ref.lower()] for owner, ref in wanted.items()}

    async def _list(self, kind: str, path: str) -> dict[str, _Address]:
        items = self._arm.items(self._arm.url(path), client.list_cost(kind))
        return {item["id"].lower(): _PARSERS[kind](item) async for item in items}

    async def _list_set(self, kind: str, path: str) -> dict[str, _Address]:
        try:
            async with self._slots:
                return await self._list(kind, path)
        except CloudError as problem:
            self._do_without(problem)
            return {}

    async def _fetch(self, kind: str, ref: str) -> _Address:
        try:
            async with self._slots:
                body = await self._arm.read(self._arm.url(ref), client.address_cost(kind))
        except CloudError as problem:
            self._do_without(problem)
            return _Address()
        self._direct_reads.note(ref, address := _PARSERS[kind](body))
        return address

    def _do_without(self, problem: CloudError) -> None:
        # One NIC out of reach must not keep a whole fleet from being watched.
        if not is_out_of_reach(problem):
            raise problem
        if problem.failure.kind is not ErrorKind.NOT_FOUND:
            self._read_warnings.warn("Some Azure machines will have no address", problem.failure)


# PART azure.survey

_MAY_PASS = (ErrorKind.UNCERTAIN, ErrorKind.THROTTLED)
# A fleet waits for the status list that long, and for as long again as its views would take.
_STATUS_SECONDS = 10
_VIEW_SECONDS = 0.1


class AzureListing:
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
        self._listed: dict[str, VmStatus | None] = {}  # by the status list, as far as it has come

    async def vms(self, fleet: AzureFleet) -> list[Vm]:
        groups = groups_of(fleet)
        answers = await gather_or_cancel(
            self._reads.once((machines.VMS, group), partial(self._models, group))
            for group in groups
        )
        refusals = (answer if isinstance(answer, CloudFailure) else None for answer in answers)
        present = self._groups.present(dict(zip(groups, refusals, strict=True)))
        lists = (answer for answer in answers if not isinstance(answer, CloudFailure))
        selected = await collect_yielding(
            vm for vms in lists for vm in vms if fleet.selects(vm.machine)
        )
        vms = await self._with_power(list({vm.machine.id: vm for vm in selected}.values()))
        try:
            async with cloud_timeout(LISTING_SECONDS / 2, "Azure"):
                return await self._addresses.add(vms, present, public=fleet.ssh.address == "public")
        except CloudError as problem:
            if problem.failure.kind not in _MAY_PASS:
                raise
            # A start needs no address, and a repair's direct read asks for it again.
            self._read_warnings.warn(
                "Azure machines keep their last known addresses", problem.failure
            )
            return await collect_yielding(map(self._with_last_addresses, vms))

    def _with_last_addresses(self, vm: Vm) -> Vm:
        last = self._last_read.get(vm.machine.id)
        if last is None or vm.machine.power is not Power.RUNNING:
            return vm
        return vm.having(private_address=last.private_address, public_address=last.public_address)

    async def _models(self, group: str | None) -> list[Vm] | CloudFailure:
        """A failure, if the group may have been deleted."""
        url = self._arm.url(self._arm.collection(machines.VMS, group))
        vms, in_sets = [], []
        try:
            async for model in self._arm.items(url, client.VM_LIST_COST):
                if set_ref := set_ref_of(model):
                    in_sets.append((model, set_ref))
                else:
                    vms.append(parse_vm(model, None))  # at once, since models are large
        except CloudError as problem:
            if problem.failure.code == NO_GROUP or problem.failure.kind is ErrorKind.DENIED:
                return problem.failure
            raise
        sets = await self._sets.list(group)
        vms += await collect_yielding(
            parse_vm(model, sets.get(set_ref)) for model, set_ref in in_sets
        )
        members = await gather_or_cancel(  # a flexible set's are among the VMs
            self._reads.once((machines.SCALE_SETS, ref), partial(self._members, each))
            for ref, each in sets.items()
            if each.uniform
        )
        return [*vms, *chain.from_iterable(members)]

    async def _members(self, owner: ScaleSet) -> list[Vm]:
        async with self._slots:
            return [
                parse_vm(model, owner).powered(
                    parse_status(model["properties"].get("instanceView"))
                )
                async for model in self._sets.members(owner)
            ]

    async def _with_power(self, vms: Sequence[Vm]) -> list[Vm]:
        if plain := sum(not machines.uniform_set_of(vm.machine.ref) for vm in vms):
            patience = min(_STATUS_SECONDS + plain * _VIEW_SECONDS, LISTING_SECONDS / 2)
            # It covers the whole subscription, and may be closed to us, failing or slow.
            with suppress(CloudError):
                async with cloud_timeout(patience, "Azure"):
                    await self._reads.once("statuses", self._list_statuses)
        # A uniform set's members came with theirs.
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
        url = self._arm.url(self._arm.collection(machines.VMS), {"statusOnly": "true"})
        async for item in self._arm.items(url, client.VM_LIST_COST):
            view = item.get("properties", {}).get("instanceView")
            self._listed[item["id"].lower()] = parse_status(view)

    async def _view(self, ref: str) -> VmStatus | CloudFailure | None:
        """A failure that may pass leaves only this VM's power unknown."""
        try:
            async with self._slots:
                url = self._arm.url(f"{ref}/instanceView")
                return parse_status(
                    await self._arm.read(url, client.instance_view_cost(ref)), direct=True
                )
        except CloudError as problem:
            if is_deleted(problem):  # lists lag behind deletions
                return VmStatus(Power.GONE)
            if problem.failure.kind in _MAY_PASS:
                return problem.failure
            raise
