"""One guest's files, and the environment that points its commands at them."""

import os
import shlex
import shutil
import time
import uuid
from pathlib import Path

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_NVIDIA_VENDOR = "0x10de"
_3D_CONTROLLER = "0x030200"

_DRIVER = """\
case "$*" in
  "-q -x" | "-x -q") cat {report} ;;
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
    def __init__(self, root: Path, image: int, gpus: int, tools: list[Path]) -> None:
        self.root = root
        self.image = image  # counts the times that this machine's OS was installed
        self.home = root / "home"
        self.scratch = root / "mnt"
        self._bin = root / "bin"
        self._tools = tools
        self._booted_at = 0.0
        self._overridden = False
        for folder in (self.home, self.scratch, self._bin):
            folder.mkdir(parents=True)
        for index in range(gpus):
            device = f"sys/bus/pci/devices/{index + 2:04x}:00:00.0"
            self._write(f"{device}/vendor", f"{_NVIDIA_VENDOR}\n")
            self._write(f"{device}/class", f"{_3D_CONTROLLER}\n")

    def boot(self, at: float) -> None:
        self._booted_at = at
        self._overridden = False
        self._write("proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")

    def set_report(self, report: str | None) -> None:
        """What `nvidia-smi -q -x` prints. With None there is no such program."""
        if self._overridden:
            return
        if report is None:
            (self._bin / "nvidia-smi").unlink(missing_ok=True)
        else:
            self._install_smi(_DRIVER.format(report=self._store_output(report)))

    def override_smi(self, output: str | bytes, status: int, delay: float) -> None:
        self._overridden = True
        self._install_smi(f"sleep {delay}\ncat {self._store_output(output)}\nexit {status}\n")

    def wipe_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(exist_ok=True)

    def prepare_login(self, user: str) -> dict[str, str]:
        """Bring the uptime up to date, and return a command's whole environment."""
        self.home.mkdir(exist_ok=True)  # an earlier command may have removed it
        uptime = time.time() - self._booted_at
        self._write("proc/uptime", f"{uptime:.2f} {uptime:.2f}\n")
        return {
            "PATH": os.pathsep.join(map(str, [self._bin, *self._tools])),
            "HOME": str(self.home),
            "USER": user,
            "LANG": "C.UTF-8",
            "FLEETWATCH_SYSROOT": str(self.root),
        }

    def _store_output(self, output: str | bytes) -> str:
        return shlex.quote(str(self._write("var/nvidia-smi.out", output)))

    def _install_smi(self, script: str) -> None:
        self._write("bin/nvidia-smi", f"#!/bin/sh\n{script}", mode=0o755)

    def _write(self, name: str, content: str | bytes, mode: int = 0o644) -> Path:
        # By renaming, because a command may be reading the file.
        path, draft = self.root / name, self.root / ".draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.chmod(mode)
        return draft.replace(path)
