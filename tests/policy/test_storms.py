"""Storms, against "Bounded harm" in docs/safety.md."""

from dataclasses import replace

import pytest

from fleetwatch.model.fleet_record import FleetRecord, Storm
from fleetwatch.model.health import Urgency
from fleetwatch.model.machine_record import Probation
from fleetwatch.model.repair import BlockCode, RepairEnding
from fleetwatch.model.vacancies import Vacancy, VacancyCause
from fleetwatch.policy import storms
from fleetwatch.policy.situation import Peers
from tests.policy.builders import (
    HOUR,
    MINUTE,
    NOW,
    a_finding,
    a_need,
    a_record,
    a_repair,
    a_situation,
    an_attempt,
    cases,
    counts_of,
)

CODE = "xid.79"
FAULTY = a_record(CODE, faulty_since=NOW - HOUR)
ON_TRIAL = a_record(CODE, repair=a_repair())
BUSY = a_record(a_finding(CODE, urgency=Urgency.IDLE), busy=True)
SILENT = a_record("ssh.unreachable")
CALM, STORMY = FleetRecord(), FleetRecord(storms={CODE: Storm()})


@cases(
    "before, records, expected",
    {
        "over 30% begins one": (CALM, [FAULTY] * 4, ["fleet.storm"]),
        "30% does not": (CALM, [FAULTY] * 3, []),
        "faults that are not due do not": (CALM, [BUSY] * 8, []),
        "different faults do not add up": (CALM, [FAULTY, a_record("xid.48")] * 3, []),
        "it is logged once": (STORMY, [FAULTY] * 4, []),
        "it lasts while any repair is due": (STORMY, [FAULTY, BUSY, BUSY, BUSY], []),
        "it ends when few show the fault": (STORMY, [FAULTY] * 2, ["fleet.storm_over"]),
        "when most are silent we suspect ourselves": (CALM, [SILENT] * 6, ["fleet.silent"]),
        "half is not most": (CALM, [SILENT] * 5, []),
        "that ends when they answer": (FleetRecord(silent=True), [SILENT], ["fleet.answering"]),
    },
)
def test_storms_in_a_fleet_of_ten(before, records, expected):
    _, events = storms.review(before, "tiles", counts_of(*records, healthy=10 - len(records)))
    assert [event.event for event in events] == expected


@cases(
    "storm, others, is_blocked",
    {
        "one machine is tried": (Storm(), [], False),
        "only one": (Storm(), [ON_TRIAL], True),
        "one on probation is still the trial": (
            Storm(),
            [a_record(probation=Probation((CODE,), NOW))],
            True,
        ),
        "a success admits one more": (Storm(batch=2), [ON_TRIAL], False),
        "none during the pause after a failure": (Storm(retry_at=NOW + 1), [], True),
        "another machine after the pause": (Storm(retry_at=NOW, tried=("other",)), [], False),
        "the failed trial lets others go first": (
            Storm(retry_at=NOW, tried=(FAULTY.machine.id,)),
            [],
            True,
        ),
        "but not for ever": (Storm(retry_at=NOW - HOUR, tried=(FAULTY.machine.id,)), [], False),
    },
)
def test_who_is_repaired_in_a_storm(storm, others, is_blocked):
    situation = a_situation(
        state=FleetRecord(storms={CODE: storm}), counts=counts_of(FAULTY, *others)
    )
    assert (storms.check_storm(FAULTY, a_need(), situation) is not None) is is_blocked


def test_an_urgent_fault_does_not_wait_for_the_storm_of_a_mild_one():
    state = FleetRecord(storms={"ecc.unrepaired": Storm(retry_at=NOW + HOUR)})
    record = a_record(CODE, "ecc.unrepaired")
    assert storms.check_storm(record, a_need(), a_situation(state=state)) is None


@cases(
    "age, others, is_blocked",
    {
        "a first case goes at once": (1, [], False),
        "a second waits until all are probed": (1, [ON_TRIAL], True),
        "which takes one interval": (30, [ON_TRIAL], False),
    },
)
def test_before_a_storm_can_show(age, others, is_blocked):
    record = a_record(CODE, faulty_since=NOW - age)
    block = storms.check_storm(record, a_need(), a_situation(counts=counts_of(record, *others)))
    assert (block is not None) is is_blocked


def after_trial(storm, ending, **fields):
    ended = a_record(attempts=(an_attempt(ending=ending, ago=MINUTE),), **fields)
    state, counts = FleetRecord(storms={CODE: storm}), counts_of(FAULTY, FAULTY, FAULTY)
    return storms.after_trials(state, "tiles", counts, [(ON_TRIAL, ended)], NOW)[0].storms[CODE]


@cases(
    "before, ending, batch, retry_at",
    {
        "a success admits one more": (Storm(2), RepairEnding.SUCCEEDED, 3, 0),
        "a cancelled repair shows nothing": (Storm(2), RepairEnding.CANCELLED, 2, 0),
        "a failure pauses for 15 minutes": (Storm(4), RepairEnding.FAILED, 1, NOW + 15 * MINUTE),
        "the pause doubles": (Storm(failures=1), RepairEnding.FAILED, 1, NOW + 30 * MINUTE),
        "up to 4 hours": (Storm(failures=9), RepairEnding.FAILED, 1, NOW + 4 * HOUR),
    },
)
def test_what_a_trial_decides(before, ending, batch, retry_at):
    storm = after_trial(before, ending)
    assert storm.batch == batch
    assert storm.retry_at == retry_at


def test_a_trial_on_probation_admits_no_more_yet():
    storm = after_trial(Storm(), RepairEnding.SUCCEEDED, probation=Probation((CODE,), NOW))
    assert storm.batch == 1


@cases(
    "code, in_storm, expected",
    {
        "a log line, which any boot erases": ("job.ecc", True, Probation(("job.ecc",), NOW)),
        "not outside a storm": ("job.ecc", False, None),
        "not a count that outlasts a boot": ("ecc.unrepaired", True, None),
    },
)
def test_which_repairs_are_followed_by_probation(code, in_storm, expected):
    situation = a_situation(state=FleetRecord(storms={code: Storm()} if in_storm else {}))
    assert storms.probation(a_repair(a_need(code=code)), situation) == expected


@cases(
    "codes, minutes, working_since, busy, is_over",
    {
        "it has worked for 9 minutes": ([], 20, NOW - 9 * MINUTE, True, False),
        "it has worked for 10": ([], 20, NOW - 10 * MINUTE, True, True),
        "it has had no work for 29 minutes": ([], 29, None, False, False),
        "it has had no work for 30": ([], 30, None, False, True),
        "the fault is back": ([CODE], 1, None, True, True),
    },
)
def test_when_probation_ends(codes, minutes, working_since, busy, is_over):
    record = a_record(*codes, probation=Probation((CODE,), NOW - minutes * MINUTE, working_since))
    assert (storms.probation_after_probe(record, busy, NOW) is None) is is_over


@cases(
    "after, batch, failures",
    {
        "it has worked without the fault": (a_record(), 2, 0),
        "the fault is back": (FAULTY, 1, 1),
        "it could not be judged": (SILENT, 1, 0),
    },
)
def test_the_end_of_probation_decides_the_trial(after, batch, failures):
    changed = [(a_record(probation=Probation((CODE,), NOW)), after)]
    state, _ = storms.after_trials(STORMY, "tiles", counts_of(after), changed, NOW)
    assert state.storms[CODE].batch == batch
    assert state.storms[CODE].failures == failures


def test_a_failed_trial_with_another_fault_still_waits_for_its_storm():
    record = a_record("xid.48", attempts=(an_attempt(),))
    state = FleetRecord(storms={CODE: Storm(retry_at=NOW + 1, tried=(record.machine.id,))})
    block = storms.check_storm(record, a_need(code="xid.48"), a_situation(state=state))
    assert block.code is BlockCode.STORM


def test_a_replacement_is_a_trial_too():
    judged = [
        (Vacancy("id", "vm0", VacancyCause.REPLACED, NOW, codes=(CODE,)), RepairEnding.FAILED)
    ]
    state, _ = storms.after_replacements(STORMY, "tiles", counts_of(FAULTY), judged, NOW)
    assert state.storms[CODE].retry_at == NOW + 15 * MINUTE


@cases(
    "probed_ago, others, is_blocked, awaits_peers",
    {
        "a round since the fault frees a second": (1, [ON_TRIAL], False, False),
        "and a third": (1, [ON_TRIAL] * 2, False, False),
        "a fourth waits for the interval": (1, [ON_TRIAL] * 3, True, False),
        "a round that began just before counts": (6, [ON_TRIAL], False, False),
        "an older round does not": (8, [ON_TRIAL], True, True),
        "nor one that found it on much of its sample": (1, [ON_TRIAL, *[FAULTY] * 20], True, False),
    },
)
def test_what_a_round_of_probes_frees(probed_ago, others, is_blocked, awaits_peers):
    record = a_record(CODE, faulty_since=NOW - 5)
    counts = counts_of(record, *others, healthy=200)
    situation = a_situation(counts=counts, peers=Peers(probed_at=NOW - probed_ago))
    block = storms.check_storm(record, a_need(), situation)
    assert (block is not None) is is_blocked
    assert storms.awaits_peers(replace(record, block=block), situation) is awaits_peers


@pytest.mark.parametrize(("others", "is_enough"), [(0, True), (1, True), (2, False)])
def test_a_sample_frees_a_repair_only_while_its_fault_is_rare(others, is_enough):
    record = a_record(CODE, faulty_since=NOW - 1)
    counts = counts_of(record, ON_TRIAL, *[FAULTY] * others, healthy=200)
    situation = a_situation(counts=counts, peers=Peers(sampled_at=NOW))
    block = storms.check_storm(record, a_need(), situation)
    assert (block is None) is is_enough
    assert storms.awaits_peers(replace(record, block=block), situation) is not is_enough
