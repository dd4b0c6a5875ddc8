"""Checks of a fleet's Slurm: that it answers, that we may change nodes, and which node is which."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.slurm import SlurmNode
from fleetwatch.policy.slurm import NO_NODE, match_nodes
from fleetwatch.services.doctor.checks import Check, Status
from fleetwatch.slurm import via
from fleetwatch.slurm.client import SlurmError
from fleetwatch.ssh.client import SshClient
from fleetwatch.util.text import name_list, plural

_TOPIC = "slurm"
_MATCH_HINT = (
    "give each machine one node, whose NodeName, NodeHostname or NodeAddr is the machine's name or "
    "address; or narrow the fleet's selector to the compute nodes"
)


async def check_slurm(fleet: Fleet, machines: Sequence[Machine], ssh: SshClient) -> list[Check]:
    assert fleet.slurm
    slurm, where = via.connect(fleet, ssh), f"on {fleet.slurm.via or 'this host'}"
    try:
        nodes, may_update = await slurm.nodes(), await slurm.may_update()
    except SlurmError as error:
        hint = (
            f"see that `scontrol show nodes` works {where}, for the user that fleetwatch is there"
        )
        return [Check(_TOPIC, Status.FAIL, f"Slurm cannot be read: {error}", hint)]
    present = [machine for machine in machines if machine.power is not Power.GONE]
    return [_rights(fleet, may_update, where), *_matches(fleet, present, nodes)]


def _rights(fleet: Fleet, may_update: bool, where: str) -> Check:
    if may_update:
        return Check(_TOPIC, Status.OK, f"scontrol {where} may drain and resume nodes")
    return Check(
        _TOPIC,
        Status.FAIL if fleet.mode.acts else Status.WARN,
        f"scontrol {where} may read nodes, but not drain or resume them",
        "be root or SlurmUser there, or run `sacctmgr modify user NAME set AdminLevel=Admin`",
    )


def _matches(
    fleet: Fleet, machines: Sequence[Machine], nodes: Sequence[SlurmNode]
) -> Iterator[Check]:
    matches = match_nodes(machines, nodes, fleet)
    matched, unmatched = {}, defaultdict(list)
    for machine in machines:
        match = matches[machine.id]
        if match.node:
            matched[machine.name] = match.node
        else:
            unmatched[match.problem].append(machine.name)
    if matched:
        pairs = name_list([f"{name} is {node.name}" for name, node in sorted(matched.items())])
        count = f"{len(matched)} of {plural(len(machines), 'machine')}"
        yield Check(_TOPIC, Status.OK, f"a node for {count}: {pairs}")
    for problem, names in unmatched.items():
        status = Status.WARN if problem == NO_NODE and matched else Status.FAIL
        yield Check(_TOPIC, status, f"{name_list(names)}: {problem}", _MATCH_HINT)
    if owned := [node.name for node in matched.values() if node.power_saving]:
        yield Check(
            _TOPIC,
            Status.WARN,
            f"Slurm's power saving owns {name_list(owned)}, so fleetwatch only reports on them",
            "list the nodes that fleetwatch is to repair in SuspendExcNodes",
        )
