"""Acting on an instance, giving it up, and launching another."""

import json
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2.bodies import instance, instances
from tests.clouds.helpers import DOCS, failure_of
from tests.clouds.replay import Reply
from tests.support.waiting import until

LAUNCH = LaunchRequest("token-1", "us-east-1", "workers", {"role": "gpu"})


async def test_what_ec2_would_allow_but_we_must_not_do_is_never_sent(ec2, replay):
    replay.on("DescribeInstances", instances(instance(tags={"aws:autoscaling:groupName": "web"})))
    watched = ec2()
    machine = await watched.only()
    for action in (Action.STOP, Action.REDEPLOY):
        assert (
            await failure_of(watched.cloud.begin(action, machine))
        ).kind is ErrorKind.UNSUPPORTED
    assert all(call.name.startswith("Describe") for call in replay.requests)


def calls(lab):
    return [call.name for call in lab.actions]


@pytest.fixture
async def watched(lab, fleet):
    await lab.add("other", "ec2")
    lab.ec2.add_template("workers")
    return fleet(tags={"role": "gpu"})


async def test_a_token_launches_one_instance_whatever_is_sent_with_it(lab, watched):
    wanted = replace(LAUNCH, template="workers:1", subnet="subnet-b", size="g6.xlarge")
    lab.fail("RunInstances", after_effect=True, drop=True)
    assert (await failure_of(watched.cloud.launch(wanted))).kind is ErrorKind.UNCERTAIN
    assert calls(lab) == ["RunInstances"]

    [vm] = lab.ec2.launched
    assert [await watched.cloud.launch(launch) for launch in (wanted, LAUNCH)] == [vm.id] * 2
    await until(lambda: vm.healthy)
    machine = await watched.only()
    assert (machine.id, machine.launch_token, machine.size) == (vm.id, "token-1", "g6.xlarge")
    assert lab.ec2.records[vm].subnet == "subnet-b"


async def test_a_launch_that_reads_do_not_show_yet_is_neither_lost_nor_repeated(lab, watched):
    made = await watched.cloud.launch(LAUNCH)
    machine = await watched.only()
    lab.ec2.miss(made)
    assert await watched.cloud.launch(LAUNCH) == made
    lab.ec2.miss(made)
    assert await watched.cloud.launch(replace(LAUNCH, size="g6.xlarge")) == made
    lab.ec2.miss(made, reads=100)
    mismatch = await failure_of(watched.cloud.launch(replace(LAUNCH, size="g6.xlarge")))
    assert (
        mismatch.kind is (await failure_of(watched.cloud.get(machine))).kind is ErrorKind.UNCERTAIN
    )
    assert (len(lab.ec2.launched), calls(lab)) == (1, ["RunInstances"] * 4)


async def test_a_subnet_goes_into_the_templates_own_interface(lab, watched):
    template = lab.ec2.add_template("public", with_interface=True)
    await watched.cloud.launch(replace(LAUNCH, template=template.id, subnet="subnet-b"))
    assert [lab.ec2.records[vm].subnet for vm in lab.ec2.launched] == ["subnet-b"]


@pytest.mark.parametrize(
    "code", ["InsufficientInstanceCapacity", "Unsupported", "InsufficientFreeAddressesInSubnet"]
)
async def test_no_room_in_one_subnet_leaves_the_next_to_try(lab, watched, code):
    lab.ec2.sell_out("subnet-a", code=code)
    assert (await failure_of(watched.cloud.launch(LAUNCH))).kind is ErrorKind.CAPACITY
    assert (lab.ec2.launched, calls(lab)) == ([], ["RunInstances"])
    assert await watched.cloud.launch(replace(LAUNCH, subnet="subnet-b")) == lab.ec2.launched[0].id


@pytest.mark.parametrize(
    "wrong", [{"template": "typo"}, {"template": "workers:7", "subnet": "subnet-b"}]
)
async def test_a_wrong_template_is_named(watched, wrong):
    failure = await failure_of(watched.cloud.launch(replace(LAUNCH, **wrong)))
    assert failure.kind is ErrorKind.UNSUPPORTED
    assert "check launch_template" in failure.message


async def test_a_launch_that_dies_for_capacity_is_the_platforms_doing(lab, watched):
    lab.ec2.doom_launches()
    await watched.cloud.launch(LAUNCH)
    machine = await watched.only()
    assert (machine.power, machine.stop.cause) == (Power.GONE, StopCause.PLATFORM)


@pytest.mark.parametrize("kind", [{"one_time": True}, {"spot": False, "instance_store": True}])
async def test_what_cannot_stop_is_terminated(lab, fleet, kind):
    await lab.add("vm", "ec2", **kind)
    watched = fleet()
    await watched.cloud.begin(Action.REPLACE, await watched.only())
    gone = await watched.only()
    assert (gone.power, gone.stop.cause, gone.owner) == (Power.GONE, StopCause.REQUESTED, "")
    assert calls(lab) == ["TerminateInstances"]


async def test_a_persistent_spot_instance_is_never_terminated(lab, fleet):
    await lab.add("vm", "ec2")
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.REPLACE, await watched.only()))
    assert (failure.kind, calls(lab)) == (ErrorKind.UNSUPPORTED, [])


async def test_an_untagged_respawn_is_left_to_ec2_and_warned_of(lab, fleet, caplog):
    vm = await lab.add("vm", "ec2", tags={"role": "gpu"})
    lab.ec2.terminate(vm)
    stray = await until(lambda: lab.ec2.records[vm].successor)
    assert (await fleet(tags={"role": "gpu"}).only()).owner == "EC2"
    assert f"does not select {stray.id}" in caplog.text


async def test_a_group_member_is_marked_unhealthy_and_its_group_replaces_it(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, auto_scaling=True)
    watched = fleet()
    member = await watched.only()
    await watched.cloud.begin(Action.REPLACE, member)
    await until(lambda: lab.vms["vm"] is not vm)

    gone = await watched.cloud.get(member)
    assert (gone.power, gone.owner) == (Power.GONE, "the Auto Scaling group lab-group")
    assert (gone.stop.cause, gone.stop.actor) == (StopCause.PLATFORM, Actor.PLATFORM)
    assert gone in await watched.listing()
    assert calls(lab) == ["SetInstanceHealth"]
    late = await failure_of(watched.cloud.begin(Action.REPLACE, member))
    assert late.kind is ErrorKind.WRONG_STATE


async def test_a_member_that_a_person_terminates_is_not_put_down_to_its_group(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, auto_scaling=True)
    watched = fleet()
    member = await watched.only()
    await lab.delete("vm")
    await until(lambda: lab.vms["vm"] is not vm)
    assert (await watched.cloud.get(member)).stop.actor is Actor.CALLER


def granted(policy):
    statements = json.loads((DOCS / policy).read_text())["Statement"]
    return {action for statement in statements for action in statement["Action"]}


async def test_the_documented_rights_are_just_those_that_are_used(lab, watched, fleet):
    await lab.add("spot", "ec2", one_time=True)
    for name in ("member", "lost"):
        await lab.add(name, "ec2", spot=False, auto_scaling=True)
    await lab.delete("lost")
    machines = await fleet().machines()
    for action in (Action.REBOOT, Action.START, Action.STOP):
        await watched.cloud.begin(action, machines["other"])
    await watched.cloud.console(machines["other"])
    assert {call.permission for call in lab.calls} == granted("iam-policy.json")

    for name in ("spot", "member"):
        await watched.cloud.begin(Action.REPLACE, machines[name])
    await watched.cloud.launch(replace(LAUNCH, subnet="subnet-b"))
    used = {call.permission for call in lab.calls} - granted("iam-policy.json")
    checked_within_a_launch = {
        "ec2:CreateTags",
        "iam:PassRole",
        "iam:CreateServiceLinkedRole",
        "ssm:GetParameters",
    }
    assert used | checked_within_a_launch == granted("iam-policy-replace.json")


@pytest.mark.parametrize(
    ("right", "hint"),
    [
        ("ssm:GetParameters", "allow ssm:GetParameters"),
        ("iam:CreateServiceLinkedRole", "aws iam create-service-linked-role"),
    ],
)
async def test_a_launch_that_lacks_another_services_right_names_it(lab, watched, right, hint):
    lab.ec2.add_template("latest", image_parameter="/aws/service/images/latest")
    lab.ec2.has_spot_role, lab.ec2.denied = False, {right}
    failure = await failure_of(watched.cloud.launch(replace(LAUNCH, template="latest")))
    assert (failure.kind, lab.ec2.launched) == (ErrorKind.DENIED, [])
    assert hint in failure.hint


async def test_an_instance_that_is_not_nitro_gives_its_last_posted_console(ec2, replay):
    refusal = (
        "<Response><Errors><Error><Code>UnsupportedOperation</Code></Error></Errors></Response>"
    )
    replay.on("DescribeInstances", instances(instance()))
    replay.on("GetConsoleOutput", Reply(refusal, 400), "<Answer><output>bG9naW46</output></Answer>")
    watched = ec2()
    assert await watched.cloud.console(await watched.only()) == "login:"
    latest = [call.parameters.get("Latest") for call in replay.calls("GetConsoleOutput")]
    assert latest == ["true", None]
