"""`--help`: an example for each command, and a quick start."""

import subprocess
import sys

import typer

from fleetwatch.cli.commands import app
from tests.cli.helpers import run_listing_imports


def commands(command, path):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def test_every_commands_help_has_an_example_of_itself():
    found = dict(commands(typer.main.get_command(app), "fleetwatch"))
    assert "fleetwatch lab evict" in found
    helps = {path: command.help.partition("Example")[2] for path, command in found.items()}
    assert [path for path, example in helps.items() if path not in example] == []


def test_help_loads_no_sdk():
    script = (
        "import sys; from fleetwatch.cli.commands import app; "
        "app(['init', '-h'], standalone_mode=False); "
        "sys.exit(' '.join({'asyncssh', 'botocore', 'azure', 'aiohttp'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_list_of_commands_loads_nothing_slow():
    result, loaded = run_listing_imports("--help")
    assert result.returncode == 0
    assert "fleetwatch.cli.wait" in loaded
    assert not loaded & {"pydantic", "asyncio", "rich"}
    assert not loaded & {"fleetwatch.clouds", "fleetwatch.engine", "fleetwatch.notify"}
