"""The kernel's messages about everything but NVIDIA's driver, which `logs.KernelLog` reads itself.

A pattern is matched from the start of a message, and the first that matches decides.
"""

import re
from typing import NamedTuple

BUS = r"(?P<bus>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2})?)"
_DEVICE = rf"{BUS}\.[0-7]"
_GPU_DRIVER = "(?:nvidia|amdgpu|neuron(?:-driver)?)"


class Fault(NamedTuple):
    """One kind of message."""

    code: str
    seen: str  # completes "the kernel logged ..."
    keywords: tuple[str, ...]  # each such message has one; none has a character special to grep
    pattern: str  # may have the groups `bus` and `port`, which say what the fault is about


_MLX5 = rf"mlx5_core(?: {_DEVICE})?(?: (?P<port>[\w.-]{{1,20}}))?: "
_AMD = (
    rf"amdgpu(?: {_DEVICE})?: (?:amdgpu: )?(?:\[drm\] )?(?:\{{\d+\}} ?)?"
    r"(?:socket: \d+,? (?:die: \d+,? )?)?"
)
_AMD_COUNT = _AMD + r"[1-9]\d* (?:new )?"
# The runtime writes this through the driver, which may put its name and the time first.
_NEURON = r"(?:neuron[\w-]{0,20}: ?(?:\w{1,40}: )?)?(?:\[?\d[\w:.+ -]{7,40}\]?:? )?NEURON_HW_ERR="
_FATAL = r"Uncorrect(?:ed|able) \(Fatal\)"

_ACCELERATORS = (
    Fault(
        "amd.uncorrectable",
        "an uncorrectable error in an AMD GPU",
        ("correctable hardware error",),
        _AMD + r"(?:[1-9]\d* (?:new )?)?uncorrectable hardware error",
    ),
    Fault(
        "amd.deferred",
        "bad memory in an AMD GPU that no job has read",
        ("deferred hardware error",),
        _AMD_COUNT + "deferred hardware errors",
    ),
    Fault(
        "amd.corrected",
        "a corrected error in an AMD GPU",
        ("correctable hardware error",),
        _AMD_COUNT + "correctable hardware errors",
    ),
    Fault(
        "amd.reset_failed",
        "a failed reset of an AMD GPU",
        ("GPU reset", "GPU Recovery Failed"),
        _AMD + r"(?:GPU reset\(\d+\) failed|GPU Recovery Failed)",
    ),
    Fault("amd.reset", "a reset of an AMD GPU", ("GPU reset",), _AMD + "GPU reset begin"),
    Fault(
        "neuron.needs_reset",
        "an error in a Neuron device that a reset repairs",
        ("NEURON_HW_ERR=",),
        _NEURON + r"(?:REPAIRABLE_|.{0,400} action=(?:REBOOT|RELOAD))",
    ),
    Fault(
        "neuron.uncorrectable",
        "an uncorrectable error in a Neuron device",
        ("NEURON_HW_ERR=",),
        _NEURON + r"(?:\w{0,40}UNCORRECTABLE|.{0,400} action=TERMINATE)",
    ),
    Fault("neuron.error", "an error in a Neuron device", ("NEURON_HW_ERR=",), _NEURON),
)

_PCIE = (
    Fault(
        "pcie.gpu_fatal",
        "a fatal PCIe error on a GPU",
        ("severity=Uncorrect",),
        rf"{_GPU_DRIVER} {_DEVICE}: (?:AER: )?PCIe Bus Error: severity={_FATAL}",
    ),
    Fault(
        "pcie.error",
        "an uncorrected PCIe error",
        ("severity=Uncorrect", "AER: Uncorrect", "AER: Multiple Unc", " recover", "DPC: contain"),
        r"[\w-]{1,30} [0-9a-f:.]{12,16}: (?:(?:AER: )?PCIe Bus Error: severity=Uncorrect"
        r"|AER: (?:(?:Multiple )?Uncorrect|can't recover|[Dd]evice recovery failed)"
        r"|DPC: containment event)",
    ),
)

_NETWORK = (
    Fault(
        "network.adapter_failed",
        "an unrecoverable hardware error in a network adapter",
        ("unrecoverable hardware error",),
        _MLX5 + r".{0,80}unrecoverable hardware error",
    ),
    Fault(
        "network.adapter_hung",
        "that a network adapter's firmware has stopped",
        ("health compromised", " recover"),
        _MLX5 + r".{0,80}(?:health compromised|health recovery (?:failed|flow aborted))",
    ),
    Fault(
        "network.adapter_error",
        "an error in a network adapter or its cable",
        (
            "leak of a command",
            "Fatal error",
            "firmware internal error",
            "X timeout",
            "Cable error",
            "High temperature",
            "NETDEV WATCHDOG",
        ),
        # A sound machine logs "insufficient power", and "Cable unplugged" for a spare port.
        rf"{_MLX5}.{{0,120}}(?:leak of a command|Fatal error \d|firmware internal error"
        r"|[TR]X timeout|Cable error|High temperature)"
        r"|(?:\w{1,20} [0-9a-f:.]{12,16} [\w.-]{1,20}: )?NETDEV WATCHDOG: ",
    ),
    Fault(
        "network.link_flap",
        "that a network link keeps dropping",
        ("Link DOWN", "Link down", "Link is Down"),
        rf"\w{{1,20}} {_DEVICE}:? (?P<port>[\w.-]{{1,20}}): "
        r"(?:Port: \d+ Link DOWN|Link down|NIC Link is Down)",
    ),
)

_STORAGE = (
    Fault(
        "kernel.disk_failed",
        "that it gave up on an NVMe disk",
        ("Disabling device", "Removing after", "no available path", "controller is down"),
        r"nvme nvme\d+: (?:Disabling device after|Removing after probe fail|controller is down)"
        r"|block nvme\w+: no available path",
    ),
    Fault(
        "kernel.array_failed",
        "a failed disk in a RAID array",
        ("Disk failure on", "Cannot continue operation"),
        r"(?:md/)?raid[\w:]{1,40}: (?:Disk failure on|Cannot continue operation)",
    ),
    Fault(
        "kernel.file_system_down",
        "that a file system has shut down, or become read-only",
        ("filesystem read-only", "hutting down filesystem", "shut down", "forced readonly"),
        r"EXT\d-fs \([\w-]+\): (?:error: )?[Rr]emounting filesystem read-only"
        r"|XFS \([\w-]+\): .{0,200}(?:[Ss]hutting down filesystem|has been shut down)"
        r"|BTRFS \w+ \(device [^()]{1,40}\): forced readonly",
    ),
    Fault(
        "kernel.io_error",
        "a disk or file system error",
        (" error, dev ", "I/O error", "-fs error", "reset controller", "orruption detected"),
        # Cloud images probe a floppy and an empty DVD drive in every boot.
        r"(?:(?:\w+_request|print_req_error): )?(?:I/O|critical \w+) error, dev (?!fd|sr|loop)"
        r"|Buffer I/O error on dev(?:ice)? (?!fd|sr|loop)"
        r"|EXT\d-fs (?:error|\([\w-]+\): I/O error)"
        r"|XFS \([\w-]+\): (?:\w+ )?(?:I/O error|[Cc]orruption detected)"
        r"|nvme nvme\d+: I/O .{0,80}timeout, reset controller",
    ),
    Fault(
        "kernel.nfs_timeout",
        "that an NFS server did not answer",
        ("nfs: server ",),
        r"nfs: server \S{1,255} not responding",
    ),
)

_HOST = (
    Fault(
        "kernel.memory_uncorrected",
        "an uncorrected error in host memory",
        ("mce: ", "Memory failure: ", "EDAC "),
        r"mce: Uncorrected hardware memory error|Memory failure: 0x|EDAC \w+: \d+ UE ",
    ),
    Fault(
        "kernel.memory_corrected",
        "a corrected error in host memory",
        ("EDAC ",),
        r"EDAC \w+: \d+ CE ",
    ),
    Fault(
        "kernel.machine_check",
        "a machine check",
        ("Hardware Error",),
        r"(?:mce: |\{\d+\})?\[Hardware Error\]",
    ),
    Fault(
        "kernel.overheated",
        "that a CPU is too hot",
        ("above threshold",),
        r"(?:mce: )?CPU\d+: (?:Core|Package) temperature (?:is )?above threshold",
    ),
    Fault(
        "kernel.lockup",
        "a CPU or a task that was stuck",
        ("soft lockup", "hard LOCKUP", "detected stall", "blocked for more than"),
        r"(?:(?:NMI )?watchdog: )?(?:BUG: soft lockup|(?:CPU\d+: )?Watchdog detected hard LOCKUP)"
        r"|(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall"
        r"|INFO: task .{1,40}:\d+ blocked for more than",
    ),
    Fault(
        "kernel.oops",
        "an oops or a panic",
        (
            "BUG: ",
            "BUG at ",
            "Oops",
            "Kernel panic",
            "Unable to handle kernel",
            "divide error: ",
            "invalid opcode: ",
            "general protection fault",
        ),
        r"BUG: (?:unable to handle|kernel NULL pointer)|kernel BUG at |Kernel panic - not syncing"
        r"|Unable to handle kernel |(?:Internal error: )?Oops(?::| -) "
        r"|(?:divide error|invalid opcode|general protection fault)[^\[]{0,80}: \w{4} \[#1\]",
    ),
    Fault(
        "kernel.oom_kill",
        "that it killed a process for lack of memory",
        ("ut of memory: Kill",),
        r"(?:Memory cgroup o|O)ut of memory: Kill",
    ),
)

FAULTS = (*_ACCELERATORS, *_PCIE, *_NETWORK, *_STORAGE, *_HOST)

# These need the lines before them, so `KernelLog` reads them.
GPU_UNRECOVERED = rf"{_GPU_DRIVER} {_DEVICE}: AER: can't recover"
# An adapter logs its firmware's version when its driver starts it anew.
RECOVERED = (
    rf"(?:mlx5_core|amdgpu) {_DEVICE}: "
    r".{0,80}(?:health recovery succeeded|firmware version: |GPU reset\(\d+\) succeeded)"
)
_RECOVERY_KEYWORDS = (" recover", "firmware version: ", "GPU reset")

KEYWORDS = tuple(
    dict.fromkeys((*(word for fault in FAULTS for word in fault.keywords), *_RECOVERY_KEYWORDS))
)


def candidates(text: str) -> list[Fault]:
    """The faults that have a keyword in this text. Only their patterns need be compiled."""
    return [fault for fault in FAULTS if any(word in text for word in fault.keywords)]


def match(message: str) -> tuple[Fault, re.Match[str]] | None:
    for fault in candidates(message):
        if found := re.match(fault.pattern, message):
            return fault, found
    return None
