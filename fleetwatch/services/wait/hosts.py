"""`fleetwatch hosts`: the machines that are good just now."""

import time
from contextlib import AsyncExitStack, suppress

from fleetwatch import app
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import count
from fleetwatch.policy import gate, listing
from fleetwatch.services.errors import Unreachable
from fleetwatch.services.wait import fleet_view
from fleetwatch.services.wait.host_list import HostList
from fleetwatch.store.errors import StoreError


async def good_now(fleet: Fleet, config: Config) -> HostList:
    async with AsyncExitStack() as stack:
        state = None
        with suppress(StoreError):  # there may be none yet; the look will meet any worse trouble
            state = await stack.enter_async_context(app.opened(config, create=False))
        view = await fleet_view.afresh(
            fleet_view.rehearser(config), fleet, state.store if state else None
        )
    if view.trouble:
        raise Unreachable(f"fleet {fleet.name} cannot be read: {view.trouble}")
    now = state.clock().steady if state else time.time()
    scene = gate.Scene(fleet, now, view.records, view.holds, config.fleet)
    tally = gate.tally(scene, at_least=1)
    listed = len(tally.good) + len(tally.missing)
    summary = f"{len(tally.good):,} good, of {count(listed, 'machine')}."
    if not listed:
        summary = f"Fleet {fleet.name} is empty: {listing.EMPTY}."
    return HostList(scene, tally, ExitCode.OK if tally.is_enough else ExitCode.ATTENTION, summary)
