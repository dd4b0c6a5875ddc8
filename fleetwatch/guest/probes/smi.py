"""Ask nvidia-smi for its report."""

import re
from collections.abc import Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import nvidia
from fleetwatch.guest.probe import Loss, Probe, with_symptom
from fleetwatch.guest.probes import nvlink
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report

# The clock tables are over half of the output. The first expression keeps a one-line table
# from opening a range that would swallow the next GPU.
_SCRIPT = r"""
if command -v nvidia-smi >/dev/null; then
    { nvidia-smi -q -x 2>&1; printf '\nexit %s\n' $?; } |
        sed -e '/^[[:space:]]*<supported_clocks>[^<]*<\/supported_clocks>/d' \
            -e '/^[[:space:]]*<supported_clocks>[[:space:]]*$/,/<\/supported_clocks>/d'
else
    echo absent
fi
"""


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield Probe("the GPUs", _SCRIPT, _parse, _lost, max_bytes=1_000_000, then=nvlink.PROBE)


def _parse(text: str, report: Report) -> Report:
    output, _, last = text.strip().rpartition("\n")
    if (output, last) == ("", "absent"):
        return replace(report, has_smi=False)
    if exited := re.fullmatch(r"exit (\d{1,3})", last, re.ASCII):
        return nvidia.read(output, int(exited[1]), report)
    return with_symptom(report, "smi.incomplete", "nvidia-smi's report is cut off")


def _lost(loss: Loss, report: Report) -> Report:
    if loss in (Loss.TIMED_OUT, Loss.STUCK):
        return with_symptom(report, "smi.timeout", f"nvidia-smi {loss}")
    if loss is Loss.CANNOT_RUN:
        return with_symptom(report, "probe.incomplete", f"the probe {loss}")
    return with_symptom(report, "smi.incomplete", f"nvidia-smi's report {loss}")
