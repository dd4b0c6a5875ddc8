"""Ask mode: a repair that waits for a person, and that person's approval."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Approval:
    """A person's leave for one remedy, for one fault, in one boot."""

    by: str
    remedy: str
    fault: str  # its code, and what it is about, such as which GPU
    boot_id: str | None
    up_since: float | None  # tells apart boots that never answered, and so have no id


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """What a person needs to know to approve a repair. It is worked out afresh, never stored."""

    remedy: str
    code: str
    seen: str
    would_lose: str
    command: str
