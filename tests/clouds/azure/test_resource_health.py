"""Which VMs Resource Health calls impaired, and what its failures cost."""

import pytest

from fleetwatch.clouds.azure.machines import parse_status
from fleetwatch.model.machine import Action
from tests.clouds.helpers import carry_out
from tests.support.waiting import until

START, STOP, REBOOT, REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY


async def test_unavailable_counts_only_for_the_boot_that_it_describes(lab, fleet):
    for name in ("sick", "well", "evicted", "stopped"):
        await lab.add(name)
    lab.set_unavailable("sick")
    await lab.evict("evicted")
    await lab.stop("stopped")
    watched = fleet(names=["sick", "well"])

    async def impaired():
        return {
            name: machine
            for name, machine in (await watched.machines()).items()
            if machine.symptoms
        }

    sick = (await until(impaired))["sick"]
    await lab.start("evicted")
    await lab.start("stopped")
    watched.fleet = fleet().fleet
    assert await impaired() == {"sick": sick}
    assert [symptom.code for symptom in sick.symptoms] == ["cloud.impaired"]
    assert await watched.cloud.get(sick) == sick
    assert (await carry_out(watched.cloud, REDEPLOY, sick)).symptoms == ()
    assert sum(call.name == "health" for call in lab.calls) == 1


async def test_a_hung_resource_health_does_not_hold_the_listing(lab, fleet):
    await lab.add("vm")
    lab.fail("health", hang=True, times=None)
    assert (await fleet().only()).symptoms == ()
    await until(lambda: any(call.name == "health" for call in lab.calls))


async def test_unregistered_resource_health_costs_one_call_and_names_the_hint(lab, fleet, caplog):
    await lab.add("vm", running=False)
    lab.azure.health_registered = False
    await fleet().machines()
    assert "az provider register -n Microsoft.ResourceHealth" in caplog.text
    assert sum(call.name == "health" for call in lab.calls) == 1


@pytest.mark.parametrize(
    ("title", "summary", "codes"),
    [
        ("Host server reboot", "The host server is currently rebooting.", []),
        ("Redeploying due to host failure", "", []),
        ("Unavailable", "Azure has begun the auto-recovery process.", []),
        ("Host server reboot", "A problem is preventing us from recovering.", ["cloud.impaired"]),
        ("Migration scheduled due to degraded hardware", "", ["cloud.retirement"]),
        ("Live Migration", "The host has a part that will fail soon.", ["cloud.retirement"]),
        ("Network issue", "", ["cloud.impaired"]),
    ],
)
async def test_a_vm_that_azure_is_recovering_is_not_impaired(lab, fleet, title, summary, codes):
    await lab.add("vm")
    await lab.add("off", running=False)  # so that the listing waits for Resource Health
    lab.set_unavailable("vm", title=title, summary=summary)
    assert [symptom.code for symptom in (await fleet().machines())["vm"].symptoms] == codes


async def test_a_forecast_of_host_failure_lasts_until_the_vm_leaves_that_host(lab, fleet):
    await lab.add("vm")
    await lab.add("off", running=False)  # so that the listing waits for Resource Health
    lab.predict_host_failure("vm")
    watched = fleet()
    machine = (await watched.machines())["vm"]
    [symptom] = machine.symptoms
    assert symptom.code == "cloud.retirement"
    assert "Redeploy before 20" in symptom.evidence["description"]
    assert (await carry_out(watched.cloud, REDEPLOY, machine)).symptoms == ()


@pytest.mark.parametrize(
    ("result", "codes"), [("None", ["cloud.maintenance"]), ("MaintenanceCompleted", [])]
)
def test_planned_maintenance_is_reported_until_it_is_done(result, codes):
    plan = {"maintenanceWindowStartTime": "2027-01-09T00:00:00Z", "lastOperationResultCode": result}
    view = {"statuses": [{"code": "PowerState/running"}], "maintenanceRedeployStatus": plan}
    assert [symptom.code for symptom in parse_status(view).symptoms] == codes
