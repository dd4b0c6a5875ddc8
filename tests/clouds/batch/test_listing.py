"""Which Batch nodes are listed and selected, and in what state."""

import pytest

from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.helpers import SECRET, failure_of


@pytest.fixture
def account(replay, watch, monkeypatch):
    """An account on the replay server, with one pool. It signs in at its own `authority`."""
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
    replay.on("pools", {"value": [{"id": "NodeSdkTestPool1"}]})
    where = {"account_url": replay.url, "authority": replay.url, "ca_file": str(replay.ca_file)}
    return watch(BatchFleet(name="f", cloud="azure-batch", all=True, **where))


async def test_a_recorded_listing(account, replay, recorded):
    replay.on("nodes", recorded("azure/batch-node-list.json"))
    first, second = (await account.machines()).values()
    assert first.id != second.id
    assert first.id.endswith("_d@2020-03-21T01:58:18.542Z")
    assert (first.power, first.scope) == (Power.RUNNING, "nodesdktestpool1")
    assert not first.spot
    assert (first.private_address, first.started_at) == ("10.218.0.4", 1584756172.986758)
    assert (first.can, first.owner) == (frozenset(), "Azure Batch")
    assert replay.logins[0]["scope"] == "https://batch.core.windows.net//.default"

    replay.on("jobs", {"value": []})  # a first boot, minutes after the allocation, is no restart
    cloud_events = await account.cloud.cloud_events(account.fleet, 0)
    assert [event.what for event in cloud_events] == [CloudEventKind.CREATED] * 2 + [
        CloudEventKind.STARTED
    ] * 2


async def test_a_node_on_a_later_page_is_read_with_its_long_fractions(account, replay):
    node = {
        "id": "tvmps_1_p",
        "state": "idle",
        "allocationTime": "2025-06-02T03:00:00.2501234Z",
        "lastBootTime": "2025-06-02T03:02:00.5Z",
        "ipAddress": "127.0.1.4",
        "isDedicated": False,
    }
    replay.on("nodes", {"value": [], "odata.nextLink": replay.url + '/more?after={"id":"a"}'})
    replay.on("more", {"value": [node]})
    machine = await account.only()
    assert machine.id.endswith("/tvmps_1_p@2025-06-02T03:00:00.250Z")
    assert (machine.power, machine.private_address) == (Power.RUNNING, "127.0.1.4")
    assert machine.started_at == 1748833320.5
    assert machine.spot


async def test_every_state(lab, fleet):
    expected = {
        Power.RUNNING: "idle running offline waitingforstarttask starttaskfailed unusable unknown",
        Power.STARTING: "creating starting rebooting reimaging upgradingos",
        Power.STOPPING: "leavingpool deallocating",
        Power.STOPPED: "preempted deallocated",
        Power.UNKNOWN: "hibernating",
    }
    powers = {state: power for power, states in expected.items() for state in states.split()}
    nodes = dict(zip(powers, lab.batch.add_pool("p", len(powers), spot=True).nodes, strict=True))
    for state, node in nodes.items():
        lab.batch.set_state(node, state)
    lab.batch.make_unusable(nodes["unusable"], "DiskFull", "No room\x1b[2J.")
    lab.batch.fail_start_task(nodes["starttaskfailed"], 3)
    lab.page_size = 5
    watched = fleet()
    listed = await watched.machines()
    seen = {state: listed[node.id] for state, node in nodes.items()}

    assert {state: machine.power for state, machine in seen.items()} == powers
    assert {
        state: symptom.code for state, machine in seen.items() for symptom in machine.symptoms
    } == {
        "unusable": "batch.unusable",
        "starttaskfailed": "batch.start_task_failed",
        "unknown": "batch.unknown",
    }
    assert seen["unusable"].symptoms[0].message == "Batch calls it unusable (DiskFull: No room?[2J)"
    assert seen["unusable"].started_at is None
    assert {state: machine.undergoing for state, machine in seen.items() if machine.undergoing} == {
        "rebooting": CloudEventKind.REBOOTED,
        "reimaging": CloudEventKind.REIMAGED,
    }
    assert {
        state: machine.undergoing_since
        for state, machine in seen.items()
        if machine.undergoing_since
    } == {
        state: pytest.approx(nodes[state].since, abs=0.001) for state in ("rebooting", "reimaging")
    }
    assert {
        state: (machine.stop.cause, machine.stop.actor)
        for state, machine in seen.items()
        if machine.stop
    } == {
        "preempted": (StopCause.EVICTED, Actor.PLATFORM),
        "deallocated": (StopCause.REQUESTED, Actor.CALLER),
    }
    assert [await watched.cloud.get(machine) for machine in seen.values()] == [*seen.values()]
    for action in Action:
        failure = await failure_of(watched.cloud.begin(action, seen["idle"]))
        assert "left to Azure Batch" in failure.message
    assert lab.actions == []


def ids(*pools):
    return {node.id for pool in pools for node in pool.nodes}


async def test_selectors_and_shared_reads(lab, fleet):
    mpi, other = lab.batch.add_pool("MPI-1", 2), lab.batch.add_pool("other")
    lab.batch.add_pool("unwanted")
    auto = lab.batch.pool_of(lab.batch.add_job("Solver-1"))
    lab.batch.add_job("solver-2", other)
    lab.batch.add_job("render", mpi)
    fleets = [
        fleet(name="pools", all=False, pools="mpi-*"),
        fleet(name="jobs", all=False, jobs="SOLVER-*"),
        fleet(name="both", all=False, jobs=["solver-*", "render"], pools=["other", "x"]),
        fleet(name="none", all=False, pools="x"),
    ]
    listings = await fleets[0].cloud.list([watched.fleet for watched in fleets])
    assert {
        name: {machine.name for machine in machines} for name, machines in listings.items()
    } == {
        "pools": ids(mpi),
        "jobs": ids(auto, other),
        "both": ids(other),
        "none": set(),
    }
    reads = ["batch_jobs", "batch_nodes", "batch_nodes", "batch_nodes", "batch_pools"]
    assert sorted(call.name for call in lab.calls) == reads
    elsewhere = fleet(account_url="https://127.0.0.1:1").fleet
    assert not elsewhere.selects(listings["pools"][0])


async def test_a_node_stays_selected_when_its_job_has_gone(lab, fleet):
    pool = lab.batch.add_pool("p")
    job = lab.batch.add_job("solver", pool)
    watched = fleet(jobs="solver")
    machine = await watched.only()
    await lab.batch.end_job(job)
    lab.batch.add_node(pool)  # it came too late to serve that job
    assert await watched.only() == await fleet(jobs="solver").only() == machine

    await lab.batch.delete_job(job)
    assert await watched.only() == machine
    restarted = fleet(jobs="solver")  # it learns from the stored machine that it is asked about
    assert await restarted.machines() == {}
    assert restarted.fleet.selects(await restarted.cloud.get(machine))
    assert await restarted.only() == machine


async def test_an_id_outlives_a_preemption(lab, fleet):
    pool = lab.batch.add_pool("P", spot=True)
    watched = fleet()
    first = await watched.only()
    await lab.batch.preempt(pool.nodes[0])
    await lab.batch.restore(pool.nodes[0])
    back = await watched.only()
    assert back.id == first.id
    assert back.started_at > first.started_at


async def test_a_pool_that_is_deleted_between_two_pages_is_empty(lab, fleet):
    lab.batch.add_pool("doomed", 3)
    kept = lab.batch.add_pool("kept")
    lab.page_size = 2
    lab.fail("batch_nodes", status=404, code="PoolNotFound", machine="doomed", page=3)
    assert set(await fleet().machines()) == ids(kept)
