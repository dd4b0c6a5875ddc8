"""The fleets that `init` offers. Each one's selector takes its own machines, and no others."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fleetwatch.clouds.discovery import Discovery, Found, Group, Keys, Place
from fleetwatch.clouds.grouping import is_worker
from fleetwatch.model.machine import Machine
from fleetwatch.model.text import did_you_mean, plain
from fleetwatch.services.errors import UsageError
from fleetwatch.services.init.options import discoveries, fleet_class_of, fleet_of


@dataclass(frozen=True, slots=True)
class Proposal:
    """A fleet that could be written, and the machines that it would select."""

    name: str
    place: str
    keys: Keys
    found: Sequence[Found]

    @property
    def discovery(self) -> Discovery:
        return discoveries()[self.keys["cloud"]]

    @property
    def machines(self) -> list[Machine]:
        return [found.machine for found in self.found]

    @property
    def selector(self) -> Keys:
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
        """Some services, such as AKS, look after their own workers and let nobody else act."""
        return self.discovery.suggests_all or any(
            is_worker(machine) and (machine.can or not machine.owner) for machine in self.machines
        )


def propose(places: Sequence[Place]) -> tuple[list[Proposal], list[Machine]]:
    """The likeliest first; and the machines that no selector tells apart from others."""
    proposals: list[Proposal] = []
    strays: list[Machine] = []
    for place in places:
        for group in _groups(place):
            candidates = (place.keys | selector for selector in group.selectors)
            exact = (keys for keys in candidates if _takes_only(keys, group, place))
            if keys := next(exact, None):
                proposals.append(Proposal(group.name, place.title, keys, group.found))
            else:
                strays += (found.machine for found in group.found)
    proposals.sort(key=lambda offer: (not offer.is_suggested, -len(offer.found), offer.name))
    return list(_with_distinct_names(proposals)), strays


def picked(words: Sequence[str], proposals: Sequence[Proposal]) -> list[Proposal]:
    """By number, by name or as "all". With no word, those that are suggested."""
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


def _groups(place: Place) -> Iterable[Group]:
    if place.problem:
        return []
    if place.found and (tags := place.keys.get("tags")):  # the user has said what the fleet is
        return [Group(next(iter(tags.values())), place.found)]
    return discoveries()[place.keys["cloud"]].groups(place)


def _takes_only(keys: Keys, group: Group, place: Place) -> bool:
    try:
        fleet = fleet_of(keys)
    except UsageError:  # a name that no config can hold
        return False
    taken = {found.machine.id for found in place.found if fleet.selects(found.machine)}
    return taken == {found.machine.id for found in group.found}


def _with_distinct_names(proposals: Iterable[Proposal]) -> Iterator[Proposal]:
    """Names that are safe to type in a shell, and that `--pick` cannot take for a number."""
    taken = {"all"}
    for proposal in proposals:
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", proposal.name)[:40].strip("-._")
        name = stem = stem if stem and not stem.isdigit() else f"fleet-{stem}".strip("-")
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name)
        yield replace(proposal, name=name)
