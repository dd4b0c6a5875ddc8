"""The [fleet.limits] table: how much repairing a fleet may have."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated

from pydantic import PlainValidator

from fleetwatch.config.values import Duration, Table

_PERCENT = re.compile(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*%\s*", re.ASCII)
_MOST = 1_000_000


@dataclass(frozen=True, slots=True)
class Share:
    """So many of a fleet's machines: a number of them, or a percentage."""

    amount: Fraction
    is_percent: bool

    def of(self, machines: int) -> int:
        """A percentage is rounded down, but never to nothing."""
        return max(1, self.amount * machines // 100 if self.is_percent else int(self.amount))


def _count(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise ValueError("must be a whole number without quotes, such as 3")
    if value < 1:
        raise ValueError('must be at least 1; to have no repairs, set mode = "restart"')
    if value > _MOST:
        raise ValueError(f"must be at most {_MOST:,}")
    return value


def _share(value: object) -> Share:
    if isinstance(value, int) and not isinstance(value, bool):
        return Share(Fraction(_count(value)), is_percent=False)
    match = _PERCENT.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        raise ValueError('must be a number of machines, such as 2, or a share, such as "20%"')
    if not 0 < Fraction(match[1]) <= 100:
        raise ValueError('must be above "0%" and at most "100%"')
    return Share(Fraction(match[1]), is_percent=True)


_Count = Annotated[int, PlainValidator(_count)]


class Limits(Table):
    """The [fleet.limits] table."""

    at_once: Annotated[Share, PlainValidator(_share)] = _share("20%")  # out of work for repairs
    per_machine: _Count = 3  # repairs within `per`, before the machine is parked
    per: Duration = 6 * 3600
    per_day: _Count | None = None  # repairs in the whole fleet, in any 24 hours
    max_wait: Duration | None = None  # the longest that a repair waits for the machine to be idle
