"""Search new lines of a job's log, wherever they come from.

The user's patterns run only on the guest, so they have one dialect and cannot stall us.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.lines import job, relays
from fleetwatch.guest.probe import assign, find, with_symptom
from fleetwatch.guest.probes import file_systems
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain

MAX_BYTES = 400_000

# torchrun's summary and Ray's tracebacks name the host once, some lines above the error.
_HEADINGS = "  host +: |ray::.*ip="

# A few lines for each kind of error and of origin, so that a flood of one never hides another.
# The rest are counted with the printed line that they are most like.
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


@dataclass(frozen=True, slots=True)
class _Line:
    text: str
    pattern: str  # the name of the one that it matches, or "-" for CUDA's errors
    count: int
    relayed: bool
    local: bool
    file: str


def script(fleet: Fleet, names: relays.Names, follow: str) -> str:
    """`follow` defines `lines`, which prints the new ones, and calls `search` when it has any.

    That is `search journal`, or `search "file PATH"` after printing "> " and the file's real path.
    """
    patterns = "".join(
        f"pattern {pattern.name} {shlex.quote(pattern.match)}\n" for pattern in fleet.pattern
    )
    values = assign(
        wanted=job.PREFILTER,
        headings=_HEADINGS,
        suspect=relays.SUSPECT,
        names=" ".join(sorted(names.all)),
        sieve=file_systems.AWK + _SIEVE,
    )
    return f'{values}{_SEARCH}{patterns}}}\n{{{follow}}} | awk -v wanted="$wanted" "$sieve"'


def parse(fleet: Fleet, names: relays.Names, text: str, report: Report) -> Report:
    for pattern in fleet.pattern:
        if find(f"refused {pattern.name}", text):
            message = f"its grep -E refuses the pattern {pattern.name}; correct it"
            report = with_symptom(report, "joblog.unreadable", message)
    for denied in find("denied (.*)", text)[:1]:
        message = f"the SSH user may not read {plain(denied[1], 200)}; give it the right"
        report = with_symptom(report, "joblog.unreadable", message)
    found: dict[tuple[str, bool], Symptom] = {}
    # A line on a local disk is the better evidence, so it stands for its kind.
    for line in sorted(_lines(text, names), key=lambda line: not line.local):
        for symptom in _symptoms(fleet, line):
            origin = {"local": line.local, "relayed": line.relayed, "count": 0}
            evidence = {**symptom.evidence, **origin} | ({"file": line.file} if line.file else {})
            first = found.get((symptom.code, line.relayed), replace(symptom, evidence=evidence))
            evidence = {**first.evidence, "count": first.evidence["count"] + line.count}
            found[symptom.code, line.relayed] = replace(first, evidence=evidence)
    logged = (*report.logged, *found.values())
    own_first = sorted(logged, key=lambda symptom: symptom.evidence.get("relayed", False))
    return replace(report, logged=tuple(own_first))


def _lines(text: str, names: relays.Names) -> Iterator[_Line]:
    repeats = {int(hit[1]): int(hit[2]) for hit in find(r"again ([0-9]{1,4}) ([0-9]{1,9})", text)}
    number, local, file = 0, False, ""
    for row in find(r"from ([01]) (?:journal|file (.*))|\| (\S+) (\S+) (.*)", text)[:2000]:
        if row[1]:
            local, file = row[1] == "1", plain(row[2] or "", 400)
            continue
        number += 1
        line, host = row[5][:2000], "" if row[4] == "-" else row[4]
        relayed = relays.is_relayed(line, names, host)
        yield _Line(line, row[3], 1 + repeats.get(number, 0), relayed, local, file)


def _symptoms(fleet: Fleet, line: _Line) -> Iterator[Symptom]:
    if line.pattern == "-":
        yield from job.symptoms([line.text])
    for pattern in fleet.pattern:
        if pattern.name == line.pattern:
            said = plain(line.text, 200)
            message = f"its job's log matches {pattern.name}: {said}"
            code, verdict = f"pattern.{pattern.name}", Verdict(pattern.verdict)
            yield Symptom(code, message, {"line": said}, verdict)
