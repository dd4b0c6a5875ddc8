"""Whether a healthy machine is idle: it has done no work for `idle_after`.

`on_idle.py` says what is then done about it. A faulty machine's repair waits for a much shorter
pause in its work, which is in `idle.py`.
"""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Change
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.idleness import CpuSample, Lull
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import idle
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

# A GPU reports only its last second. A process that holds one may just be between two tasks.
_PROBES_NEEDED, _PROBES_NEEDED_IF_HELD = 2, 3
# In cores, not percent: one thread's work is under 1% of a large machine. Agents use less.
_IDLE_CORES = 0.2
_IDLE_LOAD = 0.5  # the last minute's; it shows work that began too lately to move the average
_PROBE_COSTS = 1  # CPU second, at most
_SHORTEST_CPU_SPAN, _LONGEST_CPU_SPAN = 5, 120

_UNREADABLE = "its use cannot be read"
_WORKING = "it is doing work"


def after_probe(change: Change, result: ProbeResult, situation: Situation) -> Change:
    """Begin, extend or end the machine's lull. `change` has the probe's findings."""
    record, fleet, now = change.record, situation.fleet, situation.now
    if record.repair and record.repair.has_touched and not result.answered:
        return change  # it is going off
    if _has_gpus(record, result, fleet):
        why_not = _gpu_work(result)
    else:
        why_not = _cpu_work(record, result)
        change = change.set(cpu_sample=_next_cpu_sample(record.cpu_sample, result, fleet))
    if record.lull and (gap := _why_broken(record.lull, result, situation)):
        change = end_lull(change, gap)
    if why_not := _why_not_available(record, result) or why_not:
        return end_lull(change, why_not)

    assert result.boot_id
    lull, is_held = change.record.lull, bool(idle.is_busy(result))
    if lull is None:
        return change.set(lull=Lull(now, result.boot_id, is_gpu_held=is_held))
    needed = _PROBES_NEEDED_IF_HELD if is_held else _PROBES_NEEDED
    lull = replace(
        lull,
        probes=max(lull.probes, min(lull.probes + 1, needed)),
        is_gpu_held=is_held,
        has_busy_cpus=result.load >= _IDLE_LOAD and not _is_drained_to_stop(record),
    )
    if lull.is_idle or lull.probes < needed or now < lull.since + fleet.idle_after:
        return change.set(lull=lull)
    lasted, what = now - lull.since, "GPUs" if result.gpus else "CPUs"
    return change.set(lull=replace(lull, is_idle=True), consent=None).log(
        "machine.idle",
        f"its {what} have done nothing for {duration(lasted)}",
        evidence={"idle_s": round(lasted, 1)},
    )


def end_lull(change: Change, why: str) -> Change:
    lull = change.record.lull
    if lull and lull.is_idle:
        change = change.set(consent=None).log("machine.idle_over", why)
    return change.set(lull=None)


def _why_not_available(record: MachineRecord, result: ProbeResult) -> str | None:
    """A machine that cannot be given work is not idle, however little it does."""
    if result.boot_id is None:
        return "its probe failed"
    if not record.is_fit:
        return "it is not fit for work"
    if result.provisioning or (record.unready and not record.is_stopping_for_idleness):
        return "it is not ready for work"
    return None


def _why_broken(lull: Lull, result: ProbeResult, situation: Situation) -> str | None:
    if result.boot_id not in (None, lull.boot_id):
        return "it has booted again"
    if idle.is_busy(result) and not lull.is_gpu_held:
        return "a process has opened a GPU"  # a program may load its data for minutes first
    peers = situation.peers
    if lull.since < peers.watched_since and idle.was_long_unwatched(situation):
        return "it was not watched for a long time"
    return None


def _has_gpus(record: MachineRecord, result: ProbeResult, fleet: Fleet) -> bool:
    is_expected = record.machine.has_gpu if fleet.gpus is None else fleet.gpus > 0
    is_shown = result.gpus or result.pci_gpus or result.other_accelerators
    return bool(is_shown or record.most_gpus or is_expected)


def _gpu_work(result: ProbeResult) -> str | None:
    """Why the GPUs cannot be said to do nothing, or None if they can."""
    uses = [gpu.utilization for gpu in result.gpus or ()]
    if any(uses):
        return _WORKING
    return _UNREADABLE if not uses or None in uses else None


def _cpu_work(record: MachineRecord, result: ProbeResult) -> str | None:
    """The same for the CPUs, since the stored sample."""
    last = record.cpu_sample
    if result.cpu_used is None or result.uptime is None:
        return _UNREADABLE
    if _is_drained_to_stop(record):
        return None
    if last is None or last.boot_id != result.boot_id or result.cpu_used < last.used:
        return _UNREADABLE
    span = result.uptime - last.uptime
    if result.cpu_used - last.used > _IDLE_CORES * span + _PROBE_COSTS or result.load >= _IDLE_LOAD:
        return _WORKING
    return _UNREADABLE if span < _SHORTEST_CPU_SPAN and not record.lull else None


def _is_drained_to_stop(record: MachineRecord) -> bool:
    """Use of the CPUs then says nothing, since it may be that of our own `drain` hook."""
    return record.is_stopping_for_idleness and record.is_drained


def _next_cpu_sample(last: CpuSample | None, result: ProbeResult, fleet: Fleet) -> CpuSample | None:
    """A sample is stored, so that sweeps can compare theirs. It is renewed only now and then."""
    if result.boot_id is None or result.uptime is None or result.cpu_used is None:
        return last
    lasts = min(max(fleet.idle_after / 10, _SHORTEST_CPU_SPAN), _LONGEST_CPU_SPAN)
    if last and last.boot_id == result.boot_id and result.uptime < last.uptime + lasts:
        return last
    return CpuSample(result.boot_id, result.uptime, result.cpu_used)
