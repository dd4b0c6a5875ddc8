import asyncio
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from fleetwatch.config.values import parse_duration
from fleetwatch.model.exit_code import ExitCode

FOLDER = Path(__file__).parents[2] / "systemd"
DAEMONS = ["fleetwatch.service", "user/fleetwatch.service"]
SWEEP = "fleetwatch-sweep.service"
SERVICES = [*DAEMONS, SWEEP, f"user/{SWEEP}"]


def settings(name):
    return dict(re.findall(r"^(\w+)=(.*)$", (FOLDER / name).read_text(), re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SERVICES, "fleetwatch-sweep.timer"])
def test_systemd_has_no_complaint(name, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("no systemd-analyze; install systemd")
    scope = "--user" if name.startswith("user/") else "--system"
    result = subprocess.run(
        ["systemd-analyze", scope, "verify", FOLDER / name],
        env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "fleetwatch" not in result.stdout + result.stderr  # a misspelt key only warns


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVICES)
def test_a_unit_runs_a_real_command_that_exits_2_without_its_config(name, tmp_path):
    line = re.sub("/etc/|%E/", f"{tmp_path}/", settings(name)["ExecStart"])
    result = subprocess.run(
        shlex.split(line), env={"PATH": sysconfig.get_path("scripts")}, capture_output=True
    )
    assert result.returncode == ExitCode.USAGE
    assert b"fleetwatch/config.toml: cannot be read" in result.stderr


@pytest.mark.parametrize("name", DAEMONS)
def test_a_bad_config_starts_no_restart_loop(name):
    assert f"{ExitCode.USAGE:d}" in settings(name)["RestartPreventExitStatus"].split()


@pytest.mark.parametrize("name", SERVICES)
def test_stopping_a_unit_leaves_a_move_command_running(name):
    assert settings(name)["KillMode"] == "process"


def test_a_sweep_may_use_all_its_time_or_find_the_fleet_taken():
    unit = settings(SWEEP)
    timeout = re.search(r"--timeout (\S+)", unit["ExecStart"])[1]
    assert parse_duration(unit["TimeoutStartSec"]) > parse_duration(timeout)
    assert unit["SuccessExitStatus"] == f"{ExitCode.BUSY:d}"


def test_both_system_services_have_the_same_user_and_sandbox():
    daemon, sweep = (
        (FOLDER / name).read_text().partition("\nUser=")[2].partition("[Install]")[0].strip()
        for name in (DAEMONS[0], SWEEP)
    )
    assert daemon == sweep != ""


async def test_the_cron_line_repairs_with_only_crons_variables_and_mails_only_news(lab, tmp_path):
    vm = await lab.add("a10-01", bad=True)
    (tmp_path / "config.toml").write_text(lab.config(mode="repair"))
    (tmp_path / "env").write_text("".join(f"{k}='{v}'\n" for k, v in lab.environment.items()))
    (line,) = re.findall(r"^\*.*", (FOLDER / "fleetwatch.cron").read_text(), re.MULTILINE)
    *_, user, command = line.split(maxsplit=6)
    assert "%" not in command  # cron would read it as a newline
    path = settings("fleetwatch.cron")["PATH"]
    path = path.replace("/usr/local/bin", sysconfig.get_path("scripts"))

    async def cron():
        process = await asyncio.create_subprocess_exec(
            *("env", "-i", f"HOME={Path.home()}", f"LOGNAME={user}", f"PATH={path}"),
            *("SHELL=/bin/sh", "/bin/sh", "-c", command.replace("/etc/fleetwatch", str(tmp_path))),
            cwd=Path.home(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        mail, _ = await process.communicate()
        assert process.returncode == 0, mail
        return mail.decode()

    assert "a10-01 is repaired" in await cron()
    assert vm.healthy
    assert await cron() == ""
