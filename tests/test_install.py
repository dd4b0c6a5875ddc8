"""The wheel, installed outside the checkout. Its dependencies are those of the tests."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fleetwatch import __version__

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    install = [sys.executable, "-m", "pip", "--isolated", "install", "--no-index", "--no-deps"]
    subprocess.run([*install, "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def _outside_the_checkout(site, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PATH", f"{site / 'bin'}:{os.environ['PATH']}")


def output(line):
    result = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


def test_the_installed_copy_is_the_one_that_runs(site):
    code = "import fleetwatch; print(fleetwatch.__file__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith(str(site))
    assert output("command -v fleetwatch").startswith(str(site))


def test_the_wheel_has_the_units_the_policies_and_each_file_that_a_message_names(site):
    source = "".join(path.read_text() for path in (site / "fleetwatch").rglob("*.py"))
    named = set(re.findall(r"""shipped\(["']([\w/.-]+)["']\)""", source))
    assert "config.example.toml" in named
    for pattern in ("systemd/**/*.*", "recipes/*.*", "docs/*.json"):
        named |= {str(path.relative_to(ROOT)) for path in ROOT.glob(pattern)}
    assert [name for name in named if not (site / "fleetwatch/share" / name).is_file()] == []


def test_the_installed_copy_finds_its_units():
    Path("fleetwatch.toml").write_text('[[fleet]]\nname = "a"\ncloud = "static"\nhosts = ["a"]')
    assert "Type=notify" in output("fleetwatch service install --user --print")


def test_help_and_version_answer():
    assert "sweep" in output("fleetwatch --help")
    assert output("fleetwatch --version") == f"fleetwatch {__version__}\n"


def test_help_imports_nothing_slow():
    lines = output("PYTHONPROFILEIMPORTTIME=1 fleetwatch --help 2>&1 >/dev/null").splitlines()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "typer" in packages
    assert not packages & {"aiohttp", "asyncssh", "azure", "boto3", "botocore", "pydantic"}


async def test_a_sweep_of_the_lab_works_with_nothing_on_stderr():
    lab = await asyncio.create_subprocess_exec(
        *("fleetwatch", "lab", "--cloud", "both", "--machines", "1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        await asyncio.wait_for(lab.stdout.readuntil(b"Ctrl-C ends the lab."), 60)
        sweep = "fleetwatch sweep --quiet --json --config fleetwatch-lab/fleetwatch.toml"
        report = json.loads(output(f". fleetwatch-lab/env && {sweep}"))
        assert [machine["verdict"] for machine in report["machines"]] == ["healthy", "healthy"]
    finally:
        with suppress(ProcessLookupError):
            lab.terminate()
        _, errors = await lab.communicate()
    assert (lab.returncode, errors) == (0, b"")
