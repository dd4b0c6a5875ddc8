"""`events`: the log, filtered, for people, programs or spreadsheets."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from fleetwatch.cli import reading
from fleetwatch.cli.process import UsageError, on_stop_signal, reader_has_gone, say
from fleetwatch.config.settings import Config
from fleetwatch.model.catalogue import SENTENCES
from fleetwatch.model.event import Entry, Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import did_you_mean, plain
from fleetwatch.notify.sentences import sentence
from fleetwatch.reports.spreadsheet import as_csv
from fleetwatch.reports.times import dated, seconds_of
from fleetwatch.store.history import History, Selection
from fleetwatch.store.store import Store

_COLUMNS = ("seq", "ts", *Event.__slots__)
_ON_A_SCREEN = 50
_BEFORE_FOLLOWING = 10
_POLL_SECONDS = 0.25

Render = Callable[[Sequence[Entry]], str]


@dataclass(frozen=True, slots=True)
class Filters:
    since: str | None
    until: str | None
    fleets: Sequence[str]
    machines: Sequence[str]
    kinds: Sequence[str]

    def names(self, name: str, machine_id: str) -> bool:
        return any(
            each in (machine_id, name) or fnmatchcase(name.lower(), each.lower())
            for each in self.machines
        )


async def show(
    filters: Filters,
    limit: int | None,
    follow: bool,
    json_lines: bool,
    csv: bool,
    config_file: Path | None,
) -> ExitCode:
    if json_lines and csv:
        raise UsageError("--json and --csv are two formats; give one")
    if follow and filters.until:
        raise UsageError("--follow has no end; leave out --until")
    config = reading.read_config(config_file)
    render = _json if json_lines else _csv if csv else _sentences
    is_read = render is _sentences and sys.stdout.isatty()
    last = limit
    if limit is None and filters.since is None:
        last = _BEFORE_FOLLOWING if follow else _ON_A_SCREEN if is_read else None
    with closing(await reading.open_store(config)) as store:
        head, shown = await store.last_seq(), 0
        selection = await _selection(filters, config, store.history)
        reading.write(as_csv([_COLUMNS]) if csv else "")
        async for page in store.history.pages(selection, last=last, up_to=head):
            if not reading.write(render(page)):
                return ExitCode.OK
            shown += len(page)
        if follow:
            await _follow(store, head, selection, filters, render)
        elif is_read and not shown:
            say("No event matches.", sys.stderr)
        elif is_read and shown == last and limit is None:
            say(f"These are the latest {shown}; --since or -n gives more.", sys.stderr)
    return ExitCode.OK


async def _selection(filters: Filters, config: Config, history: History) -> Selection:
    now = time.time()
    since = reading.time_option("--since", filters.since, now)
    until = reading.time_option("--until", filters.until, now)
    if since and until and since.start > until.end:
        raise UsageError(
            f"--since is {dated(since.start)}, after --until, {dated(until.end)}; give their dates"
        )
    logged = await history.kinds()
    fleets = {each.name for each in config.fleet} | {fleet for fleet, _ in logged}
    for name in filters.fleets:
        _require(name in fleets, "fleet", name, fleets)
    names = {*SENTENCES, *(kind for _, kind in logged)}
    kinds = [form for each in filters.kinds for form in _forms(each, names)]
    machines = await history.machines() if filters.machines else []
    for name in filters.machines:
        one = replace(filters, machines=[name])
        is_known = any(one.names(each.name, each.id) for each in machines)
        _require(is_known, "machine", name, {each.name for each in machines})
    ids = {each.id for each in machines if filters.names(each.name, each.id)}
    return Selection(
        since.start if since else None,
        until.end if until else None,
        filters.fleets or None,
        ids or None,
        kinds or None,
    )


def _forms(pattern: str, names: Collection[str]) -> list[str]:
    """Either half of a name will do: "machine", or "evicted"."""
    forms = [form.format(pattern.lower()) for form in ("{}", "{}.*", "*.{}")]
    is_known = any(map(Selection(kinds=forms).admits_kind, names))
    _require(is_known, "kind of event", pattern, {*names, *(n.partition(".")[2] for n in names)})
    return forms


def _require(is_known: bool, noun: str, typed: str, choices: Collection[str]) -> None:
    if not is_known:
        raise UsageError(plain(f"no {noun} is named {typed}{did_you_mean(typed, choices)}"))


async def _follow(
    store: Store, seq: int, selection: Selection, filters: Filters, render: Render
) -> None:
    """Numbers are committed in order, so reading on from the last one misses nothing."""
    stopped = asyncio.Event()
    on_stop_signal(stopped.set, ExitCode.OK)
    selection = replace(selection, machine_ids=None)  # a new machine may take a wanted name

    def is_wanted(entry: Entry) -> bool:
        machine = entry.get("machine", ""), entry.get("machine_id", "")
        is_named = not filters.machines or (all(machine) and filters.names(*machine))
        return is_named and selection.admits(entry)

    while not stopped.is_set() and not reader_has_gone():
        if entries := await store.events_after(seq):
            reading.write(render([each for each in entries if is_wanted(each)]))
            seq = entries[-1]["seq"]
        else:
            await asyncio.sleep(_POLL_SECONDS)


def _json(entries: Sequence[Entry]) -> str:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


def _csv(entries: Sequence[Entry]) -> str:
    return as_csv(map(entry.get, _COLUMNS) for entry in entries)


def _sentences(entries: Sequence[Entry]) -> str:
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    form = (
        "\x1b[2m{}\x1b[0m  {}\n" if has_colour and os.environ.get("TERM") != "dumb" else "{}  {}\n"
    )
    return "".join(form.format(dated(seconds_of(each["ts"])), sentence(each)) for each in entries)
