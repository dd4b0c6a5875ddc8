"""Run every policy on a trace, and put their figures side by side."""

import math
from collections import Counter
from dataclasses import replace

from benchmarks.replay import workloads
from benchmarks.replay.policies import POLICIES, play
from benchmarks.replay.world import State
from fleetwatch.util.text import plain
from tests.support.fake_world import HOUR

FLEET_SIZE = 10
_CAUSES_SHOWN = 15
_SAME_MOMENT = 1  # second
_TITLES = {"queue": "A queue of short jobs", "one_job": "One job across all machines"}
_COLUMNS = {
    "useful_hours": ("useful hours", ",.1f"),
    "share_of_oracle": ("of the oracle's", ".2%"),
    "share_of_gain": ("of its gain over nothing", ".1%"),
    "failed_jobs": ("failed jobs", ","),
    "jobs_ended_by_policy": ("jobs that it ended", ","),
    "healthy_stopped": ("healthy stopped", ","),
    "cloud_calls": ("cloud calls", ","),
}


def fleets_of(trace):
    """Machines that share no capacity are dealt into fleets, so that a quiet one can be skipped."""
    if trace.changes:
        return [trace]
    count, fleets = math.ceil(trace.machines / FLEET_SIZE), []
    for number in range(count):
        nodes = trace.nodes[number::count]
        faults = tuple(fault for fault in trace.faults if fault.node in nodes)
        machines = len(range(number, trace.machines, count))
        fleets.append(replace(trace, machines=machines, nodes=nodes, faults=faults))
    return fleets


def replay(trace, policies=POLICIES, *, skips=True):
    """The figures, by workload and then by policy."""
    histories, facts = {}, {}
    for name, policy in policies.items():
        histories[name], facts[name] = _run(trace, policy, skips)
    cuts = {
        name: [cut for history in its_histories for cut in history.interruptions]
        for name, its_histories in histories.items()
    }
    # If fleetwatch, being slower, misses an eviction by luck, the oracle's job is spared it too.
    cuts["oracle"] = [
        cut
        for cut in cuts["oracle"]
        if any(abs(cut.at - ours.at) < _SAME_MOMENT for ours in cuts["fleetwatch"])
    ]
    report = {
        "queue": {name: workloads.queue(histories[name]) | facts[name] for name in policies},
        "one_job": {
            name: workloads.one_job(histories[name], cuts[name]) | facts[name] for name in policies
        },
    }
    # A job can be better off without a machine that keeps going. The oracle would know that too.
    best = max(report["one_job"].values(), key=lambda figures: figures["useful_hours"])
    if best["useful_hours"] > report["one_job"]["oracle"]["useful_hours"]:
        report["one_job"]["oracle"] = dict(best)
    for by_policy in report.values():
        floor, bound = (by_policy[name]["useful_hours"] for name in ("nothing", "oracle"))
        for figures in by_policy.values():
            figures["share_of_oracle"] = _share(figures["useful_hours"], bound)
            # Hours in which nothing goes wrong raise the first share, but not this one.
            figures["share_of_gain"] = _share(figures["useful_hours"] - floor, bound - floor)
    return report


def _share(part, whole):
    return round(part / whole, 5) if whole else 1


def _run(trace, policy, skips):
    """Each machine's history under this policy, and the figures that no workload changes."""
    histories, counts = [], Counter()
    for fleet in fleets_of(trace):
        world = play(fleet, policy, skips=skips)
        histories += [
            workloads.History(periods, trace.length) for periods in world.periods.values()
        ]
        counts.update(world.counts)
    hours = {
        state: round(sum(history.seconds[state] for history in histories) / HOUR, 3)
        for state in State
    }
    facts = {key: counts[key] for key in ("healthy_stopped", "cloud_calls")}
    faulty_for = sum((history.faulty_for for history in histories), Counter())
    by_cause = {cause: round(seconds / HOUR, 3) for cause, seconds in faulty_for.most_common()}
    return histories, facts | {"machine_hours": hours, "fault_hours": by_cause}


def as_markdown(report):
    for workload, by_policy in report.items():
        yield from _table(_TITLES[workload], _COLUMNS, by_policy)
    states = {state: (state.replace("_", " "), ",.1f") for state in State}
    hours = {name: figures["machine_hours"] for name, figures in report["queue"].items()}
    yield from _table("Where the machine-hours went", states, hours)
    lost = {name: figures["fault_hours"] for name, figures in report["queue"].items()}
    rows = {
        plain(cause): {name: by_cause.get(cause, 0) for name, by_cause in lost.items()}
        for cause in list(lost["fleetwatch"])[:_CAUSES_SHOWN]
    }
    if rows:
        policies = {name: (name, ",.1f") for name in lost}
        yield from _table("Hours under the faults that cost fleetwatch most", policies, rows)


def _table(title, columns, rows):
    yield ""
    yield f"| {title} | {' | '.join(heading for heading, _ in columns.values())} |"
    yield "|---|" + "---:|" * len(columns)
    for name, figures in rows.items():
        cells = (format(figures[key], style) for key, (_, style) in columns.items())
        yield f"| {name} | {' | '.join(cells)} |"
