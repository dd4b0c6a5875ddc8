"""A saved log, which may be the kernel's, a job's or both, and may span boots."""

import re

from fleetwatch.guest.lines import job, kernel, prefix
from fleetwatch.guest.lines.tally import LONGEST_LINE, is_mild
from fleetwatch.model.health import Symptom

_BANNER = "Linux version "
_JOURNAL_MARKS = ("-- Boot ", "-- Reboot --")
KEYWORDS = (*kernel.KEYWORDS, *job.KEYWORDS, _BANNER, *_JOURNAL_MARKS)

_DISORDER = 60  # seconds by which the lines of one boot may be out of order
_LINES_BEFORE_BANNER = 5  # microcode and the like
_PLAINLY_A_LOG = 20  # lines
_DENIALS = (
    "dmesg: read kernel buffer failed",
    "Hint: You are currently not seeing messages",
    "No journal files were",
)
_JOB_AT_WORK = re.compile(
    r"NCCL INFO|\b(?:epoch|step|iter\w{0,5})\W{1,4}\d.{0,200}?loss\W{1,4}\d"
    r"|\bloss\W{1,4}\d.{0,200}?\b(?:epoch|step)\W{1,4}\d",
    re.IGNORECASE,
)


class SavedLog:
    def __init__(self) -> None:
        self._lines = self._stamped = 0
        self._is_job = self._denied = False
        self._last = ""
        self._uptime = 0.0
        self._earlier: set[str] | None = None  # the grave faults of earlier boots, if there are any
        self._start_boot()

    def read(self, text: str) -> None:
        line = prefix.split(text[:LONGEST_LINE])
        if not text.strip() or text.startswith("```"):
            return
        if self._begins_a_boot(line):
            found = {symptom.code for symptom in self._found() if not is_mild(symptom.code)}
            self._earlier = (self._earlier or set()) | found
            self._start_boot()
        self._kernel.read(line.message)
        self._job.read(text)
        self._lines += 1
        self._stamped += line.stamped
        self._in_boot += line.stamped
        if line.uptime is not None:
            self._uptime = line.uptime
        self._last = line.message
        self._denied |= line.message.startswith(_DENIALS)
        if not (self._is_job or line.stamped):
            self._is_job = bool(_JOB_AT_WORK.search(text[:400]))

    def symptoms(self) -> list[Symptom] | None:
        """None if nothing shows that this is a log."""
        found = self._found()
        is_kernel = self._stamped >= min(_PLAINLY_A_LOG, max(1, self._lines // 2))
        is_log = is_kernel or self._is_job or any(each.code != "kernel.quoted" for each in found)
        if self._denied and not is_kernel:
            seen = "it holds only a refusal to show the kernel's log (save it again with sudo)"
            return [*found, Symptom("file.unreadable", seen)]
        if kernel.is_cut(self._last):
            return [*found, Symptom("file.unreadable", "the log is cut off inside a GPU fault")]
        if self._earlier is not None:
            seen = "the log spans several boots, and only the last is judged"
            if self._earlier:
                seen += f" (earlier ones show {', '.join(sorted(self._earlier))})"
            found.append(Symptom("file.earlier_boots", seen, {"codes": sorted(self._earlier)}))
        return found if is_log else None

    def _start_boot(self) -> None:
        self._kernel, self._job = kernel.Boot(), job.Log()
        self._in_boot = 0
        self._uptime = 0

    def _found(self) -> list[Symptom]:
        return [*self._kernel.symptoms(), *self._job.symptoms()]

    def _begins_a_boot(self, line: prefix.Line) -> bool:
        if line.message.startswith(_JOURNAL_MARKS):
            return bool(self._in_boot or self._found())
        if line.message.startswith(_BANNER):
            # With no stamp, it may be a job that prints /proc/version.
            long_up = self._in_boot > _LINES_BEFORE_BANNER or self._uptime > 1
            return bool(self._kernel.symptoms() or (line.stamped and (long_up or self._found())))
        return line.uptime is not None and line.uptime < self._uptime - _DISORDER
