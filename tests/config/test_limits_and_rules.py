"""The [fleet.limits] and [rules] tables."""

import pytest
from pydantic import ValidationError

from fleetwatch.model.health import Symptom
from fleetwatch.policy.findings import judge
from tests.policy.builders import a_fleet, cases


@pytest.mark.parametrize(
    ("at_once", "machines", "limit"),
    [
        ("20%", 44, 8),
        ("12.5%", 80, 10),
        ("29 %", 100, 29),
        ("1%", 5, 1),
        ("100%", 7, 7),
        (3, 99, 3),
    ],
)
def test_at_once_is_a_share_or_a_number(at_once, machines, limit):
    assert a_fleet(limits={"at_once": at_once}).limits.at_once.of(machines) == limit


@pytest.mark.parametrize(
    ("key", "values", "error"),
    [
        ("at_once", ["0%", "101%"], 'above "0%" and at most "100%"'),
        ("at_once", [0.2, "2", "-5%", "half", True, [], "9" * 5000 + "%"], 'such as "20%"'),
        ("at_once", [0, -1], "at least 1"),
        ("per_machine", [0, -3], 'set mode = "restart"'),
        ("per_day", ["10", 1.5, True], "a whole number"),
        ("per_day", [10**30], "at most"),
        ("per", [6, "soon"], "is not a duration"),
        ("per", ["0h"], "longer than zero"),
    ],
)
def test_nonsense_in_limits_is_refused(key, values, error):
    for value in values:
        with pytest.raises(ValidationError, match=error):
            a_fleet(limits={key: value})


@cases(
    "rules, code, verdict",
    {
        "a pattern covers its codes": ({"ecc.*": "warn"}, "ecc.grew", "warn"),
        "and no others": ({"ecc.*": "warn"}, "job.ecc", "move"),
        "written as a table": ({"ecc": {"*": "warn"}}, "ecc.grew", "warn"),
        "a star may come first": ({"*.ecc": "warn"}, "job.ecc", "warn"),
        "a code's own entry wins": ({"ecc.grew": "reboot", "ecc.*": "warn"}, "ecc.grew", "reboot"),
        "then the longest pattern": ({"ecc.g*": "move", "*": "warn"}, "ecc.grew", "move"),
        "then the mildest": ({"ecc.*": "warn", "*grew": "move"}, "ecc.grew", "warn"),
        "xid.* leaves out Xids with a rule": ({"xid.*": "reboot"}, "xid.13", "healthy"),
        "but covers the rest": ({"xid.*": "reboot"}, "xid.999", "reboot"),
        "another pattern covers them all": ({"xid.[0-9]*": "warn"}, "xid.79", "warn"),
        "the user's own checks": ({"check.nccl*": "healthy"}, "check.nccl-ring", "healthy"),
    },
)
def test_patterns_in_rules(rules, code, verdict):
    assert judge(Symptom(code, ""), a_fleet(rules=rules)).verdict == verdict


@pytest.mark.parametrize("pattern", ["eec.*", "ECC.*", "ecc.[", "xid.x*"])
def test_a_pattern_that_matches_nothing_is_refused(pattern):
    with pytest.raises(ValidationError, match="matches no finding code"):
        a_fleet(rules={pattern: "warn"})
