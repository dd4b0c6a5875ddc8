"""A fault's urgency is shown beside its verdict."""

from dataclasses import replace

from fleetwatch.model.health import Symptom
from fleetwatch.notify.sentences import sentence
from fleetwatch.reports.status import take_snapshot
from fleetwatch.reports.terminal import board, layout
from tests.support.virtual import BAD, fleet, virtual


@virtual
async def test_status_and_events_say_whether_a_fault_can_wait(sky):
    sky.add(gpu=replace(BAD, busy=True))
    sky.add().symptoms = (Symptom("gpu.lost", "GPU 0 has fallen off the bus"),)
    sky.add()
    await sky.sweep(mode="observe")
    shown = board.Board(await take_snapshot([fleet(mode="observe")], sky.store, sky.clock()), [])

    urgencies = {machine["name"]: machine["urgency"] for machine in shown.as_json()["machines"]}
    assert urgencies == {"vm0": "idle", "vm1": "now", "vm2": None}
    text = layout.painted(board.lines(shown, in_full=False))
    assert text.index("(now)") < text.index("move (idle)")
    verdicts = {entry["machine"]: sentence(entry) for entry in sky.named("machine.verdict")}
    assert verdicts["vm0"].startswith("vm0 needs new hardware once it is idle: ")
    assert verdicts["vm0"].count("once it is idle") == 1
    assert "idle" not in verdicts["vm1"]
