"""Each kind and state of instance, and which actions are safe on it."""

import pytest

from fleetwatch.lab import model
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2.bodies import (
    LISTINGS,
    error_reply,
    instance,
    instances,
    request,
    requests,
    sample,
    spot,
    xml,
)
from tests.clouds.helpers import failure_of
from tests.support.waiting import until

EVERYTHING = {Action.START, Action.STOP, Action.REBOOT}
NO_STOP = {Action.START, Action.REBOOT}
REBOOT = {Action.REBOOT}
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


async def test_ec2_dates_the_latest_start(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    watched = fleet()
    assert (await watched.only()).started_at is None
    await lab.start("vm")
    assert (await watched.only()).started_at == pytest.approx(vm.launched_at, abs=1)


async def test_a_managed_instance_is_left_to_its_service(lab, fleet):
    await lab.add("vm", "ec2", spot=False)
    lab.ec2.manage("vm")
    watched = fleet()
    machine = await watched.only()
    assert (machine.can, machine.can_at_a_loss) == (set(), set())
    assert machine.owner == "eks.amazonaws.com"
    assert "manages it" in (await failure_of(watched.cloud.begin(Action.STOP, machine))).message


@pytest.fixture
async def booting(lab, fleet):
    """A fleet of one machine that is running, and whose guest takes an hour to boot."""
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    watched = fleet()
    lab.timings.boot = 3600
    await watched.cloud.begin(Action.START, await watched.only())
    await until(lambda: vm.power is model.Power.RUNNING)
    return watched


async def test_a_machine_is_initializing_until_its_guest_has_booted(lab, booting):
    machine = await booting.only()
    assert machine.initializing
    assert await booting.cloud.get(machine) == machine

    lab.timings.boot = 0
    await lab.reboot("vm")
    assert not (await booting.only()).initializing
    assert not (await booting.cloud.get(machine)).initializing


async def test_a_status_that_cannot_be_read_does_not_end_a_boot(lab, booting):
    machine = await booting.only()
    lab.fail("DescribeInstanceStatus", times=None)
    assert (await booting.only()).initializing
    assert (await failure_of(booting.cloud.get(machine))).kind.is_transient


async def test_a_guest_whose_sshd_never_comes_up_passes_its_checks(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    lab.timings.boot = 0
    lab.boot_without_ssh("vm")
    await lab.start("vm")
    assert not vm.answers_ssh
    assert not (await fleet().only()).initializing


async def test_windows_is_told_from_linux_with_no_call_for_each_machine(lab, fleet):
    for name in ("linux", "windows"):
        await lab.add(name, "ec2", spot=False)
    lab.ec2.run_windows("windows")
    watched = fleet()
    machines = await watched.machines()
    assert [name for name, machine in machines.items() if machine.is_windows] == ["windows"]
    reads = ["DescribeInstances", "DescribeInstanceStatus", "DescribeInstanceTypes"]
    assert [call.name for call in lab.calls] == reads
    assert (await watched.cloud.get(machines["windows"])).is_windows


@pytest.mark.parametrize(
    ("file", "name", "power", "cause", "can", "public"),
    [
        ("stopped.xml", "AZ-test", Power.STOPPED, StopCause.REQUESTED, EVERYTHING, None),
        ("pending.xml", "4c858090", Power.STARTING, None, EVERYTHING, "203.0.113.10"),
        ("terminated.json", "i-0a3e363a", Power.GONE, StopCause.REQUESTED, set(), None),
        ("spot_running.json", "i-01db165f", Power.RUNNING, None, NO_STOP, "203.0.113.10"),
    ],
)
async def test_recorded_instances(ec2, replay, recorded, file, name, power, cause, can, public):
    body = recorded(f"ec2/describe_instances_{file}")
    replay.on("DescribeInstances", body if ".xml" in file else xml("DescribeInstances", body))
    found = recorded("ec2/describe_spot_requests_fulfilled.json")["SpotInstanceRequests"]
    replay.on("DescribeSpotInstanceRequests", requests(*found))

    machine = await ec2().only()

    assert machine.name.startswith(name)
    assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)
    assert (machine.can, machine.public_address) == (can, public)
    assert len(replay.calls("DescribeSpotInstanceRequests")) == machine.spot


@pytest.mark.parametrize(
    ("described", "spot_request", "can", "why_not"),
    [
        (spot(), request(), EVERYTHING, ""),
        (spot(), request(Type="one-time"), NO_STOP, "one-time"),
        (spot(), request(State="cancelled"), NO_STOP, "cancelled"),
        (spot(), request(SpotInstanceRequestId="sir-2"), NO_STOP, "missing"),
        (spot(), request(LaunchGroup="all"), NO_STOP, "launch group"),
        (spot(), request(AvailabilityZoneGroup="all"), NO_STOP, "zone group"),
        (spot(), request(ValidUntil="2020-01-01T00:00:00Z"), NO_STOP, "expire"),
        (spot(tags={"aws:ec2:fleet-id": "f"}), request(), NO_STOP, "Fleet"),
        (spot("stopped", "Server.SpotInstanceShutdown"), request(), REBOOT, "only EC2"),
        (spot("stopped"), request("instance-stopped-by-price"), REBOOT, "only EC2"),
        (spot("stopped"), request("instance-stopped-by-user", State="disabled"), EVERYTHING, ""),
        (instance(tags={"aws:autoscaling:groupName": "web"}), request(), REBOOT, "group web"),
        (instance(RootDeviceType="instance-store"), request(), NO_STOP, "instance store"),
        (instance(InstanceLifecycle="capacity-block"), request(), NO_STOP, "capacity-block"),
    ],
)
async def test_only_what_can_start_again_can_stop(
    ec2, replay, described, spot_request, can, why_not
):
    replay.on("DescribeInstances", instances(described))
    replay.on("DescribeSpotInstanceRequests", requests(spot_request))
    watched = ec2()
    machine = await watched.only()
    assert machine.can == can
    assert why_not in machine.why_not
    assert await watched.cloud.get(machine) == machine


async def test_a_spot_instance_is_stopping_until_its_request_agrees(ec2, replay):
    replay.on("DescribeInstances", instances(spot("stopped")))
    replay.on("DescribeSpotInstanceRequests", requests(request("marked-for-stop")))
    assert (await ec2().only()).power is Power.STOPPING


async def test_unreadable_spot_requests_forbid_a_stop_but_not_a_start(ec2, replay, caplog):
    replay.on("DescribeInstances", instances(spot()))
    replay.on("DescribeSpotInstanceRequests", error_reply(403, "UnauthorizedOperation"))
    watched = ec2()
    assert (await watched.cloud.get(await watched.only())).can == NO_STOP
    assert caplog.text.count("ec2:DescribeSpotInstanceRequests") == 1


async def test_only_nvidia_types_have_a_gpu(ec2, replay):
    nvidia = ["g4dn", "g5", "g5g", "g6e", "gr6", "p3dn", "p5en", "p6-b200"]
    families = [*nvidia, "g4ad", "f2", "inf2", "trn1", "dl1", "m5"]
    found = (instance(InstanceId=family, InstanceType=f"{family}.xlarge") for family in families)
    replay.on("DescribeInstances", instances(*found))
    assert [name for name, machine in (await ec2().machines()).items() if machine.has_gpu] == nvidia


@pytest.mark.parametrize(
    ("described", "spot_request", "replaceable", "owner"),
    [
        (instance(), request(), False, ""),
        (instance(RootDeviceType="instance-store"), request(), True, ""),
        (spot(), request(Type="one-time"), True, ""),
        (spot(), request(Type="one-time", LaunchGroup="all"), False, ""),
        (spot(), request(Type="one-time", SpotInstanceRequestId="sir-2"), False, ""),
        (spot(RootDeviceType="instance-store"), request(), False, ""),
        (spot("stopped", "Server.SpotInstanceShutdown"), request(), False, "EC2"),
        (spot("terminated"), request(State="open"), False, "EC2"),
        (spot("terminated"), request(State="cancelled"), False, ""),
        (spot("terminated"), request(Type="one-time"), False, ""),
        (spot(tags={"aws:ec2:fleet-id": "f"}), request(Type="one-time"), False, "the EC2 Fleet f"),
        (
            spot(tags={"aws:ec2:fleet-id": "f", "aws:autoscaling:groupName": "web"}),
            request(Type="one-time"),
            True,
            "the Auto Scaling group web",
        ),
    ],
)
async def test_what_may_be_replaced_and_by_whom(
    ec2, replay, described, spot_request, replaceable, owner
):
    replay.on("DescribeInstances", instances(described))
    replay.on("DescribeSpotInstanceRequests", requests(spot_request))
    machine = await ec2().only()
    assert Action.REPLACE not in machine.can
    assert machine.can_at_a_loss == ({Action.REPLACE} if replaceable else set())
    assert machine.owner == owner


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


@pytest.fixture
async def sampled(ec2, replay):
    for operation in LISTINGS:
        replay.on(operation, sample(operation))
    return await ec2().machines()


def test_a_running_one_time_spot_instance(sampled):
    machine = sampled["R&D-1"]
    assert (machine.id, machine.power, machine.size) == ("i-1", Power.RUNNING, "g5.xlarge")
    assert (machine.private_address, machine.public_address) == ("127.0.1.1", "127.0.2.1")
    assert machine.spot
    assert machine.can == {Action.START, Action.REBOOT}
    codes = {symptom.code for symptom in machine.symptoms}
    assert codes == {"cloud.host_failed", "cloud.retirement"}


def test_an_unnamed_instance_that_a_person_stopped(sampled):
    machine = sampled["i-2"]
    assert (machine.power, machine.stop.cause) == (Power.STOPPED, StopCause.REQUESTED)
    assert machine.public_address is None
