"""The lab's Batch account, as the SDK's own models and pager read it."""

from datetime import UTC, datetime, timedelta

import pytest
from azure.batch.aio import BatchClient
from azure.core.exceptions import HttpResponseError
from azure.identity.aio import EnvironmentCredential

from fleetwatch.lab import LabError


@pytest.fixture
async def sdk(lab):
    trust = {"connection_verify": str(lab.ca_file)}
    async with (
        EnvironmentCredential(**trust) as credential,
        BatchClient(lab.batch_url, credential, **trust) as client,
    ):
        yield client


async def every(pages):
    return [item async for item in pages]


async def test_an_mpi_task_on_an_auto_pool(lab, sdk):
    lab.page_size = 2
    job = lab.batch.add_job("Solver", nodes=5)
    nodes = lab.batch.pool_of(job).nodes
    running = lab.batch.add_task(job, "mpi", nodes, age=3600)
    lab.batch.add_task(job, "queued")

    [listed] = await every(sdk.list_jobs())
    pool = listed.execution_info.pool_id
    assert listed.pool_info.pool_id is None
    assert [node.id for node in await every(sdk.list_nodes(pool))] == [node.id for node in nodes]
    [task] = await every(sdk.list_tasks("SOLVER", filter="state eq 'running'"))
    assert task.multi_instance_settings.number_of_instances == 5
    assert datetime.now(UTC) - task.execution_info.start_time >= timedelta(hours=1)

    lab.batch.fail(running, 9, on=nodes[2])
    await lab.batch.end_job(job)
    subtasks = await every(sdk.list_subtasks("solver", "mpi"))
    assert [subtask.node_info.node_id for subtask in subtasks] == [node.id for node in nodes[1:]]
    assert [subtask.exit_code for subtask in subtasks] == [0, 9, 0, 0]
    with pytest.raises(HttpResponseError) as raised:
        await sdk.get_pool(pool)
    assert raised.value.error.code == "PoolNotFound"


async def test_a_preempted_node_returns_as_itself_and_its_task_is_requeued(lab, sdk):
    pool = lab.batch.add_pool("p", spot=True)
    [node] = pool.nodes
    lab.batch.add_task(lab.batch.add_job("j", pool), "t", [node])
    before = await sdk.get_node("p", node.id)
    await lab.batch.preempt(node)
    assert node.previous[0] == "unusable"
    assert (await sdk.get_node("p", node.id)).state == "preempted"
    [task] = await every(sdk.list_tasks("j"))
    assert (task.state, task.execution_info.requeue_count) == ("active", 0)

    await lab.batch.restore(node)
    after = await sdk.get_node("p", node.id)
    assert (after.state, after.allocation_time) == ("idle", before.allocation_time)
    assert after.last_boot_time > before.last_boot_time


async def test_what_batch_refuses_is_refused(lab, sdk):
    pool = lab.batch.add_pool("p", age=600)
    job = lab.batch.add_job("j", pool)
    for query in (
        {"filter": "State eq 'running'"},
        {"filter": "state gt 'active'"},
        {"filter": "stateTransitionTime ge '2026-01-01T00:00:00Z'"},
        {"select": ["executioninfo"]},
    ):
        with pytest.raises(HttpResponseError) as raised:
            await every(sdk.list_tasks("j", **query))
        assert raised.value.error.code == "InvalidQueryParameterValue"
    with pytest.raises(HttpResponseError):
        await sdk.begin_reboot_node("p", pool.nodes[0].id)
    assert len(lab.actions) == 1
    with pytest.raises(LabError, match="dedicated"):
        await lab.batch.preempt(pool.nodes[0])
    with pytest.raises(LabError, match="had not booted"):
        lab.batch.add_task(job, "t", pool.nodes, age=3600)
