"""What `why` prints: a few sentences, and then the evidence."""

import shutil
import sys
import textwrap
from collections.abc import Iterator

from fleetwatch.model.text import plain
from fleetwatch.reports.times import dated
from fleetwatch.reports.why.answer import Answer

_WIDEST = 100


def lines(answer: Answer) -> Iterator[str]:
    yield from map(_fitted, answer.sentences)
    if answer.timeline:
        yield ""
    for step in answer.timeline:
        stamp = f"{dated(step.at)}  "
        yield _fitted(f"{stamp}{step.text} [{plain(step.source)}]", indent=len(stamp))


def _fitted(text: str, indent: int = 0) -> str:
    if not sys.stdout.isatty():
        return text
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), indent + 20)
    return textwrap.fill(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
