"""A call that is waiting its turn when the lease ends never goes out."""

import asyncio

import pytest

from fleetwatch import app, clouds
from fleetwatch.engine import fence
from fleetwatch.engine.fence import FencedCloud
from fleetwatch.guest.jobs import LaunchTarget
from fleetwatch.model.cloud_calls import LaunchRequest
from fleetwatch.model.hooks import Hook
from fleetwatch.model.jobs import Generation, Member, MemberCall
from fleetwatch.model.machine import Action
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.store.database import Lease
from tests.support.waiting import until


@pytest.fixture
async def deps_and_fleet(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config(drain="touch ~/drained", restart_if="true"))
    config = app.read_config(fleetwatch.config)
    async with app.open_resources(config) as resources:
        yield app.build_dependencies(resources, lambda _: None, "run"), config.fleet[0]


@pytest.mark.parametrize("in_a_child_task", [False, True])
async def test_a_call_that_waits_for_the_rate_limit_is_dropped(
    deps_and_fleet, lab, in_a_child_task
):
    deps, fleet = deps_and_fleet
    cloud, lease = FencedCloud(deps.connect(fleet)), Lease(fleet.name, 1)
    (machine,) = (await cloud.list([fleet]))[fleet.name]
    lab.fail("deallocate", status=429, code="TooManyRequests", retry_after=2)
    await asyncio.gather(cloud.begin(Action.STOP, machine), return_exceptions=True)
    refused, waiting = len(lab.actions), asyncio.Event()

    async def stop():
        waiting.set()
        call = cloud.begin(Action.STOP, machine)
        await (asyncio.gather(call) if in_a_child_task else call)

    task = fence.spawn(lease, stop())
    await waiting.wait()
    await asyncio.sleep(0)
    lease.is_unexpired = lambda: False
    await until(task.done)
    await cloud.close()
    assert task.cancelled()
    assert len(lab.actions) == refused


@pytest.mark.parametrize("lease_ends", [False, True])
async def test_a_launch_goes_out_only_while_the_lease_is_valid(lab, fleetwatch, lease_ends):
    await lab.add("a", "ec2")
    lab.ec2.add_template("workers")
    fleetwatch.configure(lab.config())
    (fleet,) = app.read_config(fleetwatch.config).fleet
    cloud = FencedCloud(clouds.connect(fleet))
    launch = cloud.launch(LaunchRequest("token", lab.region, "workers", {}))
    task = await in_a_child_of_a_fenced_task(launch, lease_ends)
    await cloud.close()
    assert task.cancelled() == lease_ends
    assert len(lab.ec2.launched) == (0 if lease_ends else 1)


@pytest.mark.parametrize("lease_ends", [False, True])
@pytest.mark.parametrize("kind", ["guest's hook", "controller's hook", "probe", "job"])
async def test_a_command_runs_only_while_the_lease_is_valid(deps_and_fleet, lab, kind, lease_ends):
    deps, fleet = deps_and_fleet
    (machine,) = await clouds.list_once(fleet)
    task = await in_a_child_of_a_fenced_task(command_of(deps, fleet, machine, kind), lease_ends)
    await deps.prober.close()
    assert task.cancelled() == lease_ends
    if kind == "guest's hook":
        assert (lab.sysroot("a") / "home/drained").exists() != lease_ends


async def in_a_child_of_a_fenced_task(call, lease_ends):
    """The child, once it is done. The lease may end after the child's first step."""
    lease, children = Lease("fleet", 1), []

    async def parent():
        children.append(asyncio.create_task(call))
        await asyncio.sleep(0)
        lease.has_ended = lease_ends

    await fence.spawn(lease, parent())
    await asyncio.wait(children)
    return children[0]


def command_of(deps, fleet, machine, kind):
    commands = deps.commands
    if kind == "guest's hook":
        return commands.run_hook(Hook.DRAIN, fleet, machine, {})
    if kind == "controller's hook":
        return commands.run_hook(Hook.RESTART_IF, fleet, machine, {})
    if kind == "probe":
        return deps.prober.probe(MachineRecord(fleet.name, machine), fleet)
    member = Member(machine.id, "a", machine.private_address, 0, "a boot", 0, user=fleet.ssh.user)
    generation = Generation("llm", 1, "true", "each", "all", 0, (member,))
    return commands.launcher.call(
        MemberCall.LAUNCH, LaunchTarget(fleet, machine, generation, member), 0
    )
