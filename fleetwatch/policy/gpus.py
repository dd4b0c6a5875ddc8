"""The health of a machine's GPUs: memory errors, missing cards, and whether a move changed them."""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Gpu, ProbeResult, Symptom, Verdict, recovery_code, short_bus_id
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Card
from fleetwatch.policy.findings import is_first_hand
from fleetwatch.util.text import plural

BAD_CARDS_KEPT_FOR = 30 * 86400

# The limits of Azure's own node health checks.
_MANY_CORRECTED_DRAM = 20_000_000
_MANY_CORRECTED_SRAM = 10_000
_FULL_RETIREMENT_TABLE = 62

_Condition = tuple[str, str]  # a symptom's code, and a clause that follows the card's name


class Hardware(StrEnum):
    """Whether a machine's cards have changed."""

    CHANGED = "changed"
    SAME = "same"
    UNKNOWN = "unknown"


def find_symptoms(
    result: ProbeResult, record: MachineRecord, fleet: Fleet, known_bad: Collection[str]
) -> Iterator[Symptom]:
    """All that is wrong with its GPUs. `known_bad` names cards that machines were moved from."""
    at_first = {card.uuid: card.errors_at_first for card in record.cards}
    strict = 'ecc = "strict" excuses none' if fleet.ecc == "strict" else None
    for gpu in result.gpus or ():
        known = gpu.identity in known_bad
        why_unexcused = "a machine was moved away from this card before" if known else strict
        yield from _symptoms_of_card(gpu, at_first.get(gpu.uuid), why_unexcused)
        if known and not gpu.lifetime.uncorrectable:
            message = f"GPU {gpu.index} is a card that a machine was moved away from"
            yield Symptom("card.known", message, {"gpu": gpu.index, "uuid": gpu.uuid})
    yield from _missing_gpus(result, record, fleet)


def _symptoms_of_card(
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
        yield "ecc.grew", f"has {errors} in its lifetime, up from {at_first} when first seen"
    elif gpu.lifetime.sram_uncorrectable:
        yield "ecc.unrepaired", f"has {errors} in its lifetime, and SRAM cannot be repaired"
    elif not (gpu.repaired or gpu.repair_pending):
        yield "ecc.unrepaired", f"has {errors} in its lifetime and shows no repair"
    elif why_unexcused:
        yield "ecc.unrepaired", f"has {errors} in its lifetime, and {why_unexcused}"
    elif not gpu.repair_pending:
        yield "ecc.repaired", f"has {errors} in its lifetime, and has repaired that memory"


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


def _missing_gpus(result: ProbeResult, record: MachineRecord, fleet: Fleet) -> Iterator[Symptom]:
    machine = record.machine
    if not result.has_smi:
        if result.pci_gpus or fleet.gpus or machine.has_gpu or record.most_gpus:
            yield Symptom(
                "smi.missing",
                "it should have a GPU, but has no nvidia-smi (install the driver, or set gpus = 0)",
            )
        return
    # On a machine that never showed a GPU, "no devices" may be the wrong driver for its size.
    # Early in a boot, it may be a driver that is not yet up.
    no_devices = any(symptom.code == "smi.no_devices" for symptom in result.symptoms)
    lost_all = no_devices and record.most_gpus and record.booting_since is None
    if result.gpus is None and not lost_all:
        return
    found = len(result.gpus or ())
    expectations = {
        "the PCI bus shows": result.pci_gpus,
        f"{machine.size} has": fleet.gpus_of(machine.size) or 0,
        "it had": record.most_gpus,
    }
    if fleet.gpus:
        expectations = {"the config says": fleet.gpus}
    for says, expected in expectations.items():
        if found < expected:
            message = f"nvidia-smi shows {plural(found, 'GPU')} where {says} {expected}"
            yield Symptom("gpu.missing", message, {"found": found, "expected": expected})
            return


def read_cards(gpus: Sequence[Gpu], before: Sequence[Card]) -> tuple[Card, ...]:
    """What the record keeps of these GPUs."""
    # Keep the first count, so that any growth stays a fault while the machine has this card.
    at_first = {card.uuid: card.errors_at_first for card in before}
    cards = []
    for gpu in (gpu for gpu in gpus if gpu.uuid):
        errors = gpu.lifetime.uncorrectable
        counts = (errors, at_first.get(gpu.uuid))
        first = min((count for count in counts if count is not None), default=None)
        cards.append(Card(gpu.uuid, gpu.bus_id, gpu.identity, errors, first, gpu.serial))
    return tuple(cards)


def suspect_cards(record: MachineRecord) -> tuple[str, ...]:
    """The cards to remember as bad: those that first-hand faults name, or else a sole card."""
    faults = [
        fault.evidence
        for fault in record.faults
        if fault.verdict is Verdict.MOVE and is_first_hand(fault.code)
        if not fault.code.startswith("cloud.")  # the host's fault is not the card's
    ]
    named = [
        card
        for card in record.cards
        if any(
            card.uuid == evidence.get("uuid") or is_same_slot(card.bus_id, evidence.get("bus_id"))
            for evidence in faults
        )
    ]
    cards = named or (record.cards if faults and len(record.cards) == 1 else ())
    return tuple(card.identity for card in cards if card.identity)


def is_same_slot(bus_id: str, other: str | None) -> bool:
    slot = short_bus_id(bus_id)
    return slot != "" and slot == short_bus_id(other or "")


def compare_cards(before: Sequence[Card], after: Sequence[Card]) -> Hardware:
    old, new = ({card.identity for card in cards} - {None} for cards in (before, after))
    if old and new:
        return Hardware.SAME if old & new else Hardware.CHANGED
    return Hardware.UNKNOWN


def look_like_same_cards(before: Sequence[Card], after: Sequence[Card]) -> bool:
    """Compare by identity, or for vGPUs by error counts, which two cards rarely share."""
    hardware = compare_cards(before, after)
    if hardware is not Hardware.UNKNOWN:
        return hardware is Hardware.SAME
    old, new = ([card.errors for card in cards] for cards in (before, after))
    return any(old) and old == new
