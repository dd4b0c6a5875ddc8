"""One steady clock for every host: the database's, plus an origin that is stored in it.

Reading the clock needs no round trip. It is the time since this host booted, plus an offset that
each renewal of the lease corrects.
"""

import math
import time

from fleetwatch.model.moment import Moment
from fleetwatch.store.clock import since_boot
from fleetwatch.store.database import Transaction
from fleetwatch.store.postgres.connection import NOW

_OURS = "boot_id = 'database'"
READING = f"(SELECT origin + {NOW} FROM clocks WHERE {_OURS})"
_TICK = 1e-6
SLACK = 2  # seconds by which two readings may differ before it counts as a jump


class SharedClock:
    """This process's copy of the database's steady clock. It never goes back."""

    def __init__(self) -> None:
        self._offset = self._latest = -math.inf  # until it is first corrected

    def __call__(self) -> Moment:
        # Never return the same time twice: `CachingStore` detects changes by a record's `saved_at`.
        self._latest = max(self._latest + _TICK, self._offset + since_boot())
        return Moment(self._latest, time.time())

    def correct(self, reading: float, asked_at: float) -> None:
        """Adjust the offset as little as possible to fit a reading taken since `asked_at`."""
        least, most = reading - since_boot(), reading - asked_at
        self._offset = min(max(self._offset, least), most)


def install(db: Transaction) -> None:
    db.execute("INSERT INTO clocks VALUES ('database', 0)")


def set_to(db: Transaction, steady: float) -> None:
    db.execute(f"UPDATE clocks SET origin = ? - {NOW} WHERE {_OURS}", (steady,))


def keep_from_going_back(db: Transaction, steady: float) -> None:
    """Move the database's steady clock forward to `steady`, if it has fallen behind.

    That happens when the server's clock is set back, or a standby with a slow clock takes over.
    """
    db.execute(
        f"UPDATE clocks SET origin = ? - {NOW} WHERE {_OURS} AND origin + {NOW} < ?",
        (steady, steady - SLACK),
    )
