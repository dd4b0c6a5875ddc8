"""The processes that a job leaves on real guests."""

from contextlib import suppress
from pathlib import Path


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def pids(lab, name):
    path = lab.sysroot(name) / "home/pids"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []
