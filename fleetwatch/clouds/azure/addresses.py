"""From a VM to its addresses: by way of its NIC, and from there its public IP."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fleetwatch.clouds.azure import rates, refs
from fleetwatch.clouds.azure.arm import Arm, Json
from fleetwatch.clouds.azure.errors import is_out_of_reach
from fleetwatch.clouds.azure.machines import Vm, primary
from fleetwatch.clouds.calls import SharedReads
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.machine import Power
from fleetwatch.model.operation import Trouble
from fleetwatch.util.aio import gently, together

_PARALLEL_READS = 8
_LIST_LAG_SECONDS = 600  # more than a list should ever trail a direct read


@dataclass(frozen=True, slots=True)
class _Address:
    ip: str | None = None
    public_ip_id: str | None = None


def _of_nic(nic: Json) -> _Address:
    settings = primary(nic["properties"].get("ipConfigurations")).get("properties", {})
    public_ip = settings.get("publicIPAddress") or {}
    return _Address(settings.get("privateIPAddress"), public_ip.get("id"))


def _of_public_ip(public_ip: Json) -> _Address:
    return _Address(public_ip["properties"].get("ipAddress"))


_NICS = "Microsoft.Network/networkInterfaces"
_PUBLIC_IPS = "Microsoft.Network/publicIPAddresses"
_PARSERS: dict[str, Callable[[Json], _Address]] = {_NICS: _of_nic, _PUBLIC_IPS: _of_public_ip}


class DirectReads:
    """What recent reads of single NICs and public IPs showed. It is never given as an address."""

    def __init__(self) -> None:
        self._reads: dict[str, tuple[_Address, float]] = {}

    def note(self, ref: str, address: _Address) -> None:
        self._reads[ref.lower()] = address, time.monotonic()

    def undisputed(self, listed: dict[str, _Address]) -> dict[str, _Address]:
        """Less those that a direct read found at another address, or whose address it found."""
        recent = time.monotonic() - _LIST_LAG_SECONDS
        self._reads = {ref: read for ref, read in self._reads.items() if read[1] > recent}
        direct = {ref: address for ref, (address, _) in self._reads.items()}
        changed = {ref for ref in direct if ref in listed and listed[ref] != direct[ref]}
        taken = {direct[ref].ip for ref in changed} - {None}
        return {
            ref: address
            for ref, address in listed.items()
            if ref not in changed and address.ip not in taken
        }


class Addresses:
    """The addresses of one moment. They change across a start, so none is kept for later."""

    def __init__(
        self, arm: Arm, reads: SharedReads, notices: Notices, direct_reads: DirectReads
    ) -> None:
        self._direct_reads = direct_reads
        self._arm = arm
        self._reads = reads
        self._notices = notices
        self._slots = asyncio.Semaphore(_PARALLEL_READS)

    async def add(
        self, vms: Sequence[Vm], groups: Sequence[str | None], *, public: bool
    ) -> list[Vm]:
        """The machines, with addresses for those that run. `groups` are read as whole lists."""
        running = {vm.machine.id: vm.nic for vm in vms if vm.machine.power is Power.RUNNING}
        nics = await self._look_up(_NICS, running, groups)
        wanted = {owner: nic.public_ip_id for owner, nic in nics.items()} if public else {}
        public_ips = await self._look_up(_PUBLIC_IPS, wanted, groups)
        nowhere = _Address()
        return await gently(
            vm.having(
                private_address=nics.get(vm.machine.id, nowhere).ip,
                public_address=public_ips.get(vm.machine.id, nowhere).ip,
            )
            for vm in vms
        )

    async def _look_up(
        self, kind: str, ids: dict[str, str | None], groups: Sequence[str | None]
    ) -> dict[str, _Address]:
        """From resource ids to their addresses, both by machine id."""
        wanted = {owner: ref for owner, ref in ids.items() if ref}
        if not wanted:
            return {}
        known: dict[str, _Address] = {}
        sets = {refs.uniform_set_of(ref) for ref in wanted.values()} if groups else set()
        in_groups = [self._arm.collection(kind, group) for group in groups if None in sets]
        in_sets = [f"{each}/{kind.partition('/')[2]}" for each in sets if each]
        reads = [(path, self._list) for path in in_groups] + [
            (path, self._list_set) for path in in_sets
        ]
        for listed in await together(
            self._reads.once(path, partial(read, kind, path)) for path, read in reads
        ):
            known |= listed
        # What its set does not list, a member lacks: to ask for each would cost a call each.
        known = {
            ref.lower(): _Address()
            for ref in wanted.values()
            if in_sets and refs.uniform_set_of(ref)
        } | known
        if known:
            known = self._direct_reads.undisputed(known)
        elsewhere = {ref.lower(): ref for ref in wanted.values() if ref.lower() not in known}
        fetched = await together(
            self._reads.once(key, partial(self._fetch, kind, ref)) for key, ref in elsewhere.items()
        )
        known.update(zip(elsewhere, fetched, strict=True))
        return {owner: known[ref.lower()] for owner, ref in wanted.items()}

    async def _list(self, kind: str, path: str) -> dict[str, _Address]:
        items = self._arm.items(self._arm.url(path), rates.other_list(kind))
        return {item["id"].lower(): _PARSERS[kind](item) async for item in items}

    async def _list_set(self, kind: str, path: str) -> dict[str, _Address]:
        try:
            async with self._slots:
                return await self._list(kind, path)
        except CloudError as problem:
            self._do_without(problem)
            return {}

    async def _fetch(self, kind: str, ref: str) -> _Address:
        try:
            async with self._slots:
                body = await self._arm.read(self._arm.url(ref), rates.address(kind))
        except CloudError as problem:
            self._do_without(problem)
            return _Address()
        self._direct_reads.note(ref, address := _PARSERS[kind](body))
        return address

    def _do_without(self, problem: CloudError) -> None:
        # One NIC out of reach must not keep a whole fleet from being watched.
        if not is_out_of_reach(problem):
            raise problem
        if problem.failure.kind is not Trouble.NOT_FOUND:
            self._notices.warn("Some Azure machines will have no address", problem.failure)
