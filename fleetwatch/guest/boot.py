"""Which boot this is, and how old."""

import re
from dataclasses import replace

from fleetwatch.guest.probe import Probe, with_symptom
from fleetwatch.model.report import Report

_SCRIPT = """
cat "$root/proc/sys/kernel/random/boot_id"
echo
cat "$root/proc/uptime"
"""


def parse(text: str, report: Report) -> Report:
    match = re.match(r"\s*([\w-]{1,64})\s+(\d{1,10}(?:\.\d+)?)\s", text + "\n", re.ASCII)
    if match is None:
        return with_symptom(report, "probe.incomplete", "it gave no boot id; is it Linux?")
    return replace(report, boot_id=match[1], uptime=float(match[2]))


PROBE = Probe("boot", _SCRIPT, parse)
