import asyncio
import signal
import subprocess
import sys
import tomllib
from contextlib import asynccontextmanager, suppress

import pytest

pytestmark = pytest.mark.slow

COMMAND = (sys.executable, "-c", "from fleetwatch.cli.lab import app; app()")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / ("a name too long for a socket's path " * 3)


async def launch(folder, *arguments):
    return await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, "--dir", folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


async def order(folder, *arguments):
    process = await launch(folder, *arguments)
    out, err = await process.communicate()
    return process.returncode, (out + err).decode()


@asynccontextmanager
async def running_lab(folder, *arguments):
    process = await launch(folder, *arguments)
    try:
        process.greeting = (await process.stdout.readuntil(b"Ctrl-C ends the lab.")).decode()
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_a_person_makes_trouble_from_another_terminal(folder):
    async with running_lab(folder, "--cloud", "both", "--machines", "2") as process:
        config = tomllib.loads((folder / "fleetwatch.toml").read_text())
        assert [fleet["name"] for fleet in config["fleet"]] == ["tiles", "train"]
        echo = ["sh", "-c", '. "$0" && echo $AZURE_AUTHORITY_HOST', folder / "env"]
        assert (
            subprocess.check_output(echo, text=True).strip() == config["fleet"][0]["endpoint_url"]
        )

        lines = process.greeting.splitlines()
        inits = [line for line in lines if "fleetwatch init" in line]
        script = " && ".join([next(line for line in lines if line.startswith("  . ")), *inits])
        script = script.replace("fleetwatch init", f"{sys.executable} -m fleetwatch init")
        await asyncio.to_thread(subprocess.check_call, script, shell=True, cwd=folder.parent)
        assert {path.name for path in folder.parent.glob("*.toml")} == {"azure.toml", "ec2.toml"}

        assert (await order(folder, "evict", "g5-01", "--onto-bad-card"))[0] == 0
        assert (await order(folder, "break", "a10-01"))[0] == 0
        assert await order(folder, "stop", "a10-2") == (
            2,
            "fleetwatch: there is no machine named a10-2; did you mean a10-02?\n",
        )
        await process.stdout.readuntil(b"g5-01 is running on a bad card")
        _, table = await order(folder, "list")
        assert [row.split()[4] for row in table.splitlines()[1:]] == ["bad", "good", "bad", "good"]

        process.send_signal(signal.SIGTERM)
        assert (await process.communicate())[1] == b""
        assert process.returncode == 0


async def test_a_killed_lab_starts_again_and_keeps_other_files(folder):
    async with running_lab(folder):
        (folder / "notes").write_text("mine")
        status, message = await order(folder)
        assert status == 2
        assert "already running" in message
    status, message = await order(folder, "list")
    assert status == 2
    assert "no lab is running" in message
    async with running_lab(folder):
        assert (await order(folder, "capacity", "off"))[0] == 0
    assert (folder / "notes").read_text() == "mine"


async def test_a_persons_own_config_is_never_overwritten(tmp_path):
    config = tmp_path / "fleetwatch.toml"
    config.write_text("mine")
    for folder in (tmp_path, config):
        status, message = await order(folder)
        assert status == 2
        assert "--dir" in message
        assert "Traceback" not in message
    assert config.read_text() == "mine"
