"""What is wrong with one NVIDIA card, by what nvidia-smi says of it."""

from collections.abc import Iterator

from fleetwatch.model.health import Gpu, Symptom, recovery_code
from fleetwatch.util.text import plural

# The limits of Azure's own node health checks.
_MANY_CORRECTED_DRAM = 20_000_000
_MANY_CORRECTED_SRAM = 10_000
_FULL_RETIREMENT_TABLE = 62
_MOST_SRAM_ERRORS = 4  # NVIDIA's limit for one bank, where the driver has no flag for it

_Condition = tuple[str, str]  # a symptom's code, and a clause that follows the card's name


def symptoms_of_card(
    gpu: Gpu, errors_at_first: int | None, why_unexcused: str | None
) -> Iterator[Symptom]:
    """`why_unexcused` is set if old errors are a fault even when the card has repaired them."""
    evidence = {
        "gpu": gpu.index,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "bus_id": gpu.bus_id,
        "volatile_uncorrectable": gpu.volatile.uncorrectable,
        "lifetime_uncorrectable": gpu.lifetime.uncorrectable,
    }
    label = f"GPU {gpu.index} ({gpu.name})" if gpu.name else f"GPU {gpu.index}"
    memory = (*_uncorrectable_errors(gpu, errors_at_first, why_unexcused), *_memory_conditions(gpu))
    for code, clause in (*memory, *_other_conditions(gpu)):
        yield Symptom(code, f"{label} {clause}", evidence)


def _uncorrectable_errors(
    gpu: Gpu, at_first: int | None, why_unexcused: str | None
) -> Iterator[_Condition]:
    lifetime = gpu.lifetime.uncorrectable or 0
    errors = plural(gpu.volatile.uncorrectable or lifetime, "uncorrectable ECC error")
    if gpu.volatile.uncorrectable:
        yield "ecc.uncorrectable", f"has had {errors} in this boot"
    elif not lifetime:
        return
    elif at_first is not None and lifetime > at_first:
        before = f"up from {at_first} when first seen"
        if gpu.virtual:  # a vGPU can keep its UUID when the machine lands on another card
            before = f"where this vGPU first showed {at_first}, perhaps on another card"
        yield "ecc.grew", f"has {errors} in its lifetime, {before}"
    elif condition := _old_errors(gpu, why_unexcused):
        yield condition[0], f"has {errors} in its lifetime{condition[1]}"


def _old_errors(gpu: Gpu, why_unexcused: str | None) -> _Condition | None:
    """Judge errors from before this boot. The clause follows their count."""
    sram, dram = gpu.lifetime.sram_uncorrectable or 0, gpu.lifetime.dram_uncorrectable or 0
    is_over_limit = gpu.sram_threshold_exceeded or (
        not gpu.has_sram_threshold and sram > _MOST_SRAM_ERRORS
    )
    if sram and is_over_limit:
        return "ecc.unrepaired", ", and SRAM cannot be repaired"
    if dram and not (gpu.repaired or gpu.repair_pending):
        if gpu.repairs_left_out:
            return (
                "ecc.repair_unknown",
                ", and the query left out remapped rows (save nvidia-smi -q -x)",
            )
        return "ecc.unrepaired", " and shows no repair"
    if why_unexcused:
        return "ecc.unrepaired", f", and {why_unexcused}"
    if sram:
        return "ecc.old_sram", f", {sram} in SRAM, which is within NVIDIA's limit"
    return None if gpu.repair_pending else ("ecc.repaired", ", and has repaired that memory")


def _memory_conditions(gpu: Gpu) -> Iterator[_Condition]:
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
        yield "ecc.many_corrected", f"has corrected {plural(dram + sram, 'ECC error')}"


def _other_conditions(gpu: Gpu) -> Iterator[_Condition]:
    if gpu.recovery_action:
        code = recovery_code(gpu.recovery_action)
        yield code, f'has a driver that asks for "{gpu.recovery_action}"'
    if gpu.unit_repair_pending:
        yield "gpu.repair_pending", "has a channel or TPC repair that waits for the next reset"
    if gpu.slowdowns:
        yield "gpu.slowdown", f"is throttled ({', '.join(gpu.slowdowns)})"
    if gpu.licence_fault:
        yield "gpu.unlicensed", f'is a vGPU whose licence reads "{gpu.licence_fault}"'
    if gpu.fabric_fault:
        yield "gpu.fabric", f'reports "{gpu.fabric_fault}" for its NVLink fabric'
