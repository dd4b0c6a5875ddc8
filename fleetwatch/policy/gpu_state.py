"""Read one card's health, apart from its memory."""

from collections.abc import Iterator

from fleetwatch.model.gpu import Gpu, recovery_code


def conditions(gpu: Gpu) -> Iterator[tuple[str, str]]:
    """Each is a code, and a clause that follows the card's name."""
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
