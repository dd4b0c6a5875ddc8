"""Diagnose a saved file, for `inspect`.

With no history, config or peers, the rules alone decide. The findings are those of
`diagnose.diagnose_alone`, whose imports would double the time that `inspect` takes.
"""

from fleetwatch.model.health import Finding, ProbeResult, Symptom, Urgency, short_bus_id
from fleetwatch.model.rules import rule_for
from fleetwatch.policy.card_symptoms import symptoms_of_card


def diagnose_saved(result: ProbeResult) -> tuple[Finding, ...]:
    """The file's findings, worst first."""
    of_cards = (found for gpu in result.gpus or () for found in symptoms_of_card(gpu, None, None))
    contained = {
        symptom.evidence["bus_id"] for symptom in result.logged if symptom.code == "xid.94"
    }
    findings = []
    for symptom in (*result.symptoms, *of_cards, *result.logged):
        rule = rule_for(symptom.code)
        assert rule, symptom.code
        if rule.is_met_by(symptom):
            verdict = symptom.verdict or rule.verdict
            usual = Urgency.IDLE if _is_contained(symptom, contained) else rule.urgency
            urgency = usual if verdict.is_fault else None
            findings.append(
                Finding(symptom.code, verdict, symptom.message, symptom.evidence, urgency)
            )
    findings.sort(key=lambda finding: (finding.verdict.rank, finding.urgency is not Urgency.NOW))
    return tuple(findings)


def _is_contained(symptom: Symptom, contained: set[str]) -> bool:
    """Whether these are ECC errors that an Xid 94 on the same card explains."""
    is_count = symptom.code == "ecc.uncorrectable"
    return is_count and short_bus_id(symptom.evidence["bus_id"]) in contained
