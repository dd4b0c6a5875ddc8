import os
from contextlib import suppress
from pathlib import Path


def processes_with(variable):
    """The open files of each live process with NAME=VALUE in its environment, by (name, id)."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if variable.encode() in (folder / "environ").read_bytes().split(b"\0"):
                files = found[(folder / "comm").read_text().strip(), folder.name] = set()
                files.update(Path(os.readlink(link)) for link in (folder / "fd").iterdir())
    return found
