"""Columns and paragraphs that fit a terminal. In a pipe, a row stays one line and has no colour."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from fleetwatch.util.text import plain

# PART terminal.layout

Cell = str | tuple[str, str]  # its text, or that and a style

_WIDEST_PROSE = 100
_NARROWEST_NOTE = 30
_INDENT = "    "


def width() -> int | None:
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else None


def paragraph(text: str, style: str = "", indent: str = "") -> list[Text]:
    room = width()
    lines = _wrap(text, room - len(indent)) if room else [text]
    return [Text.assemble(indent, (line, style)) for line in lines]


def wrap_prose(text: str, first: str = "", indent: int | None = None) -> str:
    """`first` leads the first line. Paths and `commands` stay whole, so that they can be pasted."""
    glued = re.sub(r"`[^`]{1,60}`", lambda match: match[0].replace(" ", "\0"), plain(text, 2000))
    return textwrap.fill(
        glued,
        max(min(shutil.get_terminal_size().columns, _WIDEST_PROSE), 40),
        initial_indent=first,
        subsequent_indent=" " * (len(first) if indent is None else indent),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def columns(
    rows: Sequence[Sequence[Cell]],
    right: Collection[int] = (),
    *,
    heading: bool = True,
    wrap: bool = True,
) -> Iterator[Text]:
    """The last column is a note. Unless it is to be pasted, it wraps."""
    cells = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(row[at][0]) for row in cells) for at in range(len(cells[0]) - 1)]
    taken, room = sum(widths) + 2 * len(widths), width() if wrap else None
    for number, (*fixed, (note, note_style)) in enumerate(cells, not heading):
        line = Text(style="" if number else "bold")
        for at, ((text, style), size) in enumerate(zip(fixed, widths, strict=True)):
            padding = " " * (size - cell_len(text))
            line.append(padding if at in right else "").append(text, style)
            line.append("  " if at in right else f"{padding}  ")
        below: list[str] = []
        if room is None or cell_len(note) <= room - taken:
            line.append(note, note_style)
        elif room - taken >= _NARROWEST_NOTE:
            first, *rest = _wrap(note, room - taken)
            line.append(first, note_style)
            below = [" " * taken + part for part in rest]
        elif number:
            below = [_INDENT + part for part in _wrap(note, room - len(_INDENT))]
        line.rstrip()
        yield line
        yield from (Text(part, note_style) for part in below)


def _wrap(text: str, room: int) -> list[str]:
    return textwrap.wrap(text, room, break_on_hyphens=False)


def render(lines: Iterable[Text]) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return "\n".join(line.plain for line in lines)
    from rich.console import Console

    console = Console(highlight=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(Text("\n").join(lines), end="")
    return captured.get()
