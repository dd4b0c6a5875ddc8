"""Ways to sort an account's machines into fleets, and to select them, for `Discovery.groups`."""

import glob
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from fleetwatch.clouds.discovery import Found, Keys
from fleetwatch.model.machine import Machine

_Tag = tuple[str, str]

_TELLING_KEY = re.compile(r"role|fleet|cluster|pool|project|app|service|stack-name", re.IGNORECASE)
_USELESS_KEY = re.compile(r"Name|fleetwatch|aws:(?!cloudformation:stack-name|ec2:fleet-id).*")


def split_by(found: Iterable[Found], key: Callable[[Found], Hashable]) -> list[list[Found]]:
    parts: dict[Hashable, list[Found]] = {}
    for member in found:
        parts.setdefault(key(member), []).append(member)
    return list(parts.values())


def shared_tags(found: Sequence[Found]) -> list[tuple[_Tag, list[Found]]]:
    """Tags that could select a fleet, the best first, each with the machines that have it.

    A tag that workers share with other machines, such as env=prod on a database, is left out.
    """
    holders: dict[_Tag, list[Found]] = {}
    for member in found:
        for tag in member.machine.tags.items():
            holders.setdefault(tag, []).append(member)
    usable = [
        (key, value)
        for (key, value), members in holders.items()
        if not _USELESS_KEY.fullmatch(key)
        and (len(members) > 1 or _TELLING_KEY.search(key))
        and len({is_worker(member.machine) for member in members}) == 1
    ]
    usable.sort(key=lambda tag: (not _TELLING_KEY.search(tag[0]), -len(holders[tag]), tag))
    return [(tag, holders[tag]) for tag in usable]


def selectors_for(members: Sequence[Found]) -> Iterator[Keys]:
    """Selectors that take in all of these, beginning with those that would take a newcomer too."""
    stems = sorted({name_stem(member.machine) for member in members})
    if all(stems) and len(stems) < len(members):
        yield {"names": [f"{glob.escape(stem)}*" for stem in stems]}
    for (key, value), holders in shared_tags(members):
        if len(holders) == len(members):
            yield {"tags": {key: value}}
    yield by_exact_names(members)


def by_exact_names(members: Sequence[Found]) -> Keys:
    return {"names": sorted({glob.escape(member.machine.name) for member in members})}


def name_stem(machine: Machine) -> str:
    """Its name without the final number; nothing if the cloud shows its id for want of a name."""
    return "" if machine.name == machine.id else machine.name.rstrip("0123456789")


def is_worker(machine: Machine) -> bool:
    return machine.spot or machine.has_gpu
