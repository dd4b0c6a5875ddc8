"""CUDA's errors in a job's log. An Xid counts only in the kernel's own log."""

import re
from collections.abc import Iterable

from fleetwatch.guest.lines.tally import Tally
from fleetwatch.model.health import Symptom

# Code, what was seen, and how CUDA's runtime, its driver API and the frameworks spell it.
_ERRORS = (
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
_BY_SPELLING = {word: (code, seen) for code, seen, words in _ERRORS for word in words}

KEYWORDS = tuple(_BY_SPELLING)  # none has a character that is special to grep
PREFILTER = "|".join(KEYWORDS)
_KEYWORD = re.compile(PREFILTER)

_CONTEXT = 200
# A traceback shows source lines, and a script may echo its settings and commands.
_SOURCE = re.compile(r"\s*(?:(?:if|elif|case|assert|except|raise|e?grep)\b|#\s|//|\++ )")
_QUOTED = re.compile(r"""["'`]\w{0,5}$""")
_REPORTED = re.compile(
    r"""(?:fail\w{0,4}|error|exception|with|message|msg|\d)["':=(, ]{1,4}\w{0,5}$""", re.IGNORECASE
)
_DENIED = re.compile(r"\b(?:no|without|for|on|if) \w{0,5}$", re.IGNORECASE)


def symptoms(lines: Iterable[str]) -> list[Symptom]:
    log = Log()
    for line in lines:
        log.read(line)
    return log.symptoms()


class Log:
    def __init__(self) -> None:
        self._tally = Tally()

    def read(self, line: str) -> None:
        if not _KEYWORD.search(line) or _SOURCE.match(line):
            return
        counted = set()
        for keyword, (code, seen) in _BY_SPELLING.items():
            at = line.find(keyword)
            if at < 0 or code in counted or (code == "job.ecc" and _is_mention(line, at)):
                continue
            counted.add(code)
            # Progress bars can put megabytes before the error.
            excerpt = line[max(0, at - _CONTEXT) : at + _CONTEXT]
            self._tally.add(code, f"a job logged that CUDA met {seen}", excerpt)

    def symptoms(self) -> list[Symptom]:
        return self._tally.symptoms()


def _is_mention(line: str, at: int) -> bool:
    before = line[max(0, at - 40) : at]
    return bool(_DENIED.search(before) or (_QUOTED.search(before) and not _REPORTED.search(before)))
