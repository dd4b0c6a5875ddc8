"""A fleet's cloud: the credentials, the selector and the rights."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

from fleetwatch import clouds
from fleetwatch.clouds.protocol import CloudError, Listing
from fleetwatch.clouds.provider import Actions, Right
from fleetwatch.config.settings import Fleet
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.names import named
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.text import count
from fleetwatch.policy.plan import abilities
from fleetwatch.services.doctor.checks import Check, Status, cause_and_hint
from fleetwatch.services.tally import tally

_TOPICS = {Trouble.CREDENTIALS: "credentials", Trouble.DENIED: "rights"}
_CHECK_THE_NETWORK = "check the network, any proxy, endpoint_url and ca_file"

_warnings: ContextVar[list[str]] = ContextVar("warnings")


@dataclass(frozen=True, slots=True)
class Reading:
    """A fleet's listing, and what its adapter warned of while it made it."""

    listing: Listing
    warnings: Sequence[str]


def _keep_for_report(record: logging.LogRecord) -> bool:
    """An adapter logs the reads that it does without. Here they belong in the report."""
    kept = _warnings.get(None)
    if kept is not None:
        kept.append(record.getMessage())
    return kept is None


async def read(fleet: Fleet) -> Reading:
    """It needs a task of its own, by which its warnings are told from another fleet's."""
    logging.getLogger("fleetwatch").addFilter(_keep_for_report)
    _warnings.set([])
    try:
        machines = await clouds.list_once(fleet)
    except CloudError as error:
        return Reading(error.failure, _warnings.get())
    existing = [machine for machine in machines if machine.power is not Power.GONE]
    return Reading(existing, _warnings.get())


def unlisted(failure: Failure) -> Check:
    topic, hint = _TOPICS.get(failure.kind, "cloud"), failure.hint or _CHECK_THE_NETWORK
    return Check(topic, Status.FAIL, failure.cause, hint, ExitCode.UNREACHABLE)


def credentials(fleet: Fleet) -> Iterator[Check]:
    if fleet.has_cloud:
        source = clouds.provider_of(fleet).credential_source(fleet)
        message = f"accepted, from {source.name}" if source else "accepted"
        yield Check("credentials", Status.OK, message)


def selector(
    fleet: Fleet, machines: Sequence[Machine], others: Mapping[str, Sequence[Machine]]
) -> Iterator[Check]:
    if machines:
        yield Check("selector", Status.OK, tally(machines))
    elif fleet.by_api_alone or fleet.fills_vacancies:
        yield Check("selector", Status.NOTE, "it selects no machine just now")
    else:
        hint = "check its selectors; `fleetwatch init --output -` shows what the account holds"
        yield Check("selector", Status.FAIL, "it selects no machine", hint)
    for name, theirs in others.items():
        ids = {machine.id for machine in theirs}
        if shared := [machine for machine in machines if machine.id in ids]:
            message = f"the fleet {name} also selects {named(shared)}, so neither will act there"
            yield Check("selector", Status.FAIL, message, "narrow the selectors of one of them")


async def rights(fleet: Fleet, machines: Sequence[Machine], warnings: Sequence[str]) -> list[Check]:
    try:
        tested = await clouds.provider_of(fleet).rights(fleet, machines, _actions(fleet, machines))
    except CloudError as error:
        tested = [Right("any right", None, error.failure.message)]
    checks = list(_summary(fleet, tested))
    if all(right.granted is not False for right in tested):  # or these would say the same again
        for warning in warnings:
            checks.append(
                Check("rights", Status.WARN, *cause_and_hint(warning, _CHECK_THE_NETWORK))
            )
    return checks


def _actions(fleet: Fleet, machines: Sequence[Machine]) -> Actions:
    """What the fleet may do, and to which machines."""
    actions: dict[Action, list[Machine]] = {}
    if fleet.mode == "repair":
        for machine in machines:
            for action in abilities(machine, fleet):
                actions.setdefault(action, []).append(machine)
        if fleet.launches and fleet.allow_replace:
            actions[Action.LAUNCH] = []
    return actions


def _summary(fleet: Fleet, tested: Sequence[Right]) -> Iterator[Check]:
    """One check for the rights that are held, and one for each way in which others are not."""
    in_doubt = [right for right in dict.fromkeys(tested) if not right.granted]
    if held := {right.name for right in tested} - {right.name for right in in_doubt}:
        need = "repairing" if fleet.mode == "repair" and not fleet.by_api_alone else "observing"
        yield Check("rights", Status.OK, f"has {count(len(held), 'right')} that {need} needs")
    names_by_outcome: dict[Right, list[str]] = {}
    for right in in_doubt:
        names_by_outcome.setdefault(replace(right, name=""), []).append(right.name)
    for outcome, names in names_by_outcome.items():
        listed = ", ".join(names)
        if outcome.granted is None:
            listed = listed if len(names) <= 4 else f"{len(names)} rights"
            yield Check("rights", Status.UNCHECKED, f"{listed}; {outcome.detail}", outcome.hint)
        elif outcome.otherwise:
            message = f"denied {listed} {outcome.detail}, so {outcome.otherwise}"
            yield Check("rights", Status.WARN, message, outcome.hint)
        else:
            yield Check("rights", Status.FAIL, f"denied {listed} {outcome.detail}", outcome.hint)
