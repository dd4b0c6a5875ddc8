"""The manual's reference tables, against the code. tests/web/test_metrics.py checks the metrics."""

import re
import tomllib
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import pytest
import typer
from pydantic import TypeAdapter

from fleetwatch.cli.commands import app
from fleetwatch.clouds import providers
from fleetwatch.config.limits import Limits
from fleetwatch.config.load import tables_in
from fleetwatch.config.notify import NotifySettings
from fleetwatch.config.probes import UserCheck, UserPattern
from fleetwatch.config.settings import (
    Config,
    HookTimeouts,
    Inherited,
    JobSettings,
    QueueSettings,
    SlurmSettings,
    SshSettings,
)
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.events import SENTENCES, Event
from fleetwatch.policy.status import ProblemCode

DOCS = Path(__file__).parents[1] / "docs"
FLEETS = {name: provider.fleet_class for name, provider in providers().items()}
EVERY_FLEET = ["Keys of every fleet", "Hook keys", "Probe keys"]
AZURE_AND_EC2 = [*EVERY_FLEET, "Keys of Azure and EC2 fleets"]
# The sections of configuration.md that together hold the keys of each settings class.
SECTIONS = {
    Config: ["Top-level keys"],
    SshSettings: ["SSH keys"],
    FLEETS["azure"]: [*AZURE_AND_EC2, "Keys of Azure fleets"],
    FLEETS["ec2"]: [*AZURE_AND_EC2, "Keys of EC2 fleets"],
    FLEETS["static"]: [*EVERY_FLEET, "Keys of static fleets"],
    FLEETS["azure-batch"]: [*EVERY_FLEET, "Keys of Azure Batch fleets"],
    Limits: ["Limit keys"],
    UserPattern: ["Pattern keys"],
    UserCheck: ["Check keys"],
    QueueSettings: ["Queue keys"],
    SlurmSettings: ["Slurm keys"],
    JobSettings: ["Job keys"],
    NotifySettings: ["Notification keys"],
}
DEFAULTED_BY_THE_LOADER = {"state_dir", "event_log"}


def section(page, heading=None):
    text = (DOCS / page).read_text()
    if heading is None:
        return text
    return re.split(r"^##+ ", text.split(f"## {heading}\n")[1], flags=re.MULTILINE)[0]


def rows(text, first_column):
    """The cells of each row, in the tables whose first column has this title."""
    tables = re.findall(rf"^\| {first_column} \|.*\n\|-.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [line[2:-2].split(" | ") for table in tables for line in table.splitlines()]


def in_code(text):
    return re.findall(r"`([^`]+)`", text)


def names(text, first_column):
    return sorted(name for row in rows(text, first_column) for name in in_code(row[0]))


def key_rows(table):
    text = "".join(section("configuration.md", heading) for heading in SECTIONS[table])
    return [(key.strip("`"), default, meaning) for key, default, meaning in rows(text, "Key")]


def choices(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [member.value for member in annotation]
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def test_every_settings_class_has_a_section():
    tables = [Config, *FLEETS.values()]
    for table in tables:
        for key, field in table.model_fields.items():
            tables += tables_in(field.annotation) if key != "fleet" else []
    assert set(tables) - {HookTimeouts} == set(SECTIONS)


@pytest.mark.parametrize("table", SECTIONS, ids=lambda table: table.__name__)
def test_the_keys_are_those_of_the_settings(table):
    own_section = {
        key for key, field in table.model_fields.items() if tables_in(field.annotation)
    } - {"hook_timeouts"}
    inherited = set(Inherited.model_fields) if table in FLEETS.values() else {"rules"}
    expected = set(table.model_fields) - own_section - inherited
    assert sorted(key for key, _, _ in key_rows(table)) == sorted(expected)


@pytest.mark.parametrize("table", SECTIONS, ids=lambda table: table.__name__)
def test_each_key_has_its_default_and_its_choices(table):
    for key, default, meaning in key_rows(table):
        field = table.model_fields[key]
        actual = field.get_default(call_default_factory=True)
        if field.is_required():
            assert (default == "required") != (key in DEFAULTED_BY_THE_LOADER), key
        elif default.startswith("`"):
            value = tomllib.loads(f"value = {default.strip('`')}")["value"]
            kind = TypeAdapter(Annotated[field.annotation, *field.metadata, key])
            assert kind.validate_python(value) == actual, key
        else:  # words may describe only a key that has no value
            assert default != "required", key
            assert actual in (None, (), {}, HookTimeouts()), key
        for choice in choices(field.annotation):
            assert f'`"{choice}"`' in default + meaning, key


def test_the_commands_are_those_of_the_program():
    expected = []
    for name, command in typer.main.get_command(app).commands.items():
        subcommands = getattr(command, "commands", {}) if name != "lab" else {}  # see lab.md
        expected += [f"{name} {subcommand}" for subcommand in subcommands] or [name]
    usages = names(section("commands.md", "All commands"), "Command")
    assert sorted(re.match(r"[a-z ]+", usage)[0].strip() for usage in usages) == sorted(expected)


def test_the_events_are_those_that_can_be_logged():
    assert names(section("events.md"), "Event") == sorted(SENTENCES)


def test_the_fields_are_those_of_an_event():
    filled = Event(**{field.name: "x" for field in fields(Event)})
    assert names(section("events.md", "Fields"), "Field") == sorted(filled.entry(1, 0))


def test_every_code_of_a_failed_call_is_listed():
    listed = set(in_code(section("events.md", "Why a call failed")))
    assert listed - {"code", *SENTENCES} == set(ErrorKind)


def test_the_problems_are_those_of_status():
    assert names(section("status.md"), "Problem") == sorted(ProblemCode)
