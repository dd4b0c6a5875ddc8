"""Read one card's memory health."""

from collections.abc import Iterator

from fleetwatch.model.gpu import Gpu
from fleetwatch.model.health import Symptom
from fleetwatch.model.text import count
from fleetwatch.policy import gpu_state

# The limits of Azure's own node health checks.
_MANY_CORRECTED_DRAM = 20_000_000
_MANY_CORRECTED_SRAM = 10_000
_FULL_RETIREMENT_TABLE = 62


def symptoms(gpu: Gpu, errors_at_first: int | None, no_excuse: str | None) -> Iterator[Symptom]:
    """`no_excuse` says why, if old errors convict even though the card has repaired them."""
    evidence = {
        "gpu": gpu.index,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "bus_id": gpu.bus_id,
        "volatile_uncorrectable": gpu.volatile.uncorrectable,
        "lifetime_uncorrectable": gpu.lifetime.uncorrectable,
    }
    label = f"GPU {gpu.index} ({gpu.name})" if gpu.name else f"GPU {gpu.index}"
    memory = (*_uncorrectable(gpu, errors_at_first, no_excuse), *_condition(gpu))
    for code, seen in (*memory, *gpu_state.conditions(gpu)):
        yield Symptom(code, f"{label} {seen}", evidence)


def _uncorrectable(
    gpu: Gpu, at_first: int | None, no_excuse: str | None
) -> Iterator[tuple[str, str]]:
    lifetime = gpu.lifetime.uncorrectable or 0
    errors = count(gpu.volatile.uncorrectable or lifetime, "uncorrectable ECC error")
    if gpu.volatile.uncorrectable:
        yield "ecc.uncorrectable", f"has had {errors} in this boot"
    elif not lifetime:
        return
    elif at_first is not None and lifetime > at_first:
        yield "ecc.grew", f"has {errors} in its lifetime, up from {at_first} when first seen"
    elif gpu.lifetime.sram_uncorrectable:
        yield "ecc.unrepaired", f"has {errors} in its lifetime, and SRAM cannot be repaired"
    elif not (gpu.repaired or gpu.repair_pending):
        yield "ecc.unrepaired", f"has {errors} in its lifetime and shows no repair"
    elif no_excuse:
        yield "ecc.unrepaired", f"has {errors} in its lifetime, and {no_excuse}"
    elif not gpu.repair_pending:
        yield "ecc.repaired", f"has {errors} in its lifetime, and has repaired that memory"


def _condition(gpu: Gpu) -> Iterator[tuple[str, str]]:
    if gpu.lost:
        yield "gpu.lost", "has fallen off the bus"
    elif gpu.unreadable:
        yield "ecc.unreadable", f'gives "{gpu.unreadable}" in place of its ECC state'
    elif gpu.ecc_enabled and gpu.volatile.uncorrectable is gpu.lifetime.uncorrectable is None:
        yield "ecc.unreadable", "has ECC on but reports no counters"
    if gpu.remap_failed:
        yield "ecc.remap_failed", "failed to remap a bad memory row"
    if gpu.sram_threshold_exceeded:
        yield "ecc.sram_threshold", "has passed NVIDIA's limit for SRAM errors"
    if gpu.repair_pending and gpu.retired_pages >= _FULL_RETIREMENT_TABLE:
        yield "ecc.retirement_full", f"has retired {gpu.retired_pages} pages and needs yet another"
    elif gpu.repair_pending:
        yield "ecc.repair_pending", "has a memory repair that waits for a reboot"
    if gpu.unrepairable:
        yield "ecc.unrepairable", "has bad memory that it cannot repair"
    if gpu.ecc_enabled is False:
        yield "ecc.off", "has ECC switched off, so its memory faults go unseen"
    dram = max(gpu.volatile.dram_corrected or 0, gpu.lifetime.dram_corrected or 0)
    sram = max(gpu.volatile.sram_corrected or 0, gpu.lifetime.sram_corrected or 0)
    if dram > _MANY_CORRECTED_DRAM or sram > _MANY_CORRECTED_SRAM:
        yield "ecc.many_corrected", f"has corrected {count(dram + sram, 'ECC error')}"
