"""What happens to machines, whichever cloud they are in: placement, power and boots.

A change begins at once and ends in a task. A machine has one change at a time, so a newer one
cancels the older.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Coroutine
from ipaddress import IPv4Address
from typing import Any

from fleetwatch.lab.guests import Guests
from fleetwatch.lab.model import Cause, CloudName, Host, Power, Timings, Vm
from fleetwatch.lab.util import Tasks

Change = asyncio.Task[None]

_FIRST_PRIVATE_ADDRESS = IPv4Address("127.1.0.4")
_FIRST_PUBLIC_ADDRESS = IPv4Address("127.64.0.1")


class World:
    """The machines of both clouds, and the changes that are under way on them."""

    def __init__(self, guests: Guests, timings: Timings, by_name: dict[str, Vm]) -> None:
        self.by_name = by_name  # the newest machine with each name
        self.timings = timings
        self.capacity = True
        self.machines: list[Vm] = []  # deleted ones too
        self.listeners: list[Callable[[Vm, str], None]] = []
        self.tasks = Tasks()
        self._guests = guests
        self._changes: dict[Vm, Change] = {}
        self._boots: dict[Vm, Change] = {}
        self._public_addresses_given = itertools.count()

    def machines_in(self, cloud: CloudName) -> list[Vm]:
        return [vm for vm in self.machines if vm.cloud == cloud]

    def next_private_address(self) -> str:
        return str(_FIRST_PRIVATE_ADDRESS + len(self.machines))

    def add(self, vm: Vm, *, running: bool, key: str | None = None) -> None:
        self.machines.append(vm)
        self.by_name[key or vm.name] = vm
        self._guests.install(vm)
        if running:
            self._allocate(vm)
            vm.power, vm.cause = Power.RUNNING, None
            self._guests.boot(vm, at=vm.launched_at)
            self._guests.open_ssh(vm)

    def tell(self, vm: Vm, news: str) -> None:
        for listener in self.listeners:
            listener(vm, news)

    async def settle(self, vm: Vm) -> None:
        """Wait for the present change, and the boot that it leads to, however they end."""
        for tasks in (self._changes, self._boots):
            if vm in tasks:
                await asyncio.wait([tasks[vm]])

    def start(self, vm: Vm) -> Change:
        if vm.power is Power.RUNNING:
            return self.tasks.spawn(asyncio.sleep(0))
        return self._begin_start(vm, may_keep_host=True)

    def redeploy(self, vm: Vm) -> Change:
        self._cut_power(vm)
        self._release(vm)
        if vm.ephemeral:
            self._guests.install(vm)
        return self._begin_start(vm, may_keep_host=False)

    def stop(
        self, vm: Vm, cause: Cause, *, to: Power = Power.STOPPED, force: bool = False
    ) -> Change:
        if vm.power is to:
            vm.cause = cause
            return self.tasks.spawn(asyncio.sleep(0))
        vm.doomed = to is Power.DELETED
        self._cut_power(vm)
        self._set(vm, Power.HALTED if to is Power.HALTED else Power.STOPPING, cause)
        if vm.stop_hangs and (cause, to) == (Cause.REQUEST, Power.STOPPED) and not force:
            return self._begin(vm, asyncio.sleep(math.inf))
        return self._begin(vm, self._finish_stop(vm, cause, to))

    def reboot(self, vm: Vm) -> Change:
        self._cut_power(vm)
        self.tell(vm, "is rebooting")
        return self._begin(vm, self._finish_reboot(vm))

    def reimage(self, vm: Vm) -> Change:
        self._cut_power(vm)
        self._guests.install(vm)
        if not vm.ephemeral:  # an ephemeral disk is rewritten in place, and keeps its name
            vm.disk_serial += 1
        self.tell(vm, "is being reimaged")
        return self._begin(vm, self._finish_reboot(vm))

    def _begin(self, vm: Vm, work: Coroutine[Any, Any, None]) -> Change:
        if vm in self._changes:
            self._changes[vm].cancel()
        self._changes[vm] = self.tasks.spawn(work)
        return self._changes[vm]

    def _begin_start(self, vm: Vm, *, may_keep_host: bool) -> Change:
        self._set(vm, Power.STARTING)
        vm.launched_at = time.time()
        return self._begin(vm, self._finish_start(vm, may_keep_host))

    async def _finish_start(self, vm: Vm, may_keep_host: bool) -> None:
        await asyncio.sleep(self.timings.start * 0.9)
        if not vm.allocated:
            if not self.capacity:
                self._set(vm, Power.STOPPED, Cause.NO_CAPACITY)
                self.tell(vm, "did not start: there is no capacity")
                return
            self._place(vm, may_keep_host)
            if vm.cloud == "azure":
                self._set(vm, Power.HALTED)  # Azure says "stopped" for a moment on the way up
        await asyncio.sleep(self.timings.start * 0.1)
        self._set(vm, Power.RUNNING)
        self.tell(vm, "is running on a bad card" if vm.host.bad else "is running")
        self._boot(vm)

    async def _finish_stop(self, vm: Vm, cause: Cause, to: Power) -> None:
        await asyncio.sleep(self.timings.stop)
        if to is not Power.HALTED:
            self._release(vm)
        self._set(vm, to, cause)
        self.tell(vm, f"is {to}")

    async def _finish_reboot(self, vm: Vm) -> None:
        await asyncio.sleep(self.timings.start)
        self._boot(vm)

    def _boot(self, vm: Vm) -> None:
        self._guests.boot(vm, at=time.time())
        if vm.silent_boots:
            vm.silent_boots -= 1
        else:
            self._boots[vm] = self.tasks.spawn(self._finish_boot(vm))

    async def _finish_boot(self, vm: Vm) -> None:
        await asyncio.sleep(self.timings.boot)
        self._guests.open_ssh(vm)
        self.tell(vm, "answers SSH")

    def _cut_power(self, vm: Vm) -> None:
        if vm in self._boots:
            self._boots.pop(vm).cancel()
        self._guests.halt(vm)

    def _place(self, vm: Vm, may_keep_host: bool) -> None:
        if may_keep_host and vm.same_host_landings:
            vm.same_host_landings -= 1
        else:
            vm.host = Host.with_cards(vm.gpus, bad=vm.bad_landings > 0)
            vm.bad_landings = max(vm.bad_landings - 1, 0)
        self._allocate(vm)

    def _allocate(self, vm: Vm) -> None:
        if not vm.allocated:
            vm.host_changes.append(time.time())
        vm.allocated = True
        vm.public_address = str(_FIRST_PUBLIC_ADDRESS + next(self._public_addresses_given))

    def _release(self, vm: Vm) -> None:
        if vm.allocated:
            vm.host_changes.append(time.time())
        vm.allocated = False
        vm.unavailable_since = None
        vm.public_address = None
        self._guests.wipe_scratch(vm)

    def _set(self, vm: Vm, power: Power, cause: Cause | None = None) -> None:
        vm.power, vm.cause, vm.changed_at = power, cause, time.time()
