"""fleetwatch never stops the machine that it runs on. It has another replica do that."""

from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from fleetwatch import app
from fleetwatch.engine.dependencies import this_host
from fleetwatch.engine.engine import Engine
from fleetwatch.model.replicas import HostIdentity
from tests.replicas.cluster import STOPS
from tests.support.waiting import until


def boot_id_file(lab, name):
    return lab.sysroot(name) / "proc/sys/kernel/random/boot_id"


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_alone_it_spares_its_own_machine_and_says_why(cluster, lab, store):
    await lab.add("gpu-ours", bad=True)
    await lab.add("gpu-other", bad=True)
    boot_id_file(lab, "gpu-ours").write_text(f"{this_host().boot_id}\n")
    cluster.lease = "60s"
    fleetwatch = cluster.host("a", lambda text: text if store == "postgres" else cluster.fleets())

    swept = await fleetwatch("sweep")
    assert swept.code == 1
    assert "gpu-ours will not be moved now: fleetwatch itself runs on it" in swept.out
    ordered = await fleetwatch("down", "gpu-ours")
    assert ordered.code == 1
    assert "could not carry out its order: fleetwatch itself runs on it" in ordered.out
    assert cluster.calls(STOPS) == {"gpu-other": 1}


@asynccontextmanager
async def replica_on(cluster, name):
    """In this process, since a process cannot be given a boot id."""
    config = app.read_config(cluster.host(name).config)
    host = HostIdentity(boot_id_file(cluster.lab, name).read_text().strip())
    async with app.open_resources(config) as resources:
        deps = replace(app.build_dependencies(resources, lambda _: None, "run"), holder=name)
        async with Engine(
            config.fleet, deps, wait_for_leases=True, is_replica=True, host=host
        ) as engine:
            yield engine


async def test_two_replicas_on_bad_machines_repair_each_other_in_turn(cluster, lab):
    cluster.lease = "30s"
    for name in ("gpu-a", "gpu-b"):
        await lab.add(name, bad=True)

    async with replica_on(cluster, "gpu-a") as holder:
        await holder.settled(follow_through=False)
        async with replica_on(cluster, "gpu-b"):
            # The fleet stays put while both are bad. It passes once the other's machine is well.
            await until(lambda: cluster.calls(STOPS), within=60)
        await until(lambda: lab.vms["gpu-b"].healthy and cluster.events("repair.succeeded"))
        assert cluster.calls(STOPS) == {"gpu-b": 1}
        await until(lambda: cluster.records()["gpu-a"]["block"]["code"] == "own_machine")
        async with replica_on(cluster, "gpu-b"):
            await until(cluster.all_is_well, within=60)

    assert cluster.calls(STOPS) == {"gpu-a": 1, "gpu-b": 1}
    (takeover,) = cluster.events("fleet.taken_over")
    assert takeover["reason"] == "gpu-b took it from gpu-a, which handed it over"
    planned = [event for event in cluster.events("action.planned") if event["machine"] == "gpu-a"]
    assert takeover["seq"] < planned[0]["seq"]
