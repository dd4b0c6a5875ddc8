"""Print the diagram of safety.md from the repair's own table: python docs/draw_repair.py"""

from collections.abc import Iterator

from fleetwatch.model.repair import STEPS, Call, Ending, Step
from fleetwatch.model.text import span
from fleetwatch.policy.repair import BUDGETS, TRANSITIONS, Move, Transition


def edges(row: Transition, step: Step) -> Iterator[str]:
    budget = BUDGETS[step]
    if row.to is Move.NEXT:
        for steps in (steps for steps in STEPS.values() if step in steps):
            yield f"{step} --> {(*steps, 'done')[steps.index(step) + 1]}"
    elif row.to is Call.NONE and budget.tries > 1:
        then = f", then every {span(budget.then_every)}" if budget.then_every else ""
        yield f"{step} --> {step}: {budget.tries} tries{then}"
    elif row.to is Step.START:
        yield f"{step} --> {row.to}: off again, {budget.tries} starts at most"
    elif isinstance(row.to, Step | Ending):
        yield f"{step} --> {row.to}"


def diagram() -> str:
    lines = [f"[*] --> {steps[0]}" for steps in STEPS.values()]
    for step in Step:
        lines += (edge for row in TRANSITIONS if step in row.steps for edge in edges(row, step))
    body = "".join(f"    {line}\n" for line in dict.fromkeys(lines))
    return f"```mermaid\nstateDiagram-v2\n{body}```\n"


if __name__ == "__main__":
    print(diagram(), end="")
