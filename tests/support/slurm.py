"""Debian's real slurmctld, slurmd and munged, with a node for each of the lab's machines."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.waiting import until

_PATH = f"{os.environ['PATH']}:/usr/sbin"
# Slurm resolves with AI_ADDRCONFIG, which fails on a host that has only 127/8. Nothing dials this
# address, which is reserved for documentation.
_SPARE_ADDRESS = "192.0.2.1/32"

_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=0
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


class Cluster:
    """A node's slurmd ends when its machine goes off, and reports a reboot when it is back."""

    def __init__(self, folder):
        self.folder, self.conf = folder, folder / "slurm.conf"
        self._daemons = {}
        self._following = []

    async def start(self, **machines):
        """Give each node's name and its machine."""
        port, *ports = _free_ports(len(machines) + 1)
        nodes = "\n".join(
            f"NodeName={name} NodeAddr={vm.private_address} Port={node_port} CPUs=1"
            for (name, vm), node_port in zip(machines.items(), ports, strict=True)
        )
        host = socket.gethostname().partition(".")[0]
        self.conf.write_text(_CONF.format(host=host, port=port, folder=self.folder, nodes=nodes))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        files = (
            f"--{option}={self.folder}/munge.{option.removesuffix('-file')}"
            for option in ("socket", "key-file", "pid-file", "seed-file")
        )
        self._spawn("munged", "munged", "--foreground", "--force", *files)
        await until((self.folder / "munge.socket").exists)
        self._spawn("slurmctld", "slurmctld", "-D", "-i")
        await until(lambda: self._is_listening(port), within=60)
        for name, vm in machines.items():
            self._spawn(name, "slurmd", "-D", "-N", name)
            self._following.append(asyncio.create_task(self._follow(name, vm)))
        for name in machines:
            await self.node_becomes(name, "idle")

    async def run(self, *command):
        process = await asyncio.create_subprocess_exec(
            *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=self.folder
        )
        output = (await process.communicate())[0].decode().strip()
        assert process.returncode == 0, output
        return output

    async def node(self, name):
        """Its state and reason, as sinfo gives them."""
        return tuple((await self.run("sinfo", "-h", "-n", name, "-o", "%T|%E")).split("|"))

    async def node_becomes(self, name, state):
        async def has_state():
            return (await self.node(name))[0] == state

        await self._until(has_state)

    async def submit(self, node):
        """Start a job there, which runs until `finish`. Returns its id."""
        script = f"until [ -e {self.folder}/finish-$SLURM_JOB_ID ]; do sleep 0.2; done"
        job = await self.run("sbatch", "--parsable", "-w", node, "--wrap", script)
        await self._until((self.folder / f"slurm-{job}.out").exists)
        return job

    def finish(self, job):
        (self.folder / f"finish-{job}").touch()

    async def job(self, job):
        """Its state, and how often it has been requeued."""
        fields = "State:|,RestartCnt:"
        state, restarts = (await self.run("squeue", "-htall", "-j", job, "-O", fields)).split("|")
        return state, int(restarts)

    def end(self, name):
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    async def close(self):
        for task in self._following:
            task.cancel()
        for output in self.folder.glob("slurm-*.out"):
            self.finish(output.stem.removeprefix("slurm-"))
        for name in list(self._daemons):
            self.end(name)

    async def _follow(self, name, vm):
        while True:
            up_at = vm.ssh_up_at
            await until(lambda at=up_at: not vm.answers_ssh or vm.ssh_up_at != at, within=None)
            self.end(name)
            await until(lambda: vm.answers_ssh, within=None)
            await asyncio.sleep(1)  # as on a real boot, slurmd comes up after sshd
            self._spawn(name, "slurmd", "-D", "-b", "-N", name)

    def _spawn(self, name, program, *arguments):
        with (self.folder / f"{name}.out").open("a") as log:
            command = [shutil.which(program, path=_PATH), *arguments]
            self._daemons[name] = subprocess.Popen(command, stdout=log, stderr=log)

    @staticmethod
    def _is_listening(port):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    @staticmethod
    async def _until(condition):
        async def paced():
            await asyncio.sleep(0.2)  # each look starts a process
            value = condition()
            return await value if asyncio.iscoroutine(value) else value

        await until(paced, within=90)


@asynccontextmanager
async def open_cluster():
    """A cluster that is yet to be started. Slurm's commands find it by SLURM_CONF."""
    if not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "munged")):
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    if os.geteuid() != 0 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs root, and a network with only loopback, as in .ci/run")
    subprocess.run(["ip", "address", "replace", _SPARE_ADDRESS, "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        cluster.folder.chmod(0o755)
        try:
            with patch.dict(os.environ, SLURM_CONF=str(cluster.conf)):
                yield cluster
        finally:
            await cluster.close()


@pytest.fixture
async def slurm(lab):
    async with open_cluster() as cluster:
        yield cluster
