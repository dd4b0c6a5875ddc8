"""Log lines about NVLink, adapters, PCIe, disks, AMD and Neuron, and what each calls for."""

import subprocess

import pytest

from fleetwatch.guest.logs import job_log, kernel_log
from tests.support.smi import inspected

XID = "NVRM: Xid (PCI:0000:19:00): {}, pid=1, name=python3, {}".format
NVLINK5 = "RLW_REMAP {} XC0 i0 Link 00 (0x00000004 0x00000040)".format
LINK = "NVLink: fatal error detected on link 9({}, 0x0, {}, 0x0, 0x0, 0x0, 0x0)".format
CLEARED = XID(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")
RESET = "NVRM: nvCheckOkFailedNoLog: Check failed: Reset required [NV_ERR_RESET_REQUIRED]"
MLX5, AMD = "mlx5_core 0000:d2:00.0: ", "amdgpu 0000:0c:00.0: amdgpu: "
HUNG = MLX5 + "poll_health:825:(pid 0): device's health compromised - reached miss count"
DROP = "mlx5_core 0000:d2:00.{0} eth{0}: Link down\n".format
AER = "pcieport 0000:40:01.1: AER: Uncorrectable ({}) error message received from 0000:41:00.0\n"
UNRECOVERED = "{} 0000:41:00.0: AER: can't recover (no error_detected callback)".format
NEURON = "NEURON_HW_ERR={} instance-id=i-0a nd-id=0 serial-num=19fc action={}".format

KERNEL = [
    (XID(109, "errorString CTX SWITCH TIMEOUT"), "reboot xid.109"),
    (XID(145, NVLINK5("Fatal")), "reboot xid.145"),
    (XID(145, NVLINK5("Nonfatal")), "warn xid.145"),
    (XID(150, "MSE_WATCHDOG Fatal"), "reboot xid.150"),
    (XID(150, "name=x, A Fatal, MSE_DEGRADED"), "warn xid.150"),
    ("audit: NVRM: GPU 0000:19:00.0: GPU has fallen off the bus.", "warn kernel.quoted"),
    ("audit: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 3", "warn kernel.quoted"),
    (XID(145, "name=x Fatal , " + NVLINK5("Nonfatal")), "warn xid.145"),
    (f"{XID(145, NVLINK5('Nonfatal'))}\n" * 30 + XID(145, NVLINK5("Fatal")), "reboot xid.145"),
    (XID(74, LINK("0x40800001", "0x0")), "warn xid.74"),
    (XID(74, LINK("0x11", "0x0")), "move xid.74"),
    (XID(74, LINK("0x1", "0x4")), "move xid.74"),
    (XID(74, LINK("0x0", "0x0")), "move xid.74"),
    (f"{XID(74, LINK('0x1', '0x0'))}\n" * 30 + XID(74, LINK("0x10", "0x0")), "move xid.74"),
    (XID(45, "Ch 00000002 caused by previous Xid 79"), "move xid.79"),
    (XID(45, "Ch 00000002 caused by previous Xid 74"), "warn xid.74"),
    (XID(45, "Ch 00000002 caused by previous Xid 31"), "healthy xid.45"),
    (f"{XID(45, 'Ch 01')}\n" * 30 + XID(45, "Ch 02 caused by previous Xid 62"), "reboot xid.62"),
    (RESET, "reboot driver.needs_reset"),
    (f"{RESET}\n{XID(149, NVLINK5('Fatal'))}\n{CLEARED}", ""),
    (
        MLX5 + "print_health_info: synd 0x8: unrecoverable hardware error",
        "move network.adapter_failed",
    ),
    (HUNG, "reboot network.adapter_hung"),
    (f"{HUNG}\n{MLX5}mlx5_health_try_recover:356:(pid 9): health recovery succeeded", ""),
    (
        MLX5 + "ENABLE_HCA(0x104) timeout. Will cause a leak of a command",
        "warn network.adapter_error",
    ),
    (MLX5 + "Port module event: module 1, Cable unplugged", ""),
    (DROP(0) * 2 + DROP(1) * 2, ""),
    ("".join(map(DROP, range(8))) + DROP(0) * 2, "warn network.link_flap"),
    (AER.format("Fatal") + UNRECOVERED("nvidia"), "move pcie.gpu_fatal"),
    (AER.format("Non-Fatal") + UNRECOVERED("nvidia"), "warn pcie.error"),
    (AER.format("Fatal") + UNRECOVERED("xhci_hcd"), "warn pcie.error"),
    ("nvidia 0000:41:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), t", "move pcie.gpu_fatal"),
    ("nvidia 0000:41:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer", ""),
    ("nvme nvme4: Disabling device after reset failure: -19", "warn kernel.disk_failed"),
    ("md/raid1:md0: Disk failure on sdb1, disabling device.", "warn kernel.array_failed"),
    ("XFS (md0): Filesystem has been shut down due to log error", "warn kernel.file_system_down"),
    ("EXT4-fs (sda1): Remounting filesystem read-only", "warn kernel.file_system_down"),
    ("EXT4-fs (sda1): recovery complete\nNMI watchdog: Enabled.", ""),
    ("watchdog: BUG: soft lockup - CPU#0 stuck for 27s! [a:1]", "warn kernel.lockup"),
    ("rcu: INFO: rcu_sched self-detected stall on CPU", "warn kernel.lockup"),
    ("BUG: kernel NULL pointer dereference, address: 00000000", "warn kernel.oops"),
    ("general protection fault, probably for address 0x1: 0000 [#1] SMP", "warn kernel.oops"),
    ("traps: python[7] general protection fault ip:7f sp:7f error:0", ""),
    ("CPU3: Package temperature above threshold, cpu clock throttled", "warn kernel.overheated"),
    (AMD + "{2}socket: 1, die: 0, 3 new uncorrectable hardware errors", "move amd.uncorrectable"),
    (AMD + "socket: 1, die: 0, 0 uncorrectable hardware errors detected in total", ""),
    (
        "".join(f"{AMD}{n // 30} uncorrectable hardware errors in umc\n" for n in range(31)),
        "move amd.uncorrectable",
    ),
    (AMD + "12 correctable hardware errors detected in umc block", "healthy amd.corrected"),
    (AMD + "1 new deferred hardware errors detected in umc block", "warn amd.deferred"),
    (f"{AMD}GPU reset begin!\n{AMD}GPU reset(1) failed", "reboot amd.reset_failed"),
    (
        f"{AMD}GPU reset begin!\n{AMD}GPU reset(1) failed\n{AMD}GPU reset(2) succeeded!",
        "warn amd.reset",
    ),
    (NEURON("HBM_UNCORRECTABLE_ERROR", "TERMINATE_INSTANCE"), "move neuron.uncorrectable"),
    (
        "neuron:ncdev_printk: " + NEURON("DMA_ERROR", "TERMINATE_INSTANCE"),
        "move neuron.uncorrectable",
    ),
    (NEURON("HBM_UNCORRECTABLE_ERROR", "REBOOT_INSTANCE"), "reboot neuron.needs_reset"),
    ("NEURON_HW_ERR=DMA_ERROR", "warn neuron.error"),
    ('audit: name="/tmp/' + NEURON("NC_UNCORRECTABLE_ERROR", '"'), "warn kernel.quoted"),
    ("neuron[7]: segfault in NEURON_HW_ERR=NC_UNCORRECTABLE_ERROR", "warn kernel.quoted"),
]
JOB = [
    ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL", "job.nccl_timeout"),
    ("NCCL WARN NET/IB : mlx5_0:1 Got non-fatal async event: port error(10)", "job.network"),
    ("NCCL WARN NET/IB: Got completion from peer 192.0.2.1<5> with status=12", "job.network"),
    ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware", "job.contained"),
]


def worst(findings):
    return f"{findings[0].verdict} {findings[0].code}" if findings else ""


def stamped(log):
    return "".join(f"[ 900.{at:06}] {line}\n" for at, line in enumerate(log.splitlines()))


@pytest.mark.parametrize(("log", "expected"), KERNEL, ids=lambda value: value[-50:])
def test_what_a_kernel_line_calls_for(log, expected):
    assert worst(inspected(stamped(log))) == expected


def test_the_tripwire_fires_on_every_line_with_a_finding():
    lines = "".join(f"{log.splitlines()[-1]}\n" for log, expected in KERNEL if expected)
    grep = ["grep", "-vE", kernel_log.URGENT_PREFILTER]
    assert subprocess.run(grep, input=lines, capture_output=True, text=True).stdout == ""


@pytest.mark.parametrize(("line", "code"), JOB)
def test_a_jobs_network_errors_only_warn(line, code):
    grep = ["grep", "-E", job_log.JOB_PREFILTER]
    kept = subprocess.run(grep, input=line, capture_output=True, text=True).stdout
    assert worst(inspected(kept)) == f"warn {code}"
