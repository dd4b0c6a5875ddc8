"""The files that a launch leaves on its machine: the command, the host file and its terms."""

import json
import secrets
import shlex
from dataclasses import asdict

from fleetwatch.jobs.protocol import Place
from fleetwatch.model.hostfile import Host, render
from fleetwatch.model.job import Generation, Member
from fleetwatch.model.placeholders import Placeholders
from fleetwatch.model.search import Terms


def command(place: Place, hostfile: str | None = None) -> str:
    generation = place.generation
    members, head = generation.members, _present(generation)[0].address
    size = len(members) if generation.restart == "all" else generation.size or len(members)
    facts = Placeholders(head, place.member.rank, size, generation.number, hostfile)
    variables = {**facts.variables, "FLEETWATCH_JOB": generation.job}
    exports = "".join(f"export {name}={shlex.quote(text)}\n" for name, text in variables.items())
    return f"{exports}{facts.expand(generation.command)}\n"


def around_hostfile(place: Place) -> list[str]:
    """The command, cut at each place where the host file's path belongs."""
    cut = secrets.token_hex(16)
    return command(place, cut).split(cut)


def hosts(generation: Generation) -> str:
    present = [Host(each.address, each.slots) for each in _present(generation)]
    return render(present, generation.hostfile)


def terms(place: Place) -> str:
    generation = place.generation
    kept = (generation.command, generation.on, generation.restart, generation.size)
    return json.dumps(asdict(Terms(generation.fleet, *kept, generation.hostfile)))


def _present(generation: Generation) -> list[Member]:
    return [each for each in generation.members if generation.restart == "all" or each.is_live]
