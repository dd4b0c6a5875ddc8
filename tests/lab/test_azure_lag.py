"""The lab's Azure lists trail its direct reads."""

import pytest
from azure.core.rest import HttpRequest
from azure.identity.aio import EnvironmentCredential
from azure.mgmt.compute.aio import ComputeManagementClient

from tests.support.waiting import until


@pytest.fixture
async def compute(lab):
    lab.throttling, trust = False, {"connection_verify": str(lab.ca_file)}
    async with (
        EnvironmentCredential(**trust) as credential,
        ComputeManagementClient(credential, lab.subscription, lab.azure_url, **trust) as client,
    ):
        yield client


def power(view):
    return next(status.code for status in view.statuses if status.code.startswith("PowerState"))


async def test_the_status_list_shows_an_eviction_late(lab, compute):
    async def listed():
        [vm] = [vm async for vm in compute.virtual_machines.list_all(status_only="true")]
        return power(vm.instance_view)

    async def has_caught_up():
        return await listed() == "PowerState/deallocated"

    await lab.add("vm")
    lab.timings.listing_lag = 600
    await lab.evict("vm")
    direct = await compute.virtual_machines.instance_view(lab.resource_group, "vm")
    assert power(direct) == "PowerState/deallocated"
    assert await listed() == "PowerState/running"
    lab.timings.listing_lag = 0.5
    await until(has_caught_up)


async def test_a_set_lists_a_deleted_member_and_not_yet_a_new_one(lab, compute):
    [old] = await lab.add_scale_set("s", 1)
    old.created_at -= 3600
    lab.timings.listing_lag = 600
    await lab.delete("s_0")
    await lab.add_member("s")
    members = compute.virtual_machine_scale_set_vms.list(lab.resource_group, "s")
    assert [vm.name async for vm in members] == ["s_0"]


async def test_the_nic_list_shows_swapped_addresses_late(lab, compute):
    async def read(path):
        nics = "providers/Microsoft.Network/networkInterfaces"
        url = f"/subscriptions/{lab.subscription}/resourceGroups/{lab.resource_group}/{nics}{path}"
        request = HttpRequest("GET", url, params={"api-version": "2022-01-01"})
        return (await compute.send_request(request)).json()

    def address(nic):
        return nic["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"]

    before = {f"{name}-nic": (await lab.add(name)).private_address for name in "ab"}
    lab.azure.nic_lag = 600
    lab.swap_addresses("a", "b")
    assert {nic["name"]: address(nic) for nic in (await read(""))["value"]} == before
    assert address(await read("/a-nic")) == before["b-nic"]
