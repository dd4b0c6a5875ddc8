"""Matching machines to Slurm's nodes."""

import pytest

from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.slurm import SlurmNode
from fleetwatch.policy.slurm import NO_NODE, match_nodes
from tests.support.fake_world import fleet

GPU1 = Machine("i-1", "GPU1", "azure", "", Power.RUNNING, private_address="127.0.0.7")


def node(name, **fields):
    return SlurmNode(name, ("IDLE",), **{"hostname": name, "address": name} | fields)


@pytest.mark.parametrize(
    ("nodes", "found"),
    [
        ([node("gpu1"), node("gpu10")], "gpu1"),
        ([node("n", hostname="gpu1.example.com")], "n"),
        ([node("n", address="127.0.0.7"), node("m", address="127.0.0.70")], "n"),
        ([node("ip-127-0-0-7")], "ip-127-0-0-7"),
        ([node("gpu1"), node("n", instance_id="i-1")], "n"),
        ([node("gpu2", address="127.0.0.8")], NO_NODE),
        (
            [node("gpu1"), node("n", address="127.0.0.7")],
            "it matches several Slurm nodes: gpu1 and n",
        ),
    ],
)
def test_a_machines_node(nodes, found):
    match = match_nodes([GPU1], nodes, fleet())["i-1"]
    assert (match.node.name if match.node else match.problem) == found


def test_two_machines_cannot_share_a_node():
    namesake = Machine("i-2", "gpu1", "azure", "", Power.RUNNING)
    matches = match_nodes([GPU1, namesake], [node("gpu1")], fleet())
    assert [match.node for match in matches.values()] == [None, None]
