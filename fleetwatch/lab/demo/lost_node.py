"""A job that its head spreads over a host file, as mpirun does, loses another node."""

import shlex
import sys
from pathlib import Path

from fleetwatch.lab.demo.failover import Failover
from fleetwatch.lab.demo.stage import python_environment


class LostNode(Failover):
    answer = ""

    async def play(self) -> None:
        await self.set_up(
            f"An MPI job on a pretend {self.stage.cloud_name}: three machines and a spare.\n"
            "A stand-in for mpirun starts a rank on each line of fleetwatch's host file.\n"
            "The cloud is about to take back one of the nodes.",
            name="solver",
            on="head",
            hostfile="openmpi",
            command="sh shared/mpirun --hostfile {hostfile} sh shared/train.sh",
        )
        self._install_mpirun()
        await self.lose(rank=1)
        await self.stage.command("job", "logs", "solver", "--generation", "1")
        self.answer = await self.stage.command("why", "solver")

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
