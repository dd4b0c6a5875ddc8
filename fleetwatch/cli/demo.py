"""`fleetwatch demo`: the real daemon, in its own process, through one night in the lab."""

import asyncio
import os
import site
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fleetwatch.cli.process import on_stop_signal, say
from fleetwatch.lab import Lab, Vm
from fleetwatch.lab.vm import CloudName
from fleetwatch.model.exit_code import ExitCode

_MACHINES = 43
_VICTIM = "a10-17"
_TIME_LIMIT = 55
_CLOUD_NAMES = {"azure": "Azure", "ec2": "EC2"}
_STOP_CALLS = {"azure": "deallocate", "ec2": "StopInstances"}


async def night(cloud: CloudName) -> ExitCode:
    with TemporaryDirectory(prefix="fleetwatch-demo-") as folder:
        async with Lab(Path(folder, "lab")) as lab:
            for number in range(1, _MACHINES + 1):
                await lab.add(f"a10-{number:02}", cloud)
            config = Path(folder, "fleetwatch.toml")
            config.write_text(lab.config(mode="repair", interval="5s"))
            say(
                f"A night on a pretend {_CLOUD_NAMES[cloud]}: {_MACHINES} spot machines with one "
                "A10 each.\nThe daemon, the cloud's SDK and SSH are real, and stay on loopback.\n"
            )
            return await _Night(lab, cloud).play(config)


class _Night:
    def __init__(self, lab: Lab, cloud: CloudName) -> None:
        self._lab, self._cloud = lab, cloud
        self._began = time.time()
        self._ssh_on_bad_card: float | None = None
        lab.narrate(self._narrate)

    async def play(self, config: Path) -> ExitCode:
        # The daemon gets the lab's credentials and an empty home: nothing of the user's own.
        inherited = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
        home = {"HOME": str(config.parent), "USER": "demo", "PYTHONUSERBASE": site.getuserbase()}
        daemon = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", "run", "--config", config.name),
            cwd=config.parent,
            env=inherited | home | self._lab.environment,
            stdout=asyncio.subprocess.PIPE,
        )
        assert daemon.stdout
        story = asyncio.create_task(self._story(daemon.stdout))
        on_stop_signal(story.cancel, ExitCode.ATTENTION)
        await asyncio.wait([story], timeout=_TIME_LIMIT)
        story.cancel()
        await asyncio.wait([story])
        with suppress(ProcessLookupError):
            daemon.terminate()
        await daemon.communicate()
        if daemon.returncode:
            say(f"The daemon ended with status {daemon.returncode}.")
            return ExitCode.ATTENTION
        return self._judge()

    async def _story(self, daemon_says: asyncio.StreamReader) -> None:
        if await self._relay(daemon_says, until="First round done"):
            await asyncio.gather(
                self._lab.evict(_VICTIM, onto_bad_card=True),
                self._relay(daemon_says, until=f"{_VICTIM} is repaired"),
            )

    async def _relay(self, daemon_says: asyncio.StreamReader, until: str) -> bool:
        async for line in daemon_says:
            _, _, text = line.decode().strip().partition("  ")
            self._tell("fleetwatch", text.partition(" Events: ")[0])
            if until in text:
                return True
        return False

    def _narrate(self, vm: Vm, news: str) -> None:
        if vm.host.bad and self._ssh_on_bad_card is None and news == "answers SSH":
            self._ssh_on_bad_card = vm.ssh_up_at
        self._tell("the lab", f"{vm.name} {news}.")

    def _tell(self, who: str, what: str) -> None:
        say(f"{time.time() - self._began:5.1f} s  {who:<10}  {what}")

    def _judge(self) -> ExitCode:
        """By the lab's own state, and not by what the daemon says of itself."""
        lab = self._lab
        healthy = sum(vm.healthy for vm in lab.vms.values())
        bystanders = {call.machine for call in lab.actions} - {_VICTIM}
        stops = [call.at for call in lab.actions if call.name == _STOP_CALLS[self._cloud]]
        say(f"\nThe lab's own count: {healthy} of {_MACHINES} machines run on a good card.")
        say(f"Of the other {_MACHINES - 1}, fleetwatch touched {len(bystanders)}.")
        if stops and self._ssh_on_bad_card:
            say(
                f"From SSH answering on the bad card to the {_STOP_CALLS[self._cloud]} call: "
                f"{stops[0] - self._ssh_on_bad_card:.1f} s."
            )
        if healthy == _MACHINES and not bystanders and len(stops) == 1:
            say("The fleet is healed. To break one yourself, try `fleetwatch lab`.")
            return ExitCode.OK
        say("The night did not end with the fleet healed.")
        return ExitCode.ATTENTION
