"""The demo's stand-in for mpirun, a program that runs on a lab guest.

Like the real one, it starts a rank on each listed host by SSH, and gives up if it loses any.
"""

import argparse
import asyncio
import os
import shlex
import sys
from pathlib import Path

import asyncssh


async def _run_rank(options: argparse.Namespace, host: str, rank: int, size: int) -> None:
    mark = f"FLEETWATCH_RUN={os.environ['FLEETWATCH_RUN']}"  # Open MPI also passes this on
    place = (str(rank), str(size), os.environ["FLEETWATCH_GENERATION"])
    try:
        async with asyncssh.connect(
            host,
            options.port,
            username=options.user,
            client_keys=[options.key],
            known_hosts=None,  # the lab's guests, on loopback
            agent_path=None,
            config=None,
        ) as connection:
            process = await connection.create_process(
                shlex.join(["env", mark, *options.program, *place])
            )
            async for line in process.stdout:
                print(line, end="", flush=True)
            if (await process.wait()).returncode == 0:
                return
    except (OSError, asyncssh.Error):
        pass
    print(f"mpirun: lost rank {rank} on {host}; giving up", file=sys.stderr, flush=True)
    os._exit(1)


async def _main() -> None:
    parser = argparse.ArgumentParser()
    for flag, kind in (("--hostfile", Path), ("--port", int), ("--user", str), ("--key", str)):
        parser.add_argument(flag, type=kind, required=True)
    parser.add_argument("program", nargs="+")
    options = parser.parse_args()
    hosts = [line.split()[0] for line in options.hostfile.read_text().splitlines()]
    await asyncio.gather(
        *(_run_rank(options, host, rank, len(hosts)) for rank, host in enumerate(hosts))
    )


if __name__ == "__main__":
    asyncio.run(_main())
