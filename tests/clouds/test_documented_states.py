"""States that the clouds document, and that an ordinary day does not show."""

import pytest

from fleetwatch.clouds.azure.cloud_events import meaning_of_note
from fleetwatch.clouds.azure.machines import parse_power
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2_bodies import instances, request, requests, spot
from tests.clouds.helpers import failure_of
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("provisioning", "state", "power"),
    [
        ("creating/OSProvisioningInProgress", "stopped", Power.UNKNOWN),
        ("updating", "stopped", Power.UNKNOWN),
        ("deleting", "stopped", Power.UNKNOWN),
        ("deleting", "deallocated", Power.UNKNOWN),
        ("updating", "deallocated", Power.STOPPED),
        ("succeeded", "stopped", Power.HALTED),
        ("creating/OSProvisioningInProgress", "running", Power.RUNNING),
    ],
)
def test_a_vm_in_the_making_or_unmaking_has_not_been_stopped(provisioning, state, power):
    codes = (f"ProvisioningState/{provisioning}", f"PowerState/{state}")
    assert parse_power({"statuses": [{"code": code} for code in codes]}) is power


@pytest.mark.parametrize(
    ("title", "what"),
    [
        ("Its host had a failure. You may attempt to redeploy it.", CloudEventKind.HOST_FAILED),
        ("Accelerated Networking is not working. You can attempt to redeploy it.", None),
        (
            "It is being migrated, as its host had failures. You may lose data.",
            CloudEventKind.MOVED,
        ),
    ],
)
def test_advice_to_redeploy_is_no_redeploy(title, what):
    found = meaning_of_note(title, "PlatformInitiated")
    assert (found and found.what) is what


async def test_an_instance_that_an_experiment_stopped_is_ours_to_start(lab, fleet):
    lab.timings.ec2_restart = 0
    await lab.add("vm", "ec2")
    lab.ec2.experiment_on("vm")
    lab.ec2.give_notice("vm")
    watched = fleet()
    [notice] = (await watched.only()).symptoms
    assert (notice.code, notice.evidence["action"]) == ("cloud.eviction", "stop")
    await lab.evict("vm")

    async def stopped():
        return [machine for machine in await watched.listing() if machine.power is Power.STOPPED]

    [machine] = await until(stopped)
    assert (machine.stop.cause, machine.owner) == (StopCause.EVICTED, "")
    assert Action.START in machine.can
    await watched.cloud.begin(Action.START, machine)
    await until(lambda: lab.vms["vm"].power == "running")


async def test_an_experiments_termination_is_an_eviction(lab, fleet):
    await lab.add("vm", "ec2", one_time=True)
    lab.ec2.experiment_on("vm")
    lab.ec2.withhold_reason("vm")
    await lab.evict("vm")
    assert (await fleet().only()).stop.cause is StopCause.EVICTED


async def test_a_managed_instance_is_left_to_its_service(lab, fleet):
    await lab.add("vm", "ec2", spot=False)
    lab.ec2.manage("vm")
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss) == (set(), set())
    assert machine.owner == "eks.amazonaws.com"
    assert "manages it" in (await failure_of(watched.cloud.begin(Action.STOP, machine))).message


async def test_an_oversubscribed_pool_evicts(ec2, replay):
    status = request("instance-stopped-capacity-oversubscribed", State="disabled")
    replay.on("DescribeInstances", instances(spot("stopped")))
    replay.on("DescribeSpotInstanceRequests", requests(status))
    machine = await ec2().only()
    assert (machine.stop.cause, machine.owner) == (StopCause.EVICTED, "EC2")
