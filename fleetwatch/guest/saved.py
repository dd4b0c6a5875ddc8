"""For `fleetwatch inspect`: read a saved or pasted file with the probes' own parsers.

Every parser sees the file, since one paste often contains both nvidia-smi's report and a log.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

from fleetwatch.guest import collectors, nvidia
from fleetwatch.guest.logs import job_log, kernel_log
from fleetwatch.guest.logs.symptoms import LONGEST_LINE, is_serious
from fleetwatch.guest.nvidia import smi_table
from fleetwatch.model.health import ProbeResult, Symptom

BLOCK = 1 << 20

_LONGEST_REPORT = 3 * BLOCK  # eight B200s print 357 KB
_REPORT_STARTS = ("<nvidia_smi_log>", "NVSMI LOG", "| NVIDIA-SMI ", "ecc.errors.", "GPU is lost")
_NO_ROWS = "nvidia-smi's table shows no GPU that can be read (save nvidia-smi -q -x instead)"
_CSV_ROW = re.compile(r"^[^\n,;]{0,80}[,;] ?(?:\d+|\[N/A\])(?:[,;]|$)|\A\d+$", re.MULTILINE)

_BANNER = "Linux version "
_JOURNAL_MARKS = ("-- Boot ", "-- Reboot --")
_KEYWORDS = (*kernel_log.KERNEL_KEYWORDS, *job_log.JOB_KEYWORDS, _BANNER, *_JOURNAL_MARKS)

_XID_START = "NVRM: Xid"
_MOST_XIDS_IN_A_LINE = 1000
_FILTERED_DMESG = re.compile(r"\bdmesg\b[^|]{0,40}\|")  # a command, pasted with its output
_DISORDER = 60  # seconds by which the lines of one boot may be out of order
_LINES_BEFORE_BANNER = 5  # microcode and the like
_PLAINLY_A_LOG = 20  # this many lines with a kernel prefix identify a kernel log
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
_OVERLAP = 256  # longer than any phrase that we look for
_SAMPLE = 8192
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"PK\x03\x04")
# A log that was truncated while it was being written begins with a run of NULs.
_HOLE = re.compile(rb"\A\0{4,}")
# A crash leaves a long run of NULs in a text log, so a whole run counts as one control character.
_CONTROL = re.compile(r"\x00+|[\x01-\x06\x0e-\x19\x1c-\x1f]")
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)|\(?[0-Z\\])"
)
_QUOTING = re.compile(r"^(?:> ?)++", re.MULTILINE)
_REPLACEMENTS = (
    ("\r\n", "\n"),
    ("\r", "\n"),
    ("\N{NO-BREAK SPACE}", " "),
    *((invisible, "") for invisible in "\x00\x1a\ufeff\u200b"),
)


class NotText(Exception):
    """The file is binary or compressed. The message completes "the file ..."."""


def read_saved_file(file: BinaryIO, columns: Sequence[str] = ()) -> ProbeResult:
    """Parse a file. `columns` names the columns of a CSV with no header. Raises NotText."""
    head, size, log = "", 0, _SavedLog()
    has_late_report = False
    for block in _text_blocks(file):
        # The start shows what kind of log this is. After that, only faults matter.
        lines = block.split("\n") if size < BLOCK // 2 else _lines_with(_KEYWORDS, block)
        # A serial console puts the uptime before a boot script's table too.
        logged_lines = {line for line in lines if log.read(line) and not smi_table.may_be_row(line)}
        if size < _LONGEST_REPORT:
            # A log's lines would pass for broken rows of a report that they follow.
            head += "\n".join(
                collectors.without_prefix(line, nvidia.FAILED_CALL)
                for line in block.split("\n")
                if line not in logged_lines
            )
        else:
            has_late_report |= any(start in block for start in _REPORT_STARTS)
        size += len(block)

    result, logged = nvidia.read_saved(head, ProbeResult(), columns), log.symptoms()
    if result is None and not log.is_recognised and not has_late_report:
        return ProbeResult(symptoms=(Symptom("file.unreadable", _why_unknown(head, log.lines)),))
    result = result or ProbeResult()
    unread = []
    if has_late_report or (
        result.gpus and size > _LONGEST_REPORT + BLOCK and not log.is_recognised
    ):
        unread = [Symptom("smi.incomplete", "nvidia-smi's output is read only in the first 3 MB")]
    elif not result.gpus and smi_table.is_in(head):
        unread = [Symptom("file.unreadable", _NO_ROWS)]
    symptoms = (*result.symptoms, *unread, *_fabric_symptoms(result))
    return replace(result, symptoms=symptoms, logged=tuple(logged))


def _fabric_symptoms(result: ProbeResult) -> Iterator[Symptom]:
    """A probe allows for a new boot, but a file does not show the uptime."""
    if result.gpus and all(gpu.awaits_fabric for gpu in result.gpus):
        seen = "no GPU has joined the NVLink fabric, so CUDA cannot start"
        yield Symptom("gpu.fabric_down", f"{seen} (which is normal in a boot's first minutes)")


def _why_unknown(head: str, log_lines: int) -> str:
    if not (head.strip() or log_lines):
        return "the file is empty"
    if smi_table.is_in(head):
        return _NO_ROWS
    if _CSV_ROW.match(head.lstrip()):
        return "it looks like a CSV with no header (name its fields with --columns)"
    return "it is not recognised as nvidia-smi's output, a kernel log or a job log"


class _SavedLog:
    """A saved log, which may be the kernel's, a job's or both, and may span boots."""

    def __init__(self) -> None:
        self.lines = self._stamped = 0
        self._is_job = self._denied = False
        self._last = self._source = ""
        self._uptime = 0.0
        # The codes of earlier boots' serious faults; None if the log has shown only one boot.
        self._earlier: set[str] | None = None
        self._start_boot()

    def read(self, text: str) -> bool:
        """Returns whether the line is plainly a log's."""
        if not text.strip() or text.startswith("```"):
            return False
        line, source = collectors.unwrap(text)
        if not line.stamped and _FILTERED_DMESG.search(line.message):
            self._uptime = 0  # the same boot's log is printed again, from its start
        if line.stamped and source != self._source:
            self._source, self._uptime = source, 0  # another machine's uptime is not a new boot
        if self._begins_a_boot(line, text):
            found = {symptom.code for symptom in self._found() if is_serious(symptom)}
            self._earlier = (self._earlier or set()) | found
            self._start_boot()
        self._kernel.read(line.message)
        if len(text) > LONGEST_LINE and _XID_START not in line.message:
            # Such a line may hold many records. The dots make each a quotation.
            for rest in text.split(_XID_START)[1:_MOST_XIDS_IN_A_LINE]:
                self._kernel.read(f"...{_XID_START}{rest[:_OVERLAP]}")
        self._job.read(text)
        self.lines += 1
        self._stamped += line.stamped
        self._in_boot += line.stamped
        if line.uptime is not None:
            self._uptime = line.uptime
        self._last = line.message
        self._denied |= line.message.startswith(_DENIALS)
        is_job = not line.stamped and bool(_JOB_AT_WORK.search(text[:400]))
        self._is_job |= is_job
        return line.stamped or is_job or line.message.startswith("NVRM: ")

    @property
    def is_recognised(self) -> bool:
        """Whether anything shows that this is a log. A quotation or a boot's mark does not."""
        codes = {symptom.code for symptom in self.symptoms()}
        has_faults = bool(codes - {"kernel.quoted", "file.earlier_boots"})
        return self._is_kernel or self._is_job or has_faults

    @property
    def _is_kernel(self) -> bool:
        return self._stamped >= min(_PLAINLY_A_LOG, max(1, self.lines // 2))

    def symptoms(self) -> list[Symptom]:
        found = self._found()
        if self._denied and not self._is_kernel:
            seen = "it holds only a refusal to show the kernel's log (save it again with sudo)"
            return [*found, Symptom("file.unreadable", seen)]
        if kernel_log.is_cut_off_in_a_fault(self._last):
            return [*found, Symptom("file.unreadable", "the log is cut off inside a GPU fault")]
        if self._earlier is not None:
            seen = "the log spans several boots, and only the last is judged"
            if self._earlier:
                seen += f" (earlier ones show {', '.join(sorted(self._earlier))})"
            found.append(Symptom("file.earlier_boots", seen, {"codes": sorted(self._earlier)}))
        return found

    def _start_boot(self) -> None:
        self._kernel, self._job = kernel_log.KernelLog(), job_log.JobLog()
        self._in_boot = 0
        self._uptime = 0

    def _found(self) -> list[Symptom]:
        return [*self._kernel.symptoms(), *self._job.symptoms()]

    def _begins_a_boot(self, line: kernel_log.LogLine, text: str) -> bool:
        if line.message.startswith(_JOURNAL_MARKS):
            return bool(self._in_boot or self._found())
        if line.message.startswith(_BANNER):
            # A banner with no kernel prefix may come from a job that prints /proc/version.
            long_up = self._in_boot > _LINES_BEFORE_BANNER or self._uptime > 1
            # In syslog, a job's lines come in order with the kernel's. In a paste, they need not.
            follows_a_job = "kernel: " in text and self._job.symptoms()
            return bool(self._kernel.symptoms() or (line.stamped and (long_up or follows_a_job)))
        return line.uptime is not None and line.uptime < self._uptime - _DISORDER


def _text_blocks(file: BinaryIO) -> Iterator[str]:
    """The file as clean text, however it was saved or pasted.

    Each block ends at a line break, except at the end of the file or in a line longer than a block.
    """
    pending = ""
    for text in _decoded(file):
        pending += text
        end = max(pending.rfind("\n"), pending.rfind("\r")) + 1
        if end:
            yield _clean(pending[:end])
            pending = pending[end:]
        elif len(pending) > BLOCK:
            yield _clean(pending)
            # The dots stop this from being matched as the start of a line.
            pending = "..." + pending[-_OVERLAP:]
    if pending:
        # A file that ends inside the number of Xid 136 must not pass for one with Xid 13.
        yield re.sub(r"(\): \d{1,4})\Z", r"\1...", _clean(pending))


def _lines_with(keywords: Iterable[str], block: str) -> list[str]:
    """The block's first and last lines, and those with a keyword. Far quicker than a regex."""
    starts = {0, block.rstrip("\n").rfind("\n") + 1}
    block += "\n"
    # Without their digits most lines are alike, so this is a much shorter text to search first.
    distinct = b"\n".join(set(_without_digits(block).split(b"\n")))
    for keyword in (keyword for keyword in keywords if _without_digits(keyword) in distinct):
        at = block.find(keyword)
        while at >= 0:
            starts.add(block.rfind("\n", 0, at) + 1)
            at = block.find(keyword, block.index("\n", at))
    return [block[start : block.index("\n", start)] for start in sorted(starts)]


def _without_digits(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, b"0123456789")


def _decoded(file: BinaryIO) -> Iterator[str]:
    data = file.read(BLOCK)
    if data.startswith(_COMPRESSED):
        raise NotText("is compressed, or a workbook; unpack it, or save it as CSV")
    encoding = json.detect_encoding(_HOLE.sub(b"", data))  # leading NULs would make it guess UTF-32
    if _is_binary(data[:_SAMPLE], encoding):
        raise NotText("is binary, not text")
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    while data:
        yield decoder.decode(data)
        data = file.read(BLOCK)
    yield decoder.decode(b"", final=True)


def _is_binary(sample: bytes, encoding: str) -> bool:
    text = sample.decode(encoding, "replace")
    oddities = len(_CONTROL.findall(text))
    if not encoding.startswith("utf-8"):  # a stray byte is normal only in UTF-8
        oddities += text.count("\N{REPLACEMENT CHARACTER}")
    return oddities > 1 + len(text) / 100


def _clean(text: str) -> str:
    for old, new in _REPLACEMENTS:
        if old[0] in text:
            text = text.replace(old, new)
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if text.startswith(">") or "\n>" in text:
        text = _QUOTING.sub("", text)
    return text
