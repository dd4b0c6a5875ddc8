"""Jobs through the real command, the lab's clouds and real SSH."""

import signal

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.config.source import ConfigError
from tests.jobs.processes import is_alive, pids
from tests.support.waiting import until

WORKER = r"echo $$ >>pids; printf '1%%\r9%%\n\033]0;x\007rank {rank} of {head}\n'; exec sleep 300"
JOB = '[[job]]\nname = "llm"\nfleet = "rack"\ncommand = "train"\n'


@pytest.fixture
async def three_machines(lab):
    for name in "abc":
        await lab.add(name, "ec2")


@pytest.fixture
async def head(lab, fleetwatch, configure, three_machines):
    """The process on `a` of a job that a sweep has launched on `a` and `b`."""
    configure(WORKER, size=2)
    await fleetwatch("sweep")
    (pid,) = await until(lambda: pids(lab, "b") and pids(lab, "a"))
    return pid


async def test_a_dry_run_says_what_it_would_launch(lab, fleetwatch, configure, three_machines):
    configure(WORKER, size=2)
    planned = await fleetwatch("sweep", "--dry-run")
    assert "it would be launched on 2 machines, but this is a dry run" in planned.out
    assert not (lab.sysroot("a") / "home/.fleetwatch").exists()


async def test_a_job_that_is_started_by_hand_runs_and_shows_its_log_as_plain_text(
    lab, fleetwatch, configure, three_machines
):
    configure(WORKER, mode="observe", size=2)
    started = await fleetwatch("job", "start", "llm", "--json")
    assert started.code == 0
    assert started.json["jobs"][0]["state"] == "running"
    await until(lambda: pids(lab, "a") and pids(lab, "b"))
    logs = await fleetwatch("job", "logs", "llm", "--machine", "b")
    assert logs.out == f"9%\n?]0;x?rank 1 of {lab.vms['a'].private_address}\n"


async def test_a_sweep_fails_over_and_status_shows_the_new_generation(lab, fleetwatch, head):
    await lab.delete("b")
    assert "generation 2 on 2 machines" in (await fleetwatch("sweep")).out
    assert not is_alive(head)
    status = await fleetwatch("job", "status", "llm")
    assert status.out.split("\n")[1].split() == ["llm", "train", "running", "2", "2", "a"]
    assert "No fleetwatch is watching fleet train" in status.err


async def test_a_job_can_be_stopped_only_while_its_fleet_is_in_the_config(lab, fleetwatch, head):
    rack = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1:1"]\n'
    fleetwatch.configure(rack + JOB)
    stranded = await fleetwatch("job", "stop", "llm")
    assert "fleet train is no longer in the config" in stranded.out
    assert stranded.code == 1

    fleetwatch.configure(lab.config())
    stopped = await fleetwatch("job", "stop", "llm")
    assert "Job llm is stopped" in stopped.out
    assert stopped.code == 0
    assert not is_alive(head)
    assert not any(map(is_alive, pids(lab, "b")))


async def test_a_name_that_is_no_job_is_refused(lab, fleetwatch):
    await lab.add("a", "ec2")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    unknown = await fleetwatch("job", "start", "lm")
    assert "no job is named lm" in unknown.err
    assert unknown.code == 2


async def test_a_new_daemon_adopts_it_and_stops_the_bill_when_it_is_done(
    lab, fleetwatch, configure
):
    for name in "ab":
        await lab.add(name)
    configure(
        "echo $$ >>pids; until [ -e ~/over ]; do sleep 0.2; done", restart="member", on_done="down"
    )
    daemon = await fleetwatch.daemon()
    await until(lambda: pids(lab, "a") and pids(lab, "b"))
    await daemon.end(signal.SIGKILL)
    await fleetwatch.daemon()

    (before,) = pids(lab, "b")
    await lab.reboot("b")
    await until(lambda: not is_alive(before))
    await until(lambda: len(pids(lab, "b")) == 2, within=60)
    assert (await fleetwatch("job", "start", "llm")).code == 0
    for name in "ab":
        (lab.sysroot(name) / "home/over").touch()
    await until(lambda: all(vm.power == "stopped" for vm in lab.vms.values()))
    assert (len(pids(lab, "a")), len(pids(lab, "b"))) == (1, 2)
    assert [event["code"] for event in await fleetwatch.logs("job.member_lost")] == ["rebooted"]


async def test_up_after_a_finished_campaign_names_the_job_that_it_does_not_launch(
    lab, fleetwatch, configure
):
    await lab.add("a", "ec2")
    configure("echo $FLEETWATCH_MACHINE $(hostname) $(uname -n) >names", on_done="down")
    await fleetwatch.daemon()
    await fleetwatch.logs("order.done")
    assert (lab.sysroot("a") / "home/names").read_text() == "a a a\n"
    assert "stopped because job llm is done" in (await fleetwatch("status")).out
    up = await fleetwatch("up", "train", "--yes")
    assert "To run it again: fleetwatch job start llm" in up.out
    assert up.code == 0
    named = await fleetwatch("exec", "train", "--", "echo I am $FLEETWATCH_MACHINE")
    assert "I am a" in named.out


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (JOB.replace("rack", "rak"), ':7: job.fleet = "rak" is not one of "rack"; did you mean'),
        (JOB.replace("llm", "../x"), ':6: job.name = "../x" must be up to 63 letters'),
        (JOB.replace("[[job]]", "[job]"), "must be headed [[job]]"),
        (JOB * 2, ':10: job.name = "llm" is taken'),
        (JOB + "size = 2\nmin_size = 3\n", "min_size above its size"),
        (JOB + 'on = "head"\nrestart = "member"\n', 'set restart = "all"'),
        (JOB + 'retries = "always"\n', 'must be a whole number from 0 up, or "forever"'),
        (JOB + "retries = true\n", 'must be a whole number from 0 up, or "forever"'),
        (JOB + 'progress = "$HOME/step"\n', "is not expanded by a shell"),
        (JOB + "stall_after = 20\n", "is not a duration"),
        (JOB + 'on_fail = "down"\n', ':9: job.on_fail = "down" cannot stop static hosts'),
        (JOB + 'mode = "repair"\n', "put it in a [[fleet]]"),
        ('on_done = "down"\n', "put it in a [[job]]"),
    ],
)
def test_a_fault_in_a_job_is_named_with_its_place_and_a_hint(tmp_path, text, says):
    path = tmp_path / "f.toml"
    path.write_text(f'[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["gpu1"]\n{text}')
    with pytest.raises(ConfigError) as raised:
        load_config(path)
    assert says in str(raised.value)
