"""A job that runs on every member, as torchrun does, loses its head."""

from fleetwatch.lab.demo.failover import Failover


class LostHead(Failover):
    async def play(self) -> None:
        await self.set_up(
            f"A training job on a pretend {self.stage.cloud_name}: three machines and a spare.\n"
            "Its ranks go in step, as under torchrun, and save a checkpoint every five steps.\n"
            "The cloud is about to take back the head.",
            name="llm",
            command="sh shared/train.sh {rank} {size} {generation}",
        )
        await self.lose(rank=0)
        await self.stage.command("job", "status", "llm")
        await self.stage.command("job", "logs", "llm")

    def claims(self) -> dict[str, bool]:
        head = self.launch(2).get(0)
        has_new_head = head is not None and head.machine != self.victim
        return {"the job got a new head": has_new_head, **super().claims()}
