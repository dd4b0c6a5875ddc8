"""The rules of docs/machines.md, "Interruptions and their causes"."""

from dataclasses import replace

import pytest

from fleetwatch.model.cloud_events import Actor, CloudEvent, UnexplainedInterruption
from fleetwatch.model.cloud_events import CloudEventKind as Kind
from fleetwatch.model.cloud_events import InterruptionSign as Sign
from fleetwatch.model.events import Change, timestamp
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import CallState, Remedy
from fleetwatch.model.vacancies import VacancyCause
from fleetwatch.policy import causes, gpus
from fleetwatch.policy.plan import OFF_WITH_RESTART_ALWAYS, PROBABLY_EVICTED
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_fleet,
    a_gpu,
    a_machine,
    a_need,
    a_probe_result,
    a_record,
    a_repair,
    an_off_record,
    events_of,
)
from tests.policy.tables import table

AT = Moment(NOW, NOW)
WENT_OFF_AT = an_off_record().outage.since
SPOT_OFF = an_off_record(machine=a_machine(power=Power.STOPPED, spot=True))


def unexplained(sign=Sign.OFF, **fields):
    """Noticed now, and last seen well ten minutes ago."""
    interruption = UnexplainedInterruption(
        "id-vm0", "vm0", "ref", sign, WENT_OFF_AT, NOW - 10 * MINUTE, NOW
    )
    return replace(interruption, **fields)


def logged(what, actor=Actor.PERSON, *, ago=5 * MINUTE):
    return CloudEvent("ref", "vm0", NOW - ago, what, actor, f"{what} by {actor}", "audit log")


STOP, DELETION, REIMAGE, MOVE = map(logged, (Kind.STOPPED, Kind.DELETED, Kind.REIMAGED, Kind.MOVED))
EVICTION = logged(Kind.EVICTED, Actor.PLATFORM, ago=6 * MINUTE)
EARLY_STOP = logged(Kind.STOPPED, ago=10 * MINUTE + 30)
START = logged(Kind.STARTED, ago=7 * MINUTE)


@table(
    "interruption, cloud_events, cause",
    {
        "a stop between the last good probe and the notice": (unexplained(), [STOP], STOP),
        "not an old one": (unexplained(), [logged(Kind.STOPPED, ago=HOUR)], None),
        "not our own": (unexplained(), [logged(Kind.STOPPED, Actor.FLEETWATCH)], None),
        "not an event of another kind": (unexplained(), [logged(Kind.REBOOTED)], None),
        "an eviction outweighs the stop that it is logged as": (
            unexplained(),
            [EVICTION, STOP],
            EVICTION,
        ),
        "one dated a little early": (unexplained(), [EARLY_STOP], EARLY_STOP),
        "not if a start followed it": (
            unexplained(),
            [EARLY_STOP, logged(Kind.STARTED, ago=10 * MINUTE + 10)],
            None,
        ),
        "not one from before the boot": (unexplained(not_before=NOW - MINUTE), [STOP], None),
        "the guest did not deallocate itself": (
            unexplained(was_halted=True),
            [logged(Kind.STOPPED, Actor.GUEST)],
            None,
        ),
        "an eviction can delete": (unexplained(Sign.GONE), [EVICTION], EVICTION),
        "not a machine that evictions only stop": (
            unexplained(Sign.GONE, outlives_eviction=True),
            [EVICTION, DELETION],
            DELETION,
        ),
        "a move explains a new boot": (unexplained(Sign.BOOT), [MOVE], MOVE),
        "a host failure from nobody does not": (
            unexplained(Sign.BOOT),
            [logged(Kind.HOST_FAILED, Actor.UNKNOWN)],
            None,
        ),
        "a reimage explains a new host key": (unexplained(Sign.HOST_KEY), [REIMAGE], REIMAGE),
        "a move of a lasting disk does not": (unexplained(Sign.HOST_KEY), [MOVE], None),
        "a recheck finds a start and a stop that we missed": (
            unexplained(is_recheck=True),
            [START, STOP],
            STOP,
        ),
        "and nothing in a stop alone": (unexplained(is_recheck=True), [STOP], None),
        "or in a second eviction": (unexplained(is_recheck=True), [START, EVICTION], None),
    },
)
def test_which_cloud_event_is_the_cause(interruption, cloud_events, cause):
    assert causes.find_cause(interruption, cloud_events, a_record()) == cause


def test_the_move_of_an_ephemeral_disk_explains_a_new_host_key():
    record = a_record(machine=a_machine(ephemeral=True))
    assert causes.find_cause(unexplained(Sign.HOST_KEY), [MOVE], record) == MOVE


@table(
    "sign, cause, code",
    {
        "an eviction": (Sign.OFF, EVICTION, "evicted"),
        "a person's stop": (Sign.OFF, STOP, "requested"),
        "the platform's deletion": (Sign.GONE, logged(Kind.DELETED, Actor.PLATFORM), "platform"),
        "a new boot goes by what was done": (Sign.BOOT, MOVE, "moved"),
        "no cause is no guess": (Sign.OFF, None, "unknown"),
    },
)
def test_the_code_of_machine_explained(sign, cause, code):
    assert causes.explained_event(unexplained(sign), cause, "tiles", "azure").code == code


@table(
    "cause, expected",
    {
        "an eviction": (EVICTION, VacancyCause.EVICTED),
        "a person": (DELETION, VacancyCause.REQUESTED),
        "nobody": (None, VacancyCause.UNRECORDED),
    },
)
def test_the_cause_of_a_vacancy(cause, expected):
    assert causes.vacancy_cause(cause) is expected


@table(
    "age, readable, overdue",
    {
        "not before the log has had its time": (31 * MINUTE, True, False),
        "after that": (32 * MINUTE, True, True),
        "not while the log cannot be read": (23 * HOUR, False, False),
        "but for a day at most": (24 * HOUR, False, True),
    },
)
def test_when_the_cause_is_called_unknown(age, readable, overdue):
    interruption = unexplained(opened=NOW - age)
    assert causes.is_overdue(interruption, NOW, readable=readable, timeout=32 * MINUTE) is overdue


@table(
    "interruption, record, stays_open",
    {
        "a spot machine that is to be started on a guess": (unexplained(), SPOT_OFF, True),
        "one that has been": (unexplained(undone=True), a_record(), True),
        "for a day at most": (unexplained(undone=True, opened=NOW - 24 * HOUR), a_record(), False),
        "not a regular machine that is left off": (unexplained(), an_off_record(), False),
        "not once a person has wanted it on": (
            unexplained(undone=True),
            a_record(vouched_at=NOW),
            False,
        ),
        "not one that has left": (unexplained(undone=True), a_record(departed=True), False),
        "not a reboot": (unexplained(Sign.BOOT, undone=True), a_record(), False),
    },
)
def test_whether_a_late_cause_could_still_undo_a_guess(interruption, record, stays_open):
    assert causes.may_undo_a_guess(interruption, record, a_fleet(), NOW) is stays_open


@table(
    "age, since_checked, due",
    {
        "a young guess is checked often": (HOUR, 10 * MINUTE, True),
        "an old one seldom": (20 * HOUR, 10 * MINUTE, False),
        "but each half hour": (20 * HOUR, 30 * MINUTE, True),
    },
)
def test_how_often_guesses_are_checked(age, since_checked, due):
    assert causes.guesses_are_due([unexplained(opened=NOW - age)], NOW - since_checked, NOW) is due


UNDONE = unexplained(undone=True)
BY_SOME_CALLER = logged(Kind.STOPPED, Actor.CALLER)


@table(
    "interruption, record, cloud_events, again",
    {
        "a person's stop that we undid": (UNDONE, a_record(), [STOP], True),
        "or some caller's": (UNDONE, a_record(), [BY_SOME_CALLER], True),
        "not if that caller may be us": (
            replace(UNDONE, may_be_ours=True),
            a_record(),
            [BY_SOME_CALLER],
            False,
        ),
        "not an eviction": (UNDONE, a_record(), [EVICTION], False),
        "not if we did not start it": (unexplained(), a_record(), [STOP], False),
        "not after `up`": (UNDONE, a_record(vouched_at=NOW), [STOP], False),
        "not if a person has started it since": (
            UNDONE,
            a_record(),
            [STOP, logged(Kind.STARTED, ago=MINUTE)],
            False,
        ),
        "not if its record is newer than the stop": (
            UNDONE,
            a_record(adopted_at=NOW),
            [STOP],
            False,
        ),
    },
)
def test_whether_a_stop_is_to_be_made_again(interruption, record, cloud_events, again):
    change = causes.apply_cause(Change(record), interruption, cloud_events[0], cloud_events, AT)
    assert (change.record.undone_stop is not None) is again


def test_a_machine_that_is_still_off_gets_its_cause():
    change = causes.apply_cause(Change(SPOT_OFF), unexplained(), STOP, [STOP], AT)
    assert change.record.outage.cause is StopCause.REQUESTED


@table(
    "doubts_key, until",
    {
        "a refused key is expected for an hour": (True, NOW + HOUR),
        "not once the old key is back": (False, 0),
    },
)
def test_what_a_logged_reimage_does_for_the_host_key(doubts_key, until):
    change = Change(a_record(doubts_key=doubts_key))
    change = causes.apply_cause(change, unexplained(Sign.HOST_KEY), REIMAGE, [REIMAGE], AT)
    assert change.record.new_key_until == until


@table(
    "fields, events, repins",
    {
        "a new key is refused": ({}, ["machine.reprovisioned"], False),
        "and logged once": ({"doubts_key": True}, [], False),
        "it is accepted soon after a new disk": (
            {"new_key_until": NOW + 1},
            ["machine.repinned"],
            True,
        ),
        "but not later": ({"new_key_until": NOW}, ["machine.reprovisioned"], False),
    },
)
def test_whether_a_changed_host_key_is_accepted(fields, events, repins):
    result = a_probe_result("ssh.host_key_changed", boot_id=None)
    change = causes.notice_new_host_key(Change(a_record(**fields)), result, NOW)
    assert events_of(change) == events
    assert change.unpin is repins


OLD = a_machine(disk="old", started_at=NOW - 2 * HOUR)
RESTARTED = replace(OLD, started_at=NOW - MINUTE)


@table(
    "fields, machine, events",
    {
        "a new OS disk": ({}, replace(OLD, disk="new"), ["machine.reprovisioned"]),
        "not if its host key showed that first": (
            {"doubts_key": True},
            replace(OLD, disk="new"),
            [],
        ),
        "not a disk that goes unreported": ({}, replace(OLD, disk=""), []),
        "a reimage under way": (
            {},
            replace(OLD, undergoing=Kind.REIMAGED),
            ["machine.reprovisioned"],
        ),
        "a reboot under way": ({}, replace(OLD, undergoing=Kind.REBOOTED), ["machine.rebooted"]),
        "a later start": ({}, RESTARTED, ["machine.rebooted"]),
        "not one that a probe has seen": ({"booted_at": NOW - MINUTE}, RESTARTED, []),
        "not during our repair": ({"repair": a_repair()}, RESTARTED, []),
        "not a clock that was set": (
            {},
            replace(OLD, started_at=OLD.started_at + HOUR, skew=-HOUR),
            [],
        ),
    },
)
def test_what_a_reading_shows_with_no_outage(fields, machine, events):
    before = a_record(machine=OLD, **fields)
    change = causes.notice_from_cloud(Change(before).set(machine=machine), before, NOW)
    assert events_of(change) == events


@table(
    "rebooted, uuid, codes",
    {
        "other GPUs after a reboot": (True, "GPU-other", ["host_changed"]),
        "not the same GPUs": (True, a_gpu().uuid, []),
        "not with no reboot of another's": (False, "GPU-other", []),
    },
)
def test_when_a_machine_has_changed_hosts(rebooted, uuid, codes):
    record = a_record(may_have_moved=rebooted, cards=gpus.read_cards([a_gpu()], ()))
    change = causes.notice_other_gpus(Change(record), a_probe_result(gpus=(a_gpu(uuid=uuid),)))
    assert [event.code for event in change.events] == codes


def test_an_interruption_is_dated_and_stored_with_the_window_of_its_cause():
    before, well_at = a_record(), NOW - 30
    change = causes.log_reboot(Change(before), "it rebooted")
    change = causes.track_interruptions(change, before, well_at, 0, {}, AT)
    assert change.events[0].evidence["last_seen_well"] == timestamp(well_at)
    (stored,) = (write.value for write in change.writes)
    assert (stored.sign, stored.after, stored.noticed) == (Sign.BOOT, well_at, NOW)


def started_by_us(code):
    return replace(SPOT_OFF, repair=a_repair(a_need(Remedy.START, code), call=CallState.SENT))


def outcome(write):
    if write.value is None:
        return "closed"
    if write.value.is_recheck:
        return "recheck"
    return "undone" if write.value.undone else "open"


@table(
    "before, after, outcomes",
    {
        "it stays while there is no cause": (SPOT_OFF, SPOT_OFF, []),
        "a listing's cause closes it": (SPOT_OFF, an_off_record(StopCause.EVICTED), ["closed"]),
        "our start is noted and rechecked": (
            started_by_us(PROBABLY_EVICTED),
            a_record(),
            ["undone", "recheck"],
        ),
        "not under restart = always": (started_by_us(OFF_WITH_RESTART_ALWAYS), a_record(), []),
        "not someone else's start": (SPOT_OFF, a_record(), []),
    },
)
def test_what_becomes_of_an_unexplained_stop(before, after, outcomes):
    stored = {unexplained().key: unexplained()}
    change = causes.track_interruptions(Change(after), before, None, 0, stored, AT)
    assert [outcome(write) for write in change.writes] == outcomes


@table(
    "result, doubts_key",
    {
        "a login with the old key ends the doubt": (a_probe_result(), False),
        "silence does not": (a_probe_result("ssh.unreachable", boot_id=None), True),
    },
)
def test_when_a_host_key_is_no_longer_in_doubt(result, doubts_key):
    change = causes.notice_new_host_key(Change(a_record(doubts_key=True)), result, NOW)
    assert change.record.doubts_key is doubts_key


@table(
    "interruption, cause, waits",
    {
        "a nameless caller who may be us": (unexplained(may_be_ours=True), BY_SOME_CALLER, True),
        "not one who cannot be": (unexplained(), BY_SOME_CALLER, False),
        "not a person": (unexplained(may_be_ours=True), STOP, False),
    },
)
def test_whether_a_name_is_worth_waiting_for(interruption, cause, waits):
    assert causes.may_yet_name_caller(interruption, cause) is waits


@table(
    "sign, running_at, earliest",
    {
        "no earlier than the boot that it ended": (Sign.OFF, 0, NOW - HOUR),
        "nor long before a read showed it running": (Sign.OFF, NOW, NOW - 5 * MINUTE),
        "a disk may have been swapped while it was off": (Sign.DISK, 0, NOW - 2 * HOUR),
    },
)
def test_how_far_back_a_cause_may_lie(sign, running_at, earliest):
    before = a_record(adopted_at=NOW - 3 * HOUR, booted_at=NOW - 2 * HOUR, up_since=NOW - HOUR)
    change = causes.track_interruptions(
        Change(before).look_for_cause(sign), before, None, running_at, {}, AT
    )
    assert change.writes[0].value.not_before == pytest.approx(earliest, abs=10)


def test_a_machine_that_ceases_to_be_fit_keeps_the_time_of_its_last_good_probe():
    change = causes.track_interruptions(Change(a_record("xid.79")), a_record(), NOW - 30, 0, {}, AT)
    assert change.record.well_until == NOW - 30


def test_a_restart_after_a_recorded_eviction_is_rechecked_from_that_eviction():
    before = started_by_us("evicted")
    eviction = StopRecord(StopCause.EVICTED, "evicted", logged_at=NOW - HOUR)
    before = replace(before, outage=replace(before.outage, stop=eviction))
    (write,) = causes.track_interruptions(Change(a_record()), before, None, 0, {}, AT).writes
    assert write.value.is_recheck
    assert write.value.after == NOW - HOUR
