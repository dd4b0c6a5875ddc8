"""CSV that a spreadsheet opens as data, whatever a guest or a cloud put in it."""

import csv
import io
import json
import re
from collections.abc import Iterable

# Also the characters that change the direction of text, with which a cell can read as another.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
# Where the list separator is a semicolon or a tab, a cell also begins after one of those.
_FORMULA = re.compile('(^|[;\t\n])(?=[\\s"]*[=+\\-@\uff1d\uff0b\uff0d\uff20])')


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """RFC 4180, with a line end after each row."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    return _FORMULA.sub(r"\1'", _CONTROLS.sub("?", text))
