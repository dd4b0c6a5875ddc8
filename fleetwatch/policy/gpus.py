"""The health of a machine's GPUs: memory errors, missing cards, and whether a move changed them."""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Gpu, ProbeResult, Symptom, Verdict, short_bus_id
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Card
from fleetwatch.policy import fabric
from fleetwatch.policy.card_symptoms import symptoms_of_card
from fleetwatch.policy.findings import is_first_hand
from fleetwatch.util.text import plural

BAD_CARDS_KEPT_FOR = 30 * 86400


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
    strict = 'ecc = "strict" allows none' if fleet.ecc == "strict" else None
    for gpu in result.gpus or ():
        known = gpu.identity in known_bad
        why_unexcused = "a machine was moved away from this card before" if known else strict
        yield from symptoms_of_card(gpu, at_first.get(gpu.uuid), why_unexcused)
        if known and not gpu.lifetime.uncorrectable:
            message = f"GPU {gpu.index} is a card that a machine was moved away from"
            yield Symptom("card.known", message, {"gpu": gpu.index, "uuid": gpu.uuid})
    yield from _missing_gpus(result, record, fleet)
    yield from fabric.find_symptoms(result, fleet)


def _missing_gpus(result: ProbeResult, record: MachineRecord, fleet: Fleet) -> Iterator[Symptom]:
    machine = record.machine
    if not result.has_smi:
        is_configured = fleet.gpus and not result.other_accelerators  # `gpus` counts those too
        if result.pci_gpus or is_configured or machine.has_gpu or record.most_gpus:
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
        f"{machine.size} has": machine.gpu_count or fleet.gpus_of(machine.size) or 0,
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
        cards.append(
            Card(gpu.uuid, gpu.bus_id, gpu.identity, errors, first, gpu.serial, gpu.index, gpu.name)
        )
    return tuple(cards)


def suspect_cards(record: MachineRecord) -> tuple[str, ...]:
    """The cards to remember as bad: those that first-hand faults name, or else a sole card."""
    faults = [
        fault.evidence
        for fault in record.faults
        if fault.verdict is Verdict.MOVE and is_first_hand(fault.code)
        if not fault.code.startswith(("cloud.", "network."))  # the host's fault is not the card's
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
