"""Promise 3 of docs/safety.md: a listing may be ten minutes old."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.fleet_record import FleetRecord, ObservedPeriod, Watcher
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.machine_record import Parking
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import CallState
from fleetwatch.model.vacancies import Vacancy, VacancyCause
from fleetwatch.policy import listings
from fleetwatch.policy.listings import READS_PER_LISTING, Doubt, ListedMachine
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_fleet,
    a_machine,
    a_record,
    a_repair,
    an_off_record,
    an_order,
)
from tests.policy.tables import table

RUNNING = a_machine()
OFF = a_machine(power=Power.STOPPED)
GONE = a_machine(power=Power.GONE)
UNKNOWN = a_machine(power=Power.UNKNOWN)
TAGGED = a_machine(tags={"fleetwatch": "hold"})
LATELY, LONG_AGO = NOW - 9 * MINUTE, NOW - 11 * MINUTE


def evicted(at):
    return replace(OFF, stop=StopRecord(StopCause.EVICTED, "evicted", at))


@table(
    "record, listed, doubt",
    {
        "no change is no doubt": (a_record(), RUNNING, None),
        "a stop after a long run is taken at once": (a_record(), OFF, None),
        "so is a deletion": (a_record(repair=a_repair()), GONE, None),
        "and a new tag": (a_record(), TAGGED, None),
        "and an unknown state": (a_record(), UNKNOWN, None),
        "and the end of one": (a_record(machine=UNKNOWN), RUNNING, None),
        "a state that it left lately is stale": (
            a_record(superseded={Power.STOPPED: LATELY}),
            OFF,
            Doubt.STALE,
        ),
        "but not after ten minutes": (a_record(superseded={Power.STOPPED: LONG_AGO}), OFF, None),
        "a tag that changed lately is stale": (
            a_record(machine=TAGGED, superseded={"tags": LATELY}),
            RUNNING,
            Doubt.STALE,
        ),
        "so is a new record's lost tag": (
            a_record(machine=TAGGED, adopted_at=LATELY),
            RUNNING,
            Doubt.STALE,
        ),
        "and an earlier boot": (
            a_record(machine=a_machine(started_at=NOW), adopted_at=LATELY),
            a_machine(started_at=NOW - HOUR),
            Doubt.STALE,
        ),
        "and an earlier stop": (
            an_off_record(machine=evicted(NOW), adopted_at=LATELY),
            evicted(NOW - HOUR),
            Doubt.STALE,
        ),
        "and an undated stop of another cause": (
            an_off_record(machine=evicted(NOW), adopted_at=LATELY),
            replace(OFF, stop=StopRecord(StopCause.REQUESTED, "stopped")),
            Doubt.STALE,
        ),
        "it does not end an order": (
            an_off_record(order=an_order(OrderKind.UP)),
            RUNNING,
            Doubt.DECISIVE,
        ),
        "nor a repair": (a_record(repair=a_repair()), OFF, Doubt.DECISIVE),
        "nor an owed start": (
            an_off_record(parking=Parking(NOW, off=True)),
            RUNNING,
            Doubt.DECISIVE,
        ),
        "nor `down`": (an_off_record(down=True), RUNNING, Doubt.DECISIVE),
        "a start may be over already": (an_off_record(), RUNNING, Doubt.UNCONFIRMED),
        "a stop may be from before a young boot": (
            a_record(booted_at=LATELY),
            OFF,
            Doubt.UNCONFIRMED,
        ),
    },
)
def test_how_much_of_a_listing_is_believed(record, listed, doubt):
    item = listings.check_staleness(record, listed, NOW)
    assert item.doubt is doubt
    assert item.believed == (record.machine if doubt else listed)


def in_doubt(doubt, number, power=Power.STOPPED):
    machines = [a_machine(f"{power}{index}", power) for index in range(number)]
    return [ListedMachine(a_record(), machine, RUNNING, doubt) for machine in machines]


@table(
    "doubt, number, reads",
    {
        "none without a doubt": (None, 5, 0),
        "each that is stale": (Doubt.STALE, 5, 5),
        "up to the limit": (Doubt.STALE, READS_PER_LISTING + 1, READS_PER_LISTING),
        "every decisive one": (Doubt.DECISIVE, READS_PER_LISTING + 1, READS_PER_LISTING + 1),
        "each that is unconfirmed": (Doubt.UNCONFIRMED, 5, 5),
        "but none if they are too many": (Doubt.UNCONFIRMED, READS_PER_LISTING + 1, 0),
    },
)
def test_how_many_direct_reads_a_listing_costs(doubt, number, reads):
    chosen = listings.choose_direct_reads(in_doubt(doubt, number))
    assert sum(item.record.in_doubt for item in chosen) == reads


def test_unconfirmed_news_that_gets_no_read_is_believed():
    chosen = listings.choose_direct_reads(in_doubt(Doubt.UNCONFIRMED, READS_PER_LISTING + 1))
    assert {item.believed.power for item in chosen} == {Power.STOPPED}


def test_a_possible_eviction_is_read_first():
    listing = in_doubt(Doubt.STALE, READS_PER_LISTING, Power.RUNNING) + in_doubt(Doubt.STALE, 1)
    assert listings.choose_direct_reads(listing)[-1].record.in_doubt


@table(
    "record, machine, parts",
    {
        "nothing if nothing changed": (a_record(), RUNNING, set()),
        "a detail": (a_record(), TAGGED, {"tags"}),
        "each state that a stop passed through": (
            a_record(),
            OFF,
            {"running", "stopping", "halted"},
        ),
        "each that a start did": (an_off_record(), RUNNING, {"stopped", "starting"}),
        "an unknown state stands for the last known": (
            a_record(machine=UNKNOWN),
            OFF,
            {"unknown", "running", "stopping", "halted"},
        ),
        "an earlier start": (
            a_record(machine=a_machine(started_at=LONG_AGO)),
            a_machine(started_at=NOW),
            {"started_at"},
        ),
        "old changes are dropped": (a_record(superseded={"size": LONG_AGO}), TAGGED, {"tags"}),
    },
)
def test_what_a_reading_supersedes(record, machine, parts):
    assert listings.superseded_after(record, machine, NOW).keys() == parts


@table(
    "machine, gone_at, kept",
    {
        "an old listing brings back no deleted machine": (RUNNING, LATELY, []),
        "one listed as gone stays listed": (GONE, LATELY, [GONE]),
        "one still listed hours later was only moved": (RUNNING, NOW - 2 * HOUR, [RUNNING]),
    },
)
def test_whether_a_deleted_machine_is_left_out(machine, gone_at, kept):
    assert listings.without_deleted([machine], {machine.id: gone_at}, NOW) == kept


def test_the_clouds_times_are_put_on_our_clock():
    machine = listings.on_our_clock(replace(evicted(1000), started_at=500), skew=100)
    assert (machine.stop.logged_at, machine.started_at) == (900, 400)


DENIED = a_failure(ErrorKind.DENIED)


@table(
    "state, machines, events",
    {
        "a quiet fleet logs nothing": (FleetRecord(size=1), [RUNNING], []),
        "the first after a failure": (FleetRecord(failure=DENIED), [RUNNING], ["fleet.reachable"]),
        "an empty one": (FleetRecord(), [], ["fleet.empty"]),
        "deleted machines do not count": (FleetRecord(size=1), [GONE], ["fleet.empty"]),
        "empty is logged once": (FleetRecord(size=0), [], []),
    },
)
def test_what_a_listing_that_works_logs(state, machines, events):
    _, logged = listings.note_success(state, a_fleet(), machines, NOW)
    assert [event.event for event in logged] == events


@table(
    "earlier, events",
    {
        "the first": (None, ["fleet.unreachable"]),
        "not the same kind again": (DENIED, []),
        "another kind": (a_failure(ErrorKind.THROTTLED), ["fleet.unreachable"]),
    },
)
def test_which_failed_listings_are_logged(earlier, events):
    _, logged = listings.note_failure(FleetRecord(failure=earlier), a_fleet(), DENIED, NOW)
    assert [event.event for event in logged] == events


WATCHED = ObservedPeriod(100, NOW, Watcher.DAEMON)


@table(
    "gap, began, stored",
    {
        "the next listing continues it": (MINUTE, 100, []),
        "a long gap ends it": (HOUR, NOW + HOUR, [WATCHED]),
        "so does a clock set back": (-MINUTE, NOW - MINUTE, [WATCHED]),
    },
)
def test_when_a_period_of_watching_ends(gap, began, stored):
    state, fleet = FleetRecord(watch=WATCHED), a_fleet(interval="1m")
    state, writes = listings.extend_observed_period(
        state, fleet, NOW + gap, Watcher.DAEMON, unbroken=True
    )
    assert state.watch.began == began
    assert [write.value for write in writes] == stored


@table(
    "gap, watcher, periods",
    {
        "a quick restart": (70, Watcher.DAEMON, [(100, NOW + 70, "daemon")]),
        "a command just after": (5, Watcher.COMMAND, [(100, NOW + 5, "daemon")]),
        "a restart that missed a listing": (
            100,
            Watcher.DAEMON,
            [(100, NOW, "daemon"), (NOW + 100, NOW + 100, "daemon")],
        ),
        "a sweep just after": (
            5,
            Watcher.SWEEP,
            [(100, NOW + 5, "daemon"), (NOW + 5, NOW + 5, "sweep")],
        ),
    },
)
def test_what_another_process_makes_of_a_period(gap, watcher, periods):
    state, writes = listings.extend_observed_period(
        FleetRecord(watch=WATCHED), a_fleet(interval="1m"), NOW + gap, watcher, unbroken=False
    )
    stored = [*(write.value for write in writes), state.watch]
    assert stored == [ObservedPeriod(*period) for period in periods]


NEW = replace(RUNNING, id="new")
KNOWN = {RUNNING.id: a_record()}
FREED = {listings.free_name(RUNNING).key: RUNNING.id}
ASKED_FOR = {RUNNING.id: Vacancy(RUNNING.id, "vm0", VacancyCause.EVICTED, NOW, call=CallState.SENT)}


@table(
    "machines, known, freed, vacancies, codes",
    {
        "a new id under the name of one that vanished": ([NEW], KNOWN, {}, {}, ["replaced"]),
        "or of one long gone": ([NEW], {}, FREED, {}, ["replaced"]),
        "not a new name": ([NEW], {}, {}, {}, []),
        "not in another group": ([replace(NEW, scope="other")], {}, FREED, {}, []),
        "not a name that several share": ([NEW, replace(NEW, id="newer")], {}, FREED, {}, []),
        "not our own launch": ([NEW], {}, FREED, ASKED_FOR, []),
    },
)
def test_when_a_reused_name_is_logged(machines, known, freed, vacancies, codes):
    events, _ = listings.notice_reused_names(machines, known, freed, vacancies, "tiles")
    assert [event.code for event in events] == codes
