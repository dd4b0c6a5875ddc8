"""Follow job logs by glob.

A line in a file has no date that we can trust, so whatever is there at our first look in a boot
is passed over. After that, a file is read from:
- where we left it, if it begins as a file that we follow did: it grew, was renamed or was copied;
- its start, if it was truncated or is newly made;
- its end otherwise, since it may be old.
"""

from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.lines.relays import Names
from fleetwatch.guest.probe import Loss, Probe, assign, find, quote_path, with_bookmark, with_loss
from fleetwatch.guest.probes import job_lines
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report

_KEY, _NAME = "logs", "the job's logs"
_MAX_FILES = 32  # the newest

# A mark is ID,SIZE,MODIFIED,OFFSET,SUM: the file as last seen, how far it was read, and a
# checksum of its first bytes. `since` is when the marks last changed. Times are nanoseconds.
_HELPERS = r"""
nanoseconds() {
    case $1 in
    [1-9]*.?????????) ns=${1%.*}${1#*.} ;;
    [1-9]*) ns=${1%%.*}000000000 ;;
    *) ns=0 ;;
    esac
}
checksum() {
    set -- $(($1 < 1024 ? $1 : 1024))
    [ "$summed" = "$1" ] && return
    summed=$1 sum=$(head -c "$1" "$log" | sha256sum)
    sum=${sum%"${sum#????????}"}
}
bytes() { tail -c "+$(($1 + 1))" "$log" | head -c "$((end - $1))" | tr '\r\000' '\n\n'; }
lines() { bytes "$start"; }
recognise() {
    start= known= beside= shorter=
    for mark in $marks; do
        [ "${mark%%:*}" = "${id%%:*}" ] && beside=1
        [ "${mark%%,*}" = "$id" ] && known=$mark
    done
    for mark in $known $marks; do
        offset=${mark%,*}
        offset=${offset##*,}
        [ "$offset" -gt "${start:-0}" ] && checksum "$offset" && [ "$sum" = "${mark##*,}" ] ||
            continue
        if [ "$offset" -le "$size" ]; then start=$offset; else shorter=1; fi
        [ "$mark" = "$known" ] && break
    done
}
is_new() {
    [ "$modified" -ge "$since" ] || return 1
    # With no date of birth, trust only a file system that we already follow.
    if [ "$born" = 0 ]; then [ "$beside" ]; else [ "$born" -ge "$since" ]; fi &&
        [ "$modified" -ge "$born" ]
}
follow() {
    recognise
    if [ "$start" ]; then :
    elif [ "$known" ]; then start=$((modified < since ? size : 0))
    elif [ "$role" = rotated ]; then return
    elif ! is_new; then start=$size
    elif [ "$shorter" ]; then return # perhaps a copy, half made
    else start=0
    fi
    end=$size
    if [ "$start" -lt "$end" ]; then
        start=$((end - start > 33554432 ? end - 33554432 : start))
        from=$((end - start > 4096 ? end - 4096 : start))
        unfinished=$(($({ bytes "$from"; echo; } | tail -n 1 | wc -c) - 1))
        end=$((unfinished < 4096 ? end - unfinished : end))
        printf '> '; readlink "$log" || echo
        search "file $file"
    fi
    checksum "$end"
    echo "mark $id,$size,$modified,$end,$sum"
}
list() {
    role=$1
    shift
    for file; do
        case $file in *.gz | *.xz | *.zst | *.bz2 | *"
"*) continue ;; esac
        [ -f "$file" ] && printf '%s\000' "$file"
    done | xargs -0 -r stat -L -c "%.9Y %.9W %d:%i:%W %s $role %n"
}
"""
# The file is held open, so that a rotation in mid-read cannot swap it for another.
_FOLLOW = r"""
nanoseconds "$(date +%s.%N)"
now=$((ns - 10000000)) # files are dated by a coarser clock
[ "$was" = "$boot" ] || { marks= since=9000000000000000000; echo "since $now"; }
log=/proc/self/fd/4 met=
files | sort -k 1,1nr -k 5,5 | while read -r modified born id size role file; do
    case $met in *" $id "*) continue ;; esac
    nanoseconds "$modified"; modified=$ns
    nanoseconds "$born"; born=$ns
    case " $marks" in
    *" $id,"*) ;;
    *) [ "$role" = rotated ] && [ "$modified" -lt "$since" ] && continue ;;
    esac
    [ $((count += 1)) -le "$most" ] || break
    met="$met $id " summed=
    for mark in $marks; do
        case $mark in "$id,$size,$modified,"*) echo "mark $mark"; continue 2 ;; esac
    done
    [ -r "$file" ] || { printf 'denied %s\n' "$file"; continue; }
    {
        if [ "$(stat -L -c %d:%i:%W "$log")" = "$id" ]; then
            follow
            echo "since $now"
        else
            for mark in $marks; do case $mark in "$id,"*) echo "mark $mark" ;; esac; done
        fi
    } 4<"$file"
done
"""
_MARK = r"mark ([\w:?%]{1,70},\d{1,18},\d{1,19},\d{1,18},\w{8})"


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    if not fleet.logs:
        return
    was, since, *marks = record.bookmarks.get(_KEY, "- 0").split()
    globs = [quote_path(glob, glob=True) for glob in fleet.logs]
    # What was written just before a rotation is now in job.log.1, which the glob may not match.
    rotated = [f"{glob}[.-]*" for glob in globs]
    files = f"files() {{ list named {' '.join(globs)}; list rotated {' '.join(rotated)}; }}\n"
    names = Names.of(record.machine)
    script = assign(was=was, since=since, marks=" ".join(marks), most=_MAX_FILES, count=0)
    script += _HELPERS + files + job_lines.script(fleet, names, _FOLLOW)
    parse = partial(_parse, fleet, names, was, since)
    yield Probe(_NAME, script, parse, max_bytes=job_lines.MAX_BYTES)


def _parse(fleet: Fleet, names: Names, was: str, since: str, text: str, report: Report) -> Report:
    if changed := find(r"since (\d{1,19})", text):
        since = changed[0][1]
    elif was != report.boot_id:
        return with_loss(report, _NAME, Loss.CUT_OFF)
    marks = sorted(mark[1] for mark in find(_MARK, text)[:_MAX_FILES])
    return with_bookmark(job_lines.parse(fleet, names, text, report), _KEY, since, *marks)
