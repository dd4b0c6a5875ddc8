"""Log what a new reading of a machine shows that we did not do ourselves."""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.event import Change, timestamp
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.question import Sign
from fleetwatch.model.record import Outage, Record
from fleetwatch.model.repair import Remedy, Step
from fleetwatch.model.trace import Actor
from fleetwatch.policy import namesakes, orders, repair, reprovision, staleness, vacancies

STILL_BILLED = "shut down but not deallocated, so it is still billed; `fleetwatch down` ends that"


def tell(change: Change, before: Record, fleet: Fleet, now: float) -> Change:
    after = change.record
    if after.machine.power is Power.GONE:
        change = _gone(change, before, now).file(namesakes.freed(before.machine))
        change = change.file(staleness.GONE_AT.put(before.machine.id, now))
        return vacancies.left_by(change, before, fleet, now)
    stop = after.outage and after.outage.stop
    if stop and before.outage and stop != before.outage.stop:
        change = _recorded(change, before, before.outage, stop)
    if before.repair and before.repair.has_touched and before.repair.step is not Step.VERIFY:
        return change  # the repair tells its own story
    if after.machine is not before.machine and not (before.repair and before.repair.has_touched):
        change = reprovision.by_cloud(change, before, now)
    if before.outage and not after.outage:
        change = change.set(vouched_at=now)  # someone wants it running, whoever stopped it before
        return change.log("machine.started", "it is running again; fleetwatch did not start it")
    if after.outage and (not before.outage or before.outage.since != after.outage.since):
        return _went_off(change, after.outage)
    return change


def _recorded(change: Change, before: Record, outage: Outage, stop: StopRecord) -> Change:
    """The cloud has something new to say of an outage that we knew of."""
    machine, earlier = change.record.machine, outage.stop and outage.stop.logged_at
    if (
        earlier
        and outage.cause is stop.cause is StopCause.EVICTED
        and (stop.logged_at or 0) > earlier
    ):
        change = change.set(undone_stop=None)  # to be evicted again, it was started, and not by us
    if before.owed_start:
        by_person_since = stop.actor is Actor.PERSON and (stop.logged_at or 0) > outage.since
        if before.repair or not by_person_since:
            return change
        reason = f"{stop.detail}, so it is owed no start"
        return change.set(parking=None, ours_until=0).log(
            "machine.stopped", reason, code=stop.cause
        )
    # A halt shows its cause at once, and who did it only later.
    was_nameless = outage.stop and outage.stop.actor is Actor.UNKNOWN
    names_halter = machine.power is Power.HALTED and was_nameless
    names_caller = outage.stop and outage.stop.actor is Actor.CALLER and stop.actor is Actor.PERSON
    is_ours = before.down or (before.repair and before.repair.need.remedy is not Remedy.START)
    was_evicted = stop.cause is StopCause.EVICTED and outage.cause is StopCause.REQUESTED
    if is_ours or (outage.stop and not (names_halter or names_caller or was_evicted)):
        return change
    evidence = {"sign": Sign.OFF, **_whodunit(stop, machine)}
    return change.log("machine.explained", stop.detail, code=stop.cause, evidence=evidence)


def _whodunit(stop: StopRecord | None, machine: Machine) -> dict[str, object]:
    if stop is None:
        return {"recorded": False}
    when = {"at": timestamp(stop.logged_at + machine.skew)} if stop.logged_at else {}
    return {"recorded": True, "by": stop.actor, **when}


def _went_off(change: Change, outage: Outage) -> Change:
    machine = change.record.machine
    evidence = {"power": machine.power, "spot": machine.spot, **_whodunit(outage.stop, machine)}
    if outage.stop and outage.cause is StopCause.EVICTED:
        return change.log("machine.evicted", outage.stop.detail, evidence=evidence)
    if machine.power is Power.HALTED:
        code = outage.cause
        return change.log("machine.stopped", STILL_BILLED, code=code, evidence=evidence)
    if change.record.up_since is None:
        return change  # we never knew it running
    change = change if outage.stop else change.ask(Sign.OFF)
    if outage.stop:
        reason = outage.stop.detail
    elif outage.wait_until:
        reason = "it went off, perhaps on purpose, and the cloud has not said why"
    elif machine.spot and outage.witnessed:
        reason = "probably evicted: a spot machine went off, and the cloud has not said why"
        return change.log("machine.evicted", reason, evidence=evidence)
    else:
        reason = "it went off, and the cloud has not said why"
    return change.log("machine.stopped", reason, code=outage.cause, evidence=evidence)


def _gone(change: Change, before: Record, now: float) -> Change:
    machine = change.record.machine
    if vacancies.we_gave_up(before, now):
        return _departed(_replaced(change, before))
    stop, evidence = machine.stop, _whodunit(machine.stop, machine)
    if stop and stop.cause is StopCause.EVICTED and not before.outage:
        change = change.log("machine.evicted", stop.detail, evidence=evidence)
    change = (change if stop else change.ask(Sign.GONE)).log(
        "machine.gone",
        stop.detail if stop else "the cloud no longer has it",
        code=stop.cause if stop else None,
        evidence=evidence,
    )
    if before.repair:
        remedy = before.repair.need.remedy
        change = change.log("repair.cancelled", "the machine no longer exists", remedy=remedy)
    if before.order:
        change = orders.dropped(change, before.order, "the machine no longer exists")
    return _departed(change)


def _departed(change: Change) -> Change:
    return repair.machine_gone(change).set(departed=True, parking=None, block=None)


def _replaced(change: Change, before: Record) -> Change:
    change = replace(change, bad_cards=before.repair.suspects if before.repair else ())
    change = change.log(
        "action.succeeded", "it is gone", action=Action.REPLACE, remedy=Remedy.REPLACE
    )
    evidence = {"recorded": True, "by": Actor.FLEETWATCH}
    reason = "fleetwatch gave it up for a new machine"
    change = change.log("machine.gone", reason, code="replaced", evidence=evidence)
    return orders.done(change, before.order, reason) if before.order else change
