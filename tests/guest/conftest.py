import shutil
import subprocess

import pytest

from tests.guest.probes.guest import Guest

SHELLS = [shell for shell in ("dash", "bash", "busybox") if shutil.which(shell)]


@pytest.fixture(scope="session", params=SHELLS)
def tools(request, tmp_path_factory):
    """A PATH on which `sh` is that shell. BusyBox brings all its own tools too."""
    folder, program = tmp_path_factory.mktemp("tools"), shutil.which(request.param)
    if request.param != "busybox":
        (folder / "sh").symlink_to(program)
        return f"{folder}:/usr/bin:/bin"
    for name in subprocess.check_output([program, "--list"], text=True).split():
        (folder / name).symlink_to(program)
    return str(folder)


@pytest.fixture
def guest(tools, tmp_path):
    guest = Guest(tmp_path / "a guest", tools)
    yield guest
    guest.release()
