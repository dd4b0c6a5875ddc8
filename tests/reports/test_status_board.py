"""What `status` prints."""

from asyncio import sleep
from dataclasses import replace

from fleetwatch.model.health import Symptom
from fleetwatch.notify.messages import sentence
from fleetwatch.reports import status_board, terminal
from fleetwatch.reports.status import take_snapshot
from tests.support.fake_world import BAD, fleet, in_fake_world


async def snapshot_of(world, **keys):
    return await take_snapshot([fleet(**keys)], world.store, world.clock())


@in_fake_world
async def test_status_and_events_say_whether_a_fault_can_wait(world):
    world.add(gpu=replace(BAD, busy=True))
    world.add().symptoms = (Symptom("gpu.lost", "GPU 0 has fallen off the bus"),)
    world.add()
    await world.sweep(mode="observe")
    shown = status_board.StatusBoard(await snapshot_of(world, mode="observe"), [])

    urgencies = {machine["name"]: machine["urgency"] for machine in shown.as_json()["machines"]}
    assert urgencies == {"vm0": "idle", "vm1": "now", "vm2": None}
    text = terminal.render(status_board.lines(shown, in_full=False))
    assert text.index("(now)") < text.index("move (idle)")
    verdicts = {
        entry["machine"]: sentence(entry) for entry in world.events_named("machine.verdict")
    }
    assert verdicts["vm0"].startswith("vm0 needs new hardware once it is idle: ")
    assert verdicts["vm0"].count("once it is idle") == 1
    assert "idle" not in verdicts["vm1"]


@in_fake_world
async def test_a_daemon_that_still_repairs_is_not_passed_off_as_observing(world):
    world.add()
    await world.sweep()
    await world.store.acquire("tiles", "fleetwatch run, process 1 on ctl")
    for mode in ("observe", "repair"):
        shown = status_board.lines(
            status_board.StatusBoard(await snapshot_of(world, mode=mode), ()), in_full=False
        )
        assert any("daemon is not in" in line.plain for line in shown) == (mode == "observe")


@in_fake_world
async def test_a_start_is_named_once(world):
    world.add(5)
    async with world.running_engine():
        world.evict("vm0")
        await sleep(45)
        shown = status_board.lines(
            status_board.StatusBoard(await snapshot_of(world), ()), in_full=False
        )
    [row] = [line.plain for line in shown if line.plain.startswith("vm0")]
    assert "it was probably evicted" in row
    assert "start:" not in row


def test_a_narrow_terminal_does_not_break_a_command(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    command = "`fleetwatch approve a10-17 --config /etc/fleetwatch/config.toml`"
    lines = terminal.paragraph(f"to allow it, run {command} (2 min so far)")
    assert [line.plain for line in lines] == ["to allow it, run", command, "(2 min so far)"]
