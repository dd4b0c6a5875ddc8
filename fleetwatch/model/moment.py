"""A time, by both of the clocks that fleetwatch keeps."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Moment:
    """Deadlines and budgets go by the steady clock, which never jumps. People see wall time."""

    steady: float
    wall: float

    @property
    def skew(self) -> float:
        """How far the wall clock has jumped ahead. Rounded, so that it is the same each time."""
        return round(self.wall - self.steady, -1)

    def to_wall(self, steady: float) -> float:
        return steady + self.wall - self.steady
