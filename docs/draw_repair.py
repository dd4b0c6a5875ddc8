"""Print the diagram of safety.md from the repair's own table: python docs/draw_repair.py"""

from collections.abc import Iterator

from fleetwatch.model.repair import STEPS, CallState, RepairEnding, RepairStep
from fleetwatch.policy.repair import TRANSITIONS, Destination, Transition
from fleetwatch.policy.retries import RETRY_LIMITS
from fleetwatch.util.text import duration


def edges(row: Transition, step: RepairStep) -> Iterator[str]:
    limit = RETRY_LIMITS[step]
    if row.to is Destination.NEXT:
        for steps in (steps for steps in STEPS.values() if step in steps):
            yield f"{step} --> {(*steps, 'done')[steps.index(step) + 1]}"
    elif row.to is CallState.NONE and limit.tries > 1:
        then = f", then every {duration(limit.then_every)}" if limit.then_every else ""
        yield f"{step} --> {step}: {limit.tries} tries{then}"
    elif row.to is RepairStep.START:
        yield f"{step} --> {row.to}: off again, {limit.tries} starts at most"
    elif isinstance(row.to, RepairStep | RepairEnding):
        yield f"{step} --> {row.to}"


def diagram() -> str:
    lines = [f"[*] --> {steps[0]}" for steps in STEPS.values()]
    for step in RepairStep:
        lines += (edge for row in TRANSITIONS if step in row.steps for edge in edges(row, step))
    body = "".join(f"    {line}\n" for line in dict.fromkeys(lines))
    return f"```mermaid\nstateDiagram-v2\n{body}```\n"


if __name__ == "__main__":
    print(diagram(), end="")
