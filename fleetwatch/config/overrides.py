"""The [rules] table: a verdict for any finding code."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from fleetwatch.model.rules import RULES, rule_for
from fleetwatch.model.text import did_you_mean


def _flattened(table: object) -> object:
    # TOML reads xid.79 = "warn" as a table in a table, and "xid.79" = "warn" as one key.
    return dict(_leaves(table, "")) if isinstance(table, dict) else table


def _leaves(table: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _known(code: str) -> str:
    if rule_for(code) is None:
        hint = did_you_mean(code, RULES) or "; docs/verdicts.md lists them"
        raise ValueError(f"is not a finding code{hint}")
    return code


Overrides = Annotated[
    dict[
        Annotated[str, AfterValidator(_known)],
        Literal["move", "reboot", "unknown", "warn", "healthy"],
    ],
    BeforeValidator(_flattened),
]
