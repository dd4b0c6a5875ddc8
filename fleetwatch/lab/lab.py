"""The lab's controls: add machines, make things happen to them, and see the calls made."""

import time
from collections.abc import Callable
from pathlib import Path

from fleetwatch.lab.azure_controls import AzureControls
from fleetwatch.lab.gateway import Fault
from fleetwatch.lab.guest_devices import Devices
from fleetwatch.lab.model import ERRORS_ON_A_BAD_CARD, ApiError, Card, LabError, Vm


class Lab(AzureControls):
    """A pretend Azure and EC2. Use it as `async with Lab(folder) as lab`.

    Each coroutine returns once its change has settled: the machine is off, or answers SSH.
    """

    async def evict(self, name: str, *, onto_bad_card: bool = False) -> None:
        vm = self._running(name)
        if not vm.spot:
            raise LabError(f"{name} is not a spot machine, so it cannot be evicted")
        if onto_bad_card:
            self.land_on_bad_host(name)
        self._world.tell(vm, "is evicted")
        await self._change(vm, self._clouds[vm.cloud].evict)

    async def stop(self, name: str) -> None:
        """A person's stop: on Azure, a deallocation."""
        vm = self._existing(name)
        await self._change(vm, self._clouds[vm.cloud].stop)

    async def power_off(self, name: str) -> None:
        """A person's `az vm stop`, which keeps the host. On EC2 it is a plain stop."""
        vm = self._existing(name)
        await self._change(vm, self.azure.power_off if vm.cloud == "azure" else self.ec2.stop)

    async def start(self, name: str) -> None:
        """A person's start."""
        vm = self._existing(name)
        await self._change(vm, self._clouds[vm.cloud].start)

    async def delete(self, name: str) -> None:
        vm = self._existing(name)
        await self._change(vm, self._clouds[vm.cloud].delete)

    async def shut_down(self, name: str) -> None:
        """The guest powers itself off."""
        vm = self._running(name)
        await self._change(vm, self._clouds[vm.cloud].shut_down)

    async def reboot(self, name: str) -> None:
        """The guest reboots itself, and the cloud knows nothing of it."""
        await self._change(self._running(name), self._world.reboot)

    def break_gpu(self, name: str, index: int = 0) -> None:
        vm = self._running(name)
        _card(vm, index).fail()
        self._guests.show_cards(vm)
        self._world.tell(vm, f"has uncorrectable errors on GPU {index}")

    def add_old_errors(self, name: str, index: int = 0, errors: int = ERRORS_ON_A_BAD_CARD) -> None:
        """Uncorrectable errors from before this boot: only the lifetime count shows them."""
        vm = self._running(name)
        _card(vm, index).lifetime_errors += errors
        self._guests.show_cards(vm)

    def set_work(self, name: str, utilization: int | None = 90) -> None:
        """Simulate a job at this GPU utilization, until it is set to None or the boot ends."""
        vm = self._running(name)
        if not vm.gpus:
            raise LabError(f"{name} has no GPU to work on")
        if utilization is not None and not 0 <= utilization <= 100:
            raise LabError(f"{utilization} is no percentage; give 0 to 100, or None for no work")
        self._guests.set_work(vm, utilization)

    def set_uptime(self, name: str, seconds: float) -> None:
        """Set the guest's uptime, which keeps counting from there. The boot id stays the same."""
        if seconds < 0:
            raise LabError("an uptime cannot be negative; give 0 or more seconds")
        self._guests.disk(self._running(name)).booted_at = time.time() - seconds

    def land_on_bad_host(self, name: str, times: int = 1) -> None:
        vm = self._existing(name)
        if not vm.gpus:
            raise LabError(f"{name} has no GPU, so it cannot land on a bad one")
        vm.bad_landings = times

    def keep_host(self, name: str, times: int = 1) -> None:
        """Put the machine back on the same host for its next starts. A redeploy still moves it."""
        self._existing(name).same_host_landings = times

    def boot_without_ssh(self, name: str, times: int = 1) -> None:
        self._existing(name).silent_boots = times

    def set_smi(self, name: str, output: str | bytes, status: int = 0, *, delay: float = 0) -> None:
        """Replace nvidia-smi until the next boot."""
        self._guests.disk(self._existing(name)).override_smi(output, status, delay)

    def log_kernel(self, name: str, line: str) -> None:
        """Add a line to this boot's kernel log. A timestamp is added."""
        self._guests.disk(self._running(name)).system.log_kernel(line)

    def mount(self, name: str, folder: Path, file_system: str = "nfs4") -> None:
        """Show a folder of this computer to the guest as a mount of that type."""
        self._guests.disk(self._existing(name)).system.mount(folder.resolve(), file_system)

    def share_memory(self, name: str) -> None:
        """Give the SSH user a service whose shared memory a logout would put at risk."""
        self._guests.disk(self._existing(name)).system.share_memory()

    def devices(self, name: str) -> Devices:
        """The controls of the guest's network ports, links, NVSwitch and other accelerators."""
        return Devices(self._guests.disk(self._existing(name)).system)

    def sysroot(self, name: str) -> Path:
        """The guest's files. `home` outlives a move, and `mnt` does not."""
        return self._guests.disk(self._existing(name)).root

    def fail(
        self,
        call_name: str,
        *,
        status: int = 500,
        code: str = "InternalError",
        message: str = "The lab was told to fail this call.",
        times: int | None = 1,
        machine: str | None = None,
        page: int | None = None,
        retry_after: int | None = None,
        body: str | None = None,
        after_effect: bool = False,
        drop: bool = False,
        hang: bool = False,
    ) -> None:
        """Fail the next calls of that name or, with `times=None`, all until `clear_faults`.

        `machine` and `page` narrow which calls. The reply is an error in the cloud's format, or
        `body` if given. `drop` closes the connection instead, and `hang` does so only once the
        faults are cleared. With `after_effect` the call is carried out first.
        """
        fault = Fault(
            call_name=call_name,
            error=ApiError(status, code, message, retry_after),
            times=times,
            machine=machine,
            page=page,
            body=body,
            after_effect=after_effect,
            drop=drop,
            hang=hang,
        )
        self._gateway.faults.append(fault)

    def clear_faults(self) -> None:
        self._gateway.clear_faults()

    def narrate(self, listener: Callable[[Vm, str], None]) -> None:
        """Report what happens to machines, in phrases such as "is evicted"."""
        self._world.listeners.append(listener)


def _card(vm: Vm, index: int) -> Card:
    if not 0 <= index < vm.gpus:
        raise LabError(f"{vm.name} has no GPU {index}")
    return vm.host.cards[index]
