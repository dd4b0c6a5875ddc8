"""What keeps a job from acting, and the checks and waits that a decision asks for."""

from fleetwatch.policy.jobs.situation import JobUpdate
from tests.policy.builders import NOW
from tests.policy.jobs.builders import OBSERVE, a_job, a_job_situation, a_spec, case, ids, table

ORDERS_ONLY = {"orders_only": True}


def an_update(ordered=False, is_removed=False, **situation):
    spec = None if is_removed else a_spec()
    return JobUpdate(a_job(ordered=ordered), spec, a_job_situation(**situation))


@table(
    case("nothing in repair mode", None),
    case("nothing in restart mode", None, fleet={"mode": "restart"}),
    case("nothing in ask mode", None, fleet={"mode": "ask"}),
    case("observe mode", "observe", fleet=OBSERVE),
    case("not observe mode, after a start", None, fleet=OBSERVE, ordered=True),
    case("a dry run, even after a start", "observe", within={"dry_run": True}, ordered=True),
    case("having left the config", "removed", is_removed=True),
    case("serving another order", "unattended", within=ORDERS_ONLY),
    case("not serving its own start", None, within=ORDERS_ONLY, ordered=True),
)
def test_what_forbids_launches_and_stops(given, expected):
    block = an_update(**given).check_may_act()
    assert (block and block.code) == expected


@table(
    case("nothing in repair mode", None),
    case("observe mode, even after a start", "observe", fleet=OBSERVE, ordered=True),
    case("serving its own start", "unattended", within=ORDERS_ONLY, ordered=True),
    case("having left the config", "removed", is_removed=True),
)
def test_what_forbids_ending_work_that_runs(given, expected):
    block = an_update(**given).check_may_end_work()
    assert (block and block.code) == expected


@table(
    case("one that was never checked", ids("vm0"), checked={}),
    case("one that was checked too early", ids("vm0"), checked={"id-vm0": NOW - 1}),
    case("not one whose read is being retried", set(), checked={}, unreadable=ids("vm0")),
)
def test_a_machine_with_no_fresh_check_is_not_relied_on(given, expected):
    update = an_update(**given)
    assert not update.are_checked(ids("vm0"), NOW)
    assert update.to_check == expected


def test_a_decision_is_woken_by_its_earliest_wait():
    update = an_update()
    assert update.has_reached(NOW)
    assert not update.has_reached(NOW + 5)
    assert not update.has_reached(NOW + 9)
    assert update.wake_at == NOW + 5
