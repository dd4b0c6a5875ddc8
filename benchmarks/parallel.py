"""Whether `exec` on a lab fleet takes as long as its slowest machine.

python -m benchmarks.parallel [MACHINES]
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from fleetwatch.lab import Lab, Timings

COMMANDS = {
    "nothing to do": "true",
    "10 s each": "sleep 10",
    "10 s each, and 20 s on one": "sleep $(( {rank} == 0 ? 20 : 10 ))",
}


async def main(machines: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Lab(Path(folder, "lab"), timings=Timings.quick()) as lab:
            for number in range(machines):
                await lab.add(f"node{number:03}", "ec2", gpus=0)
            Path(folder, "fleetwatch.toml").write_text(lab.config("observe"))
            for title, command in COMMANDS.items():
                began = time.monotonic()
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "fleetwatch", "exec", "train", "--json"),
                    *("--config", "fleetwatch.toml", "--", command),
                    cwd=folder,
                    env=os.environ | lab.environment,
                    stdout=asyncio.subprocess.PIPE,
                )
                printed, _ = await process.communicate()
                took = time.monotonic() - began
                print(f"{title}: {took:.1f} s from start to exit. {json.loads(printed)['summary']}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 125))
