"""One run of a command, as a file. A lock beside it is held for as long as the command lives."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fleetwatch.model.hooks import HookResult


@dataclass(frozen=True, slots=True)
class Run:
    """A later release may read the file, so add fields with defaults."""

    id: str
    key: str  # in the config: move, reboot or replace
    fleet: str
    machine: str
    machine_id: str
    limit: float
    began: float  # by the time since boot, since no command outlives that
    group: int | None = None  # of its processes
    result: HookResult | None = None
    is_reported: bool = False  # its result has been handed to a fleet

    @property
    def was_cut_short(self) -> bool:
        return self.result is not None and self.result.status is None

    def told(self) -> str:
        assert self.result
        return self.result.told(f"the {self.key} command")

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        fields["result"] = fields["result"] and HookResult(**fields["result"])
        return cls(**{name: fields[name] for name in fields.keys() & cls.__slots__})

    def write(self, path: Path) -> None:
        for folder in (path.parent.parent, path.parent):  # either may have been deleted
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)
