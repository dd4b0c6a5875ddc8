"""What a repair would cost each machine, and which machines cannot have one."""

from collections.abc import Iterator, Sequence

from fleetwatch import clouds
from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.names import named
from fleetwatch.model.repair import Remedy
from fleetwatch.policy.plan import abilities, way_off_host
from fleetwatch.services.doctor.checks import Check, Status

_ACTIONS = {
    Remedy.MOVE: Action.STOP,
    Remedy.REDEPLOY: Action.REDEPLOY,
    Remedy.REPLACE: Action.REPLACE,
}


async def repairs(fleet: Fleet, machines: Sequence[Machine]) -> list[Check]:
    if fleet.by_api_alone:
        message = f"are left to {clouds.provider_of(fleet).title}; fleetwatch only records"
        return [Check("repairs", Status.NOTE, message)]
    moves = {machine.id: way for machine in machines if (way := way_off_host(machine, fleet))}
    movable = [machine for machine in machines if machine.id in moves]
    unmovable = [machine for machine in machines if machine.id not in moves]
    checks = [await _move_cost(fleet, movable)] if movable else []
    if at_risk := [
        machine for machine in movable if _ACTIONS[moves[machine.id]] not in machine.can
    ]:
        message = f"may destroy the OS disk of {named(at_risk)}, as allow_replace permits"
        hint = "keep nothing there, or remove that key"
        checks.append(Check("a move", Status.WARN, message, hint))
    return [*checks, *_unmovable(fleet, unmovable)]


async def _move_cost(fleet: Fleet, machines: Sequence[Machine]) -> Check:
    provider = clouds.provider_of(fleet)
    if cost := await provider.move_cost(fleet, machines):
        return Check("a move", Status.NOTE, cost)
    message = f"fleetwatch does not know what a move wipes on {provider.title}"
    return Check("a move", Status.UNCHECKED, message)


def _unmovable(fleet: Fleet, machines: Sequence[Machine]) -> Iterator[Check]:
    alike: dict[tuple[str, str, bool], list[Machine]] = {}
    for machine in machines:
        hint = clouds.provider_of(fleet).hint_to_allow_move(fleet, machine)
        reboots = Action.REBOOT in abilities(machine, fleet)
        alike.setdefault((machine.why_not, hint, reboots), []).append(machine)
    status = Status.WARN if fleet.mode == "repair" else Status.NOTE
    for (why, hint, reboots), members in alike.items():
        limit = "can be rebooted, but not moved off a bad GPU" if reboots else "cannot be repaired"
        yield Check("repairs", status, f"{named(members)} {limit}: {why}", hint)
