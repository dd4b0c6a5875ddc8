"""The steady clock: nobody can set it, and all processes on a host agree on it.

It is the time since the host booted, plus an origin that is stored once per boot. PostgreSQL has
its own steady clock, which all hosts agree on.
"""

import time
from collections.abc import Callable
from pathlib import Path

from fleetwatch.model.moment import Moment
from fleetwatch.store.database import Database, Transaction

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


async def steady_clock(database: Database) -> Callable[[], Moment]:
    def work(db: Transaction) -> float:
        boot_id = BOOT_ID.read_text().strip()
        row = db.execute("SELECT origin FROM clocks WHERE boot_id = ?", (boot_id,)).fetchone()
        (latest,) = db.execute("SELECT coalesce(max(saved_at), 0) FROM machines").fetchone()
        if row and row[0] + since_boot() >= latest:
            return float(row[0])
        # A host that boots with its wall clock behind must not turn time back.
        origin: float = max(time.time(), latest) - since_boot()
        db.execute("DELETE FROM clocks")
        db.execute("INSERT INTO clocks VALUES (?, ?)", (boot_id, origin))
        return origin

    origin = await database.run(work)
    return lambda: Moment(origin + since_boot(), time.time())
