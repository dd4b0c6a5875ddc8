"""A report as one HTML file, with no script and nothing to fetch.

The charts are inline SVG. Their widths are in percent, so they stretch and their text does not.
"""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from html import escape
from importlib.resources import files
from itertools import pairwise

from fleetwatch import __version__
from fleetwatch.model.names import short_names
from fleetwatch.reports.timeline import DowntimeKind, RepairOutcome, Span, Timeline, TimelineState
from fleetwatch.reports.usage import HOUR, UNAVAILABLE, FleetUsage, MachineUsage, Usage, text
from fleetwatch.reports.usage.offenders import OFFENDERS_TITLE, offender_name
from fleetwatch.reports.usage.support import support_text
from fleetwatch.util.text import plain, plural, precise_duration

_MOST_MACHINES, _MOST_CARDS = 25, 25
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
DOCTYPE = "<!doctype html>"
_DAY = 24 * HOUR
_STEPS = (1, 10, 60, 300, 900, 1800, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, _DAY, 2 * _DAY)
_MOST_BARS, _MOST_TICKS = 64, 8
_THINNEST = 0.25  # the least width of a span, in percent: two minutes in a week must still show
_TOP, _FLOOR = 8, 148
_BACKDROP = (TimelineState.UP, TimelineState.OFF, TimelineState.UNWATCHED)
# Textures, so that no state is identified by its colour alone.
_TEXTURES = {
    TimelineState.REPAIRING: "M0 6L6 0M-1 1L1 -1M5 7L7 5",
    TimelineState.DOWN: "M0 3H6",
    TimelineState.STARTING: "M3 0V6",
    TimelineState.UNKNOWN: "M2 3H4",
    TimelineState.UNWATCHED: "M0 0L6 6M-1 5L1 7M5 -1L7 1",
    TimelineState.FAULTY: "M0 0L6 6M0 6L6 0",
}


def usage_html(usage: Usage, *, in_full: bool = False) -> str:
    style = files(__package__).joinpath("page.css").read_text()
    parts = [
        f'{DOCTYPE}\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        _tag("title", f"Fleet report, {text.period(usage)}"),
        f"<style>{style}</style></head><body>{_textures()}<main><header>",
        _tag("h1", "Fleet report"),
        _tag("p", text.period(usage), "muted"),
        "</header>",
        *_tiles(usage),
        *(part for fleet in usage.fleets for part in _fleet(fleet, usage, in_full)),
        "<footer>",
        *(_tag("p", note) for note in text.notes(usage)),
        _tag("p", f"Made by fleetwatch {__version__}."),
        "</footer></main></body></html>\n",
    ]
    return "\n".join(parts)


def _tag(name: str, content: str, kind: str = "", title: str = "") -> str:
    """An HTML element, with its text cleaned and escaped."""
    attributes = f' class="{kind}"' if kind else ""
    attributes += f' title="{escape(plain(title))}"' if title else ""
    return f"<{name}{attributes}>{escape(plain(content, 1000))}</{name}>"


def _tiles(usage: Usage) -> Iterator[str]:
    figures, is_estimate = usage.figures, usage.is_sampled
    if not figures.watched and not figures.downtimes:
        yield _tag("p", text.headline(usage), "alarm")
        return
    broken = text.hours(figures.broken, is_estimate) if figures.broken else "0 h"
    cost = (broken, "billed while they could not work")
    if figures.cost is not None:
        cost = (text.money(figures.cost, usage.currency), f"{broken} billed")
    evictions, faults = len(figures.of(DowntimeKind.EVICTION)), len(figures.of(DowntimeKind.FAULT))
    back, repairs = figures.to_recover(DowntimeKind.EVICTION), figures.repairs
    succeeded = (
        f"{repairs[RepairOutcome.SUCCEEDED]:,} of {plural(repairs.total(), 'repair')} succeeded"
    )
    lost = f"{text.hours(figures.unavailable, is_estimate)} of machine time lost"
    is_counted = any(fleet.counts_jobs for fleet in usage.fleets)
    jobs = (text.jobs(figures), "counted from logs") if is_counted else ("-", "no log is read")
    no_repairs = "no repairs" if faults else ""
    tiles = [
        ("Available", text.percent(figures.availability, is_estimate), lost),
        ("Spent on broken machines", *cost),
        (
            "Evictions",
            f"{evictions:,}",
            f"fit again in {precise_duration(back.median)}" if back else "",
        ),
        ("Faults", f"{faults:,}", succeeded if repairs else no_repairs),
        ("Failed jobs", *jobs),
    ]
    if figures.spend is not None:
        billed = f"{text.hours(figures.billed, is_estimate)} billed"
        tiles.append(("Spent in all", text.money(figures.spend, usage.currency), billed))
    if figures.idle:
        wasted = "" if figures.idle_cost is None else text.money(figures.idle_cost, usage.currency)
        tiles.append(("Idle", text.hours(figures.idle, is_estimate), wasted))
    yield '<dl class="tiles">'
    for label, value, note in tiles:
        yield f"<div>{_tag('dt', label)}{_tag('dd', value, 'big')}{_tag('dd', note)}</div>"
    yield "</dl>"
    if figures.unwatched_share >= 0.01:
        said = f"{figures.unwatched_share:.0%} of the time was not watched, and is left out."
        yield _tag("p", said, "alarm")
    yield from (_tag("p", f"{said}.", "muted") for said in text.late_start(usage))


def _fleet(fleet: FleetUsage, usage: Usage, in_full: bool) -> Iterator[str]:
    settings = fleet.fleet
    about = _tag("span", f"{settings.cloud}, {settings.mode} mode", "muted")
    yield f"<section><h2>{_tag('span', settings.name)} {about}</h2>"
    if not fleet.machines:
        yield _tag("p", "No machine of it is on record for this time.", "muted") + "</section>"
        return
    yield '<dl class="facts">'
    for label, said in text.fleet_facts(fleet, usage.currency):
        yield _tag("dt", label) + _tag("dd", said)
    yield "</dl>"
    machines, rest = text.worst_machines(fleet, None if in_full else _MOST_MACHINES)
    if machines:
        yield from _charts(fleet, machines, usage)
        further = [] if settings.hourly_price is None else [usage.currency]
        further += ["Idle"] if fleet.figures.idle else []
        labels = short_names(machine.timeline.name for machine in machines)
        rows = (
            [labels[machine.timeline.name], *text.cells(machine, fleet)] for machine in machines
        )
        yield from _table("Machines, worst first", [*text.HEADINGS, *further], rows, "numbers")
        yield _tag("p", rest, "muted") if rest else ""
    if cards := fleet.bad_cards[: None if in_full else _MOST_CARDS]:
        labels = short_names(card.machine for card in cards)
        rows = (
            [text.when(card.found), labels[card.machine], card.card or "not named", card.message]
            for card in cards
        )
        title = plural(len(fleet.bad_cards), "bad card")
        if len(cards) < len(fleet.bad_cards):
            title += f", the first {len(cards)}"
        yield from _table(title, ["Found", "Machine", "Card", "Fault"], rows, "cards")
        for card in cards:
            summary = f"For support: {labels[card.machine]}, {text.when(card.found)}"
            yield f"<details>{_tag('summary', summary)}"
            yield f"<pre>{escape(support_text(card.support))}</pre></details>"
    if offenders := fleet.offenders[: None if in_full else _MOST_MACHINES]:
        rows = (
            [str(offender.faults), offender_name(offender), text.when(offender.last_found)]
            for offender in offenders
        )
        yield from _table(OFFENDERS_TITLE, ["Faults", "Offender", "Last"], rows, "cards")
    yield "</section>"


def _charts(fleet: FleetUsage, machines: Sequence[MachineUsage], usage: Usage) -> Iterator[str]:
    timelines = [machine.timeline for machine in fleet.machines]
    began = min(
        (timeline.spans[0].began for timeline in timelines if timeline.spans), default=usage.since
    )
    scale = _Scale(began, usage.until)
    ticks, bars, step = _lost_time_chart(timelines, scale)
    axis = f"<span></span>{_axis(scale)}"
    legend = _legend([state for state in TimelineState if fleet.figures.seconds[state]])
    yield f"<figure>{_tag('h3', f'Machine time lost in each {precise_duration(step)}')}{legend}"
    yield f'<div class="chart">{ticks}{bars}{axis}</div></figure>'
    yield f'<figure>{_tag("h3", "What each machine went through")}<div class="chart">'
    labels = short_names(machine.timeline.name for machine in machines)
    for timeline in (machine.timeline for machine in machines):
        yield _tag("span", labels[timeline.name], "name", timeline.name) + _timeline_strip(
            timeline, scale
        )
    yield f"{axis}</div></figure>"


def _table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str
) -> Iterator[str]:
    yield f'{_tag("h3", title)}<div class="scroll"><table class="{kind}">'
    yield f"<thead><tr>{''.join(_tag('th', heading) for heading in headings)}</tr></thead><tbody>"
    for row in rows:
        yield f"<tr>{''.join(map(_cell, headings, row))}</tr>"
    yield "</tbody></table></div>"


def _cell(heading: str, content: str) -> str:
    """On a phone a row is folded, and each cell shows its title in place of the table's head."""
    return _tag("td", content, "nil" if content in ("0", "0.00") else "", heading)


@dataclass(frozen=True, slots=True)
class _Scale:
    """Maps a time to its place across a chart, in percent."""

    since: float
    until: float

    def __call__(self, moment: float) -> float:
        share = (moment - self.since) / max(self.until - self.since, 1e-3)
        return round(min(max(share, 0), 1) * 100, 3)

    def steps(self, most: int) -> tuple[int, list[float]]:
        """A round step that gives about `most` intervals, and the local times on that step."""
        lasted = self.until - self.since
        weeks = math.ceil(lasted / most / (7 * _DAY)) * 7 * _DAY
        step = next((seconds for seconds in _STEPS if lasted / seconds <= most), weeks)
        start = datetime.fromtimestamp(self.since)  # noqa: DTZ006 (local, across a clock change)
        midnight = start.replace(hour=0, minute=0, second=0, microsecond=0)
        first = int((start - midnight).total_seconds() // step)
        local = (
            midnight + timedelta(seconds=step * number) for number in range(first, first + most + 3)
        )
        moments = {moment.timestamp() for moment in local}
        return step, sorted(moment for moment in moments if self.since < moment < self.until)


def _textures() -> str:
    patterns = "".join(
        f'<pattern id="{state}" width="6" height="6" patternUnits="userSpaceOnUse">'
        f'<rect width="6" height="6" style="fill:var(--{state})"/>'
        + (f'<path d="{_TEXTURES[state]}"/>' if state in _TEXTURES else "")
        + "</pattern>"
        for state in TimelineState
    )
    return f'<svg class="defs" aria-hidden="true"><defs>{patterns}</defs></svg>'


def _legend(states: Sequence[TimelineState]) -> str:
    keys = "".join(
        f'<li><svg width="18" height="12">{_box(state, 0, 100, 0, 12)}</svg>{state}</li>'
        for state in states
    )
    return f'<ul class="legend">{keys}</ul>'


def _axis(scale: _Scale) -> str:
    step, ticks = scale.steps(_MOST_TICKS)
    labels = []
    for tick in (tick for tick in ticks if 3 < scale(tick) < 97):
        local = time.localtime(tick)
        form = "%H:%M" if step >= 60 else "%H:%M:%S"
        if local[3:6] == (0, 0, 0):
            form = f"{local.tm_mday} %b"
        x, said = f"{scale(tick)}%", time.strftime(form, local)
        labels.append(f'<line x1="{x}" x2="{x}" y2="4"/><text x="{x}" y="17">{said}</text>')
    return f'<svg class="axis" height="22" aria-hidden="true">{"".join(labels)}</svg>'


def _timeline_strip(timeline: Timeline, scale: _Scale) -> str:
    """One machine's timeline. Trouble is drawn last, with the most serious state on top."""
    order = [*_BACKDROP, *reversed(UNAVAILABLE)]
    boxes = "".join(
        _box(
            span.state,
            min(scale(span.began), 100 - _THINNEST),
            max(scale(span.ended) - scale(span.began), _THINNEST),
            0,
            16,
            _tooltip(span),
        )
        for span in sorted(timeline.spans, key=lambda span: order.index(span.state))
    )
    label = escape(f"The course of {plain(timeline.name)}")
    return f'<svg height="16" role="img" aria-label="{label}">{boxes}</svg>'


def _tooltip(span: Span) -> str:
    why = f": {plain(span.reason, 160)}" if span.reason else ""
    lasted = precise_duration(span.ended - span.began)
    return f"{text.when(span.began)}, {span.state} for {lasted}{why}"


def _lost_time_chart(timelines: Sequence[Timeline], scale: _Scale) -> tuple[str, str, int]:
    """Stacked bars of lost machine time. Returns the y axis, the bars, and the seconds per bar."""
    step, inner = scale.steps(_MOST_BARS)
    edges = [scale.since, *inner, scale.until]
    lost = _by_bar(timelines, edges)
    unit, name, top = _ceiling(max(sum(bar.values()) for bar in lost))
    ticks, drawn = [], list(_unwatched(timelines, scale))
    for share in (0, 0.5, 1):
        y = _FLOOR - share * (_FLOOR - _TOP)
        ticks.append(f'<text x="100%" y="{y + 4}">{top * share:,g} {name}</text>')
        drawn.append(f'<line x2="100%" y1="{y}" y2="{y}"/>')
    for (began, ended), bar in zip(pairwise(edges), lost, strict=True):
        y, width = float(_FLOOR), scale(ended) - scale(began)
        for state in (state for state in UNAVAILABLE if bar[state]):
            height = bar[state] / (top * unit) * (_FLOOR - _TOP)
            y -= height
            tooltip = f"{text.when(began)}: {text.hours(bar[state])} {state}"
            drawn.append(_box(state, scale(began) + width * 0.08, width * 0.84, y, height, tooltip))
    size = f'height="{_FLOOR + 1}"'
    return (
        f'<svg class="scale" {size} aria-hidden="true">{"".join(ticks)}</svg>',
        f'<svg {size} role="img" aria-label="Machine time lost">{"".join(drawn)}</svg>',
        step,
    )


def _by_bar(
    timelines: Sequence[Timeline], edges: Sequence[float]
) -> list[dict[TimelineState, float]]:
    bars: list[dict[TimelineState, float]] = [defaultdict(float) for _ in edges[1:]]
    for span in (
        span for timeline in timelines for span in timeline.spans if span.state in UNAVAILABLE
    ):
        for index in range(max(bisect_right(edges, span.began) - 1, 0), len(bars)):
            if edges[index] >= span.ended:
                break
            inside = min(span.ended, edges[index + 1]) - max(span.began, edges[index])
            bars[index][span.state] += inside
    return bars


def _ceiling(seconds: float) -> tuple[int, str, float]:
    """The top of an axis that fits `seconds`: a unit in seconds, its name, and a round number."""
    if seconds > HOUR:
        unit, name = HOUR, "h"
    else:
        unit, name = (60, "min") if seconds > 60 else (1, "s")
    power = 10 ** math.floor(math.log10(max(seconds / unit, 1)))
    return (
        unit,
        name,
        next(number * power for number in (2, 4, 6, 8, 10) if number * power * unit >= seconds),
    )


def _unwatched(timelines: Sequence[Timeline], scale: _Scale) -> Iterator[str]:
    gaps = {
        span.ended: span
        for timeline in timelines
        for span in timeline.spans
        if span.state is TimelineState.UNWATCHED
    }
    for gap in gaps.values():
        width = scale(gap.ended) - scale(gap.began)
        yield _box(gap.state, scale(gap.began), width, _TOP, _FLOOR - _TOP, _tooltip(gap))


def _box(
    state: TimelineState, x: float, width: float, y: float, height: float, tooltip: str = ""
) -> str:
    place = f'x="{x:.3f}%" width="{width:.3f}%" y="{y:.1f}" height="{height:.1f}"'
    title = f"<title>{escape(tooltip)}</title>" if tooltip else ""
    return f'<rect {place} fill="url(#{state})">{title}</rect>'
