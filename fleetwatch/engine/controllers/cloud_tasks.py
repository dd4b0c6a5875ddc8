"""Record which machines run each task, for a cloud that schedules tasks itself."""

from dataclasses import replace
from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.events import Event
from fleetwatch.policy import cloud_tasks

_FIRST_LOOK_BACK = 24 * 3600
_MOST_READ_SINGLY = 5000  # above this, reading all of the fleet's stored tasks is cheaper
_OVERLAP = 120  # seconds read twice, since the cloud's clock may differ from ours


class CloudTaskController(Controller):
    """Copies the cloud's tasks to the store each interval, and logs those that failed."""

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._last_seen: dict[str, CloudTask] = {}
        self._problem: str | None = None

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.context.cloud.task_source is not None

    @property
    def problems(self) -> list[str]:
        return [f"its tasks cannot be read: {self._problem}"] if self._problem else []

    async def run_once(self) -> None:
        assert self.context.cloud.task_source
        name, wall = self.fleet.name, self.deps.clock().wall
        since = (self.fleet_state.fleet_record.tasks_read_at or wall - _FIRST_LOOK_BACK) - _OVERLAP
        try:
            found = await self.context.cloud.task_source.tasks(self.fleet, since)
        except CloudError as error:
            self._problem = error.failure.message
            return
        events: list[Event] = []
        writes = []
        changed = [task for task in found if task != self._last_seen.get(task.key)]
        known = await self._stored(changed)
        for task in changed:
            stored = known.get(task.key)
            task = cloud_tasks.merge_task(stored, task)
            events += cloud_tasks.failure_events(stored, task, name)
            if task != stored:
                writes.append(cloud_tasks.CLOUD_TASKS.put(task.key, task))
        await self.fleet_state.commit_update(
            lambda fleet_record, _: FleetUpdate(
                (), replace(fleet_record, tasks_read_at=wall), events, writes
            )
        )
        self._last_seen, self._problem = {task.key: task for task in found}, None

    async def _stored(self, wanted: list[CloudTask]) -> dict[str, CloudTask]:
        read = partial(self.deps.store.documents, self.fleet.name, cloud_tasks.CLOUD_TASKS)
        if len(wanted) > _MOST_READ_SINGLY:
            return await read()
        return {key: stored for task in wanted for key, stored in (await read(task.key)).items()}
