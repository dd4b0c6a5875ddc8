"""One listing of an account: a join of the lists of VMs, scale sets, statuses and addresses."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from fleetwatch.clouds.azure import rates, refs
from fleetwatch.clouds.azure.addresses import Addresses, DirectReads
from fleetwatch.clouds.azure.arm import Arm
from fleetwatch.clouds.azure.errors import NO_GROUP, is_deleted
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.groups import Groups, groups_of
from fleetwatch.clouds.azure.machines import Status, Vm, parse_status, parse_vm, set_ref_of
from fleetwatch.clouds.azure.sets import ScaleSet, ScaleSets
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, limited
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.util.aio import gently, together

_PARALLEL_READS = 8
_MAY_PASS = (Trouble.UNCERTAIN, Trouble.THROTTLED)
# A fleet waits for the status list that long, and for as long again as its views would take.
_STATUS_SECONDS = 10
_VIEW_SECONDS = 0.1


class Survey:
    def __init__(
        self,
        arm: Arm,
        reads: SharedReads,
        notices: Notices,
        sets: ScaleSets,
        groups: Groups,
        direct_reads: DirectReads,
        last_read: Mapping[str, Machine],
    ) -> None:
        self._last_read = last_read  # by id
        self._notices = notices
        self._arm = arm
        self._reads = reads
        self._sets = sets
        self._groups = groups
        self._addresses = Addresses(arm, reads, notices, direct_reads)
        self._slots = asyncio.Semaphore(_PARALLEL_READS)
        self._listed: dict[str, Status | None] = {}  # by the status list, as far as it has come

    async def vms(self, fleet: AzureFleet) -> list[Vm]:
        groups = groups_of(fleet)
        answers = await together(
            self._reads.once((refs.VMS, group), partial(self._models, group)) for group in groups
        )
        refusals = (answer if isinstance(answer, Failure) else None for answer in answers)
        present = self._groups.present(dict(zip(groups, refusals, strict=True)))
        lists = (answer for answer in answers if not isinstance(answer, Failure))
        selected = await gently(vm for vms in lists for vm in vms if fleet.selects(vm.machine))
        vms = await self._with_power(list({vm.machine.id: vm for vm in selected}.values()))
        try:
            async with limited(LISTING_SECONDS / 2, "Azure"):
                return await self._addresses.add(vms, present, public=fleet.ssh.address == "public")
        except CloudError as problem:
            if problem.failure.kind not in _MAY_PASS:
                raise
            # A start needs no address, and a repair's direct read asks for it again.
            self._notices.warn("Azure machines keep their last known addresses", problem.failure)
            return await gently(map(self._with_last_addresses, vms))

    def _with_last_addresses(self, vm: Vm) -> Vm:
        last = self._last_read.get(vm.machine.id)
        if last is None or vm.machine.power is not Power.RUNNING:
            return vm
        return vm.having(private_address=last.private_address, public_address=last.public_address)

    async def _models(self, group: str | None) -> list[Vm] | Failure:
        """A failure, if the group may have been deleted."""
        url = self._arm.url(self._arm.collection(refs.VMS, group))
        vms, in_sets = [], []
        try:
            async for model in self._arm.items(url, rates.VM_LIST):
                if set_ref := set_ref_of(model):
                    in_sets.append((model, set_ref))
                else:
                    vms.append(parse_vm(model, None))  # at once, since models are large
        except CloudError as problem:
            if problem.failure.code == NO_GROUP or problem.failure.kind is Trouble.DENIED:
                return problem.failure
            raise
        sets = await self._sets.list(group)
        vms += await gently(parse_vm(model, sets.get(set_ref)) for model, set_ref in in_sets)
        members = await together(  # a flexible set's are among the VMs
            self._reads.once((refs.SCALE_SETS, ref), partial(self._members, each))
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
        if plain := sum(not refs.uniform_set_of(vm.machine.ref) for vm in vms):
            patience = min(_STATUS_SECONDS + plain * _VIEW_SECONDS, LISTING_SECONDS / 2)
            # It covers the whole subscription, and may be closed to us, failing or slow.
            with suppress(CloudError):
                async with limited(patience, "Azure"):
                    await self._reads.once("statuses", self._list_statuses)
        # A uniform set's members came with theirs.
        unknown = (vm.machine.ref for vm in vms if vm.machine.power is Power.UNKNOWN)
        statuses = {ref: self._listed.get(ref.lower()) for ref in unknown}
        missing = [ref for ref, status in statuses.items() if status is None]
        viewed = await together(
            self._reads.once(ref.lower(), partial(self._view, ref)) for ref in missing
        )
        failures = [view for view in viewed if isinstance(view, Failure)]
        if failures and len(failures) == len(vms):
            raise CloudError(failures[0])
        statuses.update(
            (ref, view)
            for ref, view in zip(missing, viewed, strict=True)
            if isinstance(view, Status)
        )
        powered = await gently(vm.powered(statuses.get(vm.machine.ref)) for vm in vms)
        return [vm for vm in powered if vm.machine.power is not Power.GONE]

    async def _list_statuses(self) -> None:
        url = self._arm.url(self._arm.collection(refs.VMS), {"statusOnly": "true"})
        async for item in self._arm.items(url, rates.VM_LIST):
            view = item.get("properties", {}).get("instanceView")
            self._listed[item["id"].lower()] = parse_status(view)

    async def _view(self, ref: str) -> Status | Failure | None:
        """A failure that may pass leaves only this VM's power unknown."""
        try:
            async with self._slots:
                url = self._arm.url(f"{ref}/instanceView")
                return parse_status(
                    await self._arm.read(url, rates.instance_view(ref)), direct=True
                )
        except CloudError as problem:
            if is_deleted(problem):  # lists lag behind deletions
                return Status(Power.GONE)
            if problem.failure.kind in _MAY_PASS:
                return problem.failure
            raise
