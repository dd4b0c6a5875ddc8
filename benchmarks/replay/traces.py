"""Read a trace in either format: Bamboo's CSV of spot nodes, or InfiniteHBD's JSON of faults."""

import csv
import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace

DAY = 86400
_LONGEST = 10 * 365 * DAY
_CHANGES = ("add", "remove")
_CSV_LINE = "a line is MILLISECONDS,add|remove,NODE, with commas"
_JSON_EVENT = "an event has node_id, event_time in days, event_type and fault_type"


class BadTrace(Exception):
    """The file is in neither format. The message says where, and what was expected."""


@dataclass(frozen=True)
class CapacityChange:
    """The cloud gains or loses room for one machine."""

    at: float
    node: str
    is_added: bool


@dataclass(frozen=True, eq=False)
class NodeFault:
    """One fault, from when it took its node out until the trace's operators had repaired it."""

    at: float
    node: str
    level: str
    part: str
    description: str
    ends: float = math.inf


@dataclass(frozen=True)
class Trace:
    """A history, in seconds from its start. It has either changes of capacity or faults."""

    length: float
    machines: int  # the most nodes that it has at once
    changes: tuple[CapacityChange, ...] = ()
    faults: tuple[NodeFault, ...] = ()
    nodes: tuple[str, ...] = ()  # of a trace of faults


def read_trace(path):
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # which knows UTF-16, and byte order marks
    except OSError as error:
        raise BadTrace(f"it cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadTrace("it is not text; give Bamboo's CSV or InfiniteHBD's JSON") from None
    trace = _read_faults(text) if text.lstrip().startswith(("[", "{")) else _read_capacity(text)
    if trace.length <= 0:
        raise BadTrace("it spans no time; the replay ends at the last event, so add a later one")
    if trace.length > _LONGEST:
        raise BadTrace("it spans over ten years; times are milliseconds in CSV, and days in JSON")
    return trace


def _read_capacity(text):
    reader = csv.reader(text.splitlines(), skipinitialspace=True)
    try:
        rows = [(reader.line_num, [field.strip() for field in row]) for row in reader]
    except csv.Error as error:
        raise BadTrace(f"line {reader.line_num}: {error}; {_CSV_LINE}") from None
    rows = [(line, fields) for line, fields in rows if any(fields)]
    if rows and _is_header(rows[0][1]):
        del rows[0]
    if not rows:
        raise BadTrace("it is empty; give Bamboo's CSV or InfiniteHBD's JSON")
    listed = [(line, _capacity_change(fields, line)) for line, fields in rows]
    listed.sort(key=lambda row: row[1].at)
    # A node that is first seen going was there from the start: the file is a slice.
    firsts = {change.node: change for _, change in reversed(listed)}.values()
    earlier = [replace(change, at=0, is_added=True) for change in firsts if not change.is_added]
    present = {change.node for change in earlier}
    most = len(present)
    for line, change in listed:
        if change.is_added == (change.node in present):
            what = "added" if change.is_added else "removed"
            raise BadTrace(f"line {line}: {change.node!r} is {what} twice running; drop one line")
        present ^= {change.node}
        most = max(most, len(present))
    began = listed[0][1].at
    changes = (*earlier, *(replace(change, at=change.at - began) for _, change in listed))
    return Trace(changes[-1].at, most, changes=changes)


def _is_header(fields):
    return len(fields) == 3 and fields[0][:1].isalpha() and fields[1].lower() not in _CHANGES


def _capacity_change(fields, line):
    if len(fields) != 3 or fields[1].lower() not in _CHANGES or not fields[2]:
        raise BadTrace(f"line {line} reads {','.join(fields)[:60]!r}; {_CSV_LINE}")
    at = _time(fields[0], f"line {line}") / 1000
    return CapacityChange(at, fields[2], fields[1].lower() == "add")


def _read_faults(text):
    try:
        events = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadTrace(f"it is not valid JSON: {error}") from None
    if not (isinstance(events, list) and events):
        raise BadTrace(f"it is not a list of events; {_JSON_EVENT}")
    edges = [_fault_edge(event, f"event {number}") for number, event in enumerate(events, 1)]
    edges.sort(key=lambda edge: (edge[0].at, not edge[1]))  # a fault may end as it begins
    faults, unended = [], defaultdict(list)
    for fault, begins in edges:
        like = unended[fault.node, fault.level, fault.part, fault.description]
        if begins:
            like.append(fault)
        elif like:
            faults.append(replace(like.pop(0), ends=fault.at))
        else:  # the file is a slice, and the fault began before it
            faults.append(replace(fault, at=edges[0][0].at, ends=fault.at))
    faults += [fault for like in unended.values() for fault in like]
    faults.sort(key=lambda fault: fault.at)
    nodes = tuple(sorted({fault.node for fault in faults}))
    return Trace(edges[-1][0].at, len(nodes), faults=tuple(faults), nodes=nodes)


def _fault_edge(event, where):
    """The fault that an event is about, at the event's time, and whether the event begins it."""
    for key in ("node_id", "event_time", "event_type", "fault_type"):
        if not isinstance(event, dict) or event.get(key) is None:
            raise BadTrace(f"{where} has no {key}; {_JSON_EVENT}")
    edge, kind = event["event_type"], event["fault_type"]
    if edge not in ("fault_start", "fault_end"):
        raise BadTrace(f"{where} has the event_type {edge!r}; use fault_start or fault_end")
    names = [isinstance(kind, dict) and kind.get(key) for key in ("Level", "Class", "Desc")]
    if not all(isinstance(name, str) for name in names):
        raise BadTrace(f"{where}: its fault_type needs the texts Level, Class and Desc")
    at = _time(event["event_time"], where) * DAY
    return NodeFault(at, str(event["node_id"]), *names), edge == "fault_start"


def _time(value, where):
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadTrace(f"{where}: the time {str(value)[:40]!r} is not a number from 0 up")
    return number
