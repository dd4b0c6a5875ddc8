"""Holds under an old name, from a fleet's renaming until they are passed on."""

from collections.abc import Iterable, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.orders import Hold
from fleetwatch.store.store import Store


async def successors_by_hold(
    holds: Iterable[Hold], fleets: Sequence[Fleet], store: Store
) -> dict[Hold, set[str]]:
    """For each hold on a fleet that has left the config: the fleets that select its machines.

    If it had no machines, any fleet that is new may be it under another name.
    """
    names, found = {fleet.name for fleet in fleets}, {}
    for hold in holds:
        if hold.machine_id is not None or hold.fleet in names:
            continue
        if (holder := (await store.holders()).get(hold.fleet)) and holder.alive:
            continue  # it is another config's
        if machines := [record.machine for record in (await store.load(hold.fleet))[1]]:
            found[hold] = {fleet.name for fleet in fleets if any(map(fleet.selects, machines))}
        else:
            found[hold] = await _never_listed(names, store)
    return found


async def pass_on_holds(fleets: Sequence[Fleet], store: Store, now: float) -> None:
    """Hold the heirs that are new, even if none of the old machines is left to bring the hold."""
    holds = [hold for hold in (await store.inbox.snapshot("")).holds if hold.stands(now)]
    for hold, names in (await successors_by_hold(holds, fleets, store)).items():
        if new := await _never_listed(names, store):
            await store.inbox.pass_on_hold(hold.fleet, new, now)


async def _never_listed(names: Iterable[str], store: Store) -> set[str]:
    return {name for name in names if (await store.load(name))[0].listed_at is None}
