"""The fleetwatch processes that share a store."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class HostIdentity:
    """The computer that a process runs on, so that we can tell if it is one of a fleet's."""

    boot_id: str | None = None
    addresses: tuple[str, ...] = ()  # includes its host name, but no loopback address
    booted_at: float | None = None


@dataclass(frozen=True, slots=True)
class ReplicaOffer:
    """What a process publishes about itself. Only a daemon offers to take fleets."""

    name: str
    fleets: frozenset[str] = frozenset()
    host: HostIdentity = HostIdentity()


@dataclass(frozen=True, slots=True)
class Replica:
    """One live process, as the store knows it."""

    id: str  # lasts until its lease runs out; after that, the process is a new replica
    offer: ReplicaOffer
    is_prompt: bool = True  # it renewed its lease recently, so it is not about to be declared dead
    is_settled: bool = True  # it has outlived a lease, so it is not crashing over and over


@dataclass(frozen=True, slots=True)
class Membership:
    """The live replicas, and which of them holds each fleet."""

    me: str  # this replica's id
    replicas: tuple[Replica, ...]
    holders: Mapping[str, str]  # by fleet: the id of the replica that holds it
