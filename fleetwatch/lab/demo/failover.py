"""The plot that two stories share: a job on three machines loses one, and a spare steps in."""

import asyncio
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from fleetwatch.lab import Vm
from fleetwatch.lab.clients import toml_table
from fleetwatch.lab.demo.stage import Stage
from fleetwatch.lab.demo.story import Story

SIZE = 3
_STEPS = 20
_STEP_OF_LOSS = 7  # two after a checkpoint
_PACE, _WEB_PACE = 0.25, 1.5


class Note(NamedTuple):
    """A line of the job's own journal, to which every rank appends while it lives."""

    generation: int
    rank: int
    machine: str
    step: int


class Failover(Story):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.shared = stage.folder / "shared"
        self.victim = ""
        self.undisturbed = ""
        self._lost_at = self._shown_at = self._relaunched_at = 0.0
        self.lab.narrate(self._note)

    async def set_up(self, prologue: str, name: str, **job: object) -> None:
        stage = self.stage
        _furnish(self.shared, _WEB_PACE if stage.web else _PACE)
        for number in range(1, SIZE + 2):
            vm = await self.lab.add(f"gpu-{number}", stage.cloud)
            home = self.lab.sysroot(vm.name) / "home"
            (home / "shared").symlink_to(self.shared)
            (home / "hostname").write_text(f"{vm.name}\n")
        table = toml_table("[[job]]", {"name": name, "fleet": "train", "size": SIZE, **job})
        stage.begin(prologue, self.lab.config("repair", "5s", name="train") + table, table)

    async def lose(self, rank: int) -> None:
        """Run the job to its end, through the eviction of that rank's machine."""
        stage = self.stage
        await asyncio.gather(stage.start_daemon(), self._run_undisturbed())
        await stage.until(lambda: any(note.step >= _STEP_OF_LOSS for note in self.journal()))
        self.victim = self.launch(1)[rank].machine
        stage.tell("the job", f"It is at step {self.journal()[-1].step} of {_STEPS}.")
        self.lab.capacity = False  # as is usual after an eviction
        self._lost_at = time.time()
        await asyncio.gather(self.lab.evict(self.victim), self._await_relaunch())
        await stage.until(self.result)
        stage.tell("the job", f"It has done all {_STEPS} steps.")
        await stage.logs("job.done")
        await stage.pause()
        stage.relaying = False

    def journal(self) -> list[Note]:
        lines = map(str.split, (self.shared / "journal").read_text().split("\n")[:-1])
        return [Note(int(run), int(rank), name, int(step)) for run, rank, name, step in lines]

    def launch(self, generation: int) -> dict[int, Note]:
        """Each rank's first note."""
        return {n.rank: n for n in reversed(self.journal()) if n.generation == generation}

    def result(self) -> str:
        return _result_in(self.shared)

    def claims(self) -> dict[str, bool]:
        again = self.launch(2).values()
        machines = {note.machine for note in again} - {self.victim}
        order = [note.generation for note in self.journal()]
        touched = {call.machine for call in self.lab.actions}
        result = self.result()
        return {
            f"it was relaunched on {SIZE} machines, without {self.victim}": len(machines) == SIZE,
            "it resumed from its checkpoint": min((note.step for note in again), default=0) > 0,
            "the two generations never ran together": order == sorted(order),
            f"its result, {result or 'missing'}, is that of an undisturbed run": (
                bool(result) and result == self.undisturbed
            ),
            "no other machine was stopped or rebooted": touched <= {self.victim},
        }

    def figures(self) -> list[str]:
        lost, shown = (self._relaunched_at - at for at in (self._lost_at, self._shown_at))
        since_shown = f" ({shown:.1f} s from the cloud showing it off)" if self._shown_at else ""
        return [f"From the loss to every rank running again: {lost:.1f} s{since_shown}."]

    def _note(self, vm: Vm, news: str) -> None:
        if vm.name == self.victim and news == "is stopped" and not self._shown_at:
            self._shown_at = vm.changed_at

    async def _await_relaunch(self) -> None:
        await self.stage.until(lambda: len(self.launch(2)) == SIZE)
        self._relaunched_at = time.time()
        head = self.launch(2)[0]
        self.stage.tell("the job", f"It resumes at step {head.step}; rank 0 is on {head.machine}.")

    async def _run_undisturbed(self) -> None:
        """The same program, with no lab and no fleetwatch, for its result."""
        home = self.stage.folder / "undisturbed"
        _furnish(home / "shared", pace=0)
        (home / "hostname").write_text("localhost\n")
        ranks = [
            await self.stage.spawn("sh", "shared/train.sh", str(rank), str(SIZE), "1", cwd=home)
            for rank in range(SIZE)
        ]
        for process in ranks:
            await process.wait()
        self.undisturbed = _result_in(home / "shared")


def _furnish(shared: Path, pace: float) -> None:
    shared.mkdir(parents=True)
    shutil.copyfile(Path(__file__).with_name("train.sh"), shared / "train.sh")
    (shared / "plan").write_text(f"{_STEPS} {pace}\n")
    (shared / "journal").touch()


def _result_in(shared: Path) -> str:
    path = shared / "result"
    return path.read_text().strip() if path.exists() else ""
