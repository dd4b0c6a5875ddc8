"""A fleet's mode: how much fleetwatch may do there without a person's order."""

from enum import StrEnum


class Mode(StrEnum):
    """Each mode allows all that the one before it does. The values are public."""

    OBSERVE = "observe"
    RESTART = "restart"
    ASK = "ask"
    REPAIR = "repair"

    @property
    def acts(self) -> bool:
        """Whether it starts what was evicted or is owed a start, and runs `ready` and jobs."""
        return self is not Mode.OBSERVE

    @property
    def may_repair(self) -> bool:
        """Whether it takes a faulty machine out of work: at once, or once a person approves.

        Such a mode drains for a first-hand `now` fault without asking.
        """
        return self in (Mode.ASK, Mode.REPAIR)

    @property
    def repairs_unasked(self) -> bool:
        """Whether a repair, and all that leads up to it, needs no approval."""
        return self is Mode.REPAIR
