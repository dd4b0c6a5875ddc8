"""Tables of machines, worst first, and their summary line."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from rich.text import Text

from fleetwatch.model.health import Finding, Urgency, Verdict, worst
from fleetwatch.model.hostfile import natural_key
from fleetwatch.model.names import fitted, short_names
from fleetwatch.model.record import Record
from fleetwatch.model.text import count, plain
from fleetwatch.policy.standing import Standing
from fleetwatch.reports.terminal import layout

STYLES = {
    "move": "bold red",
    "reboot": "red",
    "unknown": "magenta",
    "warn": "yellow",
    "healthy": "green",
}
MOST_UNFOLDED = 30
_RANKS = {None: Verdict.UNKNOWN.rank} | {verdict: verdict.rank for verdict in Verdict}
_NAMES_WIDTH = 72
_MOST_BY_NUMBER = 1000  # putting gpu9 before gpu10 is slow, and more than this are folded anyway
_FEWEST_FOLDED = 4
_MOST_ROWS = 40
_NUMBERS = re.compile(r"\d+")


def in_order(machines: Sequence[Standing], news: Collection[str] = ()) -> list[Standing]:
    is_short = len(machines) <= _MOST_BY_NUMBER

    def key(machine: Standing) -> tuple[object, ...]:
        record = machine.record
        return (
            not machine.needs_attention,
            record.machine.id not in news,
            record.urgency is Urgency.IDLE,
            _RANKS[record.verdict],
            record.fleet,
            natural_key(record.machine.name) if is_short else record.machine.name,
        )

    return sorted(machines, key=key)


def table(machines: Sequence[Standing]) -> str:
    return layout.painted(lines(machines))


def lines(
    machines: Sequence[Standing],
    *,
    in_full: bool = False,
    age: Callable[[Standing], layout.Cell] | None = None,
) -> Iterator[Text]:
    """Unless `in_full`, long names are shortened, and in a long table the like are folded."""
    folds = not in_full and len(machines) > MOST_UNFOLDED
    groups = _folded(machines) if folds else [[each] for each in machines]
    named = [group[0].record.machine.name for group in groups]
    labels = {name: plain(name, 256) for name in named} if in_full else short_names(named)
    rows: list[list[layout.Cell]] = [
        ["MACHINE", "FLEET", "POWER", "VERDICT", *(["SEEN"] if age else []), "NOTE"]
    ]
    for group in groups:
        record = group[0].record
        label, verdict = labels[record.machine.name], record.verdict or "-"
        urgency = record.verdict and record.urgency
        rows.append(
            [
                label if len(group) == 1 else count(len(group), "machine"),
                record.fleet,
                record.machine.power,
                (f"{verdict} ({urgency})" if urgency else verdict, STYLES.get(verdict, "")),
                *([age(group[0])] if age else []),
                _note(group, label),
            ]
        )
    return layout.columns(rows)


def findings_by_host(hosts: Mapping[str, Sequence[Finding]]) -> str:
    """A row for each finding."""
    rows: list[list[layout.Cell]] = [["HOST", "VERDICT", "FINDINGS"]]
    for host, findings in hosts.items():
        verdict = worst(findings)
        first, *rest = [plain(finding.sentence, 1000) for finding in findings] or [""]
        rows.append([host, (verdict, STYLES[verdict]), first])
        rows += [["", "", sentence] for sentence in rest]
    return layout.painted(layout.columns(rows, heading=False, wrap=False))


def _note(group: Sequence[Standing], first: str) -> str:
    note = plain(group[0].note, 1000)
    if len(group) == 1:
        return note
    names = [each.record.machine.name for each in group]
    if note and any(each.note != group[0].note for each in group):
        return f"{first}: {note}. Also {fitted(names[1:], _NAMES_WIDTH)}"
    who = fitted(names, _NAMES_WIDTH)
    return f"{who}: {note}" if note else who


def summary(machines: Sequence[Standing]) -> str:
    return tally([machine.record for machine in machines])


def tally(records: Sequence[Record]) -> str:
    verdicts = Counter(record.verdict for record in records)
    parts = [
        f"{verdicts[verdict]:,} {verdict or 'not running'}"
        for verdict in (*reversed(Verdict), None)
        if verdicts[verdict]
    ]
    return f"{count(len(records), 'machine')}{': ' if records else ''}{', '.join(parts)}"


def _folded(machines: Sequence[Standing]) -> list[list[Standing]]:
    """Thousands of machines in a few rows, in the order given: those that are alike share one."""
    alike = _grouped(
        machines, lambda machine: (_rough(machine), machine.note and _NUMBERS.sub("", machine.note))
    )
    rows: list[list[Standing]] = []
    for group in alike:
        rows += [group] if len(group) >= _FEWEST_FOLDED else [[machine] for machine in group]
    rest = [machine for row in rows[_MOST_ROWS:] for machine in row]
    return rows[:_MOST_ROWS] + _grouped(rest, _rough)


def _rough(machine: Standing) -> Hashable:
    record = machine.record
    judged = record.verdict, record.verdict and record.urgency
    return record.fleet, record.machine.power, judged, machine.needs_attention


def _grouped(
    machines: Iterable[Standing], key: Callable[[Standing], Hashable]
) -> list[list[Standing]]:
    groups: dict[Hashable, list[Standing]] = {}
    for machine in machines:
        groups.setdefault(key(machine), []).append(machine)
    return list(groups.values())
