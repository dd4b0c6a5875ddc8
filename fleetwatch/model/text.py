"""Reading and wording of text, shared by every layer."""

import codecs
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import pairwise

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins with UTF-16's mark, so it must come first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(raw: bytes) -> str:
    """Of a file that begins so, however Windows saved it."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a NUL in every other byte.
    even, odd = (raw[start::2].count(0) for start in (0, 1))
    if abs(even - odd) > len(raw) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def plain(text: str, limit: int = 400) -> str:
    """Make text from a guest or a cloud one short line that no terminal will obey."""
    line = " ".join(text[: limit * 4].split())
    line = "".join("?" if unicodedata.category(char)[0] == "C" else char for char in line)
    return line if len(line) <= limit else line[: limit - 3] + "..."


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    close = get_close_matches(typed.lower(), list(choices), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def and_more(left_out: int) -> str:
    """The end of a list that was cut short, if it was."""
    return f" and {left_out:,} more" if left_out > 0 else ""


def span(seconds: float) -> str:
    """A rough duration, for a sentence: "90 s", "3 min", "5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"


def length(seconds: float) -> str:
    """A measured duration, to two units: "9 s", "3 min 20 s", "4 h 58 min", "12 d 3 h"."""
    whole = round(seconds)
    for (unit, size), (lesser_unit, lesser_size) in pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // lesser_size
            return f"{whole // size:,} {unit}" + (f" {rest} {lesser_unit}" if rest else "")
    return f"{whole} s"
