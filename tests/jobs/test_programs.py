"""The real torchrun and the real mpirun lose a machine, and torchrun hangs."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from fleetwatch.reports.times import seconds_of
from tests.jobs.processes import is_alive, pids
from tests.support.waiting import until

PROGRAMS = Path(__file__).parent / "programs"
STALL_AFTER = 20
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


def quiet_for(fleetwatch):
    """For how long fleetwatch knows that no member has made progress."""
    with closing(sqlite3.connect(next(fleetwatch.folder.rglob("state.db")))) as store:
        (row,) = store.execute("SELECT * FROM papers WHERE folder = 'job'")
    members = json.loads(row[-1])["generation"]["members"]
    return min((member.get("progress") or {}).get("quiet", 0) for member in members)


def undisturbed_weights(ranks):
    """What train.py ends with, worked out in this process."""
    import torch

    weights = torch.zeros(8)
    for step in range(20):
        generators = (torch.Generator().manual_seed(step * 100 + rank) for rank in range(ranks))
        batches = [torch.randn(16, 8, generator=generator) for generator in generators]
        errors = [inputs @ weights - inputs @ torch.arange(8.0) for inputs in batches]
        weights -= 0.02 * sum(x.T @ error / 16 for x, error in zip(batches, errors, strict=True))
    return weights.tolist()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.timeout(600)
async def test_torchrun_is_left_alone_in_a_long_checkpoint_and_relaunched_when_a_rank_freezes(
    lab, fleetwatch, configure, tmp_path
):
    for number in range(3):
        await lab.add(f"n{number}", "ec2")
    folder = tmp_path / "training"
    folder.mkdir()
    command = TORCHRUN.format(
        python=sys.executable,
        port=free_port(),
        # A forked rank does not import PyTorch again, and imports are most of this test's cost.
        script=f"--run-path --start-method fork {PROGRAMS / 'train.py'}",
        arguments=f"{folder} 10",
    )

    def watch(stall_after):
        configure(command, size=2, progress="~/step", stall_after=stall_after, stop_timeout="5s")

    def has_logged(name):
        return any(event["event"] == name for event in fleetwatch.events)

    # The short limit is kept away from PyTorch's start, which can take any time under load.
    watch("10m")
    await fleetwatch("sweep")
    await until((folder / "waiting").exists, within=180)
    watch(f"{STALL_AFTER}s")
    daemon = await fleetwatch.daemon()
    await until(lambda: quiet_for(fleetwatch) >= STALL_AFTER / 4, within=60)

    (frozen,), frozen_at = pids(lab, "n1"), time.time()
    os.kill(frozen, signal.SIGSTOP)
    (folder / "carry-on").touch()  # n0 takes one more step, and then waits for n1
    await until(lambda: has_logged("job.stalled"), within=120)
    (stalled,) = await fleetwatch.logs("job.stalled")
    assert seconds_of(stalled["ts"]) >= frozen_at + STALL_AFTER
    await daemon.end(signal.SIGKILL)
    watch("10m")
    await fleetwatch.daemon()
    await until(lambda: has_logged("job.done"), within=180)

    assert json.loads((folder / "result").read_text()) == pytest.approx(undisturbed_weights(2))
    assert (is_alive(frozen), lab.actions) == (False, [])
    started = await fleetwatch.logs("job.started")
    machines = [[member["machine"] for member in run["evidence"]["members"]] for run in started]
    assert machines == [["n0", "n1"], ["n0", "n2"]]
    why = (await fleetwatch("why", "llm")).out
    assert f"Rank 1, on n1, stopped first: process {frozen} (" in why, why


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
