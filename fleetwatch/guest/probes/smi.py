"""Ask nvidia-smi for its report."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import nvidia
from fleetwatch.guest.nvidia.card import percent
from fleetwatch.guest.probe import Gauges, Loss, Probe, with_symptom
from fleetwatch.guest.probes import nvlink
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report

# No parser reads these. Without them, a report is the same until the card's health or work changes.
_MEASURES = "MiB|MHz|KB/s|mV|us|[%CW]"
_RESTLESS = (
    "(latest_)?timestamp|(performance|power)_state|(device_)?current_link_(gen|width)|pid"
    "|process_name|session_count|average_(fps|latency)|[a-z_]*_reason_(gpu_idle|sw_power_cap)"
)
# The clock tables are over half of the output. The first expression keeps a one-line table
# from opening a range that would swallow the next GPU. Any element may say that the GPU is lost.
_TRIM = rf"""
/^[[:space:]]*<supported_clocks>[^<]*<\/supported_clocks>/d
/^[[:space:]]*<supported_clocks>[[:space:]]*$/,/<\/supported_clocks>/d
s/^[[:space:]]+//
/GPU is lost|^<gpu_util>/b
\,^<[a-z0-9_]+>-?[0-9.]+ ({_MEASURES})</[a-z0-9_]+>$,d
\,^<({_RESTLESS})>[^<]*</[a-z_]+>$,d
"""
_SCRIPT = rf"""
if command -v nvidia-smi >/dev/null; then
    {{ nvidia-smi -q -x 2>&1; printf '\nexit %s\n' $?; }} | sed -E '{_TRIM}'
else
    echo absent
fi
"""
_GAUGES = re.compile(r"<gpu_util>[0-9]{1,3} %</gpu_util>")
_UTILIZATION = re.compile(r"<utilization>\s*<gpu_util>([^<]*)<")


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield _PROBE


def _parse(text: str, report: Report) -> Report:
    output, _, last = text.strip().rpartition("\n")
    if (output, last) == ("", "absent"):
        return replace(report, has_smi=False)
    if exited := re.fullmatch(r"exit (\d{1,3})", last, re.ASCII):
        return nvidia.read(output, int(exited[1]), report)
    return with_symptom(report, "smi.incomplete", "nvidia-smi's report is cut off")


def _parse_gauges(text: str, report: Report) -> Report:
    if report.gpus is None:
        return report
    uses = [_UTILIZATION.search(card) for card in text.split("</gpu>")[:-1]]
    if len(uses) != len(report.gpus):
        return report
    gpus = (
        replace(gpu, utilization=percent(use[1]) if use else None)
        for gpu, use in zip(report.gpus, uses, strict=True)
    )
    return replace(report, gpus=tuple(gpus))


def _lost(loss: Loss, report: Report) -> Report:
    if loss in (Loss.TIMED_OUT, Loss.STUCK):
        return with_symptom(report, "smi.timeout", f"nvidia-smi {loss}")
    if loss is Loss.CANNOT_RUN:
        return with_symptom(report, "probe.incomplete", f"the probe {loss}")
    return with_symptom(report, "smi.incomplete", f"nvidia-smi's report {loss}")


_PROBE = Probe(
    "the GPUs",
    _SCRIPT,
    _parse,
    _lost,
    max_bytes=1_000_000,
    then=nvlink.PROBE,
    gauges=Gauges(_GAUGES, _parse_gauges),
)
