"""An MPI task on Azure Batch fails, its pool is deleted, and `why` still knows the cause."""

import random
from importlib.util import find_spec

from fleetwatch.lab.clients import toml_table
from fleetwatch.lab.demo.story import Story
from fleetwatch.lab.errors import LabError
from fleetwatch.lab.vm import CloudName

_NODES = 20
_VICTIM = 17
_HAD_RUN = (4 * 60 + 58) * 60


def require_playable(cloud: CloudName) -> None:
    if cloud != "azure":
        raise LabError("Batch is a service of Azure; leave out --cloud")
    if not find_spec("azure.batch"):
        raise LabError("this scenario needs the batch extra: pip install 'fleetwatch[batch]'")


class Batch(Story):
    victim = answer = ""

    async def play(self) -> None:
        stage, batch = self.stage, self.lab.batch
        job = batch.add_job("solver", nodes=_NODES)
        nodes = batch.pool_of(job).nodes
        task = batch.add_task(job, "mpi", nodes, age=_HAD_RUN)
        node = nodes[_VICTIM]
        self.victim = node.id
        fleet = {"name": "mpi", "cloud": "azure-batch", "jobs": ["solver*"]}
        stage.begin(
            f"An MPI task on a pretend Azure Batch has kept {_NODES} nodes busy for hours.\n"
            "It is about to fail, and its pool to be deleted with the evidence.",
            self.lab.config("observe", "2s", all=None, **fleet),
            toml_table("[[fleet]]", fleet),
        )
        await stage.start_daemon()
        await stage.pause()
        stage.tell("the lab", "The platform reimages one node.")
        batch.set_state(node, "reimaging")
        await stage.logs("machine.reprovisioned")
        await stage.pause()
        stage.tell("the lab", "The task fails. All that Batch says of it is exit code 9.")
        batch.fail(task, 9, on=node)
        await stage.logs("task.failed")
        await stage.pause()
        stage.relaying = False
        await batch.delete_job(job)
        stage.tell("the lab", "The job and its pool are deleted.")
        self.answer = await stage.command("why", "solver/mpi")

    def claims(self) -> dict[str, bool]:
        hours = round(_NODES * _HAD_RUN / 3600)
        return {
            "Batch no longer has the job or its pool": not (
                self.lab.batch.jobs or self.lab.batch.pools
            ),
            "`why` names the node that the lab reimaged": (
                f"{self.victim} was reimaged" in self.answer
            ),
            f"it counts the {hours} node-hours that were lost": any(
                f" {each} node-hours lost" in self.answer
                for each in (hours, hours + 1)  # the task runs on while the story is told
            ),
        }

    async def encore(self) -> None:
        batch = self.lab.batch
        job = batch.add_job("solver-2", nodes=_NODES, spot=True)
        while True:
            await self.linger()
            node = random.choice(batch.pool_of(job).nodes)
            await batch.preempt(node)
            await self.linger()
            await batch.restore(node)
