"""One card, as nvidia-smi describes it."""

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
    repair_pending: bool = False
    remap_failed: bool = False
    sram_threshold_exceeded: bool = False
    lost: bool = False
    unreadable: str = ""  # the error that stands where a health field should be
    busy: bool | None = None
    virtual: bool = False  # a vGPU, whose UUID belongs to the machine

    @property
    def identity(self) -> str | None:
        """What names the physical card on any machine."""
        return None if self.virtual else self.uuid or None
