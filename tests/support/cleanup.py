"""However a test run ends, its processes and temporary files go with it.

The run marks itself, and every process that it starts inherits the mark. A watchdog outside the run
waits for pytest to end, even by SIGKILL, and then ends whatever has the mark.

The mark is a huge random limit on resident memory, which Linux does not enforce. An environment
variable would not do: sshd and the lab's guests drop it, and PostgreSQL overwrites it.
"""

import os
import resource
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_GRACE = 2  # seconds between SIGTERM and SIGKILL


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # an xdist worker, which has inherited all this
        return
    folder = Path(tempfile.mkdtemp(prefix="fw-tests-"))
    folder.chmod(0o711)  # PostgreSQL may run as another user
    mark = (1 << 62) + secrets.randbits(61)
    watchdog = subprocess.Popen(
        [sys.executable, "-I", __file__, str(mark), str(os.getpid()), folder],
        stdin=subprocess.PIPE,
        start_new_session=True,  # out of reach of a signal to pytest's process group
    )
    config.add_cleanup(watchdog.communicate)
    resource.setrlimit(resource.RLIMIT_RSS, (mark, resource.RLIM_INFINITY))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    config.option.basetemp = config.option.basetemp or folder / "t"  # short, for sockets' paths


def _marked(mark):
    """The ids of the live ones."""
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_marked = str(mark) in (folder / "limits").read_text().split()
            if is_marked and b") Z " not in (folder / "stat").read_bytes():
                found.add(int(folder.name))
    return found


def _watch(mark, pytest_id, folder):
    # Drop the mark of any run that started this one, whose watchdog would end this watchdog.
    resource.setrlimit(resource.RLIMIT_RSS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    sys.stdin.read()  # returns when pytest closes the pipe, or dies
    deadline, asked = time.monotonic() + _GRACE, set()
    while left := _marked(mark) - {pytest_id}:
        if time.monotonic() < deadline:
            _send(signal.SIGTERM, left - asked)
            asked |= left
        else:
            _send(signal.SIGKILL, left)
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


def _send(number, ids):
    for pid in ids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
