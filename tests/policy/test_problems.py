import pytest

from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord, QueueCounts, Storm
from fleetwatch.policy import alerts, status
from fleetwatch.policy.situation import Situation
from tests.support.fake_world import fleet

WITH_QUEUE = fleet(queue={"command": "true", "counts": "failed"})

STATES = {  # by the problem's code: a state that has it, its exit code, and the key of its alert
    "empty": (FleetRecord(size=0), ExitCode.ATTENTION, "fleet/empty"),
    "silent": (FleetRecord(silent=True), ExitCode.ATTENTION, "silent/"),
    "storm": (FleetRecord(storms={"xid.79": Storm()}), ExitCode.ATTENTION, "storm/xid.79"),
    "job_failing": (FleetRecord(work=QueueCounts(all_failing=True)), ExitCode.OK, "fleet/work"),
    "queue": (FleetRecord(work=QueueCounts(problem="no route")), ExitCode.ATTENTION, "fleet/queue"),
}


@pytest.mark.parametrize("code", STATES)
def test_a_problem_has_a_code_and_an_exit_code(code):
    state, exit_code, _ = STATES[code]
    (problem,) = status.fleet_problems(WITH_QUEUE, state)
    assert problem.code == code
    assert problem.exit_code is exit_code


@pytest.mark.parametrize("code", STATES)
def test_each_problem_is_an_alert(code):
    state, _, key = STATES[code]
    (alert,) = alerts.fleet_alerts(Situation(WITH_QUEUE, 0, state))
    assert alert.key == key


@pytest.mark.parametrize("size", [None, 3], ids=["never listed", "listed"])
def test_a_sound_fleet_has_no_problem(size):
    assert list(status.fleet_problems(WITH_QUEUE, FleetRecord(size=size))) == []


def test_a_queue_that_has_left_the_config_is_no_problem():
    state = FleetRecord(work=QueueCounts(all_failing=True, problem="no route"))
    assert list(status.fleet_problems(fleet(), state)) == []


@pytest.mark.parametrize(
    ("cause", "code", "exit_code"),
    [
        (AlarmCause.BUG, "daemon", ExitCode.ATTENTION),
        (AlarmCause.STORE, "daemon", ExitCode.UNREACHABLE),
        (AlarmCause.COMMAND, "command", ExitCode.ATTENTION),
    ],
)
def test_an_alarm_is_a_problem(cause, code, exit_code):
    problem = status.alarm_problem("tiles", Alarm(None, cause, "it broke"))
    assert problem.code == code
    assert problem.exit_code is exit_code
    assert str(problem) == "fleet tiles: it broke"
