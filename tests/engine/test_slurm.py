"""What the engine does about Slurm's nodes. tests/slurm has the real programs."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.slurm import UNEXPECTED_REBOOT, SlurmHookResult, SlurmNode
from tests.support.fake_world import BAD, BROKEN, GOOD, HOUR, MINUTE, FakeWorld, in_world

NODE = SlurmNode("vm0", ("IDLE",))


class SlurmWorld(FakeWorld):
    """A world whose Slurm shows `nodes`, or cannot be read if that is a reason."""

    nodes = (NODE,)

    async def read_slurm(self, fleet):
        await sleep(10)
        return self.nodes

    async def run_hook(self, hook, fleet, machine, facts):
        result = await super().run_hook(hook, fleet, machine, facts)
        if isinstance(self.nodes, str):
            return replace(result, status=1)
        self.nodes = (NODE,)
        return SlurmHookResult(0, "", node=NODE)


@pytest.mark.parametrize(("gpu", "stopped"), [(BAD, []), (BROKEN, ["vm0"])])
@in_world(SlurmWorld)
async def test_with_slurm_unreachable_only_a_now_repair_goes_on(world, gpu, stopped):
    world.add(gpu=gpu)
    world.nodes = "Unable to contact slurm controller"
    async with world.running_engine(slurm={}) as engine:
        await sleep(HOUR)
        assert world.called("stop") == stopped
        assert "Slurm cannot be read" in str((await engine.outcome()).problems)
        world.nodes = (NODE,)
        await sleep(10 * MINUTE)
        assert (await engine.outcome()).exit_code == 0
    assert world.called("stop") == ["vm0"]
    assert len(world.events_named("fleet.slurm_unreadable")) == 1


@pytest.mark.parametrize("is_evicted", [False, True])
@in_world(SlurmWorld)
async def test_what_power_saving_owns_is_left_alone(world, is_evicted):
    world.add(gpu=BROKEN)
    world.nodes = (replace(NODE, power_saving=True),)
    if is_evicted:
        world.record_lag = 0
        world.evict("vm0")
    async with world.running_engine(slurm={}, drain="x"):
        await sleep(HOUR)
    assert world.calls == []


@in_world(SlurmWorld)
async def test_an_idle_repair_is_refused_for_a_machine_whose_node_is_not_unique(world):
    world.add(gpu=BAD)
    world.nodes = (NODE, replace(NODE, name="other", address="127.0.0.1"))
    outcome = await world.sweep(slurm={})
    assert world.calls == []
    assert "it matches several Slurm nodes" in outcome.machines[0].note


@pytest.mark.parametrize(("reboots_again", "resumes"), [(False, 2), (True, 1)])
@in_world(SlurmWorld)
async def test_a_node_that_slurm_sets_down_for_our_own_reboot_is_resumed_again(
    world, reboots_again, resumes
):
    world.add(gpu=BROKEN)
    async with world.running_engine(slurm={}):
        await sleep(10 * MINUTE)
        if reboots_again:
            world.reboot("vm0")
            await sleep(2 * MINUTE)
        world.nodes = (replace(NODE, states=("DOWN",), reason=UNEXPECTED_REBOOT),)
        await sleep(10 * MINUTE)
    assert len(world.called("uncordon")) == resumes


@pytest.mark.parametrize(
    ("states", "reason", "said", "exit_code"),
    [(("ALLOCATED",), "", "Slurm has a job", 0), (("DOWN",), "Prolog error", "vm0 down", 1)],
)
@in_world(SlurmWorld)
async def test_what_is_said_of_a_node_whose_gpus_are_idle(world, states, reason, said, exit_code):
    world.add(gpu=replace(GOOD, utilization=0))
    world.nodes = (replace(NODE, states=states, reason=reason),)
    on_idle = "show" if reason else "down"
    async with world.running_engine(slurm={}, on_idle=on_idle, idle_after="5m"):
        await sleep(10 * MINUTE)
    outcome = await world.sweep(slurm={}, on_idle=on_idle, idle_after="5m")
    assert (world.calls, outcome.exit_code) == ([], exit_code)
    assert said in outcome.machines[0].note
