"""A `move`, `reboot` or `replace` command is never left half done without a word."""

import os
import signal

import pytest

from tests.cli.helpers import is_alive
from tests.support.waiting import until


class Script:
    """A user's command that logs "off", runs until `finish`, and then logs "on"."""

    def __init__(self, folder):
        self._log, self._gate, self._pids = (folder / name for name in ("log", "gate", "pids"))
        self.command = (
            f"echo $$ $PPID > {self._pids}; echo off >> {self._log}; "
            f"until [ -e {self._gate} ]; do echo waiting; sleep 0.1; done; "
            f"echo on >> {self._log}; exit $(cat {self._gate})"
        )

    @property
    def steps(self):
        return self._log.read_text().split() if self._log.exists() else []

    @property
    def pids(self):
        """Of its shell, and of that shell's parent."""
        return [int(word) for word in self._pids.read_text().split()]

    def finish(self, status=0):
        self._gate.with_suffix(".new").write_text(str(status))
        self._gate.with_suffix(".new").replace(self._gate)


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    yield script
    script.finish()


@pytest.fixture
async def rack(lab, fleetwatch, script):
    vm = await lab.add("a", bad=True)
    static = dict.fromkeys(["subscription", "resource_group", "endpoint_url", "ca_file"])
    static |= {"cloud": "static", "hosts": [vm.private_address], "move": script.command}

    def configure(**keys):
        fleetwatch.configure(lab.config(**static | keys))

    configure()
    return configure


async def test_a_move_goes_on_through_a_reload(lab, fleetwatch, rack, script):
    daemon = await fleetwatch.start("run")
    await until(lambda: script.steps)
    rack(name="renamed")
    daemon.send(signal.SIGHUP)
    await daemon.says("is watching renamed")

    script.finish()
    await fleetwatch.logs("action.succeeded")
    await lab.redeploy("a")
    await fleetwatch.logs("repair.succeeded")
    assert script.steps == ["off", "on"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_move_outlives_the_daemon_and_the_next_reports_it(fleetwatch, rack, script, number):
    daemon = await fleetwatch.start("run")
    await until(lambda: script.steps)
    await daemon.end(number)  # its pipes have closed, so the command holds none of them

    await fleetwatch.daemon()
    script.finish(status=7)
    (failure,) = await fleetwatch.logs("action.failed")
    assert failure["reason"].startswith("the move command exited 7")
    assert script.steps == ["off", "on"]


async def test_a_sweep_that_times_out_leaves_the_move_running(fleetwatch, rack, script):
    await fleetwatch("sweep", "--timeout", "5s")
    await until(lambda: script.steps)
    script.finish()
    await until(lambda: script.steps == ["off", "on"])


@pytest.mark.parametrize("flags", [(), ("--no-wait",)])
async def test_a_sweep_stays_until_the_move_has_ended(lab, fleetwatch, rack, script, flags):
    sweep = await fleetwatch.start("sweep", *flags)
    await sweep.says("waiting for 1 machine")
    await lab.redeploy("a")
    script.finish()
    assert "has been moved" in (await sweep.end()).out
    if not flags:
        assert fleetwatch.events[-1]["event"] == "repair.succeeded"


async def test_what_a_sweep_starts_can_be_hung_up_on(fleetwatch, rack, tmp_path):
    """That is how a ProxyCommand's children are ended."""
    rack(on_event=f"kill -HUP $$; touch {tmp_path}/survived", mode="observe")
    await fleetwatch("sweep")
    assert "exited -1" in (await fleetwatch.logs("hook.failed"))[0]["reason"]
    assert not (tmp_path / "survived").exists()


async def test_no_second_command_begins_while_the_first_runs(fleetwatch, rack, script, tmp_path):
    rack(boot_grace="1s", reboot=f"touch {tmp_path}/rebooted")
    daemon = await fleetwatch.start("run")
    await until(lambda: script.steps)
    await daemon.end(signal.SIGKILL)
    for file in fleetwatch.state.glob("state.db*"):  # the next process remembers no repair
        file.unlink()

    await fleetwatch.start("run")
    (refusal,) = await fleetwatch.logs("action.failed")
    assert "its move command is still running" in refusal["reason"]
    assert script.steps == ["off"]
    assert not (tmp_path / "rebooted").exists()


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("time limit", "was ended after 3 s"),
        ("its shell", "was killed by signal 9"),
        ("its group", "was killed before it reported an exit status"),
    ],
)
async def test_a_move_that_is_cut_short_is_logged_and_shown(
    lab, fleetwatch, rack, script, cause, words
):
    rack(command_timeout="3s" if cause == "time limit" else "10m")
    await fleetwatch.start("run")
    await until(lambda: script.steps)
    shell, supervisor = script.pids
    if cause != "time limit":
        os.kill(shell if cause == "its shell" else -supervisor, signal.SIGKILL)
    (failure,) = await fleetwatch.logs("action.failed")
    assert words in failure["reason"]
    await until(lambda: not is_alive(shell))

    async def shown():
        problems = (await fleetwatch("status", "--json")).json["problems"]
        return [problem["message"] for problem in problems if problem["code"] == "command"]

    (message,) = await until(shown)
    assert f"may have been left off: the move command {words}" in message

    async def is_no_longer_shown():
        return not await shown()

    await lab.redeploy("a")
    await until(is_no_longer_shown)


async def test_a_replace_command_outlives_the_daemon_and_is_run_once(lab, fleetwatch, script):
    for name in ("evicted", "other"):
        await lab.add(name, delete_on_eviction=True)
    fleetwatch.configure(lab.config(replace=script.command))
    daemon = await fleetwatch.daemon()
    await lab.evict("evicted")
    await until(lambda: script.steps)
    await daemon.end(signal.SIGTERM)

    await fleetwatch.daemon()
    script.finish()
    await fleetwatch.logs("action.succeeded", action="launch")
    assert script.steps == ["off", "on"]
