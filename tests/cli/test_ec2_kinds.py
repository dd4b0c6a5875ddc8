"""EC2's rows of docs/machines.md for owners, Capacity Blocks and KMS: the real command."""

import signal

from tests.cli.test_kinds import LAUNCHING, acts
from tests.support.waiting import until


async def test_a_controllers_machine_is_reported_and_handed_back_with_consent(lab, fleetwatch):
    await lab.add("node", "ec2", spot=False, bad=True, tags={"karpenter.sh/nodepool": "gpu"})
    fleetwatch.configure(lab.config())
    refused = await fleetwatch("sweep", "--json")
    assert (refused.code, acts(lab)) == (1, [])
    assert "Karpenter manages it" in refused.machines["node"]["note"]

    fleetwatch.configure(lab.config(allow_replace=True))
    await fleetwatch("sweep")
    assert acts(lab) == [("TerminateInstances", "node")]


async def test_a_capacity_block_instance_is_replaced_with_consent(lab, fleetwatch):
    await lab.add("a", "ec2", spot=False, bad=True, tags=LAUNCHING["tags"])
    lab.ec2.put_in_capacity_block("a")
    lab.ec2.add_template("train", in_capacity_block=True)
    fleetwatch.configure(lab.config(**LAUNCHING | {"size": 1}))
    daemon = await fleetwatch.daemon()
    await until(lambda: lab.ec2.launched and lab.ec2.launched[0].healthy)
    await daemon.end(signal.SIGTERM)
    assert {name for name, _ in acts(lab)} == {"TerminateInstances", "RunInstances"}


async def test_a_start_that_fails_for_kms_is_explained(lab, fleetwatch):
    await lab.add("a", "ec2", spot=False, bad=True)
    lab.ec2.fail_starts("a")
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.daemon()
    await fleetwatch.logs("action.failed", action="start")
    [failed] = [event for event in fleetwatch.events if event["event"] == "action.failed"]
    for said in (failed["reason"], (await fleetwatch("status")).out):
        assert "The KMS key provided is in an incorrect state" in " ".join(said.split())
        assert "kms:ReEncrypt*" in said
    await daemon.end(signal.SIGTERM)
