"""What kernel logs and job logs show."""

from fleetwatch.model.health import Verdict
from fleetwatch.model.rules.rule import Rule

RULES: dict[str, Rule] = {}
