"""`fleetwatch lab`: a lab left running for a person, with a config and an environment for it.

Other terminals send orders over a Unix socket: one line of JSON for a request, and one for a reply.
"""

import asyncio
import difflib
import json
import os
import resource
import shlex
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from fleetwatch.config.lab_choices import LabClouds
from fleetwatch.lab.base import private_folder
from fleetwatch.lab.lab import Lab
from fleetwatch.lab.model import CloudName, LabError, Power, Vm
from fleetwatch.lab.util import Tasks

_ANSWER_SECONDS = 60
_LONGEST_ANSWER = 2**20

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
                inits="\n".join(
                    _init_command(lab, cloud, is_alone=len(clouds) == 1) for cloud in clouds
                ),
                first=names[0],
                last=names[-1],
            )
        )
        lab.narrate(lambda vm, news: say(f"{time.strftime('%H:%M:%S')}  {vm.name} {news}"))
        await ended.wait()


@asynccontextmanager
async def take_orders(lab: Lab) -> AsyncIterator[None]:
    """Carry out what `give_order` sends, for as long as the context lasts."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                reply = {"done": await _carry_out(lab, json.loads(await reader.readline()))}
            except (LabError, ValueError) as error:
                reply = {"refused": str(error)}
            writer.write(json.dumps(reply).encode() + b"\n")
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(answer(reader, writer))

    tasks = Tasks()
    with _socket_path(lab.folder) as path:
        server = await asyncio.start_unix_server(accept, path)
        try:
            yield
        finally:
            server.close()
            await tasks.close()
            with suppress(FileNotFoundError):
                os.unlink(path)


async def give_order(folder: Path, *words: str) -> str:
    """Send an order to the lab that runs in this folder, and return its answer."""
    try:
        with _socket_path(folder) as path:
            reader, writer = await asyncio.open_unix_connection(path, limit=_LONGEST_ANSWER)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise LabError(
            f"no lab is running in {folder}; start one with `fleetwatch lab`, "
            "or name its folder with --dir"
        ) from None
    try:
        writer.write(json.dumps(words).encode() + b"\n")
        reply = json.loads(await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS))
    except (OSError, ValueError):
        raise LabError(f"the lab in {folder} did not answer; look at its terminal") from None
    finally:
        writer.close()
    if "refused" in reply:
        raise LabError(reply["refused"])
    return str(reply["done"])


@contextmanager
def _socket_path(folder: Path) -> Iterator[str]:
    """A socket's path is limited to 107 bytes, so reach it through its folder's descriptor."""
    descriptor = os.open(private_folder(folder), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/control"
    finally:
        os.close(descriptor)


async def _carry_out(lab: Lab, words: list[str]) -> str:
    match words:
        case ["list"]:
            return _table(lab)
        case ["capacity", state]:
            lab.capacity = state == "on"
            return "Machines can start again." if lab.capacity else "No machine can start now."
        case [_, name] if name not in lab.vms:
            guesses = difflib.get_close_matches(name, lab.vms, n=1)
            hint = f"did you mean {guesses[0]}?" if guesses else "`fleetwatch lab list` shows them"
            raise LabError(f"there is no machine named {name}; {hint}")
        case ["evict", name]:
            await lab.evict(name)
            return f"{name} was evicted."
        case ["evict-onto-bad-card", name]:
            await lab.evict(name, onto_bad_card=True)
            return f"{name} was evicted, and will come back on a bad card."
        case ["break", name]:
            lab.break_gpu(name)
            return f"{name} now has uncorrectable ECC errors."
        case ["stop", name]:
            await lab.stop(name)
            return f"{name} was stopped by a person."
        case ["start", name]:
            await lab.start(name)
            if lab.vms[name].power is not Power.RUNNING:
                raise LabError(f"{name} did not start; try `fleetwatch lab capacity on`")
            return f"{name} was started by a person."
    raise LabError("the running lab does not know this command; start it again")


def _table(lab: Lab) -> str:
    rows = [("NAME", "CLOUD", "POWER", "SSH", "CARD", "ADDRESS"), *map(_row, lab.vms.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(vm: Vm) -> tuple[str, ...]:
    card = "bad" if vm.host.bad else "good"
    ssh = "up" if vm.answers_ssh else "down"
    return vm.name, vm.cloud, vm.power, ssh, card if vm.allocated else "-", vm.private_address


def _init_command(lab: Lab, cloud: CloudName, *, is_alone: bool) -> str:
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
