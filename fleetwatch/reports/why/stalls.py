"""What `why` says of a run that stalled, from the evidence that was kept of its members."""

from collections.abc import Iterator, Sequence

from fleetwatch.model.events import Entry
from fleetwatch.util.text import plain

_MOST_SUSPECTS = 3


def stall_sentences(stalled: Sequence[Entry]) -> Iterator[str]:
    """`stalled` holds the members that have a `stall`, as JSON."""
    suspects = [member for member in stalled if member["stall"]["suspicion"]]
    for member in suspects[:_MOST_SUSPECTS]:
        who = f"Rank {member['rank']}, on {plain(member['machine'], 80)},"
        verb = "stopped first" if len(stalled) > 1 else "was stuck"
        yield f"{who} {verb}: {plain(member['stall']['suspicion'])}."
    if len(stalled) > 1 and not suspects:
        yield "The evidence does not show which rank stopped first."
    for member in (suspects or stalled)[:1]:
        if lines := member["stall"]["last_output"].splitlines():
            yield f'The last output of rank {member["rank"]} was "{plain(lines[-1], 200)}".'
        yield "--json has each member's process states and last output."
