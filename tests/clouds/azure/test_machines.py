"""Each kind and state of Azure VM, and which actions are safe on it."""

import math

import pytest

from fleetwatch.clouds.azure.machines import parse_power
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power, StopCause
from tests.clouds.azure.bodies import page, ref, serve, view, vm
from tests.clouds.helpers import carry_out, end_of, failure_of

both_modes = pytest.mark.parametrize("flexible", [False, True], ids=["uniform", "flexible"])
START, STOP, REBOOT, REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY
CLUSTER_API = "sigs.k8s.io_cluster-api-provider-azure_cluster_prod"
HOUR = 3600


@both_modes
async def test_a_set_that_restores_is_left_to_it(lab, fleet, flexible):
    await lab.add_scale_set("s", 3, flexible=flexible, restores_after=math.inf)
    await lab.evict("s_0")
    await lab.stop("s_1")
    lab.azure.log.losing = True
    await lab.evict("s_2")
    watched = fleet()
    machines = await watched.machines()
    assert {
        name: (machine.stop and machine.stop.cause, machine.can)
        for name, machine in machines.items()
    } == {
        "s_0": (StopCause.EVICTED, {REBOOT, REDEPLOY}),
        "s_1": (StopCause.REQUESTED, {START, REBOOT, REDEPLOY}),
        "s_2": (None, {REBOOT, REDEPLOY}),
    }
    for machine in machines.values():
        assert machine.owner == "the scale set s"
        assert "restores" in machine.why_not
        assert await watched.cloud.get(machine) == machine


@pytest.mark.parametrize(
    ("options", "can", "loses_disk", "owner"),
    [
        ({"repairs": True}, {START, REBOOT, REDEPLOY}, set(), "the scale set s"),
        ({"repairs": True, "ephemeral": True}, {REBOOT}, {REDEPLOY}, "the scale set s"),
        ({"delete_on_eviction": True}, {START, REBOOT}, {STOP, REDEPLOY}, ""),
        ({"tags": {"aks-managed-poolName": "p"}}, set(), set(), "Azure Kubernetes Service"),
        ({"tags": {"BatchAccountName": "a", "PoolName": "p"}}, set(), set(), "Azure Batch"),
    ],
    ids=["repairs", "ephemeral", "delete", "aks", "batch"],
)
async def test_what_a_member_allows(lab, fleet, options, can, loses_disk, owner):
    await lab.add_scale_set("s", 1, **options)
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss, machine.owner) == (can, loses_disk, owner)
    if STOP not in loses_disk:
        assert (await failure_of(watched.cloud.begin(STOP, machine))).kind is ErrorKind.UNSUPPORTED


async def test_an_ephemeral_vm_is_redeployed_at_the_cost_of_its_disk(lab, fleet):
    await lab.add("vm", ephemeral=True)
    (lab.sysroot("vm") / "home/work").touch()
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss) == ({REBOOT}, {REDEPLOY})
    await carry_out(watched.cloud, REDEPLOY, machine)
    assert not (lab.sysroot("vm") / "home/work").exists()


async def test_only_a_reimage_changes_the_disk(lab, fleet):
    await lab.add("vm")
    watched, disks = fleet(), []
    for change in (lab.restart, lab.redeploy, lab.reimage):
        await change("vm")
        disks.append((await watched.only()).disk)
    assert disks[0] == disks[1] != disks[2]


@pytest.mark.parametrize(
    ("how", "logged", "actor"),
    [
        ("shut_down", True, Actor.GUEST),
        ("power_off", True, Actor.PERSON),
        ("power_off", False, Actor.UNKNOWN),
    ],
)
async def test_a_halted_vm_is_still_billed(lab, fleet, how, logged, actor):
    await lab.add("vm")
    lab.azure.log.losing = not logged
    await getattr(lab, how)("vm")
    watched = fleet()
    machine = await watched.only()
    assert (machine.power, machine.stop.cause, machine.stop.actor) == (
        Power.HALTED,
        StopCause.REQUESTED,
        actor,
    )
    assert [symptom.code for symptom in machine.symptoms] == ["cloud.still_billed"]
    assert await watched.cloud.get(machine) == machine


async def test_a_failed_start_that_leaves_no_power_state_is_off(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity, lab.azure.failures_hide_power = False, True
    watched = fleet()
    await end_of(watched.cloud, await watched.cloud.begin(Action.START, await watched.only()))
    machine = await watched.only()
    assert machine.power is Power.STOPPED
    assert await watched.cloud.get(machine) == machine


async def test_another_failure_with_no_power_state_may_be_running(azure, replay):
    failed = {"statuses": [{"code": "ProvisioningState/failed/VMExtensionProvisioningError"}]}
    serve(replay, vm(instanceView=failed))
    replay.on("instanceView", failed)
    assert (await azure().only()).power is Power.UNKNOWN


@pytest.mark.parametrize(
    ("owner", "tags"),
    [
        ("Karpenter", {"karpenter.sh_nodepool": "gpu", "compute.aks.billing": "linux"}),
        ("Karpenter", {"karpenter.azure.com_cluster": "prod"}),
        ("Azure Kubernetes Service", {"compute.aks.billing": "linux"}),
        ("Cluster API", {CLUSTER_API: "owned"}),
        ("Cluster Autoscaler", {"cluster-autoscaler-enabled": "true"}),
        ("Azure CycleCloud", {"ClusterName": "a", "CycleOwner": "ada@site:1"}),
        ("Azure CycleCloud", {"CycleCloudCluster": "/sites/1/clusters/a"}),
        ("Databricks", {"Vendor": "Databricks", "ClusterId": "0101-1"}),
        ("Databricks", {"Vendor": "Databricks", "DatabricksInstancePoolId": "0101-2"}),
        ("SkyPilot", {"ray-cluster-name": "a", "skypilot-cluster-name": "a"}),
        ("Ray", {"ray-cluster-name": "a", "ray-node-type": "worker"}),
    ],
)
async def test_another_controllers_machine_takes_no_action(lab, fleet, owner, tags):
    await lab.add("vm", tags=tags)
    await lab.add_scale_set("s", 1, tags=tags)
    watched = fleet()
    machines = await watched.machines()
    for machine in (machines["vm"], machines["s_0"]):
        assert (machine.owner, machine.why_not) == (owner, f"{owner} manages it")
        assert not machine.can | machine.can_at_a_loss
        failure = await failure_of(watched.cloud.begin(Action.STOP, machine))
        assert failure.kind is ErrorKind.UNSUPPORTED


async def test_a_tag_that_anyone_might_set_shows_no_owner(lab, fleet):
    weak = [
        {"ClusterName": "a", "ClusterId": "1", "LaunchTime": "now"},
        {"Vendor": "Databricks"},
        {"poolName": "gpu"},
        {"kubernetes.io_cluster_prod": "owned"},
        {CLUSTER_API: "shared"},
        {"cluster-autoscaler-enabled": "false"},
    ]
    for number, tags in enumerate(weak):
        await lab.add(f"vm{number}", tags=tags)
    found = [(machine.owner, machine.can) for machine in await fleet().listing()]
    assert found == [("", POWER_ACTIONS)] * len(weak)


async def test_windows_is_recognised_in_every_kind(lab, fleet):
    await lab.add("linux")
    await lab.add("vm")
    await lab.add_scale_set("uniform", 1)
    await lab.add_scale_set("flexible", 1, flexible=True)
    windows = {"vm", "uniform_0", "flexible_0"}
    for name in windows:
        lab.install_windows(name)
    watched = fleet()
    machines = await watched.machines()
    assert {name for name, machine in machines.items() if machine.is_windows} == windows
    for machine in machines.values():
        assert await watched.cloud.get(machine) == machine


async def test_a_uniform_member_may_leave_its_os_to_its_set(azure, replay):
    set_ref = ref("s", "Compute/virtualMachineScaleSets")
    profile = {"virtualMachineProfile": {"osProfile": {"windowsConfiguration": {"timeZone": "Z"}}}}
    serve(replay)
    replay.on("virtualMachineScaleSets", page({"id": set_ref, "name": "s", "properties": profile}))
    replay.on("virtualMachines", page(), page(vm() | {"id": f"{set_ref}/virtualMachines/0"}))
    assert (await azure().only()).is_windows


@pytest.mark.parametrize(
    ("status", "power", "cause"),
    [
        (view("starting"), Power.STARTING, None),
        (view("deallocating"), Power.STOPPING, None),
        (view("stopped"), Power.HALTED, StopCause.REQUESTED),
        (view("stopped", "updating"), Power.UNKNOWN, None),
        (view("deallocated", "failed/AllocationFailed"), Power.STOPPED, None),
        (view("hibernating"), Power.UNKNOWN, None),
        ({"statuses": []}, Power.UNKNOWN, None),
    ],
)
async def test_power_states(azure, replay, status, power, cause):
    serve(replay, vm(instanceView=status))
    replay.on("instanceView", status)
    machine = await azure().only()
    assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)


async def test_only_nvidia_sizes_have_a_gpu(azure, replay):
    nvidia = (
        "NV36ads_A10_v5 NC4as_T4_v3 ND96asr_v4 ND96amsr_A100_v4 NC6s_v3 NV12s_v3 NCC40ads_H100_v5"
    )
    others = "NV8as_v4 NV4ads_V710_v5 ND96isr_MI300X_v5 NG8ads_V620_v1 NP10s NM16ads_MA35D D2s_v3"
    sizes = f"{nvidia} {others}".split()
    serve(replay, *(vm(size, hardwareProfile={"vmSize": f"Standard_{size}"}) for size in sizes))
    assert [
        name for name, machine in (await azure().machines()).items() if machine.has_gpu
    ] == nvidia.split()


async def test_a_spot_vm_that_eviction_deletes_keeps_its_host(azure, replay):
    serve(replay, vm(priority="SpotPlus", evictionPolicy="Delete"))
    machine = await azure().only()
    assert machine.spot
    assert machine.can == {Action.START, Action.REBOOT}
    assert machine.can_at_a_loss == {Action.STOP, Action.REDEPLOY}
    assert "Delete" in machine.why_not


async def test_a_member_is_ours_to_start_once_its_set_has_given_up(lab, fleet):
    lab.azure.notes_evictions = False
    [member] = await lab.add_scale_set("s", 1, restores_after=math.inf)
    member.created_at -= 3 * HOUR
    await lab.evict("s_0")
    assert Action.START not in (await fleet().only()).can
    lab.azure.log.backdate(2 * HOUR)
    assert Action.START in (await fleet().only()).can


async def test_a_set_that_autoscales_restores_nothing(lab, fleet, caplog):
    await lab.add_scale_set("s", 1, restores_after=0, autoscales=True)
    await lab.evict("s_0")
    machine = await fleet().only()
    assert (machine.can, machine.owner) == (POWER_ACTIONS, "")

    lab.deny("autoscaleSettings")
    assert (await fleet().only()).owner == "the scale set s"
    assert "autoscaleSettings/read" in caplog.text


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
