from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.health import Urgency, Verdict


class Source(StrEnum):
    """Whose evidence a finding rests on."""

    FIRST_HAND = "first-hand"  # its cards, its kernel, its cloud, or the user's check on it
    SECOND_HAND = "second-hand"  # a job's log or a queue's counts, which may tell of others
    ABSENCE = "absence"  # silence, or a time-out


@dataclass(frozen=True, slots=True)
class Rule:
    verdict: Verdict
    why: str  # one sentence, for docs/verdicts.md
    urgency: Urgency = Urgency.NOW  # before the machine's history is taken into account
    source: Source = Source.FIRST_HAND
    on_disk: bool = False  # it follows the machine to any host, so no move can cure it
    reset_cures: bool = False  # so a reboot is worth a try where no move is allowed
    boot_erases: bool = False  # so a clean new boot does not show that it is cured
