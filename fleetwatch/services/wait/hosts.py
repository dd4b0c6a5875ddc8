"""`fleetwatch hosts`: the machines that are good just now."""

import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from fleetwatch import app
from fleetwatch.cli import targets
from fleetwatch.cli.process import Unreachable
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import count
from fleetwatch.policy import gate, listing
from fleetwatch.services.wait import look
from fleetwatch.services.wait.handover import Handover
from fleetwatch.store.errors import StoreError


async def run(name: str, config_file: Path | None, handover: Handover) -> ExitCode:
    config = app.read_config(config_file)
    fleet = targets.fleet_named(name, config)
    handover.check()
    async with AsyncExitStack() as stack:
        state = None
        with suppress(StoreError):  # there may be none yet; the look will meet any worse trouble
            state = await stack.enter_async_context(app.opened(config, create=False))
        view = await look.afresh(config, fleet, state.store if state else None)
    if view.trouble:
        raise Unreachable(f"fleet {fleet.name} cannot be read: {view.trouble}")
    now = state.clock().steady if state else time.time()
    scene = gate.Scene(fleet, now, view.records, view.holds)
    tally = gate.tally(scene, at_least=1)
    listed = len(tally.good) + len(tally.missing)
    summary = f"{len(tally.good):,} good, of {count(listed, 'machine')}."
    if not listed:
        summary = f"Fleet {fleet.name} is empty: {listing.EMPTY}."
    return handover.finish(scene, tally, ExitCode(not tally.is_enough), [summary])
