"""The real command, and the real SDKs against the lab."""

import signal

from tests.support.waiting import until

RAN = (4 * 60 + 58) * 60


async def test_a_batch_task_is_explained_after_its_pool_has_gone(lab, fleetwatch):
    job = lab.batch.add_job("solver", nodes=20)
    nodes = lab.batch.pool_of(job).nodes
    mpi = lab.batch.add_task(job, "mpi", nodes, age=RAN)
    fleetwatch.configure(lab.config(all=None, jobs=["solver*"]))
    daemon = await fleetwatch.daemon()
    lab.batch.set_state(nodes[17], "reimaging")
    await fleetwatch.logs("machine.reprovisioned")
    lab.batch.fail(mpi, 9, on=nodes[17])
    await fleetwatch.logs("task.failed")
    await lab.batch.delete_job(job)
    await until(
        lambda: sum(event["event"] == "machine.gone" for event in fleetwatch.events) == 20,
        within=60,
    )
    await daemon.end(signal.SIGTERM)

    told = await fleetwatch("why", "solver/mpi")
    assert told.code == 0
    assert f"{nodes[17].id} was reimaged" in told.out
    assert "20 nodes had run 4 h 58 min: 99 node-hours lost." in told.out
    for name in ("mpi/", nodes[17].id):
        [cause] = (await fleetwatch("why", name, "--json", "--offline")).json["causes"]
        assert (cause["machine"], cause["what"]) == (nodes[17].id, "reimaged")


async def test_someone_who_installs_it_after_a_batch_task_failed(lab, fleetwatch):
    job = lab.batch.add_job("solver", nodes=3)
    nodes = lab.batch.pool_of(job).nodes
    task = lab.batch.add_task(job, "run-1", nodes, age=RAN)
    await lab.batch.reboot(nodes[1])
    lab.batch.fail(task, 9, on=nodes[1])
    fleetwatch.configure(lab.config())
    told = await fleetwatch("why", "run-1")
    assert f"{nodes[1].id} was restarted or reprovisioned" in told.out
    assert "was not watching" in told.out
    assert not fleetwatch.state.exists()


async def test_with_no_store_azure_and_ec2_are_asked(lab, fleetwatch):
    for cloud in ("azure", "ec2"):
        await lab.add(f"{cloud}-0", cloud)
        await lab.add(f"{cloud}-1", cloud)
    fleetwatch.configure(lab.config())
    await lab.evict("azure-0")
    await lab.stop("ec2-1")
    for name, what in (("azure-0", "evicted"), ("ec2-1", "stopped")):
        answer = (await fleetwatch("why", name, "--at", "today", "--json")).json
        assert [(c["machine"], c["what"]) for c in answer["causes"]] == [(name, what)]
    assert not fleetwatch.state.exists()

    for arguments, code, complaint in (
        (["azure-0", "--at", "01/02"], 2, "day first or month first"),
        (["azure-0", "--at", "2199-01-01"], 2, "in the future"),
        (["azure-0", "--timeout", "1ms"], 3, "no answer came"),
    ):
        refused = await fleetwatch("why", *arguments)
        assert refused.code == code
        assert complaint in refused.err
