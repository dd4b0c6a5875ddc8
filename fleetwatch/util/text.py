"""Text: making it safe to print, wording numbers and lists, and decoding a user's file."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import pairwise

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def plain(text: str, limit: int = 400) -> str:
    """Make text from a guest or a cloud into one short line, with no control characters."""
    line = " ".join(text[: limit * 4].split())
    if not line.isprintable():
        line = "".join("?" if unicodedata.category(char)[0] == "C" else char for char in line)
    return line if len(line) <= limit else line[: limit - 3] + "..."


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    close = get_close_matches(typed.lower(), list(choices), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def and_more(left_out: int) -> str:
    """The end of a list that was cut short, if it was."""
    return f" and {left_out:,} more" if left_out > 0 else ""


def name_list(names: Sequence[str], most: int = 3) -> str:
    """For example "a, b and c", or "a, b, c and 2 more"."""
    if len(names) > most:
        return ", ".join(names[:most]) + and_more(len(names) - most)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def duration(seconds: float) -> str:
    """A rough duration, for a sentence: "90 s", "3 min", "5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"


def precise_duration(seconds: float) -> str:
    """A measured duration, to two units: "9 s", "3 min 20 s", "4 h 58 min", "12 d 3 h"."""
    whole = round(seconds)
    for (unit, size), (lesser_unit, lesser_size) in pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // lesser_size
            return f"{whole // size:,} {unit}" + (f" {rest} {lesser_unit}" if rest else "")
    return f"{whole} s"


def decode(raw: bytes, errors: str = "replace") -> str:
    """A user's file as text, whether it was saved as UTF-8, UTF-16 or UTF-32, with a BOM or not."""
    # Statistical detectors mistake some ASCII tokens for UTF-16, and give up on one stray byte.
    return raw.decode(json.detect_encoding(raw), errors)
