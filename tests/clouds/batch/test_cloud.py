"""Batch's tasks, the nodes that ran them, and its cloud events."""

import time

import pytest

from fleetwatch.clouds.protocol import SupportsTasks
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from tests.clouds.helpers import failure_of


async def tasks(watched, since=0):
    return {task.key: task for task in await watched.cloud.tasks(watched.fleet, since)}


async def test_an_mpi_task_names_every_node_even_after_its_pool_has_gone(lab, fleet):
    job = lab.batch.add_job("Solver", nodes=20)
    nodes = lab.batch.pool_of(job).nodes
    mpi = lab.batch.add_task(job, "mpi", nodes, age=5 * 3600)
    watched = fleet(jobs="solver")
    assert isinstance(watched.cloud, SupportsTasks)
    [running] = (await tasks(watched, time.time())).values()  # before any listing
    machines = await watched.machines()
    expected = [(number, node.id, machines[node.id].id) for number, node in enumerate(nodes)]
    assert [
        (part.subtask, part.machine, part.machine_id) for part in running.placements
    ] == expected
    assert (running.key, running.ended, running.failure) == ("Solver/mpi", None, None)
    assert running.pool == machines[nodes[0].id].scope

    lab.batch.fail(mpi, 9, on=nodes[17])
    await lab.batch.end_job(job)
    [failed] = (await tasks(watched)).values()
    assert [(part.subtask, part.machine, part.machine_id) for part in failed.placements] == expected
    assert failed.failure.startswith("FailureExitCode: The task exited")
    assert failed.ended - failed.began == pytest.approx(5 * 3600, abs=60)
    assert [part.subtask for part in failed.placements if part.failure] == [0, 17]

    [cold] = (await tasks(fleet(jobs="solver"))).values()
    for part, (_, name, machine_id) in zip(cold.placements, expected, strict=True):
        assert (part.machine, part.machine_id) == (name, machine_id.rpartition("@")[0] + "@")


async def test_a_task_is_never_put_on_a_later_node_of_the_same_name(lab, fleet):
    pool = lab.batch.add_pool("p")
    job = lab.batch.add_job("j", pool)
    lab.batch.finish(lab.batch.add_task(job, "old", pool.nodes, age=60))
    watched = fleet()
    first = await watched.only()
    await lab.batch.remove(*pool.nodes)
    lab.batch.add_task(job, "new", [lab.batch.add_node(pool)])
    found = await tasks(watched)
    second = await watched.only()
    assert [found[key].placements[0].machine_id for key in ("j/old", "j/new")] == [
        first.id,
        second.id,
    ]
    assert (await tasks(fleet()))["j/old"].placements[0].machine_id != second.id


async def test_finished_work_costs_nothing(lab, fleet):
    pool = lab.batch.add_pool("p")
    job = lab.batch.add_job("big", pool)
    for number in range(2000):
        task = lab.batch.add_task(job, f"t{number}", pool.nodes, age=7200)
        lab.batch.finish(task, ago=3600)
    lab.batch.add_task(job, "live", pool.nodes, age=7200)
    lab.batch.add_task(job, "queued")
    lab.batch.add_job("ended", pool).enter("completed", time.time() - 3600)
    elsewhere = lab.batch.add_job("elsewhere")
    lab.batch.add_task(elsewhere, "t", lab.batch.pool_of(elsewhere).nodes)
    watched = fleet(pools="p")
    await watched.machines()
    lab.calls.clear()
    assert list(await tasks(watched, time.time() - 60)) == ["big/live"]
    assert [call.name for call in lab.calls] == ["batch_jobs", "batch_tasks"]


async def test_a_requeued_task_keeps_the_run_that_was_cut_short(lab, fleet):
    pool = lab.batch.add_pool("p", spot=True)
    lab.batch.add_task(lab.batch.add_job("j", pool), "t", pool.nodes, age=600)
    watched = fleet()
    running = (await tasks(watched))["j/t"]
    await lab.batch.preempt(pool.nodes[0])
    queued = (await tasks(watched))["j/t"]
    assert (queued.state, queued.ended, queued.failure) == ("active", None, None)
    [part] = queued.placements
    assert (part.began, part.ended) == (running.began, pytest.approx(pool.nodes[0].since, abs=5))


async def test_a_job_deleted_meanwhile_is_no_failure_but_a_refusal_is(lab, fleet):
    for name in ("a", "b"):
        job = lab.batch.add_job(name, nodes=2)
        lab.batch.add_task(job, "t", lab.batch.pool_of(job).nodes)
    watched = fleet()
    lab.fail("batch_tasks", status=404, code="JobNotFound", machine="a")
    assert list(await tasks(watched)) == ["b/t"]
    lab.fail("batch_subtasks", status=403, code="PermissionDenied")
    assert (await failure_of(tasks(watched))).code == "PermissionDenied"


async def test_cloud_events_say_only_what_the_api_shows(lab, fleet):
    old = lab.batch.add_pool("old", 5, spot=True).nodes
    young = lab.batch.add_pool("young", 3, age=900)
    lab.batch.add_task(lab.batch.add_job("j", young), "t", young.nodes[:1], age=60)
    watched = fleet()
    await watched.machines()
    since = time.time()
    await lab.batch.reimage(old[0])
    await lab.batch.preempt(old[1])
    lab.batch.set_state(old[2], "reimaging")
    lab.batch.make_unusable(old[3], "DiskFull", "No room")
    await lab.batch.reboot(young.nodes[0])
    await lab.batch.reboot(young.nodes[1])

    async def summaries(client):
        cloud_events = await client.cloud.cloud_events(client.fleet, since)
        return [(event.name, event.what, event.actor, event.detail) for event in cloud_events]

    restart = CloudEventKind.REBOOTED, Actor.UNKNOWN, "restarted or reprovisioned"
    unusable = "marked unusable by Batch (DiskFull: No room)"
    certain = [
        (old[0].id, *restart),
        (old[1].id, CloudEventKind.EVICTED, Actor.PLATFORM, "preempted by Azure"),
        (old[2].id, CloudEventKind.REIMAGED, Actor.UNKNOWN, "reimaged"),
        (old[3].id, CloudEventKind.HOST_FAILED, Actor.UNKNOWN, unusable),
        (young.nodes[0].id, *restart),  # a task had begun on it before this boot
    ]
    assert await summaries(watched) == [*certain, (young.nodes[1].id, *restart)]
    perhaps_its_first = young.nodes[1].id, CloudEventKind.STARTED, Actor.UNKNOWN, "started"
    assert await summaries(fleet()) == [*certain, perhaps_its_first]
