"""Find a card that stays far slower under load than the fleet's other cards of its model.

Clocks change at every probe, so they are kept in memory. A record changes only when a card falls
behind, when that has lasted, and when it ends.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_high

from fleetwatch.model.events import Change
from fleetwatch.model.health import ProbeResult, Symptom
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord, SlowCard
from fleetwatch.util.text import duration

_LOADED_PERCENT = 50  # below this utilization, a card lowers its clock by design
_FEWEST_CARDS = 3  # so that the usual clock is that of at least two others
_MUST_LAST = 10 * 60
# Shares of the usual clock. Heavy work can hold a healthy card at its power cap, a quarter below
# one with light work, so a card that reports no slowdown must be further behind.
_SLOW_WITH_A_REASON, _SLOW_WITHOUT = 0.9, 0.7
_RECOVERY_MARGIN = 0.05  # so that a card near the threshold does not flap


@dataclass(frozen=True, slots=True)
class ClockSample:
    """One probe's reading of a card that is in use."""

    gpu: int
    uuid: str
    model: str
    clock: int | None  # MHz; None if the card was not under load at that moment
    slowdowns: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ClockReading:
    """The cards that were in use at a machine's latest probe."""

    at: float
    boot_id: str | None
    samples: tuple[ClockSample, ...]


def read_clocks(result: ProbeResult, now: float) -> ClockReading | None:
    """None if the probe did not read the cards."""
    if result.gpus is None:
        return None
    samples = (
        ClockSample(
            gpu.index,
            gpu.uuid,
            gpu.name,
            gpu.clock if (gpu.utilization or 0) >= _LOADED_PERCENT else None,
            gpu.slowdowns,
        )
        for gpu in result.gpus
        if gpu.busy or (gpu.utilization or 0) >= _LOADED_PERCENT
    )
    return ClockReading(now, result.boot_id, tuple(samples))


def compare(
    records: Sequence[MachineRecord], readings: Mapping[str, ClockReading]
) -> Iterator[Change]:
    """Changes for the machines whose slow cards have changed. `readings` is by machine id."""
    current = [
        (record, reading)
        for record in records
        if (reading := readings.get(record.machine.id)) and (reading.samples or record.slow_cards)
        if record.machine.power is Power.RUNNING and reading.boot_id == record.boot_id
    ]
    clocks = defaultdict(list)
    for _, reading in current:
        for sample in reading.samples:
            if sample.clock and sample.model:
                clocks[sample.model].append(sample.clock)
    usual = {model: median_high(mhz) for model, mhz in clocks.items() if len(mhz) >= _FEWEST_CARDS}
    for record, reading in current:
        slow_cards = tuple(_slow_cards(record.slow_cards, reading, usual))
        if slow_cards != record.slow_cards:
            yield Change(record).set(slow_cards=slow_cards)


def _slow_cards(
    before: Sequence[SlowCard], reading: ClockReading, usual: Mapping[str, int]
) -> Iterator[SlowCard]:
    known = {card.gpu: card for card in before}
    for sample in reading.samples:
        card, peers = known.get(sample.gpu), usual.get(sample.model)
        if not (sample.clock and peers):
            if card:
                yield card  # a pause in its work, as for a checkpoint, shows nothing new
            continue
        share = _SLOW_WITH_A_REASON if sample.slowdowns else _SLOW_WITHOUT
        if sample.clock >= peers * (share + _RECOVERY_MARGIN if card else share):
            continue
        card = card or SlowCard(sample.gpu, reading.at)
        if card.symptom is None and reading.at >= card.since + _MUST_LAST:
            card = replace(card, symptom=_symptom(sample, peers))
        yield card


def _symptom(sample: ClockSample, peers: int) -> Symptom:
    why = f" ({', '.join(sample.slowdowns)})" if sample.slowdowns else ""
    return Symptom(
        "gpu.slow",
        f"GPU {sample.gpu} ({sample.model}) has been slow under load for over "
        f"{duration(_MUST_LAST)}: {sample.clock} MHz{why}, where others of its model run at "
        f"{peers} MHz",
        {
            "gpu": sample.gpu,
            "uuid": sample.uuid,
            "clock_mhz": sample.clock,
            "peers_mhz": peers,
            "slowdowns": list(sample.slowdowns),
        },
    )
