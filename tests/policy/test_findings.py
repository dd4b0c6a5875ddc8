"""From a symptom to a verdict, against docs/verdicts.md."""

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.policy import findings
from tests.policy.builders import a_finding, a_fleet, cases


@cases(
    "code, own_verdict, rules, verdict",
    {
        "by its rule": ("xid.79", None, {}, "move"),
        "an application's own fault is healthy": ("xid.13", None, {}, "healthy"),
        "an Xid with no rule only warns": ("xid.999", None, {}, "warn"),
        "a code that is no longer used only warns": ("gone.code", None, {}, "warn"),
        "an override": ("xid.79", None, {"xid.79": "warn"}, "warn"),
        "a family's override covers Xids with no rule": (
            "xid.999",
            None,
            {"xid.*": "move"},
            "move",
        ),
        "but not those with one": ("xid.13", None, {"xid.*": "move"}, "healthy"),
        "a line may be milder than its Xid": ("xid.149", Verdict.WARN, {}, "warn"),
        "but an override covers it too": ("xid.149", Verdict.WARN, {"xid.149": "move"}, "move"),
        "a check brings its own verdict": ("check.disk", Verdict.MOVE, {}, "move"),
        "which an override can make milder": (
            "check.disk",
            Verdict.MOVE,
            {"check.*": "warn"},
            "warn",
        ),
        "but never worse": ("check.disk", Verdict.UNKNOWN, {"check.*": "move"}, "unknown"),
    },
)
def test_the_verdict_of_a_symptom(code, own_verdict, rules, verdict):
    symptom = Symptom(code, "seen", verdict=own_verdict)
    assert findings.judge(symptom, a_fleet(rules=rules)).verdict == verdict


@cases(
    "fault, expected",
    {
        "a first-hand urgent fault": (a_finding("xid.79"), True),
        "not one that work survives": (a_finding("ecc.unrepaired"), False),
        "not a job's log": (a_finding("job.ecc"), False),
        "not silence": (a_finding("ssh.never_up"), False),
        "not the user's check": (a_finding("check.disk", Verdict.MOVE), False),
        "not a warning that the user made a fault": (a_finding("xid.94", Verdict.MOVE), False),
    },
)
def test_what_spoils_work(fault, expected):
    assert findings.spoils_work(fault) is expected


def test_a_fault_is_known_by_its_code_and_card_and_not_by_its_count():
    first = findings.fault_key(a_finding("xid.48", gpu=0, count=1))
    assert first == findings.fault_key(a_finding("xid.48", gpu=0, count=2))
    assert first != findings.fault_key(a_finding("xid.48", gpu=1, count=1))


@cases(
    "rules, verdicts",
    {
        "the released code covers both": ({"cloud.degraded": "move"}, ["move", "move"]),
        "the new code stands alone": ({"cloud.accelerator_impaired": "move"}, ["move", "warn"]),
        "its own entry wins": (
            {"cloud.degraded": "move", "cloud.accelerator_impaired": "warn"},
            ["warn", "move"],
        ),
    },
)
def test_overrides_of_the_accelerator_and_application_checks(rules, verdicts):
    symptoms = Symptom("cloud.accelerator_impaired", ""), Symptom("cloud.degraded", "")
    assert [
        findings.judge(symptom, a_fleet(rules=rules)).verdict for symptom in symptoms
    ] == verdicts
