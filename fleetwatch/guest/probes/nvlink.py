"""NVLinks that are down. A card may have links that were never wired, so its peers decide."""

import re

from fleetwatch.guest.probe import Probe, find, with_symptom
from fleetwatch.model.report import Report
from fleetwatch.model.text import count

_SCRIPT = "nvidia-smi nvlink -s | grep -E '^GPU|Link [0-9]|all links' | sed 's/^/| /'"
# A saved report, which has an age, comes from an nvidia-smi that is too slow to be run twice.
_SEVERAL_GPUS = "case $out in *'\nage '*) false ;; *'</gpu>'*'</gpu>'*) ;; *) false ;; esac"
_LINE = r"\| (?:GPU (?P<gpu>\d{1,3}): (?P<name>[^(\n]*).*|\s*Link \d+: (?P<state>.*))"
# Cards in slots are linked by bridges, which may join only some of them.
_ON_A_BASEBOARD = re.compile(r"SXM|HBM3|\bG?B[23]00\b|\bH20{1,2}\b(?! NVL)")


def _parse(text: str, report: Report) -> Report:
    names: dict[int, str] = {}
    up: dict[int, int] = {}
    gpu = None
    for line in find(_LINE, text):
        if line["gpu"]:
            gpu = int(line["gpu"])
            names[gpu] = line["name"].strip()
        elif gpu is not None and re.match(r"[\d.]+ GB/s|<inactive>", line["state"]):
            up[gpu] = up.get(gpu, 0) + (line["state"][0] != "<")
    for gpu, name in names.items():
        links = up.get(gpu, 0)
        most = max(up.get(peer, 0) for peer in names if names[peer] == name)
        said_none = gpu in up or "all links are inactive" in text.lower()
        if links < most and (links or (said_none and _ON_A_BASEBOARD.search(name))):
            message = f"GPU {gpu} has {count(links, 'NVLink')} up, where its peers have {most}"
            report = with_symptom(report, "nvlink.down", message, gpu=gpu, up=links, expected=most)
    return report


PROBE = Probe("NVLink", _SCRIPT, _parse, share=1 / 6, max_bytes=64_000, when=_SEVERAL_GPUS)
