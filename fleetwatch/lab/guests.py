"""What runs inside the lab's machines: an SSH server, and the GPU driver's report.

Commands really run, as the user who runs the lab. A guest's files are in guest_disk.py.
"""

import asyncio
import hashlib
import os
import signal
import socket
import time
import uuid
import warnings
from asyncio.subprocess import PIPE
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.utils import CryptographyDeprecationWarning

from fleetwatch.lab.guest_disk import Disk, tools_path
from fleetwatch.lab.model import Card, Timings, Vm
from fleetwatch.lab.util import Tasks, element

with warnings.catch_warnings():
    warnings.simplefilter("ignore", CryptographyDeprecationWarning)
    import asyncssh

_PROLOGUE = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">\n'
_NO_PAGES = {"retired_count": "N/A", "retired_pagelist": "N/A"}
_SLOWDOWNS = ("sw_power_cap", "hw_slowdown", "hw_thermal_slowdown", "sw_thermal_slowdown")

_CHUNK = 65536
_BOOT_MARK = "FLEETWATCH_LAB_BOOT"  # every process of a boot inherits it, however it detaches

SSH_USER = "lab"


class Guests:
    """Every machine's operating system, as the rest of the lab sees it."""

    def __init__(self, folder: Path, client_key_file: Path, timings: Timings) -> None:
        self._folder = folder
        self._timings = timings
        self._authorized = make_client_key(client_key_file)
        self._tools = tools_path(folder / "tools")
        self._disks: dict[Vm, Disk] = {}
        self._servers: dict[Vm, _Sshd] = {}
        self._tasks = Tasks()
        # Guests listen on other addresses. Binding the port here stops other labs from using it.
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
        self._disks[vm].system.set_host_name(vm.name)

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
        self._disks[vm].set_report(smi_report(vm) if vm.gpus else None)

    def wipe_scratch(self, vm: Vm) -> None:
        self._disks[vm].wipe_scratch()

    def open_ssh(self, vm: Vm) -> None:
        disk = self._disks[vm]
        host_key = derive_host_key(f"{vm.id}.{disk.image}")
        server = self._servers[vm] = _Sshd(disk, host_key, SSH_USER, self._authorized, self._tasks)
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


class _Login(asyncssh.SSHServer):
    def __init__(self, user: str, key: asyncssh.SSHKey) -> None:
        self._user, self._key = user, key

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        return username == self._user and key.public_data == self._key.public_data


class _Sshd:
    """One boot's SSH server. It owns its sockets, so that losing power can end it at once."""

    def __init__(
        self,
        disk: Disk,
        host_key: asyncssh.SSHKey,
        user: str,
        authorized: asyncssh.SSHKey,
        tasks: Tasks,
    ) -> None:
        self._disk = disk
        self._user = user
        self._tasks = tasks
        self._listeners: list[socket.socket] = []
        self._peers: set[socket.socket] = set()
        self._process_groups: set[int] = set()
        self._killed = False
        self._boot = uuid.uuid4().hex
        self._may_have_processes = False
        self._options = asyncssh.SSHServerConnectionOptions(
            server_factory=lambda: _Login(user, authorized),
            server_host_keys=[host_key],
            process_factory=self._open_session,
            encoding=None,
            allow_pty=False,
            agent_forwarding=False,
            gss_host=None,
        )

    def listen(self, address: str, port: int) -> None:
        listener = socket.create_server((address, port))
        listener.setblocking(False)
        self._listeners.append(listener)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def kill(self) -> None:
        self._killed = True
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
        for peer in self._peers:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        for group in self._process_groups:
            _signal_group(group, signal.SIGKILL)
        if self._may_have_processes:
            _kill_marked(f"{_BOOT_MARK}={self._boot}".encode())

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionError):
            peer, _ = listener.accept()
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._peers.add(peer)
            self._tasks.spawn(self._serve(peer))

    async def _serve(self, peer: socket.socket) -> None:
        with suppress(OSError, asyncssh.Error):
            connection = await asyncssh.run_server(peer, options=self._options)
            await connection.wait_closed()
        self._peers.discard(peer)

    def _open_session(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        self._tasks.spawn(self._run(session))

    async def _run(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        self._may_have_processes = True
        process = await asyncio.create_subprocess_shell(
            session.command or "sh",
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=self._disk.home,
            env={**self._disk.prepare_login(self._user), _BOOT_MARK: self._boot},
            start_new_session=True,
        )
        assert process.stdin and process.stdout and process.stderr  # noqa: PT018
        self._process_groups.add(process.pid)
        if self._killed:  # the machine lost power while the process was starting
            _signal_group(process.pid, signal.SIGKILL)

        feeding = self._tasks.spawn(_feed(session.stdin, process.stdin))
        await asyncio.gather(
            _relay(process.stdout, session.stdout, process.pid),
            _relay(process.stderr, session.stderr, process.pid),
        )
        status = await process.wait()
        feeding.cancel()
        # Background jobs keep a group alive. Forget the empty ones: their ids will be reused.
        self._process_groups = {group for group in self._process_groups if _signal_group(group, 0)}
        if status < 0:
            session.exit_with_signal(signal.Signals(-status).name.removeprefix("SIG"))
        else:
            session.exit(status)


def make_client_key(path: Path) -> asyncssh.SSHKey:
    """Write a new private key, and return its public half."""
    key = asyncssh.generate_private_key("ssh-ed25519")
    path.touch(mode=0o600)
    path.write_bytes(key.export_private_key())
    return key.convert_to_public()


def derive_host_key(identity: str) -> asyncssh.SSHKey:
    """The same key for the same disk, so that pinned keys outlive a restart of the lab."""
    key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(identity.encode()).digest())
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return asyncssh.import_private_key(pem)


async def _feed(source: asyncssh.SSHReader[bytes], stdin: asyncio.StreamWriter) -> None:
    try:
        with suppress(OSError, asyncssh.Error, asyncssh.SignalReceived, asyncssh.BreakReceived):
            while data := await source.read(_CHUNK):
                stdin.write(data)
                await stdin.drain()
    finally:
        stdin.close()


async def _relay(output: asyncio.StreamReader, sink: asyncssh.SSHWriter[bytes], group: int) -> None:
    while data := await output.read(_CHUNK):
        try:
            sink.write(data)
            await sink.drain()
        except (OSError, asyncssh.Error):
            # As under OpenSSH, a command outlives its client until it next writes.
            _signal_group(group, signal.SIGPIPE)


def _kill_marked(mark: bytes) -> None:
    """Kill the marked processes. Freeze all first, so that none forks or logs another's death."""
    frozen: set[int] = set()
    while found := _marked_processes(mark) - frozen:
        for pid in found:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        frozen |= found
    for pid in frozen:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _marked_processes(mark: bytes) -> set[int]:
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/environ", "rb") as environment:
            if mark in environment.read():
                found.add(int(name))
    return found


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def smi_report(vm: Vm) -> str:
    """What `nvidia-smi -q -x` prints: an A10 vGPU on Azure, a passed-through A10G on EC2."""
    log = element(
        "nvidia_smi_log",
        {
            "timestamp": time.asctime(),
            "driver_version": "550.144.03",
            "cuda_version": "12.4",
            "attached_gpus": vm.gpus,
        },
    )
    for index, card in enumerate(vm.host.cards):
        fields = _vgpu_fields(vm, index, card) if vm.cloud == "azure" else _passthrough_fields(card)
        gpu = element("gpu", {**fields, **_common_fields(index), **_work_fields(vm.work)})
        gpu.set("id", f"{index + 2:08X}:00:00.0")
        log.append(gpu)
    ElementTree.indent(log, "\t")
    return f"{_PROLOGUE}{ElementTree.tostring(log, encoding='unicode')}\n"


def _vgpu_fields(vm: Vm, index: int, card: Card) -> Mapping[str, object]:
    """The hypervisor hides all of the card but its DRAM counters. The UUID is the VM's own."""
    return {
        "product_name": "NVIDIA A10-24Q",
        "product_brand": "NVIDIA RTX Virtual Workstation",
        "serial": "N/A",
        "uuid": f"GPU-{uuid.uuid5(uuid.UUID(vm.id), str(index))}",
        "gpu_virtualization_mode": {"virtualization_mode": "VGPU", "host_vgpu_mode": "N/A"},
        "vgpu_software_licensed_product": {
            "licensed_product_name": "NVIDIA RTX Virtual Workstation",
            "license_status": "Licensed (Expiry: N/A)",
        },
        "clocks_event_reasons": "N/A",
        "ecc_errors": _ecc_errors(card, sram="N/A", threshold_exceeded="N/A"),
        "remapped_rows": "N/A",
        "temperature": {"gpu_temp": "N/A"},
    }


def _passthrough_fields(card: Card) -> Mapping[str, object]:
    return {
        "product_name": "NVIDIA A10G",
        "product_brand": "NVIDIA RTX",
        "serial": card.serial,
        "uuid": card.uuid,
        "gpu_virtualization_mode": {"virtualization_mode": "Pass-Through", "host_vgpu_mode": "N/A"},
        "clocks_event_reasons": {f"clocks_event_reason_{why}": "Not Active" for why in _SLOWDOWNS},
        "ecc_errors": _ecc_errors(card, sram="0", threshold_exceeded="No"),
        "remapped_rows": {
            "remapped_row_corr": 0,
            "remapped_row_unc": 0,
            "remapped_row_pending": "No",
            "remapped_row_failure": "No",
        },
        "temperature": {"gpu_temp": "41 C"},
    }


def _common_fields(index: int) -> Mapping[str, object]:
    return {
        "product_architecture": "Ampere",
        "persistence_mode": "Enabled",
        "minor_number": index,
        "ecc_mode": {"current_ecc": "Enabled", "pending_ecc": "Enabled"},
        "retired_pages": {
            "multiple_single_bit_retirement": _NO_PAGES,
            "double_bit_retirement": _NO_PAGES,
            "pending_blacklist": "N/A",
            "pending_retirement": "N/A",
        },
    }


def _work_fields(utilization: int | None) -> Mapping[str, object]:
    job = {"pid": 4242, "type": "C", "process_name": "python", "used_memory": "20480 MiB"}
    return {
        "utilization": {"gpu_util": f"{utilization or 0} %"},
        "processes": {} if utilization is None else {"process_info": job},
    }


def _ecc_errors(card: Card, *, sram: str, threshold_exceeded: str) -> Mapping[str, object]:
    quiet = {
        "sram_correctable": sram,
        "sram_uncorrectable_parity": sram,
        "sram_uncorrectable_secded": sram,
        "dram_correctable": 0,
    }
    return {
        "volatile": {**quiet, "dram_uncorrectable": card.volatile_errors},
        "aggregate": {
            **quiet,
            "dram_uncorrectable": card.lifetime_errors,
            "sram_threshold_exceeded": threshold_exceeded,
        },
    }
