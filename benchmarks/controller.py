"""The whole daemon's CPU for each warm probe, beside a bare asyncssh loop's for the same script.

python -m benchmarks.controller [--hosts 120]

The two run at once and at the default interval, each on hosts of its own.
"""

import argparse
import asyncio
import multiprocessing
from itertools import pairwise

from benchmarks.figures import cpu_seconds, row, spread, until
from benchmarks.hosts import Probe, open_rack
from fleetwatch.ssh import asyncssh

TARGET = 2
INTERVAL = 30
SETTLING = 3
WINDOWS = 4  # over two intervals, which is one heartbeat of each tripwire


async def bare_loop(addresses, login):
    probe = Probe()
    script = probe.script.encode()

    async def poll(number, address):
        connection = await asyncssh.connect(address, **login)
        first = await connection.run("sh -s", input=script, encoding=None)
        assert probe.is_answered_by(first.stdout.decode())
        await asyncio.sleep(number / len(addresses) * INTERVAL)
        while True:
            await connection.run("sh -s", input=script, encoding=None, check=True)
            await asyncio.sleep(INTERVAL)

    await asyncio.gather(*(poll(*numbered) for numbered in enumerate(addresses)))


def run_bare_loop(*arguments):
    asyncio.run(bare_loop(*arguments))


def milliseconds(before, after):
    return 1000 * (after[0] - before[0]) / (after[1] - before[1])


async def measure(size):
    """For the daemon and the loop: the CPU and the probes so far, at the edge of each window."""
    async with open_rack(2 * size) as rack:
        ours, theirs = rack.hosts[:size], rack.hosts[size:]
        login = {"port": rack.port, "username": rack.user, "client_keys": [str(rack.key)]}
        login |= {"known_hosts": None, "agent_path": None, "config": None}
        bare = multiprocessing.get_context("spawn").Process(
            target=run_bare_loop, args=([host.address for host in theirs], login), daemon=True
        )
        await rack.watch((ours, {}))
        bare.start()
        try:
            await until(lambda: all(host.probes for host in theirs), "the loop's first round")
            readings = {rack.rig.daemon.pid: [], bare.pid: []}
            for pause in (SETTLING, *[2 * INTERVAL / WINDOWS] * WINDOWS):
                await asyncio.sleep(pause)
                for (pid, taken), hosts in zip(readings.items(), (ours, theirs), strict=True):
                    taken.append((cpu_seconds(pid), sum(host.probes for host in hosts)))
            return readings.values()
        finally:
            bare.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=120, help="for each of the two")
    ours, theirs = asyncio.run(measure(parser.parse_args().hosts))
    daemon, bare = (milliseconds(readings[0], readings[-1]) for readings in (ours, theirs))
    ratios = [
        milliseconds(*one) / milliseconds(*other)
        for one, other in zip(pairwise(ours), pairwise(theirs), strict=True)
    ]
    result = (
        f"{daemon / bare:.2f} times: {daemon:.2f} ms against {bare:.2f} ms; "
        f"by quarter, {spread(ratios)}"
    )
    target = f"within {TARGET} times bare asyncssh"
    print(row("Daemon's CPU for a warm probe", result, target, daemon <= TARGET * bare))


if __name__ == "__main__":
    main()
