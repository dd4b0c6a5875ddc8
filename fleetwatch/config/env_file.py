"""The file `env` beside a service's config: its variables, in systemd's EnvironmentFile format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from fleetwatch.util.text import decode

_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?P<name>[A-Za-z_]\w*)[ \t]*=[ \t]*"""
    r"""(?:'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|(?P<bare>(?:\\.|[^\n\\])*))""",
    re.ASCII | re.MULTILINE | re.DOTALL,
)


def beside(config_file: Path) -> Path | None:
    """The file that the units read, if this config is where they look for one."""
    path = config_file.absolute()
    return path.with_name("env") if path.parts[-2:] == ("fleetwatch", "config.toml") else None


def read(path: Path) -> dict[str, str]:
    """Empty if the file cannot be read, which `doctor` reports."""
    try:
        text = decode(path.read_bytes()).replace("\r\n", "\n").replace("\0", "")
    except OSError:
        return {}
    return {match["name"]: _value(match) for match in _ASSIGNMENT.finditer(text)}


def _value(match: re.Match[str]) -> str:
    if match["single"] is not None:
        return match["single"]
    if match["double"] is not None:
        return re.sub(r'\\(?:\n|([\\"$`]))', r"\1", match["double"])
    return re.sub(r"\\(?:\n|(.))", r"\1", match["bare"].strip())


def apply(config_file: Path) -> None:
    """Give this process the service's variables, but for those that it has already."""
    if path := beside(config_file):
        for name, value in read(path).items():
            os.environ.setdefault(name, value)


def render(variables: Mapping[str, str]) -> str:
    """Quoted so that systemd and cron's shell read the same values."""
    return "".join(f"{name}={_quoted(value)}\n" for name, value in variables.items())


def _quoted(value: str) -> str:
    return f"'{value}'" if "'" not in value else '"' + re.sub(r'([\\"$`])', r"\\\1", value) + '"'
