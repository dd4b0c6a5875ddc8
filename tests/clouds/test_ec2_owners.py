"""Instances that a controller owns, and Capacity Blocks: the real SDK against the lab."""

import pytest

from fleetwatch.lab import model
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Power
from tests.clouds.helpers import failure_of
from tests.support.waiting import until

KARPENTER = {"karpenter.sh/nodepool": "gpu"}
CLUSTER_API_ROLE = "sigs.k8s.io/cluster-api-provider-aws/role"
OWNED = [
    ("Karpenter", KARPENTER),
    ("Karpenter", {"karpenter.sh/nodeclaim": "gpu-x7k2p"}),
    ("Karpenter", {"karpenter.sh/provisioner-name": "default"}),
    ("ParallelCluster", {"parallelcluster:node-type": "Compute"}),
    ("ParallelCluster", {"parallelcluster:cluster-name": "hpc"}),
    ("EKS", {"eks:nodegroup-name": "gpu", "k8s.io/cluster-autoscaler/enabled": "true"}),
    ("EMR", {"aws:elasticmapreduce:job-flow-id": "j-1"}),
    ("AWS PCS", {"aws:pcs:cluster-id": "pcs_1"}),
    ("AWS Batch", {"AWSBatchServiceTag": "batch", "AmazonECSManaged": ""}),
    ("Ray", {"ray-cluster-name": "train"}),
    ("SkyPilot", {"skypilot-cluster-name": "train", "ray-cluster-name": "train"}),
    ("Databricks", {"Vendor": "Databricks"}),
    ("Cluster API", {CLUSTER_API_ROLE: "node"}),
    ("Cluster Autoscaler", {"k8s.io/cluster-autoscaler/enabled": "true"}),
    ("kOps", {"kops.k8s.io/instancegroup": "nodes"}),
    ("ECS", {"AmazonECSManaged": ""}),
    ("Elastic Beanstalk", {"elasticbeanstalk:environment-id": "e-1"}),
    ("Spot Elastigroup", {"spotinst:aws:ec2:group:id": "sig-1"}),
]


@pytest.mark.parametrize("in_group", [False, True])
async def test_what_a_controller_owns_is_not_stopped_rebooted_or_started(lab, fleet, in_group):
    for number, (_, tags) in enumerate(OWNED):
        await lab.add(f"vm{number}", "ec2", spot=False, tags=tags, auto_scaling=in_group)
    watched = fleet()
    machines = await watched.machines()
    for number, (owner, _) in enumerate(OWNED):
        machine = machines[f"vm{number}"]
        assert (machine.owner, machine.can) == (owner, set())
        for action in (Action.STOP, Action.REBOOT, Action.START):
            failure = await failure_of(watched.cloud.begin(action, machine))
            assert f"{owner} manages it" in failure.message
    assert await watched.cloud.get(machine) == machine
    assert lab.actions == []


async def test_tags_that_self_managed_nodes_have_too_show_no_owner(lab, fleet):
    tags = {
        "kubernetes.io/cluster/prod": "owned",
        "aws:eks:cluster-name": "prod",
        "karpenter.sh/discovery": "prod",
        "Vendor": "Acme",
    }
    await lab.add("vm", "ec2", spot=False, tags=tags)
    machine = await fleet().only()
    assert (machine.owner, machine.can) == ("", {Action.START, Action.STOP, Action.REBOOT})


@pytest.mark.parametrize(
    ("tags", "kind", "call"),
    [
        (KARPENTER, {"spot": False}, "TerminateInstances"),
        (KARPENTER | {"aws:ec2:fleet-id": "fleet-1"}, {"one_time": True}, "TerminateInstances"),
        ({"parallelcluster:node-type": "Compute"}, {"spot": False}, "TerminateInstances"),
        ({"eks:nodegroup-name": "gpu"}, {"spot": False, "auto_scaling": True}, "SetInstanceHealth"),
    ],
)
async def test_it_is_handed_back_in_its_owners_way(lab, fleet, tags, kind, call):
    vm = await lab.add("vm", "ec2", tags=tags, **kind)
    watched = fleet()
    machine = await watched.only()
    await watched.cloud.begin(Action.REPLACE, machine)
    await until(lambda: vm.doomed)
    gone = await watched.cloud.get(machine)
    assert [action.name for action in lab.actions] == [call]
    assert (gone.power, gone.owner, gone.can_at_a_loss) == (Power.GONE, machine.owner, set())


@pytest.mark.parametrize(
    ("tags", "kind"),
    [
        ({"parallelcluster:node-type": "HeadNode"}, {"spot": False}),
        ({"parallelcluster:cluster-name": "hpc"}, {"spot": False}),
        ({"parallelcluster:node-type": "LoginNode"}, {"spot": False, "auto_scaling": True}),
        ({CLUSTER_API_ROLE: "control-plane"}, {"spot": False, "auto_scaling": True}),
        (
            {"kops.k8s.io/instancegroup": "a", "k8s.io/role/control-plane": "1"},
            {"spot": False, "auto_scaling": True},
        ),
        ({"ray-node-type": "head"}, {"one_time": True}),
        ({"Vendor": "Databricks"}, {"one_time": True}),
        (KARPENTER, {"spot": True}),  # a persistent request would launch another
    ],
)
async def test_a_head_or_a_node_with_no_way_back_is_never_given_up(lab, fleet, tags, kind):
    await lab.add("vm", "ec2", tags=tags, **kind)
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.REPLACE, await watched.only()))
    assert (failure.kind, lab.actions) == (ErrorKind.UNSUPPORTED, [])


async def test_a_capacity_blocks_place_is_filled_once_its_instance_has_ended(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False)
    lab.ec2.put_in_capacity_block("vm")
    lab.ec2.add_template("block", in_capacity_block=True)
    watched, launch = fleet(), LaunchRequest("token", lab.region, "block", {})
    machine = await watched.only()
    assert machine.can == {Action.START, Action.REBOOT}
    assert (await failure_of(watched.cloud.launch(launch))).kind is ErrorKind.CAPACITY

    await watched.cloud.begin(Action.REPLACE, machine)
    await until(lambda: vm.power is model.Power.DELETED)
    assert await watched.cloud.launch(launch) == lab.ec2.launched[0].id
