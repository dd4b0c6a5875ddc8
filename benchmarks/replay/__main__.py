"""Replay a trace of evictions or faults in the simulation, and compare four policies' useful hours.

FILE is in the format of Bamboo's spot traces (CSV), or of InfiniteHBD's fault trace (JSON).
docs/contributing/benchmarks.md has the method.
"""

import argparse
import json
import logging
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.replay.causes import is_visible
from benchmarks.replay.policies import POLICIES, Fleetwatch
from benchmarks.replay.report import as_markdown, replay
from benchmarks.replay.traces import BadTrace, read_trace
from fleetwatch.model.rules import rule_for
from fleetwatch.util.text import duration, plural


def describe(trace):
    what = f"A simulation of {plural(trace.machines, 'machine')} for {duration(trace.length)}"
    if trace.changes:
        evictions = sum(not change.is_added for change in trace.changes)
        return f"{what}, with {plural(evictions, 'eviction')}."
    return (
        f"{what}, with {plural(len(trace.faults), 'fault')}. A guest can see "
        f"{sum(map(is_visible, trace.faults))} of them, by the model-labelled table in "
        "benchmarks/replay/causes.py."
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print figures by workload and policy")
    parser.add_argument(
        "--machines",
        type=int,
        metavar="N",
        help="the cluster's size, since a trace of faults leaves out the nodes that had none",
    )
    parser.add_argument(
        "--only-visible", action="store_true", help="leave out the faults that no guest can see"
    )
    parser.add_argument(
        "--move",
        action="append",
        default=[],
        metavar="CODE",
        help="give fleetwatch a rule that moves a machine for this finding; may be repeated",
    )
    parser.add_argument("--no-skip", action="store_true", help="poll through quiet time too")
    options = parser.parse_args()
    for code in options.move:
        if not rule_for(code):
            parser.error(f"--move: no finding has the code {code!r}; docs/verdicts.md lists them")
    try:
        trace = read_trace(options.file)
    except BadTrace as error:
        parser.exit(2, f"{options.file}: {error}\n")
    if options.machines is not None:
        if options.machines < trace.machines:
            parser.error(f"--machines must be at least {trace.machines}, which the trace has")
        trace = replace(trace, machines=options.machines)
    if options.only_visible:
        trace = replace(trace, faults=tuple(filter(is_visible, trace.faults)))

    logging.disable(logging.WARNING)
    print(describe(trace), file=sys.stderr if options.json else sys.stdout, flush=True)
    policies = POLICIES | {"fleetwatch": partial(Fleetwatch, moves_for=options.move)}
    report = replay(trace, policies, skips=not options.no_skip)
    print(json.dumps(report, indent=2) if options.json else "\n".join(as_markdown(report)))


if __name__ == "__main__":
    main()
