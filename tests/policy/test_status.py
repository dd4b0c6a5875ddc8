from dataclasses import replace

from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord, QueueCounts, Storm
from fleetwatch.model.jobs import Generation, JobOrder, JobRecord, Member, MemberStage
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.machine_record import Parking, PendingReady
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.repair import Block, BlockCode, Refusal, Remedy, RepairStep
from fleetwatch.policy import status
from tests.policy.builders import (
    BOOT,
    HOUR,
    MINUTE,
    NOW,
    a_failure,
    a_finding,
    a_fleet,
    a_machine,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_off_record,
    an_order,
)
from tests.policy.tables import table

WITH_QUEUE = a_fleet(queue={"command": "true", "counts": "failed"})
REBOOT = an_order(OrderKind.REBOOT)


def blocked(record, code):
    return replace(record, block=Block(code, "why"))


def in_state(power, *, since=NOW, stop=None, **fields):
    machine = a_machine(power=power, stop=stop and StopRecord(stop, f"{stop} stop"))
    return a_record(machine=machine, findings=None, power_since=since, **fields)


def owed(kind=None):
    failure = kind and a_failure(kind)
    return an_off_record(
        repair=a_repair(step=RepairStep.START, failure=failure, tries=1, retry_at=NOW + 1)
    )


def refused(kind):
    return blocked(
        a_record("xid.79", refusal=Refusal(a_failure(kind), 1, NOW + 1)), BlockCode.REFUSED
    )


@table(
    "record, needs_attention, words",
    {
        "a warning is shown and needs nobody": (a_record("card.known"), False, "card.known"),
        "a boot that is yet to be probed": (a_record(findings=None), True, "not probed yet"),
        "one that cannot be judged": (a_record("ssh.unreachable"), True, "ssh.unreachable"),
        "a fault": (a_record("xid.79"), True, "yet to move it"),
        "a fault in observe mode": (
            blocked(a_record("xid.79"), BlockCode.OBSERVE),
            True,
            "would move it",
        ),
        "a fault that waits for idle": (
            blocked(a_record("xid.79"), BlockCode.BUSY),
            True,
            "once it is idle",
        ),
        "a fault on hold": (blocked(a_record("xid.79"), BlockCode.HOLD), True, "will not move it"),
        "an eviction": (an_off_record(StopCause.EVICTED), True, "yet to start it"),
        "not if its owner put the start off": (
            blocked(an_off_record(StopCause.EVICTED), BlockCode.RESTART_IF),
            False,
            "will not start it",
        ),
        "unless we owe that start": (
            blocked(an_off_record(parking=Parking(NOW, off=True)), BlockCode.HOLD),
            True,
            "owes it a start",
        ),
        "a person's stop is left": (an_off_record(StopCause.REQUESTED), False, "left off"),
        "so is `down`": (an_off_record(down=True), False, "kept off by `fleetwatch down`"),
        "a halt is still billed": (in_state(Power.HALTED), False, "still billed"),
        "a repair": (a_record(repair=a_repair()), True, "draining"),
        "a move with no capacity": (
            owed(ErrorKind.CAPACITY),
            True,
            "owed a start; waiting for capacity",
        ),
        "running again after a wait for capacity": (
            replace(owed(ErrorKind.CAPACITY), machine=a_machine(power=Power.RUNNING)),
            True,
            "running again",
        ),
        "a move whose start failed": (owed(ErrorKind.DENIED), True, "the start failed"),
        "a move on pause": (blocked(owed(), BlockCode.HOLD), True, "on pause"),
        "a failing ready hook": (
            a_record(unready=PendingReady(failure="exited 1")),
            True,
            "ready hook exited 1",
        ),
        "drained with no way back": (
            a_record(unready=PendingReady(drained=True)),
            True,
            "with no ready hook",
        ),
        "no power state": (in_state(Power.UNKNOWN), True, "no power state"),
        "stopping for an hour": (
            in_state(Power.STOPPING, since=NOW - HOUR),
            True,
            "has been stopping",
        ),
        "deleted by eviction": (in_state(Power.GONE, stop=StopCause.EVICTED), True, "evicted"),
        "not deleted by a person": (
            in_state(Power.GONE, stop=StopCause.REQUESTED),
            False,
            "requested",
        ),
    },
)
def test_whether_a_machine_needs_attention(record, needs_attention, words):
    found = status.machine_status(record, a_situation(record))
    assert found.needs_attention is needs_attention
    assert words in found.note


@table(
    "record, situation, needs_attention",
    {
        "a healthy machine": (a_record(), a_situation(), False),
        "one that has just begun to start": (
            in_state(Power.STARTING, since=NOW - MINUTE),
            a_situation(),
            False,
        ),
        "a hold alone": (a_record(), a_situation(holds=[Hold("tiles", None, "ann")]), False),
        "a loss that will be made up": (
            in_state(Power.GONE, stop=StopCause.EVICTED),
            a_situation(fleet=a_fleet(replace="make-one")),
            False,
        ),
        "drained, and owed its ready hook": (
            a_record(unready=PendingReady(drained=True)),
            a_situation(fleet=a_fleet(ready="true")),
            True,
        ),
        "two fleets select it": (
            a_record(),
            a_situation(other_fleets=[a_fleet(name="other")]),
            True,
        ),
    },
)
def test_how_its_fleet_bears_on_a_machines_status(record, situation, needs_attention):
    assert status.machine_status(record, situation).needs_attention is needs_attention


@table(
    "record, words",
    {
        "left off": (owed(), "owed a start"),
        "left drained": (a_record(unready=PendingReady(drained=True)), "not returned to work"),
    },
)
def test_a_fleet_that_has_left_the_config_shows_what_it_owes(record, words):
    assert words in status.abandoned_status(record).note


@table(
    "record, under_way",
    {
        "not a machine at work": (a_record(), False),
        "a boot": (a_record(findings=None, booting_since=NOW), True),
        "a repair": (a_record(repair=a_repair()), True),
        "a throttled call": (owed(ErrorKind.THROTTLED), True),
        "not a wait for capacity": (owed(ErrorKind.CAPACITY), False),
        "not a wait for a person": (blocked(owed(), BlockCode.HOLD), False),
        "an owed start behind a failed read": (blocked(owed(), BlockCode.CLOUD), True),
        "a refusal that passes": (refused(ErrorKind.WRONG_STATE), True),
        "not one that lasts": (refused(ErrorKind.DENIED), False),
        "a stop that is yet to be listed": (in_state(Power.STOPPED), True),
        "not a machine that is left off": (an_off_record(), False),
        "not someone else's stop": (in_state(Power.STOPPING), False),
    },
)
def test_whether_waiting_a_little_will_change_things(record, under_way):
    assert status.is_under_way(record) is under_way


@table(
    "record, awaits",
    {
        "it runs in the background": (a_record(a_finding("smi.slow", running_s=30)), True),
        "not once it has hung": (a_record(a_finding("smi.hung", running_s=900)), False),
    },
)
def test_whether_a_slow_nvidia_smi_is_awaited(record, awaits):
    assert status.awaits_smi(record) is awaits


@table(
    "record, in_progress",
    {
        "it is yet to begin": (a_record(order=REBOOT), True),
        "its repair is under way": (
            a_record(order=REBOOT, repair=a_repair(a_need(Remedy.REBOOT))),
            True,
        ),
        "it waits for a slot": (blocked(a_record(order=REBOOT), BlockCode.LIMIT), True),
        "not on hold": (blocked(a_record(order=REBOOT), BlockCode.HOLD), False),
        "not with no capacity": (
            replace(owed(ErrorKind.CAPACITY), order=an_order(OrderKind.MOVE)),
            False,
        ),
        "its ready hook is to run": (a_record(unready=PendingReady(ordered=True)), True),
        "not once that has failed": (
            a_record(unready=PendingReady(ordered=True, retry_at=NOW)),
            False,
        ),
        "not when it is done": (a_record(), False),
    },
)
def test_whether_an_order_is_worth_waiting_for(record, in_progress):
    assert status.is_order_in_progress(record) is in_progress


START, STOP = JobOrder("start", "ann", NOW), JobOrder("stop", "ann", NOW)
TOO_FEW, SILENT = Block(BlockCode.SIZE, "too few"), Block(BlockCode.SILENT, "no answer")


def a_job(order, stage=None, *, silent_since=None, **fields):
    """With one member in this stage, or else with no generation."""
    member = Member(
        "id-vm0", "vm0", "10.0.0.1", 0, BOOT, NOW, stage=stage, silent_since=silent_since
    )
    generation = stage and Generation("llm", 1, "train", "each", "all", NOW, (member,))
    return JobRecord("llm", "tiles", generation=generation, order=order, **fields)


@table(
    "job, order, obeyed, settled",
    {
        "a start that runs": (a_job(START, MemberStage.RUNNING), START, True, True),
        "not while it launches": (a_job(START, MemberStage.LAUNCHING), START, False, False),
        "a start with too few machines is stuck": (
            a_job(START, ordered=True, block=TOO_FEW),
            START,
            False,
            True,
        ),
        "a stop that has ended it": (a_job(STOP), STOP, True, True),
        "not while it stops": (a_job(STOP, MemberStage.STOPPING), STOP, False, False),
        "a stop of a silent member is stuck": (
            a_job(STOP, MemberStage.STOPPING, silent_since=NOW, concern=SILENT),
            STOP,
            False,
            True,
        ),
        "a later order replaces it": (
            a_job(replace(START, at=NOW + 1), MemberStage.RUNNING),
            STOP,
            False,
            True,
        ),
    },
)
def test_how_an_order_to_a_job_stands(job, order, obeyed, settled):
    assert status.job_has_obeyed(job, order) is obeyed
    assert status.job_has_settled(job, order) is settled


def test_an_earlier_order_of_the_same_kind_does_not_count():
    assert not status.job_has_obeyed(a_job(replace(STOP, at=NOW - 1)), STOP)


@table(
    "fleet, records, out_of_reach",
    {
        "it runs in another fleet": ("new", [], True),
        "not if that was only renamed": ("new", [a_record()], False),
        "not in its own fleet": ("tiles", [], False),
    },
)
def test_whether_a_job_is_out_of_reach(fleet, records, out_of_reach):
    assert (
        status.job_is_out_of_reach(a_job(START, MemberStage.RUNNING), fleet, records)
        is out_of_reach
    )


@table(
    "state, problems",
    {
        "not one that was never listed": (FleetRecord(), []),
        "not a sound one": (FleetRecord(size=3), []),
        "no machine matches": (FleetRecord(size=0), [("empty", ExitCode.ATTENTION)]),
        "most are silent": (FleetRecord(silent=True), [("silent", ExitCode.ATTENTION)]),
        "a storm": (FleetRecord(storms={"xid.79": Storm()}), [("storm", ExitCode.ATTENTION)]),
        "a failing job fails no command": (
            FleetRecord(work=QueueCounts(all_failing=True)),
            [("job_failing", ExitCode.OK)],
        ),
        "the queue cannot be read": (
            FleetRecord(work=QueueCounts(problem="no route")),
            [("queue", ExitCode.ATTENTION)],
        ),
    },
)
def test_which_problems_a_fleet_has(state, problems):
    found = status.fleet_problems(WITH_QUEUE, state)
    assert [(problem.code, problem.exit_code) for problem in found] == problems


def test_a_queue_that_has_left_the_config_is_no_problem():
    state = FleetRecord(work=QueueCounts(all_failing=True, problem="no route"))
    assert list(status.fleet_problems(a_fleet(), state)) == []


@table(
    "cause, code, exit_code",
    {
        "a task that fails": (AlarmCause.BUG, "daemon", ExitCode.ATTENTION),
        "a store that cannot be written": (AlarmCause.STORE, "daemon", ExitCode.UNREACHABLE),
        "a command that was cut short": (AlarmCause.COMMAND, "command", ExitCode.ATTENTION),
    },
)
def test_an_alarm_is_a_problem(cause, code, exit_code):
    problem = status.alarm_problem("tiles", Alarm(None, cause, "it broke"))
    assert problem.code == code
    assert problem.exit_code is exit_code
    assert str(problem) == "fleet tiles: it broke"


@table(
    "record, codes",
    {
        "a running machine shows its probe's": (a_record("card.known"), ["card.known"]),
        "a halted one warns of the bill": (in_state(Power.HALTED), ["cloud.still_billed"]),
    },
)
def test_which_findings_are_shown(record, codes):
    findings = status.machine_status(record, a_situation(record)).findings
    assert [finding.code for finding in findings] == codes
