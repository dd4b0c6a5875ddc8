"""Azure VMs that are not ours to repair: other controllers', and those without SSH."""

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import POWER_ACTIONS, Action
from tests.clouds.azure_bodies import page, ref, serve, vm
from tests.clouds.helpers import failure_of

CLUSTER_API = "sigs.k8s.io_cluster-api-provider-azure_cluster_prod"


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
