"""A fault's urgency is shown beside its verdict."""

from dataclasses import replace

from fleetwatch.model.health import Symptom
from fleetwatch.notify.messages import sentence
from fleetwatch.reports import status_board, terminal
from fleetwatch.reports.status import take_snapshot
from tests.support.fake_world import BAD, fleet, in_fake_world


@in_fake_world
async def test_status_and_events_say_whether_a_fault_can_wait(world):
    world.add(gpu=replace(BAD, busy=True))
    world.add().symptoms = (Symptom("gpu.lost", "GPU 0 has fallen off the bus"),)
    world.add()
    await world.sweep(mode="observe")
    shown = status_board.StatusBoard(
        await take_snapshot([fleet(mode="observe")], world.store, world.clock()), []
    )

    urgencies = {machine["name"]: machine["urgency"] for machine in shown.as_json()["machines"]}
    assert urgencies == {"vm0": "idle", "vm1": "now", "vm2": None}
    text = terminal.render(status_board.lines(shown, in_full=False))
    assert text.index("(now)") < text.index("move (idle)")
    verdicts = {entry["machine"]: sentence(entry) for entry in world.named("machine.verdict")}
    assert verdicts["vm0"].startswith("vm0 needs new hardware once it is idle: ")
    assert verdicts["vm0"].count("once it is idle") == 1
    assert "idle" not in verdicts["vm1"]
