"""`completion`: what a shell is offered."""

import shlex
import subprocess
import sys

import pytest

from fleetwatch.cli.commands import app
from fleetwatch.cli.completion import candidates


@pytest.fixture
async def swept(lab, fleetwatch):
    await lab.add("g5-1", "ec2", running=False)
    await lab.add("g5-$(touch pwned)", "ec2", running=False)
    fleetwatch.configure(lab.config(mode="observe"))
    await fleetwatch("sweep")


@pytest.mark.usefixtures("swept")
async def test_commands_options_and_safe_names_are_offered(fleetwatch):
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


@pytest.mark.usefixtures("swept")
async def test_bash_completes_the_word_at_the_cursor(fleetwatch):
    script = f"""
        fleetwatch() {{ {shlex.quote(sys.executable)} -m fleetwatch "$@"; }}
        source <(fleetwatch completion bash)
        COMP_WORDS=(fleetwatch repin g later) COMP_CWORD=2
        _fleetwatch && echo "${{COMPREPLY[@]}}"
    """
    shown = subprocess.run(["bash", "-c", script], cwd=fleetwatch.folder, capture_output=True)
    assert (shown.stdout, shown.stderr) == (b"g5-1\n", b"")
