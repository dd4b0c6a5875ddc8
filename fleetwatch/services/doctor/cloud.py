"""Checks of a fleet's cloud: the credentials, the selector, the rights and what a repair costs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

from fleetwatch import clouds
from fleetwatch.clouds.protocol import CloudError, Listing
from fleetwatch.clouds.provider import MachinesByAction, Right
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.names import describe_machines
from fleetwatch.model.repair import Remedy
from fleetwatch.policy.plan import allowed_actions, remedy_to_leave_host
from fleetwatch.services.doctor.checks import Check, Status
from fleetwatch.services.wording import count_machines, split_hint
from fleetwatch.util.text import plural

_TOPICS = {ErrorKind.CREDENTIALS: "credentials", ErrorKind.DENIED: "rights"}
_CHECK_THE_NETWORK = "check the network, any proxy, endpoint_url and ca_file"

_warnings: ContextVar[list[str]] = ContextVar("warnings")

# A stop undoes a start that was made on a wrong guess, and ends a job with on_done = "down".
_ACTIONS_OF_RESTART_MODE = (Action.START, Action.STOP)
_ACTION_FOR_REMEDY = {
    Remedy.MOVE: Action.STOP,
    Remedy.REDEPLOY: Action.REDEPLOY,
    Remedy.REPLACE: Action.REPLACE,
}


@dataclass(frozen=True, slots=True)
class ListingResult:
    """A fleet's listing, and the warnings that the cloud adapter logged while listing."""

    listing: Listing
    warnings: Sequence[str]


async def list_fleet(fleet: Fleet) -> ListingResult:
    """Run this in its own task, so that each fleet's warnings are collected separately."""
    logging.getLogger("fleetwatch").addFilter(_keep_for_report)
    _warnings.set([])
    try:
        machines = await clouds.list_once(fleet)
    except CloudError as error:
        return ListingResult(error.failure, _warnings.get())
    existing = [machine for machine in machines if machine.power is not Power.GONE]
    return ListingResult(existing, _warnings.get())


def _keep_for_report(record: logging.LogRecord) -> bool:
    """An adapter logs a warning when an optional read fails. Put that in the report instead."""
    kept = _warnings.get(None)
    if kept is not None:
        kept.append(record.getMessage())
    return kept is None


def listing_failed(failure: CloudFailure) -> Check:
    topic, hint = _TOPICS.get(failure.kind, "cloud"), failure.hint or _CHECK_THE_NETWORK
    return Check(topic, Status.FAIL, failure.cause, hint, ExitCode.UNREACHABLE)


async def check_credentials(fleet: Fleet) -> list[Check]:
    if not fleet.has_cloud:
        return []
    try:
        source = await clouds.provider_of(fleet).credential_used(fleet)
    except CloudError as error:
        return [listing_failed(error.failure)]
    return [Check("credentials", Status.OK, f"accepted, from {source}" if source else "accepted")]


def check_selector(
    fleet: Fleet, machines: Sequence[Machine], others: Mapping[str, Sequence[Machine]]
) -> Iterator[Check]:
    if machines:
        yield Check("selector", Status.OK, count_machines(machines))
    elif fleet.by_api_alone or fleet.fills_vacancies:
        yield Check("selector", Status.NOTE, "it selects no machine just now")
    else:
        hint = "check its selectors; `fleetwatch init --output -` shows what the account holds"
        yield Check("selector", Status.FAIL, "it selects no machine", hint)
    for name, theirs in others.items():
        ids = {machine.id for machine in theirs}
        if shared := [machine for machine in machines if machine.id in ids]:
            both = describe_machines(shared)
            message = f"the fleet {name} also selects {both}, so neither will act there"
            yield Check("selector", Status.FAIL, message, "narrow the selectors of one of them")


async def check_rights(
    fleet: Fleet, machines: Sequence[Machine], warnings: Sequence[str]
) -> list[Check]:
    try:
        tested = await clouds.provider_of(fleet).rights(
            fleet, machines, _actions_needed(fleet, machines)
        )
    except CloudError as error:
        tested = [Right("any permission", None, error.failure.message)]
    checks = list(_summarize_rights(fleet, tested))
    if all(right.granted is not False for right in tested):  # warnings would only repeat a denial
        for warning in warnings:
            checks.append(Check("rights", Status.WARN, *split_hint(warning, _CHECK_THE_NETWORK)))
    return checks


def _actions_needed(fleet: Fleet, machines: Sequence[Machine]) -> MachinesByAction:
    """What the fleet may do, and to which machines."""
    actions: dict[Action, list[Machine]] = {}
    if fleet.mode.acts:
        for machine in machines:
            for action in allowed_actions(machine, fleet):
                if fleet.mode.may_repair or action in _ACTIONS_OF_RESTART_MODE:
                    actions.setdefault(action, []).append(machine)
        if fleet.launches and fleet.allow_replace:
            actions[Action.LAUNCH] = []
    return actions


def _summarize_rights(fleet: Fleet, tested: Sequence[Right]) -> Iterator[Check]:
    """One check for all granted rights, and one for each distinct denial or untested result."""
    in_doubt = [right for right in dict.fromkeys(tested) if not right.granted]
    if held := {right.name for right in tested} - {right.name for right in in_doubt}:
        need = "repairing" if fleet.mode.may_repair else "restarting"
        if fleet.by_api_alone or not fleet.mode.acts:
            need = "observing"
        yield Check("rights", Status.OK, f"has {plural(len(held), 'permission')} for {need}")
    names_by_outcome: dict[Right, list[str]] = {}
    for right in in_doubt:
        names_by_outcome.setdefault(replace(right, name=""), []).append(right.name)
    for outcome, names in names_by_outcome.items():
        listed = ", ".join(names)
        if outcome.granted is None:
            listed = listed if len(names) <= 4 else f"{len(names)} permissions"
            yield Check("rights", Status.UNCHECKED, f"{listed}; {outcome.detail}", outcome.hint)
        elif outcome.otherwise:
            message = f"denied {listed} {outcome.detail}, so {outcome.otherwise}"
            yield Check("rights", Status.WARN, message, outcome.hint)
        else:
            yield Check("rights", Status.FAIL, f"denied {listed} {outcome.detail}", outcome.hint)


async def check_repairs(fleet: Fleet, machines: Sequence[Machine]) -> list[Check]:
    if fleet.by_api_alone:
        message = f"are left to {clouds.provider_of(fleet).title}; fleetwatch only records"
        return [Check("repairs", Status.NOTE, message)]
    moves = {
        machine.id: remedy
        for machine in machines
        if (remedy := remedy_to_leave_host(machine, fleet))
    }
    movable = [machine for machine in machines if machine.id in moves]
    unmovable = [machine for machine in machines if machine.id not in moves]
    checks = [await _move_cost(fleet, movable)] if movable else []
    # If the move's action is not in `machine.can`, only allow_replace can have permitted it.
    at_risk = [
        machine for machine in movable if _ACTION_FOR_REMEDY[moves[machine.id]] not in machine.can
    ]
    if at_risk:
        message = (
            f"may destroy the OS disk of {describe_machines(at_risk)}, as allow_replace permits"
        )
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
        reboots = Action.REBOOT in allowed_actions(machine, fleet)
        alike.setdefault((machine.why_not, hint, reboots), []).append(machine)
    status = Status.WARN if fleet.mode.may_repair else Status.NOTE
    for (why, hint, reboots), members in alike.items():
        limit = "can be rebooted, but not moved off a bad GPU" if reboots else "cannot be repaired"
        yield Check("repairs", status, f"{describe_machines(members)} {limit}: {why}", hint)
