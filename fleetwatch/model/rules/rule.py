from dataclasses import dataclass

from fleetwatch.model.health import Verdict


@dataclass(frozen=True, slots=True)
class Rule:
    verdict: Verdict
    why: str  # one sentence, for docs/verdicts.md
    spares_work: bool = False  # running work survives it, so its reboot waits for idle GPUs
    on_disk: bool = False  # it follows the machine to any host, so no move can cure it
