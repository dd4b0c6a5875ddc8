"""State the intent to fill a vacancy, and take in the answer."""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.event import Event
from fleetwatch.model.health import Evidence
from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.repair import Call, Remedy
from fleetwatch.model.vacancy import Vacancy
from fleetwatch.policy import calls
from fleetwatch.policy.launches import REASONS, choices, is_mislaid, request
from fleetwatch.policy.situation import Situation

Outcome = tuple[Vacancy, list[Event]]


def blocked(vacancy: Vacancy, obstacle: Block, fleet: Fleet) -> Outcome:
    if vacancy.block == obstacle.code:
        return vacancy, []
    if obstacle.code is BlockCode.OBSERVE:
        event = _event(vacancy, fleet, "action.planned", evidence={"mode": "observe"})
    else:
        event = _event(vacancy, fleet, "action.blocked", obstacle.reason, obstacle.code)
    return replace(vacancy, block=obstacle.code), [event]


def intend(vacancy: Vacancy, situation: Situation) -> Outcome:
    fleet, events = situation.fleet, []
    if is_mislaid(vacancy, situation):
        vacancy = replace(vacancy, choice=vacancy.choice + 1, successor=None)
    # A launch can be tried for hours. The log gets its changes of state, not each try.
    if not vacancy.failure and vacancy.call is not Call.SENT:
        events = [
            _event(vacancy, fleet, "action.planned", evidence={"mode": "repair"}),
            _event(vacancy, fleet, "action.started"),
        ]
    tries = vacancy.tries + 1
    return replace(
        vacancy, call=Call.SENT, called_at=situation.now, tries=tries, block=None
    ), events


def accepted(vacancy: Vacancy, successor: str | None, fleet: Fleet) -> Outcome:
    evidence: dict[str, object] = {"tries": vacancy.tries}
    if fleet.launches:
        launch = request(vacancy, fleet)
        evidence |= {"successor": successor, "subnet": launch.subnet, "size": launch.size}
    reason = f"{successor} takes its place" if successor else "the replace command exited 0"
    event = _event(vacancy, fleet, "action.succeeded", reason, evidence=evidence)
    successor = successor or vacancy.successor
    return replace(
        vacancy, call=Call.ACCEPTED, successor=successor, failure=None, failures_told=()
    ), [event]


def failed(vacancy: Vacancy, failure: Failure, fleet: Fleet, now: float, jitter: float) -> Outcome:
    is_news = not failure.is_own_pacing and failure.code not in vacancy.failures_told
    evidence = {"cloud_code": failure.code, "tries": vacancy.tries}
    event = _event(vacancy, fleet, "action.failed", failure.message, failure.kind, evidence)
    wait = calls.wait_after(failure, vacancy.tries, jitter)
    if _rules_out_choice(failure, vacancy) and fleet.launches:
        # Only now is it sure that the last token made nothing, so that another may be used.
        rounds, rest = divmod(vacancy.choice + 1, len(choices(vacancy, fleet)))
        wait = 0 if rest else calls.wait_after(failure, rounds, jitter)
        vacancy = replace(vacancy, choice=vacancy.choice + 1, call=Call.NONE)
    elif failure.kind is not Trouble.UNCERTAIN:
        vacancy = replace(vacancy, call=Call.NONE)
    if is_news:
        vacancy = replace(vacancy, failures_told=(*vacancy.failures_told, failure.code))
    vacancy = replace(vacancy, failure=failure, retry_at=now + wait, called_at=now)
    return vacancy, [event] if is_news else []


def _rules_out_choice(failure: Failure, vacancy: Vacancy) -> bool:
    """A launch whose answer was lost may itself have used up the quota, so that must recur."""
    recurs = vacancy.failure is not None and vacancy.failure.code == failure.code
    lasting = failure.kind in (Trouble.QUOTA, Trouble.UNSUPPORTED)
    return failure.kind is Trouble.CAPACITY or (lasting and recurs)


def _event(
    vacancy: Vacancy,
    fleet: Fleet,
    name: str,
    reason: str | None = None,
    code: str | None = None,
    evidence: Evidence | None = None,
) -> Event:
    return Event(
        name,
        fleet.name,
        vacancy.name,
        vacancy.machine_id,
        fleet.cloud,
        action=Action.LAUNCH,
        remedy=Remedy.REPLACE,
        code=code or vacancy.loss,
        reason=reason or REASONS[vacancy.loss],
        evidence=evidence,
    )
