"""What a search of a machine finds: the launches that jobs have left on it."""

from dataclasses import dataclass
from typing import Literal

from fleetwatch.model.hostfile import Format
from fleetwatch.model.placeholders import Placeholders

_HOSTFILE = "fleetwatch-hostfile"


@dataclass(frozen=True, slots=True)
class Terms:
    """A launch keeps these on its machine, for a controller that has lost its state."""

    fleet: str
    command: str
    on: Literal["each", "head"]
    restart: Literal["all", "member"]
    size: int | None
    hostfile: Format


@dataclass(frozen=True, slots=True)
class Sighting:
    """One launch, as its machine tells it."""

    job: str
    generation: int
    token: str
    launch: int
    rank: int
    size: int  # as its command was told
    head: str  # likewise
    boot_id: str  # the machine's, now
    is_live: bool  # it has a process there
    is_runner: bool = True  # False: under on = "head", it only hosts what the head starts
    status: int | None = None
    signalled: bool = False
    age: float = 0
    terms: Terms | None = None  # earlier releases kept none
    script: str = ""  # the command, with its placeholders filled
    hostfile: str = ""  # the path

    @property
    def origin(self) -> tuple[int, str]:
        return self.generation, self.token

    def runs(self, command: str) -> bool:
        """Whether it was launched from this command of a config."""
        if self.terms:
            return self.terms.command == command
        facts = (self.head, self.rank, self.size, self.generation)
        with_path = Placeholders(*facts, _HOSTFILE).expand(command)
        with_variable = Placeholders(*facts).expand(command)
        return self.script in (with_path.replace(_HOSTFILE, self.hostfile), with_variable)
