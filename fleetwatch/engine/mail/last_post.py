"""The end of a sweep. Its engine has stopped, so waiting for an endpoint lets nothing new begin."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from fleetwatch.config.settings import Config
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.mailbox import MAILBOXES
from fleetwatch.model.moment import Moment
from fleetwatch.model.papers import Filing
from fleetwatch.notify.channels import Channel, configured
from fleetwatch.notify.heartbeat import Heartbeat
from fleetwatch.notify.postman import Postman
from fleetwatch.policy.problems import Problem
from fleetwatch.store.store import Lease, LeaseHeld, LeaseLost, Store
from fleetwatch.util.aio import together

_EACH = 10.0
_IN_ALL = 15.0


async def sign_off(
    config: Config,
    fleets: Sequence[str],
    store: Store,
    clock: Callable[[], Moment],
    holder: str,
    *,
    ping: bool,
) -> list[Problem]:
    """Send what the sweep has to say, and ping if it looked. Returns the dead channels."""
    channels = configured(config)
    rounds = asyncio.gather(*(_send(name, channels, store, clock, holder) for name in fleets))
    if fleets and ping:
        await asyncio.gather(rounds, Heartbeat(config).ping())
    return [
        Problem(fleet, concern, ExitCode.ATTENTION, urgent=True)
        for fleet, concerns in zip(fleets, await rounds, strict=True)
        for concern in concerns
    ]


async def _send(
    fleet: str, channels: Sequence[Channel], store: Store, clock: Callable[[], Moment], holder: str
) -> list[str]:
    """Send what is due, unless another process has the fleet. Returns the concerns."""
    lease: Lease | None = None

    async def file(filings: Sequence[Filing]) -> None:
        assert lease
        await store.commit(lease, clock(), filings=filings)

    async def muster() -> list[Postman]:
        boxes = await store.papers(fleet, MAILBOXES)
        known = [each for each in channels if each.covers(fleet) and each.name in boxes]
        return [Postman(each, fleet, boxes[each.name], file, clock) for each in known]

    async def deliver(postman: Postman) -> None:
        with suppress(TimeoutError, LeaseLost):
            async with asyncio.timeout(_IN_ALL):
                await postman.deliver(_EACH, last_call=True)

    postmen = await muster()
    if any(postman.has_work(last_call=True) for postman in postmen):
        try:
            lease = await store.acquire(fleet, holder)
        except LeaseHeld:
            return []
        try:
            postmen = await muster()  # another may have been and gone
            await together(map(deliver, postmen))  # none may go on once the lease is released
        finally:
            await store.release(lease)
    return [postman.obituary for postman in postmen if postman.obituary]
