"""Why a Batch node is off. Its state says so outright: only "preempted" is an eviction."""

from fleetwatch.clouds.batch.client import POOL_GONE, BatchApi, parse_time
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import StopCause, StopRecord

_BY_STATE = {
    "preempted": StopRecord(StopCause.EVICTED, "Azure preempted it", actor=Actor.PLATFORM),
    "deallocated": StopRecord(
        StopCause.REQUESTED, "it was deallocated through Batch", actor=Actor.CALLER
    ),
}
_ID_PRECISION = 0.001  # of the allocation time in a machine's id


def stop_record(state: str) -> StopRecord | None:
    """Why a node in this state is off, or None if it is not."""
    return _BY_STATE.get(state)


async def removal_record(api: BatchApi, pool_id: str, allocated_at: float) -> StopRecord:
    """Why a node no longer exists. A preempted node stays listed, so this is never an eviction."""
    pool = await api.one("pools", pool_id, select="id,state,creationTime", gone=POOL_GONE)
    was_deleted = (
        pool is None
        or pool.get("state") == "deleting"
        # A pool that is younger than the node was made again under the same name.
        or (parse_time(pool.get("creationTime")) or 0) > allocated_at + _ID_PRECISION
    )
    detail = "its pool was deleted" if was_deleted else "it was removed from its pool"
    return StopRecord(StopCause.REQUESTED, detail)
