"""Whose evidence it is, against "Evidence" in docs/verdicts.md."""

from dataclasses import replace

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.health import Gpu, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom
from fleetwatch.policy import evidence
from fleetwatch.policy.situation import Peers
from tests.policy.builders import (
    BOOT,
    HOUR,
    MINUTE,
    NOW,
    a_finding,
    a_fleet,
    a_machine,
    a_probe_result,
    a_record,
    a_situation,
    cases,
    counts_of,
)


def line(code="job.ecc", *, local=True, relayed=False, **fields):
    symptom = Symptom(code, code, {"local": local, "relayed": relayed})
    return LoggedSymptom(symptom, BOOT, NOW, **{"compared": True} | fields)


PROBE = a_probe_result()
NO_COUNTERS = a_probe_result(gpus=(Gpu(0),))
NO_GPU = a_probe_result(gpus=None, has_smi=False)


@cases(
    "logged, beside, result, verdict",
    {
        "the kernel's log is enough": (line("xid.79", compared=False), [], PROBE, "move"),
        "not before its peers are compared": (line(compared=False), ["xid.48"], PROBE, "warn"),
        "never if a peer shows it too": (line(shared=True), ["xid.48"], PROBE, "warn"),
        "never, even for the user's pattern": (
            line("pattern.mine", shared=True),
            [],
            PROBE,
            "warn",
        ),
        "the user's own pattern": (line("pattern.mine", relayed=True), [], PROBE, "move"),
        "not if it is relayed": (line(relayed=True), ["xid.48"], PROBE, "warn"),
        "beside a fault of the cards": (line(local=False), ["ecc.unrepaired"], PROBE, "move"),
        "a fault on the disk is not the cards'": (line(), ["driver.mismatch"], PROBE, "warn"),
        "not from a shared disk": (line(local=False, readings=2), [], PROBE, "warn"),
        "not with no GPU": (line(readings=2), [], NO_GPU, "warn"),
        "where the cards have no counters": (line(), [], NO_COUNTERS, "move"),
        "not once, beside clean counters": (line(), [], PROBE, "warn"),
        "found by two probes": (line(readings=2), [], PROBE, "move"),
    },
)
def test_whether_a_log_line_leads_to_a_repair(logged, beside, result, verdict):
    fault = a_finding(logged.symptom.code, Verdict.MOVE, **logged.symptom.evidence)
    found = [fault, *map(a_finding, beside)]
    weighed = evidence.weigh(found, result, a_record(noted=(logged,)), a_situation())
    assert weighed[0].verdict == verdict


SILENCE = a_probe_result("ssh.unreachable", answered=False, boot_id=None, gpus=None)
SILENT = a_record("ssh.unreachable")
PEERS_ANSWER = a_situation(
    counts=counts_of(SILENT, healthy=4), peers=Peers(probed_at=NOW, answered_at=NOW)
)
MOST_ARE_SILENT = replace(PEERS_ANSWER, counts=counts_of(SILENT, SILENT, healthy=1))
OLD_ANSWERS = replace(PEERS_ANSWER, now=NOW + HOUR)
EC2 = Ec2Fleet(name="tiles", cloud="ec2", region="us-east-1", all=True)


@cases(
    "record, minutes, result, situation, verdict",
    {
        "not for 4 minutes": (a_record(), 4, PROBE, PEERS_ANSWER, "warn"),
        "for 5 minutes": (a_record(), 5, PROBE, PEERS_ANSWER, "move"),
        "at once, if it alone is silent": (SILENT, 0, SILENCE, PEERS_ANSWER, "move"),
        "not if its peers are silent too": (SILENT, 0, SILENCE, MOST_ARE_SILENT, "warn"),
        "not if it has never answered": (
            replace(SILENT, booted_at=None),
            0,
            SILENCE,
            PEERS_ANSWER,
            "warn",
        ),
        "on bare metal it must outlast a boot": (
            a_record(machine=a_machine(size="g4dn.metal")),
            20,
            PROBE,
            a_situation(fleet=EC2),
            "warn",
        ),
    },
)
def test_when_a_failed_host_check_is_enough(record, minutes, result, situation, verdict):
    record = replace(record, host_failing_since=NOW - minutes * MINUTE)
    [finding] = evidence.weigh([a_finding("cloud.host_failed")], result, record, situation)
    assert finding.verdict == verdict


NEVER_UP = replace(SILENT, unanswered_since=NOW - 6 * MINUTE)
IMPAIRED = replace(SILENT, machine=a_machine(symptoms=(Symptom("cloud.impaired", ""),)))


@cases(
    "record, situation, expected",
    {
        "silence alone is no fault": (SILENT, PEERS_ANSWER, []),
        "a new boot that never offers SSH": (NEVER_UP, PEERS_ANSWER, ["ssh.never_up"]),
        "not within the time for a boot": (
            replace(SILENT, unanswered_since=NOW - 4 * MINUTE),
            PEERS_ANSWER,
            [],
        ),
        "it gets one reboot only": (
            replace(SILENT, unanswered_since=NOW - 2 * HOUR, rebooted_for_silence=True),
            PEERS_ANSWER,
            [],
        ),
        "not when most are silent": (NEVER_UP, MOST_ARE_SILENT, []),
        "not on its peers' old answers": (NEVER_UP, OLD_ANSWERS, []),
        "impaired, and silent at two probes": (IMPAIRED, PEERS_ANSWER, ["ssh.impaired"]),
        "not at one probe": (replace(IMPAIRED, findings=()), PEERS_ANSWER, []),
        "once only, if it has never answered": (
            replace(IMPAIRED, booted_at=None, rebooted_for_silence=True),
            PEERS_ANSWER,
            [],
        ),
    },
)
def test_when_silence_is_a_fault(record, situation, expected):
    symptoms = evidence.symptoms_of_silence(SILENCE, record, situation)
    assert [symptom.code for symptom in symptoms] == expected


@cases(
    "record, situation, expected",
    {
        "for a silent boot": (NEVER_UP, OLD_ANSWERS, True),
        "not if they have just answered": (NEVER_UP, PEERS_ANSWER, False),
        "not for silence that can lead to nothing": (SILENT, OLD_ANSWERS, False),
    },
)
def test_when_the_peers_must_be_probed(record, situation, expected):
    assert evidence.awaits_peers(SILENCE, record, situation) is expected


@cases(
    "record, fleet, minutes",
    {
        "most machines": (a_record(), a_fleet(), 5),
        "several GPUs": (a_record(most_gpus=8), a_fleet(), 15),
        "bare metal": (a_record(machine=a_machine(size="g4dn.metal")), EC2, 25),
        "1.5 times its slowest boot": (a_record(boot_took=20 * MINUTE), a_fleet(), 30),
        "up to an hour": (a_record(boot_took=50 * MINUTE), a_fleet(), 60),
        "twice as long after a reboot for silence": (
            a_record(rebooted_for_silence=True),
            a_fleet(),
            10,
        ),
        "an hour while initializing": (a_record(machine=a_machine(initializing=True)), EC2, 60),
        "exactly boot_grace, if it is set": (a_record(most_gpus=8), a_fleet(boot_grace="2m"), 2),
    },
)
def test_how_long_a_boot_may_take(record, fleet, minutes):
    assert evidence.allowed_boot_time(record, fleet) == minutes * MINUTE
