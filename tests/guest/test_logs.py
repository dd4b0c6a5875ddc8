import subprocess

import pytest

from fleetwatch.guest.logs import job_log, kernel_log
from fleetwatch.model.rules import rule_for

XID = "NVRM: Xid (PCI:0000:19:00): {}, pid=1, name=python3, {}".format
ACTION = "GPU recovery action changed from 0x0 (None) to 0x2 ({})".format
OFF_THE_BUS = """[ 18.308145] NVRM: The NVIDIA GPU 0000:B3:00.0
             NVRM: (PCI ID: 10de:26b5) installed in this system has
             NVRM: fallen off the bus and is not responding to commands."""
KERNEL = [
    (XID(48, ""), ["xid.48"]),
    (XID(999, ""), ["xid.999"]),
    ("NVRM: Xid (0000:03:00): 14, Channel 00000001", ["xid.14"]),
    ("NVRM: Xid (PCI:0001:00:00 GPU-I:03 GPU-CI:00): 94, pid=2", ["xid.94"]),
    (XID(13, "NVRM: Xid (PCI:0000:19:00): 79, GPU has fallen off the bus"), ["xid.13"]),
    (XID(79, "") + "\nNVRM: GPU 0000:19:00.0: GPU has fallen off the bus.", ["xid.79"]),
    (XID(154, ACTION("Node Reboot Required")), ["driver.needs_reset"]),
    (XID(154, ACTION("Drain and Reset")), ["driver.needs_drain"]),
    (XID(154, ACTION("GPU Reset Required")) + "\n" + XID(154, ACTION("None")), []),
    (OFF_THE_BUS, ["kernel.off_the_bus"]),
    ("NVRM: GPU 0000:19:00.0: RmInitAdapter failed! (0x26:0x56:1474)", ["kernel.gpu_init_failed"]),
    ("nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48", ["sxid.fatal"]),
    ("nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 12028, Non-fatal, Link 3", ["sxid.nonfatal"]),
    ("EDAC MC0: 1 UE memory read error", ["kernel.memory_uncorrected"]),
    ("EDAC MC0: 1 CE memory read error", ["kernel.memory_corrected"]),
    ("EDAC MC: Ver: 3.0.0\nmce: CPU0: Thermal monitoring enabled", []),
    ("mce: [Hardware Error]: Machine check events logged", ["kernel.machine_check"]),
    ("critical medium error, dev nvme0n1, sector 8", ["kernel.io_error"]),
    ("blk_update_request: I/O error, dev fd0, sector 0", []),
    ("Out of memory: Killed process 7 (EDAC MC0: 1 UE )", ["kernel.oom_kill"]),
    ("NVRM: fallen[7]: segfault at 0", []),
    ('audit: name="/tmp/' + XID(79, '"'), ["kernel.quoted"]),
    ("Mar 04 09:12:44 vm python[7]: kernel: " + XID(79, ""), ["kernel.quoted"]),
    ("2025-03-04 09:12:44 INFO last week kernel: " + XID(79, ""), ["kernel.quoted"]),
    ("user  :warn  : [ 1.000000] " + XID(79, ""), ["kernel.quoted"]),
]
JOB = [
    ("RuntimeError: CUDA error: uncorrectable ECC error encountered", ["job.ecc"]),
    ("NCCL WARN Cuda failure 'uncorrectable ECC error encountered'", ["job.ecc"]),
    ("CUDA error at a.cu:9 code=214(cudaErrorECCUncorrectable)", ["job.ecc"]),
    ('{"error": "CUDA_ERROR_ECC_UNCORRECTABLE"}', ["job.ecc"]),
    ("50%|" * 5000 + "CUDA error: uncorrectable ECC error encountered", ["job.ecc"]),
    ('    if "CUDA error: uncorrectable ECC error encountered" in str(error):', []),
    ("retry_on=['CUDA_ERROR_ECC_UNCORRECTABLE']", []),
    ("self-test: no uncorrectable ECC error encountered", []),
    ("torch.OutOfMemoryError: CUDA out of memory.", ["job.out_of_memory"]),
    ("CUDA error: an illegal memory access was encountered", ["job.illegal_address"]),
    (XID(79, ""), []),
]


@pytest.mark.parametrize(
    ("symptoms", "prefilter", "log", "expected"),
    [(kernel_log.kernel_symptoms, kernel_log.KERNEL_PREFILTER, *case) for case in KERNEL]
    + [(job_log.job_symptoms, job_log.JOB_PREFILTER, *case) for case in JOB],
    ids=lambda value: value[-60:] if isinstance(value, str) else "",
)
def test_what_a_log_means_whole_and_after_the_guests_grep(symptoms, prefilter, log, expected):
    found = symptoms(log.splitlines())
    assert [symptom.code for symptom in found] == expected
    assert all(rule_for(code) for code in expected)
    kept = subprocess.run(["grep", "-E", prefilter], input=log, capture_output=True, text=True)
    assert symptoms(kept.stdout.splitlines()) == found


@pytest.mark.parametrize(
    "prefix",
    [
        "[   12.345678] ",
        "[   12.345678][ T1234] ",
        "<4>[   12.345678] ",
        "4,1234,12345678,-;",
        "[Sun Feb  2 16:24:18 2025] ",
        "[Feb 2 16:24] ",
        "[  +0.000012] ",
        "kern  :warn  : 2025-01-21T04:41:44,283302+00:00 ",
        "kernel: ",
        "Mar  4 09:12:44 vm-1 kernel: [   12.345678] ",
        "/var/log/kern.log:Mar  4 09:12:44 vm-1 kernel: ",
        "2025-03-04T09:12:44.123456+00:00 vm-1 kernel: ",
        "Tue 2025-03-04 09:12:44 UTC vm-1 kernel: ",
        "1741079564.123456 vm-1 kernel: ",
        "[   12.345678] vm-1 kernel: ",
    ],
)
def test_every_way_to_print_the_kernels_log(prefix):
    assert [symptom.code for symptom in kernel_log.kernel_symptoms([prefix + XID(79, "")])] == [
        "xid.79"
    ]


def test_one_symptom_for_each_code_and_gpu():
    found = kernel_log.kernel_symptoms([XID(48, ""), XID(48, ""), *OFF_THE_BUS.splitlines()])
    assert [(symptom.evidence["bus_id"], symptom.evidence["count"]) for symptom in found] == [
        ("0000:19:00", 2),
        ("0000:b3:00", 1),
    ]


def test_a_flood_of_mild_codes_is_bounded_and_hides_no_grave_one():
    found = kernel_log.kernel_symptoms(
        [*(XID(number, "") for number in range(1000, 9000)), XID(79, "")]
    )
    assert len(found) < 200
    assert found[-1].code == "xid.79"
