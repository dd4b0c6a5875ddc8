"""How much work the CPUs have done, by which a machine with no GPU is found to be idle.

On a machine with GPUs, their load only puts off a stop by `on_idle`.
"""

from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, find_lines
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord

_TICKS_A_SECOND = 100  # USER_HZ, on both x86 and ARM
# Time spent waiting for a disk counts as work. Time that the host has stolen does not.
_SCRIPT = """
read -r _ user nice system _ iowait irq softirq _ <"$root/proc/stat" &&
    echo "ticks $user $nice $system $iowait $irq $softirq"
read -r load _ <"$root/proc/loadavg" && echo "load $load"
"""


def cpu_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if not record.most_gpus or fleet.on_idle == "down":
        yield Probe("the CPUs", _SCRIPT, _parse, lambda _, result: result, instant=True)


def _parse(text: str, result: ProbeResult) -> ProbeResult:
    for line in find_lines(r"ticks((?: \d{1,20}){6})", text):
        result = replace(result, cpu_used=sum(map(int, line[1].split())) / _TICKS_A_SECOND)
    for line in find_lines(r"load (\d{1,6}\.\d\d)", text):
        result = replace(result, load=float(line[1]))
    return result
