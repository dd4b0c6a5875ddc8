"""`fleetwatch report`: what happened, and what it cost."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from rich.text import Text

from fleetwatch.cli import reading, targets
from fleetwatch.cli.process import UsageError, say
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import count, plain
from fleetwatch.reports.folding import short_names
from fleetwatch.reports.terminal import layout
from fleetwatch.reports.times import dated
from fleetwatch.reports.usage import export, words
from fleetwatch.reports.usage.figures import FleetUsage, Usage, gather
from fleetwatch.reports.usage.page import DOCTYPE, page

_WEEK = 7 * 86400
_MOST_MACHINES, _MOST_CARDS = 10, 3
_HEADINGS = ("MACHINE", "UP", "EVICT", "FAULT", "REPAIR", "FAILED", "BROKEN")


@dataclass(frozen=True, slots=True)
class Request:
    fleets: Sequence[str]
    since: str | None
    until: str | None
    in_full: bool
    as_json: bool
    as_csv: bool
    html: Path | None

    async def run(self, config_file: Path | None) -> ExitCode:
        if self.as_json + self.as_csv + (self.html is not None) > 1:
            raise UsageError("give only one of --json, --csv and --html")
        config = reading.read_config(config_file)
        named = {each.name: each for each in (targets.fleet_named(n, config) for n in self.fleets)}
        with closing(await reading.open_store(config)) as store:
            at = (await store.survey.clock())()
            asked, until = self._range(at.wall)
            kept = at.wall - config.keep_history
            if until <= kept:
                raise UsageError(f"keep_history keeps nothing from before {dated(kept)}")
            fleets = [*named.values()] or config.fleet
            usage = await gather(fleets, store, at, max(asked, kept), until, config.currency)
        self._give(replace(usage, is_cut=asked < kept))
        return ExitCode.OK

    def _range(self, now: float) -> tuple[float, float]:
        since = reading.time_option("--since", self.since, now)
        until = reading.time_option("--until", self.until, now)
        end = min(until.end, now) if until else now
        start = since.start if since else end - _WEEK
        if start >= end:
            raise UsageError(f"--since, {dated(start)}, must be before the end, {dated(end)}")
        return start, end

    def _give(self, usage: Usage) -> None:
        if self.as_json:
            reading.write(f"{json.dumps(export.document(usage))}\n")
        elif self.as_csv:
            reading.write(export.spreadsheet(usage).encode())  # a file is UTF-8 in any locale
        elif self.html is None:
            reading.write(f"{layout.painted(_text(usage, self.in_full))}\n")
        elif str(self.html) == "-":
            reading.write(page(usage, in_full=self.in_full).encode())
        else:
            _save(page(usage, in_full=self.in_full), self.html)
            say(f"{words.headline(usage)}\nWrote {plain(str(self.html))}.")


def _save(text: str, path: Path) -> None:
    named = plain(str(path))
    try:
        if path.is_file():
            with path.open("rb") as old:
                if old.read(len(DOCTYPE)).lower() not in (b"", DOCTYPE.encode()):
                    raise UsageError(f"{named} exists and is not a page; give --html another name")
        path.write_bytes(text.encode())
    except OSError as error:
        raise UsageError(f"cannot write {named}: {error.strerror}; name another file") from None


def _text(usage: Usage, in_full: bool) -> Iterator[Text]:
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
        names = [each.timeline.name for each in machines]
        labels = {name: plain(name, 256) for name in names} if in_full else short_names(names)
        rows = [[labels[e.timeline.name], *words.cells(e, fleet), ""] for e in machines]
        yield Text()
        yield from layout.columns([[*headings, ""], *rows], right=range(1, len(headings)))
        if rest:
            yield from layout.paragraph(f"{rest} --all lists them.")
