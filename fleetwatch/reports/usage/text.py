"""What `report` prints, and the phrases that its HTML page shares. A tilde marks an estimate."""

import math
import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from fleetwatch.model.names import short_names
from fleetwatch.reports import terminal
from fleetwatch.reports.timeline import DowntimeKind, RepairOutcome, TimelineState
from fleetwatch.reports.usage import (
    HOUR,
    UNAVAILABLE,
    Delay,
    Figures,
    FleetUsage,
    MachineUsage,
    Usage,
)
from fleetwatch.reports.usage.goodput import LOSSES, Goodput
from fleetwatch.reports.usage.modes import mode_facts
from fleetwatch.reports.usage.offenders import OFFENDERS_TITLE, offender_name
from fleetwatch.util.text import plain, plural, precise_duration

HEADINGS = ("Machine", "Available", "Evictions", "Faults", "Repairs", "Failed jobs", "Broken")

_MOST_MACHINES, _MOST_CARDS = 10, 3
_SHORT_HEADINGS = ("MACHINE", "UP", "EVICT", "FAULT", "REPAIR", "FAILED", "BROKEN")


def usage_text(usage: Usage, *, in_full: bool) -> str:
    return terminal.render(_lines(usage, in_full))


def _lines(usage: Usage, in_full: bool) -> Iterator[Text]:
    yield from terminal.paragraph(period(usage))
    yield from terminal.paragraph(headline(usage), "bold")
    for fleet in usage.fleets:
        yield Text()
        yield from _fleet_lines(fleet, usage.currency, in_full)
        yield from _offender_lines(fleet, in_full)
        yield from _support_lines(fleet, in_full)
    yield Text()
    yield from terminal.paragraph(" ".join(notes(usage)), "dim")


def _fleet_lines(fleet: FleetUsage, currency: str, in_full: bool) -> Iterator[Text]:
    settings = fleet.fleet
    yield Text(f"Fleet {settings.name}: {settings.cloud}, {settings.mode} mode", "bold")
    if not fleet.machines:
        yield Text("  No machine of it is on record for this time.")
        return
    facts = [(f"  {label}", said) for label, said in fleet_facts(fleet, currency)]
    labels = short_names(card.machine for card in fleet.bad_cards)
    for index, card in enumerate(fleet.bad_cards[: None if in_full else _MOST_CARDS]):
        said = f"{labels[card.machine]}, {when(card.found)}: {card.message}"
        said += f" ({card.card})" if card.card else ""
        facts.append(("" if index else "  Bad cards", plain(said, 600)))
    if not in_full and (more := len(fleet.bad_cards[_MOST_CARDS:])):
        facts.append(("", f"and {plural(more, 'more card')}"))
    yield from terminal.columns(facts, heading=False)

    machines, rest = worst_machines(fleet, None if in_full else _MOST_MACHINES)
    if machines:
        headings = [
            *_SHORT_HEADINGS,
            *([] if settings.hourly_price is None else [plain(currency, 12)]),
            *(["IDLE"] if fleet.figures.idle else []),
        ]
        names = [machine.timeline.name for machine in machines]
        labels = {name: plain(name, 256) for name in names} if in_full else short_names(names)
        rows = [[labels[machine.timeline.name], *cells(machine, fleet), ""] for machine in machines]
        yield Text()
        yield from terminal.columns([[*headings, ""], *rows], right=range(1, len(headings)))
        if rest:
            yield from terminal.paragraph(f"{rest} --all lists them.")


def _offender_lines(fleet: FleetUsage, in_full: bool) -> Iterator[Text]:
    shown = fleet.offenders[: None if in_full else _MOST_MACHINES]
    if not shown:
        return
    rows = [
        (
            f"  {offender.faults} faults",
            f"{offender_name(offender)}; last {when(offender.last_found)}",
        )
        for offender in shown
    ]
    if more := len(fleet.offenders) - len(shown):
        rows.append(("", f"and {more:,} more, which --all lists"))
    yield Text()
    yield Text(OFFENDERS_TITLE, "bold")
    yield from terminal.columns(rows, heading=False)


def _support_lines(fleet: FleetUsage, in_full: bool) -> Iterator[Text]:
    """These are not wrapped, so that an id is pasted whole."""
    shown = fleet.bad_cards[: None if in_full else _MOST_CARDS]
    for number, card in enumerate(shown, 1):
        yield Text()
        yield Text(f"For support: bad card {number} of {len(fleet.bad_cards):,}", "bold")
        yield from (Text(f"  {label}: {value}") for label, value in card.support)


def when(moment: float) -> str:
    local = time.localtime(moment)
    return time.strftime(f"%a {local.tm_mday} %b %H:%M", local)


def period(usage: Usage) -> str:
    zone = time.strftime("%Z %Y", time.localtime(usage.until))
    lasted = precise_duration(usage.until - usage.since)
    return f"{when(usage.since)} to {when(usage.until)} {zone} ({lasted})"


def percent(share: float | None, is_estimate: bool = False) -> str:
    """Rounded down, so that 100% means all of it."""
    if share is None:
        return "-"
    hundredths = math.floor(share * 10000 + 1e-6)
    decimals = 2 if 0 < hundredths < 10000 else 0
    said = f"{hundredths / 100:.{decimals}f}%"
    return f"~{said}" if is_estimate else said


def hours(seconds: float, is_estimate: bool = False) -> str:
    """Machine time, which is billed by the hour and so is never given in days."""
    if seconds < HOUR:
        said = precise_duration(seconds) if seconds < 60 else f"{seconds / 60:.0f} min"
    else:
        decimals = 1 if seconds < 100 * HOUR else 0
        said = f"{seconds / HOUR:,.{decimals}f} h"
    return f"~{said}" if is_estimate and seconds > 0 else said


def money(amount: float, currency: str) -> str:
    return f"{_amount(amount)} {plain(currency, 12)}"


def _amount(amount: float) -> str:
    return f"~{amount:,.2f}" if amount > 0 else f"{amount:,.2f}"


def jobs(figures: Figures) -> str:
    return f"~{round(figures.failed_jobs):,}" if round(figures.failed_jobs) else "0"


def headline(usage: Usage) -> str:
    figures, is_estimate = usage.figures, usage.is_sampled
    if not figures.watched and not figures.downtimes:
        return "No machine was watched in this time, so nothing is known of it."
    happened = [
        plural(len(figures.of(kind)), kind) for kind in (DowntimeKind.EVICTION, DowntimeKind.FAULT)
    ]
    happened.append(plural(figures.repairs.total(), "repair"))
    if failed := round(figures.failed_jobs):
        happened.append(f"~{plural(failed, 'failed job')}")
    available = figures.availability
    said = [f"{percent(available, is_estimate)} available"] if available is not None else []
    said.append(", ".join(happened))
    if figures.broken:
        cost = "" if figures.cost is None else f", {money(figures.cost, usage.currency)},"
        said.append(f"{hours(figures.broken, is_estimate)}{cost} spent on broken machines")
    if figures.spend is not None:
        said.append(f"{money(figures.spend, usage.currency)} spent in all")
    if figures.idle:
        cost = "" if figures.idle_cost is None else f", {money(figures.idle_cost, usage.currency)},"
        said.append(f"{hours(figures.idle, is_estimate)}{cost} spent on idle machines")
    if figures.unwatched_share >= 0.01:
        said.append(f"{figures.unwatched_share:.0%} of the time was not watched")
    said += late_start(usage)
    return ". ".join(said) + "."


def late_start(usage: Usage) -> Iterator[str]:
    """A note if the history starts late, so that an hour's figures are not taken for a week's."""
    timelines = (machine.timeline for fleet in usage.fleets for machine in fleet.machines)
    first = min(
        (timeline.spans[0].began for timeline in timelines if timeline.spans), default=usage.since
    )
    if first - usage.since >= max(60, 0.01 * (usage.until - usage.since)):
        yield f"No machine is on record before {when(first)}"


def fleet_facts(fleet: FleetUsage, currency: str) -> Iterator[tuple[str, str]]:
    figures, is_estimate = fleet.figures, fleet.is_sampled
    spent = figures.seconds
    watched = f"{hours(figures.watched, is_estimate)} on {plural(len(fleet.machines), 'machine')}"
    if spent[TimelineState.UNWATCHED] >= 1:
        watched += f"; {hours(spent[TimelineState.UNWATCHED])} more were not"
    yield "Watched", watched
    if figures.availability is not None:
        lost = [
            f"{hours(spent[state], is_estimate)} {state}"
            for state in UNAVAILABLE
            if spent[state] >= 1
        ]
        said = percent(figures.availability, is_estimate) + (
            f"; lost {', '.join(lost)}" if lost else ""
        )
        yield "Available", said
    if spent[TimelineState.OFF] >= 1:
        yield (
            "Off by choice",
            f"{hours(spent[TimelineState.OFF], is_estimate)}, which is not downtime",
        )
    yield "Evictions", _downtimes(figures, DowntimeKind.EVICTION)
    yield "Faults", _downtimes(figures, DowntimeKind.FAULT)
    stops, reboots = len(figures.of(DowntimeKind.STOP)), len(figures.of(DowntimeKind.REBOOT))
    if stops or reboots:
        yield "Interrupted", _listed([(stops, "went off otherwise"), (reboots, "rebooted")])
    if figures.repairs:
        yield "Repairs", _listed([(figures.repairs[outcome], outcome) for outcome in RepairOutcome])
    if round(figures.failed_jobs):
        yield "Failed jobs", f"{jobs(figures)}, by the CUDA errors in their logs"
    if fleet.generations_lost or fleet.generations_failed:
        ended = [(fleet.generations_lost, "lost with a machine")]
        yield "Generations", _listed([*ended, (fleet.generations_failed, "failed by themselves")])
    if fleet.failed_tasks:
        yield "Failed tasks", f"{fleet.failed_tasks:,}"
    yield from (("Goodput", _goodput(goodput, is_estimate)) for goodput in fleet.goodputs)
    yield "Billed in all", _billed(figures.billed, figures.spend, is_estimate, currency)
    yield "Idle, billed", _billed(figures.idle, figures.idle_cost, is_estimate, currency)
    yield "Broken, billed", _billed(figures.broken, figures.cost, is_estimate, currency)
    if figures.halted:
        billed = _billed(figures.halted, figures.halted_cost, is_estimate, currency)
        yield "Halted, billed", f"{billed}; shut down by a person, and not deallocated"
    yield from mode_facts(fleet.higher_modes)


def _goodput(goodput: Goodput, is_estimate: bool) -> str:
    share, wanted = percent(goodput.share, is_estimate), hours(goodput.wanted, is_estimate)
    lost = [
        f"{hours(goodput.seconds[use], is_estimate)} to {use}"
        for use in LOSSES
        if goodput.seconds[use] >= 1
    ]
    said = f"job {goodput.job} ran for {share} of the {wanted} that it was wanted"
    return f"{said}; lost {', '.join(lost)}" if lost else said


def _billed(seconds: float, cost: float | None, is_estimate: bool, currency: str) -> str:
    if not seconds:
        return "none"
    return hours(seconds, is_estimate) + ("" if cost is None else f", {money(cost, currency)}")


def _listed(counts: Sequence[tuple[int, str]]) -> str:
    return ", ".join(f"{number:,} {what}" for number, what in counts if number)


def _downtimes(figures: Figures, kind: DowntimeKind) -> str:
    downtimes = figures.of(kind)
    if not downtimes:
        return "none"
    probable = sum(downtime.is_probable for downtime in downtimes)
    doubt = f" ({probable:,} only probable)" if probable else ""
    said = [f"{len(downtimes):,}{doubt}"]
    if detect := figures.to_detect(kind):
        said.append(f"noticed in {_delay(detect)}")
    if recover := figures.to_recover(kind):
        said.append(f"fit again in {_delay(recover)}")
    if deleted := sum(downtime.is_final for downtime in downtimes):
        said.append(f"{deleted:,} ended in deletion")
    if left := sum(downtime.recovered is None for downtime in downtimes) - deleted:
        said.append(f"{left:,} not recovered from")
    return "; ".join(said)


def _delay(delay: Delay) -> str:
    usual, worst = precise_duration(delay.median), precise_duration(delay.worst)
    said = f"at most {usual}" if delay.is_bound else usual
    return said if worst == usual else f"{said} (worst {worst})"


def cells(machine: MachineUsage, fleet: FleetUsage) -> list[str]:
    """A machine's row under HEADINGS, after its name. Any cost and idle time follow."""
    figures = machine.figures
    row = [
        percent(figures.availability, fleet.is_sampled),
        *(f"{len(figures.of(kind)):,}" for kind in (DowntimeKind.EVICTION, DowntimeKind.FAULT)),
        f"{figures.repairs.total():,}",
        jobs(figures),
        hours(figures.broken, fleet.is_sampled) if figures.broken else "0",
    ]
    if figures.cost is not None:
        row.append(_amount(figures.cost))
    if fleet.figures.idle:
        row.append(hours(figures.idle, fleet.is_sampled) if figures.idle else "0")
    return row


def worst_machines(fleet: FleetUsage, most: int | None) -> tuple[list[MachineUsage], str]:
    """The machines to list, and a sentence about the rest."""
    if most is None:
        return [*fleet.machines], ""
    eventful = [machine for machine in fleet.machines if machine.figures.is_eventful]
    lesser, quiet = len(eventful[most:]), len(fleet.machines) - len(eventful)
    rest = _listed([(lesser, "with less to tell"), (quiet, "with nothing to tell")])
    return eventful[:most], rest and f"Machines not listed: {rest}."


def notes(usage: Usage) -> Iterator[str]:
    yield "A ~ marks an estimate. Times to notice and to be fit again are medians."
    if usage.figures.cost is not None:
        yield "Money is billed hours times the config's hourly_price, and not the cloud's bill."
    unpriced = [part.fleet.name for part in usage.fleets if part.fleet.hourly_price is None]
    if unpriced and (usage.figures.broken or usage.figures.idle):
        yield f"No money is counted for {', '.join(unpriced)}: set hourly_price on the fleet."
    if unread := [part.fleet.name for part in usage.fleets if not part.counts_jobs]:
        yield f"No failed jobs are counted for {', '.join(unread)}: set logs or log_units."
    if any(downtime.is_final for downtime in usage.figures.downtimes):
        yield "A deleted machine's empty place is not counted as downtime."
    if usage.is_sampled:
        yield "Between two sweeps, a machine is taken to have stayed as it was."
    if usage.is_cut:
        yield "It begins later than was asked, since keep_history keeps no more."
