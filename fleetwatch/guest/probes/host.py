"""Memory, InfiniBand ports and systemd units."""

import shlex
from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find, with_symptom
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import count, plain

_MEMORY = """
while read -r name size _; do
    case $name in MemTotal:) echo "total $size" ;; MemAvailable:) echo "free $size"; break ;; esac
done <"$root/proc/meminfo"
"""
_INFINIBAND = """
for port in "$root"/sys/class/infiniband/*/ports/*; do
    read -r layer <"$port/link_layer" && read -r _ state <"$port/state" &&
        read -r _ wire <"$port/phys_state" && echo "${port#*/class/infiniband/} $layer $state $wire"
done
"""
_HAS_INFINIBAND = 'set -- "$root"/sys/class/infiniband/*; [ -e "$1" ]'


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    yield Probe("memory", _MEMORY, partial(_parse_memory, fleet.memory_percent), instant=True)
    if (ports := fleet.infiniband_ports) != 0:
        when = "" if ports else _HAS_INFINIBAND
        yield Probe("InfiniBand", _INFINIBAND, partial(_parse_ports, ports), share=1 / 3, when=when)
    if fleet.units:
        script = f"systemctl is-active {shlex.join(fleet.units)}"
        yield Probe("the units", script, partial(_parse_units, fleet), share=1 / 3)


def _parse_memory(limit: int, text: str, report: Report) -> Report:
    for sizes in find(r"total ([1-9]\d{0,15})\nfree (\d{1,16})", text)[:1]:
        percent = 100 * (int(sizes[1]) - int(sizes[2])) // int(sizes[1])
        if percent >= limit:
            message = f"{percent}% of its memory is in use"
            report = with_symptom(report, "host.memory_low", message, percent=percent)
    return report


def _parse_ports(expected: int | None, text: str, report: Report) -> Report:
    ports = [port.groups() for port in find(r"(\S+)/ports/(\d+) InfiniBand (\w+) (.*)", text)]
    active = sum(state == "ACTIVE" for _, _, state, _ in ports)
    down = [
        f"{card}:{number} is {state}"
        for card, number, state, wire in ports
        if state != "ACTIVE" and wire != "Disabled"
    ]
    if expected and active < expected:
        message = f"it has {count(active, 'active InfiniBand port')} of {expected} expected"
    elif down and not expected:
        message = f"InfiniBand port {plain(', '.join(down), 200)}"
    else:
        return report
    return with_symptom(report, "host.infiniband_down", message, active=active)


def _parse_units(fleet: Fleet, text: str, report: Report) -> Report:
    states = text.split()
    if len(states) != len(fleet.units):
        return with_symptom(report, "host.unit_down", "systemctl did not give its units' states")
    is_booting = (report.uptime or 0) < fleet.boot_grace
    for unit, state in zip(fleet.units, states, strict=True):
        if state not in ("active", "reloading") and not (is_booting and state == "activating"):
            message = f"the unit {unit} is {plain(state, 40)}"
            report = with_symptom(report, "host.unit_down", message, unit=unit)
    return report
