"""Running as another user than usual: as root, through sudo, or where sudo is forbidden."""

import os
import pwd
import re
import stat
from contextlib import suppress
from pathlib import Path

from fleetwatch.util.shipped import shipped

_SUDO = re.compile(r"(?<![\w.-])(sudo|doas|pkexec)(?![\w./-])")


def give_to_folder_owner(path: Path) -> None:
    """Give a file of root's to the owner of its folder, so that a service can still use it."""
    if os.geteuid() != 0:
        return
    with suppress(OSError):  # some file systems have no owners
        file, folder = path.lstat(), path.parent.stat()
        is_plain = stat.S_ISDIR(file.st_mode) or (stat.S_ISREG(file.st_mode) and file.st_nlink == 1)
        if is_plain and file.st_uid == 0 != folder.st_uid:
            os.lchown(path, folder.st_uid, folder.st_gid)


def use_own_home() -> None:
    """`sudo -E -u USER` keeps the caller's HOME, in which SSH and the SDKs may read nothing."""
    home = os.environ.get("HOME", "")
    if "SUDO_USER" in os.environ and os.geteuid() != 0 and not os.access(home, os.W_OK):
        with suppress(KeyError):
            os.environ["HOME"] = pwd.getpwuid(os.geteuid()).pw_dir


def mentions_sudo(text: str) -> bool:
    return bool(_SUDO.search(text))


def is_sudo_forbidden() -> bool:
    with suppress(OSError):
        return "NoNewPrivs:\t1" in Path("/proc/self/status").read_text(errors="replace")
    return False


def sudo_note(status: int | None, command: str, output: str) -> str:
    """Words to follow "exited 1", if a command may have failed because sudo is forbidden."""
    if not (status and mentions_sudo(f"{command}\n{output}") and is_sudo_forbidden()):
        return ""
    return (
        " (the service's sandbox forbids sudo on this host; "
        f"to allow it, see {shipped('systemd/allow-sudo.conf')})"
    )
