"""A probe is a shell fragment and a pure parser."""

import hashlib
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from fleetwatch.model.health import ProbeResult, Symptom

# PART probe

END_MARK = "."  # a part's last line, unless its limit of bytes cut it off


class NoAnswer(StrEnum):
    """Why a part gave no answer."""

    TIMED_OUT = "did not finish in time"
    STUCK = "is still stuck from an earlier probe"
    CUT_OFF = "is cut off or too long"
    CANNOT_RUN = "cannot run without setsid, timeout and head"


@dataclass(frozen=True, slots=True)
class Gauges:
    """The few values in a long text that change at every probe."""

    pattern: re.Pattern[str]  # the text without these is what `Probe.parse` is given
    parse: Callable[[str, ProbeResult], ProbeResult]  # runs after it, on the whole text


@dataclass(frozen=True, slots=True)
class Probe:
    """`script` is POSIX sh. It may use `$boot`, `$uptime`, and `$root` before a system path.

    It must put a prefix on any text that it did not write itself.
    """

    name: str
    script: str
    parse: Callable[[str, ProbeResult], ProbeResult]  # adds what the script printed to the report
    lost: Callable[[NoAnswer, ProbeResult], ProbeResult] | None = (
        None  # in place of the usual warning
    )
    share: float = 2 / 3  # of probe_timeout
    max_bytes: int = 16_000
    instant: bool = False  # only builtins on files that cannot block, so it needs no process
    when: str = ""  # an instant shell condition, to save the processes of a needless part
    then: "Probe | None" = None  # runs once this has answered; its `when` sees the answer in $out
    # Set if its text seldom changes but for these, and `parse` reads nothing from the report.
    gauges: Gauges | None = None

    @property
    def label(self) -> str:
        return digest(self.name)


@lru_cache(maxsize=1024)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:5]


def with_symptom(report: ProbeResult, code: str, message: str, **evidence: object) -> ProbeResult:
    return replace(report, symptoms=(*report.symptoms, Symptom(code, message, evidence)))


def with_no_answer(report: ProbeResult, name: str, loss: NoAnswer) -> ProbeResult:
    return with_symptom(report, "probe.part_lost", f"the probe of {name} {loss}", part=name)


def with_bookmark(report: ProbeResult, key: str, *fields: object) -> ProbeResult:
    """A bookmark is words. The first is the boot id, which the script compares with `$boot`."""
    words = " ".join(map(str, (report.boot_id, *fields)))
    return replace(report, bookmarks={**report.bookmarks, key: words})


def find_lines(pattern: str, text: str) -> list[re.Match[str]]:
    """The whole lines that match."""
    return list(re.finditer(f"^(?:{pattern})$", text, re.ASCII | re.MULTILINE))


def assign(**values: object) -> str:
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def quote_path(path: str, *, glob: bool = False) -> str:
    """One shell word in which only a leading ~/ is special, and wildcards if asked."""
    home = '"$HOME"/' if path.startswith("~/") else "" if path.startswith("/") else "./"
    path = path.removeprefix("~/")
    pieces = re.split(r"([*?]|\[!?[\w.-]+\])", path) if glob else [path]
    return home + "".join(
        piece if index % 2 else shlex.quote(piece) for index, piece in enumerate(pieces) if piece
    )


# PART probes.limit
# A time limit that nothing can outlast, as a shell function.
#
# `limit NAME SECONDS SCRIPT` runs the script in a session of its own, and returns 137 once it has
# had to kill it. A process in state D survives that, so a small keeper then carries NAME in the
# process table for as long as the session has a member. Every user's next probe sees the name in
# `$taken`, and a reboot clears it. Names are read from /proc/*/comm, since reading a stuck
# process's command line can hang too.

LIMIT_FUNCTION = r"""
lingers() { grep -qs ") [^Z] [0-9]* [0-9]* $job " /proc/[0-9]*/stat; }
limit() {
    setsid timeout -s KILL "$2" sh -c "$3" 3>&- &
    job=$!
    wait "$job"
    ended=$?
    case $ended in 124 | 137) ;; *) return "$ended" ;; esac
    kill -KILL "-$job"
    if lingers && { sleep 0.3 || sleep 1; } && lingers; then
        printf %s "$1" >/proc/self/comm
        (exec >/dev/null 3>&-; while lingers; do sleep 2; done) &
    fi
    return 137
}
"""
