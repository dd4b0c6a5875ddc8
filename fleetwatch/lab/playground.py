"""The lab left running for a person, with a config and an environment written out for it."""

import asyncio
import resource
import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path

from fleetwatch.config.lab_choices import LabClouds
from fleetwatch.lab.control import take_orders
from fleetwatch.lab.errors import LabError
from fleetwatch.lab.lab import Lab
from fleetwatch.lab.vm import CloudName

_SIGNATURE = "# Written by `fleetwatch lab`, and again each time that it starts.\n"
_NAME_PREFIXES: dict[CloudName, str] = {"azure": "a10", "ec2": "g5"}

_NEXT_STEPS = """\
The lab is running. This is {config}:

{toml}
Watch it from a second terminal:

  . {env}
  fleetwatch run --config {config}

Or there, begin as you would with a real account:

  . {env}
{inits}

Make trouble from a third:

  fleetwatch lab evict {first} --onto-bad-card --dir {folder}
  fleetwatch lab break {last} --dir {folder}
  fleetwatch lab list --dir {folder}

Ctrl-C ends the lab.
"""


async def run_playground(
    folder: Path, chosen: LabClouds, machines: int, say: Callable[[str], None]
) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP."""
    ended = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    _allow_many_sockets()
    config_file, env_file = folder / "fleetwatch.toml", folder / "env"
    for path in (config_file, env_file):
        _require_ours(path)

    clouds = [cloud for cloud in _NAME_PREFIXES if chosen in (cloud, LabClouds.BOTH)]
    async with Lab(folder) as lab, take_orders(lab):
        for cloud in clouds:
            for index in range(1, machines + 1):
                await lab.add(f"{_NAME_PREFIXES[cloud]}-{index:02}", cloud)
        config = lab.config(interval="2s")
        exports = [f"export {key}={shlex.quote(value)}\n" for key, value in lab.environment.items()]
        config_file.write_text(_SIGNATURE + config, encoding="utf-8")
        env_file.write_text(_SIGNATURE + "".join(exports), encoding="utf-8")

        names = list(lab.vms)
        say(
            _NEXT_STEPS.format(
                toml=config,
                config=_quoted(config_file),
                env=_quoted(env_file),
                folder=_quoted(folder),
                inits="\n".join(_init(lab, cloud, is_alone=len(clouds) == 1) for cloud in clouds),
                first=names[0],
                last=names[-1],
            )
        )
        lab.narrate(lambda vm, news: say(f"{time.strftime('%H:%M:%S')}  {vm.name} {news}"))
        await ended.wait()


def _init(lab: Lab, cloud: CloudName, *, is_alone: bool) -> str:
    account = f"--region {lab.region} --user {lab.ssh_user}"
    if cloud == "azure":
        account = f"--endpoint-url {lab.azure_url} --ca-file {_quoted(lab.ca_file)}"
    ssh = f"--key {_quoted(lab.ssh_key)} --port {lab.ssh_port}"
    output = "" if is_alone else f" --output {cloud}.toml"
    return f"  fleetwatch init --cloud {cloud} {account} {ssh}{output}"


def _allow_many_sockets() -> None:
    """Each machine listens on two addresses, and a shell's usual limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))


def _require_ours(path: Path) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_SIGNATURE.encode())):
        raise LabError(
            f"{path} is in the way, and the lab did not write it; "
            "move it, or choose another folder with --dir"
        )


def _quoted(path: Path) -> str:
    return shlex.quote(str(path.absolute()))
