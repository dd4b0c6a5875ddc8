"""What only the cloud can tell: the real command and the real SDKs, against the lab."""

import pytest

from fleetwatch.lab.model import Power
from tests.cli.helpers import actions
from tests.support.waiting import until


def events_named(fleetwatch, name):
    return [event for event in fleetwatch.events if event["event"] == name]


async def test_an_untagged_successor_needs_attention_until_it_is_tagged(lab, fleetwatch):
    vm = await lab.add("a", "ec2", tags={"role": "gpu"})
    await lab.add("b", "ec2", tags={"role": "gpu"})
    fleetwatch.configure(lab.config(all=None, tags={"role": "gpu"}))
    lab.capacity = False
    lab.ec2.terminate(vm)
    await until(lambda: vm.power is Power.DELETED)
    await fleetwatch("sweep")
    lab.ec2.terminated_listed_seconds, lab.capacity = 0, True
    successor = await until(lambda: lab.ec2.records[vm].successor)

    assert (await fleetwatch("sweep")).code == 1
    [event] = events_named(fleetwatch, "fleet.untagged")
    assert event["evidence"]["successor"] == successor.id
    assert successor.id in (await fleetwatch("status")).out

    successor.tags["role"] = "gpu"
    await fleetwatch("sweep")
    assert len(events_named(fleetwatch, "fleet.untagged_over")) == 1
    assert "spot request" not in (await fleetwatch("status")).out
    assert actions(lab) == []


@pytest.mark.parametrize("cloud", ["azure", "ec2"])
async def test_a_sweep_logs_the_console_of_a_silent_boot(lab, fleetwatch, cloud):
    vm = await lab.add("a", cloud, running=False)
    fleetwatch.configure(lab.config(mode="observe", boot_grace="1s"))
    await fleetwatch("sweep")
    vm.silent_boots, vm.console = 1, "early\r\n" * 20_000 + "You are in emergency mode.\r\n"
    await lab.start("a")

    async def logged():
        await fleetwatch("sweep")
        return events_named(fleetwatch, "machine.console")

    [event] = await until(logged, within=60)
    assert event["evidence"]["console"].endswith("early\nYou are in emergency mode.")
    assert actions(lab) == []


async def test_a_sweep_reports_azures_forecast_of_a_host_failure(lab, fleetwatch):
    await lab.add("a")
    lab.predict_host_failure("a")
    fleetwatch.configure(lab.config())
    [finding] = (await fleetwatch("sweep", "--json")).machines["a"]["findings"]
    assert (finding["code"], finding["verdict"], actions(lab)) == ("cloud.retirement", "warn", [])
