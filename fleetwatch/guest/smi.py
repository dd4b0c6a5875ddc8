"""Ask nvidia-smi, and tell a report from an error."""

import re
from dataclasses import replace

from fleetwatch.guest import smi_xml
from fleetwatch.guest.probe import Probe, with_symptom
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain

# The clock tables are over half of the output. The first expression keeps a one-line table
# from opening a range that would swallow the next GPU.
_SCRIPT = r"""
if command -v nvidia-smi >/dev/null; then
    report=$(limited nvidia-smi -q -x 2>&1)
    echo "exit $?"
    printf '%s\n' "$report" | sed -e '/^[[:space:]]*<supported_clocks>[^<]*<\/supported_clocks>/d' \
        -e '/^[[:space:]]*<supported_clocks>[[:space:]]*$/,/<\/supported_clocks>/d'
else
    echo absent
fi
"""

_CORRUPT_INFOROM = 14
_OFF_THE_BUS = 15
_TIMED_OUT = (124, 137)


def parse(text: str, report: Report) -> Report:
    first, _, output = text.strip().partition("\n")
    if first == "absent":
        return replace(report, has_smi=False)
    exited = re.fullmatch(r"exit (\d{1,3})", first, re.ASCII)
    if exited is None:
        return with_symptom(report, "probe.incomplete", "the GPU probe gave no exit status")
    status = int(exited[1])
    if status in _TIMED_OUT:
        return with_symptom(report, "smi.timeout", "nvidia-smi did not finish in time")

    said = plain(smi_xml.text_around(output), 200)
    if status == _OFF_THE_BUS or "GPU is lost" in said:
        report = with_symptom(report, "gpu.lost", f"a GPU has fallen off the bus: {said}")
    elif status == _CORRUPT_INFOROM:
        report = with_symptom(report, "smi.inforom", "nvidia-smi reports a corrupt infoROM")
    elif status or not smi_xml.is_report(output):
        problem = f"nvidia-smi failed with status {status}: {said or 'it gave no reason'}"
        report = with_symptom(report, "smi.failed", problem)
    if not smi_xml.is_report(output) and status != _CORRUPT_INFOROM:
        return report
    try:
        return replace(report, gpus=smi_xml.gpus(output))
    except smi_xml.Incomplete as error:
        return with_symptom(report, "smi.incomplete", f"nvidia-smi's report {error}")


PROBE = Probe("smi", _SCRIPT, parse, applies=lambda fleet: fleet.gpus != 0)
