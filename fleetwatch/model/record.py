"""All that is remembered of a machine and of a fleet.

These are stored as JSON under their field names: add fields with defaults, and never rename one
without a migration.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.model.health import Finding, Verdict, worst
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.model.operation import Failure
from fleetwatch.model.repair import Attempt, Refusal, Repair


@dataclass(frozen=True, slots=True)
class Outage:
    since: float
    witnessed: bool  # we saw it running shortly before
    stop: StopRecord | None = None
    wait_until: float = 0  # for the cloud's records, when many went off together

    @property
    def cause(self) -> StopCause | None:
        return self.stop.cause if self.stop else None


@dataclass(frozen=True, slots=True)
class Block:
    """Why something that is needed is not being done."""

    code: str
    reason: str


@dataclass(frozen=True, slots=True)
class Record:
    fleet: str
    machine: Machine  # as last seen
    departed: bool = False  # deleted, or no longer selected
    up_since: float | None = None  # when we last saw it come up, or first saw it running
    booting_since: float | None = None  # until a probe has judged that boot
    outage: Outage | None = None
    boot_id: str | None = None
    findings: tuple[Finding, ...] | None = None  # None until this boot has been probed
    bookmarks: Mapping[str, str] = field(default_factory=dict)  # the probes' own
    gpus_busy: bool | None = None  # noted only while a reboot is wanted
    cards: Mapping[str, int] = field(default_factory=dict)  # lifetime errors by UUID, now
    cards_at_first: Mapping[str, int] = field(default_factory=dict)  # and when first seen
    repair: Repair | None = None
    attempts: tuple[Attempt, ...] = ()
    refusal: Refusal | None = None
    block: Block | None = None  # the last one logged, so that it is logged once

    @property
    def verdict(self) -> Verdict | None:
        if self.machine.power is not Power.RUNNING:
            return None
        return Verdict.UNKNOWN if self.findings is None else worst(self.findings)


@dataclass(frozen=True, slots=True)
class FleetRecord:
    listed_at: float | None = None
    size: int | None = None
    failure: Failure | None = None  # of the latest listing
