"""Checking the rights of an Azure fleet."""

import json

import pytest

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Action
from tests.clouds.helpers import DOCS, PUBLIC, carry_out, granted_rights

ROLE = json.loads((DOCS / "azure-role.json").read_text())["Actions"]
ALL_BUT_STOP = {"actions": ["*/read", "microsoft.compute/*"], "notActions": ["*/DEALLOCATE/action"]}
STOP = "Microsoft.Compute/virtualMachines/deallocate/action"


async def test_the_documented_rights_are_just_those_that_are_used(lab, fleet):
    vm = await lab.add("vm")
    vm.quirks.add("not_in_status_list")
    lab.throttling = False
    watched = fleet(ssh=PUBLIC)
    [member] = await lab.add_scale_set("set", 1)
    member.quirks.add("no_power_state")
    await lab.add_scale_set("restoring", 0, restores_after=1)
    for name in lab.vms:
        for action in (Action.STOP, Action.START, Action.REDEPLOY, Action.REBOOT):
            if action in (machine := (await watched.machines())[name]).can:
                await carry_out(watched.cloud, action, machine)
        await watched.cloud.console(machine)
        await watched.cloud.evict(machine)
    assert {call.permission for call in lab.calls} == set(
        json.loads((DOCS / "azure-role.json").read_text())["Actions"]
    )


async def test_only_a_read_only_lock_on_our_machines_counts(lab, fleet):
    await lab.add("vm-1")
    await lab.add("vm")
    lab.lock("keep", level="CanNotDelete")
    lab.lock("other", "vm")
    watched = fleet(names=["vm-1"])
    assert all((await granted_rights(watched)).values())

    lab.lock("frozen")
    assert (await granted_rights(watched))["every action"] is False
    with pytest.raises(CloudError, match="ScopeLocked"):
        await watched.cloud.begin(Action.REBOOT, await watched.only())


@pytest.fixture
async def vm_and_set(lab):
    await lab.add("vm")
    await lab.add_scale_set("set", 1)


@pytest.mark.usefixtures("vm_and_set")
async def test_every_right_of_the_documented_role_is_checked_without_acting(lab, fleet):
    needed = [right for right in ROLE if "simulateEviction" not in right]  # only a drill uses that
    assert await granted_rights(fleet(ssh={"address": "public"})) == dict.fromkeys(needed, True)
    assert not lab.actions


@pytest.mark.usefixtures("vm_and_set")
async def test_not_actions_take_away_from_their_own_role_alone(lab, fleet):
    lab.assign_roles(ALL_BUT_STOP)
    found = await granted_rights(fleet())
    assert {name.split("/")[-2] for name, granted in found.items() if not granted} == {"deallocate"}

    lab.assign_roles(ALL_BUT_STOP, {"actions": [STOP]})
    assert (await granted_rights(fleet()))[STOP] is True


@pytest.mark.usefixtures("vm_and_set")
async def test_a_deny_assignment_leaves_a_right_in_doubt(lab, fleet):
    lab.assign_roles({"actions": ["*"]}, overruled=["*/action"])
    assert (await granted_rights(fleet()))[STOP] is None
    assert not lab.actions


@pytest.mark.usefixtures("vm_and_set")
async def test_a_condition_leaves_a_right_in_doubt(lab, fleet):
    lab.assign_roles({"actions": ["*"], "condition": "@Resource[name] StringEquals 'x'"})
    assert (await granted_rights(fleet()))[STOP] is None


@pytest.mark.usefixtures("vm_and_set")
async def test_a_role_that_cannot_read_itself_leaves_every_right_in_doubt(lab, fleet):
    lab.assign_roles({"actions": ROLE})
    assert set((await granted_rights(fleet())).values()) == {None}
    assert not lab.actions


@pytest.mark.parametrize(
    ("options", "is_checked"),
    [
        ({"restores_after": 1}, True),
        ({"restores_after": 1, "tags": {"ray-cluster-name": "a"}}, False),
        ({}, False),
    ],
)
async def test_a_flexible_set_needs_the_autoscale_right_only_if_it_manages_its_members(
    lab, fleet, options, is_checked
):
    await lab.add_scale_set("set", 1, flexible=True, **options)
    found = await granted_rights(fleet())
    assert ("Microsoft.Insights/autoscaleSettings/read" in found) is is_checked, found
