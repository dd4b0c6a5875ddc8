"""One guest's files, and the environment that points its commands at them."""

import os
import shlex
import shutil
import time
from pathlib import Path

from fleetwatch.lab.guests.system import System
from fleetwatch.lab.timings import Timings

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_NVIDIA_VENDOR = "0x10de"
_3D_CONTROLLER = "0x030200"

_DRIVER = """\
case "$*" in
  "-q -x" | "-x -q")
    [ -z "$FLEETWATCH_LAB_SMI" ] || sleep "$FLEETWATCH_LAB_SMI"
    cat {report} ;;
  *) echo "The lab's nvidia-smi only knows -q -x."; exit 2 ;;
esac
"""


def tools_path(mirrors: Path) -> list[Path]:
    """The controller's own programs, less any real nvidia-smi."""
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


class Disk:
    def __init__(
        self, root: Path, image: int, gpus: int, tools: list[Path], timings: Timings | None = None
    ) -> None:
        self.system = System(root)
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
            self.system.install("nvidia-smi", _DRIVER.format(report=self._store_output(report)))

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
