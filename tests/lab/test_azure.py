import asyncio
import math
from datetime import UTC, datetime, timedelta

import pytest
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.core.rest import HttpRequest
from azure.identity.aio import DefaultAzureCredential
from azure.mgmt.compute.aio import ComputeManagementClient

from tests.support.waiting import until

GROUP = "tiles-rg"


@pytest.fixture
async def client(lab):
    trust = {"connection_verify": str(lab.ca_file)}
    async with (
        DefaultAzureCredential(**trust) as credential,
        ComputeManagementClient(
            credential,
            lab.subscription,
            base_url=lab.azure_url,
            polling_interval=0.03,
            retry_total=0,
            **trust,
        ) as client,
    ):
        yield client


@pytest.fixture
def vms(client):
    return client.virtual_machines


@pytest.fixture
def get(lab, client):
    async def get(path, **params):
        url = f"/subscriptions/{lab.subscription}{path}"
        request = HttpRequest("GET", url, params={"api-version": "2022-01-01", **params})
        return await client.send_request(request)

    return get


async def finish(beginning):
    await (await beginning).result()


async def refusal(awaitable):
    with pytest.raises(HttpResponseError) as caught:
        await awaitable
    return caught.value.status_code, caught.value.error.code


async def names(listing):
    return sorted([vm.name async for vm in listing])


async def statuses(vms, name):
    return {status.code for status in (await vms.instance_view(GROUP, name)).statuses}


async def test_the_model_and_the_power_state_come_in_separate_lists(lab, vms):
    await lab.add("a", tags={"role": "gpu"})
    [model] = [vm async for vm in vms.list_all()]
    [status] = [vm async for vm in vms.list_all(status_only="true")]
    assert (model.tags, model.priority, model.instance_view) == ({"role": "gpu"}, "Spot", None)
    assert (status.tags, status.priority) == (None, None)
    assert "PowerState/running" in {shown.code for shown in status.instance_view.statuses}
    assert model.id != status.id
    assert model.id.lower() == status.id.lower()
    assert await refusal(names(vms.list_all(expand="instanceView"))) == (400, "BadRequest")


async def test_lists_page_with_an_empty_page_and_can_fail_midway(lab, vms):
    lab.page_size = 2
    for name in "abcde":
        await lab.add(name)
    pages = [[vm async for vm in page] async for page in vms.list(GROUP).by_page()]
    assert [len(page) for page in pages] == [2, 0, 2, 1]
    lab.fail("list", page=2)
    assert await refusal(names(vms.list_all())) == (500, "InternalError")
    lab.fail("list", page=2, status=200)
    assert len(await names(vms.list_all())) == 2


async def test_the_lists_and_a_get_can_disagree(lab, vms):
    for quirk in ("not_in_list", "not_in_status_list", "get_404"):
        (await lab.add(quirk)).quirks.add(quirk)
    assert await names(vms.list_all()) == ["get_404", "not_in_status_list"]
    assert await names(vms.list_all(status_only="true")) == ["get_404", "not_in_list"]
    assert await refusal(vms.get(GROUP, "get_404")) == (404, "ResourceNotFound")


async def test_a_move_changes_the_host_and_the_public_address(lab, vms, get):
    async def public_ip():
        path = f"/resourceGroups/{GROUP}/providers/Microsoft.Network/networkInterfaces"
        [nic] = (await get(path)).json()["value"]
        address = nic["properties"]["ipConfigurations"][0]["properties"]["publicIPAddress"]
        found = await get(address["id"].partition(lab.subscription)[2])
        return found.json()["properties"].get("ipAddress")

    vm = await lab.add("a", bad=True)
    before = await public_ip()
    await finish(vms.begin_deallocate(GROUP, "a"))
    assert "PowerState/deallocated" in await statuses(vms, "a")
    assert await public_ip() is None
    await finish(vms.begin_start(GROUP, "a"))
    await until(lambda: vm.healthy)
    assert before != await public_ip() == vm.public_address
    assert [(call.name, call.machine, call.permission) for call in lab.actions] == [
        ("deallocate", "a", "Microsoft.Compute/virtualMachines/deallocate/action"),
        ("start", "a", "Microsoft.Compute/virtualMachines/start/action"),
    ]


async def test_only_a_redeploy_is_sure_to_find_another_host(lab, vms):
    vm = await lab.add("a", bad=True)
    lab.keep_host("a", times=9)
    for begin in (vms.begin_restart, vms.begin_deallocate, vms.begin_start):
        await finish(begin(GROUP, "a"))
    assert vm.host.bad
    await finish(vms.begin_redeploy(GROUP, "a"))
    assert not vm.host.bad


async def test_no_capacity_fails_inside_the_operation(lab, vms):
    await lab.add("a", running=False)
    lab.capacity = False
    assert await refusal(finish(vms.begin_start(GROUP, "a"))) == (200, "AllocationFailed")
    assert await statuses(vms, "a") >= {
        "PowerState/deallocated",
        "ProvisioningState/failed/AllocationFailed",
    }


async def test_operations_are_preempted_resumed_and_forgotten(lab, vms):
    await lab.add("a", running=False)
    lab.timings.start = math.inf
    token = (await vms.begin_start(GROUP, "a")).continuation_token()
    await lab.stop("a")
    resumed = finish(vms.begin_start(GROUP, "a", continuation_token=token))
    assert await refusal(resumed) == (200, "OperationPreempted")
    lab.forget_operations()
    resumed = finish(vms.begin_start(GROUP, "a", continuation_token=token))
    assert await refusal(resumed) == (404, "NotFound")


async def test_an_ephemeral_machine_is_never_deallocated_only_deleted(lab, vms):
    old = await lab.add("a", ephemeral=True)
    assert await refusal(vms.begin_deallocate(GROUP, "a")) == (409, "OperationNotAllowed")
    await lab.evict("a")
    assert await refusal(vms.get(GROUP, "a")) == (404, "NotFound")
    new = await lab.add("a")
    assert (await vms.get(GROUP, "a")).vm_id == new.id != old.id


async def test_only_the_late_activity_log_tells_an_eviction_from_a_stop(lab, get):
    async def log(clause):
        since = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
        wanted = {"$filter": f"eventTimestamp ge '{since.replace('+00:00', 'Z')}' and {clause}"}
        found = await get("/providers/microsoft.insights/eventtypes/management/values", **wanted)
        calls = [
            entry
            for entry in found.json()["value"]
            if entry["category"]["value"] == "Administrative"
        ]
        return {(entry["operationName"]["value"], entry.get("caller")) for entry in calls}

    lab.timings.activity_log_lag = math.inf
    await lab.add("a")
    await lab.add("b", resource_group="other")
    await asyncio.gather(lab.evict("a"), lab.stop("b"))
    assert await log(f"resourceGroupName eq '{GROUP}'") == set()
    lab.timings.activity_log_lag = 0
    kind = "Microsoft.Compute/virtualMachines"
    assert await log(f"resourceGroupName eq '{GROUP}'") == {(f"{kind}/evictSpotVM/action", None)}
    uri = f"/subscriptions/{lab.subscription}/resourceGroups/other/providers/{kind}/b"
    assert await log(f"resourceUri eq '{uri}'") == {
        (f"{kind}/deallocate/action", "owner@example.com")
    }


async def test_rights_on_one_group_filter_or_refuse_wide_lists(lab, vms):
    await lab.add("a")
    await lab.add("b", resource_group="other")
    lab.limit_rights(GROUP)
    assert await names(vms.list_all()) == ["a"]
    assert await refusal(vms.get("other", "b")) == (403, "AuthorizationFailed")
    lab.limit_rights(GROUP, refuse_wide_lists=True)
    assert await refusal(names(vms.list_all(status_only="true"))) == (403, "AuthorizationFailed")
    assert await names(vms.list(GROUP)) == ["a"]
    await finish(vms.begin_restart(GROUP, "a"))


async def test_each_machine_has_its_own_bucket(lab, vms):
    await lab.add("a")
    await lab.add("b")
    with pytest.raises(HttpResponseError) as caught:  # noqa: PT012
        for _ in range(30):
            await vms.begin_start(GROUP, "a")
    assert len(lab.actions) > 12
    assert (caught.value.status_code, caught.value.error.details[0].code) == (
        429,
        "TooManyRequests",
    )
    assert int(caught.value.response.headers["Retry-After"]) > 0
    await vms.begin_start(GROUP, "b")


@pytest.mark.parametrize("fault", [{"status": 500}, {"drop": True}])
async def test_an_action_can_take_effect_and_lose_its_answer(lab, vms, fault):
    vm = await lab.add("a")
    lab.fail("deallocate", after_effect=True, **fault)
    with pytest.raises(AzureError):
        await vms.begin_deallocate(GROUP, "a")
    await until(lambda: vm.power == "stopped")
    assert len(lab.actions) == 1


async def test_a_call_hangs_until_the_faults_are_cleared(lab, vms):
    await lab.add("a")
    lab.fail("deallocate", hang=True, times=None)
    hanging = asyncio.create_task(vms.begin_deallocate(GROUP, "a"))
    await until(lambda: lab.actions)
    assert "PowerState/running" in await statuses(vms, "a")
    assert not hanging.done()
    lab.clear_faults()
    with pytest.raises(AzureError):
        await hanging


async def test_signing_in_can_fail(lab, vms):
    lab.fail("token", status=401, code="invalid_client")
    with pytest.raises(ClientAuthenticationError):
        await names(vms.list_all())


async def test_only_flexible_members_show_in_the_lists_of_vms(lab, client, vms, get):
    [uniform] = await lab.add_scale_set("u", 1, tags={"role": "gpu"})
    await lab.add_scale_set("f", 1, flexible=True)
    members = client.virtual_machine_scale_set_vms
    assert await names(client.virtual_machine_scale_sets.list_all()) == ["f", "u"]
    assert await names(vms.list_all()) == await names(members.list(GROUP, "f")) == ["f_0"]
    assert len((await get("/providers/Microsoft.Network/networkInterfaces")).json()["value"]) == 1
    assert await refusal(vms.get(GROUP, "u_0")) == (404, "ResourceNotFound")
    member = await members.get(GROUP, "u", "0")
    assert (member.name, member.tags, member.sku.name[:11]) == ("u_0", None, "Standard_NV")
    await finish(members.begin_deallocate(GROUP, "u", "0"))
    assert uniform.power == "stopped"
    await lab.delete_set("u")
    assert await refusal(members.get(GROUP, "u", "0")) == (404, "ParentResourceNotFound")


async def test_a_set_restores_an_evicted_member_by_itself(lab):
    [member] = await lab.add_scale_set("u", 1, restores_after=0)
    host = member.host
    await lab.evict("u_0")
    await until(lambda: member.healthy)
    assert member.host is not host
    assert lab.actions == []


async def test_a_reimage_keeps_the_id_and_loses_the_disk(lab, vms):
    vm = await lab.add("a")
    before = await vms.get(GROUP, "a")
    (lab.sysroot("a") / "home/work").touch()
    await lab.reimage("a")
    after = await vms.get(GROUP, "a")
    assert after.vm_id == before.vm_id
    assert vm.healthy
    assert after.storage_profile.os_disk.name != before.storage_profile.os_disk.name
    assert not (lab.sysroot("a") / "home/work").exists()


async def test_a_restart_waits_out_its_notice(lab, vms):
    vm = await lab.add("a")
    vm.notice = math.inf
    await vms.begin_restart(GROUP, "a")
    assert "ProvisioningState/updating" in await statuses(vms, "a")
    assert vm.answers_ssh
    booted, vm.notice = vm.ssh_up_at, 0.01
    await finish(vms.begin_restart(GROUP, "a"))
    await until(lambda: vm.ssh_up_at > booted)
