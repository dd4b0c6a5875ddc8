"""The rules of docs/configuration.md, "Machines that are off"."""

from dataclasses import replace

from fleetwatch.config.settings import Lags
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor, InterruptionSign
from fleetwatch.model.events import Change
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.machine_record import Outage
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import evictions
from fleetwatch.policy.listings import Doubt, ListedMachine
from fleetwatch.policy.plan import PROBABLY_EVICTED
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_machine,
    a_need,
    a_record,
    a_repair,
    an_off_record,
    an_order,
    events_of,
)
from tests.policy.tables import table

LAGS = Lags()
EVICTION = StopRecord(StopCause.EVICTED, "evicted", NOW - MINUTE, Actor.PLATFORM)
BY_ANN = StopRecord(StopCause.REQUESTED, "stopped by ann", NOW - MINUTE, Actor.PERSON)
BY_SOME_CALLER = replace(BY_ANN, detail="stopped by a caller", actor=Actor.CALLER)
NAMELESS_HALT = StopRecord(StopCause.REQUESTED, "shut down")
SPOT = a_machine(power=Power.STOPPED, spot=True)
HALTED = replace(SPOT, power=Power.HALTED)
REGULAR = replace(SPOT, spot=False)
SEEN = Outage(NOW, witnessed=True)


def off(machine=SPOT, *, stop=None, ago=MINUTE, witnessed=True, **fields):
    return an_off_record(machine=machine, outage=Outage(NOW - ago, witnessed, stop), **fields)


def our_start(code=PROBABLY_EVICTED, call=CallState.SENT, order=None):
    return a_repair(a_need(Remedy.START, code, order=order), call=call)


@table(
    "machine, outage, events",
    {
        "a recorded eviction is one": (SPOT, replace(SEEN, stop=EVICTION), ["machine.evicted"]),
        "a spot machine seen running is probably evicted": (SPOT, SEEN, ["machine.evicted"]),
        "not if a person is named": (SPOT, replace(SEEN, stop=BY_ANN), ["machine.stopped"]),
        "not a regular machine": (REGULAR, SEEN, ["machine.stopped"]),
        "not if nobody saw it lately": (SPOT, replace(SEEN, witnessed=False), ["machine.stopped"]),
        "not while the log is awaited": (
            SPOT,
            replace(SEEN, wait_until=NOW + 1),
            ["machine.stopped"],
        ),
        "not a halt": (HALTED, SEEN, ["machine.stopped"]),
    },
)
def test_whether_a_stop_is_logged_as_an_eviction(machine, outage, events):
    assert events_of(evictions.classify_and_log_stop(Change(off(machine)), outage)) == events


def test_a_probable_eviction_is_marked_as_unrecorded_and_its_cause_is_looked_for():
    change = evictions.classify_and_log_stop(Change(off()), SEEN)
    assert change.events[0].evidence["recorded"] is False
    assert change.sign is InterruptionSign.OFF


def test_a_machine_that_was_never_seen_running_logs_no_stop():
    assert events_of(evictions.classify_and_log_stop(Change(off(up_since=None)), SEEN)) == []


@table(
    "record, machine, chosen",
    {
        "the cloud's record stands": (a_record(), replace(SPOT, stop=EVICTION), EVICTION),
        "one from before this boot does not": (
            a_record(up_since=NOW - 1),
            replace(SPOT, stop=EVICTION),
            None,
        ),
        "a known cause outlives a reading without one": (off(stop=BY_ANN), SPOT, BY_ANN),
        "a later record replaces it": (off(stop=BY_ANN), replace(SPOT, stop=EVICTION), EVICTION),
        "a name outweighs some caller": (
            off(stop=BY_ANN),
            replace(SPOT, stop=BY_SOME_CALLER),
            BY_ANN,
        ),
        "a name outweighs a nameless halt": (
            off(HALTED, stop=BY_ANN),
            replace(HALTED, stop=NAMELESS_HALT),
            BY_ANN,
        ),
        "a spot halt that ends deallocated loses its guess": (
            off(HALTED, stop=NAMELESS_HALT),
            SPOT,
            None,
        ),
        "but not if we deallocated it": (
            off(HALTED, stop=NAMELESS_HALT, down=True),
            SPOT,
            NAMELESS_HALT,
        ),
        "nor a regular machine": (off(HALTED, stop=NAMELESS_HALT), REGULAR, NAMELESS_HALT),
    },
)
def test_which_stop_record_is_believed(record, machine, chosen):
    assert evictions.choose_stop_record(record, machine) == chosen


@table(
    "record, unwatched_for, witnessed",
    {
        "seen running a moment ago": (a_record(), 30, True),
        "seen running within a day": (a_record(), 23 * HOUR, True),
        "not after a day's absence": (a_record(), 25 * HOUR, False),
        "not if never seen running": (a_record(up_since=None), 30, False),
    },
)
def test_whether_an_outage_was_witnessed(record, unwatched_for, witnessed):
    assert evictions.outage_after(record, SPOT, NOW, unwatched_for, LAGS).witnessed is witnessed


@table(
    "halted_for, wait_until",
    {
        "after a short halt it may be an eviction": (MINUTE, 0),
        "after a long one the log is awaited": (HOUR, NOW + 32 * MINUTE),
    },
)
def test_a_halt_that_ends_deallocated_is_a_new_outage(halted_for, wait_until):
    record = off(HALTED, stop=NAMELESS_HALT, ago=halted_for)
    outage = evictions.outage_after(record, SPOT, NOW, 30, LAGS)
    assert outage == Outage(NOW, witnessed=True, wait_until=wait_until)


RUNNING = (a_record(), a_machine())
JUST_OFF = (a_record(), SPOT)


def no_room(stop=None, ago=0, **fields):
    """A machine whose start has found no capacity."""
    start = a_repair(a_need(Remedy.START, PROBABLY_EVICTED), failure=a_failure(ErrorKind.CAPACITY))
    return off(stop=stop, ago=ago, repair=start), replace(SPOT, **fields)


@table(
    "stopped, running, minutes",
    {
        "three of nine are a mass stop": ([JUST_OFF] * 3, 6, 20),
        "three of ten are not over 30%": ([JUST_OFF] * 3, 7, 0),
        "two are too few": ([JUST_OFF] * 2, 0, 0),
        "one by one waits longest": ([JUST_OFF, JUST_OFF, (off(ago=2 * MINUTE), SPOT)], 0, 32),
        "a person's stops count": ([(a_record(), replace(SPOT, stop=BY_ANN))] * 3, 0, 20),
        "recorded evictions do not": ([(a_record(), replace(SPOT, stop=EVICTION))] * 3, 0, 0),
        "nor do our own stops": ([(a_record(down=True), SPOT)] * 3, 0, 0),
        "nor stops older than 20 minutes": (
            [JUST_OFF, JUST_OFF, (off(ago=21 * MINUTE), SPOT)],
            0,
            0,
        ),
        "machines long off do not dilute it": (
            [JUST_OFF] * 3 + [(off(ago=HOUR), SPOT)] * 20,
            0,
            20,
        ),
        "a start that finds no capacity is no excuse": ([no_room()] * 3, 0, 20),
        "unless the cloud has recorded an eviction": ([no_room()] * 3 + [no_room(EVICTION)], 0, 0),
        "of that size": ([no_room()] * 3 + [no_room(EVICTION, size="other")], 0, 20),
        "in the last hour": ([no_room()] * 3 + [no_room(EVICTION, ago=HOUR)], 0, 20),
        "and no stop by a person": (
            [no_room()] * 2 + [no_room(EVICTION), (off(stop=BY_ANN, ago=0), SPOT)],
            0,
            20,
        ),
        "one restarted on a guess still counts": (
            [JUST_OFF, JUST_OFF, (a_record(guessed_at=NOW - MINUTE), a_machine())],
            0,
            20,
        ),
    },
)
def test_how_long_a_mass_stop_waits(stopped, running, minutes):
    assert evictions.mass_stop_wait(stopped + [RUNNING] * running, NOW, LAGS) == minutes * MINUTE


@table("in_doubt, may_be", {"three stops in doubt": (3, True), "two are too few": (2, False)})
def test_whether_direct_reads_could_show_a_mass_stop(in_doubt, may_be):
    listing = [ListedMachine(a_record(), SPOT, a_machine(), Doubt.STALE)] * in_doubt
    assert evictions.may_be_mass_stop(listing, NOW, LAGS) is may_be


PERSON_AT_WORK = FleetRecord(manual_stops_until=NOW + MINUTE)


@table(
    "record, state, for_mass_stop, minutes",
    {
        "a lone stop does not wait": (off(ago=0), FleetRecord(), 0, None),
        "a mass stop waits": (off(ago=0), FleetRecord(), 20, 20),
        "so does any while a person stops machines": (off(ago=0), PERSON_AT_WORK, 0, 32),
        "but not a regular machine": (off(REGULAR, ago=0), PERSON_AT_WORK, 0, None),
        "nor one with a cause": (off(ago=0, stop=EVICTION), PERSON_AT_WORK, 20, None),
        "a start that has begun goes on": (off(ago=0, repair=our_start()), PERSON_AT_WORK, 0, None),
        "but gives way to a mass stop": (off(ago=0, repair=our_start()), FleetRecord(), 32, 20),
    },
)
def test_how_long_a_guess_waits_for_the_audit_log(record, state, for_mass_stop, minutes):
    change = evictions.await_audit_log(Change(record), record, state, for_mass_stop * MINUTE, LAGS)
    assert change.record.outage.wait_until == (NOW + minutes * MINUTE if minutes else 0)


@table(
    "before, after, times",
    {
        "a person's stop": (a_record(), off(stop=BY_ANN), [NOW - MINUTE]),
        "a caller who cannot be us": (a_record(), off(stop=BY_SOME_CALLER), [NOW - MINUTE]),
        "not a caller who may be us": (a_record(), off(stop=BY_SOME_CALLER, down=True), []),
        "not an eviction": (a_record(), off(stop=EVICTION), []),
        "not the same stop twice": (off(stop=BY_ANN), off(stop=BY_ANN), []),
        "not an old one from before we watched": (
            a_record(),
            off(stop=replace(BY_ANN, logged_at=NOW - 2 * HOUR), witnessed=False),
            [],
        ),
    },
)
def test_which_stops_are_newly_known_to_be_manual(before, after, times):
    assert evictions.new_manual_stops([Change(after)], {before.machine.id: before}, NOW) == times


@table(
    "earlier, until",
    {
        "one stop begins no wait": ((), 0),
        "two within 20 minutes begin one of 30": ((NOW - 20 * MINUTE,), NOW + 30 * MINUTE),
        "two further apart do not": ((NOW - 21 * MINUTE,), 0),
    },
)
def test_when_a_person_is_taken_to_be_stopping_machines(earlier, until):
    state = evictions.note_manual_stops(FleetRecord(manual_stops=earlier), [NOW], NOW)
    assert state.manual_stops_until == until


@table(
    "record, may_be",
    {
        "not with nothing under way": (off(), False),
        "not for a start alone": (off(repair=our_start()), False),
        "during a move": (off(repair=a_repair(step=RepairStep.STOP)), True),
        "after `down`": (off(down=True), True),
        "during an `up`, which may follow a `down`": (
            off(repair=our_start(order=an_order(OrderKind.UP))),
            True,
        ),
    },
)
def test_whether_a_nameless_caller_may_be_us(record, may_be):
    assert evictions.may_be_ours(record) is may_be


@table(
    "record, undone",
    {
        "our guess undid a person's stop": (off(stop=BY_ANN, repair=our_start()), BY_ANN.detail),
        "not an eviction": (off(stop=EVICTION, repair=our_start()), None),
        "not a stop of ours": (
            off(stop=replace(BY_ANN, actor=Actor.FLEETWATCH), repair=our_start()),
            None,
        ),
        "not if someone else started it": (off(stop=BY_ANN), None),
        "not if our call had yet to go out": (
            off(stop=BY_ANN, repair=our_start(call=CallState.NONE)),
            None,
        ),
        "not if our repair had yet to reach its start": (
            off(stop=BY_ANN, repair=a_repair(step=RepairStep.STOP, call=CallState.SENT)),
            None,
        ),
        "not if a person ordered the start": (
            off(stop=BY_ANN, repair=our_start(order=an_order(OrderKind.UP))),
            None,
        ),
        "someone else's start forgets an earlier one": (off(undone_stop="stopped by ann"), None),
    },
)
def test_whether_a_start_undid_a_persons_stop(record, undone):
    assert evictions.find_undone_stop(record) == undone
