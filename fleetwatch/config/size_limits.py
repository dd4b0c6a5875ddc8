"""Limits on what a config holds, so that a file made by a runaway script is refused at once."""

from collections.abc import Iterator
from typing import Any

from fleetwatch.config.hosts import MOST_NAMED, names_too_many

_MOST_KEYS = 20_000
_MOST_VALUES = 100_000
_INTEGERS = range(-(2**63), 2**63)  # TOML's own limit, and the store's

NUMBER_TOO_LONG = "has a whole number of more than 18 digits. Correct it, or put it in quotes."


def exceeded_by(document: dict[str, Any]) -> str | None:
    """The limit that a parsed config is over, if any, with a hint."""
    keys = 0
    hosts: list[str] = []
    for count, (key, value) in enumerate(_values(document)):
        if isinstance(value, dict):
            keys += len(value)
        elif isinstance(value, int) and value not in _INTEGERS:
            return NUMBER_TOO_LONG
        elif key == "hosts" and isinstance(value, str):
            hosts.append(value)
        if keys > _MOST_KEYS:
            return f"has more than {_MOST_KEYS:,} keys. Check the path, or split the config."
        if count > _MOST_VALUES:
            return f"has more than {_MOST_VALUES:,} values. Check the path, or split the config."
    if names_too_many(hosts):
        return f"names more than {MOST_NAMED:,} hosts. Check its ranges, or split the config."
    return None


def _values(document: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Every table, list and value, with the key that it is under."""
    unvisited: list[tuple[str, object]] = [("", document)]
    while unvisited:
        key, value = unvisited.pop()
        yield key, value
        if isinstance(value, dict):
            unvisited += value.items()
        elif isinstance(value, list):
            unvisited += ((key, item) for item in value)
