"""The real torchrun and the real mpirun lose a machine."""

import importlib.util
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs.processes import is_alive, pids
from tests.support.waiting import until

PROGRAMS = Path(__file__).parent / "programs"
TORCHRUN = (
    "TMPDIR=$HOME OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo"
    " {python} -m torch.distributed.run --nnodes {{size}}"
    " --rdzv-backend c10d --rdzv-endpoint {{head}}:{port} --rdzv-id {{generation}}"
    " --rdzv-conf is_host=$(({{rank}} == 0)) --local-addr 127.0.0.1 {script} {arguments}"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.timeout(600)
async def test_torchrun_loses_its_head_and_ends_as_if_it_had_not(
    lab, fleetwatch, configure, tmp_path
):
    for number in range(4):
        await lab.add(f"n{number}", "ec2")
    calm, stormy = tmp_path / "calm", tmp_path / "stormy"

    def train(folder, wait_at=""):
        folder.mkdir()
        script, arguments = PROGRAMS / "train.py", f"{folder} {wait_at}"
        command = TORCHRUN.format(
            python=sys.executable, port=free_port(), script=script, arguments=arguments
        )
        configure(command, size=3, retries=0)

    def ends(count):
        return len([event for event in fleetwatch.events if event["event"] == "job.ended"]) >= count

    train(stormy, wait_at=10)
    daemon = await fleetwatch.daemon()
    await until(lambda: (stormy / "waiting").exists() or ends(1), within=180)
    lab.capacity = False
    await lab.evict("n0")
    await until(lambda: ends(2), within=180)
    logs = await fleetwatch("job", "logs", "llm")
    assert logs.out.count("resumes at step 10") == 3, logs.out

    await daemon.end(signal.SIGTERM)
    train(calm)
    await fleetwatch.daemon()
    await fleetwatch("job", "start", "llm")
    await until(lambda: ends(3), within=180)

    ended = await fleetwatch.logs("job.ended")
    assert [(event["code"], event["evidence"]["head"]) for event in ended] == [
        ("lost", "n0"),
        ("done", "n3"),
        ("done", "n3"),
    ]
    assert (stormy / "result").read_text() == (calm / "result").read_text()


@pytest.mark.skipif(not (shutil.which("mpirun") and shutil.which("mpicc")), reason="needs Open MPI")
async def test_mpirun_loses_a_node_and_is_relaunched_on_a_spare(
    lab, fleetwatch, configure, tmp_path
):
    for number in range(4):
        await lab.add(f"n{number}", "ec2")
    ring, agent, over = tmp_path / "ring", tmp_path / "agent", tmp_path / "over"
    subprocess.run(["mpicc", PROGRAMS / "ring.c", "-o", ring], check=True)
    # The guests share a host name and a /tmp, so each is given its own place for Open MPI's files.
    agent.write_text(
        f"#!/bin/sh\nhost=$1; shift\nexec ssh -F /dev/null -p {lab.ssh_port} -i {lab.ssh_key} "
        "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR "
        f'{lab.ssh_user}@$host "export TMPDIR=\\$HOME; $*"\n'
    )
    agent.chmod(0o755)
    command = (
        "TMPDIR=$HOME mpirun --allow-run-as-root --hostfile {hostfile} -n {size} --bind-to none"
        f" --mca plm_rsh_agent {agent} --mca plm_rsh_no_tree_spawn 1 --mca oob_tcp_if_include lo"
        " --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo --mca rtc ^hwloc"
        f""" --mca mpi_yield_when_idle 1 sh -c 'cd "$TMPDIR" && exec {ring} {over}'"""
    )
    configure(command, size=3, on="head", hostfile="openmpi", retries=0)
    await fleetwatch.daemon()
    await until(lambda: all(pids(lab, name) for name in ("n0", "n1", "n2")), within=90)
    first = [pid for name in ("n0", "n1", "n2") for pid in pids(lab, name)]

    lab.capacity = False
    await lab.evict("n1")
    await until(lambda: pids(lab, "n3"), within=90)
    assert not any(map(is_alive, first))
    over.touch()
    await fleetwatch.logs("job.done")

    assert (await fleetwatch("job", "logs", "llm")).out.endswith("3 ranks met\n")
    (lost,) = await fleetwatch.logs("job.member_lost")
    assert (lost["machine"], lost["code"]) == ("n1", "evicted")
    why = await fleetwatch("why", "llm")
    assert why.out.splitlines()[1].startswith("n1 was evicted "), why.out
