"""An outcome for people: a table, worst first, and one summary line."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from fleetwatch.model.health import Verdict
from fleetwatch.model.text import count, plain
from fleetwatch.policy.standing import Standing

_HEADINGS = ("MACHINE", "FLEET", "POWER", "VERDICT")
_STYLES = {
    "move": "bold red",
    "reboot": "red",
    "unknown": "magenta",
    "warn": "yellow",
    "healthy": "green",
}
_NARROWEST_NOTE = 30


def in_order(machines: Sequence[Standing], news: Collection[str] = ()) -> list[Standing]:
    def key(machine: Standing) -> tuple[object, ...]:
        record = machine.record
        return (
            not machine.needs_attention,
            record.machine.id not in news,
            (record.verdict or Verdict.UNKNOWN).rank,
            record.fleet,
            record.machine.name,
        )

    return sorted(machines, key=key)


def table(machines: Sequence[Standing]) -> str:
    rows = [(_HEADINGS, "NOTE"), *((_cells(each), plain(each.note, 1000)) for each in machines)]
    widths = [max(cell_len(cells[column]) for cells, _ in rows) + 2 for column in range(4)]
    console = Console(highlight=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(Text("\n").join(_line(cells, note, widths) for cells, note in rows), end="")
    return captured.get()


def _cells(machine: Standing) -> tuple[str, ...]:
    record = machine.record
    name = plain(record.machine.name, 64)
    return (name, record.fleet, record.machine.power, record.verdict or "-")


def _line(cells: Sequence[str], note: str, widths: Sequence[int]) -> Text:
    line = Text()
    for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
        line.append(cell, _STYLES.get(cell) if _HEADINGS[column] == "VERDICT" else None)
        line.append(" " * (width - cell_len(cell)))
    room = shutil.get_terminal_size().columns - sum(widths)
    if sys.stdout.isatty() and room >= _NARROWEST_NOTE:
        note = ("\n" + " " * sum(widths)).join(textwrap.wrap(note, room))
    line.append(note)
    line.rstrip()
    return line


def summary(machines: Sequence[Standing]) -> str:
    return (
        f"{count(len(machines), 'machine')}{': ' if machines else ''}{', '.join(_tally(machines))}"
    )


def _tally(machines: Sequence[Standing]) -> Iterator[str]:
    verdicts = Counter(machine.record.verdict for machine in machines)
    for verdict in (*reversed(Verdict), None):
        if verdicts[verdict]:
            yield f"{verdicts[verdict]:,} {verdict or 'not running'}"
