from dataclasses import replace

from fleetwatch.model.cloud_events import Actor, InterruptionSign
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.machine_record import Outage, Parking, PendingReady
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import observe_cloud
from fleetwatch.policy.listings import Doubt, ListedMachine
from tests.policy.builders import (
    BOOT,
    HOUR,
    MINUTE,
    NOW,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    an_attempt,
    an_off_record,
    an_order,
    events_of,
)
from tests.policy.tables import table

FLEET = a_fleet()
WATCHED = FleetRecord(listed_at=NOW - 30)
EVICTION = StopRecord(StopCause.EVICTED, "evicted", NOW, Actor.PLATFORM)
BY_ANN = StopRecord(StopCause.REQUESTED, "stopped by ann", NOW, Actor.PERSON)
RUNNING = a_machine()
OFF = a_machine(power=Power.STOPPED)
GONE = a_machine(power=Power.GONE)
ELSEWHERE = a_machine(scope="another group")
STOPPING_TO_MOVE = a_repair(step=RepairStep.STOP, tries=1, call=CallState.ACCEPTED)
PARKED_OFF = an_off_record(parking=Parking(NOW + HOUR, off=True))


def listed(record, machine, state=WATCHED):
    listing = [ListedMachine(record, machine, machine)]
    (change,) = observe_cloud.apply_listing(listing, FLEET, state, NOW)
    return change


def read(record, machine, listed_off=None, fleet=FLEET):
    return observe_cloud.apply_direct_read(record, machine, listed_off, fleet, WATCHED, NOW)


@table(
    "record, machine, events",
    {
        "a quiet machine logs nothing": (a_record(), RUNNING, []),
        "no power state is no news": (a_record(), a_machine(power=Power.UNKNOWN), []),
        "a stop": (a_record(), OFF, ["machine.stopped"]),
        "an eviction": (a_record(), replace(OFF, stop=EVICTION), ["machine.evicted"]),
        "one outage is logged once": (an_off_record(), OFF, []),
        "its late cause": (an_off_record(), replace(OFF, stop=BY_ANN), ["machine.explained"]),
        "a stop that was an eviction after all": (
            an_off_record(StopCause.REQUESTED),
            replace(OFF, stop=EVICTION),
            ["machine.explained"],
        ),
        "not a cause that says no more": (
            an_off_record(StopCause.EVICTED),
            replace(OFF, stop=EVICTION),
            [],
        ),
        "not the cause of our `down`": (an_off_record(down=True), replace(OFF, stop=BY_ANN), []),
        "not our own stop": (a_record(repair=STOPPING_TO_MOVE), OFF, []),
        "someone else's start": (an_off_record(), RUNNING, ["machine.started"]),
        "starting, with no stop seen": (
            a_record(),
            a_machine(power=Power.STARTING),
            ["machine.rebooted"],
        ),
        "a deletion": (a_record(), GONE, ["machine.gone"]),
        "an eviction that deletes": (
            a_record(),
            replace(GONE, stop=EVICTION),
            ["machine.evicted", "machine.gone"],
        ),
        "a deletion cancels a repair": (
            a_record(repair=STOPPING_TO_MOVE),
            GONE,
            ["machine.gone", "repair.cancelled"],
        ),
        "and fails an order": (
            a_record(order=an_order(OrderKind.REBOOT)),
            GONE,
            ["machine.gone", "order.failed"],
        ),
        "our own replacement succeeds": (
            a_record(repair=a_repair(a_need(Remedy.REPLACE), RepairStep.REPLACE, tries=1)),
            GONE,
            ["action.succeeded", "machine.gone"],
        ),
    },
)
def test_what_a_listing_logs(record, machine, events):
    assert events_of(listed(record, machine)) == events


def test_an_unconfirmed_listing_changes_nothing():
    record = a_record()
    listing = [ListedMachine(record, OFF, RUNNING, Doubt.UNCONFIRMED)]
    (change,) = observe_cloud.apply_listing(listing, FLEET, WATCHED, NOW)
    assert change.record is record


def test_a_stop_waits_for_the_direct_reads_that_could_make_it_a_mass_stop():
    in_doubt = ListedMachine(a_record(), OFF, RUNNING, Doubt.STALE)
    listing = [ListedMachine(a_record(), OFF, OFF), in_doubt, in_doubt]
    first, *_ = observe_cloud.apply_listing(listing, FLEET, WATCHED, NOW)
    assert first.record.outage is None
    assert observe_cloud.off_if_confirmed(listing, FLEET, NOW) == {}


def test_a_lone_stop_in_doubt_is_left_to_its_direct_read():
    listing = [ListedMachine(a_record(), OFF, RUNNING, Doubt.STALE)]
    assert observe_cloud.off_if_confirmed(listing, FLEET, NOW) == {OFF.id: OFF}


@table(
    "record, machine, field, value",
    {
        "a stop ends the findings": (a_record("xid.79"), OFF, "findings", None),
        "and the boot": (a_record(), OFF, "boot_id", None),
        "stopping may yet fail": (a_record(), a_machine(power=Power.STOPPING), "boot_id", BOOT),
        "a start begins a boot": (an_off_record(), RUNNING, "booting_since", NOW),
        "a person's start ends `down`": (an_off_record(down=True), RUNNING, "down", False),
        "and ends a rest": (PARKED_OFF, RUNNING, "parking", Parking(NOW)),
        "a person's stop ends an owed start": (
            PARKED_OFF,
            replace(OFF, stop=BY_ANN),
            "owed_start",
            False,
        ),
        "an eviction does not": (PARKED_OFF, replace(OFF, stop=EVICTION), "owed_start", True),
        "a late stop of ours is owed a start": (
            a_record(ours_until=NOW + MINUTE),
            OFF,
            "owed_start",
            True,
        ),
        "unless a person is named": (
            a_record(ours_until=NOW + MINUTE),
            replace(OFF, stop=BY_ANN),
            "owed_start",
            False,
        ),
        "at any time if we are named": (
            a_record(ours_until=NOW - HOUR),
            replace(OFF, stop=replace(BY_ANN, actor=Actor.FLEETWATCH)),
            "owed_start",
            True,
        ),
        "a new size may have fewer GPUs": (
            a_record(most_gpus=8),
            a_machine(size="small"),
            "most_gpus",
            0,
        ),
        "an undone stop stands": (a_record(undone_stop="by ann"), RUNNING, "undone_stop", "by ann"),
        "for a day": (
            a_record(undone_stop="by ann", up_since=NOW - 25 * HOUR),
            RUNNING,
            "undone_stop",
            None,
        ),
        "a later start is a new boot": (
            a_record(machine=a_machine(started_at=NOW - 2 * HOUR)),
            a_machine(started_at=NOW),
            "booting_since",
            NOW,
        ),
        "a start between our tries is a person's": (
            an_off_record(repair=a_repair(step=RepairStep.START, tries=1)),
            RUNNING,
            "vouched_at",
            NOW,
        ),
        "a disk swapped while off may bring a new key": (
            an_off_record(new_key_until=NOW),
            RUNNING,
            "new_key_until",
            NOW + HOUR,
        ),
        "a lost stop may land after its move": (
            an_off_record(repair=a_repair(step=RepairStep.START), ours_until=NOW + MINUTE),
            RUNNING,
            "ours_until",
            NOW + MINUTE,
        ),
        "a second eviction shows that someone started it": (
            a_record(
                machine=OFF,
                outage=Outage(NOW - HOUR, True, replace(EVICTION, logged_at=NOW - HOUR)),
                undone_stop="by ann",
            ),
            replace(OFF, stop=EVICTION),
            "undone_stop",
            None,
        ),
        "a deleted machine departs": (a_record(), GONE, "departed", True),
    },
)
def test_what_a_listing_does_to_the_record(record, machine, field, value):
    assert getattr(listed(record, machine).record, field) == value


@table(
    "listed_at, dated",
    {
        "a boot that we watched is dated": (NOW - 30, NOW),
        "after hours away it may have been given work": (NOW - 2 * HOUR, None),
    },
)
def test_whether_a_boot_has_a_known_age(listed_at, dated):
    change = listed(an_off_record(), RUNNING, FleetRecord(listed_at=listed_at))
    assert change.record.unanswered_since == dated


@table(
    "record, listed_off, outage",
    {
        "one read cannot tell a lone stop": (a_record(), None, None),
        "it confirms a listing that could": (a_record(), OFF, Outage(NOW, witnessed=True)),
        "and takes that listing's cause": (
            a_record(),
            replace(OFF, stop=EVICTION),
            Outage(NOW, True, EVICTION),
        ),
        "a repair needs no listing": (
            a_record(repair=STOPPING_TO_MOVE),
            None,
            Outage(NOW, witnessed=True),
        ),
    },
)
def test_when_a_direct_read_opens_an_outage(record, listed_off, outage):
    assert read(record, OFF, listed_off).record.outage == outage


def test_a_direct_read_that_finds_nothing_is_a_deletion_with_a_cause_to_find():
    change = read(a_record(), None)
    assert events_of(change) == ["machine.gone"]
    assert change.sign is InterruptionSign.GONE


@table(
    "fields, events",
    {
        "one that is not selected leaves": ({}, ["machine.left"]),
        "not in mid-repair": ({"repair": STOPPING_TO_MOVE}, []),
        "not while owed a start": ({"parking": Parking(NOW + HOUR, off=True)}, []),
        "not while a stop of ours may land": ({"ours_until": NOW + MINUTE}, []),
        "not while owed its ready hook": ({"unready": PendingReady(drained=True)}, []),
    },
)
def test_when_a_machine_leaves_its_fleet(fields, events):
    fleet = a_fleet(ready="true")
    assert events_of(read(a_record(**fields), ELSEWHERE, fleet=fleet)) == events


@table(
    "record, leaves",
    {
        "absence from a listing is not enough": (a_record(), 0),
        "one that the config has dropped leaves": (a_record(machine=ELSEWHERE), 1),
        "only once": (a_record(machine=ELSEWHERE, departed=True), 0),
        "not while a direct read is due": (a_record(machine=ELSEWHERE, in_doubt=True), 0),
    },
)
def test_when_an_unlisted_machine_leaves(record, leaves):
    assert len(list(observe_cloud.release_unlisted([record], FLEET, NOW))) == leaves


@table(
    "machine, field, value",
    {
        "a boot of unknown age is not dated": (RUNNING, "unanswered_since", None),
        "one from the last hour is": (
            a_machine(started_at=NOW - 50 * MINUTE),
            "unanswered_since",
            NOW - 50 * MINUTE,
        ),
        "an older one is not": (a_machine(started_at=NOW - 2 * HOUR), "unanswered_since", None),
        "within boot_grace it is booting": (
            a_machine(started_at=NOW - MINUTE),
            "booting_since",
            NOW - MINUTE,
        ),
        "later it is not": (a_machine(started_at=NOW - 50 * MINUTE), "booting_since", None),
        "one that is off was never seen running": (OFF, "up_since", None),
    },
)
def test_what_is_known_of_an_adopted_machine(machine, field, value):
    assert getattr(observe_cloud.adopt(None, machine, FLEET, NOW), field) == value


def test_a_machine_that_changes_fleets_keeps_its_record():
    record = a_record("xid.79")
    assert observe_cloud.adopt(record, RUNNING, a_fleet(name="new"), NOW) == replace(
        record, fleet="new"
    )


def test_a_machine_that_returns_keeps_only_its_repairs():
    record = a_record("xid.79", departed=True, attempts=(an_attempt(),))
    adopted = observe_cloud.adopt(record, RUNNING, FLEET, NOW)
    assert adopted.attempts == record.attempts
    assert adopted.findings is None


def test_an_old_listing_does_not_bring_back_a_machine_that_has_just_left():
    record = a_record(machine=ELSEWHERE, departed=True, superseded={"scope": NOW - MINUTE})
    adopted = observe_cloud.adopt(record, RUNNING, FLEET, NOW)
    assert adopted.machine == ELSEWHERE
    assert adopted.in_doubt
