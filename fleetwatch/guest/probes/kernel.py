"""Follow this boot's kernel log.

The journal and dmesg both stamp a line with the uptime, so one bookmark works for either, even
after the ring buffer wraps. It holds the latest stamp read, and how many lines were read starting
at that stamp. The journal's cursor is only an optimisation, to avoid rereading the whole log.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import logs
from fleetwatch.guest.probe import (
    NoAnswer,
    Probe,
    assign,
    find_lines,
    with_bookmark,
    with_no_answer,
    with_symptom,
)
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord

KERNEL_LOG_PROBE = "the kernel log"  # in the evidence of a `probe.part_lost`

_BOOKMARK_KEY = "kernel"
_NO_CURSOR, _TOO_LONG = "-", "newest"

# A flood is reduced to a few lines of each kind. Anything beyond 400 lines waits for the next
# probe. An Xid 154 may cancel earlier faults, so the limits for each kind are reset there.
_SIEVE = r"""
BEGIN { latest = stamp += 0; count = skip = seen + 0 }
{ source = "" }
/^@/ { source = $0; next }
sent >= 400 { more = 1; next }
{
    if (match($0, /^\[ *[0-9]+\.[0-9]+\]/)) now = substr($0, 2, RLENGTH - 2) + 0
    if (!fresh && now <= stamp && (skip > 0 || (!begun && now < stamp))) {
        if (now == stamp || begun) { begun = 1; skip-- }
        next
    }
    fresh = 1
    if (now > latest) { latest = now; count = 0 }
    count++
    group = match($0, /Xid \([^)]*\): [0-9]+(, [A-Za-z-]*atal)?/) ? substr($0, RSTART, RLENGTH) : ""
    if (group ~ /: 154$/) { split("", groups); split("", shapes) }
    if (group != "" && groups[group] >= 12) next
    shape = substr($0, 1, 500)
    gsub(/[0-9][0-9a-fA-Fx]*| +/, "", shape)
    if (shapes[group shape]++ >= 8) next
    groups[group]++
    sent++
    print "| " substr($0, 1, 500)
}
END { printf "read %.6f %d %d %s\n", latest, count, more, source }
"""

# The journal looks empty to a user who may not read it, so it counts as readable only if it has a
# line.
_SCRIPT = r"""
[ "$was" = "$boot" ] || { stamp=0 seen=0 cursor=- sudo=untried; }
journal() { journalctl -k -b -q --no-pager -o short-monotonic "$@"; }
from_journal() {
    newest=$(journal -n 1 --show-cursor)
    case $newest in \[*) ;; *) return 1 ;; esac
    case $newest in *'-- cursor: '*) newest=${newest##*-- cursor: } ;; *) newest=- ;; esac
    case $cursor in
    -) journal ;;
    newest) journal -n 50000 ;;
    "$newest") ;;
    *) journal --cursor="$cursor" ;;
    esac && printf '\n@%s\n' "$newest $sudo"
}
{
    from_journal ||
        { dmesg && printf '\n@%s\n' "- $sudo"; } ||
        { [ "$sudo" != refused ] && sudo -n dmesg && printf '\n@%s\n' "- works"; } ||
        printf '\n@%s\n' "unreadable"
} | grep -aE -e "$wanted" -e '^@' | awk -v stamp="$stamp" -v seen="$seen" "$sieve"
"""
_CONSTANTS = assign(wanted=logs.KERNEL_PREFILTER, sieve=_SIEVE)
_SUMMARY = r"read (\d{1,10}\.\d{6}) (\d{1,10}) ([01]) @(?:([\w=;-]{1,300}) (\w{1,9})|unreadable)"
_UNREADABLE = (
    "its kernel log cannot be read; add the SSH user to the group systemd-journal, "
    "or set kernel_log = false"
)


@dataclass(frozen=True, slots=True)
class _Bookmark:
    """How far the log has been read, and what is known to work. The fields are stored in order."""

    was: str = "-"  # the id of the boot that this bookmark is from
    stamp: str = "0"
    seen: str = "0"
    cursor: str = _NO_CURSOR
    sudo: str = "untried"  # a refused sudo may send mail to root, so it is not retried in that boot

    def saved_in(self, result: ProbeResult) -> ProbeResult:
        return with_bookmark(result, _BOOKMARK_KEY, self.stamp, self.seen, self.cursor, self.sudo)

    def in_boot(self, result: ProbeResult) -> "_Bookmark":
        return self if self.was == result.boot_id else _Bookmark()


def kernel_log_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if not fleet.kernel_log:
        return
    last = _Bookmark(*record.bookmarks.get(_BOOKMARK_KEY, "").split()[:5])
    script = assign(
        was=last.was, stamp=last.stamp, seen=last.seen, cursor=last.cursor, sudo=last.sudo
    )
    script += _CONSTANTS + _SCRIPT
    yield Probe(
        KERNEL_LOG_PROBE,
        script,
        partial(_parse, last),
        partial(_unanswered, last),
        max_bytes=210_000,
    )


def _parse(bookmark: _Bookmark, text: str, result: ProbeResult) -> ProbeResult:
    summary = find_lines(_SUMMARY, text)
    if not summary:
        return _unanswered(bookmark, NoAnswer.CUT_OFF, result)
    stamp, seen, more, cursor, sudo = summary[-1].groups()
    lines = [line[1] for line in find_lines(r"\| (.*)", text)]
    log = logs.read_kernel_log(lines)
    logged, recovered = (*result.logged, *log.symptoms()), tuple(sorted(log.recovered))
    result = replace(result, logged=logged, recovered=recovered)
    bookmark = replace(bookmark.in_boot(result), stamp=stamp, seen=seen)
    if cursor is None:
        result = with_symptom(result, "kernel.unreadable", _UNREADABLE)
        return replace(bookmark, sudo="refused").saved_in(result)
    return replace(bookmark, cursor=bookmark.cursor if more == "1" else cursor, sudo=sudo).saved_in(
        result
    )


def _unanswered(bookmark: _Bookmark, why: NoAnswer, result: ProbeResult) -> ProbeResult:
    # If the journal is too long to read in time, read only its end next time.
    if why is NoAnswer.TIMED_OUT:
        result = replace(bookmark.in_boot(result), cursor=_TOO_LONG).saved_in(result)
    return with_no_answer(result, KERNEL_LOG_PROBE, why)
