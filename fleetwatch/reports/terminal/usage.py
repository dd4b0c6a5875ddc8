"""What `report` prints."""

from collections.abc import Iterator

from rich.text import Text

from fleetwatch.model.names import short_names
from fleetwatch.model.text import count, plain
from fleetwatch.reports.terminal import layout
from fleetwatch.reports.usage import words
from fleetwatch.reports.usage.figures import FleetUsage, Usage

_MOST_MACHINES, _MOST_CARDS = 10, 3
_HEADINGS = ("MACHINE", "UP", "EVICT", "FAULT", "REPAIR", "FAILED", "BROKEN")


def text(usage: Usage, *, in_full: bool) -> str:
    return layout.painted(_lines(usage, in_full))


def _lines(usage: Usage, in_full: bool) -> Iterator[Text]:
    yield from layout.paragraph(words.period(usage))
    yield from layout.paragraph(words.headline(usage), "bold")
    for fleet in usage.fleets:
        yield Text()
        yield from _fleet(fleet, usage.currency, in_full)
    yield Text()
    yield from layout.paragraph(" ".join(words.notes(usage)), "dim")


def _fleet(fleet: FleetUsage, currency: str, in_full: bool) -> Iterator[Text]:
    settings = fleet.fleet
    yield Text(f"Fleet {settings.name}: {settings.cloud}, {settings.mode} mode", "bold")
    if not fleet.machines:
        yield Text("  No machine of it is on record for this time.")
        return
    facts = [(f"  {label}", said) for label, said in words.facts(fleet, currency)]
    labels = short_names(card.machine for card in fleet.bad_cards)
    for index, card in enumerate(fleet.bad_cards[: None if in_full else _MOST_CARDS]):
        said = f"{labels[card.machine]}, {words.when(card.found)}: {card.message}"
        said += f" ({card.card})" if card.card else ""
        facts.append(("" if index else "  Bad cards", plain(said, 600)))
    if not in_full and (more := len(fleet.bad_cards[_MOST_CARDS:])):
        facts.append(("", f"and {count(more, 'more card')}"))
    yield from layout.columns(facts, heading=False)

    machines, rest = words.worst(fleet, None if in_full else _MOST_MACHINES)
    if machines:
        headings = [*_HEADINGS, *([] if settings.hourly_price is None else [plain(currency, 12)])]
        names = [machine.timeline.name for machine in machines]
        labels = {name: plain(name, 256) for name in names} if in_full else short_names(names)
        rows = [
            [labels[machine.timeline.name], *words.cells(machine, fleet), ""]
            for machine in machines
        ]
        yield Text()
        yield from layout.columns([[*headings, ""], *rows], right=range(1, len(headings)))
        if rest:
            yield from layout.paragraph(f"{rest} --all lists them.")
