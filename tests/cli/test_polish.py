import asyncio
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import typer

from fleetwatch.cli import app
from fleetwatch.cli.completion import candidates


def commands(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


def test_every_commands_help_has_an_example_of_itself():
    found = dict(commands(typer.main.get_command(app), "fleetwatch"))
    assert "fleetwatch lab evict" in found
    helps = {path: each.help.partition("Example")[2] for path, each in found.items()}
    assert [path for path, example in helps.items() if path not in example] == []


def test_help_loads_no_sdk():
    script = (
        "import sys; from fleetwatch.cli import app; app(['init', '-h'], standalone_mode=False); "
        "sys.exit(' '.join({'asyncssh', 'botocore', 'azure', 'aiohttp'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_list_of_commands_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "fleetwatch", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "fleetwatch.cli.wait" in loaded
    assert not loaded & {"pydantic", "asyncio", "rich", "fleetwatch.clouds", "fleetwatch.engine"}


async def test_completion(lab, fleetwatch):
    await lab.add("g5-1", "ec2", running=False)
    await lab.add("g5-$(touch pwned)", "ec2", running=False)
    fleetwatch.configure(lab.config(mode="observe"))
    await fleetwatch("sweep")
    config = str(fleetwatch.config)
    for typed, expected in (
        (["do"], ["doctor", "down"]),
        (["lab", "ev"], ["evict"]),
        (["lab", "capacity", ""], ["off", "on"]),
        (["init", "--re"], ["--region", "--resource-group"]),
        (["init", "--cloud", "az"], ["azure", "azure-batch"]),
        (["init", "--cloud", "=", "e"], ["ec2"]),
        (["init", "--cloud=e"], ["--cloud=ec2"]),
        (["sweep", "--config", ""], []),
        (["hold", "-c", config, "g5-1", ""], ["g5-1", "train"]),
        (["doctor", f"--config={config}", "--all", "--fleet", ""], ["train"]),
        (["wait", "-c", config, "train", ""], []),
        (["exec", "-c", config, "train", "--", ""], []),
        (["hold", "-c", "nowhere.toml", ""], []),
    ):
        assert candidates(app, typed) == expected, typed

    script = f"""
        fleetwatch() {{ {shlex.quote(sys.executable)} -m fleetwatch "$@"; }}
        source <(fleetwatch completion bash)
        COMP_WORDS=(fleetwatch repin g later) COMP_CWORD=2
        _fleetwatch && echo "${{COMPREPLY[@]}}"
    """
    shown = subprocess.run(["bash", "-c", script], cwd=fleetwatch.folder, capture_output=True)
    assert (shown.stdout, shown.stderr) == (b"g5-1\n", b"")


async def test_only_a_terminal_gets_colour_and_no_color_ends_that(lab, fleetwatch, monkeypatch):
    await lab.add("a10", bad=True)
    fleetwatch.configure(lab.config(mode="observe"))
    monkeypatch.setenv("TERM", "xterm-256color")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    async def in_a_terminal(*arguments):
        ours, theirs = pty.openpty()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", *arguments),
            cwd=fleetwatch.folder,
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        )
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux's way to say that the other end has closed
            while chunk := await asyncio.to_thread(os.read, ours, 4096):
                shown += chunk
        os.close(ours)
        await process.wait()
        return shown.decode()

    assert "\x1b[32m" in await in_a_terminal("doctor")
    stories = {("sweep",): "move", ("doctor",): "warn", ("status",): "a10", ("-h",): "doctor"}
    for arguments, word in stories.items():
        piped = await fleetwatch(*arguments)
        assert word in piped.out
        assert "\x1b" not in piped.out + piped.err
    monkeypatch.setenv("NO_COLOR", "1")
    for arguments, word in stories.items():
        shown = await in_a_terminal(*arguments)
        assert word in shown
        assert "\x1b" not in shown, arguments
