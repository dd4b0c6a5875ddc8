"""Which categories a machine is counted in."""

from dataclasses import replace

from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.machine_record import IdleWait, Probation
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.vacancies import Vacancy, VacancyCause
from fleetwatch.policy import disruption_budget, fleet_counts
from fleetwatch.policy.fleet_counts import (
    ANSWERING,
    ON_PROBATION,
    REPAIR_DUE,
    RUNNING,
    SHOWS,
    SILENT,
    SILENT_SINCE_BOOT,
    UNDER_REPAIR,
)
from tests.policy.builders import (
    NOW,
    a_finding,
    a_machine,
    a_need,
    a_record,
    a_repair,
    an_off_record,
    an_order,
    cases,
    counts_of,
)

SILENT_MACHINE = a_record("ssh.unreachable")
BOOTING = a_record("ssh.unreachable", booting_since=NOW)


@cases(
    "record, expected",
    {
        "a probed machine answers": (a_record(), {RUNNING, ANSWERING}),
        "one not yet probed is neither": (a_record(findings=None), {RUNNING}),
        "Windows is never probed": (a_record(machine=a_machine(is_windows=True)), {RUNNING}),
        "silent": (SILENT_MACHINE, {RUNNING, SILENT}),
        "a young boot is counted apart": (BOOTING, {RUNNING, SILENT_SINCE_BOOT}),
        "off is not silent": (an_off_record(), set()),
        "one that has left is not counted": (a_record(departed=True), set()),
    },
)
def test_who_runs_and_who_answers(record, expected):
    categories = fleet_counts.categories_of(record)
    assert categories & {RUNNING, ANSWERING, SILENT, SILENT_SINCE_BOOT} == expected


CODE = "ecc.unrepaired"
NEED = a_need(code=CODE)


@cases(
    "record, expected",
    {
        "a warning is no fault": (a_record(a_finding(CODE, Verdict.WARN)), set()),
        "busy, so not due": (a_record(CODE, busy=True), {SHOWS}),
        "urgent, so due": (a_record(a_finding(CODE, urgency=Urgency.NOW)), {SHOWS, REPAIR_DUE}),
        "about to be due": (
            a_record(CODE, idle_wait=IdleWait(NOW, idle_since=NOW)),
            {SHOWS, REPAIR_DUE},
        ),
        "under repair, even while off": (
            an_off_record(repair=a_repair(NEED)),
            {SHOWS, REPAIR_DUE, UNDER_REPAIR},
        ),
        "an ordered repair is no trial": (
            an_off_record(repair=a_repair(replace(NEED, order=an_order(OrderKind.MOVE)))),
            set(),
        ),
        "on probation": (
            a_record(probation=Probation((CODE,), NOW)),
            {SHOWS, REPAIR_DUE, ON_PROBATION},
        ),
        "no probation while off": (an_off_record(probation=Probation((CODE,), NOW)), set()),
    },
)
def test_how_a_fault_is_counted(record, expected):
    categories = fleet_counts.categories_of(record)
    assert {name.removesuffix(CODE) for name in categories if name.endswith(CODE)} == expected


def test_a_machine_that_we_gave_up_is_under_repair_until_its_successor_is_judged():
    judged = Vacancy("id", "vm0", VacancyCause.REPLACED, NOW, codes=(CODE,))
    categories = fleet_counts.categories_of_vacancy(replace(judged, holds_slot=True))
    assert categories >= {disruption_budget.OUT_OF_WORK, UNDER_REPAIR + CODE}
    assert fleet_counts.categories_of_vacancy(judged) == set()


@cases(
    "machines, of, expected",
    {
        "two are never enough": (2, 2, False),
        "30% is not enough": (3, 10, False),
        "three, and over 30%": (3, 9, True),
    },
)
def test_what_is_widespread(machines, of, expected):
    assert fleet_counts.is_widespread(machines, of) is expected


@cases(
    "records, healthy, expected",
    {
        "half answer": ([SILENT_MACHINE] * 2, 2, True),
        "most are silent": ([SILENT_MACHINE] * 3, 2, False),
        "most are silent since booting": ([BOOTING] * 3, 2, False),
        "none has been probed": ([a_record(findings=None)], 0, False),
    },
)
def test_whether_most_machines_answer(records, healthy, expected):
    assert fleet_counts.most_machines_answer(counts_of(*records, healthy=healthy)) is expected
