"""NVIDIA cards on the PCI bus, which shows them even when there is no driver."""

import re
from dataclasses import replace

from fleetwatch.guest.probe import Probe
from fleetwatch.model.report import Report

_SCRIPT = """
for device in "$root"/sys/bus/pci/devices/*; do
    read -r vendor <"$device/vendor" && [ "$vendor" = 0x10de ] && cat "$device/class"
done
"""


def parse(text: str, report: Report) -> Report:
    # Class 03 is a display or 3D controller. NVSwitches and audio functions have other classes.
    return replace(report, pci_gpus=len(re.findall(r"^0x03", text, re.MULTILINE)))


PROBE = Probe("pci", _SCRIPT, parse, applies=lambda fleet: fleet.gpus != 0)
