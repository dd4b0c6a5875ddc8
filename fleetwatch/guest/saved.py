"""Read a saved file with the probes' own parsers.

Every parser sees the file, since one paste often holds a report and a log.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

from fleetwatch.guest import nvidia
from fleetwatch.guest.lines import saved_log, stream
from fleetwatch.model.health import Symptom
from fleetwatch.model.report import Report

_LONGEST_REPORT = 3 * stream.BLOCK  # eight B200s print 357 KB
_TABLE = re.compile(r"\| NVIDIA-SMI \d")
_NUMBERS = re.compile(r"^[^\n,;]{0,80}[,;] ?(?:\d+|\[N/A\])(?:[,;]|$)|\A\d+$", re.MULTILINE)


def read(file: BinaryIO, columns: Sequence[str] = ()) -> Report:
    """Raises `stream.NotText`."""
    head, size, log = "", 0, saved_log.SavedLog()
    for block in stream.blocks(file):
        # The start tells what kind of log it is. After that, only faults matter.
        whole = size < stream.BLOCK // 2
        for line in block.split("\n") if whole else stream.lines_with(saved_log.KEYWORDS, block):
            log.read(line)
        head += block[: _LONGEST_REPORT - len(head)]
        size += len(block)

    report, logged = nvidia.read_saved(head, Report(), columns), log.symptoms()
    if report is None and logged is None:
        return Report(symptoms=(Symptom("file.unreadable", _why_unknown(head)),))
    report = report or Report()
    if report.gpus and size > len(head) and logged is None:
        too_long = Symptom("smi.incomplete", "only the first 3 MB of nvidia-smi's report were read")
        report = replace(report, symptoms=(*report.symptoms, too_long))
    return replace(report, logged=tuple(logged or ()))


def _why_unknown(head: str) -> str:
    if not head.strip():
        return "the file is empty"
    if _TABLE.search(head):
        return "nvidia-smi's default table says too little (save nvidia-smi -q -x instead)"
    if _NUMBERS.match(head.lstrip()):
        return "it looks like a CSV with no header (name its fields with --columns)"
    return "it is not recognised as nvidia-smi's output, a kernel log or a job log"
