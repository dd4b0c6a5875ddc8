"""Read each account that was meant. One that cannot be read does not stop the others."""

import asyncio
from collections.abc import Sequence

from fleetwatch.clouds.discovery import Ask, Keys, Place
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.services.init.options import blaming_options, discoveries

_AT_ONCE = 4


async def read_places(accounts: Sequence[Keys], ask: Ask) -> list[Place]:
    """Every place in these accounts, with its machines or with why it could not be read."""
    with blaming_options():
        places = [place for keys in accounts for place in await _places_in(keys, ask)]
        slots = asyncio.Semaphore(_AT_ONCE)

        async def read(place: Place) -> list[Place]:
            if place.problem:
                return [place]
            async with slots:
                discovery = discoveries()[place.keys["cloud"]]
                return await discovery.read(place, is_only_place=len(places) == 1)

        return [place for parts in await asyncio.gather(*map(read, places)) for place in parts]


async def _places_in(keys: Keys, ask: Ask) -> list[Place]:
    try:
        return await discoveries()[keys["cloud"]].places(keys, ask)
    except CloudError as error:
        return [Place(keys["cloud"], keys, problem=error.failure.message)]
