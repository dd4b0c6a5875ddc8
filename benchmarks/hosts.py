"""Real OpenSSH servers on loopback, one to a host. Each shows a lab machine with one GPU."""

import getpass
import os
import socket
import subprocess
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from benchmarks.figures import until
from benchmarks.rig import open_rig
from fleetwatch.clouds.static import StaticFleet
from fleetwatch.guest import prober, probes
from fleetwatch.guest.script import build_script
from fleetwatch.lab import Timings
from fleetwatch.lab.base import toml_table
from fleetwatch.lab.guests import derive_host_key
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.client import SshOutput

SSHD = Path("/usr/sbin/sshd")
_FIRST_ADDRESS = IPv4Address("127.2.0.1")

# The server offers one algorithm of each kind, so no client can get a cheaper one than another.
_CONFIG = """\
ListenAddress {address}:{port}
HostKey "{home}/host_key"
AuthorizedKeysFile "{home}/authorized_keys"
KexAlgorithms curve25519-sha256
Ciphers aes128-gcm@openssh.com
Compression no
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv "HOME={home}" "PATH={root}/bin:/usr/bin:/bin" "FLEETWATCH_SYSROOT={root}"
"""


@dataclass
class Host:
    address: str
    home: Path
    known_as: str  # its line in known_hosts
    sshd: subprocess.Popen

    @property
    def probes(self):
        """How often its nvidia-smi has run."""
        return (self.home / "probes").stat().st_size


class Rack:
    """Many sshd processes, which a daemon watches as static fleets."""

    def __init__(self, rig, root):
        self.rig, self.hosts, self._root = rig, [], root
        self.user, self.key = getpass.getuser(), rig.lab.ssh_key
        with socket.create_server((str(_FIRST_ADDRESS), 0)) as free:
            self.port = free.getsockname()[1]
        self._authorized = subprocess.check_output(["ssh-keygen", "-yf", self.key])

    def add(self):
        address = str(_FIRST_ADDRESS + len(self.hosts))
        home, key = self.rig.folder / address, derive_host_key(address)
        home.mkdir()
        (home / "probes").touch()
        (home / "host_key").touch(mode=0o600)
        key.write_private_key(home / "host_key")
        (home / "authorized_keys").write_bytes(self._authorized)
        config = _CONFIG.format(address=address, port=self.port, home=home, root=self._root)
        (home / "config").write_text(config)
        with (home / "log").open("wb") as log:
            command = [SSHD, "-D", "-e", "-f", home / "config"]
            sshd = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        known_as = f"[{address}]:{self.port} {key.export_public_key().decode()}"
        self.hosts.append(Host(address, home, known_as, sshd))

    def is_listening(self):
        for host in self.hosts:
            log = (host.home / "log").read_text()
            if host.sshd.poll() is not None:
                raise SystemExit(f"FAILED: sshd did not start:\n{log}")
            if "Server listening" not in log:
                return False
        return True

    async def watch(self, *fleets):
        """Start the daemon, at its default interval. A fleet is its hosts and its other keys."""
        tables = [toml_table("[ssh]", {"user": self.user, "key": self.key, "port": self.port})]
        for number, (hosts, keys) in enumerate(fleets):
            fleet = {"name": f"rack{number}", "cloud": "static", "mode": "repair", **keys}
            tables.append(
                toml_table("[[fleet]]", fleet | {"hosts": [host.address for host in hosts]})
            )
        self.rig.config.write_text("".join(tables))
        await self.rig.start_watching(sum(len(hosts) for hosts, _ in fleets))


@asynccontextmanager
async def open_rack(size):
    if not SSHD.exists():
        raise SystemExit(f"FAILED: there is no {SSHD}; install openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # as root it must have this to chroot to
    async with open_rig(Timings(), seed=0) as rig:
        root = rig.lab.sysroot((await rig.lab.add("pattern", "ec2")).name)
        with suppress(FileNotFoundError):
            (root / "proc/uptime").unlink()
        (root / "proc/uptime").symlink_to("/proc/uptime")
        smi = root / "bin/nvidia-smi"
        smi.write_text(smi.read_text().replace("\n", '\necho >>"$HOME/probes"\n', 1))
        rack = Rack(rig, root)
        try:
            for _ in range(size):
                rack.add()
            await until(rack.is_listening, "sshd to listen")
            yield rack
        finally:
            for host in rack.hosts:
                host.sshd.terminate()
            for host in rack.hosts:
                host.sshd.wait()


class Probe:
    """The script that fleetwatch sends by default, for others to send."""

    def __init__(self):
        fleet = StaticFleet(name="rack", cloud="static", hosts=("host",))
        record = MachineRecord("rack", Machine("host", "host", "static", "host", Power.RUNNING))
        self._how = probes.probes_for(record, fleet), "0123456789abcdef", fleet.ssh.probe_timeout
        self.script = build_script(*self._how)

    def is_answered_by(self, text):
        """Whether every part came back whole, and shows the GPU."""
        report = prober.read_output(SshOutput(f"\n{text}\n"), *self._how)
        return len(report.gpus or ()) == 1 and not report.symptoms
