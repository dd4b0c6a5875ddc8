"""What people type and import: commands, flags, config keys and the lab's controls, a line each."""

import dataclasses
import inspect
import re
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel

import fleetwatch.lab
from fleetwatch.cli.commands import app
from fleetwatch.clouds import load_config

ROOT = Path(fleetwatch.__file__).parents[1]


def commands():
    return set(_command("command fleetwatch", typer.main.get_command(app)))


def _command(path, command):
    arguments = [given for given in command.params if not given.opts[0].startswith("-")]
    yield f"{path}: needs {sum(given.required for given in command.params)}"
    for position, argument in enumerate(arguments):
        yield f"{path} argument {position}: {'one' if argument.nargs == 1 else 'many'}"
    for option in (given for given in command.params if given not in arguments):
        takes = "nothing" if option.is_flag else "a value"
        yield from (f"{path} {spelling}: takes {takes}" for spelling in option.opts)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", subcommand)


def config_keys():
    """The example has a fleet of each kind."""
    config = load_config(ROOT / "config.example.toml")
    lines = set(_table("config ", type(config), skip="fleet"))
    for fleet in config.fleet:
        lines |= set(_table(f"config fleet<{fleet.cloud}>.", type(fleet), skip="cloud"))
    return lines


def _table(path, model, skip=None):
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    for key, field in fields.items():
        if not field.is_required():
            yield f"{path}{key}: optional"
        if key != skip:
            yield from _value(f"{path}{key}", field.annotation)


def _value(path, kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        yield from _value(path, arguments[0])
    elif origin in (Union, UnionType):
        for member in arguments:
            yield from _value(path, member)
    elif origin is Literal:
        yield from (f'{path}: "{choice}"' for choice in arguments)
    elif origin is tuple:
        yield from _value(f"{path}[]", arguments[0])
    elif origin:
        yield from _value(f"{path}.*", arguments[1])
    elif issubclass(kind, Enum):
        yield from (f'{path}: "{choice.value}"' for choice in kind)
    elif issubclass(kind, BaseModel):
        yield from _table(f"{path}.", kind)
    elif kind in (str, int, float, bool):
        yield f"{path}: {kind.__name__}"
    elif kind is not type(None):
        yield f"{path}: str"  # that one of our parsers reads


async def lab_controls(lab, *, only_offered=False):
    """With `only_offered`, those that the manual names. The rest may change."""
    vm = await lab.add("vm")
    lines = set()
    for name in fleetwatch.lab.__all__:
        lines |= set(_export(f"lab fleetwatch.lab.{name}", getattr(fleetwatch.lab, name)))
    for path, owner, parts, written_after in [
        ("lab", lab, "lab azure ec2 batch", ""),
        ("lab.azure", lab.azure, "azure", "azure."),
        ("lab.azure.log", lab.azure.log, "azure", "log."),
        ("lab.ec2", lab.ec2, "ec2", ""),
        ("lab.ec2.accounts", lab.ec2.accounts, "ec2", "accounts."),
        ("lab.batch", lab.batch, "batch", ""),
        ("vm", vm, "lab azure", "."),
        ("vm.host", vm.host, "lab", "host."),
    ]:
        code = _code_in(parts)
        for name in dir(owner):
            is_offered = re.search(rf"{re.escape(written_after)}\b{name}\b", code)
            if not name.startswith("_") and (is_offered or not only_offered):
                lines |= set(_control(f"lab {path}.{name}", owner, name))
    return lines


def _code_in(parts):
    """In these parts of the lab's page. The part "lab" is what comes before the clouds' own."""
    common, *clouds = (ROOT / "docs/contributing/lab.md").read_text().split("## Controls for ")
    texts = {"lab": common} | {text.split()[0].lower(): text for text in clouds}
    text = "".join(texts[part] for part in parts.split())
    return " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))


def _export(path, kind):
    yield f"{path}: class"
    if issubclass(kind, Enum):
        yield from (f"{path}.{member.name}: {member.value!r}" for member in kind)
    elif kind is fleetwatch.lab.Call:
        yield from (f"{path}.{field.name}: attribute" for field in dataclasses.fields(kind))
    elif kind is fleetwatch.lab.Timings:
        yield from _signature(path, kind)
        yield from _signature(f"{path}.quick", kind.quick)
    elif kind is fleetwatch.lab.Lab:
        yield from _signature(path, kind)


def _control(path, owner, name):
    if inspect.ismethod(method := getattr(owner, name)):
        yield from _signature(path, method)
        return
    yield f"{path}: attribute"
    if getattr(getattr(type(owner), name, None), "fset", None):
        yield f"{path}: settable"


def _signature(path, function):
    parameters = inspect.signature(function).parameters.values()
    required = [given.name for given in parameters if given.default is given.empty]
    manner = "awaited" if inspect.iscoroutinefunction(function) else "called"
    yield f"{path}: {manner} with ({', '.join(required)})"
    for position, given in enumerate(parameters):
        if given.kind is given.POSITIONAL_OR_KEYWORD:
            yield f"{path}({given.name}): at {position}"
        if given.default is not given.empty:
            yield f"{path}({given.name}): default {given.default!r}"
