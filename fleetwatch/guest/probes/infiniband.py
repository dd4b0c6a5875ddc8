"""InfiniBand and EFA ports: their state, their rate against their peers', and their drops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, captured, find_lines, with_bookmark, with_symptom
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.rules import RULES
from fleetwatch.util.text import plain, plural

_BOOKMARK = "infiniband"
_FLAP = "network.link_flap"
_DROPS_COUNT_FOR = 24 * 3600  # after the latest one
_MOST_NAMED = 8

# These reads ask the adapter's firmware, so they can hang. EFA has no link layer, board or counter.
_SCRIPT = r"""
ports=0
for port in "$root"/sys/class/infiniband/*/ports/*; do
    [ $((ports += 1)) -le 256 ] || break
    read -r layer <"$port/link_layer" && read -r _ state <"$port/state" || continue
    adapter=${port%/ports/*} wire= rate= drops= board=
    read -r _ wire <"$port/phys_state"
    read -r rate _ <"$port/rate"
    read -r drops <"$port/counters/link_downed"
    read -r board <"$adapter/board_id"
    printf '%.64s|' "${adapter##*/}:${port##*/}" "$layer" "$state" "$wire" "$rate" "$drops" "$board"
    echo
done
"""
_HAS_PORTS = 'set -- "$root"/sys/class/infiniband/*; [ -e "$1" ]'
# An Ethernet port is left out, since an unused one is normally down.
_ROW = (
    r"(?P<name>[\w.-]+:\d+)\|(?P<layer>InfiniBand|Unknown|Unspecified)\|(?P<state>\w+)\|"
    r"(?P<wire>.*)\|(?:(?P<rate>\d{1,6}(?:\.\d+)?)|.*)\|(?:(?P<drops>\d{1,20})|.*)\|(?P<board>.*)\|"
)


@dataclass(frozen=True, slots=True)
class _Port:
    """One port of an adapter."""

    name: str
    kind: str  # InfiniBand or EFA
    state: str
    is_disabled: bool
    rate: float | None  # Gb/s
    drops: int | None  # since the adapter was reset, which may be before this boot
    board: str


def infiniband_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if (expected := fleet.infiniband_ports) != 0:
        parse = partial(_parse, expected, record.bookmarks.get(_BOOKMARK, ""))
        when = "" if expected else _HAS_PORTS
        yield Probe("InfiniBand", captured(_SCRIPT), parse, share=1 / 3, max_bytes=None, when=when)


def _parse(expected: int | None, bookmark: str, text: str, result: ProbeResult) -> ProbeResult:
    ports = [
        _Port(
            row["name"],
            "InfiniBand" if row["layer"] == "InfiniBand" else "EFA",
            row["state"],
            row["wire"] == "Disabled",
            float(row["rate"]) if row["rate"] else None,
            int(row["drops"]) if row["drops"] else None,
            row["board"],
        )
        for row in find_lines(_ROW, text)
    ]
    result = _with_slow_ports(ports, _with_down_ports(ports, expected, result))
    return _with_flaps(ports, bookmark, result)


def _with_down_ports(
    ports: Sequence[_Port], expected: int | None, result: ProbeResult
) -> ProbeResult:
    active = sum(port.state == "ACTIVE" for port in ports)
    down = [port for port in ports if port.state != "ACTIVE" and not port.is_disabled]
    if expected and active < expected:
        kind = ports[0].kind if ports else "InfiniBand"
        message = f"it has {plural(active, f'active {kind} port')} of {expected} expected"
    elif down and not expected:
        states = ", ".join(f"{port.name} is {port.state}" for port in down)
        message = f"{down[0].kind} port {plain(states, 200)}"
    else:
        return result
    return with_symptom(result, "host.infiniband_down", message, active=active)


def _with_slow_ports(ports: Sequence[_Port], result: ProbeResult) -> ProbeResult:
    """Only like boards are compared, since a machine's adapters for storage are often slower."""
    rated = [(port, port.rate) for port in ports if port.state == "ACTIVE" and port.rate]
    fastest: defaultdict[tuple[str, str], float] = defaultdict(float)
    for port, rate in rated:
        fastest[port.kind, port.board] = max(fastest[port.kind, port.board], rate)
    slow = [(port, rate) for port, rate in rated if rate < fastest[port.kind, port.board]]
    for port, rate in slow[:_MOST_NAMED]:
        expected = fastest[port.kind, port.board]
        message = (
            f"{port.kind} port {port.name} runs at {rate:g} Gb/s, "
            f"where another of its model runs at {expected:g}"
        )
        result = with_symptom(
            result, "network.slow_link", message, port=port.name, rate=rate, expected=expected
        )
    return result


def _with_flaps(ports: Sequence[_Port], bookmark: str, result: ProbeResult) -> ProbeResult:
    """Count the drops that happen while we watch.

    A port's mark is NAME,FIRST,LATEST,UPTIME: its counter before those drops and after them, and
    when it last changed.
    """
    boot, *marks = bookmark.split() or [""]
    known = {
        name: tuple(map(int, numbers))
        for name, *numbers in (mark.split(",") for mark in marks if boot == result.boot_id)
    }
    now, marks = int(result.uptime or 0), []
    for port in ports:
        if port.drops is None:
            continue
        first, latest, changed_at = known.get(port.name, (port.drops, port.drops, 0))
        if now > changed_at + _DROPS_COUNT_FOR:
            first = latest
        if port.drops != latest:  # it is lower if someone has cleared the counter
            first, changed_at = min(first, port.drops), now
        marks.append(f"{port.name},{first},{port.drops},{changed_at}")
        if (count := port.drops - first) >= RULES[_FLAP].least_lines:
            message = f"{port.kind} port {port.name} has lost its link {count} times"
            result = with_symptom(result, _FLAP, message, port=port.name, count=count)
    return with_bookmark(result, _BOOKMARK, *marks) if marks else result
