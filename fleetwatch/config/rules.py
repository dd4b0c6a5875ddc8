"""The [rules] table: the user's own verdict for a finding code, or for a pattern of codes."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from fleetwatch.model.health import Verdict
from fleetwatch.model.rules import RULES, rule_for
from fleetwatch.util.shipped import shipped
from fleetwatch.util.text import did_you_mean

# Not a pattern, but the name of a rule: that of every Xid with no rule of its own. As a pattern,
# "xid.*" = "reboot" would reboot a machine for each of an application's own faults.
_OTHER_XIDS = "xid.*"
_XIDS = tuple(f"xid.{number}" for number in range(1000))
_NAMED_BY_THE_USER = ("check.", "pattern.")


def override_for(code: str, rules: Mapping[str, str]) -> Verdict | None:
    """The code's own entry wins, then the longest pattern, and of equals the mildest verdict."""
    if code in rules:
        return Verdict(rules[code])
    if code in RULES and (verdict := rules.get(RULES[code].former_code)):
        return Verdict(verdict)
    matches = [
        (len(key.replace("*", "")), Verdict(verdict).rank, Verdict(verdict))
        for key, verdict in rules.items()
        if fnmatchcase(code, key) and not (key == _OTHER_XIDS and code in RULES)
    ]
    return max(matches)[2] if matches else None


def _flattened(table: object) -> object:
    # TOML reads xid.79 = "warn" as a table in a table, and "xid.79" = "warn" as one key.
    return dict(_leaves(table, "")) if isinstance(table, dict) else table


def _leaves(table: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _known(key: str) -> str:
    if rule_for(key):
        return key
    hint = did_you_mean(key, RULES) or f"; {shipped('docs/verdicts.md')} lists them"
    if set(key).isdisjoint("*?["):
        raise ValueError(f"is not a finding code{hint}")
    matches = any(fnmatchcase(code, key) for code in (*RULES, *_XIDS))
    if not (matches or key.startswith(_NAMED_BY_THE_USER)):
        raise ValueError(f"is a pattern that matches no finding code{hint}")
    return key


Overrides = Annotated[
    dict[
        Annotated[str, AfterValidator(_known)],
        Literal["move", "reboot", "unknown", "warn", "healthy"],
    ],
    BeforeValidator(_flattened),
]
