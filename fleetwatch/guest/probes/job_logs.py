"""Search the new lines of jobs' logs, in files and in the journal, for CUDA's errors and patterns.

The user's patterns run only on the guest, so they are always in grep's dialect, and a slow one
cannot stall fleetwatch.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.logs import job_log, origins
from fleetwatch.guest.logs.origins import MachineNames
from fleetwatch.guest.probe import (
    NoAnswer,
    Probe,
    assign,
    digest,
    find_lines,
    quote_path,
    with_bookmark,
    with_no_answer,
    with_symptom,
)
from fleetwatch.model.health import LogLocation, ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import plain

# Any other type is treated as possibly shared, since there are too many shared types to list.
_LOCAL_TYPES = (
    "ext[234]|xfs|btrfs|zfs|f2fs|bcachefs|jfs|tmpfs|ramfs|rootfs|overlay|vfat|exfat|ntfs3"
)

# Distinguishes a local disk from a shared one. The path must contain no symlink. The deepest mount
# above the path decides, and the latest one if there are several.
_FILE_SYSTEM_AWK = rf"""
function is_under(path, mount) {{ return mount == "/" || index(path "/", mount "/") == 1 }}
function file_system(path,    root, table, row, field, inside, deepest, type) {{
    root = ENVIRON["root"]; table = root "/proc/mounts"
    inside = root != "" && is_under(path, root) ? substr(path, length(root) + 1) : path
    while ((getline row <table) > 0) {{
        split(row, field, " "); gsub(/\\040/, " ", field[2])
        if (!is_under(path, field[2]) && !is_under(inside, field[2])) continue
        if (length(field[2]) >= deepest + 0) {{ deepest = length(field[2]); type = field[3] }}
    }}
    close(table)
    return type == "" ? "unknown" : type
}}
function is_on_a_local_disk(path) {{ return file_system(path) ~ /^({_LOCAL_TYPES})$/ }}
"""

_MAX_BYTES = 400_000

# torchrun's summary and Ray's tracebacks name the host once, some lines above the error.
_HEADINGS = "  host +: |ray::.*ip="

# Prints only a few lines for each kind of error and each origin, so that a flood of one never hides
# another. Each remaining line adds to the count of the most similar printed line.
_SIEVE = r"""
function names_us(text,    words, count) {
    count = split(text, words, /[^a-z0-9.-]+/)
    for (; count; count--) {
        if (words[count] ~ /^[a-z]/) sub(/[.].*/, "", words[count])
        if (words[count] in ours) return 1
    }
    return 0
}
function host_above(number, line,    at) {
    for (at = number; headed && at > 0 && at > number - 150; at--)
        if (at in hosts) return !margin[at] || substr(line, margin[at], 2) == "  " ? hosts[at] : "-"
    return "-"
}
BEGIN { for (n = split(ENVIRON["names"], all); n; n--) ours[all[n]] }
/^@ / {
    source = $0; is_local = $2 == "journal" ? 1 : ""; headed = 0; split("", hosts)
    next
}
/^> / { real = substr($0, 3); next }
!/^[|=] / { print; next }
{
    at = index($0, ":"); line = substr($0, at + 1)
    number = substr($0, 1, at - 1); sub(/.* /, "", number); number += 0
    name = $1 == "=" ? $2 : "-"
    if (name == "-" && (match(line, /  host +: +[^ ]+/) || match(line, /ray::.*ip=[0-9a-f.:]+/))) {
        host = substr(line, RSTART, RLENGTH); margin[number] = host ~ /^ray/ ? 0 : RSTART
        sub(/.*[ =]/, "", host); hosts[number] = substr(host, 1, 255); headed = 1
    }
    if (name != "-") { kind = name; at = 1 }
    else if (at = match(line, wanted)) kind = substr(line, RSTART, RLENGTH)
    else next
    host = host_above(number, line)
    kept = at > 700 ? substr(line, 1, 400) " ... " substr(line, at - 300, 700) \
        : substr(line, 1, at + 400)
    if (length(line) > at + 400) kept = kept " ... " substr(line, length(line) - 199)
    if (is_local == "") is_local = is_on_a_local_disk(real)
    lower = tolower(host == "-" ? kept : host " host " kept)
    sub(/^[[ ]*([a-z][a-z][a-z] )?[0-9 t-]*[0-9]:[0-9][0-9]:[0-9:.,+z-]*]?:? */, "", lower)
    sub(/^[[](rank|default)[0-9]+]:? */, "", lower)
    sub(/^[a-z_.]*(error|exception): /, "", lower)
    kind = kind SUBSEP is_local names_us(lower) (lower ~ ENVIRON["suspect"])
    gsub(/[0-9]+/, "#", lower)
    shape = kind SUBSEP lower
    if (shape in shapes) again[shapes[shape]]++
    else if (kinds[kind] >= (sent > 150000 ? 1 : 12)) again[last[kind]]++
    else {
        kinds[kind]++; last[kind] = shapes[shape] = ++printed; sent += length(source kept)
        if (source != shown) print "from", is_local, substr(shown = source, 3, 400)
        print "|", name, host, kept
    }
}
END { for (number in again) print "again", number, again[number] }
"""
_SEARCH = r"""
export names suspect
pattern() {
    echo | grep -E -e "$2" >/dev/null
    if [ $? = 2 ]; then echo "refused $1"; else lines | grep -anE -e "$2" | sed "s/^/= $1 /"; fi
}
search() {
    printf '@ %s\n' "$1"
    lines | grep -anE -e "$wanted" -e "$headings" | sed 's/^/| /'
"""

_FILES_BOOKMARK, _FILES_NAME = "logs", "the job's logs"
_MAX_FILES = 32  # the newest

# A mark is ID,SIZE,MODIFIED,OFFSET,SUM: the file as last seen, how far it was read, and a checksum
# of its first bytes. `since` is when the marks last changed. Times are in nanoseconds.
_FILE_HELPERS = r"""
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
_FOLLOW_FILES = r"""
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

_UNITS_BOOKMARK, _UNITS_NAME = "log_units", "the job's journal"
_FROM_NOW = "now"  # a special cursor that skips the backlog; "-" means the start of the boot

_FOLLOW_UNITS = r"""
[ "$was" = "$boot" ] || [ "$was" = - ] || cursor=-
lines() {
    if [ "$cursor" = - ]; then journal; else journal --after-cursor="$cursor"; fi | tr '\r' '\n'
}
newest=$(journal -n 1 --show-cursor)
case $newest in
*'-- cursor: '*)
    newest=${newest##*-- cursor: }
    [ "$cursor" = now ] || [ "$cursor" = "$newest" ] || search journal
    printf 'cursor %s\n' "$newest" ;;
*)
    if [ -z "$(journalctl -b -q --system -n 1)" ]; then echo "denied the journal"
    elif [ "$cursor" = now ] && [ "$(journal && echo ok)" = ok ]; then echo "cursor -"
    fi ;;
esac
"""

# A glob that matches nothing yet is judged by its deepest existing folder. Machines made from one
# image have identical files, so a file gets an identity only if it was created or modified in this
# boot.
_LOCATE = r"""
booted=$(($(date +%s) - uptime))
look() {
    number=$1 seen=0
    shift
    for path do
        [ $((seen += 1)) -le 32 ] || break
        until [ -e "$path" ]; do path=${path%/*}; path=${path:-/}; done
        identity=-
        if [ -f "$path" ]; then
            set -- $(stat -L -c '%W %Y %i %.9W %.9Y %s' "$path")
            if [ "$1" -gt "$booted" ]; then identity=$3,$4
            elif [ "$2" -gt "$booted" ]; then identity=$3,$5,$6
            fi
        fi
        printf '%s %s %s\n' "$number" "$identity" "$(readlink -f "$path")"
    done
}
"""
_DESCRIBE_LOCATION = r"""
{
    path = $0; sub(/^[^ ]* [^ ]* /, "", path)
    print "place", $1, $2, is_on_a_local_disk(path), file_system(path), path
}
"""


def log_file_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    """Follow the `logs` globs.

    A line in a file has no date that we can trust, so whatever is there at the first probe of a
    boot is skipped. After that, a file is read from:
    - the saved offset, if it starts like a file that we follow: it grew, was renamed or was copied;
    - its start, if it was truncated or is newly made;
    - its end otherwise, since it may be old.
    """
    if not fleet.logs:
        return
    was, since, *marks = record.bookmarks.get(_FILES_BOOKMARK, "- 0").split()
    globs = [quote_path(glob, glob=True) for glob in fleet.logs]
    # What was written just before a rotation is now in job.log.1, which the glob may not match.
    rotated = [f"{glob}[.-]*" for glob in globs]
    files = f"files() {{ list named {' '.join(globs)}; list rotated {' '.join(rotated)}; }}\n"
    names = MachineNames.of(record.machine)
    script = assign(was=was, since=since, marks=" ".join(marks), most=_MAX_FILES, count=0)
    script += _FILE_HELPERS + files + _search_script(fleet, names, _FOLLOW_FILES)
    parse = partial(_parse_files, fleet, names, was, since)
    yield Probe(_FILES_NAME, script, parse, max_bytes=_MAX_BYTES)


def _parse_files(
    fleet: Fleet, names: MachineNames, was: str, since: str, text: str, result: ProbeResult
) -> ProbeResult:
    if changed := find_lines(r"since (\d{1,19})", text):
        since = changed[0][1]
    elif was != result.boot_id:
        return with_no_answer(result, _FILES_NAME, NoAnswer.CUT_OFF)
    marks = sorted(mark[1] for mark in find_lines(_MARK, text)[:_MAX_FILES])
    return with_bookmark(_parse_matches(fleet, names, text, result), _FILES_BOOKMARK, since, *marks)


def log_unit_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    """Follow the `log_units` in the journal, which records the boot of each line."""
    if not fleet.log_units:
        return
    units = shlex.join(f"--unit={unit}" for unit in fleet.log_units)
    was, followed, cursor = record.bookmarks.get(_UNITS_BOOKMARK, "- - -").split()
    # If this set of units is new to us, skip the lines that they already logged.
    if followed != digest(units):
        was, cursor = "-", _FROM_NOW
    script = assign(was=was, cursor=cursor)
    script += f'journal() {{ journalctl -b -q -a --no-pager -o cat {units} "$@"; }}\n'
    names = MachineNames.of(record.machine)
    script += _search_script(fleet, names, _FOLLOW_UNITS)
    parse = partial(_parse_units, fleet, names, digest(units))
    unanswered = partial(_units_unanswered, digest(units))
    yield Probe(_UNITS_NAME, script, parse, unanswered, max_bytes=_MAX_BYTES)


def _parse_units(
    fleet: Fleet, names: MachineNames, units: str, text: str, result: ProbeResult
) -> ProbeResult:
    for cursor in find_lines(r"cursor ([\w=;-]{1,300})", text):
        result = with_bookmark(result, _UNITS_BOOKMARK, units, cursor[1])
    return _parse_matches(fleet, names, text, result)


def _units_unanswered(units: str, why: NoAnswer, result: ProbeResult) -> ProbeResult:
    if why is NoAnswer.TIMED_OUT:  # a backlog too long to read in time would only grow
        result = with_bookmark(result, _UNITS_BOOKMARK, units, _FROM_NOW)
    return with_no_answer(result, _UNITS_NAME, why)


def log_locations_probe(fleet: Fleet) -> Probe:
    """Where the `logs` globs lead, and on what kind of file system. Only `doctor` uses this."""
    looks = "".join(
        f"look {number} {quote_path(glob, glob=True)}\n" for number, glob in enumerate(fleet.logs)
    )
    script = assign(judge=_FILE_SYSTEM_AWK + _DESCRIBE_LOCATION)
    script += f'{_LOCATE}{{\n{looks}}} | awk "$judge"'
    return Probe("the logs' places", script, partial(_parse_locations, fleet), max_bytes=200_000)


def _parse_locations(fleet: Fleet, text: str, result: ProbeResult) -> ProbeResult:
    locations = (
        LogLocation(glob, plain(row[4]), plain(row[3], 40), row[2] == "1", row[1].strip("-"))
        for number, glob in enumerate(fleet.logs)
        for row in find_lines(rf"place {number} (\S{{1,80}}) ([01]) (\S+) (.*)", text)
    )
    return replace(result, log_places=tuple(locations))


@dataclass(frozen=True, slots=True)
class _Match:
    """A line that the guest sent, which represents `count` similar lines."""

    text: str
    pattern: str  # the name of the user's pattern that it matches, or "-" for CUDA's errors
    count: int
    relayed: bool
    local: bool
    file: str


def _search_script(fleet: Fleet, names: MachineNames, follow: str) -> str:
    """Build the search around `follow`, a script that defines `lines` to print the new lines.

    When there are new lines, `follow` calls `search journal`, or prints "> " and the file's real
    path and then calls `search "file PATH"`.
    """
    patterns = "".join(
        f"pattern {pattern.name} {shlex.quote(pattern.match)}\n" for pattern in fleet.pattern
    )
    values = assign(
        wanted=job_log.JOB_PREFILTER,
        headings=_HEADINGS,
        suspect=origins.MAYBE_RELAYED,
        names=" ".join(sorted(names.all)),
        sieve=_FILE_SYSTEM_AWK + _SIEVE,
    )
    return f'{values}{_SEARCH}{patterns}}}\n{{{follow}}} | awk -v wanted="$wanted" "$sieve"'


def _parse_matches(
    fleet: Fleet, names: MachineNames, text: str, result: ProbeResult
) -> ProbeResult:
    for pattern in fleet.pattern:
        if find_lines(f"refused {pattern.name}", text):
            message = f"its grep -E refuses the pattern {pattern.name}; correct it"
            result = with_symptom(result, "joblog.unreadable", message)
    for denied in find_lines("denied (.*)", text)[:1]:
        message = (
            f"the SSH user may not read {plain(denied[1], 200)}; give that user read permission"
        )
        result = with_symptom(result, "joblog.unreadable", message)
    found: dict[tuple[str, bool], Symptom] = {}
    # A line on a local disk is better evidence, so it goes first and represents its kind.
    for line in sorted(_matches(text, names), key=lambda line: not line.local):
        for symptom in _symptoms(fleet, line):
            origin = {"local": line.local, "relayed": line.relayed, "count": 0}
            evidence = {**symptom.evidence, **origin} | ({"file": line.file} if line.file else {})
            first = found.get((symptom.code, line.relayed), replace(symptom, evidence=evidence))
            evidence = {**first.evidence, "count": first.evidence["count"] + line.count}
            found[symptom.code, line.relayed] = replace(first, evidence=evidence)
    logged = (*result.logged, *found.values())
    own_first = sorted(logged, key=lambda symptom: symptom.evidence.get("relayed", False))
    return replace(result, logged=tuple(own_first))


def _matches(text: str, names: MachineNames) -> Iterator[_Match]:
    repeats = {
        int(hit[1]): int(hit[2]) for hit in find_lines(r"again ([0-9]{1,4}) ([0-9]{1,9})", text)
    }
    number, local, file = 0, False, ""
    for row in find_lines(r"from ([01]) (?:journal|file (.*))|\| (\S+) (\S+) (.*)", text)[:2000]:
        if row[1]:
            local, file = row[1] == "1", plain(row[2] or "", 400)
            continue
        number += 1
        pattern, heading_host, line = row[3], row[4], row[5][:2000]
        relayed = origins.is_relayed(line, names, "" if heading_host == "-" else heading_host)
        yield _Match(line, pattern, 1 + repeats.get(number, 0), relayed, local, file)


def _symptoms(fleet: Fleet, line: _Match) -> Iterator[Symptom]:
    if line.pattern == "-":
        yield from job_log.job_symptoms([line.text])
    for pattern in fleet.pattern:
        if pattern.name == line.pattern:
            said = plain(line.text, 200)
            message = f"its job's log matches {pattern.name}: {said}"
            code, verdict = f"pattern.{pattern.name}", Verdict(pattern.verdict)
            yield Symptom(code, message, {"line": said}, verdict)
