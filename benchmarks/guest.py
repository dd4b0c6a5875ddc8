"""What being watched costs a guest: the CPU of its sshd and of all that runs under it.

python -m benchmarks.guest [--hosts 5] [--seconds 30]
"""

import argparse
import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.figures import cpu_seconds, row, spread
from benchmarks.hosts import open_rack

TARGET = 0.5
FLEETS = {"default settings": {}, "with a job log": {"logs": ["~/*.log"]}}


def family_cpu(pid):
    """A process's own, that of the children that it has reaped, and that of those that live."""
    with suppress(OSError):  # it has just ended
        reaped = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = cpu_seconds(pid) + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")
        return own + sum(family_cpu(int(child)) for child in children)
    return 0


async def measure(size, seconds):
    """Percent of one core, on each host of each fleet."""
    async with open_rack(size * len(FLEETS)) as rack:
        fleets = {name: rack.hosts[n :: len(FLEETS)] for n, name in enumerate(FLEETS)}
        for host in rack.hosts:
            (host.home / "worker.log").touch()
        await rack.watch(*((fleets[name], keys) for name, keys in FLEETS.items()))
        began = time.monotonic()
        before = {host.address: (family_cpu(host.sshd.pid), host.probes) for host in rack.hosts}
        await asyncio.sleep(seconds)

        def percent(host):
            cpu, probes = before[host.address]
            if host.probes == probes:
                raise SystemExit(f"FAILED: {host.address} was not probed in {seconds} s")
            return 100 * (family_cpu(host.sshd.pid) - cpu) / (time.monotonic() - began)

        return {name: [percent(host) for host in hosts] for name, hosts in fleets.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=5, help="for each row")
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    for name, shares in asyncio.run(measure(options.hosts, options.seconds)).items():
        target = f"under {TARGET}% of a core"
        print(row(f"Cost on the guest, {name}", spread(shares, "%"), target, max(shares) < TARGET))


if __name__ == "__main__":
    main()
