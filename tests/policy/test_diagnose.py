"""From a probe and a history to findings."""

from fleetwatch.model.health import EccCounts, ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom
from fleetwatch.policy.diagnose import diagnose, diagnose_alone
from tests.policy.builders import (
    BOOT,
    NOW,
    a_gpu,
    a_machine,
    a_probe_result,
    a_record,
    a_situation,
    cases,
)

XID_79 = Symptom("xid.79", "lost")
REMEMBERS_XID = a_record(noted=(LoggedSymptom(XID_79, BOOT, NOW),))
OLD_ERRORS = a_gpu(lifetime=EccCounts(28))


@cases(
    "result, record, expected",
    {
        "nothing wrong": (a_probe_result(), a_record(), []),
        "an earlier probe's findings do not last": (a_probe_result(), a_record("smi.failed"), []),
        "every GPU counts": (
            a_probe_result(gpus=(a_gpu(), OLD_ERRORS)),
            a_record(),
            ["ecc.unrepaired"],
        ),
        "the cloud's symptoms count": (
            a_probe_result(),
            a_record(machine=a_machine(symptoms=(Symptom("cloud.impaired", ""),))),
            ["cloud.impaired"],
        ),
        "a line of this boot counts": (a_probe_result(), REMEMBERS_XID, ["xid.79"]),
        "not against another boot": (a_probe_result(boot_id="next"), REMEMBERS_XID, []),
        "nor when the boot is unknown": (
            a_probe_result("ssh.unreachable", boot_id=None, gpus=None),
            REMEMBERS_XID,
            ["ssh.unreachable"],
        ),
        "worst first, then most urgent": (
            a_probe_result("ecc.off", "smi.timeout", "xid.119", "ecc.remap_failed", "xid.79"),
            a_record(),
            ["xid.79", "ecc.remap_failed", "xid.119", "smi.timeout", "ecc.off"],
        ),
    },
)
def test_the_findings_of_a_probe(result, record, expected):
    assert [finding.code for finding in diagnose(result, record, a_situation())] == expected


def test_a_saved_job_log_is_judged_by_its_lines():
    [finding] = diagnose_alone(ProbeResult(logged=(Symptom("job.ecc", "ECC error"),)))
    assert finding.verdict is Verdict.MOVE
