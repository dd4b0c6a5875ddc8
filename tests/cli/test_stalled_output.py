"""A reader who stops reading holds up no repair, and loses nothing from the event log."""

import asyncio
import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack, suppress

import pytest

from tests.support.waiting import until


@pytest.fixture
def closing():
    with ExitStack() as stack:

        def later(*descriptors):
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            return descriptors

        yield later


def fill(writer):
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n")
    os.set_blocking(writer, True)


def available(reader):
    data = b""
    os.set_blocking(reader, False)
    with suppress(BlockingIOError):
        while chunk := os.read(reader, 1 << 16):
            data += chunk
    return data


async def read_until(reader, words):
    data = bytearray()
    await until(lambda: data.extend(available(reader)) or words in data, within=60)
    return data.decode()


@pytest.fixture
def full_pipe(closing):
    reader, writer = closing(*os.pipe())
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    fill(writer)
    return reader, writer


@pytest.fixture
def paused_terminal(closing):
    master, terminal = closing(*pty.openpty())
    termios.tcflow(terminal, termios.TCOOFF)  # as Ctrl-S does
    return master, terminal


@pytest.fixture
async def start(fleetwatch):
    processes = []

    async def writing_to(descriptor, *arguments):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", *arguments),
            cwd=fleetwatch.folder,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        processes.append(process)
        return process

    yield writing_to
    for process in processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.parametrize("stalled", ["full_pipe", "paused_terminal"])
async def test_a_daemon_repairs_and_ends_while_nobody_reads(
    lab, fleetwatch, start, request, stalled
):
    vm = await lab.add("a", bad=True)
    fleetwatch.configure(lab.config())
    daemon = await start(request.getfixturevalue(stalled)[1], "run")
    await fleetwatch.logs("repair.succeeded")
    assert vm.healthy

    daemon.terminate()
    assert await asyncio.wait_for(daemon.wait(), 4) == 0  # before its deadline ends it


async def test_a_sweep_repairs_meanwhile_and_reports_once_it_is_read(
    lab, fleetwatch, start, full_pipe
):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config())
    sweep = await start(full_pipe[1], "sweep")
    await fleetwatch.logs("repair.succeeded")
    said = await read_until(full_pipe[0], b"Nothing needs attention")
    assert "a is repaired" in said
    assert await sweep.wait() == 0


async def test_an_order_outlasts_a_paused_terminal_and_its_hang_up(
    lab, fleetwatch, start, paused_terminal
):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    lab.timings.stop = 1
    order = await start(paused_terminal[1], "repair", "a")
    await until(lambda: lab.actions)
    order.send_signal(signal.SIGHUP)
    await fleetwatch.logs("order.done")
    assert [call.name for call in lab.actions] == ["deallocate", "start"]
    order.terminate()
    await asyncio.wait_for(order.wait(), 4)


async def test_what_a_stalled_reader_leaves_no_room_for_is_counted_not_kept(full_pipe):
    script = (
        "import sys; from fleetwatch.cli.output import output\n"
        "with output.unblocked():\n"
        "    for _ in range(20_000): output.write('x' * 999 + '\\n', sys.stdout)\n"
        "output.write('the report\\n', sys.stdout)\n"
        "print('queued', file=sys.stderr, flush=True); output.wait_until_written(60)"
    )
    reader, writer = full_pipe
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 1 << 19)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, stdout=writer, stderr=subprocess.PIPE
    )
    await process.stderr.readline()
    *lines, gap, report = (await read_until(reader, b"the report\n")).strip().splitlines()
    await process.wait()
    assert len(lines) < 5000
    assert gap.startswith(f"fleetwatch: {20_000 - len(lines):,} lines were left out")
    assert report == "the report"


@pytest.mark.parametrize("complaint", ["nothing is reading it", "has stopped reading"])
async def test_an_event_log_that_is_a_fifo_gets_every_event_once_it_is_read(
    lab, fleetwatch, closing, complaint
):
    await lab.add("a", bad=True)
    fifo = fleetwatch.folder / "fifo"
    os.mkfifo(fifo)
    if complaint == "has stopped reading":
        fill(*closing(os.open(fifo, os.O_RDWR)))
    fleetwatch.configure(f'event_log = "{fifo}"\n{lab.config()}')
    daemon = await fleetwatch.start("run")
    await daemon.says("a is repaired")
    await daemon.says(complaint)

    (reader,) = closing(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK))
    lines = (await read_until(reader, b"repair.succeeded")).strip().splitlines()
    assert [json.loads(line)["seq"] for line in lines] == list(range(1, len(lines) + 1))
    assert (await daemon.end(signal.SIGTERM)).code == 0
