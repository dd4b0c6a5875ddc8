"""A lab with room for 10,000 machines: its guests speak real SSH, but run nothing.

The first probe that meets a state of the cards really runs, on one lab disk. Every later one gets
that output again, with its own machine's boot id, uptime and card identities.
"""

import asyncio
import re
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fleetwatch.guest.tripwire import ARMED, TRIPPED
from fleetwatch.lab import Lab
from fleetwatch.lab.guest_disk import Disk, tools_path
from fleetwatch.lab.guests import asyncssh, derive_host_key, make_client_key, smi_report
from fleetwatch.lab.util import Tasks

_NONCE = re.compile(rb"nonce=(\w+)")
_IDENTITY = re.compile(r"<(?:uuid|serial)>((?!N/A)[^<]+)<")
_UPTIME = 987654.32


@dataclass(slots=True, eq=False)
class Guest:
    """One boot of one machine."""

    vm: object
    booted_at: float
    boot_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    identities: list = field(default_factory=list)
    connections: set = field(default_factory=set)
    tripwires: set = field(default_factory=set)
    probes: int = 0


class Recordings:
    """The output of one real probe for each state of the cards, to be sent again."""

    def __init__(self, folder):
        self._folder, self._tools, self._made = folder, tools_path(folder / "tools"), {}

    def replay(self, guest, script):
        state = tuple((card.lifetime_errors, card.volatile_errors) for card in guest.vm.host.cards)
        if state not in self._made:
            self._made[state] = self._record(guest, script)
        output, recorded = self._made[state]
        uptime = f"{time.time() - guest.booted_at:.2f}"
        own = (_NONCE.match(script)[1].decode(), guest.boot_id, uptime, *guest.identities)
        for theirs, ours in zip(recorded, own, strict=True):
            output = output.replace(theirs, ours)
        return output.encode()

    def _record(self, guest, script):
        disk = Disk(self._folder / str(len(self._made)), 1, guest.vm.gpus, self._tools)
        disk.boot(guest.booted_at)
        disk.set_report(smi_report(guest.vm))
        environment = disk.prepare_login("lab")
        disk.system.set_uptime(_UPTIME)
        done = subprocess.run(
            ["sh", "-s"], input=script, env=environment, capture_output=True, check=True
        )
        boot_id = (disk.root / "proc/sys/kernel/random/boot_id").read_text().strip()
        nonce = _NONCE.match(script)[1].decode()
        return done.stdout.decode(), (nonce, boot_id, str(_UPTIME), *guest.identities)


class _Session(asyncssh.SSHServerSession):
    def __init__(self, guest, recordings):
        self._guest, self._recordings, self._script = guest, recordings, b""

    def connection_made(self, chan):
        self._channel = chan

    def exec_requested(self, command):
        return True

    def data_received(self, data, datatype):
        if self._channel not in self._guest.tripwires:  # else it is a heartbeat
            self._script += data
        if ARMED.encode() in self._script:
            self._script = b""
            self._guest.tripwires.add(self._channel)
            self._channel.write(f"{ARMED}\n".encode())

    def eof_received(self):
        if self._script:
            self._channel.write(self._recordings.replay(self._guest, self._script))
            self._guest.probes += 1
        self._channel.exit(0)

    def connection_lost(self, exc):
        self._guest.tripwires.discard(self._channel)


class _Login(asyncssh.SSHServer):
    def __init__(self, answering, key, recordings):
        self._answering, self._key, self._recordings = answering, key, recordings

    def connection_made(self, conn):
        self._guest = self._answering.get(conn.get_extra_info("sockname")[0])
        if self._guest:
            self._guest.connections.add(conn)
        else:
            conn.abort()  # it has just gone off

    def public_key_auth_supported(self):
        return True

    def validate_public_key(self, username, key):
        return key.public_data == self._key.public_data

    def session_requested(self):
        return _Session(self._guest, self._recordings)


class LightGuests:
    """One listener serves all of loopback, since one each would double the open files.

    A machine that is off says nothing, as in a cloud. If it comes up while a client still waits,
    it answers, as it would answer a repeated SYN.
    """

    def __init__(self, folder, client_key_file, timings):
        self.boots, self._answering = {}, {}
        self._unanswered = {}  # by address, the latest client's socket
        self._tasks = Tasks()
        self._options = asyncssh.SSHServerConnectionOptions(
            server_factory=partial(
                _Login, self._answering, make_client_key(client_key_file), Recordings(folder)
            ),
            server_host_keys=[derive_host_key("light lab")],
            encoding=None,
            gss_host=None,
        )
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        self._listener.bind(("", 0))
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._tasks.spawn(self._accept())

    async def _accept(self):
        while True:
            client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            address = client.getsockname()[0]
            if earlier := self._unanswered.pop(address, None):
                earlier.close()
            if address in self._answering:
                self._tasks.spawn(self._serve(client))
            else:
                self._unanswered[address] = client

    async def _serve(self, client):
        with suppress(OSError, asyncssh.Error):  # the client has given up
            await asyncssh.run_server(client, options=self._options)

    def install(self, vm):
        """It has no disk."""

    wipe_scratch = install

    def boot(self, vm, *, at):
        for card in vm.host.cards:
            card.volatile_errors = 0
        self.boots[vm] = Guest(vm, at, identities=_IDENTITY.findall(smi_report(vm)))

    def show_cards(self, vm):
        """A card has failed, and the driver says so in the kernel log."""
        for channel in self.boots[vm].tripwires:
            channel.write(f"{TRIPPED}\n".encode())

    def open_ssh(self, vm):
        self._answering[vm.private_address] = self.boots[vm]
        vm.answers_ssh, vm.ssh_up_at = True, time.time()
        if client := self._unanswered.pop(vm.private_address, None):
            self._tasks.spawn(self._serve(client))

    def halt(self, vm):
        vm.answers_ssh = False
        if guest := self._answering.pop(vm.private_address, None):
            while guest.connections:
                guest.connections.pop().abort()

    async def close(self):
        await self._tasks.close()
        for unused in (self._listener, *self._unanswered.values()):
            unused.close()
        for vm in self.boots:
            self.halt(vm)


class LightLab(Lab):
    """A lab whose guests are light ones."""

    guests_kind = LightGuests

    @property
    def guests(self):
        return self._guests.boots.values()
