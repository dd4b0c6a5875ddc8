"""One card, as nvidia-smi describes it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EccCounts:
    """None means that the card did not say, which is not zero."""

    dram_uncorrectable: int | None = None
    sram_uncorrectable: int | None = None
    dram_corrected: int | None = None
    sram_corrected: int | None = None

    @property
    def uncorrectable(self) -> int | None:
        if self.dram_uncorrectable is None and self.sram_uncorrectable is None:
            return None
        return (self.dram_uncorrectable or 0) + (self.sram_uncorrectable or 0)


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    name: str = ""
    uuid: str = ""
    bus_id: str = ""
    ecc_enabled: bool | None = None  # None: the card has no ECC, or did not say
    volatile: EccCounts = EccCounts()  # since the driver loaded
    lifetime: EccCounts = EccCounts()
    repaired: int = 0  # rows remapped and pages retired for uncorrectable errors
    retired_pages: int = 0  # for any cause
    repair_pending: bool = False
    unit_repair_pending: bool = False  # a spare memory channel or TPC waits to be swapped in
    unrepairable: bool = False
    remap_failed: bool = False
    sram_threshold_exceeded: bool = False
    lost: bool = False
    recovery_action: str = ""  # what the driver asks for, in its own words
    slowdowns: tuple[str, ...] = ()
    licence_fault: str = ""
    fabric_fault: str = ""
    unreadable: str = ""  # the error that stands where a health field should be
    busy: bool | None = None  # a compute process holds it
    utilization: int | None = None  # percent
    persistent: bool | None = None  # persistence mode, without which nvidia-smi can be slow
    virtual: bool = False  # a vGPU, whose UUID belongs to the machine

    @property
    def identity(self) -> str | None:
        """What names the physical card on any machine."""
        return None if self.virtual else self.uuid or None


def short_bus_id(address: str) -> str:
    """One spelling, "0000:19:00", for nvidia-smi's "00000000:19:00.0" and the kernel's forms."""
    parts = re.match(r"([0-9a-f]{4,8}):([0-9a-f]{2})(:[0-9a-f]{2})?", address.lower())
    return f"{int(parts[1], 16):04x}:{parts[2]}{parts[3] or ':00'}" if parts else ""


def recovery_code(action: str) -> str:
    """The finding code for a recovery action, as nvidia-smi or Xid 154 words it."""
    words = set(action.lower().split())
    if not words & {"reset", "reboot"}:
        return "driver.recovery"
    return "driver.needs_drain" if "drain" in words else "driver.needs_reset"
