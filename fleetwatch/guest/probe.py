"""The `Probe` type, which is a shell fragment with a pure parser, and helpers for writing one.

All of a machine's probes run as the parts of one script, and add to one `ProbeResult`.
"""

import hashlib
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from fleetwatch.model.health import ProbeResult, Symptom

END_MARK = "."  # a part's last line, unless `max_bytes` cut it off
_BY_LINE = re.ASCII | re.MULTILINE

# For a command that outlives the probe. `limit NAME SECONDS SCRIPT` runs the script in its own
# session, and returns 137 if it had to kill it. If a process survives the kill, a marker process
# named NAME stays until the session is empty, and later probes see that name in `$taken`.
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


class NoAnswer(StrEnum):
    """Why a part gave no answer."""

    TIMED_OUT = "did not finish in time"
    STUCK = "is still stuck from an earlier probe"
    CUT_OFF = "is cut off or too long"
    CANNOT_RUN = "cannot run, because the machine lacks one of awk, df, head, setsid and timeout"


@dataclass(frozen=True, slots=True)
class Gauges:
    """The few values in a probe's long output that change on every run."""

    pattern: re.Pattern[str]  # matches the values; they are removed before `Probe.parse` runs
    parse: Callable[[str, ProbeResult], ProbeResult]  # runs after `Probe.parse`, on the whole text


@dataclass(frozen=True, slots=True)
class Probe:
    """One part of the script, and the parser of what it prints.

    `script` is POSIX sh. It may use `$boot`, `$uptime`, and `$root` before a system path. It must
    prefix any text that it copies from elsewhere, so that the parser cannot mistake such a line for
    the script's own output.
    """

    name: str
    script: str
    parse: Callable[[str, ProbeResult], ProbeResult]  # adds what the script printed to the result
    # Called in place of the usual warning, if the part gives no answer.
    on_no_answer: Callable[[NoAnswer, ProbeResult], ProbeResult] | None = None
    share: float = 2 / 3  # when the part is killed, as a fraction of the whole probe_timeout
    # None saves two processes, for a script that limits its own output. Such a script must leave
    # that output in $out, and do all that could block inside `capture CODE`, which sets $out.
    max_bytes: int | None = 16_000
    instant: bool = False  # uses only builtins, on files that cannot block, so it needs no process
    when: str = ""  # a builtins-only shell condition, to skip a needless part and its processes
    # Runs after this part has printed, and its `when` sees that answer in $out. Only the first part
    # that is not instant may have one, since any other may wait long for its turn to print.
    then: "Probe | None" = None
    # Lets the result of `parse` be cached. Set it only if the rest of the output seldom changes,
    # and `parse` reads nothing from the result that it is given.
    gauges: Gauges | None = None

    @property
    def label(self) -> str:
        """A short id for the script and the guest's process table, which allows 15 characters."""
        return digest(self.name)


@lru_cache(maxsize=1024)
def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:5]


def with_symptom(result: ProbeResult, code: str, message: str, **evidence: object) -> ProbeResult:
    return replace(result, symptoms=(*result.symptoms, Symptom(code, message, evidence)))


def with_no_answer(result: ProbeResult, name: str, why: NoAnswer) -> ProbeResult:
    return with_symptom(result, "probe.part_lost", f"the probe of {name} {why}", part=name)


def with_bookmark(result: ProbeResult, key: str, *fields: object) -> ProbeResult:
    """Save `fields` for the next probe. The boot id comes first, to compare with `$boot`."""
    words = " ".join(map(str, (result.boot_id, *fields)))
    return replace(result, bookmarks={**result.bookmarks, key: words})


def find_lines(pattern: str, text: str) -> list[re.Match[str]]:
    """The whole lines that match."""
    return list(re.finditer(f"^(?:{pattern})$", text, _BY_LINE))


def assign(**values: object) -> str:
    """Shell lines that set these variables."""
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


def captured(script: str) -> str:
    """For a `Probe` with no `max_bytes`: run the whole script inside `capture`."""
    return f"capture {shlex.quote(script)}"


def quote_path(path: str, *, glob: bool = False) -> str:
    """Quote a path as one shell word. Only a leading ~/ expands, and wildcards if `glob` is set."""
    if path.startswith("~/"):
        start, path = '"$HOME"/', path.removeprefix("~/")
    else:
        start = "" if path.startswith("/") else "./"
    pieces = re.split(r"([*?]|\[!?[\w.-]+\])", path) if glob else [path]
    return start + "".join(
        piece if index % 2 else shlex.quote(piece) for index, piece in enumerate(pieces) if piece
    )
