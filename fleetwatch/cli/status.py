"""`fleetwatch status`: read the store, once or again and again."""

import asyncio
import json
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from rich.text import Text

from fleetwatch.cli import reading, targets
from fleetwatch.cli.process import on_stop_signal, reader_has_gone, say
from fleetwatch.jobs.ledger import standings
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import count, plain
from fleetwatch.notify.sentences import stamped
from fleetwatch.reports import folding, snapshot
from fleetwatch.reports.snapshot import Snapshot
from fleetwatch.reports.terminal import board, layout
from fleetwatch.reports.terminal.board import Board
from fleetwatch.store.errors import StoreError

_EVERY = 2.0
_REST = 5  # times as long as a reading took, so that watching a huge fleet stays cheap


@dataclass(frozen=True, slots=True)
class Status:
    names: Sequence[str]
    in_full: bool
    as_json: bool

    async def run(self, config_file: Path | None, watch: bool) -> ExitCode:
        config = reading.read_config(config_file)
        with closing(await reading.open_store(config)) as store:
            clock = await store.survey.clock()

            async def read() -> Board:
                whole = await snapshot.take(config.fleet, store, clock())
                return Board(whole, await standings(store, config))

            first = await read()
            if self.names:
                first = first.narrowed(*_chosen(self.names, first.snapshot))
            if watch:
                return await self._watch(read, first)
        if self.as_json:
            reading.write(f"{json.dumps(first.as_json())}\n")
        else:
            reading.write(f"{layout.painted(board.lines(first, in_full=self.in_full))}\n")
        return first.exit_code

    async def _watch(self, read: Callable[[], Awaitable[Board]], first: Board) -> ExitCode:
        from rich.console import Console

        stop, clock, console = asyncio.Event(), asyncio.get_running_loop().time, Console()
        on_stop_signal(stop.set, ExitCode.OK)
        is_live = sys.stdout.isatty() and not console.is_dumb_terminal and not self.as_json
        latest, told, trouble, took = first, None, "", 0.0
        if is_live:
            console.set_alt_screen(True)
        try:
            while not stop.is_set() and not reader_has_gone():
                if is_live:
                    self._draw(latest, trouble)
                elif (gist := (latest.gist, trouble)) != told:
                    told = gist
                    self._append(latest, trouble)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), max(_EVERY, _REST * took))
                began = clock()
                try:
                    latest, trouble = await read(), ""
                except StoreError as error:
                    trouble = f"The store cannot be read, so this is out of date: {error}"
                if first.choice:  # by id, so that a machine's end is not an error
                    latest = latest.narrowed(*first.choice)
                took = clock() - began
        finally:
            if is_live:
                console.set_alt_screen(False)
        return ExitCode.OK

    def _draw(self, latest: Board, trouble: str) -> None:
        top = [Text(stamped("Ctrl-C ends this."), "dim")]
        top += layout.paragraph(plain(trouble, 1000), board.LOUD) if trouble else []
        lines = [*top, *board.lines(latest, in_full=self.in_full)]
        columns, height = shutil.get_terminal_size()
        if len(lines) > height:
            hidden = count(len(lines) - height + 1, "more line")
            lines[height - 1 :] = [Text(f"... {hidden}; name a fleet or machines", "dim")]
        for line in lines:
            line.truncate(columns - 1)
        # Home, and overwrite: clearing the screen first would flicker.
        text = layout.painted(lines).replace("\n", "\x1b[K\n")
        print(f"\x1b[H{text}\x1b[J", end="", flush=True)

    def _append(self, latest: Board, trouble: str) -> None:
        if trouble:
            say(f"fleetwatch: {trouble}", sys.stderr)
        elif self.as_json:
            say(json.dumps(latest.as_json()))
        else:
            text = layout.painted(board.lines(latest, in_full=self.in_full))
            say(f"{stamped('')}\n{text}\n")


def _chosen(names: Sequence[str], whole: Snapshot) -> tuple[set[str], set[str]]:
    """The fleets that are meant whole, and the ids of machines."""
    records = {fleet.name: [each.record for each in fleet.machines] for fleet in whole.fleets}
    for debt in whole.abandoned:
        records.setdefault(debt.record.fleet, []).append(debt.record)
    machines, exact = set(), []
    for name in names:
        # Reading harms nothing, so a name may be shared, a pattern, or as the table shortens it.
        pattern = name.replace(folding.GAP, "*").replace("[", "[[]")
        matches = {
            each.record.machine.id
            for each in whole.machines
            if fnmatchcase(each.record.machine.name, pattern)
        }
        machines |= matches
        if not matches or name in records:
            exact.append(name)
    fleets = {name for name in exact if name in records}
    rest = [name for name in exact if name not in fleets]
    hint = "; a machine is known once a sweep has listed it"
    found = targets.among(rest, records, hint) if rest else []
    fleets |= {each.fleet for each in found if each.is_fleet}
    return fleets, machines | {each.machine_id for each in found if each.machine_id}
