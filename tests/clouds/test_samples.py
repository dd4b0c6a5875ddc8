"""Answers that we wrote from the clouds' formats, with the quirks that the lab does not have."""

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, OperationProgress
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.azure_bodies import page, ref, serve, vm
from tests.clouds.ec2_bodies import LISTINGS, sample
from tests.clouds.replay import Reply


@pytest.fixture
async def instances(ec2, replay):
    for operation in LISTINGS:
        replay.on(operation, sample(operation))
    return await ec2().machines()


def test_a_running_one_time_spot_instance(instances):
    machine = instances["R&D-1"]
    assert (machine.id, machine.power, machine.size) == ("i-1", Power.RUNNING, "g5.xlarge")
    assert (machine.private_address, machine.public_address) == ("127.0.1.1", "127.0.2.1")
    assert machine.spot
    assert machine.can == {Action.START, Action.REBOOT}
    codes = {symptom.code for symptom in machine.symptoms}
    assert codes == {"cloud.host_failed", "cloud.retirement"}


def test_an_unnamed_instance_that_a_person_stopped(instances):
    machine = instances["i-2"]
    assert (machine.power, machine.stop.cause) == (Power.STOPPED, StopCause.REQUESTED)
    assert machine.public_address is None


async def test_azures_lists_are_joined_whatever_the_case_of_their_ids(azure, replay):
    nic, address = ref("nic", "Network/networkInterfaces"), ref("ip", "Network/publicIPAddresses")
    ip = {"privateIPAddress": "127.0.1.1", "publicIPAddress": {"id": address.lower()}}
    serve(replay, vm(networkProfile={"networkInterfaces": [{"id": nic}]}))
    replay.on(
        "networkInterfaces",
        page({"id": nic.upper(), "properties": {"ipConfigurations": [{"properties": ip}]}}),
    )
    replay.on("publicIPAddresses", page({"id": address, "properties": {"ipAddress": "127.0.2.1"}}))

    machine = await azure(ssh={"address": "public"}).only()

    assert (machine.private_address, machine.public_address) == ("127.0.1.1", "127.0.2.1")


@pytest.mark.parametrize("code", ["NotFound", "ResourceNotFound"])
async def test_either_404_means_that_a_vm_is_gone(azure, replay, code):
    serve(replay, vm())
    replay.on("vm", Reply({"error": {"code": code, "message": "It is not there."}}, 404))
    watched = azure()
    assert await watched.cloud.get(await watched.only()) is None


@pytest.mark.parametrize(
    ("status", "code", "progress", "kind"),
    [
        ("InProgress", None, OperationProgress.RUNNING, None),
        ("Succeeded", None, OperationProgress.SUCCEEDED, None),
        ("Failed", "ZonalAllocationFailed", OperationProgress.FAILED, ErrorKind.CAPACITY),
    ],
)
async def test_an_azure_operation_is_followed(azure, replay, status, code, progress, kind):
    error = {"error": {"code": code, "message": "The zone is full."}} if code else {}
    serve(replay, vm())
    replay.on("start", Reply("", 202, {"Azure-AsyncOperation": f"{replay.url}/operations/7?p=1"}))
    replay.on("7", {"startTime": "2025-06-02T03:15:00.1234567+00:00", "status": status, **error})
    watched = azure()

    token = await watched.cloud.begin(Action.START, await watched.only())
    operation = await watched.cloud.poll(token)

    assert (operation.progress, operation.failure and operation.failure.kind) == (progress, kind)
