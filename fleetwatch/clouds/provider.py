"""`Provider`: all that differs from one cloud to the next, and the parts that it is made of.

Every command loads every provider, so a provider's module imports its SDK only inside methods.
"""

from __future__ import annotations

import glob
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.drill import DrillCheck
from fleetwatch.model.machine import Action, Machine
from fleetwatch.util.text import decode

if TYPE_CHECKING:
    from fleetwatch.shell.runner import CommandRunner

FleetT = TypeVar("FleetT", bound=Fleet)
FleetKeys = dict[str, Any]  # the keys and values of a [[fleet]] table
AskUser = Callable[[str], str | None]  # puts a question to the user; None if it gets no answer

_Tag = tuple[str, str]

# Tag keys that are likely to identify a fleet, and keys that never do.
_GROUPING_KEY = re.compile(r"role|fleet|cluster|pool|project|app|service|stack-name", re.IGNORECASE)
_USELESS_KEY = re.compile(r"Name|fleetwatch|aws:(?!cloudformation:stack-name|ec2:fleet-id).*")

NO_CONSOLE = "the serial console of a boot that offers no SSH goes unread"  # without that right

MachinesByAction = Mapping[Action, Sequence[Machine]]  # the machines that each action applies to


class Provider(ABC, Generic[FleetT]):
    """One kind of cloud. Watching and repairing need only a name, a fleet class and `connect`.

    The rest is for `init`, `doctor` and `drill`, which report any part that a provider leaves out.
    """

    name: str  # a fleet's `cloud`
    title: str  # the cloud's name as written in messages
    # The fleet's config keys, and all that policy knows of the cloud: lags, sizes, launch choices.
    fleet_class: type[FleetT]
    discovery: Discovery | None = None
    extra: SdkExtra | None = None
    variables: tuple[str, ...] = ()  # environment variables that the SDK reads, except credentials
    variable_prefixes: tuple[str, ...] = ()  # `service install` keeps the variables that begin so
    # For hints: the config that lets a fleet get new machines.
    replacement_keys = "a size and a replace command"
    # The keys in the cloud's answers whose values are its own words, and say nothing of an account.
    # `drill --record` replaces the text of every other key.
    public_keys: frozenset[str] = frozenset()

    @abstractmethod
    def connect(self, fleet: FleetT, runner: CommandRunner | None = None) -> Cloud:
        """A client for the fleet's account. Nothing is sent, and nothing fails, until it is used.

        `runner` is for a provider that acts by running the user's commands.
        """

    async def list_once(self, fleet: FleetT) -> Sequence[Machine]:
        """List the fleet's machines with a temporary client. Raises CloudError."""
        cloud = self.connect(fleet)
        try:
            listing = (await cloud.list([fleet]))[fleet.name]
        finally:
            await cloud.close()
        if isinstance(listing, CloudFailure):
            raise CloudError(listing)
        return listing

    def credential_source(self, fleet: FleetT) -> CredentialSource | None:
        """Where the SDK will find credentials, judged from variables and files. Sends nothing."""
        return None

    async def credential_used(self, fleet: FleetT) -> str | None:
        """Where the credentials do come from, as written in messages. May raise CloudError."""
        source = self.credential_source(fleet)
        return source.name if source else None

    async def rights(
        self, fleet: FleetT, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        """Test the rights needed to watch and to act. Changes nothing. Raises CloudError."""
        return [
            Right("any permission", None, f"fleetwatch cannot test permissions on {self.title}")
        ]

    async def move_cost(self, fleet: FleetT, machines: Sequence[Machine]) -> str | None:
        """What a move does to these machines, as the rest of the sentence "A move ..."."""
        return None

    def why_not_evict(self, machine: Machine) -> str:
        """Why `drill --evict` is refused, or "". A cloud that allows it is `SupportsEviction`."""
        return f"fleetwatch cannot ask for an eviction on {self.title}"

    def drill_watcher(self, fleet: FleetT, machine: Machine, *, evicts: bool) -> DrillWatcher:
        """What tests this cloud's own assumptions during a drill. Sends nothing until used."""
        return DrillWatcher()

    def hint_to_allow_move(self, fleet: FleetT, machine: Machine) -> str:
        """What to change so that this machine can be moved, if anything would help."""
        if not machine.can_at_a_loss:
            return ""
        needs = [] if fleet.allow_replace else ["allow_replace = true"]
        has_successor = machine.owner or fleet.fills_vacancies
        if machine.can_at_a_loss == {Action.REPLACE} and not has_successor:
            needs.append(self.replacement_keys)
        return f"if its OS disk may be lost, set {', with '.join(needs)}"


class DrillWatcher:
    """Reads a cloud while a drill runs, to test what the provider assumes of it. It never acts.

    This one has no assumptions to test. No method raises: a failed read becomes a failed check.
    """

    def reads(self) -> Sequence[Callable[[], Awaitable[None]]]:
        """Each is made once before the machine is touched, and then every few seconds."""
        return ()

    def awaited(self) -> str:
        """What the cloud has yet to show of the drill's calls, such as "the audit log", or ""."""
        return ""

    def checks(self) -> list[DrillCheck]:
        return []

    async def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class Right:
    """One permission that a fleet needs, and whether its credentials have it."""

    name: str
    granted: bool | None  # None: it cannot be known without acting
    detail: str = ""  # where it is missing, or why it is not known
    hint: str = ""
    otherwise: str = ""  # for an optional right: what is lost without it


@dataclass(frozen=True, slots=True)
class SdkExtra:
    """An SDK that is installed only by `pip install 'fleetwatch[NAME]'`."""

    name: str
    package: str
    module: str


@dataclass(frozen=True, slots=True)
class CredentialSource:
    """Where an SDK will find credentials, judged by variables and files alone."""

    name: str  # as written in messages: "the AZURE_* variables"
    variable: str | None = None  # the variable a service needs; None if from a user's files
    expires: bool = False


def first_set_variable(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name)), None)


def text_if_readable(file: str) -> str:
    with suppress(OSError):
        return decode(Path(os.path.expanduser(file)).read_bytes())
    return ""


class Discovery(ABC):
    """A provider's part in `init`: where to look, and how to group what it finds. It only reads."""

    options: tuple[InitOption, ...] = ()
    login_commands: tuple[str, ...] = ()  # suggested to someone who is signed in nowhere
    first_keys: tuple[str, ...] = ()  # written straight after `cloud`
    selector_keys: tuple[str, ...] = ("names", "tags", "all")  # shown with each proposal
    suggests_all = False  # if False, only groups with spot or GPU machines are preselected

    def is_signed_in(self) -> bool:
        """Checks only variables and files, since an SDK would wait for a metadata service."""
        return False

    @abstractmethod
    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        """The places to search, given the user's options. Raises CloudError or OptionError."""

    @abstractmethod
    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        """Every machine in the place that these keys describe. Raises CloudError."""

    async def read(self, place: Place, *, is_only_place: bool) -> list[Place]:
        """The place with its machines, or with the reason that it could not be read."""
        try:
            return [replace(place, found=await self.find(place.keys))]
        except CloudError as error:
            return [replace(place, problem=error.failure.message)]

    @abstractmethod
    def groups(self, place: Place) -> Iterable[MachineGroup]:
        """Sort a place's machines into fleets. See `split_by` and `selectors_for`."""


@dataclass(frozen=True, slots=True)
class InitOption:
    """A command-line option of `init` that sets one of the fleet's keys."""

    flag: str
    key: str
    metavar: str
    help: str
    repeats: bool = False
    is_required: bool = False
    is_shared: bool = False  # several providers accept it, so it does not imply a cloud
    picks_place: bool = False  # suggested as a way to look elsewhere if no machine is found


class OptionError(Exception):
    """An option of `init` names something that the account lacks. The message ends in a hint."""


@dataclass(frozen=True, slots=True)
class Place:
    """One area that `init` searches: a subscription, a region or a host list."""

    title: str
    keys: FleetKeys  # the config keys shared by every fleet proposed for this place
    found: Sequence[DiscoveredMachine] = ()
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class DiscoveredMachine:
    """A machine that discovery found, with what helps to write its fleet."""

    machine: Machine
    group: str = ""  # its scale set or Auto Scaling group
    user: str | None = None  # its SSH user, if the cloud's data suggests one


@dataclass(frozen=True, slots=True)
class MachineGroup:
    """A proposed fleet. It gets the first selector that matches exactly these machines."""

    name: str
    found: Sequence[DiscoveredMachine]
    selectors: Iterable[FleetKeys] = ({},)  # by default, the place's keys alone


def trial_fleet(fleet_class: type[FleetT], keys: FleetKeys) -> FleetT:
    """A temporary fleet to search with. `init` reports a ValidationError against the bad option."""
    return fleet_class.model_validate({"name": "init", **keys})


def split_by(
    found: Iterable[DiscoveredMachine], key: Callable[[DiscoveredMachine], Hashable]
) -> list[list[DiscoveredMachine]]:
    """Group machines by a key, keeping their order."""
    parts: dict[Hashable, list[DiscoveredMachine]] = {}
    for member in found:
        parts.setdefault(key(member), []).append(member)
    return list(parts.values())


def shared_tags(found: Sequence[DiscoveredMachine]) -> list[tuple[_Tag, list[DiscoveredMachine]]]:
    """Tags that could select a fleet, the best first, each with the machines that have it.

    A tag that workers share with other machines, such as env=prod on a database, is left out.
    """
    holders: dict[_Tag, list[DiscoveredMachine]] = {}
    for member in found:
        for tag in member.machine.tags.items():
            holders.setdefault(tag, []).append(member)
    usable = [
        (key, value)
        for (key, value), members in holders.items()
        if not _USELESS_KEY.fullmatch(key)
        and (len(members) > 1 or _GROUPING_KEY.search(key))
        and len({is_worker(member.machine) for member in members}) == 1
    ]
    usable.sort(key=lambda tag: (not _GROUPING_KEY.search(tag[0]), -len(holders[tag]), tag))
    return [(tag, holders[tag]) for tag in usable]


def selectors_for(members: Sequence[DiscoveredMachine]) -> Iterator[FleetKeys]:
    """Selectors that match all these machines. Those that could match new machines come first."""
    stems = sorted({name_stem(member.machine) for member in members})
    if all(stems) and len(stems) < len(members):
        yield {"names": [f"{glob.escape(stem)}*" for stem in stems]}
    for (key, value), holders in shared_tags(members):
        if len(holders) == len(members):
            yield {"tags": {key: value}}
    yield by_exact_names(members)


def by_exact_names(members: Sequence[DiscoveredMachine]) -> FleetKeys:
    return {"names": sorted({glob.escape(member.machine.name) for member in members})}


def name_stem(machine: Machine) -> str:
    """The machine's name without its trailing number, or "" if its name is only its id."""
    return "" if machine.name == machine.id else machine.name.rstrip("0123456789")


def is_worker(machine: Machine) -> bool:
    return machine.spot or machine.has_gpu
