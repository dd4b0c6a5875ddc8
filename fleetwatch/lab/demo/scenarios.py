"""The scenarios of `fleetwatch demo`, a class for each."""

import asyncio
import random
import shlex
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fleetwatch.lab import Vm
from fleetwatch.lab.base import toml_table
from fleetwatch.lab.demo.harness import Demo, Harness, python_environment
from fleetwatch.lab.model import CloudName, LabError

_NIGHT_MACHINES = 43
_NIGHT_VICTIM = "a10-17"
_STOP_CALLS = {"azure": "deallocate", "ec2": "StopInstances"}

_JOB_SIZE = 3
_STEPS = 20
_STEP_OF_LOSS = 7  # two steps after a checkpoint
_PACE, _WEB_PACE = 0.25, 1.5

_REBOOT_CALLS = {"azure": "restart", "ec2": "RebootInstances"}
_SET_UP_COMMAND = "echo {rank} > rank && echo set up as one of {size}"
# One computer serves SSH for every guest, and may be under other load too.
_LONG_SSH_TIMEOUTS = {"connect_timeout": "2m", "probe_timeout": "2m"}

_BATCH_NODES = 20
_BATCH_VICTIM = 17
_BATCH_TASK_AGE = (4 * 60 + 58) * 60


class NightDemo(Demo):
    """A spot machine is evicted, comes back on a bad card, and is moved."""

    time_limit = 120

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self._stop_call = _STOP_CALLS[harness.cloud]
        self._ssh_on_bad_card: float | None = None
        self.lab.narrate(self._note_time)

    async def run(self) -> None:
        harness = self.harness
        for number in range(1, _NIGHT_MACHINES + 1):
            await self.lab.add(f"a10-{number:02}", harness.cloud)
        harness.begin(
            f"A night on a pretend {harness.cloud_name}: {_NIGHT_MACHINES} spot machines with one "
            "A10 each.\nThe daemon, the cloud's SDK and SSH are real, and stay on loopback.",
            self.lab.config(mode="repair", interval="5s"),
        )
        await harness.start_daemon(typed=False)
        await harness.pause()
        await asyncio.gather(
            self.lab.evict(_NIGHT_VICTIM, onto_bad_card=True),
            harness.until_printed(f"{_NIGHT_VICTIM} is repaired"),
        )

    def claims(self) -> dict[str, bool]:
        return {
            "every machine runs on a good card": self._healthy() == _NIGHT_MACHINES,
            "no other machine was touched": not self._bystanders(),
            "the bad card was left by one stop": len(self._stops()) == 1,
        }

    def conclude(self, cut_short: str | None) -> bool:
        self.harness.say(
            f"\nThe lab's own count: {self._healthy()} of {_NIGHT_MACHINES} machines "
            "run on a good card."
        )
        self.harness.say(
            f"Of the other {_NIGHT_MACHINES - 1}, fleetwatch touched {len(self._bystanders())}."
        )
        if (stops := self._stops()) and self._ssh_on_bad_card:
            self.harness.say(
                f"From SSH answering on the bad card to the {self._stop_call} call: "
                f"{stops[0] - self._ssh_on_bad_card:.1f} s."
            )
        if all(self.claims().values()):
            self.harness.say("The fleet is healed. To break one yourself, try `fleetwatch lab`.")
            return True
        self.harness.say("The night did not end with the fleet healed.")
        return False

    def _note_time(self, vm: Vm, news: str) -> None:
        if vm.host.bad and self._ssh_on_bad_card is None and news == "answers SSH":
            self._ssh_on_bad_card = vm.ssh_up_at

    def _healthy(self) -> int:
        return sum(vm.healthy for vm in self.lab.vms.values())

    def _bystanders(self) -> set[str | None]:
        return {call.machine for call in self.lab.actions} - {_NIGHT_VICTIM}

    def _stops(self) -> list[float]:
        return [call.at for call in self.lab.actions if call.name == self._stop_call]


class Progress(NamedTuple):
    """A line of the job's own journal, to which every rank appends while it lives."""

    generation: int
    rank: int
    machine: str
    step: int


class FailoverDemo(Demo):
    """What two demos share: a job on three machines loses one, and a spare steps in."""

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self.shared = harness.folder / "shared"
        self.victim = ""
        self.undisturbed = ""
        self._lost_at = self._shown_at = self._relaunched_at = 0.0
        self.lab.narrate(self._note_time)

    async def set_up(self, introduction: str, name: str, **job: object) -> None:
        harness = self.harness
        _install_job(self.shared, _WEB_PACE if harness.web else _PACE)
        for number in range(1, _JOB_SIZE + 2):
            vm = await self.lab.add(f"gpu-{number}", harness.cloud)
            home = self.lab.sysroot(vm.name) / "home"
            (home / "shared").symlink_to(self.shared)
            (home / "hostname").write_text(f"{vm.name}\n")
        table = toml_table("[[job]]", {"name": name, "fleet": "train", "size": _JOB_SIZE, **job})
        harness.begin(introduction, self.lab.config("repair", "5s", name="train") + table, table)

    async def lose(self, rank: int) -> None:
        """Run the job to its end, through the eviction of that rank's machine."""
        harness = self.harness
        await asyncio.gather(harness.start_daemon(), self._run_undisturbed())
        await harness.until(lambda: any(note.step >= _STEP_OF_LOSS for note in self.journal()))
        self.victim = self.launch(1)[rank].machine
        harness.tell("the job", f"It is at step {self.journal()[-1].step} of {_STEPS}.")
        self.lab.capacity = False  # as is usual after an eviction
        self._lost_at = time.time()
        await asyncio.gather(self.lab.evict(self.victim), self._await_relaunch())
        await harness.until(self.result)
        harness.tell("the job", f"It has done all {_STEPS} steps.")
        await harness.until_logged("job.done")
        await harness.pause()
        harness.relaying = False

    def journal(self) -> list[Progress]:
        lines = map(str.split, (self.shared / "journal").read_text().split("\n")[:-1])
        return [Progress(int(run), int(rank), name, int(step)) for run, rank, name, step in lines]

    def launch(self, generation: int) -> dict[int, Progress]:
        """Each rank's first journal line in this generation."""
        return {
            note.rank: note for note in reversed(self.journal()) if note.generation == generation
        }

    def result(self) -> str:
        return _result_in(self.shared)

    def claims(self) -> dict[str, bool]:
        again = self.launch(2).values()
        machines = {note.machine for note in again} - {self.victim}
        order = [note.generation for note in self.journal()]
        touched = {call.machine for call in self.lab.actions}
        result = self.result()
        return {
            f"it was relaunched on {_JOB_SIZE} machines, without {self.victim}": (
                len(machines) == _JOB_SIZE
            ),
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

    def _note_time(self, vm: Vm, news: str) -> None:
        if vm.name == self.victim and news == "is stopped" and not self._shown_at:
            self._shown_at = vm.changed_at

    async def _await_relaunch(self) -> None:
        await self.harness.until(lambda: len(self.launch(2)) == _JOB_SIZE)
        self._relaunched_at = time.time()
        head = self.launch(2)[0]
        self.harness.tell(
            "the job", f"It resumes at step {head.step}; rank 0 is on {head.machine}."
        )

    async def _run_undisturbed(self) -> None:
        """Run the same job without the lab or fleetwatch, to get the expected result."""
        home = self.harness.folder / "undisturbed"
        _install_job(home / "shared", pace=0)
        (home / "hostname").write_text("localhost\n")
        ranks = [
            await self.harness.spawn(
                "sh", "shared/train.sh", str(rank), str(_JOB_SIZE), "1", cwd=home
            )
            for rank in range(_JOB_SIZE)
        ]
        for process in ranks:
            await process.wait()
        self.undisturbed = _result_in(home / "shared")


class LostHeadDemo(FailoverDemo):
    """A job that runs on every member, as torchrun does, loses its head."""

    async def run(self) -> None:
        await self.set_up(
            f"A training job on a pretend {self.harness.cloud_name}: three machines and a spare.\n"
            "Its ranks go in step, as under torchrun, and save a checkpoint every five steps.\n"
            "The cloud is about to take back the head.",
            name="llm",
            command="sh shared/train.sh {rank} {size} {generation}",
        )
        await self.lose(rank=0)
        await self.harness.command("job", "status", "llm")
        await self.harness.command("job", "logs", "llm")

    def claims(self) -> dict[str, bool]:
        head = self.launch(2).get(0)
        has_new_head = head is not None and head.machine != self.victim
        return {"the job got a new head": has_new_head, **super().claims()}


class LostNodeDemo(FailoverDemo):
    """A job launched from its head by a host file, as with mpirun, loses a non-head node."""

    answer = ""

    async def run(self) -> None:
        await self.set_up(
            f"An MPI job on a pretend {self.harness.cloud_name}: three machines and a spare.\n"
            "A stand-in for mpirun starts a rank on each line of fleetwatch's host file.\n"
            "The cloud is about to take back one of the nodes.",
            name="solver",
            on="head",
            hostfile="openmpi",
            command="sh shared/mpirun --hostfile {hostfile} sh shared/train.sh",
        )
        self._install_mpirun()
        await self.lose(rank=1)
        await self.harness.command("job", "logs", "solver", "--generation", "1")
        self.answer = await self.harness.command("why", "solver")

    def claims(self) -> dict[str, bool]:
        explained = f"{self.victim} was evicted" in self.answer
        return {**super().claims(), "`why` names the node that the lab evicted": explained}

    def _install_mpirun(self) -> None:
        lab = self.lab
        words = (
            *(f"{key}={value}" for key, value in python_environment().items()),
            *(sys.executable, "-P", "-W", "ignore", Path(__file__).with_name("mpirun.py")),
            *("--port", lab.ssh_port, "--user", lab.ssh_user, "--key", lab.ssh_key),
        )
        (self.shared / "mpirun").write_text(f'exec env {shlex.join(map(str, words))} "$@"\n')


class StragglerDemo(Demo):
    """One machine of a large fleet boots without SSH, and `wait` gets it going."""

    def __init__(self, harness: Harness, machines: int = 125) -> None:
        super().__init__(harness)
        self.names = [f"node{number:03}" for number in range(1, machines + 1)]
        self.straggler = self.names[machines * 3 // 5]

    async def run(self) -> None:
        harness = self.harness
        await self.set_up()
        if harness.web:
            await harness.start_daemon()
        harness.relaying = False  # `wait` prints the same events as the daemon
        await harness.command("wait", "train", "--hostfile", "hosts")
        hosts = self._hosts()
        self.harness.say(
            "\n".join(["\n$ head -n 3 hosts", *hosts[:3], "$ wc -l < hosts", str(len(hosts))])
        )
        await harness.pause()
        await harness.command("exec", "train", "--", _SET_UP_COMMAND)

    async def set_up(self) -> None:
        harness, lab = self.harness, self.lab
        for name in self.names:
            await lab.add(name, harness.cloud, gpus=0, running=name != self.straggler)
        grace = "25s" if harness.web else "10s"
        fleet = {"name": "train", "size": len(self.names), "boot_grace": grace}
        harness.begin(
            f"A new cluster on a pretend {harness.cloud_name}: {len(self.names)} machines.\n"
            "The cloud calls them all running, but one will offer no SSH until it is rebooted.",
            lab.config("repair", "30s", ssh=_LONG_SSH_TIMEOUTS, **fleet),
            toml_table("[[fleet]]", {**fleet, "mode": "repair"}),
        )
        lab.boot_without_ssh(self.straggler)
        await lab.start(self.straggler)

    def claims(self) -> dict[str, bool]:
        lab, size = self.lab, len(self.names)
        good = [vm.private_address for vm in lab.vms.values() if vm.healthy]
        calls = [(call.machine, call.name) for call in lab.actions]
        marks = [lab.sysroot(name) / "home" / "rank" for name in self.names]
        ranks = {mark.read_text() for mark in marks if mark.exists()}
        return {
            f"the host file holds all {size} machines, and each answers SSH": (
                len(good) == size and self._hosts() == good
            ),
            f"{self.straggler} was rebooted once, and nothing else was touched": (
                calls == [(self.straggler, _REBOOT_CALLS[self.harness.cloud])]
            ),
            "the command left a different rank on each machine's disk": len(ranks) == size,
        }

    def _hosts(self) -> list[str]:
        path = self.harness.folder / "hosts"
        return path.read_text().split() if path.exists() else []


def require_batch_support(cloud: CloudName) -> None:
    if cloud != "azure":
        raise LabError("Batch is a service of Azure; leave out --cloud")
    if not find_spec("azure.batch"):
        raise LabError("this scenario needs the batch extra: pip install 'fleetwatch[batch]'")


class BatchDemo(Demo):
    """An MPI task on Azure Batch fails, its pool is deleted, and `why` still knows the cause."""

    victim = answer = ""

    async def run(self) -> None:
        harness, batch = self.harness, self.lab.batch
        job = batch.add_job("solver", nodes=_BATCH_NODES)
        nodes = batch.pool_of(job).nodes
        task = batch.add_task(job, "mpi", nodes, age=_BATCH_TASK_AGE)
        node = nodes[_BATCH_VICTIM]
        self.victim = node.id
        fleet = {"name": "mpi", "cloud": "azure-batch", "jobs": ["solver*"]}
        harness.begin(
            f"An MPI task on a pretend Azure Batch has kept {_BATCH_NODES} nodes busy for hours.\n"
            "It is about to fail, and its pool to be deleted with the evidence.",
            self.lab.config("observe", "2s", all=None, **fleet),
            toml_table("[[fleet]]", fleet),
        )
        await harness.start_daemon()
        await harness.pause()
        harness.tell("the lab", "The platform reimages one node.")
        batch.set_state(node, "reimaging")
        await harness.until_logged("machine.reprovisioned")
        await harness.pause()
        harness.tell("the lab", "The task fails. All that Batch says of it is exit code 9.")
        batch.fail(task, 9, on=node)
        await harness.until_logged("task.failed")
        await harness.pause()
        harness.relaying = False
        await batch.delete_job(job)
        harness.tell("the lab", "The job and its pool are deleted.")
        self.answer = await harness.command("why", "solver/mpi")

    def claims(self) -> dict[str, bool]:
        hours = round(_BATCH_NODES * _BATCH_TASK_AGE / 3600)
        return {
            "Batch no longer has the job or its pool": not (
                self.lab.batch.jobs or self.lab.batch.pools
            ),
            "`why` names the node that the lab reimaged": (
                f"{self.victim} was reimaged" in self.answer
            ),
            f"it counts the {hours} node-hours that were lost": any(
                f" {count} node-hours lost" in self.answer
                for count in (hours, hours + 1)  # the task runs on during the demo
            ),
        }

    async def keep_causing_faults(self) -> None:
        batch = self.lab.batch
        job = batch.add_job("solver-2", nodes=_BATCH_NODES, spot=True)
        while True:
            await self.wait_between_faults()
            node = random.choice(batch.pool_of(job).nodes)
            await batch.preempt(node)
            await self.wait_between_faults()
            await batch.restore(node)


def _install_job(shared: Path, pace: float) -> None:
    shared.mkdir(parents=True)
    shutil.copyfile(Path(__file__).with_name("train.sh"), shared / "train.sh")
    (shared / "plan").write_text(f"{_STEPS} {pace}\n")
    (shared / "journal").touch()


def _result_in(shared: Path) -> str:
    path = shared / "result"
    return path.read_text().strip() if path.exists() else ""
