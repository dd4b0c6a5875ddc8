"""Record which nodes run each task of an Azure Batch fleet."""

from dataclasses import replace
from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.arbiter import Update
from fleetwatch.engine.errands.errand import Errand, Post
from fleetwatch.model.event import Event
from fleetwatch.model.task import Task
from fleetwatch.policy import tasks

_FIRST_LOOK_BACK = 24 * 3600
_READ_SINGLY = 5000
_OVERLAP = 120  # Batch's clock is not ours


class TaskRecorder(Errand):
    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._last_seen: dict[str, Task] = {}
        self._problem: str | None = None

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.post.cloud.task_source is not None

    @property
    def concerns(self) -> list[str]:
        return [f"its tasks cannot be read: {self._problem}"] if self._problem else []

    async def turn(self) -> None:
        assert self.post.cloud.task_source
        name, wall = self.fleet.name, self.world.clock().wall
        since = (self.arbiter.state.tasks_read_at or wall - _FIRST_LOOK_BACK) - _OVERLAP
        try:
            found = await self.post.cloud.task_source.tasks(self.fleet, since)
        except CloudError as error:
            self._problem = error.failure.message
            return
        events: list[Event] = []
        filings = []
        changed = [each for each in found if each != self._last_seen.get(each.key)]
        known = await self._stored(changed)
        for task in changed:
            stored = known.get(task.key)
            task = tasks.merged(stored, task)
            events += tasks.events(stored, task, name)
            filings += [tasks.TASKS.put(task.key, task)] if task != stored else []
        await self.arbiter.update(
            lambda state, _: Update((), replace(state, tasks_read_at=wall), events, filings)
        )
        self._last_seen, self._problem = {task.key: task for task in found}, None

    async def _stored(self, wanted: list[Task]) -> dict[str, Task]:
        read = partial(self.world.store.papers, self.fleet.name, tasks.TASKS)
        if len(wanted) > _READ_SINGLY:
            return await read()
        return {key: task for each in wanted for key, task in (await read(each.key)).items()}
