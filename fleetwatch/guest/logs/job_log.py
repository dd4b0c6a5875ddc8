"""Find CUDA's and NCCL's errors in a job's log."""

import re
from collections.abc import Iterable

from fleetwatch.guest.logs.symptoms import SymptomCounter
from fleetwatch.model.health import Symptom

# Each entry: the code, our description, and the spellings that CUDA's runtime, its driver API and
# the frameworks use.
_CUDA_ERRORS = (
    (
        "job.ecc",
        "an uncorrectable ECC error",
        ("ncorrectable ECC error encountered", "_ERROR_ECC_UNCORRECTABLE", "ErrorECCUncorrectable"),
    ),
    (
        "job.nvlink",
        "an uncorrectable NVLink error",
        ("uncorrectable NVLink error", "_ERROR_NVLINK_UNCORRECTABLE"),
    ),
    (
        "job.no_gpu",
        "a GPU that it could not use",
        ("CUDA-capable device", "_ERROR_NO_DEVICE", "system not yet initialized"),
    ),
    (
        "job.launch_failed",
        "a kernel launch that failed",
        ("unspecified launch failure", "_ERROR_LAUNCH_FAILED"),
    ),
    (
        "job.contained",
        "a bad access to a peer's memory, or a hardware error",
        ("_ERROR_CONTAINED", "cudaErrorContained", "nvalid access of peer GPU memory"),
    ),
    (
        "job.out_of_memory",
        "a full GPU memory",
        ("CUDA out of memory", "error: out of memory", "_ERROR_OUT_OF_MEMORY", "OOM when alloc"),
    ),
    (
        "job.illegal_address",
        "an illegal memory access",
        ("an illegal memory access", "_ERROR_ILLEGAL_ADDRESS", "error: misaligned address"),
    ),
    ("job.assert", "its own failed assertion", ("device-side assert triggered",)),
)
_NCCL_ERRORS = (
    (
        "job.nccl_timeout",
        "a time-out",
        (
            "collective operation timeout",
            "Heartbeat monitor timed out",
            "watchdog got stuck for",
            "NCCL operation timed out",
            "NCCL timeout in",
            "NCCL operations have failed or timed out",
        ),
    ),
    (
        "job.network",
        "a network error",
        (
            "event : port error",
            "event: port error",
            "Got async error event",
            "async fatal event",
            "Got completion from peer",
            "Got completion with error",
        ),
    ),
)
_BY_SPELLING = {
    word: (code, f"{library} met {seen}")
    for library, errors in (("CUDA", _CUDA_ERRORS), ("NCCL", _NCCL_ERRORS))
    for code, seen, words in errors
    for word in words
}

JOB_KEYWORDS = tuple(_BY_SPELLING)  # none has a character that is special to grep
JOB_PREFILTER = "|".join(JOB_KEYWORDS)
_JOB_KEYWORD = re.compile(JOB_PREFILTER)

_CONTEXT = 200
# A traceback shows source lines, and a script may echo its settings and commands.
_SOURCE_LINE = re.compile(r"\s*(?:(?:if|elif|case|assert|except|raise|e?grep)\b|#\s|//|\++ )")
_AFTER_A_QUOTE = re.compile(r"""["'`]\w{0,5}$""")
_REPORTED = re.compile(
    r"""(?:fail\w{0,4}|error|exception|with|message|msg|\d)["':=(, ]{1,4}\w{0,5}$""", re.IGNORECASE
)
_NEGATED = re.compile(r"\b(?:no|without|for|on|if) \w{0,5}$", re.IGNORECASE)


class JobLog:
    """CUDA's and NCCL's errors in a job's log. An Xid counts only in the kernel's own log."""

    def __init__(self) -> None:
        self._counter = SymptomCounter()

    def read(self, line: str) -> None:
        if not _JOB_KEYWORD.search(line) or _SOURCE_LINE.match(line):
            return
        counted = set()
        for keyword, (code, seen) in _BY_SPELLING.items():
            at = line.find(keyword)
            if at < 0 or code in counted or (code == "job.ecc" and _is_mention(line, at)):
                continue
            counted.add(code)
            # Progress bars can put megabytes before the error.
            excerpt = line[max(0, at - _CONTEXT) : at + _CONTEXT]
            self._counter.add(code, f"a job logged that {seen}", excerpt)

    def symptoms(self) -> list[Symptom]:
        return self._counter.symptoms()


def job_symptoms(lines: Iterable[str]) -> list[Symptom]:
    log = JobLog()
    for line in lines:
        log.read(line)
    return log.symptoms()


def _is_mention(line: str, at: int) -> bool:
    """Whether the error name at `at` is only quoted or negated, as in a setting or a self-test."""
    before = line[max(0, at - 40) : at]
    return bool(
        _NEGATED.search(before) or (_AFTER_A_QUOTE.search(before) and not _REPORTED.search(before))
    )
