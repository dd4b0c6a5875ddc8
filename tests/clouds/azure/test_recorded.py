"""The Azure adapter, on bodies recorded from the real service."""

from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, OperationProgress
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power, StopCause
from tests.clouds.azure.bodies import page, serve, view, vm
from tests.clouds.helpers import failure_of
from tests.clouds.replay import Reply
from tests.support.waiting import until


@pytest.fixture
def body(recorded):
    return lambda name: recorded(f"azure/{name}.json")


async def test_lists_are_joined_whatever_the_case_of_their_ids(azure, replay, body):
    nics = body("nic-list")
    nic = nics["value"][0]
    public_ip = body("public-ip-list")["value"][3]
    nic["id"] = public_ip["properties"]["ipConfiguration"]["id"].split("/ipConf")[0].upper()
    nic["properties"]["ipConfigurations"][0]["properties"]["publicIPAddress"] = public_ip
    serve(replay)
    replay.on("virtualMachines", body("vm-list-model"))
    replay.on("statusOnly", page())
    replay.on("instanceView", view("running"))
    replay.on("networkInterfaces", nics)
    replay.on("publicIPAddresses", body("public-ip-list"))

    machines = await azure(ssh={"address": "public"}).machines()

    assert [
        (machine.name, machine.scope, machine.spot, machine.size) for machine in machines.values()
    ] == [
        ("erinvm", "erin", False, "Standard_B1ls"),
        ("stefanvm", "stefan", True, "Standard_D2s_v3"),
        ("cctestvm", "test_vm", False, "Standard_A1_v2"),
    ]
    joined = machines["cctestvm"]
    assert (joined.private_address, joined.public_address) == ("10.1.0.4", "23.102.173.223")


async def test_only_a_vm_without_a_listed_power_state_is_read_singly(azure, replay, body):
    models = [body(f"vm-get-{state}") for state in ("running", "deallocated", "os-provisioning")]
    serve(replay, *models)
    replay.on("statusOnly", body("CONSTRUCTED-vm-list-status-only"))
    replay.on("instanceView", models[2]["properties"]["instanceView"])
    replay.on("networkInterfaces", body("nic-list"))

    machines = await azure().machines()

    assert [machine.power for machine in machines.values()] == [
        Power.RUNNING,
        Power.STOPPED,
        Power.RUNNING,
    ]
    assert len(replay.calls("instanceView")) == 1


@pytest.mark.parametrize(
    ("name", "power", "spot", "can"),
    [
        ("running", Power.RUNNING, False, POWER_ACTIONS),
        ("deallocated", Power.STOPPED, False, POWER_ACTIONS),
        ("spot-after-eviction", Power.UNKNOWN, True, POWER_ACTIONS),
        ("ephemeral-os-disk", Power.UNKNOWN, False, {Action.REBOOT}),
    ],
)
async def test_one_vm_is_read(azure, replay, body, name, power, spot, can):
    model = body(f"vm-get-{name}")
    serve(replay, vm())
    replay.on("vm", model)
    watched = azure()
    machine = await watched.cloud.get(replace(await watched.only(), id=model["properties"]["vmId"]))
    assert (machine.power, machine.can) == (power, can)
    assert machine.spot is spot


@pytest.mark.parametrize("name", ["not-found-evicted", "resource-not-found"])
async def test_either_404_means_that_the_vm_is_gone(azure, replay, body, name):
    serve(replay, vm())
    replay.on("vm", Reply(body(f"error-404-{name}"), 404))
    watched = azure()
    assert await watched.cloud.get(await watched.only()) is None


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("403-authorization-failed", ErrorKind.DENIED),
        ("404-resource-not-found", ErrorKind.NOT_FOUND),
        ("409-operation-not-allowed", ErrorKind.WRONG_STATE),
        ("429-compute", ErrorKind.THROTTLED),
    ],
)
async def test_a_refusal_is_classified(azure, replay, body, name, kind):
    serve(replay, vm())
    replay.on("start", Reply(body(f"error-{name}"), int(name[:3])))
    watched = azure()
    failure = await failure_of(watched.cloud.begin(Action.START, await watched.only()))
    assert failure.kind is kind
    assert not failure.code.startswith("HTTP")


@pytest.mark.parametrize(
    ("name", "progress", "kind"),
    [
        ("in-progress", OperationProgress.RUNNING, None),
        ("succeeded", OperationProgress.SUCCEEDED, None),
        ("failed", OperationProgress.FAILED, ErrorKind.UNSUPPORTED),
        ("failed-zonal-allocation", OperationProgress.FAILED, ErrorKind.CAPACITY),
    ],
)
async def test_an_operation_is_followed(azure, replay, body, name, progress, kind):
    headers = {
        key: value.replace("https://management.azure.com", replay.url)
        for key, value in body("lro-start-accepted.headers").items()
    }
    serve(replay, vm())
    replay.on("start", Reply("", 202, headers))
    replay.on(headers["x-ms-request-id"], body(f"lro-{name}"))
    watched = azure()

    token = await watched.cloud.begin(Action.START, await watched.only())
    operation = await azure().cloud.poll(token)

    assert token == headers["Azure-AsyncOperation"]
    assert (operation.progress, operation.failure and operation.failure.kind) == (progress, kind)


async def test_the_activity_log_gives_the_last_stop(azure, replay, body):
    entries = body("activity-log-vm-selected")["value"]
    # The recording selected no status. These are the ones that its event names go with.
    for entry, status in zip(entries, ["Succeeded", "Accepted", "Started"] * 2, strict=True):
        entry["status"] = {"value": status}
    serve(replay, vm(power="deallocated") | {"id": entries[0]["resourceId"].lower()})
    replay.on("values", page(*entries, *body("activity-log-full-entry")["value"]))

    stop = (await azure().only()).stop

    assert (stop.cause, int(stop.logged_at)) == (StopCause.REQUESTED, 1599033490)


async def test_a_uniform_set_is_listed_with_its_addresses(azure, replay, body):
    members, nics = body("vmss-vm-list-spot"), body("vmss-nic-list")
    first, second = (member["properties"] for member in members["value"])
    first["instanceView"] = body("vmss-vm-instance-view-running")
    second["instanceView"] = body("vmss-vm-instance-view-stopped")
    nics["value"][0]["id"] = first["networkProfile"]["networkInterfaces"][0]["id"].upper()
    owner = members["value"][0]["id"].removesuffix("/virtualMachines/1")
    serve(replay)
    replay.on("virtualMachineScaleSets", page({"id": owner, "name": "set", "properties": {}}))
    replay.on("virtualMachines", page(), members)
    replay.on("networkInterfaces", nics)

    machines = await azure().machines()

    assert [
        (machine.name, machine.power, machine.spot, machine.size, machine.private_address)
        for machine in machines.values()
    ] == [
        ("vmss89291_1", Power.RUNNING, True, "Standard_D3_v2", "10.0.0.4"),
        ("vmss89291_2", Power.HALTED, True, "Standard_D3_v2", None),
    ]
    assert replay.calls("networkInterfaces")[0].parameters["api-version"] == "2018-10-01"


async def test_a_disk_stays_itself_through_an_eviction(azure, replay, body):
    disks = set()
    for moment in ("before", "after"):
        serve(replay, body(f"vm-get-spot-{moment}-eviction"))
        replay.on("instanceView", view("running"))
        replay.on("networkInterfaces", page())
        disks.add((await azure().only()).disk)
    assert disks == {"javavm_osdisk_1_fee9914921c84cd4a0a74d0e03d4b7ec"}


async def test_an_unavailable_vm_is_impaired(azure, replay, body):
    status = body("resource-health-unavailable")
    status["id"] = vm()["id"] + status["id"].partition("rhctestenvV1PI")[2]
    serve(replay, vm())
    replay.on("availabilityStatuses", page(status))
    watched = azure()

    async def symptoms():
        return (await watched.only()).symptoms

    assert [symptom.code for symptom in await until(symptoms)] == ["cloud.impaired"]
