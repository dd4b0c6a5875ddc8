"""What `events` prints: sentences, JSON lines or CSV."""

import json
import os
import sys
from collections.abc import Sequence

from fleetwatch.model.events import Entry, Event
from fleetwatch.notify.messages import sentence
from fleetwatch.reports.spreadsheet import as_csv
from fleetwatch.reports.times import local_timestamp, seconds_of

_COLUMNS = ("seq", "ts", *Event.__slots__)
CSV_HEADER = as_csv([_COLUMNS])


def json_lines(entries: Sequence[Entry]) -> str:
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


def csv_rows(entries: Sequence[Entry]) -> str:
    return as_csv(map(entry.get, _COLUMNS) for entry in entries)


def sentences(entries: Sequence[Entry]) -> str:
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    has_colour = is_terminal and not os.environ.get("NO_COLOR")
    form = "\x1b[2m{}\x1b[0m  {}\n" if has_colour else "{}  {}\n"
    return "".join(
        form.format(local_timestamp(seconds_of(entry["ts"])), sentence(entry)) for entry in entries
    )
