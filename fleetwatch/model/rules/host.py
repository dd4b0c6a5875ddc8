"""What the host, its cloud's notices and the user's own checks show."""

from fleetwatch.model.health import Verdict
from fleetwatch.model.rules.rule import Rule

RULES: dict[str, Rule] = {}
