"""Stored names are the format. Each is pinned in stored.txt."""

import inspect
from dataclasses import is_dataclass, make_dataclass
from enum import StrEnum
from typing import get_args

import pytest
from pydantic import TypeAdapter

from tests.compatibility import stored


def test_all_that_is_pinned_is_still_read():
    broken = stored.breaks(stored.pinned(), stored.shapes())
    assert not broken, "\n".join([*broken, stored.RULES])


def test_all_that_is_stored_is_pinned():
    new = sorted(stored.shapes().items() - stored.pinned().items())
    assert not new, "\n".join(
        [*(f"not pinned: {path}: {shape}" for path, shape in new), stored.RULES]
    )


def test_each_type_that_becomes_json_has_a_place():
    known = set(stored.places().values())
    adapted = [adapter._type for adapter in stored.module_values(TypeAdapter)]
    unknown = [
        kind
        for outer in adapted
        for kind in (outer, *get_args(outer))
        if is_dataclass(kind) and kind not in known
    ]
    unknown += [
        module
        for module in stored.modules()
        if "dumps(asdict(" in inspect.getsource(module)
        and not any(value is kind for value in vars(module).values() for kind in known)
    ]
    assert not unknown, f"Say where each is stored, in `PLACES` in stored.py.{stored.RULES}"


POWER = ("power", StrEnum("Power", ["on", "off"]))
TRIES = ("tries", int, 0)


@pytest.mark.parametrize(
    ("fields", "complaints"),
    [
        ([POWER, TRIES], []),
        ([POWER, TRIES, ("note", str, "")], []),
        ([("power", StrEnum("Renamed", ["on", "off", "asleep"])), TRIES], []),
        ([POWER, ("attempts", int, 0)], ["vm.tries is gone"]),
        ([POWER, ("note", str), TRIES], ["vm.note is new and has no default"]),
        ([POWER, ("tries", int, 1)], ["vm.tries was `int = 0` and is now `int = 1`"]),
        ([POWER, ("tries", int)], ["vm.tries was `int = 0` and is now `int`"]),
        ([POWER, ("tries", str, 0)], ["vm.tries was `int = 0` and is now `str = 0`"]),
        (
            [("power", StrEnum("Power", ["on", "down"])), TRIES],
            ['vm.power was `"off" | "on"` and is now `"down" | "on"`'],
        ),
    ],
)
def test_what_counts_as_a_break(fields, complaints):
    before = stored.shapes_at("vm", make_dataclass("Before", [POWER, TRIES]))
    after = stored.shapes_at("vm", make_dataclass("After", fields))
    assert stored.breaks(before, after) == complaints
