"""Holds under an old name, from a fleet's renaming until its first listing passes them on."""

from collections.abc import Iterable, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.orders import Hold
from fleetwatch.store.store import Store


async def heirs(
    holds: Iterable[Hold], fleets: Sequence[Fleet], store: Store
) -> dict[Hold, set[str]]:
    """For each hold on a fleet that has left the config: the fleets that select its machines."""
    names, found = {fleet.name for fleet in fleets}, {}
    for hold in holds:
        if hold.machine_id is None and hold.fleet not in names:
            machines = [record.machine for record in (await store.load(hold.fleet))[1]]
            found[hold] = {fleet.name for fleet in fleets if any(map(fleet.selects, machines))}
    return found
