"""Turn what tomli and pydantic object to into sentences with a cure."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

import tomli
from pydantic import BaseModel
from pydantic_core import ErrorDetails

from fleetwatch.config.jobs import Job
from fleetwatch.config.limits import Limits
from fleetwatch.config.settings import Config, Fleet, Ssh
from fleetwatch.config.source import KeyPath
from fleetwatch.model.text import did_you_mean, plain
from fleetwatch.util.redaction import redact

_SECRET = re.compile(r"secret|passw|passphrase|token|access_key|credential", re.IGNORECASE)
_DATABASE = re.compile(r"postgres(ql)?://", re.IGNORECASE)
_HIDDEN = re.compile(
    rf"{_SECRET.pattern}|{_DATABASE.pattern}|\burl\b|heartbeat_url|notify", re.IGNORECASE
)
_EXPECTED = {
    "string_type": "must be text in quotes",
    "int_type": "must be a whole number, without quotes",
    "float_type": "must be a number, without quotes",
    "bool_type": "must be true or false, without quotes",
    "tuple_type": 'must be a list, such as ["a", "b"]',
    "dict_type": 'must be a table, such as { role = "gpu" }',
    "model_type": "must be a table: put its keys under a [heading]",
}

FleetClasses = Mapping[str, type[Fleet]]  # by the value of `cloud`


@dataclass(frozen=True, slots=True)
class Complaint:
    key: KeyPath
    problem: str
    value: object = None

    def __str__(self) -> str:
        name = plain(".".join(part for part in self.key if isinstance(part, str)))
        if self.value is None or isinstance(self.value, dict):
            return f"{name} {self.problem}"
        value = json.dumps(self.value, default=str, ensure_ascii=False)
        shown = (
            "***" if _HIDDEN.search(name) or _DATABASE.search(value) else plain(redact(value), 200)
        )
        return f"{name} = {shown} {self.problem}"


def not_one_of(value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return f"is not one of {listed}{did_you_mean(str(value), choices)}"


def about_value(
    error: ErrorDetails, table: type[BaseModel], at: KeyPath, fleet_classes: FleetClasses
) -> Complaint:
    key, value, context = (*at, *error["loc"]), error["input"], error.get("ctx", {})
    if key[-1:] == ("[key]",):  # the fault is in the key itself
        key, value = key[:-1], None
    match error["type"]:
        case "missing":
            return Complaint(key, "is missing; add it")
        case "extra_forbidden":
            problem = _unknown_key(str(key[-1]), _table_at(table, error["loc"][:-1]), fleet_classes)
        case "literal_error":
            problem = not_one_of(value, re.findall(r"'([^']*)'", context["expected"]))
        case "value_error":
            problem = str(context["error"])
        case kind:
            problem = _EXPECTED.get(kind, error["msg"].replace("Input should", "must"))
    return Complaint(key, problem, value)


def _table_at(table: type[BaseModel], key: KeyPath) -> type[BaseModel]:
    for part in key:
        if isinstance(part, str):
            table = tables_in(table.model_fields[part].annotation)[0]
    return table


def tables_in(annotation: object) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [table for inner in get_args(annotation) for table in tables_in(inner)]


def _unknown_key(key: str, table: type[BaseModel], fleet_classes: FleetClasses) -> str:
    if _SECRET.search(key):
        return "is not a setting; credentials come from each cloud's own variables and files"
    tables: dict[str, type[BaseModel]] = {
        "at the top of the file, above the first [heading]": Config,
        "under [ssh]": Ssh,
        **{f'in a [[fleet]] with cloud = "{name}"': kind for name, kind in fleet_classes.items()},
        "under [fleet.limits]": Limits,
        "in a [[job]]": Job,
    }
    homes = [home for home, other in tables.items() if key in other.model_fields]
    if homes:
        everywhere = all(key in kind.model_fields for kind in fleet_classes.values())
        everywhere &= key not in Config.model_fields
        return f"does not belong here; put it {'in a [[fleet]]' if everywhere else homes[0]}"
    known = sorted(table.model_fields)
    return f"is not a setting{did_you_mean(key, known) or '; these are: ' + ', '.join(known)}"


def about_syntax(error: tomli.TOMLDecodeError, text: str) -> str:
    line = text.split("\n")[error.lineno - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        cure = 'Replace the curly quotes with straight ones (").'
    elif re.search("[\u00a0\u200b\u3000\ufeff]", line):
        cure = "Retype the line: it holds an invisible or non-breaking space."
    elif "\\" in line:
        cure = "Use forward slashes, or 'single quotes' around text with backslashes."
    elif error.msg.startswith("Cannot"):
        cure = "Give each key once, and head each fleet with [[fleet]] and each job with [[job]]."
    else:
        cure = 'Write key = "value", with text and durations in quotes, and close every bracket.'
    shown = "" if _HIDDEN.search(line) or not line.strip() else f" in `{plain(redact(line), 200)}`"
    return f"{error.msg} at column {error.colno}{shown}. {cure}"
