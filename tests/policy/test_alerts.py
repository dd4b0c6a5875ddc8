"""The rules of docs/notifications.md, "What needs a person"."""

from dataclasses import replace

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.fleet_record import FleetRecord, QueueCounts, Storm
from fleetwatch.model.jobs import JobRecord
from fleetwatch.model.machine import StopCause
from fleetwatch.model.machine_record import IdleWait, Parking, PendingReady
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import Alert, AlertKind, Mailbox
from fleetwatch.model.orders import Hold
from fleetwatch.model.repair import Block, BlockCode, Remedy, RepairStep
from fleetwatch.model.vacancies import Vacancy, VacancyCause
from fleetwatch.policy import alerts
from fleetwatch.policy.jobs.status import JobStatus
from tests.policy.builders import (
    MINUTE,
    NOW,
    a_failure,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
)
from tests.policy.tables import table

DENIED = a_failure(ErrorKind.DENIED)
START = a_need(Remedy.START, "evicted")
OWED = an_off_record(repair=a_repair(step=RepairStep.START))
STORMY = FleetRecord(storms={"xid.79": Storm()})


def blocked(record, code):
    return replace(record, block=Block(code, "why"))


def faulty(code):
    return blocked(a_record("xid.79"), code)


def evicted(**fields):
    return an_off_record(StopCause.EVICTED, **fields)


def busy_for(minutes):
    return replace(faulty(BlockCode.BUSY), idle_wait=IdleWait(NOW - minutes * MINUTE))


@table(
    "record, kind",
    {
        "a healthy machine wakes nobody": (a_record(), None),
        "nor does a warning": (a_record("card.known"), None),
        "nor a person's stop": (an_off_record(StopCause.REQUESTED), None),
        "nor a wait for spot capacity": (
            evicted(repair=a_repair(START, failure=a_failure(ErrorKind.CAPACITY))),
            None,
        ),
        "nor a fault on hold": (faulty(BlockCode.HOLD), None),
        "nor a short wait for idle": (busy_for(59), None),
        "nor a parked machine that is fit again": (a_record(parking=Parking(NOW + 1)), None),
        "an hour's wait for idle": (busy_for(60), "waiting"),
        "a start that we owe": (OWED, "owed"),
        "owed, and on hold": (blocked(OWED, BlockCode.HOLD), "suspended"),
        "owed, in observe mode": (blocked(OWED, BlockCode.OBSERVE), "suspended"),
        "owed, in two fleets": (blocked(OWED, BlockCode.OVERLAP), "suspended"),
        "repairs did not cure it": (a_record("xid.79", parking=Parking(NOW + 1)), "parked"),
        "its kind allows no remedy": (faulty(BlockCode.CANNOT), "unrepairable"),
        "fleetwatch runs on it": (faulty(BlockCode.OWN_MACHINE), "unrepairable"),
        "a fault in observe mode": (faulty(BlockCode.OBSERVE), "unrepaired"),
        "an eviction in observe mode": (blocked(evicted(), BlockCode.OBSERVE), "left_off"),
        "the cloud refuses the first call": (faulty(BlockCode.REFUSED), "refused"),
        "the cloud fails a start": (evicted(repair=a_repair(START, failure=DENIED)), "refused"),
        "its ready hook fails": (a_record(unready=PendingReady(failure="exited 1")), "unready"),
        "it cannot be judged": (a_record("ssh.unreachable"), "unknown"),
        "its repair waits for a slot": (faulty(BlockCode.LIMIT), "stuck"),
    },
)
def test_which_state_of_a_machine_is_an_alert(record, kind):
    alert = alerts.machine_alert(record, a_situation(record))
    assert (alert and alert.kind) == kind


def test_a_hold_on_the_fleet_silences_a_machine_that_cannot_be_judged():
    record = a_record("ssh.unreachable")
    assert (
        alerts.machine_alert(record, a_situation(record, holds=[Hold("tiles", None, "ann")]))
        is None
    )


@table(
    "record, state, part_of",
    {
        "a storm speaks for its machines": (faulty(BlockCode.STORM), STORMY, "storm"),
        "not for one with another fault": (a_record("xid.48"), STORMY, None),
        "not for one that is parked": (a_record("xid.79", parking=Parking(NOW + 1)), STORMY, None),
        "a silent fleet speaks for the silent": (
            a_record("ssh.unreachable"),
            FleetRecord(silent=True),
            "silent",
        ),
        "not for one that answers": (a_record("xid.79"), FleetRecord(silent=True), None),
    },
)
def test_which_alert_of_the_fleet_covers_a_machines(record, state, part_of):
    assert alerts.machine_alert(record, a_situation(record, state=state)).part_of == part_of


@table(
    "state, keys",
    {
        "a sound fleet has none": (FleetRecord(size=3), []),
        "no machine matches": (FleetRecord(size=0), ["fleet/empty"]),
        "most are silent": (FleetRecord(silent=True), ["silent/"]),
        "a storm": (STORMY, ["storm/xid.79"]),
        "many workers fail": (FleetRecord(work=QueueCounts(all_failing=True)), ["fleet/work"]),
        "the queue cannot be read": (
            FleetRecord(work=QueueCounts(problem="no route")),
            ["fleet/queue"],
        ),
    },
)
def test_each_problem_is_an_alert(state, keys):
    fleet = a_fleet(queue={"command": "true", "counts": "failed"})
    assert [
        alert.key for alert in alerts.fleet_alerts(a_situation(fleet=fleet, state=state))
    ] == keys


@table(
    "failure, listed, kinds",
    {
        "a listing that works": (None, True, []),
        "one that fails": (DENIED, True, ["unreachable"]),
        "one that never answers": (None, False, ["unreachable"]),
    },
)
def test_whether_a_fleet_is_unreachable(failure, listed, kinds):
    situation = a_situation(state=FleetRecord(failure=failure))
    assert [alert.kind for alert in alerts.listing_alerts(situation, listed=listed)] == kinds


@table(
    "entry, is_loss",
    {
        "an eviction that deletes": ({"event": "machine.gone", "code": "evicted"}, True),
        "not before the cause is known": ({"event": "machine.gone"}, False),
        "not our own replacement": ({"event": "machine.gone", "code": "replaced"}, False),
        "once the log has named nobody": (
            {"event": "machine.explained", "code": "unknown", "evidence": {"sign": "gone"}},
            True,
        ),
        "not if it names a person": (
            {"event": "machine.explained", "code": "requested", "evidence": {"sign": "gone"}},
            False,
        ),
        "not a stop": (
            {"event": "machine.explained", "code": "evicted", "evidence": {"sign": "off"}},
            False,
        ),
    },
)
def test_which_event_shows_a_loss(entry, is_loss):
    assert alerts.is_loss(entry) is is_loss


@table(
    "fleet, owner, kind",
    {
        "nothing would replace it": (a_fleet(), "", "lost"),
        "not if a vacancy speaks for it": (a_fleet(replace="make-one"), "", None),
        "not if it has an owner": (a_fleet(), "the scale set", None),
    },
)
def test_whether_a_loss_is_an_alert(fleet, owner, kind):
    entry = {"machine": "vm0", "machine_id": "id-vm0", "reason": "evicted"}
    alert = alerts.loss_alert(
        entry, a_record(machine=a_machine(owner=owner)), a_situation(fleet=fleet)
    )
    assert (alert and alert.kind) == kind


@table(
    "block, kind",
    {"it stays empty": (None, "lost"), "not by a person's choice": (BlockCode.DOWN, None)},
)
def test_whether_a_vacancy_is_an_alert(block, kind):
    vacancy = Vacancy("id-vm0", "vm0", VacancyCause.EVICTED, NOW, block=block)
    alert = alerts.vacancy_alert(vacancy, a_situation(fleet=a_fleet(replace="make-one")))
    assert (alert and alert.kind) == kind


@table("needs_attention, kind", {"in trouble": (True, "job"), "not otherwise": (False, None)})
def test_whether_a_job_is_an_alert(needs_attention, kind):
    alert = alerts.job_alert(JobStatus(JobRecord("llm", "tiles"), needs_attention, "a note"))
    assert (alert and alert.kind) == kind


def an_alert(kind, name="vm0", **fields):
    return Alert(AlertKind(kind), name, name, "a reason", name, **fields)


def sent(standing, *, whole=True, **settings):
    """Look each minute for two hours. `standing` pairs each alert with its minutes."""
    channel, mailbox, log = NotifySettings(url_env="URL", **settings), Mailbox(0), []
    for minute in range(120):
        present = [alert for alert, minutes in standing if minute in minutes]
        at = Moment(NOW + minute * MINUTE, NOW + minute * MINUTE)
        mailbox, entries = alerts.alerts_to_send(
            mailbox, present, channel, "tiles", at, (), whole=whole
        )
        log += [(minute, entry["event"]) for entry in entries]
    return log


ALWAYS = range(120)
PARKED, UNKNOWN, ALSO_UNKNOWN = an_alert("parked"), an_alert("unknown"), an_alert("unknown", "vm1")
IN_A_STORM = an_alert("unrepaired", part_of=AlertKind.STORM)


@table(
    "standing, options, log",
    {
        "with no wait, at once and once": ([(PARKED, ALWAYS)], {}, [(0, "attention.parked")]),
        "else when it has lasted": ([(UNKNOWN, ALWAYS)], {}, [(20, "attention.unknown")]),
        "in multiples of patience": (
            [(UNKNOWN, ALWAYS)],
            {"patience": "1m"},
            [(2, "attention.unknown")],
        ),
        "never if it ends sooner": ([(UNKNOWN, range(20))], {}, []),
        "a break restarts the wait": (
            [(UNKNOWN, set(ALWAYS) - {15})],
            {},
            [(36, "attention.unknown")],
        ),
        "one halfway there goes with its kind": (
            [(UNKNOWN, ALWAYS), (ALSO_UNKNOWN, ALWAYS[10:])],
            {},
            [(20, "attention.unknown")] * 2,
        ),
        "a younger one waits": (
            [(UNKNOWN, ALWAYS), (ALSO_UNKNOWN, ALWAYS[11:])],
            {},
            [(20, "attention.unknown"), (31, "attention.unknown")],
        ),
        "resolved once over for patience": (
            [(PARKED, range(5))],
            {},
            [(0, "attention.parked"), (15, "resolved.parked")],
        ),
        "not again if it comes back before": (
            [(PARKED, ALWAYS[::5])],
            {},
            [(0, "attention.parked")],
        ),
        "a partial view resolves nothing": (
            [(PARKED, range(5))],
            {"whole": False},
            [(0, "attention.parked")],
        ),
        "not what a storm speaks for": ([(IN_A_STORM, ALWAYS)], {}, []),
        "unless the channel gets no storms": (
            [(IN_A_STORM, ALWAYS)],
            {"events": ["attention.unrepaired"]},
            [(0, "attention.unrepaired")],
        ),
    },
)
def test_when_an_alert_is_sent(standing, options, log):
    assert sent(standing, **options) == log


def test_an_alert_carries_no_secret():
    alert = replace(PARKED, reason="the hook printed hunter2hunter2")
    entry = alerts.alert_entry(alert, "tiles", Moment(NOW, NOW), NOW, ["hunter2hunter2"])
    assert "the hook printed" in entry["text"]
    assert "hunter2" not in str(entry)


def test_a_start_owed_by_a_fleet_that_has_left_the_config_is_suspended():
    assert alerts.abandoned_alert(OWED).kind == "suspended"
