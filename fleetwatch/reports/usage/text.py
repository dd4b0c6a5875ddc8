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
_LOST_STATES = {TimelineState.REPAIRING: "under repair", TimelineState.UNKNOWN: "with no verdict"}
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
        yield Text("  None of its machines is on record for this time.")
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
    if figures.spend is not None:
        said.append(f"{money(figures.spend, usage.currency)} spent in all")
    for seconds, cost, kind in (
        (figures.broken, figures.cost, "broken"),
        (figures.idle, figures.idle_cost, "idle"),
    ):
        if seconds:
            priced = "" if cost is None else f", {money(cost, usage.currency)},"
            said.append(f"{hours(seconds, is_estimate)}{priced} spent on {kind} machines")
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
    """Labels and phrases: where the time went, what happened, the jobs, the bill, other modes."""
    yield from _time_facts(fleet)
    yield from _interruption_facts(fleet.figures)
    yield from _job_facts(fleet)
    yield from _bill_facts(fleet.figures, fleet.is_sampled, currency)
    yield from mode_facts(fleet.higher_modes)


def _time_facts(fleet: FleetUsage) -> Iterator[tuple[str, str]]:
    figures, is_estimate = fleet.figures, fleet.is_sampled
    spent, count = figures.seconds, len(fleet.machines)
    whose = f"added up over {count:,} machines" if count > 1 else "on 1 machine"
    yield "Machine time", f"{hours(figures.watched, is_estimate)} watched, {whose}"
    if spent[TimelineState.UNWATCHED] >= 1:
        yield "Not watched", f"{hours(spent[TimelineState.UNWATCHED])} more, which is left out"
    if figures.availability is not None:
        lost = [
            f"{hours(spent[state], is_estimate)} {_LOST_STATES.get(state, state)}"
            for state in UNAVAILABLE
            if spent[state] >= 1
        ]
        share = percent(figures.availability, is_estimate)
        yield "Available", f"{share}; the rest was {', '.join(lost)}" if lost else share
    if spent[TimelineState.OFF] >= 1:
        off = hours(spent[TimelineState.OFF], is_estimate)
        yield "Switched off", f"{off}, which is not counted as downtime"


def _interruption_facts(figures: Figures) -> Iterator[tuple[str, str]]:
    yield "Evictions", _downtimes(figures, DowntimeKind.EVICTION)
    yield "Faults", _downtimes(figures, DowntimeKind.FAULT)
    if stops := len(figures.of(DowntimeKind.STOP)):
        yield "Other stops", f"{stops:,}, not known to be evictions or on purpose"
    if reboots := len(figures.of(DowntimeKind.REBOOT)):
        yield "Reboots", f"{reboots:,}, not by fleetwatch"
    if figures.repairs:
        yield "Repairs", _listed([(figures.repairs[outcome], outcome) for outcome in RepairOutcome])


def _job_facts(fleet: FleetUsage) -> Iterator[tuple[str, str]]:
    if round(fleet.figures.failed_jobs):
        yield "Failed jobs", f"{jobs(fleet.figures)}, counted from the CUDA errors in their logs"
    if ended := _listed(
        [
            (fleet.generations_lost, "ended when a machine was lost"),
            (fleet.generations_failed, "failed with no machine lost"),
        ]
    ):
        yield "Job runs", ended
    if fleet.failed_tasks:
        yield "Failed tasks", f"{fleet.failed_tasks:,}"
    yield from (("Goodput", _goodput(goodput, fleet.is_sampled)) for goodput in fleet.goodputs)


def _bill_facts(figures: Figures, is_estimate: bool, currency: str) -> Iterator[tuple[str, str]]:
    yield "Billed", _billed(figures.billed, figures.spend, is_estimate, currency)
    for label, seconds, cost, note in (
        ("Billed while broken", figures.broken, figures.cost, ""),
        ("Billed while idle", figures.idle, figures.idle_cost, ""),
        ("Billed while off", figures.halted, figures.halted_cost, "; shut down, not deallocated"),
    ):
        if seconds:
            yield label, _billed(seconds, cost, is_estimate, currency) + note


def _goodput(goodput: Goodput, is_estimate: bool) -> str:
    share, wanted = percent(goodput.share, is_estimate), hours(goodput.wanted, is_estimate)
    lost = [
        f"{hours(goodput.seconds[use], is_estimate)} to {use}"
        for use in LOSSES
        if goodput.seconds[use] >= 1
    ]
    said = f"job {goodput.job} ran for {share} of the {wanted} in which it should have run"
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
    doubt = f" ({probable:,} not confirmed by the cloud)" if probable else ""
    said = [f"{len(downtimes):,}{doubt}"]
    if detect := figures.to_detect(kind):
        said.append(f"noticed in {_delay(detect)}")
    if recover := figures.to_recover(kind):
        said.append(f"fit again in {_delay(recover)}")
    if deleted := sum(downtime.is_final for downtime in downtimes):
        said.append(f"{deleted:,} ended in deletion")
    if left := sum(downtime.recovered is None for downtime in downtimes) - deleted:
        said.append(f"{left:,} not seen fit again")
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
        jobs(figures) if fleet.counts_jobs else "-",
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
    quiet = [machine.figures for machine in fleet.machines if not machine.figures.is_eventful]
    off = sum(figures.seconds[TimelineState.OFF] >= 1 for figures in quiet)
    unseen = sum(not figures.watched for figures in quiet)
    rest = _listed(
        [
            (len(eventful[most:]), "that lost less"),
            (off, "switched off for some or all of the time"),
            (len(quiet) - off - unseen, "up whenever watched"),
            (unseen, "not watched"),
        ]
    )
    return eventful[:most], rest and f"Machines not listed: {rest}."


def notes(usage: Usage) -> Iterator[str]:
    yield "A ~ marks an estimate. Times to notice and to be fit again are medians."
    if usage.figures.cost is not None:
        yield "Costs are billed hours times the config's hourly_price, not the cloud's own bill."
    unpriced = [part.fleet.name for part in usage.fleets if part.fleet.hourly_price is None]
    if unpriced and (usage.figures.broken or usage.figures.idle):
        yield f"No cost is counted for {', '.join(unpriced)}: set hourly_price on the fleet."
    if unread := [part.fleet.name for part in usage.fleets if not part.counts_jobs]:
        yield f"No failed jobs are counted for {', '.join(unread)}: set logs or log_units."
    if any(downtime.is_final for downtime in usage.figures.downtimes):
        yield "A deleted machine's empty place is not counted as downtime."
    if usage.is_sampled:
        yield "Between two sweeps, a machine is assumed to have stayed as it was."
    if usage.is_cut:
        yield "The report begins later than you asked, because keep_history keeps nothing older."
