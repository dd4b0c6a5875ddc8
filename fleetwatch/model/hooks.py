"""Hooks: the user's own commands, which fleetwatch runs at set points."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.util.text import duration, plain

_KEPT_OUTPUT = 2000


class Hook(StrEnum):
    """Each value is also the hook's key in the config."""

    DRAIN = "drain"
    READY = "ready"
    CORDON = "cordon"
    UNCORDON = "uncordon"
    RESTART_IF = "restart_if"
    ON_EVENT = "on_event"
    REPLACE = "replace"

    @property
    def runs_on_guest(self) -> bool:
        return self in (Hook.DRAIN, Hook.READY)


@dataclass(frozen=True, slots=True)
class HookResult:
    """How one run of a hook ended."""

    status: int | None  # None: it did not run to its end
    summary: str  # completes "the hook ..."
    output: str = ""

    @property
    def succeeded(self) -> bool:
        return self.status == 0

    def describe(self, subject: str) -> str:
        return f"{subject} {self.summary}{': ' if self.output else ''}{self.output[-300:]}"


def hook_result(status: int | None, output: str, limit: float) -> HookResult:
    """A `status` of None means a time-out. Redact `output` first: only its end is kept."""
    summary = f"was ended after {duration(limit)}" if status is None else f"exited {status}"
    return HookResult(status, summary, plain(output[-_KEPT_OUTPUT:], _KEPT_OUTPUT))
