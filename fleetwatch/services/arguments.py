"""Parse the durations and times that a person gives to a command."""

from fleetwatch.config.values import parse_duration
from fleetwatch.model.text import plain
from fleetwatch.reports import times
from fleetwatch.services.errors import UsageError


def duration_option(flag: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{flag} {plain(text)} {error}") from None


def time_option(flag: str, typed: str | None, now: float) -> times.Period | None:
    if typed is None:
        return None
    try:
        return times.parse(typed, now)
    except times.BadTime as error:
        raise UsageError(f'{flag} "{plain(typed, 80)}" {error}') from None
