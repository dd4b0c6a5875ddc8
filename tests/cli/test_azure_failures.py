"""Sweeps of an Azure fleet, each in a new process, while Azure says little or fails in part."""

import math

import pytest

from fleetwatch.lab.model import Power
from tests.cli.helpers import actions


@pytest.fixture(autouse=True)
def _activity_log_without_lag(lab):
    lab.timings.activity_log_lag = 0


def machines_with(fleetwatch, name):
    return [event["machine"] for event in fleetwatch.events if event["event"] == name]


async def test_an_evicted_vm_is_started_while_another_group_is_deleted(lab, fleetwatch):
    await lab.add("kept")
    await lab.add("lost", resource_group="other")
    fleetwatch.configure(lab.config(resource_group=[lab.resource_group, "other"]))
    await fleetwatch("sweep")
    await lab.delete_group("other")
    await lab.evict("kept")
    result = await fleetwatch("sweep")
    assert actions(lab) == [("start", "kept")]
    assert machines_with(fleetwatch, "machine.gone") == ["lost"]
    assert "The resource group other is left out" in result.err


async def test_an_evicted_vm_is_started_while_another_group_is_closed_to_us(lab, fleetwatch):
    await lab.add("kept")
    await lab.add("lost", resource_group="other")
    fleetwatch.configure(lab.config(resource_group=[lab.resource_group, "other"]))
    await fleetwatch("sweep")
    lab.limit_rights(lab.resource_group)
    await lab.evict("kept")
    result = await fleetwatch("sweep")
    assert actions(lab) == [("start", "kept")]
    assert machines_with(fleetwatch, "machine.gone") == []
    assert result.code != 0


async def test_the_machines_of_a_deleted_only_group_are_gone(lab, fleetwatch):
    await lab.add("vm")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await lab.delete_group(lab.resource_group)
    await fleetwatch("sweep")
    assert machines_with(fleetwatch, "machine.gone") == ["vm"]


async def test_doctor_fails_a_mistyped_group_beside_a_good_one(lab, fleetwatch):
    await lab.add("vm")
    fleetwatch.configure(lab.config(resource_group=[lab.resource_group, "typo"]))
    result = await fleetwatch("doctor")
    assert result.code != 0
    assert "on typo, which does not exist" in " ".join(result.out.split())


async def test_doctor_names_the_unregistered_provider(lab, fleetwatch):
    await lab.add("vm")
    lab.azure.health_registered = False
    fleetwatch.configure(lab.config())
    assert "az provider register" in " ".join((await fleetwatch("doctor")).out.split())


async def test_an_evicted_vm_is_started_while_the_status_list_fails(lab, fleetwatch):
    await lab.add("vm")
    await lab.evict("vm")
    lab.fail("list_status", status=502, code="ProviderError", times=None)
    fleetwatch.configure(lab.config())
    assert (await fleetwatch("sweep")).code == 0
    assert actions(lab) == [("start", "vm")]


async def test_a_preempted_vm_that_azure_leaves_stopped_is_started(lab, fleetwatch):
    for name in ("preempted", "shut"):
        await lab.add(name)
    await lab.preempt("preempted")
    await lab.shut_down("shut")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    assert actions(lab) == [("start", "preempted")]


async def test_resource_health_keeps_a_persons_stop_from_being_undone(lab, fleetwatch):
    for name in ("stopped", "evicted"):
        await lab.add(name)
    lab.timings.activity_log_lag, lab.azure.health_lag = math.inf, 0
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await lab.stop("stopped")
    await lab.evict("evicted")
    await fleetwatch("sweep")
    assert actions(lab) == [("start", "evicted")]


async def test_a_move_is_finished_though_resource_health_blames_a_user(lab, fleetwatch):
    vm = await lab.add("vm")
    lab.break_gpu("vm")
    lab.timings.activity_log_lag, lab.azure.health_lag = math.inf, 0
    lab.timings.stop = 3  # so that listings show it off, with the title
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    assert actions(lab) == [("deallocate", "vm"), ("start", "vm")]
    assert vm.power is Power.RUNNING


async def test_members_are_started_on_their_sets_eviction_alone(lab, fleetwatch):
    lab.azure.notes_evictions = False
    await lab.add_scale_set("s", 5)
    lab.azure.log.losing = True
    await lab.stop("s_4")
    lab.azure.log.losing = False
    fleetwatch.configure(lab.config(restart="evicted"))
    await fleetwatch("sweep")
    for number in range(3):
        await lab.evict(f"s_{number}")
    await fleetwatch("sweep")
    await fleetwatch("sweep")
    assert sorted(actions(lab)) == [("start", f"s_{number}") for number in range(3)]


async def test_karpenters_vms_are_left_to_it(lab, fleetwatch):
    for name in ("broken", "evicted"):
        await lab.add(name, tags={"karpenter.sh_nodepool": "gpu"})
    lab.break_gpu("broken")
    await lab.evict("evicted")
    fleetwatch.configure(lab.config(allow_replace=True))
    result = await fleetwatch("sweep")
    assert actions(lab) == []
    assert "Karpenter manages it" in result.out


async def test_an_evicted_windows_vm_is_started_and_then_left_alone(lab, fleetwatch):
    for name in ("a", "b", "c", "windows"):
        await lab.add(name)
    lab.install_windows("windows")
    await lab.evict("windows")
    fleetwatch.configure(lab.config(boot_grace="1s"))
    for _ in range(3):
        await fleetwatch("sweep")
    assert actions(lab) == [("start", "windows")]
