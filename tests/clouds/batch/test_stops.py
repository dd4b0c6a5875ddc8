"""Why a Batch node is gone."""

from fleetwatch.model.machine import Power, StopCause


async def why_gone(watched, machine):
    gone = await watched.cloud.get(machine)
    assert (gone.id, gone.power) == (machine.id, Power.GONE)
    assert gone.stop.cause is StopCause.REQUESTED
    return gone.stop.detail


async def test_a_removed_node_stays_gone_when_its_name_is_reused(lab, fleet):
    pool = lab.batch.add_pool("P", spot=True)
    watched = fleet()
    first = await watched.only()
    await lab.batch.remove(*pool.nodes)
    assert await why_gone(watched, first) == "it was removed from its pool"

    lab.batch.add_node(pool, spot=True)
    second = await watched.only()
    assert second.name == first.name
    assert second.id != first.id
    assert await why_gone(watched, first) == "it was removed from its pool"


async def test_a_deleted_pool_stays_deleted_when_its_name_is_reused(lab, fleet):
    pool = lab.batch.add_pool("P", spot=True)
    watched = fleet()
    machine = await watched.only()
    await lab.batch.delete_pool(pool)
    assert await watched.machines() == {}
    assert await why_gone(watched, machine) == "its pool was deleted"

    lab.batch.add_pool("P", spot=True, age=0)
    assert await why_gone(watched, machine) == "its pool was deleted"
