"""Whether a fleet's `logs` are each machine's own."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.prober import SshProber
from fleetwatch.guest.probes import log_places
from fleetwatch.model.machine import Machine
from fleetwatch.model.names import named
from fleetwatch.model.report import LogPlace
from fleetwatch.services.doctor.checks import Check, Status

_HINT = "any machine's error can show there, so match only logs on each machine's own disk"


async def shared_logs(fleet: Fleet, machines: Sequence[Machine], prober: SshProber) -> list[Check]:
    if not fleet.logs:
        return []
    part = log_places.probe(fleet)
    reports = await asyncio.gather(*(prober.ask(machine, fleet, part) for machine in machines))
    checks = []
    for glob in fleet.logs:
        places = [
            (machine, place)
            for machine, report in zip(machines, reports, strict=True)
            for place in report.log_places
            if place.glob == glob
        ]
        if trouble := _trouble(places):
            checks.append(Check("logs", Status.WARN, f"{glob} {trouble}", _HINT))
    return checks


def _trouble(places: Sequence[tuple[Machine, LogPlace]]) -> str:
    if remote := [(machine, place) for machine, place in places if not place.local]:
        machines = list({machine.id: machine for machine, _ in remote}.values())
        return f"is on a shared file system ({remote[0][1].file_system}) on {named(machines)}"
    files = {(machine.id, place.identity) for machine, place in places if place.identity}
    for identity, holders in Counter(identity for _, identity in files).most_common(1):
        if holders > 1:
            same = {
                machine.id: (machine, place)
                for machine, place in places
                if place.identity == identity
            }
            holding, paths = zip(*same.values(), strict=True)
            return f"matches the same file, {paths[0].path}, on {named(holding)}"
    return ""
