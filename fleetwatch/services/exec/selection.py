"""The machines that are meant, as their clouds list them now: a stored address may be another's."""

import asyncio
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Listing
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.values import Endpoint, parse_host
from fleetwatch.model.hostfile import in_order
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.operation import Failure
from fleetwatch.model.placeholders import private_address
from fleetwatch.model.record import Record
from fleetwatch.policy import limit
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.services import targets
from fleetwatch.services.errors import Unreachable, UsageError
from fleetwatch.store.store import Store


@dataclass(frozen=True, slots=True)
class Chosen:
    """A machine that was named, and where to reach it."""

    machine: Machine
    fleet: Fleet
    reach: Endpoint | str  # or why it is left out


async def choose(
    names: Sequence[str], config: Config, store: Store, now: float, include_held: bool
) -> list[Chosen]:
    fleets = {fleet.name: fleet for fleet in config.fleet}
    prefixes = {name.partition("/")[0] for name in names}
    listed = await _list(config.fleet, prefixes if prefixes <= fleets.keys() else fleets)
    meant = targets.among(names, listed, "; `fleetwatch sweep --dry-run` lists the machines")
    situations = {}
    for name in {target.fleet for target in meant}:
        if fleets[name].by_api_alone:
            raise UsageError(f"fleet {name} is watched without SSH, so nothing can be run on it")
        holds = (await store.desk.tray(name)).holds
        restrictions = Restrictions(fleets[name], config.fleet, holds)
        situations[name] = Situation(fleets[name], now, restrictions=restrictions)
    records = {record.machine.id: record for target in meant for record in target.records}
    chosen = []
    for record in in_order(records.values()):
        situation = replace(situations[record.fleet], machine=record.machine)
        reach = _reach(record, situation, include_held)
        chosen.append(Chosen(record.machine, situation.fleet, reach))
    return chosen


def _reach(record: Record, situation: Situation, include_held: bool) -> Endpoint | str:
    machine, ssh = record.machine, situation.fleet.ssh
    if machine.power is not Power.RUNNING:
        return f"it is {machine.power}"
    if overlap := limit.overlap(situation.rivals):
        return overlap.reason
    if not include_held and (hold := limit.hold(record, situation)):
        return f"{hold.reason}; --include-held overrides that"
    if not private_address(machine):
        return "the cloud gives it no private address"
    try:
        return parse_host(ssh.address_of(machine) or "")
    except ValueError:
        return f"the cloud gives it no {ssh.address} address"


async def _list(fleets: Sequence[Fleet], wanted: Collection[str]) -> dict[str, list[Record]]:
    accounts: dict[Hashable, list[Fleet]] = {}
    for fleet in fleets:
        if fleet.name in wanted:
            accounts.setdefault(fleet.account, []).append(fleet)
    listed = {}
    for listings in await asyncio.gather(*map(_list_account, accounts.values())):
        for name, found in listings.items():
            if isinstance(found, Failure):
                raise Unreachable(
                    f"nothing was run: fleet {name} cannot be listed: {found.message}"
                )
            listed[name] = [
                Record(name, machine) for machine in found if machine.power is not Power.GONE
            ]
    return listed


async def _list_account(fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
    cloud = clouds.connect(fleets[0])
    try:
        return await cloud.list(fleets)
    finally:
        await cloud.close()
