"""A machine's cards against what it should have, what it had, and those that we have left."""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.gpu import Gpu, short_bus_id
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Card
from fleetwatch.model.report import Report
from fleetwatch.model.text import count
from fleetwatch.policy import ecc
from fleetwatch.policy.findings import is_first_hand

REMEMBERED_FOR = 30 * 86400


class Hardware(StrEnum):
    CHANGED = "changed"
    SAME = "same"
    UNKNOWN = "unknown"


def symptoms(
    report: Report, record: Record, fleet: Fleet, known_bad: Collection[str]
) -> Iterator[Symptom]:
    at_first = {card.uuid: card.errors_at_first for card in record.cards}
    strict = 'ecc = "strict" excuses none' if fleet.ecc == "strict" else None
    for gpu in report.gpus or ():
        known = gpu.identity in known_bad
        no_excuse = "a machine was moved away from this card before" if known else strict
        yield from ecc.symptoms(gpu, at_first.get(gpu.uuid), no_excuse)
        if known and not gpu.lifetime.uncorrectable:
            message = f"GPU {gpu.index} is a card that a machine was moved away from"
            yield Symptom("card.known", message, {"gpu": gpu.index, "uuid": gpu.uuid})
    yield from _missing(report, record, fleet)


def _missing(report: Report, record: Record, fleet: Fleet) -> Iterator[Symptom]:
    machine = record.machine
    if not report.has_smi:
        if report.pci_gpus or fleet.gpus or machine.has_gpu or record.most_gpus:
            yield Symptom(
                "smi.missing",
                "it should have a GPU, but has no nvidia-smi (install the driver, or set gpus = 0)",
            )
        return
    # On a machine that never showed a GPU, "no devices" may be the wrong driver for its size.
    # Early in a boot, it may be a driver that is not yet up.
    no_devices = any(each.code == "smi.no_devices" for each in report.symptoms)
    lost_all = no_devices and record.most_gpus and record.booting_since is None
    if report.gpus is None and not lost_all:
        return
    found = len(report.gpus or ())
    witnesses = {
        "the PCI bus shows": report.pci_gpus,
        f"{machine.size} has": fleet.gpus_of(machine.size) or 0,
        "it had": record.most_gpus,
    }
    for says, expected in ({"the config says": fleet.gpus} if fleet.gpus else witnesses).items():
        if found < expected:
            message = f"nvidia-smi shows {count(found, 'GPU')} where {says} {expected}"
            yield Symptom("gpu.missing", message, {"found": found, "expected": expected})
            return


def read(gpus: Sequence[Gpu], before: Sequence[Card]) -> tuple[Card, ...]:
    # The first count stays, so that growth convicts for as long as the card is here.
    at_first = {card.uuid: card.errors_at_first for card in before}
    cards = []
    for gpu in (gpu for gpu in gpus if gpu.uuid):
        errors = gpu.lifetime.uncorrectable
        first = min((n for n in (errors, at_first.get(gpu.uuid)) if n is not None), default=None)
        cards.append(Card(gpu.uuid, gpu.bus_id, gpu.identity, errors, first))
    return tuple(cards)


def suspects(record: Record) -> tuple[str, ...]:
    """The cards that first-hand findings name. A fault that names none points at a sole card."""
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
            card.uuid == each.get("uuid") or same_slot(card.bus_id, each.get("bus_id"))
            for each in faults
        )
    ]
    cards = named or (record.cards if faults and len(record.cards) == 1 else ())
    return tuple(card.identity for card in cards if card.identity)


def same_slot(bus_id: str, other: str | None) -> bool:
    return short_bus_id(bus_id) == short_bus_id(other or "") != ""


def compare(before: Sequence[Card], after: Sequence[Card]) -> Hardware:
    old, new = ({card.identity for card in cards} - {None} for cards in (before, after))
    if old and new:
        return Hardware.SAME if old & new else Hardware.CHANGED
    return Hardware.UNKNOWN


def look_alike(before: Sequence[Card], after: Sequence[Card]) -> bool:
    """A vGPU has no identity, but two cards seldom have the very same errors."""
    hardware = compare(before, after)
    if hardware is not Hardware.UNKNOWN:
        return hardware is Hardware.SAME
    old, new = ([card.errors for card in cards] for cards in (before, after))
    return any(old) and old == new
