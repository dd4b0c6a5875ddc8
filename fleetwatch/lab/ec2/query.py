"""A request's parameters: numbered lists, and filters with their wildcards."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping

from fleetwatch.lab.errors import ApiError

Form = Mapping[str, str]
Attributes = Mapping[str, Collection[object]]

_WILDCARDS = {"*": ".*", "?": "."}


def numbered(form: Form, prefix: str, suffix: str = "") -> list[str]:
    """The values of `prefix.1`, `prefix.2` and so on."""
    keys = (f"{prefix}.{index}{suffix}" for index in itertools.count(1))
    return [form[key] for key in itertools.takewhile(form.__contains__, keys)]


def parse_filters(form: Form, known: Collection[str]) -> Callable[[Attributes], bool]:
    """A test that every filter is met, each by any one of its values."""
    filters = []
    for index, name in enumerate(numbered(form, "Filter", ".Name"), start=1):
        if name not in known and not name.startswith("tag:"):
            raise ApiError(400, "InvalidParameterValue", f"The filter '{name}' is invalid")
        values = numbered(form, f"Filter.{index}.Value")
        if len(values) > 200:
            message = "The maximum number of filter values specified on a single call is 200"
            raise ApiError(400, "FilterLimitExceeded", message)
        filters.append((name, re.compile("|".join(map(_to_regex, values)), re.DOTALL)))

    def admits(attributes: Attributes) -> bool:
        return all(
            any(pattern.fullmatch(str(value)) for value in attributes.get(name, ()))
            for name, pattern in filters
        )

    return admits


def _to_regex(value: str) -> str:
    """Only * and ? are special, and a backslash makes them plain."""
    pieces = re.findall(r"\\.|.", value, re.DOTALL)
    return "".join(_WILDCARDS.get(piece) or re.escape(piece[-1]) for piece in pieces)
