"""The lab's controls that only Azure has."""

import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from fleetwatch.lab.azure import activity, bodies
from fleetwatch.lab.base import LabBase
from fleetwatch.lab.model import ApiError, LabError, Power, ScaleSet, Vm


class AzureControls(LabBase):
    """The part of `Lab` for scale sets, platform events, rights and locks."""

    async def add_scale_set(
        self,
        name: str,
        size: int,
        *,
        flexible: bool = False,
        restores_after: float | None = None,
        repairs: bool = False,
        autoscales: bool = False,
        tags: Mapping[str, str] | None = None,
        resource_group: str | None = None,
        spot: bool = True,
        gpus: int = 1,
        ephemeral: bool = False,
        delete_on_eviction: bool = False,
    ) -> list[Vm]:
        """Its members are NAME_0, NAME_1 and so on, and do not carry its tags."""
        if name in self.azure.sets:
            raise LabError(f"the scale set {name} already exists; choose another name")
        self.azure.sets[name] = ScaleSet(
            name=name,
            resource_group=resource_group or self.resource_group,
            subscription=self.subscription,
            tags=dict(tags or {}),
            flexible=flexible,
            restores_after=restores_after,
            repairs=repairs,
            spot=spot,
            gpus=gpus,
            ephemeral=ephemeral,
            delete_on_eviction=delete_on_eviction,
        )
        if autoscales:
            self.azure.autoscaled.add(self.azure.sets[name])
        return [await self.add_member(name) for _ in range(size)]

    async def add_member(self, set_name: str) -> Vm:
        owner = self._scale_set(set_name)
        number = sum(vm.scale_set is owner for vm in self._world.machines)
        vm = await self.add(
            f"{set_name}_{number}",
            spot=owner.spot,
            gpus=owner.gpus,
            resource_group=owner.resource_group,
            ephemeral=owner.ephemeral,
            delete_on_eviction=owner.delete_on_eviction,
        )
        vm.scale_set, vm.instance_id = owner, "" if owner.flexible else str(number)
        vm.created_at = time.time()
        return vm

    async def act_on_set(self, name: str, action: str, members: Sequence[str] = ()) -> None:
        """A person makes one call on some members, or on all. `action` is Azure's name for it."""
        chosen = [self._existing(member) for member in members]
        try:
            await self._settle(self.azure.act_on_set(self._scale_set(name), action, chosen))
        except ApiError as error:
            raise LabError(f"the cloud refuses: {error.message}") from None

    async def delete_set(self, name: str) -> None:
        await self._settle(self.azure.delete_set(self._scale_set(name)))

    async def delete_group(self, name: str) -> None:
        await self._settle(self.azure.delete_group(self.subscription, name))

    async def restart(self, name: str) -> None:
        """A person's restart, through the API."""
        await self._as_person(name, "restart")

    async def redeploy(self, name: str) -> None:
        """A person's redeploy, through the API."""
        await self._as_person(name, "redeploy")

    async def reimage(self, name: str) -> None:
        """A person's reimage. The machine keeps its id, and gets a new disk and host key."""
        await self._as_person(name, "reimage")

    async def recreate(self, name: str) -> Vm:
        """A person deletes the VM, if it still exists, and creates one with the same name."""
        old = self._on_azure(self.vms.get(name) or self._existing(name))
        if old.scale_set:
            raise LabError(f"{name} is in a scale set, which never reuses a name; add a member")
        if old.power is not Power.DELETED:
            await self._as_person(name, "delete")
        new = await self.add(
            old.name,
            spot=old.spot,
            gpus=old.gpus,
            tags=old.tags,
            running=False,
            resource_group=old.resource_group,
            subscription=old.subscription,
            ephemeral=old.ephemeral,
            delete_on_eviction=old.delete_on_eviction,
        )
        await self._change(new, self.azure.create)
        return new

    async def platform_reboot(self, name: str) -> None:
        """Azure reboots the machine for planned maintenance."""
        await self._platform_event(name, activity.MAINTENANCE_REBOOT)

    async def platform_redeploy(self, name: str) -> None:
        """Azure moves the machine to another host after a host failure."""
        await self._platform_event(name, activity.HEALED)

    async def crash_host(self, name: str) -> None:
        """The host crashes, and the machine comes back on the same one."""
        await self._platform_event(name, activity.HOST_CRASHED)

    async def guest_restart(self, name: str) -> None:
        """Like `reboot`, but Resource Health notices."""
        await self._platform_event(name, activity.GUEST_RESTART)

    async def preempt(self, name: str) -> None:
        """An eviction that leaves the VM stopped on its host, and not deallocated."""
        vm = self._on_azure(self._running(name))
        await self._change(vm, partial(self.azure.evict, halts=True))

    async def hibernate(self, name: str) -> None:
        """A person hibernates the VM. The Activity Log shows that as a deallocation."""
        self.azure.hibernated.add(self._on_azure(self._running(name)))
        await self._as_person(name, "deallocate")

    def install_windows(self, name: str) -> None:
        """Make the VM a Windows machine, which never answers SSH again."""
        vm = self._on_azure(self._existing(name))
        self.azure.windows.add(vm)
        vm.silent_boots = sys.maxsize
        self._guests.halt(vm)

    def swap_addresses(self, first: str, second: str) -> None:
        """Two VMs exchange their private addresses, and drop their SSH connections."""
        one, other = pair = [self._on_azure(self._existing(name)) for name in (first, second)]
        answering = [vm for vm in pair if vm.answers_ssh]
        for vm in pair:
            self.azure.keep_snapshot(vm)
            self._guests.halt(vm)
        one.private_address, other.private_address = other.private_address, one.private_address
        for vm in pair:
            self._world.tell(vm, f"now has the address {vm.private_address}")
        for vm in answering:
            self._guests.open_ssh(vm)

    def set_unavailable(
        self, name: str, unavailable: bool = True, *, title: str = "Unavailable", summary: str = ""
    ) -> None:
        """Set the VM's Resource Health status until it leaves its host. The guest is unchanged."""
        vm = self._on_azure(self._running(name))
        vm.unavailable_since = time.time() if unavailable else None
        self.azure.outages[vm] = activity.Annotation(title, summary=summary)

    def predict_host_failure(self, name: str) -> None:
        """Resource Health advises a redeploy, until the VM leaves its host."""
        vm = self._on_azure(self._running(name))
        vm.unavailable_since = time.time()
        deadline = bodies.timestamp(time.time() + 7 * 86400)
        self.azure.outages[vm] = activity.Annotation(
            "Migration scheduled due to degraded hardware",
            summary=f"A part of the host is predicted to fail soon. Redeploy before {deadline}.",
            state="Degraded",
        )

    def limit_rights(self, resource_group: str, *, refuse_wide_lists: bool = False) -> None:
        """Leave the Azure principal with rights on one resource group alone."""
        self._azure_api.rights = replace(
            self._azure_api.rights, only_group=resource_group, refuse_wide_lists=refuse_wide_lists
        )

    def deny(self, *fragments: str) -> None:
        """Withhold the Azure permissions whose names contain any fragment, and grant the rest."""
        self._azure_api.rights = replace(self._azure_api.rights, withheld=fragments)

    def assign_roles(
        self, *roles: Mapping[str, Sequence[str]], overruled: Sequence[str] = ()
    ) -> None:
        """Each role has `actions` and maybe `notActions`. A deny assignment blocks `overruled`."""
        self._azure_api.rights = replace(
            self._azure_api.rights, roles=roles, overruled=tuple(overruled)
        )

    def lock(self, name: str, machine: str | None = None, level: str = "ReadOnly") -> None:
        """Put a management lock on a machine or, by default, on the lab's resource group."""
        scope = bodies.group_id(self.subscription, self.resource_group)
        if machine:
            scope = bodies.resource_id(self._on_azure(self._existing(machine)))
        locks = (*self._azure_api.rights.locks, (name, scope, level))
        self._azure_api.rights = replace(self._azure_api.rights, locks=locks)

    def forget_operations(self) -> None:
        """Make polls of all existing operations return 404. The operations still complete."""
        self.azure.operations.clear()

    async def _as_person(self, name: str, action: str) -> None:
        vm = self._on_azure(self._existing(name))
        await self._change(vm, partial(self.azure.as_person, action=action))

    async def _platform_event(self, name: str, annotation: activity.Annotation) -> None:
        vm = self._on_azure(self._running(name))
        await self._change(vm, partial(self.azure.platform_event, annotation=annotation))

    async def _settle(self, machines: Sequence[Vm]) -> None:
        await asyncio.gather(*map(self._world.settle, machines))

    def _scale_set(self, name: str) -> ScaleSet:
        found = self.azure.sets.get(name)
        if found is None or found.deleted:
            raise LabError(f"there is no scale set named {name}")
        return found

    def _on_azure(self, vm: Vm) -> Vm:
        if vm.cloud != "azure":
            raise LabError(f"{vm.name} is not on Azure, and only Azure has this control")
        return vm
