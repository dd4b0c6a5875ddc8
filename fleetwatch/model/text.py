"""Wording shared by every layer."""

import unicodedata


def plain(text: str, limit: int = 400) -> str:
    """Make text from a guest or a cloud one short line that no terminal will obey."""
    line = " ".join(text[: limit * 4].split())
    line = "".join("?" if unicodedata.category(char)[0] == "C" else char for char in line)
    return line if len(line) <= limit else line[: limit - 3] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"
