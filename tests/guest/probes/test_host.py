import os

import pytest

MOUNTS = r"""25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
26 25 7:0 / /snap/core ro - squashfs /dev/loop0 ro
27 25 0:9 / /sys/firmware/efi/efivars rw - efivarfs efivarfs rw
28 25 8:2 / /my\040scratch rw - xfs /dev/sdb1 rw
29 25 8:3 / /models ro - ext4 /dev/sdc1 ro
30 25 0:50 / /data rw - nfs4 server:/data rw
"""
FULL = """shift; echo "$@" >measured; for path; do echo "/dev/a 100 95 5 95% $path"; done"""


def test_only_local_writable_file_systems_can_be_full(guest):
    guest.write("proc/self/mountinfo", MOUNTS)
    guest.install("df", FULL)
    found = [(symptom.code, symptom.evidence["path"]) for symptom in guest.probe().symptoms]
    kinds, paths = ("host.disk_full", "host.inodes_full"), ("/", "/my scratch")
    assert found == [(code, path) for code in kinds for path in paths]
    assert guest.codes(disk_percent=96) == []


@pytest.mark.parametrize("options", ["ro,errors=remount-ro", "rw,emergency_ro"])
def test_a_file_system_that_the_kernel_made_read_only_is_told(guest, options):
    guest.write("proc/self/mountinfo", f"25 1 8:1 / / rw - ext4 /dev/sda1 {options}\n")
    assert guest.codes() == ["host.read_only"]


def test_a_required_mount_must_be_more_than_a_folder(guest):
    guest.write("proc/self/mountinfo", MOUNTS)
    guest.write("data/a", "")
    guest.write("empty/a", "")
    (symptom,) = guest.probe(mounts=["/data/", "/empty"]).symptoms
    assert symptom.message == "/empty is not mounted"


def test_low_memory_and_a_failed_unit_are_told(guest):
    guest.write("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 5 kB\nMemAvailable: 10 kB\n")
    guest.install("systemctl", "echo active; echo failed; exit 3")
    memory, unit = guest.probe(units=["a", "b"]).symptoms
    assert (memory.code, unit.message) == ("host.memory_low", "the unit b is failed")


def test_an_infiniband_port_that_is_down_is_told_unless_it_is_spare(guest):
    ports = [("InfiniBand", "4: ACTIVE"), ("InfiniBand", "1: DOWN"), ("Ethernet", "1: DOWN")]
    for card, (layer, state) in enumerate(ports):
        for name, text in {"link_layer": layer, "state": state, "phys_state": "2: Polling"}.items():
            guest.write(f"sys/class/infiniband/mlx5_{card}/ports/1/{name}", f"{text}\n")
    assert [symptom.message for symptom in guest.probe().symptoms] == [
        "InfiniBand port mlx5_1:1 is DOWN"
    ]
    assert guest.codes(infiniband_ports=1) == []
    assert guest.codes(infiniband_ports=2) == ["host.infiniband_down"]


def test_a_heartbeat_may_be_stale_only_after_a_boot(guest):
    guest.keys = {"heartbeat": "beat"}
    assert guest.codes() == ["heartbeat.stale"]
    beat = guest.write("beat", "")
    assert guest.codes() == []
    os.utime(beat, (1e9, 1e9))
    assert guest.codes() == ["heartbeat.stale"]
    guest.set_uptime(400)
    assert guest.codes() == []


def test_one_run_of_gnu_df_gives_space_and_inodes(guest):
    table = "Use% IUse% Mounted on\n 95%    3% /\n 10%     - /btrfs\n  1%  100% /my scratch\n"
    guest.install("df", f"echo >>calls; printf %s '{table}'")
    found = [(symptom.code, symptom.evidence["path"]) for symptom in guest.probe().symptoms]
    assert found == [("host.disk_full", "/"), ("host.inodes_full", "/my scratch")]
    assert guest.calls("calls") == 1


def test_the_shells_own_df_is_understood(guest):
    (guest.bin / "df").unlink()
    found = {symptom.code for symptom in guest.probe(disk_percent=1).symptoms}
    assert "host.disk_full" in found
