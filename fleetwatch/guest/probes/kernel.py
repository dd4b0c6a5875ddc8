"""Follow this boot's kernel log.

The journal and dmesg both stamp a line with the uptime, so one bookmark works for either, even
after the ring buffer wraps. It holds the latest stamp read, and how many lines were read starting
at that stamp. The journal's cursor is only an optimisation, to avoid rereading the whole log.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.logs import kernel_log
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

# The sieve runs the command that prints the log, and fails if that does.
#
# A flood is reduced to a few lines of each kind. Anything beyond 400 lines waits for the next
# probe. An Xid 154 or a recovery may cancel earlier faults, so the limits are reset there. Numbers
# do not tell kinds apart, but for those that decide a verdict: a device, a count of 0, a register.
_SIEVE = r"""
function is_wanted(    at) {
    for (at = keyword_count; at; at--) if (index($0, keywords[at])) return 1
    return 0
}
function part(pattern) { return match($0, pattern) ? substr($0, RSTART, RLENGTH) : "" }
function sift() {
    if (match($0, /^\[ *[0-9]+\.[0-9]+\]/)) now = substr($0, 2, RLENGTH - 2) + 0
    if (!fresh && now <= stamp && (skip > 0 || (!begun && now < stamp))) {
        if (now == stamp || begun) { begun = 1; skip-- }
        return
    }
    fresh = 1
    if (now > latest) { latest = now; count = 0 }
    count++
    group = part("Xid [(][^)]*[)]: [0-9]+(, [A-Za-z-]*atal)?")
    if (group ~ /: 154$/ || /(recovery|[)]) succeeded/) { split("", groups); split("", shapes) }
    if (group ~ /: 74$/) group = group part("[(]0x.*")
    else if (group != "") group = group part(" Fatal +XC|previous Xid [0-9]+")
    if (group != "" && groups[group] >= 12) return
    shape = substr($0, 1, 500)
    gsub(/[0-9][0-9a-fA-Fx]*| +/, "", shape)
    if (group == "") shape = shape part(":[0-9a-f]+:[0-9a-f]+[.][0-7][: ]") part("[ }]0 [a-z]")
    if (shapes[group shape]++ >= 8) return
    groups[group]++
    sent++
    print "| " substr($0, 1, 500)
}
BEGIN {
    keyword_count = split(ENVIRON["keywords"], keywords, "|")
    latest = stamp = ENVIRON["stamp"] + 0; count = skip = ENVIRON["seen"] + 0
    command = "exec " ENVIRON["command"]
    while ((command | getline) > 0) if (is_wanted()) { if (sent < 400) sift(); else more = 1 }
    if (close(command)) exit 1
    printf "read %.6f %d %d", latest, count, more
}
"""

# The journal looks empty to a user who may not read it. So one with no line of the kernel's counts
# as readable only if it has a line of the system's, and only once dmesg has been tried.
_SCRIPT = r"""
[ "$was" = "$boot" ] || { stamp=0 seen=0 cursor=- sudo=untried; }
journal='journalctl -k -b -q --no-pager -o short-monotonic'
sift() { command=$1; capture 'export command keywords stamp seen cursor; exec awk "$sieve"'; }
from_journal() {
    capture "exec $journal -n 1 --show-cursor"
    case $out in \[*) ;; *) return 1 ;; esac
    case $out in *'-- cursor: '*) newest=${out##*-- cursor: } ;; *) newest=- ;; esac
    case $cursor in
    -) sift "$journal" ;;
    newest) sift "$journal -n 50000" ;;
    "$newest") out="read $stamp $seen 0" ;;
    *) sift "$journal"' --cursor="$cursor"' ;;
    esac
}
if from_journal; then out="$out @$newest $sudo"
elif sift dmesg; then out="$out @- $sudo"
elif [ $? = 127 ]; then status=127
elif [ "$sudo" != refused ] && sift 'sudo -n dmesg'; then out="$out @- works"
elif capture "exec $journal -n 1" && [ -z "$out" ] &&
    capture 'exec journalctl --system -b -q --no-pager -n 1' && [ "$out" ]; then
    out="read $stamp $seen 0 @- refused"
else out="read $stamp $seen 0 @unreadable"
fi
"""
_CONSTANTS = assign(keywords="|".join(kernel_log.KERNEL_KEYWORDS), sieve=_SIEVE)
_SUMMARY = r"read ([\d.]{1,17}) (\d{1,10}) ([01]) @(?:([\w=;-]{1,300}) (\w{1,9})|unreadable)"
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
    parse, unanswered = partial(_parse, last), partial(_unanswered, last)
    yield Probe(KERNEL_LOG_PROBE, script, parse, unanswered, max_bytes=None)


def _parse(bookmark: _Bookmark, text: str, result: ProbeResult) -> ProbeResult:
    summary = find_lines(_SUMMARY, text)
    if not summary:
        return _unanswered(bookmark, NoAnswer.CUT_OFF, result)
    stamp, seen, more, cursor, sudo = summary[-1].groups()
    lines = [line[1] for line in find_lines(r"\| (.*)", text)]
    log = kernel_log.read_kernel_log(lines)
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
