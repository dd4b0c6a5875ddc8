"""Batch is only ever read, so its rights are tested by reading."""

import time

from fleetwatch.clouds.batch.cloud import BatchCloud
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.provider import Right
from fleetwatch.model.operation import Trouble


async def rights(fleet: BatchFleet) -> list[Right]:
    """Beyond those that its listing has shown."""
    name, cloud = "reading jobs and their tasks", BatchCloud(fleet)
    try:
        await cloud.tasks(fleet, since=time.time())
    except CloudError as problem:
        if problem.failure.kind is not Trouble.DENIED:
            raise
        return [Right(name, False, "in the account", "assign the role Azure Batch Account Reader")]
    finally:
        await cloud.close()
    return [Right(name, True)]
