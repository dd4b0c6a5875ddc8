"""What a guest shows of each cause in a trace of faults.

The trace has names, and no logs. So this table is model-labelled: it gives each name the least that
such a fault usually shows. A cause that is not in it shows nothing, and counts against fleetwatch.
"""

import re
from dataclasses import dataclass

from fleetwatch.model.health import Symptom


@dataclass(frozen=True, eq=False)
class Signs:
    """What a guest shows of one cause. In text, {bus} is the faulty card's address."""

    kernel: tuple[str, ...] = ()  # lines, which go through the real parser
    card: str = ""  # XML in the faulty card's part of nvidia-smi's report, which does too
    ecc_errors: int = 0  # uncorrectable, on that card
    is_card_missing: bool = False
    smi_error: tuple[str, int] | None = None  # what it prints in place of a report, and its status
    smi_hangs: bool = False
    symptoms: tuple[Symptom, ...] = ()  # of the probes that read /sys and /proc, given as they are
    is_silent: bool = False  # it offers no SSH
    fails_jobs: bool = False  # its worker goes on taking jobs, and fails them


def _xid(number, text):
    return (f"NVRM: Xid (PCI:{{bus}}): {number}, pid=4242, name=python, {text}",)


def _symptom(code):
    return Signs(symptoms=(Symptom(code, "the trace has such a fault here"),))


_NO_HANDLE = "Unable to determine the device handle for GPU{bus}.0: "
_HOT = (
    "<clocks_event_reasons><clocks_event_reason_hw_thermal_slowdown>Active"
    "</clocks_event_reason_hw_thermal_slowdown></clocks_event_reasons>"
)

# By a pattern for the cause's Desc. The first that matches decides.
SIGNS = {
    "DBE|double.bit": Signs(
        _xid(48, "An uncorrectable double bit error (DBE) has been detected on GPU"),
        ecc_errors=2,
        fails_jobs=True,
    ),
    "GPU lost": Signs(
        _xid(79, "GPU has fallen off the bus."),
        smi_error=(_NO_HANDLE + "GPU is lost.  Reboot the system to recover this GPU", 15),
        fails_jobs=True,
    ),
    "GPU device not found": Signs(is_card_missing=True, fails_jobs=True),
    "GPU device unknown? error": Signs(
        smi_error=(_NO_HANDLE + "Unknown Error", 255), fails_jobs=True
    ),
    # The trace gives no number. This one gets a reboot first, which does not cure hardware.
    "xid": Signs(_xid(119, "Timeout after 6s of waiting for RPC response"), fails_jobs=True),
    "nvidia-smi timeout": Signs(smi_hangs=True),
    "SBE|single.bit": Signs(_xid(92, "High single-bit ECC error rate")),
    "GPU temperature": Signs(card=_HOT),
    "NIC lost": Signs(
        ("mlx5_core 0000:d2:00.0: print_health_info:445: synd 0x8: unrecoverable hardware error",)
    ),
    "link down|optical module|cables": _symptom("host.infiniband_down"),
    "link width": _symptom("pcie.narrow"),
    "link speed": _symptom("network.slow_link"),
    "riser": Signs(
        ("nvidia {bus}.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer",),
        fails_jobs=True,
    ),
    "machine check": Signs(("mce: [Hardware Error]: Machine check events logged",)),
    "FS readonly": Signs(("EXT4-fs (sda1): Remounting filesystem read-only",)),
    "FS error": Signs(("I/O error, dev nvme1n1, sector 2048 op 0x0:(READ) flags 0x0",)),
    "kernel panic|server down|motherboard failed": Signs(is_silent=True),
}
NO_SIGNS = Signs()


def signs_of(fault):
    found = (signs for name, signs in SIGNS.items() if re.search(name, fault.description, re.I))
    return next(found, NO_SIGNS)


def is_visible(fault):
    return signs_of(fault) is not NO_SIGNS


def is_cured_by_reboot(fault):
    """Any other fault belongs to the host, so only a move leaves it behind."""
    return fault.level.lower().startswith("software")
