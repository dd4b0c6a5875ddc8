"""The guest's side of a job, on real processes, under each common sh."""

import asyncio
import os
import secrets
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from fleetwatch.guest.jobs import LaunchTarget, progress, scripts
from fleetwatch.model.hostfile import HostfileFormat
from fleetwatch.model.jobs import Generation, LaunchState, Member, MemberCall, MemberStage
from fleetwatch.model.machine import Machine, Power
from tests.jobs.processes import is_alive
from tests.support.waiting import until

BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def host(machine_id):
    return Machine(machine_id, machine_id, "static", machine_id, Power.RUNNING)


class Guest:
    def __init__(self, home, path):
        self.home, self.environment = home, {"HOME": str(home), "PATH": path}
        self.token = secrets.token_hex(6)

    def target(self, command, rank=0, number=1, on="each", boot=BOOT):
        members = tuple(
            Member(f"id{n}", f"n{n}", f"127.0.0.{n + 1}", n, boot, 0, n + 1, slots=8)
            for n in range(2)
        )
        generation = Generation(
            "llm",
            number,
            command,
            on,
            "all",
            0,
            members,
            self.token,
            hostfile=HostfileFormat.OPENMPI,
        )
        return LaunchTarget(None, host(f"id{rank}"), generation, members[rank])

    async def output(self, script):
        done = await asyncio.to_thread(
            subprocess.run,
            ["sh", "-s"],
            input=script.encode(),
            capture_output=True,
            cwd=self.home,
            env=self.environment,
        )
        return done.stdout.decode()

    async def run(self, script):
        return scripts.parse_reply(await self.output(script), "nonce")

    async def search(self, machine_id, jobs=("llm",)):
        script = scripts.search_script(host(machine_id), jobs, "nonce")
        return scripts.parse_search(await self.output(script), "nonce")

    async def call(self, call, target, seconds=0):
        return (await self.run(scripts.call_script(call, target, seconds, "nonce")))[0]

    async def progress(self, target, source):
        target = replace(target, generation=replace(target.generation, progress=source))
        output = await self.output(progress.progress_script(target, "nonce"))
        return progress.parse_progress(output, "nonce")

    async def log(self, target):
        return (await self.run(scripts.log_script(target, 100, 1 << 20, "nonce")))[1].split(
            "nonce\n"
        )[1]

    async def pids(self, count):
        path = self.home / "pids"
        await until(lambda: path.exists() and len(path.read_text().split()) == count)
        return [int(pid) for pid in path.read_text().split()]


@pytest.fixture(params=["dash", "bash", "busybox"])
def guest(request, tmp_path):
    tools, home = tmp_path / "bin", tmp_path / "a home"
    for folder in (tools, home):
        folder.mkdir()
    if not (shell := shutil.which(request.param)):
        pytest.skip(f"needs {request.param}")
    if request.param == "busybox":
        subprocess.run([shell, "--install", "-s", tools], check=True)
    else:
        (tools / "sh").symlink_to(shell)
    yield Guest(home, f"{tools}:/usr/bin:/bin")
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"HOME={home}\0".encode() in environ.read_bytes():
                os.kill(int(environ.parent.name), signal.SIGKILL)


async def test_racing_launches_run_it_once_with_its_placeholders(guest):
    command = """echo once >>runs; x=a; echo {head} {rank}/{size} {generation} ${x} $FLEETWATCH_RANK
    echo b | awk '{print $1}'; cat {hostfile} >&2; trap '' TERM; kill 0; exit 7"""
    target = guest.target(command, rank=1)
    await asyncio.gather(*(guest.call(MemberCall.LAUNCH, target) for _ in range(4)))
    reply = await guest.call(MemberCall.WATCH, target, 30)
    assert reply.state == LaunchState.OVER
    assert reply.status == 7
    assert not reply.signalled
    assert (await guest.call(MemberCall.LAUNCH, target)).status == 7
    assert (guest.home / "runs").read_text() == "once\n"
    assert (
        await guest.log(target) == "127.0.0.1 1/2 1 a 1\nb\n127.0.0.1 slots=8\n127.0.0.2 slots=8\n"
    )

    after_reboot = await guest.call(
        MemberCall.STOP, replace(target, member=replace(target.member, boot_id="x"))
    )
    assert (after_reboot.state, after_reboot.status) == (LaunchState.REBOOTED, 7)


async def test_progress_is_any_change_to_the_file_whatever_its_date(guest):
    target, source, step = guest.target("true", rank=1), "~/a b.{rank}", guest.home / "a b.1"
    missing = await guest.progress(target, source)
    assert (missing.mark, missing.problem) == ("", "")
    marks = []
    for date in (1, 4e9, None):
        step.touch()
        if date:
            os.utime(step, (date, date))
        marks.append((await guest.progress(target, source)).mark)
    assert len({*marks, ""}) == 4
    assert (await guest.progress(target, str(step))).mark == marks[-1]
    assert (await guest.progress(target, "a b.1/x")).problem == "Not a directory"
    assert await guest.progress(guest.target("true", boot="another"), source) is None


async def test_a_frozen_process_is_seen_with_its_last_output_and_ends_on_sigterm(guest):
    target = guest.target(r"printf 'token=hunter22\n1%%\r\033[2%%\n'; echo $$ >pids; exec sleep 99")
    await guest.call(MemberCall.LAUNCH, target)
    (pid,) = await guest.pids(1)
    os.kill(pid, signal.SIGSTOP)
    while not (reading := await guest.progress(target, "output")).last_output:
        pass
    assert (reading.processes[0].pid, reading.processes[0].state) == (pid, "T")
    assert reading.last_output == "token=***\n1%\n?[2%"
    assert (await guest.call(MemberCall.STOP, target, 30)).status == 128 + signal.SIGTERM


async def test_a_launch_that_is_late_or_for_another_boot_does_nothing(guest):
    target = guest.target("touch ran")
    assert (await guest.call(MemberCall.WATCH, target)).state is LaunchState.UNLAUNCHED
    assert (
        await guest.call(MemberCall.LAUNCH, guest.target("touch ran", boot="x"))
    ).state is LaunchState.REBOOTED
    assert (await guest.call(MemberCall.STOP, target)).state is LaunchState.OVER
    assert (await guest.call(MemberCall.LAUNCH, target)).state is LaunchState.OVER
    assert not (guest.home / "ran").exists()


async def test_a_stop_ends_all_that_it_started_and_nothing_else(guest):
    target = guest.target(
        """setsid sh -c 'trap "" TERM; echo $$ >>pids; exec sleep 99' &
        env -i sh -c 'echo $$ >>pids; exec /bin/sleep 99' &
        trap 'echo saved; exit 0' TERM; echo $$ >>pids; wait"""
    )
    neighbour = guest.target("exec sleep 99", rank=1)
    for launch in (target, neighbour):
        assert (await guest.call(MemberCall.LAUNCH, launch)).state is LaunchState.RUNNING
    pids = await guest.pids(3)

    twin = await guest.call(MemberCall.LAUNCH, guest.target("touch ran", number=2))
    assert "an earlier launch still runs there" in twin.detail

    reply = await guest.call(MemberCall.STOP, target, 1)
    assert reply.state == LaunchState.OVER
    assert reply.status == 0
    assert reply.signalled
    assert not any(map(is_alive, pids))
    assert await guest.log(target) == "saved\n"
    assert (await guest.call(MemberCall.WATCH, neighbour)).state is LaunchState.RUNNING


async def test_what_a_head_started_is_cleared_from_the_others(guest):
    head = guest.target(
        'env -i OMPI_FLEETWATCH_RUN="$OMPI_FLEETWATCH_RUN" setsid sleep 99 >/dev/null 2>&1 &'
        "echo $! >pids",
        on="head",
    )
    other = replace(head, member=head.generation.members[1])
    assert (await guest.call(MemberCall.LAUNCH, other)).state is LaunchState.RUNNING
    assert not (guest.home / "pids").exists()
    await guest.call(MemberCall.LAUNCH, head)
    (rank,) = await guest.pids(1)
    assert len(list(guest.home.glob(".fleetwatch/jobs/llm/*/*/hosts"))) == 2
    stopping = replace(other, member=replace(other.member, stage=MemberStage.STOPPING))
    assert (await guest.call(MemberCall.STOP, stopping, 1)).state is LaunchState.OVER
    assert not is_alive(rank)


async def test_the_log_is_bounded_and_keeps_its_end(guest, monkeypatch):
    monkeypatch.setattr(scripts, "LOG_BYTES", 1 << 20)
    target = guest.target("dd if=/dev/zero bs=1M count=20 2>/dev/null; echo; echo the end")
    await guest.call(MemberCall.LAUNCH, target)
    assert (await guest.call(MemberCall.WATCH, target, 60)).status == 0
    assert (await guest.log(target)).endswith("\nthe end\n")
    assert sum(file.stat().st_size for file in guest.home.rglob("log*")) <= 10 << 20


async def test_the_host_file_is_named_wherever_the_shell_stands(guest):
    guest.environment["HOME"] = str(guest.home.with_name("ann@corp"))
    target = guest.target(
        """# don't be misled
        cat {hostfile} "$(echo '{hostfile}')" $(cat <<'END'\n{hostfile}\nEND\n) | wc -l"""
    )
    await guest.call(MemberCall.LAUNCH, target)
    await guest.call(MemberCall.WATCH, target, 30)
    assert await guest.log(target) == "6\n"


async def test_a_session_that_has_emptied_is_forgotten_before_its_id_is_reused(guest):
    target = guest.target("setsid sh -c 'echo $$ >pids; exec sleep 99' &")
    await guest.call(MemberCall.LAUNCH, target)
    (daemon,) = await guest.pids(1)
    await until(lambda: not list(guest.home.rglob("session")), within=20)
    assert (await guest.call(MemberCall.STOP, target, 1)).state is LaunchState.OVER
    assert not is_alive(daemon)


async def test_a_search_tells_each_launch_and_whether_it_runs(guest):
    assert await guest.search("id1") == []
    exits = guest.target("exit 3", rank=1)
    await guest.call(MemberCall.LAUNCH, exits)
    await guest.call(MemberCall.WATCH, exits, 30)
    await guest.call(MemberCall.LAUNCH, guest.target("exec sleep 99", rank=1, number=2))
    await guest.call(MemberCall.STOP, guest.target("never", rank=1, number=3))

    ended, running, barred = await guest.search("id1")
    assert (ended.generation, ended.status) == (1, 3)
    assert not ended.is_live
    assert (running.origin, running.status) == ((2, guest.token), None)
    assert running.is_live
    assert (running.launch, running.rank, running.size, running.boot_id) == (2, 1, 2, BOOT)
    assert barred.generation == 3
    assert not barred.is_live
    assert [launch.generation for launch in await guest.search("id1", ["other"])] == [2]
    assert await guest.search("id0") == []


async def test_a_launch_is_matched_to_its_command_even_without_its_spec(guest):
    command = "cat {hostfile} >'{rank}'\nexec sleep 99"
    await guest.call(MemberCall.LAUNCH, guest.target(command, rank=1))
    (launch,) = await guest.search("id1")
    assert launch.spec.command == command
    assert replace(launch, spec=None).is_from(command)
    assert not replace(launch, spec=None).is_from("exec sleep 99")


async def test_a_search_that_is_cut_off_or_cannot_list_processes_is_no_answer(guest):
    await guest.call(MemberCall.LAUNCH, guest.target("exec sleep 99"))
    whole = await guest.output(scripts.search_script(host("id0"), ["llm"], "nonce"))
    assert scripts.parse_search(whole[:-10], "nonce") is None
    blind = scripts.search_script(host("id0"), ["llm"], "nonce").replace("/environ", "/unreadable")
    assert scripts.parse_search(await guest.output(blind), "nonce") is None


async def test_a_search_survives_damaged_files(guest):
    await guest.call(MemberCall.LAUNCH, guest.target("exec sleep 99"))
    (terms,) = guest.home.rglob("terms")
    terms.write_text('{"size": "')
    (terms.parent.parent / "notes").mkdir()
    (launch,) = await guest.search("id0")
    assert launch.is_live
    assert launch.spec is None
