"""One guest's files, and the environment that points its commands at them."""

import os
import shlex
import shutil
import time
import uuid
from pathlib import Path

from fleetwatch.lab.model import Timings

_FILES = {
    "proc/meminfo": "MemTotal: 57000000 kB\nMemFree: 40000000 kB\nMemAvailable: 50000000 kB\n",
    "proc/mounts": "/dev/sda1 / ext4 rw,relatime 0 0\n",
    "proc/self/mountinfo": "25 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n",
}
_PROGRAMS = {
    "df": "case $1 in\n"
    "--output=*) echo 'Use% IUse% Mounted on'; echo ' 25%   25% /' ;;\n"
    "*) echo 'Filesystem Size Used Available Capacity Mounted on'\n"
    "   echo '/dev/sda1 1000000 250000 750000 25% /' ;;\n"
    "esac",
    "dmesg": '[ "$1" != -w ] || exec tail -n +1 -F {root}/var/dmesg\nexec cat {root}/var/dmesg',
    "journalctl": "echo 'No journal files were found.' >&2",
    "loginctl": "echo 'Failed to connect to bus' >&2; exit 1",
    "sudo": "echo 'sudo: a password is required' >&2; exit 1",
    # A unit's state for this boot is in run/boot, and for every boot in var/units.
    "systemctl": '[ "$1" = is-active ] || exit 0\nshift\nfor unit; do\n'
    'cat {root}/run/boot/"$unit" || cat {root}/var/units/"$unit" || echo active\ndone 2>/dev/null',
}

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_NVIDIA_VENDOR = "0x10de"
_3D_CONTROLLER = "0x030200"

_NVIDIA_SMI = """\
case "$*" in
  "-q -x" | "-x -q")
    [ -z "$FLEETWATCH_LAB_SMI" ] || sleep "$FLEETWATCH_LAB_SMI"
    exec cat {report} ;;
  "--query-compute-apps=pid --format=csv,noheader")
    sed -n 's/.*<pid>\\([0-9]*\\)<.*/\\1/p' {report} ;;
  "nvlink -s") exec cat "$FLEETWATCH_SYSROOT/run/boot/nvlinks" 2>/dev/null ;;
  *) echo "The lab's nvidia-smi only knows -q -x and the list of compute processes."; exit 2 ;;
esac
"""


class Sysroot:
    """A healthy Linux under $FLEETWATCH_SYSROOT, so that no probe looks at the real one.

    Its `bin` must come first in the PATH.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.bin = root / "bin"
        self._kernel_lines = 0
        (root / "tmp").mkdir(parents=True)
        for name, content in _FILES.items():
            self.write(name, content)
        for name, script in _PROGRAMS.items():
            self.install(name, script.format(root=shlex.quote(str(root))))

    def boot(self) -> None:
        self.write("proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self.write("var/dmesg", "")
        shutil.rmtree(self.root / "run/boot", ignore_errors=True)
        self._kernel_lines = 0
        self.log_kernel("Linux version 6.8.0-lab")

    def show_id(self, cloud: str, machine_id: str) -> None:
        """Expose the machine's id as EC2's Nitro firmware does, or cloud-init on Azure Gen 1."""
        if cloud == "ec2":
            self.write("sys/class/dmi/id/board_asset_tag", f"{machine_id}\n")
            return
        swapped = uuid.UUID(bytes=uuid.UUID(machine_id).bytes_le)
        self.write("run/cloud-init/cloud-id", "azure\n")
        self.write("run/cloud-init/.instance-id", f"{swapped}\n")

    def set_host_name(self, name: str) -> None:
        """For `hostname` and `uname -n`. The system call still gives the real computer's name."""
        for path in ("etc/hostname", "proc/sys/kernel/hostname"):
            self.write(path, f"{name}\n")
        say_name = f"exec cat {shlex.quote(str(self.root))}/etc/hostname"
        for program, asks_name in (
            ("hostname", '"" | -s | -f | --short | --fqdn'),
            ("uname", "-n"),
        ):
            real = f'PATH={os.pathsep.join(_SYSTEM_PATH)} exec {program} "$@"'
            self.install(program, f'case "$*" in {asks_name}) {say_name} ;; esac\n{real}')

    def set_uptime(self, seconds: float) -> None:
        self.write("proc/uptime", f"{seconds:.2f} {seconds:.2f}\n")

    def mount(self, path: Path | str, file_system: str) -> None:
        """Add a line to the guest's /proc/mounts. Nothing is really mounted."""
        escaped = str(path).replace(" ", r"\040")
        with (self.root / "proc/mounts").open("a") as table:
            table.write(f"server:/export {escaped} {file_system} rw 0 0\n")

    def share_memory(self) -> None:
        """Simulate a non-root SSH user's service that uses /dev/shm, under logind's defaults."""
        self.write("run/systemd/sessions/4", "")
        self.write("etc/systemd/logind.conf", "[Login]\n#RemoveIPC=yes\n")
        self.write("proc/77/cgroup", "0::/system.slice/worker.service\n")
        self.write("proc/77/maps", "7f00-7f01 rw-s 0 00:19 5    /dev/shm/torch_77_1 (deleted)\n")
        self.install("id", "echo 1000")

    def log_kernel(self, *lines: str) -> None:
        with (self.root / "var/dmesg").open("a") as log:
            for line in lines:
                self._kernel_lines += 1
                log.write(f"[{self._kernel_lines / 1000:12.6f}] {line}\n")

    def install(self, program: str, script: str) -> None:
        self.write(f"bin/{program}", f"#!/bin/sh\n{script}\n", mode=0o755)

    def write(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        # Write a draft and rename it, because a command may be reading the file.
        path, draft = self.root / name, self.root / ".draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.chmod(mode)
        return draft.replace(path)


class Disk:
    """One guest's OS disk: its sysroot, its home and scratch folders, and its nvidia-smi."""

    def __init__(
        self, root: Path, image: int, gpus: int, tools: list[Path], timings: Timings | None = None
    ) -> None:
        self.system = Sysroot(root)
        self.root = root
        self.image = image  # counts the times that this machine's OS was installed
        self.home = root / "home"
        self.scratch = root / "mnt"
        self._tools = tools
        self._timings = timings or Timings()
        self.booted_at = 0.0
        self._overridden = False
        for folder in (self.home, self.scratch):
            folder.mkdir(parents=True)
        for index in range(gpus):
            device = f"sys/bus/pci/devices/{index + 2:04x}:00:00.0"
            self.system.write(f"{device}/vendor", f"{_NVIDIA_VENDOR}\n")
            self.system.write(f"{device}/class", f"{_3D_CONTROLLER}\n")

    def boot(self, at: float) -> None:
        self.booted_at = at
        self._overridden = False
        self.system.boot()

    def set_report(self, report: str | None) -> None:
        """What `nvidia-smi -q -x` prints. With None there is no such program."""
        if self._overridden:
            return
        if report is None:
            (self.system.bin / "nvidia-smi").unlink(missing_ok=True)
        else:
            self.system.install("nvidia-smi", _NVIDIA_SMI.format(report=self._store_output(report)))

    def set_cuda_users(self, users: int) -> None:
        self.system.write("sys/module/nvidia_uvm/refcnt", f"{users}\n")

    def override_smi(self, output: str | bytes, status: int, delay: float) -> None:
        self._overridden = True
        self.system.install(
            "nvidia-smi", f"sleep {delay}\ncat {self._store_output(output)}\nexit {status}\n"
        )

    def wipe_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def prepare_login(self, user: str) -> dict[str, str]:
        """Bring the uptime up to date, and return a command's whole environment."""
        self.home.mkdir(exist_ok=True)  # an earlier command may have removed it
        self.system.set_uptime(time.time() - self.booted_at)
        return {
            "PATH": os.pathsep.join(map(str, [self.system.bin, *self._tools])),
            "HOME": str(self.home),
            "USER": user,
            "LANG": "C.UTF-8",
            "FLEETWATCH_SYSROOT": str(self.root),
            "FLEETWATCH_LAB_SMI": str(self._timings.smi or ""),
        }

    def _store_output(self, output: str | bytes) -> str:
        return shlex.quote(str(self.system.write("var/nvidia-smi.out", output)))


def tools_path(mirrors: Path) -> list[Path]:
    """The folders of this computer's programs, with any real nvidia-smi left out."""
    folders = []
    for index, folder in enumerate(map(Path, _SYSTEM_PATH)):
        if (folder / "nvidia-smi").exists():
            mirror = mirrors / str(index)
            mirror.mkdir(parents=True)
            for program in folder.iterdir():
                if program.name != "nvidia-smi":
                    (mirror / program.name).symlink_to(program)
            folder = mirror
        folders.append(folder)
    return folders
