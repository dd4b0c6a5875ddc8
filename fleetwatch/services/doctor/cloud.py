"""A fleet's cloud: the credentials, the selector and the rights."""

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
from fleetwatch.services.doctor.checks import Check, CheckStatus, cause_and_hint
from fleetwatch.services.machine_counts import count_machines
from fleetwatch.util.text import plural

# PART doctor.account

_TOPICS = {ErrorKind.CREDENTIALS: "credentials", ErrorKind.DENIED: "rights"}
_CHECK_THE_NETWORK = "check the network, any proxy, endpoint_url and ca_file"

_warnings: ContextVar[list[str]] = ContextVar("warnings")


@dataclass(frozen=True, slots=True)
class ListingResult:
    """A fleet's listing, and what its adapter warned of while it made it."""

    listing: Listing
    warnings: Sequence[str]


def _keep_for_report(record: logging.LogRecord) -> bool:
    """An adapter logs the reads that it does without. Here they belong in the report."""
    kept = _warnings.get(None)
    if kept is not None:
        kept.append(record.getMessage())
    return kept is None


async def list_fleet(fleet: Fleet) -> ListingResult:
    """It needs a task of its own, by which its warnings are told from another fleet's."""
    logging.getLogger("fleetwatch").addFilter(_keep_for_report)
    _warnings.set([])
    try:
        machines = await clouds.list_once(fleet)
    except CloudError as error:
        return ListingResult(error.failure, _warnings.get())
    existing = [machine for machine in machines if machine.power is not Power.GONE]
    return ListingResult(existing, _warnings.get())


def listing_failed(failure: CloudFailure) -> Check:
    topic, hint = _TOPICS.get(failure.kind, "cloud"), failure.hint or _CHECK_THE_NETWORK
    return Check(topic, CheckStatus.FAIL, failure.cause, hint, ExitCode.UNREACHABLE)


def check_credentials(fleet: Fleet) -> Iterator[Check]:
    if fleet.has_cloud:
        source = clouds.provider_of(fleet).credential_source(fleet)
        message = f"accepted, from {source.name}" if source else "accepted"
        yield Check("credentials", CheckStatus.OK, message)


def check_selector(
    fleet: Fleet, machines: Sequence[Machine], others: Mapping[str, Sequence[Machine]]
) -> Iterator[Check]:
    if machines:
        yield Check("selector", CheckStatus.OK, count_machines(machines))
    elif fleet.by_api_alone or fleet.fills_vacancies:
        yield Check("selector", CheckStatus.NOTE, "it selects no machine just now")
    else:
        hint = "check its selectors; `fleetwatch init --output -` shows what the account holds"
        yield Check("selector", CheckStatus.FAIL, "it selects no machine", hint)
    for name, theirs in others.items():
        ids = {machine.id for machine in theirs}
        if shared := [machine for machine in machines if machine.id in ids]:
            message = f"the fleet {name} also selects {describe_machines(shared)}, so neither will act there"
            yield Check(
                "selector", CheckStatus.FAIL, message, "narrow the selectors of one of them"
            )


async def check_rights(
    fleet: Fleet, machines: Sequence[Machine], warnings: Sequence[str]
) -> list[Check]:
    try:
        tested = await clouds.provider_of(fleet).rights(
            fleet, machines, _actions_needed(fleet, machines)
        )
    except CloudError as error:
        tested = [Right("any right", None, error.failure.message)]
    checks = list(_summarize_rights(fleet, tested))
    if all(right.granted is not False for right in tested):  # or these would say the same again
        for warning in warnings:
            checks.append(
                Check("rights", CheckStatus.WARN, *cause_and_hint(warning, _CHECK_THE_NETWORK))
            )
    return checks


def _actions_needed(fleet: Fleet, machines: Sequence[Machine]) -> MachinesByAction:
    """What the fleet may do, and to which machines."""
    actions: dict[Action, list[Machine]] = {}
    if fleet.mode == "repair":
        for machine in machines:
            for action in allowed_actions(machine, fleet):
                actions.setdefault(action, []).append(machine)
        if fleet.launches and fleet.allow_replace:
            actions[Action.LAUNCH] = []
    return actions


def _summarize_rights(fleet: Fleet, tested: Sequence[Right]) -> Iterator[Check]:
    """One check for the rights that are held, and one for each way in which others are not."""
    in_doubt = [right for right in dict.fromkeys(tested) if not right.granted]
    if held := {right.name for right in tested} - {right.name for right in in_doubt}:
        need = "repairing" if fleet.mode == "repair" and not fleet.by_api_alone else "observing"
        yield Check("rights", CheckStatus.OK, f"has {plural(len(held), 'right')} that {need} needs")
    names_by_outcome: dict[Right, list[str]] = {}
    for right in in_doubt:
        names_by_outcome.setdefault(replace(right, name=""), []).append(right.name)
    for outcome, names in names_by_outcome.items():
        listed = ", ".join(names)
        if outcome.granted is None:
            listed = listed if len(names) <= 4 else f"{len(names)} rights"
            yield Check(
                "rights", CheckStatus.UNCHECKED, f"{listed}; {outcome.detail}", outcome.hint
            )
        elif outcome.otherwise:
            message = f"denied {listed} {outcome.detail}, so {outcome.otherwise}"
            yield Check("rights", CheckStatus.WARN, message, outcome.hint)
        else:
            yield Check(
                "rights", CheckStatus.FAIL, f"denied {listed} {outcome.detail}", outcome.hint
            )


# PART doctor.repairs
# What a repair would cost each machine, and which machines cannot have one.

_ACTIONS = {
    Remedy.MOVE: Action.STOP,
    Remedy.REDEPLOY: Action.REDEPLOY,
    Remedy.REPLACE: Action.REPLACE,
}


async def check_repairs(fleet: Fleet, machines: Sequence[Machine]) -> list[Check]:
    if fleet.by_api_alone:
        message = f"are left to {clouds.provider_of(fleet).title}; fleetwatch only records"
        return [Check("repairs", CheckStatus.NOTE, message)]
    moves = {
        machine.id: way for machine in machines if (way := remedy_to_leave_host(machine, fleet))
    }
    movable = [machine for machine in machines if machine.id in moves]
    unmovable = [machine for machine in machines if machine.id not in moves]
    checks = [await _move_cost(fleet, movable)] if movable else []
    if at_risk := [
        machine for machine in movable if _ACTIONS[moves[machine.id]] not in machine.can
    ]:
        message = (
            f"may destroy the OS disk of {describe_machines(at_risk)}, as allow_replace permits"
        )
        hint = "keep nothing there, or remove that key"
        checks.append(Check("a move", CheckStatus.WARN, message, hint))
    return [*checks, *_unmovable(fleet, unmovable)]


async def _move_cost(fleet: Fleet, machines: Sequence[Machine]) -> Check:
    provider = clouds.provider_of(fleet)
    if cost := await provider.move_cost(fleet, machines):
        return Check("a move", CheckStatus.NOTE, cost)
    message = f"fleetwatch does not know what a move wipes on {provider.title}"
    return Check("a move", CheckStatus.UNCHECKED, message)


def _unmovable(fleet: Fleet, machines: Sequence[Machine]) -> Iterator[Check]:
    alike: dict[tuple[str, str, bool], list[Machine]] = {}
    for machine in machines:
        hint = clouds.provider_of(fleet).hint_to_allow_move(fleet, machine)
        reboots = Action.REBOOT in allowed_actions(machine, fleet)
        alike.setdefault((machine.why_not, hint, reboots), []).append(machine)
    status = CheckStatus.WARN if fleet.mode == "repair" else CheckStatus.NOTE
    for (why, hint, reboots), members in alike.items():
        limit = "can be rebooted, but not moved off a bad GPU" if reboots else "cannot be repaired"
        yield Check("repairs", status, f"{describe_machines(members)} {limit}: {why}", hint)
