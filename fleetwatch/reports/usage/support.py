"""The facts that a cloud's support asks for about a bad card, as text to paste into a request."""

from collections.abc import Iterable, Iterator

from fleetwatch.model.events import timestamp
from fleetwatch.model.faults import FaultRecord, FaultyCard
from fleetwatch.policy.gpus import is_same_slot
from fleetwatch.util.text import plain

Fact = tuple[str, str]  # a label, and its value

_UNKNOWN = "unknown"
# Each cloud's names for a machine's id, its scope and its size.
_LABELS = {
    "azure": ("VM id", "Resource group", "VM size"),
    "ec2": ("Instance id", "Region", "Instance type"),
}


def support_facts(fault: FaultRecord, card: str | None, cloud: str) -> list[Fact]:
    """`card` is a UUID or a slot, if a finding named one. `fault.found` is by the wall clock."""
    facts = (*_machine_facts(fault, cloud), *_card_facts(fault, card), *_findings(fault))
    return [(label, plain(value, 600)) for label, value in facts if value]


def support_text(facts: Iterable[Fact]) -> str:
    return "\n".join(f"{label}: {value}" for label, value in facts)


def _machine_facts(fault: FaultRecord, cloud: str) -> Iterator[Fact]:
    id_label, scope_label, size_label = _LABELS.get(cloud, ("Machine id", "Scope", "Size"))
    yield "Machine", fault.machine
    yield id_label, fault.machine_id
    if fault.ref != fault.machine_id:
        yield "Resource id", fault.ref
    yield scope_label, fault.scope
    yield size_label, fault.size
    yield "Physical host", fault.physical_host or _UNKNOWN
    yield "Found (UTC)", timestamp(fault.found)


def _card_facts(fault: FaultRecord, named: str | None) -> Iterator[Fact]:
    card = _find_card(fault, named)
    uuid_note = " (a vGPU's, which does not name the physical card)"
    yield "GPU model", card.model
    yield "GPU serial number", card.serial or _UNKNOWN
    yield "GPU UUID", card.uuid + ("" if card.identity else uuid_note) if card.uuid else _UNKNOWN
    yield "PCI address", card.bus_id
    yield "VBIOS", card.vbios
    yield "Driver", fault.driver or _UNKNOWN
    counts = {"volatile": card.volatile_errors, "aggregate": card.lifetime_errors}
    known = (f"{count} {period}" for period, count in counts.items() if count is not None)
    yield "Uncorrectable ECC errors", ", ".join(known)


def _find_card(fault: FaultRecord, named: str | None) -> FaultyCard:
    for card in fault.cards:
        is_the_only = named is None and len(fault.cards) == 1
        if is_the_only or card.uuid == named or is_same_slot(card.bus_id, named):
            return card
    if named and named.startswith("GPU-"):
        return FaultyCard(named, "", named)
    return FaultyCard("", named or "", None)


def _findings(fault: FaultRecord) -> Iterator[Fact]:
    for detail in fault.details:
        yield "Fault", detail.message
        yield "Log line", detail.line
