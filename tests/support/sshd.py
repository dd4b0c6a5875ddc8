"""A real OpenSSH server on loopback, with its own config, keys and port."""

import os
import pwd
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from fleetwatch.lab.base import toml_table
from fleetwatch.lab.guest_disk import Sysroot

SSHD = Path("/usr/sbin/sshd")

_CONFIG = """\
Port {port}
{listen}
{host_keys}
AuthorizedKeysFile "{folder}/authorized_keys"
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
LogLevel VERBOSE
SetEnv "HOME={folder}" "PATH={folder}/bin:/usr/bin:/bin" "FLEETWATCH_SYSROOT={folder}"
ForceCommand /bin/sh "{folder}/login"
{options}
"""


def make_key(path, kind="ed25519", passphrase=""):
    for old in (path, Path(f"{path}.pub")):
        old.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


class Sshd:
    """Commands run on this computer as the current user, with `folder` as home and sysroot."""

    addresses = tuple(f"127.0.0.{number}" for number in range(1, 17))  # all that sshd allows
    host = addresses[0]

    def __init__(self, folder):
        self.system = Sysroot(folder)
        self.system.boot()
        self.system.set_uptime(7200)
        self.folder = folder
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self.port = free_port()
        self.key = make_key(folder / "client_key")
        (folder / "authorized_keys").write_text(Path(f"{self.key}.pub").read_text())
        self.host_keys = [make_key(folder / "host_key")]
        self._process = None
        self._hanging = folder / "hanging"
        self._hanging.touch()
        # A shell command that outlasts any probe, but not the test.
        self.hang = f"while [ -e {shlex.quote(str(self._hanging))} ]; do sleep 0.2; done"
        self.on_login("")

    def config(self, **fleet_keys):
        """TOML for a static fleet on this server. `ssh={...}` adds to its SSH settings."""
        ssh = {"user": self.user, "key": self.key, "port": self.port} | fleet_keys.pop("ssh", {})
        fleet = {"name": "rack", "cloud": "static", "hosts": [self.host]} | fleet_keys
        return toml_table("[[fleet]]", fleet) + toml_table("[fleet.ssh]", ssh)

    def set_smi(self, output=b"", status=0, *, hang=False):
        """Put an nvidia-smi on the PATH that prints `output`, then exits or hangs."""
        printed = self.folder / "smi-output"
        printed.write_bytes(output.encode() if isinstance(output, str) else output)
        smi = self.folder / "bin" / "nvidia-smi"
        wait = self.hang if hang else ""
        smi.write_text(f"#!/bin/sh\ncat {shlex.quote(str(printed))}\n{wait}\nexit {status}\n")
        smi.chmod(0o755)

    def on_login(self, script):
        """Run this before each command, as a shell's start-up file would."""
        (self.folder / "login").write_text(f'{script}\nexec sh -c "$SSH_ORIGINAL_COMMAND"\n')

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def connections(self):
        """How many it has accepted since it last started."""
        return self.log.count("Connection from ")

    @property
    def open_connections(self):
        """The server has a child for each."""
        pid = self._process.pid
        return len(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())

    def signal_connections(self, number=signal.SIGKILL):
        """Cut every connection, or with SIGSTOP make it fall silent. Commands are left alone."""
        family = [self._process.pid]
        for pid in family:
            with suppress(OSError):
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    with suppress(OSError):
                        if Path(f"/proc/{child}/comm").read_text().startswith("sshd"):
                            family.append(int(child))
        for pid in family[1:]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def restart(self, *options):
        """Cut every connection, and listen on the same port with what `host_keys` now holds."""
        self.stop()
        config = self.folder / "sshd_config"
        config.write_text(
            _CONFIG.format(
                port=self.port,
                folder=self.folder,
                options="\n".join(options),
                listen="\n".join(f"ListenAddress {address}" for address in self.addresses),
                host_keys="\n".join(f'HostKey "{key}"' for key in self.host_keys),
            )
        )
        with open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [SSHD, "-D", "-e", "-f", config], stdin=subprocess.DEVNULL, stderr=log
            )
        deadline = time.monotonic() + 30
        while self.log.count("Server listening") < len(self.addresses):
            if self._process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"sshd did not start:\n{self.log}")
            time.sleep(0.01)

    def close(self):
        self._hanging.unlink()
        self.stop()

    def stop(self):
        if self._process and self._process.poll() is None:
            self.signal_connections()
            self._process.terminate()
            self._process.wait()


@pytest.fixture
def sshd(tmp_path):
    yield from _serve(tmp_path / "sshd")


@pytest.fixture
def bastion(tmp_path):
    """A second server, with keys of its own."""
    yield from _serve(tmp_path / "bastion")


def _serve(folder):
    if not SSHD.exists():
        pytest.skip(f"no {SSHD}; install openssh-server")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # as root it must have this to chroot to
    server = Sshd(folder)
    try:
        server.restart()
        yield server
    finally:
        server.close()
