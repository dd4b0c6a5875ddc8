"""What `init` asks of a provider: where to look, what is there, and how it falls into fleets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Machine

FleetT = TypeVar("FleetT", bound=Fleet)
Keys = dict[str, Any]  # of a [[fleet]] table
Ask = Callable[[str], str | None]  # puts a question to the user; None if it gets no answer


class OptionError(Exception):
    """An option of `init` names what the account lacks. The message ends in a hint."""


@dataclass(frozen=True, slots=True)
class InitOption:
    """A command-line option of `init` that sets one of the fleet's keys."""

    flag: str
    key: str
    metavar: str
    help: str
    repeats: bool = False
    is_required: bool = False
    is_shared: bool = False  # other providers take it too, so it does not say which is meant
    picks_place: bool = False  # it is suggested when no machine is found


@dataclass(frozen=True, slots=True)
class Found:
    """A machine that discovery found, with what helps to write its fleet."""

    machine: Machine
    group: str = ""  # its scale set or Auto Scaling group
    user: str | None = None  # its SSH user, as far as the cloud tells


@dataclass(frozen=True, slots=True)
class Place:
    """A part of an account that no fleet reaches beyond: a subscription, a region, a host list."""

    title: str
    keys: Keys  # that every fleet in it begins with
    found: Sequence[Found] = ()
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Group:
    """Machines that would make one fleet. It gets the first selector that takes just these."""

    name: str
    found: Sequence[Found]
    selectors: Iterable[Keys] = ({},)  # by default, the place's keys alone


def trial_fleet(fleet_class: type[FleetT], keys: Keys) -> FleetT:
    """A fleet to look with. `init` reports a ValidationError against the option at fault."""
    return fleet_class.model_validate({"name": "init", **keys})


class Discovery(ABC):
    """A provider's part in `init`. It only ever reads."""

    options: tuple[InitOption, ...] = ()
    login_commands: tuple[str, ...] = ()  # suggested to someone who is signed in nowhere
    first_keys: tuple[str, ...] = ()  # written straight after `cloud`
    selector_keys: tuple[str, ...] = ("names", "tags", "all")  # shown with each proposal
    suggests_all = False  # else only groups with spot or GPU machines are taken by default

    def is_signed_in(self) -> bool:
        """Judged by variables and files, since an SDK would wait for a metadata service."""
        return False

    @abstractmethod
    async def places(self, keys: Keys, ask: Ask) -> list[Place]:
        """Where to look, given the keys that were typed. Raises CloudError or OptionError."""

    @abstractmethod
    async def find(self, keys: Keys) -> list[Found]:
        """Every machine that a place's keys allow. Raises CloudError."""

    async def read(self, place: Place, *, is_only_place: bool) -> list[Place]:
        """The place with its machines, or with the reason that it could not be read."""
        try:
            return [replace(place, found=await self.find(place.keys))]
        except CloudError as error:
            return [replace(place, problem=error.failure.message)]

    @abstractmethod
    def groups(self, place: Place) -> Iterable[Group]:
        """Sort a place's machines into fleets. grouping.py has ways to."""
