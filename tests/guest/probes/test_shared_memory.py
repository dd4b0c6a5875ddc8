"""logind is played by its files. The keeper is a real process."""

import shutil

import pytest

from tests.support.processes import processes_with
from tests.support.waiting import until

RISK = ["host.remove_ipc"]


def keepers(guest):
    return [
        name
        for name, _ in processes_with(f"FLEETWATCH_SYSROOT={guest.root}")
        if name.startswith("fw")
    ]


@pytest.fixture
async def guest(guest):
    guest.share_memory()
    guest.env["USER"] = "ubuntu"
    guest.install("sleep", f"exec {shutil.which('sleep')} 0.1")
    yield guest
    shutil.rmtree(guest.root / "proc/77", ignore_errors=True)
    await until(lambda: not keepers(guest))


async def test_one_process_keeps_our_session_for_as_long_as_the_job_runs(guest):
    (symptom,) = guest.probe().symptoms
    assert "sudo loginctl enable-linger ubuntu" in symptom.message
    await until(lambda: keepers(guest))
    guest.write("proc/77/maps", "")  # between two epochs
    assert guest.codes() == RISK
    await until(lambda: len(keepers(guest)) == 1)

    shutil.rmtree(guest.root / "proc/77")
    await until(lambda: not keepers(guest))
    assert guest.codes() == []


async def test_a_container_that_shares_the_hosts_memory_is_at_risk(guest):
    guest.write("dev/shm/torch", "")
    (guest.root / "proc/77/root").symlink_to(guest.root)
    assert guest.codes() == RISK


async def test_lingering_ends_the_warning_and_the_process(guest):
    assert guest.codes() == RISK
    guest.write("var/lib/systemd/linger/ubuntu", "")
    assert guest.codes() == []
    await until(lambda: not keepers(guest))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("proc/77/cgroup", "0::/user.slice/user-1000.slice/session-3.scope\n"),
        ("proc/77/maps", "7f00-7f01 r-xp 0 08:01 5    /usr/bin/python3\n"),
        ("proc/77/root/dev/shm/in_a_container", ""),
        ("proc/self/cgroup", "0::/system.slice/ssh.service\n"),
        ("etc/systemd/logind.conf", "[Login]\n#RemoveIPC=no\n"),
        ("etc/systemd/logind.conf.d/ipc.conf", "[Login]\nRemoveIPC=false"),
        ("bin/loginctl", "#!/bin/sh\necho RemoveIPC=no\n"),
        ("bin/id", "#!/bin/sh\necho 998\n"),
    ],
)
async def test_without_any_one_condition_there_is_no_risk(guest, name, content):
    guest.write(name, content, mode=0o755)
    assert guest.codes() == []
    assert not keepers(guest)


async def test_the_last_drop_in_by_name_decides(guest):
    guest.write("etc/systemd/logind.conf.d/10-a.conf", "RemoveIPC=no\n")
    guest.write("usr/lib/systemd/logind.conf.d/20-b.conf", "RemoveIPC=yes\n")
    assert guest.codes() == RISK
