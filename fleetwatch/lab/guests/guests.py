"""Every machine's operating system, as the rest of the lab sees it."""

import socket
import time
from pathlib import Path

from fleetwatch.lab.guests.disk import Disk, tools_path
from fleetwatch.lab.guests.smi import report
from fleetwatch.lab.guests.sshd import Sshd, derive_host_key, make_client_key
from fleetwatch.lab.tasks import Tasks
from fleetwatch.lab.timings import Timings
from fleetwatch.lab.vm import Vm

SSH_USER = "lab"


class Guests:
    def __init__(self, folder: Path, client_key_file: Path, timings: Timings) -> None:
        self._folder = folder
        self._timings = timings
        self._authorized = make_client_key(client_key_file)
        self._tools = tools_path(folder / "tools")
        self._disks: dict[Vm, Disk] = {}
        self._servers: dict[Vm, Sshd] = {}
        self._tasks = Tasks()
        # Guests listen on other addresses. Holding the port on this one keeps other labs off it.
        self._reservation = socket.socket()
        self._reservation.bind(("127.0.0.1", 0))
        self.port: int = self._reservation.getsockname()[1]

    def disk(self, vm: Vm) -> Disk:
        return self._disks[vm]

    def install(self, vm: Vm) -> None:
        """Give the machine a fresh OS disk, and so a new host key."""
        image = self._disks[vm].image + 1 if vm in self._disks else 1
        root = self._folder / f"{vm.id}.{image}"
        self._disks[vm] = Disk(root, image, vm.gpus, self._tools, self._timings)
        self._disks[vm].system.show_id(vm.cloud, vm.id)

    def boot(self, vm: Vm, *, at: float) -> None:
        for card in vm.host.cards:
            card.volatile_errors = 0
        self._disks[vm].boot(at)
        self.set_work(vm, None)

    def set_work(self, vm: Vm, utilization: int | None) -> None:
        vm.work = utilization
        if vm.gpus:
            self._disks[vm].set_cuda_users(0 if utilization is None else 2)
        self.show_cards(vm)

    def show_cards(self, vm: Vm) -> None:
        self._disks[vm].set_report(report(vm) if vm.gpus else None)

    def wipe_scratch(self, vm: Vm) -> None:
        self._disks[vm].wipe_scratch()

    def open_ssh(self, vm: Vm) -> None:
        disk = self._disks[vm]
        host_key = derive_host_key(f"{vm.id}.{disk.image}")
        server = self._servers[vm] = Sshd(disk, host_key, SSH_USER, self._authorized, self._tasks)
        for address in filter(None, (vm.private_address, vm.public_address)):
            server.listen(address, self.port)
        vm.answers_ssh, vm.ssh_up_at = True, time.time()

    def halt(self, vm: Vm) -> None:
        vm.answers_ssh, vm.work = False, None
        if vm in self._servers:
            self._servers.pop(vm).kill()

    async def close(self) -> None:
        for vm in list(self._servers):
            self.halt(vm)
        await self._tasks.close(grace=2)  # time to reap what was killed
        self._reservation.close()
