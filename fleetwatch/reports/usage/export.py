"""A report for programs and spreadsheets. These fields are public: only add to them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fleetwatch.model.events import timestamp
from fleetwatch.reports.spreadsheet import as_csv
from fleetwatch.reports.timeline import DowntimeKind, RepairOutcome, TimelineState
from fleetwatch.reports.usage import HOUR, Delay, Figures, FleetUsage, MachineUsage, Usage
from fleetwatch.reports.usage.goodput import LOSSES, Goodput, JobTime
from fleetwatch.reports.usage.offenders import offenders_json
from fleetwatch.reports.usage.support import support_text

Fields = dict[str, Any]


def usage_json(usage: Usage) -> Fields:
    return {
        "since": timestamp(usage.since),
        "until": timestamp(usage.until),
        "currency": usage.currency,
        "total": _figures(usage.figures, usage.is_sampled) | _bill(usage.figures),
        "fleets": [
            {
                "name": fleet.fleet.name,
                **_figures(fleet.figures, fleet.is_sampled),
                **_extras(fleet),
                **_bill(fleet.figures),
                "failed_jobs_counted": fleet.counts_jobs,
                "higher_modes": [asdict(done) for done in fleet.higher_modes],
            }
            for fleet in usage.fleets
        ],
        "machines": [
            _machine(machine, fleet) | _bill(machine.figures)
            for fleet in usage.fleets
            for machine in fleet.machines
        ],
        "jobs": [_job(job, fleet) for fleet in usage.fleets for job in fleet.goodputs],
        "bad_cards": [
            {
                "fleet": fleet.fleet.name,
                "machine": card.machine,
                "machine_id": card.machine_id,
                "card": card.card,
                "found": timestamp(card.found),
                "code": card.code,
                "message": card.message,
                "support": support_text(card.support),
            }
            for fleet in usage.fleets
            for card in fleet.bad_cards
        ],
        "repeat_offenders": [
            offender
            for fleet in usage.fleets
            for offender in offenders_json(fleet.fleet.name, fleet.offenders)
        ],
    }


def usage_csv(usage: Usage) -> str:
    rows = list(_rows(usage))
    columns = list(rows[0]) if rows else []
    return as_csv([columns, *([row.get(name) for name in columns] for row in rows)])


def _rows(usage: Usage) -> Iterator[Fields]:
    span = {"since": timestamp(usage.since), "until": timestamp(usage.until)}
    shared = {"currency": usage.currency, **span}
    for fleet in usage.fleets:
        names = {"row": "fleet", "fleet": fleet.fleet.name, "name": None, "id": None}
        figures = _figures(fleet.figures, fleet.is_sampled) | _extras(fleet)
        yield names | figures | shared | _bill(fleet.figures)  # later columns go at the end
        for machine in fleet.machines:
            cards = sum(card.machine_id == machine.timeline.id for card in fleet.bad_cards)
            row = {"row": "machine", **_machine(machine, fleet), "bad_cards": cards}
            yield row | shared | _bill(machine.figures)


def _machine(machine: MachineUsage, fleet: FleetUsage) -> Fields:
    timeline = machine.timeline
    names = {"name": timeline.name, "id": timeline.id, "fleet": timeline.fleet}
    return names | _figures(machine.figures, fleet.is_sampled)


def _bill(figures: Figures) -> Fields:
    return {
        "billed_hours": round(figures.billed / HOUR, 4),
        "total_cost_estimate": _rounded(figures.spend, 4),
        "idle_hours": round(figures.idle / HOUR, 4),
        "idle_cost_estimate": _rounded(figures.idle_cost, 4),
    }


def _job(goodput: Goodput, fleet: FleetUsage) -> Fields:
    hours = {use: round(seconds / HOUR, 4) for use, seconds in goodput.seconds.items()}
    return {
        "name": goodput.job,
        "fleet": fleet.fleet.name,
        "goodput": round(goodput.share, 6),
        "wanted_hours": round(goodput.wanted / HOUR, 4),
        "running_hours": hours[JobTime.RUNNING],
        **{f"lost_to_{use}_hours": hours[use] for use in LOSSES},
        "hours_are_estimates": fleet.is_sampled,
    }


def _extras(fleet: FleetUsage) -> Fields:
    return {
        "bad_cards": len(fleet.bad_cards),
        "generations_lost": fleet.generations_lost,
        "generations_failed": fleet.generations_failed,
        "failed_tasks": fleet.failed_tasks,
        "hourly_price": fleet.fleet.hourly_price,
    }


def _figures(figures: Figures, is_sampled: bool) -> Fields:
    fields: Fields = {
        "availability": _rounded(figures.availability, 6),
        **{f"{state}_hours": round(figures.seconds[state] / HOUR, 4) for state in TimelineState},
        "hours_are_estimates": is_sampled,
        "broken_hours": round(figures.broken / HOUR, 4),
        "broken_cost_estimate": _rounded(figures.cost, 4),
        "halted_hours": round(figures.halted / HOUR, 4),
        "halted_cost_estimate": _rounded(figures.halted_cost, 4),
        "failed_jobs_estimate": round(figures.failed_jobs),
        **{f"{kind}s": len(figures.of(kind)) for kind in DowntimeKind},
        "evictions_unconfirmed": sum(downtime.is_probable for downtime in figures.downtimes),
        "repairs": figures.repairs.total(),
        **{f"repairs_{outcome}": figures.repairs[outcome] for outcome in RepairOutcome},
    }
    for kind in (DowntimeKind.EVICTION, DowntimeKind.FAULT):
        detect = figures.to_detect(kind)
        fields |= _delay(f"{kind}_detect", detect)
        fields[f"{kind}_detect_is_upper_bound"] = detect and detect.is_bound
        fields |= _delay(f"{kind}_recover", figures.to_recover(kind))
    return fields


def _delay(name: str, delay: Delay | None) -> Fields:
    return {
        f"{name}_median_s": delay and round(delay.median, 1),
        f"{name}_worst_s": delay and round(delay.worst, 1),
    }


def _rounded(value: float | None, places: int) -> float | None:
    return None if value is None else round(value, places)
