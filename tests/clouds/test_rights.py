import json
from pathlib import Path

import pytest

from fleetwatch import clouds
from fleetwatch.clouds import load_config
from fleetwatch.clouds.azure import setup
from fleetwatch.clouds.ec2 import setup as ec2_setup
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Action

ROLE = json.loads((Path(__file__).parents[2] / "docs/azure-role.json").read_text())["Actions"]
STOP = "Microsoft.Compute/virtualMachines/deallocate/action"


async def asked(lab, **keys):
    """By name, whether each right is granted; and the fleet and its machines."""
    (file := lab.folder / "rights.toml").write_text(lab.config(**keys))
    [fleet] = load_config(file).fleet
    cloud = clouds.connect(fleet)
    machines = (await cloud.list([fleet]))[fleet.name]
    await cloud.close()
    actions = {it: [m for m in machines if it in m.can | m.can_at_a_loss] for it in Action}
    rights = await (setup if fleet.cloud == "azure" else ec2_setup).check_rights(
        fleet, machines, actions
    )
    return {right.name: right.granted for right in rights}, fleet, machines


async def test_azures_roles_are_read_as_azure_applies_them(lab):
    await lab.add("vm")
    await lab.add_scale_set("set", 1)
    found, *_ = await asked(lab, ssh={"address": "public"})
    assert found == dict.fromkeys(ROLE, True)

    most = {"actions": ["*/read", "microsoft.compute/*"], "notActions": ["*/DEALLOCATE/action"]}
    lab.assign_roles(most)
    found, *_ = await asked(lab)
    assert {name.split("/")[-2] for name, granted in found.items() if not granted} == {"deallocate"}

    lab.assign_roles(most, {"actions": [STOP]})
    assert (await asked(lab))[0][STOP] is True
    lab.assign_roles({"actions": ["*"]}, overruled=["*/action"])
    assert (await asked(lab))[0][STOP] is None
    lab.assign_roles({"actions": ["*"], "condition": "@Resource[name] StringEquals 'x'"})
    assert (await asked(lab))[0][STOP] is None
    lab.assign_roles({"actions": ROLE})  # which does not let it read its own roles
    assert set((await asked(lab))[0].values()) == {None}
    assert not lab.actions


async def test_only_a_read_only_lock_on_our_machines_counts(lab):
    await lab.add("vm-1")
    await lab.add("vm")
    lab.lock("keep", level="CanNotDelete")
    lab.lock("other", "vm")
    assert all((await asked(lab, names=["vm-1"]))[0].values())

    lab.lock("frozen")
    found, fleet, [machine] = await asked(lab, names=["vm-1"])
    assert found["every action"] is False
    cloud = clouds.connect(fleet)
    with pytest.raises(CloudError, match="ScopeLocked"):
        await cloud.begin(Action.REBOOT, machine)
    await cloud.close()


async def test_ec2_is_asked_by_dry_run_alone(lab):
    await lab.add("stoppable", "ec2")
    await lab.add("once", "ec2", one_time=True)
    await lab.add("scaled", "ec2", auto_scaling=True)
    lab.ec2.add_template("workers")
    lab.ec2.denied |= {"ec2:StopInstances", "autoscaling:DescribeScalingActivities"}
    keys = {"launch_template": "workers", "size": 3, "allow_replace": True}
    assert (await asked(lab, **keys))[0] == {
        "ec2:DescribeInstances": True,
        "ec2:DescribeInstanceStatus": True,
        "ec2:DescribeSpotInstanceRequests": True,
        "autoscaling:DescribeScalingActivities": False,
        "ec2:StartInstances": True,
        "ec2:StopInstances": False,
        "ec2:RebootInstances": True,
        "ec2:TerminateInstances": True,
        "ec2:RunInstances": True,
        "autoscaling:SetInstanceHealth": None,
        "kms:CreateGrant": None,
    }

    lab.ec2.ignores_dry_run = {"DescribeInstanceStatus", "TerminateInstances"}
    found, *_ = await asked(lab, **keys)
    assert (found["ec2:TerminateInstances"], found["ec2:RunInstances"]) == (None, None)
    assert not lab.actions
