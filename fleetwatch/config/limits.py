"""The [fleet.limits] table."""

from fleetwatch.config.table import Table
from fleetwatch.config.values import Duration


class Limits(Table):
    max_wait: Duration | None = None  # for idle, with a fault that running work survives
