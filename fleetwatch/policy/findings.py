"""From a symptom to a finding, by the table of rules and the user's overrides."""

from fleetwatch.config.rules import override_for
from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Finding, Symptom, Urgency, Verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Need
from fleetwatch.model.rules import EvidenceSource, Rule, rule_for

_NO_RULE = Rule(Verdict.WARN, "")
# The keys of a symptom's evidence that say what it is about.
_SUBJECTS = ("gpu", "bus_id", "path", "unit", "part", "id", "relayed", "port", "severity")


def judge(symptom: Symptom, fleet: Fleet) -> Finding:
    """Give a symptom the verdict of its rule, or of the user's override."""
    override = override_for(symptom.code, fleet.rules)
    verdict = override or symptom.verdict or rule_of(symptom.code).verdict
    if (
        symptom.verdict
        and not symptom.code.startswith("xid.")
        and verdict.rank < symptom.verdict.rank
    ):
        verdict = symptom.verdict  # a check that merely timed out must never become an action
    return Finding(symptom.code, verdict, symptom.message, symptom.evidence)


def rule_of(code: str) -> Rule:
    return rule_for(code) or _NO_RULE  # a stored finding may have a code that is no longer used


def is_first_hand(code: str) -> bool:
    return rule_of(code).source is EvidenceSource.FIRST_HAND


def spoils_work(fault: Finding) -> bool:
    """Whether the fault stops useful work: first-hand, `now`, and a fault by a built-in rule."""
    is_ours = rule_of(fault.code).verdict.is_fault and is_first_hand(fault.code)
    return is_ours and fault.urgency is Urgency.NOW


def has_work_spoiling_fault(record: MachineRecord) -> bool:
    return any(map(spoils_work, record.faults))


def is_users_own(code: str, fleet: Fleet) -> bool:
    """Whether the user's own rule, pattern or check gives this code its verdict."""
    return code.startswith(("pattern.", "check.")) or override_for(code, fleet.rules) is not None


def fault_key(symptom: Symptom | Finding | Need) -> tuple[object, ...]:
    """What makes two symptoms or findings the same fault: the code, and what it is about."""
    return symptom.code, *(symptom.evidence.get(subject) for subject in _SUBJECTS)
