"""`init`: from a cloud account to a config.

`draft_config` reads the accounts, proposes fleets, asks which to watch and how to log in, and
makes the config's text. What differs by cloud is in each provider's `Discovery`.
"""

import asyncio
import ipaddress
import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from fleetwatch import clouds
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.provider import (
    AskUser,
    DiscoveredMachine,
    Discovery,
    FleetKeys,
    MachineGroup,
    Place,
    is_worker,
)
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.names import describe_machines
from fleetwatch.services import Unreachable, UsageError, init_options
from fleetwatch.services.init_options import blaming_options, discoveries, fleet_class_of, fleet_of
from fleetwatch.services.wording import count_machines
from fleetwatch.util.shipped import shipped
from fleetwatch.util.text import did_you_mean, plain

_PLACES_AT_ONCE = 4

_HEADER = f"""\
# Written by `fleetwatch init`. After a change, `fleetwatch doctor` tests it.
# Every key is explained in {shipped("config.example.toml")}
"""
_SSH_HINTS = {
    "user": '# user = "ubuntu"  # default: as ~/.ssh/config says',
    "key": '# key = "~/.ssh/id_ed25519"  # default: the agent and ~/.ssh/config',
}
_MODE = 'mode = "observe"  # changes nothing; the next steps are "restart", "ask", "repair"'
_HOOKS = """\
# drain = "sudo -n systemctl stop worker"  # on the machine, before a repair
# ready = "sudo -n systemctl start worker"  # and once it is well again"""

_T = TypeVar("_T")


class Dialogue(Protocol):
    """The person who runs `init`."""

    def tell(self, text: str, lead: str = "") -> None:
        """Show a paragraph, with `lead` in its margin."""

    def ask(self, question: str, default: str, read: Callable[[str], _T]) -> _T:
        """`read` parses the answer ("" means the default), and raises UsageError to ask again."""


@dataclass(frozen=True, slots=True)
class InitRequest:
    """What was typed. A key is None where its option was not given."""

    cloud: str | None
    fleet_keys: Mapping[str, Any]
    ssh_keys: Mapping[str, Any]
    pick: Sequence[str]


@dataclass(frozen=True, slots=True)
class Proposal:
    """A fleet that could be written, and the machines that it would select."""

    name: str
    place: str
    keys: FleetKeys
    found: Sequence[DiscoveredMachine]

    @property
    def discovery(self) -> Discovery:
        return discoveries()[self.keys["cloud"]]

    @property
    def machines(self) -> list[Machine]:
        return [found.machine for found in self.found]

    @property
    def selector(self) -> FleetKeys:
        return {key: self.keys[key] for key in self.discovery.selector_keys if key in self.keys}

    @property
    def user(self) -> str | None:
        users = Counter(found.user for found in self.found if found.user)
        return users.most_common(1)[0][0] if users else None

    @property
    def uses_ssh(self) -> bool:
        return not fleet_class_of(self.keys).by_api_alone

    @property
    def is_suggested(self) -> bool:
        """Whether this proposal is picked by default.

        Workers do not count if a service such as AKS manages them and lets nobody else act.
        """
        return self.discovery.suggests_all or any(
            is_worker(machine) and (machine.can or not machine.owner) for machine in self.machines
        )


@dataclass(frozen=True, slots=True)
class ConfigDraft:
    """A config that is ready to be written."""

    text: str
    fleets: Sequence[str]
    proposals_left_out: int
    is_complete: bool  # every place could be read


async def draft_config(request: InitRequest, dialogue: Dialogue) -> ConfigDraft:
    ssh_keys = init_options.checked_ssh_keys(request.ssh_keys)
    accounts = init_options.accounts_to_read(request.cloud, request.fleet_keys)
    proposals, is_complete = await _find_proposals(accounts, dialogue)
    _show_proposals(proposals, dialogue)
    chosen = _pick_proposals(request.pick, proposals)
    if not request.pick and len(proposals) > 1:
        default = " ".join(str(proposals.index(proposal) + 1) for proposal in chosen)
        chosen = dialogue.ask(
            "Watch which?", default, lambda words: _pick_proposals([words], proposals)
        )
    if any(proposal.uses_ssh for proposal in chosen):
        ssh_keys |= _ask_for_ssh(chosen, ssh_keys, dialogue)
    fleets = [(proposal, _guess_ssh_keys(proposal, ssh_keys)) for proposal in chosen]
    names = [proposal.name for proposal in chosen]
    return ConfigDraft(config_text(fleets), names, len(proposals) - len(chosen), is_complete)


async def _find_proposals(
    accounts: Sequence[FleetKeys], dialogue: Dialogue
) -> tuple[list[Proposal], bool]:
    """Returns the proposals, and whether every place could be read."""
    dialogue.tell(f"Looking at {' and '.join(keys['cloud'] for keys in accounts)}...")
    places = await _read_places(
        accounts, lambda question: dialogue.ask(question, "none", lambda text: text or None)
    )
    proposals, unselectable = propose(places)
    problems = [plain(f"{place.title}: {place.problem}", 700) for place in places if place.problem]
    if not proposals and problems:
        raise Unreachable("\n".join(problems))
    for problem in problems:
        dialogue.tell(f"Left out {problem}")
    if unselectable:
        machines = describe_machines(unselectable)
        dialogue.tell(f"Left out {machines}, which no selector can pick out; tag them.")
    if not proposals:
        where = plain(", ".join(place.title for place in places), 200)
        raise UsageError(
            f"found no machine to watch in {where}; {init_options.nothing_found_hint()}"
        )
    return proposals, not problems


async def _read_places(accounts: Sequence[FleetKeys], ask: AskUser) -> list[Place]:
    """Every place in these accounts, with its machines or with why it could not be read."""
    with blaming_options():
        places = [place for keys in accounts for place in await _places_in(keys, ask)]
        slots = asyncio.Semaphore(_PLACES_AT_ONCE)

        async def read(place: Place) -> list[Place]:
            if place.problem:
                return [place]
            async with slots:
                discovery = discoveries()[place.keys["cloud"]]
                return await discovery.read(place, is_only_place=len(places) == 1)

        return [place for parts in await asyncio.gather(*map(read, places)) for place in parts]


async def _places_in(keys: FleetKeys, ask: AskUser) -> list[Place]:
    try:
        return await discoveries()[keys["cloud"]].places(keys, ask)
    except CloudError as error:
        return [Place(keys["cloud"], keys, problem=error.failure.message)]


def propose(places: Sequence[Place]) -> tuple[list[Proposal], list[Machine]]:
    """The fleets to offer, likeliest first, and the machines that no selector can single out.

    Each proposal's selector matches exactly that proposal's machines.
    """
    proposals: list[Proposal] = []
    unselectable: list[Machine] = []
    for place in places:
        for group in _groups(place):
            candidates = (place.keys | selector for selector in group.selectors)
            exact = (keys for keys in candidates if _takes_only(keys, group, place))
            if keys := next(exact, None):
                proposals.append(Proposal(group.name, place.title, keys, group.found))
            else:
                unselectable += (found.machine for found in group.found)
    proposals.sort(
        key=lambda proposal: (not proposal.is_suggested, -len(proposal.found), proposal.name)
    )
    return list(_with_distinct_names(proposals)), unselectable


def _groups(place: Place) -> Iterable[MachineGroup]:
    if place.problem:
        return []
    if place.found and (tags := place.keys.get("tags")):  # the user has said what the fleet is
        return [MachineGroup(next(iter(tags.values())), place.found)]
    return discoveries()[place.keys["cloud"]].groups(place)


def _takes_only(keys: FleetKeys, group: MachineGroup, place: Place) -> bool:
    try:
        fleet = fleet_of(keys)
    except UsageError:  # the selector has a value that is invalid in a config
        return False
    taken = {found.machine.id for found in place.found if fleet.selects(found.machine)}
    return taken == {found.machine.id for found in group.found}


def _with_distinct_names(proposals: Iterable[Proposal]) -> Iterator[Proposal]:
    """Names that are safe to type in a shell, and that `--pick` cannot mistake for a number."""
    taken = {"all"}
    for proposal in proposals:
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", proposal.name)[:40].strip("-._")
        if not stem or stem.isdigit():
            stem = f"fleet-{stem}".strip("-")
        name, number = stem, 1
        while name in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name)
        yield replace(proposal, name=name)


def _show_proposals(proposals: Sequence[Proposal], dialogue: Dialogue) -> None:
    dialogue.tell("")
    for number, proposal in enumerate(proposals, start=1):
        selector = ", ".join(_assignments(proposal.selector))
        dialogue.tell(f"{proposal.name} ({count_machines(proposal.machines)})", f"{number:3}  ")
        dialogue.tell(plain(f"in {proposal.place}, by {selector}", 200), " " * 5)
    dialogue.tell("")


def _pick_proposals(words: Sequence[str], proposals: Sequence[Proposal]) -> list[Proposal]:
    """Pick by number, by name or with "all". The default is the suggested ones, or else all."""
    known = {proposal.name: [proposal] for proposal in proposals} | {"all": list(proposals)}
    known |= {str(number): [proposal] for number, proposal in enumerate(proposals, start=1)}
    names: set[str] = set()
    for word in re.findall(r"[^\s,]+", " ".join(words)):
        if word not in known:
            hint = did_you_mean(word, known) or '; give numbers or names from the list, or "all"'
            raise UsageError(plain(f"{word} is not among the proposals{hint}"))
        names |= {proposal.name for proposal in known[word]}
    if names:
        return [proposal for proposal in proposals if proposal.name in names]
    return [proposal for proposal in proposals if proposal.is_suggested] or list(proposals)


def _ask_for_ssh(chosen: Sequence[Proposal], given: FleetKeys, dialogue: Dialogue) -> FleetKeys:
    def ask_for(key: str, default: str) -> FleetKeys:
        if key in given:
            return {}
        return dialogue.ask(
            f"SSH {key}", default, lambda text: init_options.checked_ssh_keys({key: text or None})
        )

    users = dict.fromkeys(proposal.user or "as ~/.ssh/config says" for proposal in chosen)
    return ask_for("user", ", ".join(users)) | ask_for("key", "the agent and ~/.ssh/config")


def _guess_ssh_keys(proposal: Proposal, given: FleetKeys) -> FleetKeys:
    """Guess [ssh] keys from the cloud's answers. Keys that the user gave take priority."""
    guesses: FleetKeys = {"user": proposal.user} if proposal.user else {}
    running = [machine for machine in proposal.machines if machine.power is Power.RUNNING]
    all_public = running and all(machine.public_address for machine in running)
    has_choice = fleet_class_of(proposal.keys).has_cloud and "bastion" not in given
    if has_choice and all_public and not _is_near(running[0].private_address or ""):
        guesses["address"] = "public"
    return guesses | given


def _is_near(address: str) -> bool:
    """Whether our source address for this destination is loopback or in the same /16.

    Connecting a UDP socket finds the source address, and sends nothing.
    """
    with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((str(ipaddress.IPv4Address(address)), 22))
        ours = ipaddress.IPv4Address(route.getsockname()[0])
        return ours.is_loopback or ours in ipaddress.IPv4Network((address, 16), strict=False)
    return False


def config_text(fleets: Sequence[tuple[Proposal, FleetKeys]]) -> str:
    """Each fleet comes with its SSH settings. Settings common to all go in one [ssh] table."""
    logins = [ssh for proposal, ssh in fleets if proposal.uses_ssh]
    shared: FleetKeys = {}
    tables = []
    if logins:
        shared = {
            key: value
            for key, value in logins[0].items()
            if all(ssh.get(key) == value for ssh in logins)
        }
        hints = [hint for key, hint in _SSH_HINTS.items() if not any(key in ssh for ssh in logins)]
        tables.append(["[ssh]", *_assignments(shared), *hints])
    for proposal, ssh in fleets:
        keys = {"name": proposal.name, **proposal.keys}
        order = ("name", "cloud", *proposal.discovery.first_keys, "names", "tags")
        keys = {key: keys[key] for key in order if key in keys} | keys
        about = plain(f"In {proposal.place}, as of now, {count_machines(proposal.machines)}", 200)
        table = [f"# {about}", "[[fleet]]", *_assignments(keys)]
        if proposal.uses_ssh:
            own = {key: value for key, value in ssh.items() if key not in shared}
            table += [*(f"ssh.{line}" for line in _assignments(own)), _MODE, _HOOKS]
        tables.append(table)
    return "\n".join([_HEADER, *("\n".join(table) + "\n" for table in tables)])


def _assignments(keys: Mapping[str, object]) -> list[str]:
    return [
        f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"
        for key, value in keys.items()
    ]


def _toml(value: object) -> str:
    if isinstance(value, str):
        return f'"{"".join(map(_escaped, value))}"'
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_assignments(value))} }}"
    if isinstance(value, Sequence):
        items = [_toml(item) for item in value]
        line = f"[{', '.join(items)}]"
        if len(line) < 70:
            return line
        return "\n  ".join(["[", *(f"{item}," for item in items)]) + "\n]"
    return str(value).lower()


def _escaped(char: str) -> str:
    """Escape what TOML requires, and all else that could mislead a terminal or an editor."""
    if char in '"\\':
        return f"\\{char}"
    if char.isprintable():
        return char
    return f"\\u{ord(char):04X}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08X}"


def refuse_to_overwrite(path: Path) -> None:
    """Refuse before any question is asked. `create_config_file` checks again, atomically."""
    if os.path.lexists(path):
        raise _exists_error(path)


def create_config_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        raise _exists_error(path) if os.path.lexists(path) else _write_error(path, error) from None
    try:
        with file:
            file.write(text)
        clouds.load_config(path)
    except BaseException as error:
        path.unlink()  # half a config would be in the way of the next try
        if isinstance(error, OSError):
            raise _write_error(path, error) from None
        raise


def _exists_error(path: Path) -> UsageError:
    hint = "move it, or name another file with --output"
    return UsageError(f"{plain(str(path))} exists, and init overwrites nothing; {hint}")


def _write_error(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot write {plain(str(path))}: {error.strerror}; name another file with --output"
    )
