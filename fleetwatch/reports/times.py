"""Times as people read and type them, in the local zone.

A typed time that could be read two ways is refused. General date parsers guess instead: 01/02 is
January, "14" is a day, an unknown zone is dropped.
"""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_EXAMPLES = 'write one such as "14:02", "yesterday 3pm", "2h ago" or "2026-03-01 14:02 UTC"'
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_AMOUNT = r"(\d+(?:\.\d+)?|an?(?= )) ?([a-z]+) ?"
_CLOCK = re.compile(
    r"(?<![\d:+])(?P<hour>\d\d?)(?=:\d\d| ?[ap]\.?m\b)(?::(?P<minute>\d\d))?"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?(?: ?(?P<half>[ap])\.?m\b\.?)?"
    r"(?: ?(?:utc|gmt)?(?P<offset>[+-]\d\d?(?::?\d\d)?)(?![\d-]))?"
)
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_YEAR_2000, _YEAR_2200 = 946_684_800, 7_258_118_400


class BadTime(ValueError):
    """A typed time that is refused. The message is written to follow the text that was typed."""


@dataclass(frozen=True, slots=True)
class Period:
    """A range of time. A typed "14:02" covers a minute, and "yesterday" a day."""

    start: float
    end: float

    def distance(self, moment: float) -> float:
        return max(self.start - moment, moment - self.end, 0)


def seconds_of(ts: str) -> float:
    return datetime.fromisoformat(ts).timestamp()


def local_timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


class TimeFormatter:
    """Formats the times in one text, giving the date only where it changes."""

    def __init__(self, now: float) -> None:
        self._today = self._day = time.localtime(now)[:3]

    def __call__(self, moment: float) -> str:
        local = time.localtime(moment)
        day, self._day = self._day, local[:3]
        said = time.strftime("%H:%M:%S %Z", local)
        if self._day == day:
            return said
        if self._day == self._today:
            return f"{said} today"
        year = "" if local.tm_year == self._today[0] else " %Y"
        return said + time.strftime(f" on %a {local.tm_mday} %b{year}", local)


def parse_period(typed: str, now: float) -> Period:
    """Parse a typed time. With no zone it is local. With no date it is the most recent match."""
    text = " ".join(typed.split())
    try:
        moment = _instant(text.lower(), now)
        period = _on_calendar(text, now) if moment is None else Period(moment, moment)
    except BadTime:
        raise
    except (ValueError, OverflowError):
        raise BadTime(f"is not a time; {_EXAMPLES}") from None
    if not 0 <= period.start < _YEAR_2200:
        raise BadTime(f"is out of range; {_EXAMPLES}")
    return period


def _instant(text: str, now: float) -> float | None:
    if text == "now":
        return now
    if re.fullmatch(r"@?\d+(\.\d+)?", text):
        number = float(text.lstrip("@"))
        for seconds in (number, number / 1000):
            if _YEAR_2000 <= seconds < _YEAR_2200:
                return seconds
        raise BadTime(f"could mean several things; {_EXAMPLES}")
    ago = text.removeprefix("-").removesuffix(" ago")
    parts = re.findall(_AMOUNT, ago) if re.fullmatch(f"(?:{_AMOUNT})+", ago) else []
    if parts and all(unit in _UNITS for _, unit in parts):
        return now - sum(_number(amount) * _UNITS[unit] for amount, unit in parts)
    return None


def _number(amount: str) -> float:
    return 1 if amount in ("a", "an") else float(amount)


def _on_calendar(typed: str, now: float) -> Period:
    place = re.search(r"[A-Za-z]+/[A-Za-z][\w/+-]*", typed)
    text = (typed.replace(place[0], "") if place else typed).lower()
    text = re.sub(r"(?<=\d)t(?=\d)", " ", text).replace("noon", "12:00")
    clock = _CLOCK.search(text)
    rest = f"{text[: clock.start()]} {text[clock.end() :]}" if clock else text
    words = [word for word in rest.replace(",", " ").split() if word not in ("at", "on")]
    zone = _zone(place[0] if place else None, clock["offset"] if clock else None, words, now)
    if not (clock or words):
        raise ValueError
    today = datetime.fromtimestamp(now, zone).date()
    days = _days(words, today)
    for day in days[:-1]:
        if _naive(day, clock).replace(tzinfo=zone).timestamp() <= now:
            return _period(day, clock, zone)
    return _period(days[-1], clock, zone)


def _zone(place: str | None, offset: str | None, words: list[str], now: float) -> tzinfo | None:
    """The zone that was named, or None for the local one. Removes the zone's name from `words`."""
    named: dict[str, tzinfo] = {"utc": UTC, "gmt": UTC, "z": UTC}
    for days in range(360, -1, -30):  # the local zone's names, in summer and in winter
        local = time.localtime(now - days * 86400)
        named[local.tm_zone.lower()] = timezone(timedelta(seconds=local.tm_gmtoff))
    zones = [named[word] for word in words if word in named]
    words[:] = [word for word in words if word not in named]
    if offset:
        hours, minutes = re.findall(r"^.(\d\d?):?(\d\d)?$", offset.replace(":", ""))[0]
        if int(minutes or 0) > 59:
            raise ValueError
        east = timedelta(hours=int(hours), minutes=int(minutes or 0))
        zones.append(timezone(-east if offset[0] == "-" else east))
    if place:
        try:
            zones.append(ZoneInfo(place))
        except (ZoneInfoNotFoundError, OSError):
            raise BadTime('names no known zone; write one such as "Europe/London"') from None
    if len(zones) > 1:
        raise BadTime("names two zones; give one")
    return zones[0] if zones else None


def _days(words: list[str], today: date) -> list[date]:
    """The dates that the words may mean, latest first."""

    def back(*days: int) -> list[date]:
        return [today - timedelta(ago) for ago in days]

    if not words:
        return back(0, 1)
    if words in (["today"], ["yesterday"]):
        return back(0 if words == ["today"] else 1)
    is_last = words[0] == "last" and len(words) == 2
    first = words[1] if is_last else words[0]
    weekday = next((day for day, name in enumerate(_WEEKDAYS) if name.startswith(first)), None)
    if weekday is None or len(first) < 3:
        return _dates(" ".join(words), today)
    if is_last or len(words) == 1:
        since = (today.weekday() - weekday) % 7
        return back(since or 7) if is_last else back(since, since + 7)
    if days := [day for day in _dates(" ".join(words[1:]), today) if day.weekday() == weekday]:
        return days
    raise BadTime("has a weekday that does not fit its date; leave one out")


def _dates(text: str, today: date) -> list[date]:
    if re.fullmatch(r"\d\d?[/.-]\d\d?([/.-]\d+)?", text):
        raise BadTime('could be day first or month first; write "2026-03-01" or "1 Mar"')
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
    found = []
    for spelling in (text, f"{text} {today.year}", f"{text} {today.year - 1}"):
        for form in _DATES:
            with suppress(ValueError):
                found.append(date(*time.strptime(spelling, form)[:3]))
    if found:
        return found
    if re.search(r"\b[a-z]{1,3}[sd]?t$", text) and not re.search(r"(oct|sat|last|sept)$", text):
        raise BadTime('has a zone whose name is not unique; write "UTC", "+05:30" or "Asia/Tokyo"')
    raise ValueError


def _naive(day: date, clock: re.Match[str] | None) -> datetime:
    midnight = datetime.combine(day, datetime.min.time())
    if clock is None:
        return midnight
    hour, second = int(clock["hour"]), float((clock["second"] or "0").replace(",", "."))
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    whole = midnight.replace(hour=hour, minute=int(clock["minute"] or 0), second=int(second))
    return whole + timedelta(seconds=second % 1)


def _period(day: date, clock: re.Match[str] | None, zone: tzinfo | None) -> Period:
    moment = _naive(day, clock).replace(tzinfo=zone)
    start, again = moment.timestamp(), moment.replace(fold=1).timestamp()
    if clock is None:
        return Period(start, (moment + timedelta(days=1)).timestamp() - 0.001)
    if start != again:
        happened = "came twice" if start < again else "was skipped"
        raise BadTime(f'{happened} when the clocks changed; add an offset, such as "+01:00"')
    length = 60.0
    if clock["second"]:
        length = 1 if clock["second"].isdigit() else 0.001
    return Period(start, start + length - 0.001)
