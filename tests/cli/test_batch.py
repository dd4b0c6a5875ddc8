"""An Azure Batch fleet, through the real command."""

import signal
import time
from contextlib import closing

from fleetwatch.model.events import timestamp
from fleetwatch.policy.cloud_tasks import CLOUD_TASKS
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store
from tests.support.waiting import until


async def test_an_mpi_task_loses_a_node_and_the_record_outlives_its_pool(lab, fleetwatch):
    job = lab.batch.add_job("solver", nodes=20)
    nodes = lab.batch.pool_of(job).nodes
    mpi = lab.batch.add_task(job, "mpi", nodes, age=(4 * 60 + 58) * 60)
    fleetwatch.configure(lab.config(all=None, jobs=["solver*"]))
    daemon = await fleetwatch.daemon()

    began = int(time.time()) - 9
    nodes[17].enter("reimaging", began)
    lab.batch.fail(mpi, 9, on=nodes[17])
    [reimaged] = await fleetwatch.logs("machine.reprovisioned")
    [failed] = await fleetwatch.logs("task.failed")
    assert (reimaged["machine"], reimaged["code"]) == (nodes[17].id, "reimaged")
    assert reimaged["evidence"]["at"] == timestamp(began)
    assert "by" not in reimaged["evidence"]  # Batch never says
    assert failed["evidence"]["machines"] == sorted(node.id for node in nodes)

    def gone():
        return [event for event in fleetwatch.events if event["event"] == "machine.gone"]

    await lab.batch.delete_job(job)
    await until(lambda: len(gone()) == 20, within=60)
    await daemon.end(signal.SIGTERM)
    assert {event["reason"] for event in gone()} == {"its pool was deleted"}
    assert (await fleetwatch("sweep")).code == 0  # no pool is normal
    names = [event["event"] for event in fleetwatch.events]
    assert names.count("task.failed") == names.count("machine.reprovisioned") == 1
    assert not {"machine.left", "machine.rebooted", "action.planned"} & set(names)
    assert lab.actions == []

    with closing(Store(Sqlite.open(fleetwatch.state))) as store:
        [task] = (await store.documents("mpi", CLOUD_TASKS)).values()
    assert {part.machine_id for part in task.placements} == {
        event["machine_id"] for event in gone()
    }
    lost = task.placements[17]
    assert (lost.machine_id, lost.exit_code) == (reimaged["machine_id"], 9)
    assert task.ended - task.began >= (4 * 60 + 58) * 60


async def test_a_missing_extra_is_named(lab, fleetwatch, tmp_path, monkeypatch):
    lab.batch.add_pool("p")
    fleetwatch.configure(lab.config())
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['azure.batch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = await fleetwatch("sweep")
    assert result.code == 3
    assert "pip install 'fleetwatch[batch]'" in " ".join((result.out + result.err).split())
