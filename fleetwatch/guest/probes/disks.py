"""Local file systems, and the mounts that the user requires."""

from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, assign, find, with_symptom
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain

_MOST_NAMED = 8

# In mountinfo, $5 is the mount point and $6 its options; after "-" come the type and the file
# system's own options. The kernel's answer to errors makes only the latter read-only.
_MOUNTS = r"""
{
    for (dash = 7; dash < NF && $dash != "-"; dash++) ;
    type = $(dash + 1); path = $5; gsub(/\\040/, " ", path)
}
"""
_LOCAL = r"""
$6 !~ /^rw/ { next }
type ~ /^(ext[234]|xfs|btrfs|zfs|f2fs)$/ || path ~ /^\/(tmp|dev\/shm)?$/ {
    if (type ~ /nfs|fuse/ || seen[$3]++ || ++count > 64) next
    print ($NF ~ /^ro(,|$)|emergency_ro/ ? "read-only " : "writable ") path
}
"""
_SPACE = r"""
table=$(awk "$filter" "$root/proc/self/mountinfo")
set -f
IFS='
'
for entry in $table; do
    case $entry in writable*) set -- "$@" "${entry#* }" ;; *) printf '%s\n' "$entry" ;; esac
done
[ $# = 0 ] || {
    printf 'space %s\n' $(df -Pk "$@")
    printf 'inodes %s\n' $(df -Pi "$@")
}
"""
# Looking inside wakes an automount, and hangs on a dead server.
_REQUIRED = r"""
stat -f "$root$mount/." >/dev/null || echo unreachable
real=$(readlink -f "$root$mount")
export mount real="${real#"$root"}"
awk "$filter" "$root/proc/self/mountinfo"
"""
_IS_MOUNTED = """
(path == ENVIRON["mount"] || path == ENVIRON["real"]) && type != "autofs" { print "mounted" }
"""
_DISKS = assign(filter=_MOUNTS + _LOCAL) + _SPACE
_USAGE = {
    "space": ("host.disk_full", "{path} is {percent}% full"),
    "inodes": ("host.inodes_full", "{path} has used {percent}% of its inodes"),
}


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    yield Probe("the disks", _DISKS, partial(_parse_space, fleet.disk_percent), max_bytes=40_000)
    for mount in dict.fromkeys(each.rstrip("/") or "/" for each in fleet.mounts):
        script = assign(mount=mount, filter=_MOUNTS + _IS_MOUNTED) + _REQUIRED
        yield Probe(f"the mount {mount}", script, partial(_parse_mount, mount), share=1 / 3)


def _parse_space(limit: int, text: str, report: Report) -> Report:
    for line in find("read-only (.*)", text)[:_MOST_NAMED]:
        path = plain(line[1], 200)
        report = with_symptom(report, "host.read_only", f"{path} has gone read-only", path=path)
    rows = find(r"(space|inodes) \S+(?: +\d+){3} +(\d{1,3})% +(.*)", text)
    for row in [row for row in rows if int(row[2]) >= limit][:_MOST_NAMED]:
        (code, wording), path, percent = _USAGE[row[1]], plain(row[3], 200), int(row[2])
        message = wording.format(path=path, percent=percent)
        report = with_symptom(report, code, message, path=path, percent=percent)
    return report


def _parse_mount(mount: str, text: str, report: Report) -> Report:
    if not find("mounted", text):
        return with_symptom(report, "host.mount_missing", f"{mount} is not mounted", path=mount)
    if find("unreachable", text):
        return with_symptom(report, "host.mount_missing", f"{mount} cannot be entered", path=mount)
    return report
