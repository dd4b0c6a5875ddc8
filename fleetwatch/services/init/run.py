"""The steps of `init`: look, propose, ask, and make the config's text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from fleetwatch.clouds.discovery import Keys
from fleetwatch.model.names import named
from fleetwatch.model.text import plain
from fleetwatch.services.errors import Unreachable, UsageError
from fleetwatch.services.init import config_file, options, ssh
from fleetwatch.services.init.places import read_places
from fleetwatch.services.init.proposals import Proposal, picked, propose
from fleetwatch.services.tally import tally

_T = TypeVar("_T")


class Dialogue(Protocol):
    """The person who runs `init`."""

    def tell(self, text: str, lead: str = "") -> None:
        """Show a paragraph, with `lead` in its margin."""

    def ask(self, question: str, default: str, read: Callable[[str], _T]) -> _T:
        """`read` gets "" for the default, and raises UsageError to have it asked again."""


@dataclass(frozen=True, slots=True)
class Request:
    """What was typed. A key is None where its option was not given."""

    cloud: str | None
    fleet_keys: Mapping[str, Any]
    ssh_keys: Mapping[str, Any]
    pick: Sequence[str]


@dataclass(frozen=True, slots=True)
class Draft:
    """A config that is ready to be written."""

    text: str
    fleets: Sequence[str]
    proposals_left_out: int
    is_complete: bool  # every place could be read


async def draft_config(request: Request, dialogue: Dialogue) -> Draft:
    ssh_keys = options.ssh_keys(request.ssh_keys)
    accounts = options.accounts(request.cloud, request.fleet_keys)
    proposals, is_complete = await _find_proposals(accounts, dialogue)
    _show(proposals, dialogue)
    chosen = picked(request.pick, proposals)
    if not request.pick and len(proposals) > 1:
        default = " ".join(str(proposals.index(proposal) + 1) for proposal in chosen)
        chosen = dialogue.ask("Watch which?", default, lambda words: picked([words], proposals))
    if any(proposal.uses_ssh for proposal in chosen):
        ssh_keys |= _ask_for_ssh(chosen, ssh_keys, dialogue)
    fleets = [(proposal, ssh.settings_for(proposal, ssh_keys)) for proposal in chosen]
    names = [proposal.name for proposal in chosen]
    return Draft(config_file.text_of(fleets), names, len(proposals) - len(chosen), is_complete)


async def _find_proposals(
    accounts: Sequence[Keys], dialogue: Dialogue
) -> tuple[list[Proposal], bool]:
    """And whether every place could be read."""
    dialogue.tell(f"Looking at {' and '.join(keys['cloud'] for keys in accounts)}...")
    places = await read_places(
        accounts, lambda question: dialogue.ask(question, "none", lambda text: text or None)
    )
    proposals, strays = propose(places)
    problems = [plain(f"{place.title}: {place.problem}", 700) for place in places if place.problem]
    if not proposals and problems:
        raise Unreachable("\n".join(problems))
    for problem in problems:
        dialogue.tell(f"Left out {problem}")
    if strays:
        dialogue.tell(f"Left out {named(strays)}, which no selector tells from others; tag them.")
    if not proposals:
        where = plain(", ".join(place.title for place in places), 200)
        raise UsageError(f"found no machine to watch in {where}; {options.nothing_found_hint()}")
    return proposals, not problems


def _show(proposals: Sequence[Proposal], dialogue: Dialogue) -> None:
    dialogue.tell("")
    for number, proposal in enumerate(proposals, start=1):
        selector = ", ".join(config_file.assignments(proposal.selector))
        dialogue.tell(f"{proposal.name} ({tally(proposal.machines)})", f"{number:3}  ")
        dialogue.tell(plain(f"in {proposal.place}, by {selector}", 200), " " * 5)
    dialogue.tell("")


def _ask_for_ssh(chosen: Sequence[Proposal], given: Keys, dialogue: Dialogue) -> Keys:
    def ask_for(key: str, default: str) -> Keys:
        if key in given:
            return {}
        return dialogue.ask(
            f"SSH {key}", default, lambda text: options.ssh_keys({key: text or None})
        )

    users = dict.fromkeys(proposal.user or "as ~/.ssh/config says" for proposal in chosen)
    return ask_for("user", ", ".join(users)) | ask_for("key", "the agent and ~/.ssh/config")
