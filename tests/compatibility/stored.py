"""The shape of all that fleetwatch stores, by where it is stored and not by any class's name.

`python -m tests.compatibility.stored` adds what is new to stored.txt. It never changes a pin.
"""

import dataclasses
import importlib
import pkgutil
import sqlite3
import sys
from collections.abc import Mapping
from contextlib import closing
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter

import fleetwatch
from fleetwatch.model.alarms import Alarm
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.jobs import LaunchSpec
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Hold, Order
from fleetwatch.model.replicas import ReplicaOffer
from fleetwatch.shell.supervisor import CommandRun
from fleetwatch.store import migrations

PINS = Path(__file__).with_name("stored.txt")

# Folders of documents are found by `_folders`. Every other place is listed here.
PLACES = {
    "table/machines": MachineRecord,
    "table/fleets": FleetRecord,
    "table/holds": Hold,
    "table/orders": Order,
    "table/replicas": ReplicaOffer,
    "table/events": Event,
    "file/command-run": CommandRun,
    "file/job-terms": LaunchSpec,  # on the guest
    "socket/alarms": Alarm,  # a daemon answers the commands of a later release
}

RULES = """
What a release has stored must open whole, and a field under a new name loses its value silently.
You may add a field that has a default, an enum value, a folder, or a table or column (in a new
migration), and you may rename any class or module. Anything else must be put back as it was.
To pin what you have added, run: python -m tests.compatibility.stored"""

_SCALARS = {str: "str", int: "int", float: "float", bool: "bool", NoneType: "null", Any: "any"}


@cache
def modules():
    names = [found.name for found in pkgutil.walk_packages(fleetwatch.__path__, "fleetwatch.")]
    return [
        importlib.import_module(name)
        for name in names
        if not name.startswith(("fleetwatch.lab", "fleetwatch.__main__"))
    ]


def module_values(kind):
    values = (value for module in modules() for value in vars(module).values())
    return {value for value in values if isinstance(value, kind)}


def places():
    return PLACES | _folders()


def _folders():
    return {
        f"{'history' if folder.is_history else 'folder'}/{folder.name}": folder.value_type
        for folder in module_values(DocumentKind)
    }


def shapes():
    """By path: the values that may stand there, as `a | b`, then ` = default` if there is one."""
    found = _columns()
    for place, kind in places().items():
        found |= shapes_at(place, kind)
    return found


def shapes_at(path, kind, default=""):
    is_union = get_origin(kind) in (Union, UnionType)
    found, choices = {}, []
    for member in get_args(kind) if is_union else [kind]:
        origin, arguments = get_origin(member), get_args(member)
        if member in _SCALARS:
            choices.append(_SCALARS[member])
        elif origin is Literal:
            choices += [_json(value) for value in arguments]
        elif origin is None and issubclass(member, Enum):
            choices += [_json(value) for value in member]
        elif dataclasses.is_dataclass(member):
            choices.append("object")
            hints = get_type_hints(member)
            for field in dataclasses.fields(member):
                found |= shapes_at(f"{path}.{field.name}", hints[field.name], _default(field))
        elif origin in (Mapping, dict):
            choices.append("map")
            found |= shapes_at(f"{path}{{key}}", arguments[0])
            found |= shapes_at(f"{path}{{}}", arguments[1])
        elif origin is tuple and arguments[-1] is not ...:
            choices.append(f"array of {len(arguments)}")
            for position, item in enumerate(arguments):
                found |= shapes_at(f"{path}[{position}]", item)
        elif origin in (tuple, list, frozenset):
            choices.append("array")
            found |= shapes_at(f"{path}[]", arguments[0])
        else:
            raise TypeError(f"{path} is a {member}, which `shapes_at` must be taught to describe")
    return {path: " | ".join(sorted(choices)) + default, **found}


def _default(field):
    if field.default_factory is not dataclasses.MISSING:
        return f" = {_json(field.default_factory())}"
    return "" if field.default is dataclasses.MISSING else f" = {_json(field.default)}"


def _json(value):
    return TypeAdapter(type(value)).dump_json(value, exclude_defaults=True).decode()


def _columns():
    """With their positions, since rows are inserted by position."""
    query = """SELECT tables.name, columns.name, cid, columns.type
        FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table'"""
    with closing(sqlite3.connect(":memory:")) as db:
        migrations.apply(db, 0)
        return {
            f"column/{table}/{column}": f"{kind} at {position}"
            for table, column, position, kind in db.execute(query)
        }


def pinned():
    return dict(line.split(": ", 1) for line in PINS.read_text().splitlines())


def breaks(pins, today):
    """Each way in which a value that was stored as `pins` would not be read as it was."""
    found = []
    for path, pin in pins.items():
        if path not in today:
            found.append(f"{path} is gone")
        elif not _still_reads(pin, today[path]):
            found.append(f"{path} was `{pin}` and is now `{today[path]}`")
    for path in sorted(today.keys() - pins.keys()):
        parent, _, field = path.rpartition(".")
        if "object" in pins.get(parent, "") and field.isidentifier() and " = " not in today[path]:
            found.append(f"{path} is new and has no default")
    return found


def _still_reads(pin, shape):
    old_choices, _, old_default = pin.partition(" = ")
    new_choices, _, new_default = shape.partition(" = ")
    keeps_choices = set(old_choices.split(" | ")) <= set(new_choices.split(" | "))
    return keeps_choices and old_default in ("", new_default)


if __name__ == "__main__":
    today = shapes()
    if broken := breaks(pinned(), today):
        sys.exit("\n".join([*broken, RULES]))
    PINS.write_text("".join(f"{path}: {today[path]}\n" for path in sorted(today)))
