"""Find a config file, decode it however it was saved, and find the line that sets a key."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from fleetwatch.util.text import decode

KeyPath = tuple[str | int, ...]

_HEADER = re.compile(r"\s*(\[\[?)([^\]]+)\]")
_ASSIGNMENT = re.compile(r"""([\w"'.\s-]+)=""")
_MOST_BYTES = 2 << 20


class ConfigError(Exception):
    """The message names the file, the place, the cause and a hint."""


def find(given: Path | None) -> Path:
    named = given or os.environ.get("FLEETWATCH_CONFIG")
    if named:
        return Path(os.path.expanduser(named))
    xdg = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    places = [
        Path("fleetwatch.toml"),
        Path(xdg, "fleetwatch/config.toml"),
        Path("/etc/fleetwatch/config.toml"),
    ]
    for place in places:
        if os.path.lexists(place):
            return place
    raise ConfigError(
        f"no config file at {', '.join(map(str, places))}. `fleetwatch init` writes one; "
        "or name it with --config or FLEETWATCH_CONFIG."
    )


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if len(raw) > _MOST_BYTES:
        raise ConfigError(
            f"{path}: is over {_MOST_BYTES >> 20} MB, the limit for a config. Check the path, "
            "or write hosts as ranges such as gpu[01-16]."
        )
    try:
        text = decode(raw, "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text).lstrip("\ufeff")


def lines_of(text: str, keys: Iterable[KeyPath]) -> list[int]:
    """For each key, the line that sets it, or else the nearest table around it, or else 0."""
    lines = dict(_keys(text))
    return [
        next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), 0)
        for key in keys
    ]


def _keys(text: str) -> Iterator[tuple[KeyPath, int]]:
    # tomli keeps no positions. This scan serves messages only, on text known to be valid.
    table: KeyPath = ()
    entries: Counter[str] = Counter()
    for number, line in enumerate(text.split("\n"), start=1):
        if header := _HEADER.match(line):
            first, *rest = _parts(header[2])
            if header[1] == "[[" and not rest:
                entries[first] += 1
                if entries[first] == 1:
                    yield (first,), number
            table = (first, entries[first] - 1, *rest) if entries[first] else (first, *rest)
            yield table, number
        elif assignment := _ASSIGNMENT.match(line):
            yield (*table, *_parts(assignment[1])), number


def _parts(dotted: str) -> list[str]:
    return [part.strip(" \t\"'") for part in dotted.split(".")]
