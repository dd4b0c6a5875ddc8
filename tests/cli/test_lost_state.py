"""The state is deleted, moved, replaced or damaged."""

import asyncio
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.waiting import until


def delete(state):
    shutil.rmtree(state, ignore_errors=True)


def move_aside(state):
    state.rename(state.with_suffix(".old"))


def delete_database(state):
    (state / "state.db").unlink()


@pytest.mark.parametrize("lose", [delete, move_aside, delete_database])
async def test_the_daemon_stays_the_only_actor_and_obeys_a_hold(lab, fleetwatch, lose):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.daemon()
    lose(fleetwatch.state)
    beside = await fleetwatch("sweep")
    assert beside.code == 4
    assert "No machine was checked. Skipped 1 fleet that another fleetwatch" in beside.out
    assert (await fleetwatch("hold", "a")).code == 0
    lab.break_gpu("a")
    await fleetwatch.logs("action.blocked", code="hold")
    assert lab.actions == []
    await daemon.says("has been written back")


async def test_a_sweep_makes_no_new_state_beside_a_paused_daemon(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.daemon()
    daemon.send(signal.SIGSTOP)
    delete(fleetwatch.state)
    lab.break_gpu("a")
    sweep = await fleetwatch("sweep")
    assert sweep.code == 3
    assert f"process {daemon.pid} is still using it" in sweep.err
    assert lab.actions == []


@pytest.mark.parametrize("in_its_place", ["nothing", "a backup"])
async def test_a_start_that_is_owed_outlasts_the_folder_and_the_daemon(
    lab, fleetwatch, in_its_place
):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config(restart="never"))
    await fleetwatch("sweep")
    backup = shutil.copytree(fleetwatch.state, fleetwatch.folder / "backup")
    daemon = await fleetwatch.daemon()
    lab.capacity = False
    lab.break_gpu("a")
    await fleetwatch.logs("action.failed", action="start")

    daemon.send(signal.SIGSTOP)
    delete(fleetwatch.state)
    if in_its_place == "a backup":
        backup.rename(fleetwatch.state)
    daemon.send(signal.SIGCONT)
    await daemon.says("has been written back")
    await daemon.end(signal.SIGKILL)

    lab.capacity = True
    assert (await fleetwatch("sweep")).code == 0
    assert vm.healthy


async def test_two_daemons_on_one_state_each_keep_their_fleet(lab, fleetwatch):
    await lab.add("a", "azure")
    fleetwatch.configure(lab.config())
    first = await fleetwatch.daemon()
    await lab.add("e", "ec2")
    fleetwatch.configure(lab.config())
    second = await fleetwatch.daemon()
    delete(fleetwatch.state)
    lab.timings.spot_request_lag = 0
    lab.break_gpu("a")
    lab.break_gpu("e")
    await first.says("a is repaired")
    await second.says("e is repaired")
    assert (await fleetwatch("status")).code == 0
    assert list(fleetwatch.state.glob("*.replaced-*")) == []


async def test_where_it_cannot_be_written_back_only_owed_starts_are_made(lab, fleetwatch):
    stopped, _ = await lab.add("a", bad=True), await lab.add("b")
    lab.capacity = False
    log = fleetwatch.folder / "events.jsonl"
    fleetwatch.configure(f'event_log = "{log}"\n{lab.config()}')
    daemon = await fleetwatch.start("run")
    await daemon.says("a could not be started")

    daemon.send(signal.SIGSTOP)
    delete(fleetwatch.state)
    fleetwatch.state.touch()  # no folder can be made there, even by root
    daemon.send(signal.SIGCONT)
    await daemon.says("cannot be written back")
    daemon.send(signal.SIGHUP)
    await daemon.says("the reload was refused")
    lab.capacity = True
    await until(lambda: stopped.healthy, within=60)
    lab.break_gpu("b")
    await daemon.says("b needs new hardware")
    await daemon.says("fleet tiles: the state in")
    assert {call.machine for call in lab.actions} == {"a"}

    fleetwatch.state.unlink()
    await daemon.says("b is repaired")


async def test_a_damaged_database_is_refused_and_left_as_it_is(lab, fleetwatch):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config("observe"))
    await fleetwatch("sweep")
    file = fleetwatch.state / "state.db"
    with closing(sqlite3.connect(file)) as db:
        (size,) = db.execute("PRAGMA page_size").fetchone()
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'bad_cards'"
        (page,) = db.execute(query).fetchone()
    with file.open("r+b") as damaged:
        damaged.seek((page - 1) * size)
        damaged.write(b"junk" * (size // 4))
    before = {path: path.read_bytes() for path in fleetwatch.state.iterdir()}

    fleetwatch.configure(lab.config("repair"))
    commands = (["sweep"], ["run"], ["down", "a"])
    for result in await asyncio.gather(*(fleetwatch(*command) for command in commands)):
        assert result.code == 3
        assert "Nothing was deleted. Restore state.db from a backup" in result.err
    assert lab.actions == []
    assert {path: path.read_bytes() for path in before} == before
