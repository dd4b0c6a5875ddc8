"""A report's ranking of repeat offenders."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fleetwatch.model.events import timestamp
from fleetwatch.model.faults import FAULTS, FaultRecord, Offender, OffenderKind
from fleetwatch.model.moment import Moment
from fleetwatch.policy.faults import COUNTED_DAYS
from fleetwatch.store.store import Store
from fleetwatch.util.text import name_list, plain

OFFENDERS_TITLE = f"Repeat offenders in {COUNTED_DAYS} days"


async def read_faults(fleet: str, store: Store, at: Moment) -> list[FaultRecord]:
    """The fleet's faults, found at times by the wall clock."""
    faults = (await store.documents(fleet, FAULTS)).values()
    return [replace(fault, found=at.to_wall(fault.found)) for fault in faults]


def offender_name(offender: Offender) -> str:
    if offender.kind is OffenderKind.MACHINE:
        return plain(f"machine {offender.machines[0]}")
    return plain(f"{offender.kind} {offender.id}, on {name_list(offender.machines)}")


def offenders_json(fleet: str, offenders: Sequence[Offender]) -> list[dict[str, Any]]:
    return [
        {
            "fleet": fleet,
            "kind": offender.kind,
            "id": offender.id,
            "faults": offender.faults,
            "last_found": timestamp(offender.last_found),
            "machines": offender.machines,
            "codes": offender.codes,
        }
        for offender in offenders
    ]
