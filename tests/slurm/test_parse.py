"""Slurm's text. The later versions' fields follow its source, src/api/node_info.c."""

import pytest

from fleetwatch.model.slurm import SlurmJob
from fleetwatch.slurm.parse import parse_jobs, parse_nodes

SUSPENDS = "SuspendProgram          = /opt/suspend\n"


def node(state="IDLE", more="", config="SuspendProgram          = (null)\n"):
    (found,) = parse_nodes(
        f"{config}NodeName=gpu2 Arch=x86_64 CoresPerSocket=1 \n"
        "   NodeAddr=127.0.0.2 NodeHostName=host2 Port=7000 Version=22.05.8\n"
        f"   State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A\n"
        "   Partitions=all,big \n"
        f"   BootTime=1800000000 SlurmdStartTime=1800000020\n{more}"
    )
    return found


def test_a_node():
    found = node("MIXED+DRAIN", "   InstanceId=i-0abc InstanceType=p5.48xlarge\n")
    assert (found.name, found.hostname, found.address) == ("gpu2", "host2", "127.0.0.2")
    assert (found.instance_id, found.slurmd_started) == ("i-0abc", 1800000020)
    assert (found.has_jobs, found.is_out_of_service, found.power_saving) == (True, True, False)


@pytest.mark.parametrize("state", ["DOWN*+DRAIN", "DOWN+DRAIN+NOT_RESPONDING"])
def test_a_node_that_does_not_respond(state):
    assert node(state).states == ("DOWN", "DRAIN", "NOT_RESPONDING")


@pytest.mark.parametrize(
    ("state", "reason", "is_ours", "may_take"),
    [
        ("IDLE+DRAIN", "fleetwatch: Xid 79", True, True),
        ("DOWN+DRAIN", "fleetwatch: Xid 79 : Not responding", True, True),
        ("DOWN", "Not responding", False, True),
        ("DOWN", "Node unexpectedly rebooted", False, True),
        ("DOWN+DRAIN", "Not responding", False, False),
        ("DOWN", "ann: new cable", False, False),
        ("IDLE+DRAIN", "ann says fleetwatch: State=IDLE InstanceId=i-1 [see 12]", False, False),
        ("MIXED+REBOOT_REQUESTED", "new kernel", False, False),
    ],
)
def test_whose_reason_it_is(state, reason, is_ours, may_take):
    found = node(state, f"   Reason={reason} [root@1800000100]\n")
    assert (found.reason, found.state, found.instance_id) == (reason, state, "")
    assert (found.is_drained_by_us, found.may_take_our_reason) == (is_ours, may_take)


@pytest.mark.parametrize(
    ("state", "config", "is_owned"),
    [
        ("IDLE+CLOUD", "", True),
        ("IDLE+POWERED_DOWN", "", True),
        ("IDLE", SUSPENDS, True),
        ("IDLE", SUSPENDS + "SuspendExcNodes         = gpu[1-4]\n", False),
        ("IDLE", SUSPENDS + "SuspendExcNodes         = gpu[1-4]:2\n", True),
        ("IDLE", SUSPENDS + "SuspendExcNodes         = cpu[1-4]:2,gpu2\n", False),
        ("IDLE", SUSPENDS + "SuspendExcParts         = big\n", False),
        ("IDLE+CLOUD", SUSPENDS + "SuspendExcNodes         = gpu2\n", True),
    ],
)
def test_what_power_saving_owns(state, config, is_owned):
    assert node(state, config=config).power_saving is is_owned


def test_jobs():
    text = "sacct: a warning\n7_1|NODE_FAIL|10|20|gpu[1-2]\n8|PENDING|N/A|Unknown|\n"
    assert parse_jobs(text) == [
        SlurmJob("7_1", "NODE_FAIL", 10, 20, "gpu[1-2]"),
        SlurmJob("8", "PENDING", None, None, ""),
    ]
