"""A report reads an old event by its words, and a new one by its fields whatever its words."""

import json
from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import Action, Power
from fleetwatch.reports.usage import gather_usage
from tests.support.fake_world import BAD, EPOCH, HOUR, fleet, in_fake_world, now


async def rewrite(world, name, edit):
    """Make the stored events of that name what another release would have logged."""

    def work(db):
        rows = db.execute("SELECT seq, entry FROM events WHERE event = ?", (name,)).fetchall()
        assert rows
        for seq, text in rows:
            event = json.loads(text)
            edit(event)
            db.execute("UPDATE events SET entry = ? WHERE seq = ?", (json.dumps(event), seq))

    await world.database.run(work)


async def fleet_usage(world):
    usage = await gather_usage([fleet()], world.store, world.clock(), EPOCH, now(), "EUR")
    return usage.fleets[0]


def halt_instead_of_stopping(world):
    carry_out = world._carry_out

    async def halting(action, vm, force):
        if action is not Action.STOP:
            return await carry_out(action, vm, force)
        vm.set(power=Power.HALTED)
        return CloudFailure(ErrorKind.WRONG_STATE, "OperationNotAllowed", "not now")

    world._carry_out = halting


def old_stop(event):
    if event["action"] == "stop":
        del event["evidence"]["power"]
        was_halted = event["reason"] != "it is off"
        event["reason"] = "it is off, but still on its host" if was_halted else "it is off"


def reworded_stop(event):
    was_halted = event["reason"] != "it is off"
    event["reason"] = "it has halted" if was_halted else "it is off, and not still on its host"


@pytest.mark.parametrize("edit", [old_stop, reworded_stop])
@pytest.mark.parametrize("halts", [True, False])
@in_fake_world
async def test_a_move_is_billed_throughout_only_if_its_stop_left_it_halted(world, halts, edit):
    world.add(gpu=BAD)
    if halts:
        halt_instead_of_stopping(world)
    async with world.running_engine():
        await sleep(HOUR)
    assert "stop" in [event["action"] for event in world.events_named("action.succeeded")]
    await rewrite(world, "action.succeeded", edit)
    [machine] = (await fleet_usage(world)).machines
    billed = {span.billed for span in machine.timeline.spans if span.state == "repairing"}
    assert billed == ({True} if halts else {True, False})


def old_findings(event):
    for finding in event["evidence"]["findings"]:
        summary = finding.pop("summary")
        finding["message"] = f"{summary}; the remedy is a move to new hardware."


def reworded_findings(event):
    for finding in event["evidence"]["findings"]:
        finding["message"] = f"Move it; {finding['summary']}."


@pytest.mark.parametrize("edit", [old_findings, reworded_findings])
@in_fake_world
async def test_a_bad_card_is_listed_with_its_fault_and_without_the_remedy(world, edit):
    world.add(gpu=BAD)
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
    [verdict] = world.events_named("machine.verdict")
    await rewrite(world, "machine.verdict", edit)
    [card] = (await fleet_usage(world)).bad_cards
    assert card.message == verdict["reason"]
