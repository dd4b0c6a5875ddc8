"""Orders to a running lab from another terminal: a line of JSON each way, on a Unix socket."""

import asyncio
import difflib
import json
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from fleetwatch.lab.errors import LabError
from fleetwatch.lab.lab import Lab
from fleetwatch.lab.site import private_folder
from fleetwatch.lab.tasks import Tasks
from fleetwatch.lab.vm import Power, Vm

_ANSWER_SECONDS = 60
_LONGEST_ANSWER = 2**20


@asynccontextmanager
async def take_orders(lab: Lab) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                reply = {"done": await _obey(lab, json.loads(await reader.readline()))}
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
    """A socket's path may have only 107 bytes, so reach it through its open folder."""
    descriptor = os.open(private_folder(folder), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/control"
    finally:
        os.close(descriptor)


async def _obey(lab: Lab, words: list[str]) -> str:
    match words:
        case ["list"]:
            return _table(lab)
        case ["capacity", state]:
            lab.capacity = state == "on"
            return "Machines can start again." if lab.capacity else "No machine can start now."
        case [_, name] if name not in lab.vms:
            guesses = difflib.get_close_matches(name, lab.vms, n=1)
            cure = f"did you mean {guesses[0]}?" if guesses else "`fleetwatch lab list` shows them"
            raise LabError(f"there is no machine named {name}; {cure}")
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
    raise LabError("the running lab does not know this order; start it again")


def _table(lab: Lab) -> str:
    rows = [("NAME", "CLOUD", "POWER", "SSH", "CARD", "ADDRESS"), *map(_row, lab.vms.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(vm: Vm) -> tuple[str, ...]:
    card = "-" if not vm.allocated else "bad" if vm.host.bad else "good"
    ssh = "up" if vm.answers_ssh else "down"
    return vm.name, vm.cloud, vm.power, ssh, card, vm.private_address
