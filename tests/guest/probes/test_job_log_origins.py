"""Whose line it is, and where it lay."""

import json
from dataclasses import replace

import pytest

from fleetwatch.guest.logs.origins import MachineNames, is_relayed
from fleetwatch.model.machine import Machine, Power
from tests.guest.probes.test_job_logs import JOURNAL

MACHINE = Machine("id", "a10-04", "azure", "id", Power.RUNNING, private_address="10.0.0.4")
ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
RELAYED = [
    f"(train pid=811, ip=10.0.0.5) {ERROR}",
    f"\x1b[36m(RayTrainWorker pid=811, ip=10.0.0.41)\x1b[0m {ERROR}",
    f"[1,13]<stderr>:{ERROR}",
    f"[1,13][alpha:4410]<stderr>: {ERROR}",
    f" 7: {ERROR}",
    f"[7] {ERROR}",
    f"a10-05: {ERROR}",
    f"alpha: {ERROR}",
    f"10.0.0.5: [rank9]: {ERROR}",
    f"gpu[01-03] (3): {ERROR}",
    f"[alpha] {ERROR}",
    f"2026-01-02 03:04:05,678 worker-b.internal: {ERROR}",
    f"Jan  2 03:04:05 alpha python[91]: {ERROR}",
    "ip-10-0-0-5:12:34 [0] NCCL WARN Cuda failure 'uncorrectable ECC error encountered'",
    f"logs/old/run-7.log:1204:{ERROR}",
    f"/var/log/a10-04.log:12:{ERROR}",
    f"slurm-81.out:{ERROR}",
    f"1204:{ERROR}",
    json.dumps({"error": ERROR, "host": "alpha"}),
    json.dumps({"job": 4, "attempt": 2, "last_error": ERROR}),
    f"INFO Retrying tile 88, which failed with {ERROR}",
    f"WARNING tile 88 failed on a10-17 with {ERROR}",
    f"job 4 on gpu-b7 failed: {ERROR}",
    f"Error on host alpha: {ERROR}",
    f"[pod/train-3/main] {ERROR}",
    f"> {ERROR}",
    f"[prterun-alpha-91@1,3] <stderr>: {ERROR}",
    f"Fri Jan  2 03:04:05 2026[1,3]<stderr>:{ERROR}",
    f"INFO:launcher:[3]<stderr>:{ERROR}",
    f"[3]{ERROR}",
    f"P1 3: {ERROR}",
    f"2026-01-02 03:04:05,678 - INFO - gpu-b7: {ERROR}",
    f"2026-01-02 03:04:05 launcher: gpu-b7: {ERROR}",
    f"Jan  2 03:04:05 a10-04 mpirun[91]: [1,3]<stderr>:{ERROR}",
    f"Jan  2 03:04:05 a10-04 pdsh[91]: alpha: {ERROR}",
    f"/var/log/worker/current:{ERROR}",
    f"12:2026-01-02 03:04:05 {ERROR}",
    f"2026-01-02 03:04:05 INFO old/run.log:12:{ERROR}",
    json.dumps({"job": 4, "retryCount": 2, "error": ERROR}),
    json.dumps({"job": 4, "attempts": [{"error": ERROR}]}),
    json.dumps({"job": 4, "history": [{"error": ERROR}]}),
    json.dumps({"host": "a10-04", "previous_error": ERROR}),
    f"job 4 previously failed: {ERROR}",
    f"a10-04: (train pid=811, ip=10.0.0.5) {ERROR}",
]
OWN = [
    ERROR,
    f"[rank3]: {ERROR}",
    f"[default0]:{ERROR}",
    f"(train pid=811) {ERROR}",
    f"(train pid=811, ip=10.0.0.4) {ERROR}",
    f"a10-04: {ERROR}",
    f"A10-04.internal.cloudapp.net: {ERROR}",
    f"3: a10-04:12:34 [0] NCCL WARN {ERROR}",
    f"ip-10-0-0-4: {ERROR}",
    f"2026-01-02 03:04:05,678 ERROR worker: {ERROR}",
    f"12:00:01 [ERROR] job 17 failed: {ERROR}",
    f"2026-01-02 03:04:05 worker: {ERROR}",
    f"2026-01-02 03:04:05 [train.loop] ERROR {ERROR}",
    f"ERROR:root:{ERROR}",
    f"python3[811]: {ERROR}",
    f"1767268800: {ERROR}",
    f"./render: {ERROR}",
    f"Jan  2 03:04:05 a10-04 python[91]: {ERROR}",
    f"step 4 failed on gpu0: {ERROR}",
    f"src/kernel.cu:88: {ERROR}",
    "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered",
    "  what():  CUDA error: uncorrectable ECC error encountered",
    "failed to enqueue memcpy from device to host: CUDA_ERROR_ECC_UNCORRECTABLE; host dst: 0x7f",
    json.dumps({"host": "a10-04", "attempt": 1, "error": ERROR}),
]
SUMMARY = f"""\
Root Cause (first observed failure):
[0]:
  time      : 2026-01-02_03:04:05
  host      : {{}}
  rank      : 9 (local_rank: 1)
  traceback : Traceback (most recent call last):
    File "train.py", line 4, in main
  {ERROR}
============================================================
"""
RAY = f"""\
ray.exceptions.RayTaskError(RuntimeError): ray::step() (pid=811, ip={{}})
  File "train.py", line 4, in step
{ERROR}
"""


@pytest.fixture
def guest(guest):
    guest.record = replace(guest.record, machine=MACHINE)
    guest.keys = {"logs": ["~/logs/*.log", "~/our share/*.log"]}
    guest.append("logs/job.log", "started\n")
    guest.append("our share/job.log", "begun\n")
    guest.probe()
    return guest


def logged(guest, text, name="logs/job.log", **keys):
    guest.append(name, text)
    return [symptom.evidence for symptom in guest.probe(**keys).logged]


@pytest.mark.parametrize("line", RELAYED)
def test_another_machines_line_or_a_quotation_is_relayed(line):
    assert is_relayed(line, MachineNames.of(MACHINE))


@pytest.mark.parametrize("line", OWN)
def test_its_own_line_is_not(line):
    assert not is_relayed(line, MachineNames.of(MACHINE))


def test_real_logs_of_one_machine_are_its_own(captures):
    for file in (captures / "gpu/joblog").iterdir():
        for line in file.read_text().splitlines():
            assert "CUDA" not in line or not is_relayed(line, MachineNames.of(MACHINE)), line


def test_a_static_host_is_known_without_its_user_and_port():
    machine = Machine("id", "me@gpu1.example.org:2222", "static", "id", Power.RUNNING)
    assert not is_relayed(f"gpu1: {ERROR}", MachineNames.of(machine))


def test_an_own_line_says_where_it_lay(guest):
    file = str(guest.root / "logs/job.log")
    assert logged(guest, f"{ERROR}\n") == [
        {"line": ERROR, "count": 1, "local": True, "relayed": False, "file": file}
    ]


@pytest.mark.parametrize(
    "own",
    [ERROR, f"2026-01-02 03:04:05,678 [rank0]: {ERROR}", f"(train pid=811, ip=10.0.0.4) {ERROR}"],
)
def test_a_flood_of_relayed_lines_hides_no_own_one(guest, own):
    others = [line for line in RELAYED if "a10-04" not in line and "Cuda" not in line]
    others += [f"{line} in {'x' * length}" for line in others for length in range(13)]
    first, second = logged(guest, "\n".join([*others * 2, own, ""]))
    assert first["relayed"] is False
    assert first["count"] == 1
    assert first["line"] == own
    assert second["relayed"] is True
    assert second["count"] == 2 * len(others)


@pytest.mark.parametrize(
    "line", [f"alpha: {'=' * 9000} {ERROR}", json.dumps({"e": ERROR + " x" * 900, "host": "alpha"})]
)
def test_a_long_line_is_judged_by_more_than_its_excerpt(guest, line):
    (evidence,) = logged(guest, f"{line}\n")
    assert evidence["relayed"]
    assert "alpha" not in evidence["line"]


@pytest.mark.parametrize("report", [SUMMARY, RAY])
@pytest.mark.parametrize(("host", "relayed"), [("10.0.0.5", True), ("10.0.0.4", False)])
def test_a_report_belongs_to_the_host_in_its_heading(guest, report, host, relayed):
    (evidence,) = logged(guest, report.format(host))
    assert evidence["relayed"] is relayed


def test_a_line_after_another_hosts_summary_is_its_own(guest):
    found = logged(guest, f"{SUMMARY.format('alpha')}{ERROR}\n")
    assert [evidence["relayed"] for evidence in found] == [False, True]


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.blobfuse2", "wekafs", "yet-unknown"])
def test_a_shared_file_is_not_local_and_hides_no_local_one(guest, kind):
    guest.mount("/our share", kind)
    (evidence,) = logged(guest, f"{ERROR}\n", "our share/job.log")
    assert not evidence["local"]

    guest.append("logs/job.log", f"{ERROR}\n")
    (evidence,) = logged(guest, f"{ERROR}\n", "our share/job.log")
    assert evidence["local"]
    assert evidence["file"].endswith("logs/job.log")


def test_a_link_is_followed_to_its_file_system(guest):
    guest.mount(guest.root / "nfs", "nfs")
    guest.append("nfs/real", "linked\n")
    (guest.root / "logs/link.log").symlink_to("../nfs/real")
    guest.probe()
    (evidence,) = logged(guest, f"{ERROR}\n", "nfs/real")
    assert not evidence["local"]


def test_a_pattern_is_told_apart_in_the_same_way(guest):
    pattern = [{"name": "nan", "match": "loss is nan"}]
    own, relayed = logged(guest, "alpha: loss is nan\n" * 3 + "loss is nan\n", pattern=pattern)
    assert own["line"] == "loss is nan"
    assert own["relayed"] is False
    assert own["count"] == 1
    assert relayed["relayed"] is True
    assert relayed["count"] == 3


def test_the_journal_is_local_and_no_file(guest):
    guest.keys = {"log_units": ["worker"]}
    guest.install("journalctl", JOURNAL)
    guest.write("unit", "started\n")
    guest.probe()
    assert logged(guest, f"{ERROR}\n", "unit") == [
        {"line": ERROR, "count": 1, "local": True, "relayed": False}
    ]
