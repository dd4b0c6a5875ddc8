"""The machine apart from its GPUs: disks, memory, units, /dev/shm and heartbeat."""

import shlex
from collections.abc import Iterator
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, assign, find_lines, quote_path, with_symptom
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import duration, plain

_MOST_NAMED = 8

# In mountinfo, $5 is the mount point and $6 its options; after "-" come the type and the file
# system's own options. After errors, the kernel marks only the latter as read-only.
_READ_MOUNTINFO = r"""
{
    for (dash = 7; dash < NF && $dash != "-"; dash++) ;
    type = $(dash + 1); path = $5; gsub(/\\040/, " ", path)
}
"""
# Prints the file systems that have gone read-only, and makes the writable ones the arguments.
_LOCAL_DISKS = r"""
devices=
while read -r _ _ device _ path options rest; do
    case $options in rw*) ;; *) continue ;; esac
    rest=" $rest"
    rest=${rest#* - }
    case ${rest%% *} in
    *nfs* | *fuse*) continue ;;
    ext[234] | xfs | btrfs | zfs | f2fs) ;;
    *) case $path in / | /tmp | /dev/shm) ;; *) continue ;; esac ;;
    esac
    case $devices in *" $device "*) continue ;; esac
    devices="$devices $device "
    [ $((count += 1)) -le 64 ] || break
    while [ "${path#*\\040}" != "$path" ]; do path="${path%%\\040*} ${path#*\\040}"; done
    case ${rest##* } in
    ro | ro,* | *emergency_ro*) printf 'read-only %s\n' "$path" ;;
    *) set -- "$@" "$path" ;;
    esac
done <"$root/proc/self/mountinfo"
[ $# != 0 ] || { echo "$heading"; exit; }
"""
# GNU's df gives space and inodes in one run. BusyBox's needs two.
_SPACE = r"""
capture "$disks"'exec df --output=pcent,ipcent,target "$@"'
case $out in
*"$heading"*) ;;
*) capture "$disks"'echo space; df -Pk "$@"; echo inodes; exec df -Pi "$@"' ;;
esac
"""
# `stat` inside the mount triggers an automount, and hangs if the server is dead.
_REQUIRED_MOUNT = r"""
stat -f "$root$mount/." >/dev/null || echo unreachable
real=$(readlink -f "$root$mount")
export mount real="${real#"$root"}"
awk "$filter" "$root/proc/self/mountinfo"
"""
_IS_MOUNTED = """
(path == ENVIRON["mount"] || path == ENVIRON["real"]) && type != "autofs" { print "mounted" }
"""
_DISKS = assign(disks=_LOCAL_DISKS, count=0, heading="IUse%") + _SPACE
_USAGE = {
    "space": ("host.disk_full", "{path} is {percent}% full"),
    "inodes": ("host.inodes_full", "{path} has used {percent}% of its inodes"),
}


def disk_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    """Local file systems that are full or read-only, and the mounts that the user requires."""
    yield Probe("the disks", _DISKS, partial(_parse_space, fleet.disk_percent), max_bytes=None)
    for mount in dict.fromkeys(path.rstrip("/") or "/" for path in fleet.mounts):
        script = assign(mount=mount, filter=_READ_MOUNTINFO + _IS_MOUNTED) + _REQUIRED_MOUNT
        yield Probe(f"the mount {mount}", script, partial(_parse_mount, mount), share=1 / 3)


def _parse_space(limit: int, text: str, result: ProbeResult) -> ProbeResult:
    for line in find_lines("read-only (.*)", text)[:_MOST_NAMED]:
        path = plain(line[1], 200)
        result = with_symptom(result, "host.read_only", f"{path} has gone read-only", path=path)
    full = [row for row in _usages(text) if row[2] >= limit]
    for kind, mount_point, percent in full[:_MOST_NAMED]:
        (code, wording), path = _USAGE[kind], plain(mount_point, 200)
        message = wording.format(path=path, percent=percent)
        result = with_symptom(result, code, message, path=path, percent=percent)
    return result


def _usages(text: str) -> Iterator[tuple[str, str, int]]:
    """From either kind of df: "space" or "inodes", the mount point, and the percentage in use."""
    posix_tables = text.partition("\ninodes\n")[::2]
    for kind, posix_table in zip(_USAGE, posix_tables, strict=True):
        for row in find_lines(r"\S+(?: +\d+){3} +(\d{1,3})% +(.*)", posix_table):
            yield kind, row[2], int(row[1])
        for row in find_lines(r" *(?P<space>\d{1,3}%|-) +(?P<inodes>\d{1,3}%|-) (/.*)", text):
            if row[kind] != "-":  # btrfs has no count of inodes
                yield kind, row[3], int(row[kind][:-1])


def _parse_mount(mount: str, text: str, result: ProbeResult) -> ProbeResult:
    if not find_lines("mounted", text):
        return with_symptom(result, "host.mount_missing", f"{mount} is not mounted", path=mount)
    if find_lines("unreachable", text):
        return with_symptom(result, "host.mount_missing", f"{mount} cannot be entered", path=mount)
    return result


_MEMORY = """
while read -r name size _; do
    case $name in MemTotal:) echo "total $size" ;; MemAvailable:) echo "free $size"; break ;; esac
done <"$root/proc/meminfo"
"""


def memory_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    yield Probe("memory", _MEMORY, partial(_parse_memory, fleet.memory_percent), instant=True)


def _parse_memory(limit: int, text: str, result: ProbeResult) -> ProbeResult:
    for sizes in find_lines(r"total ([1-9]\d{0,15})\nfree (\d{1,16})", text)[:1]:
        percent = 100 * (int(sizes[1]) - int(sizes[2])) // int(sizes[1])
        if percent >= limit:
            message = f"{percent}% of its memory is in use"
            result = with_symptom(result, "host.memory_low", message, percent=percent)
    return result


def unit_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if fleet.units:
        script = f"systemctl is-active {shlex.join(fleet.units)}"
        yield Probe("the units", script, partial(_parse_units, fleet), share=1 / 3)


def _parse_units(fleet: Fleet, text: str, result: ProbeResult) -> ProbeResult:
    states = text.split()
    if len(states) != len(fleet.units):
        return with_symptom(result, "host.unit_down", "systemctl did not give its units' states")
    is_booting = (result.uptime or 0) < fleet.boot_grace
    for unit, state in zip(fleet.units, states, strict=True):
        if state not in ("active", "reloading") and not (is_booting and state == "activating"):
            message = f"the unit {unit} is {plain(state, 40)}"
            result = with_symptom(result, "host.unit_down", message, unit=unit)
    return result


# With RemoveIPC, logind deletes an ordinary user's files in /dev/shm when their last session ends,
# unless lingering is enabled. So our logout could delete a job's shared memory. Where there is that
# risk, we warn, and leave a process (the keeper) running to hold our session open.

# Builtins only. An outsider is a process of this user that belongs to no login session. Processes
# under the user's own service manager do not count: they start and end with logins, including ours.
_EXPOSED = r"""
is_outsider() {
    [ -O "$1" ] && [ -r "$1/cgroup" ] || return 1
    while read -r group; do
        case $group in */session-*.scope* | */user@*.service*) return 1 ;; esac
    done <"$1/cgroup"
}
is_exposed() {
    [ "$USER" != root ] && [ -d "$root/run/systemd/sessions" ] &&
        [ ! -e "$root/var/lib/systemd/linger/$USER" ] || return 1
    is_outsider "$root/proc/self" && return 1 # logind does not know of our logins
    for process in "$root"/proc/[0-9]*; do is_outsider "$process" && return; done
    return 1
}
"""
# The keeper's exit is also a logout, so it waits long enough to cover a pause between two jobs.
_KEEPER = r"""
printf %s "$name" >/proc/self/comm
cd /
idle=0
while [ "$idle" -lt 2 ] && sleep 60; do
    if is_exposed; then idle=0; else idle=$((idle + 1)); fi
done
"""
# If logind cannot be queried, its config files are read: a commented line gives the distribution's
# default, and drop-ins apply in the order of their names.
_SHARED_MEMORY = r"""
configured() {
    for file in "$root"/usr/lib/systemd/logind.conf "$root"/etc/systemd/logind.conf; do
        [ -f "$file" ] && main=$file
    done
    sed -n 's/^#RemoveIPC=/RemoveIPC=/p' "$main"
    cat "$main"
    for file in "$root"/etc/systemd/logind.conf.d/*.conf "$root"/run/systemd/logind.conf.d/*.conf \
        "$root"/usr/local/lib/systemd/logind.conf.d/*.conf \
        "$root"/usr/lib/systemd/logind.conf.d/*.conf; do
        printf '%s %s\n' "${file##*/}" "$file"
    done | sort -s -u -k 1,1 | while read -r _ file; do echo; cat "$file"; done
}
removes() {
    setting=$(loginctl show-session -p RemoveIPC)
    [ "$setting" ] || setting=$(configured | grep '^ *RemoveIPC *=' | tail -n 1)
    ! printf '%s\n' "$setting" | grep -qiE '= *(no|n|false|f|off|0) *$'
}
shares_memory() {
    set --
    for process in "$root"/proc/[0-9]*; do is_outsider "$process" && set -- "$@" "$process"; done
    for process do
        shm=$process/root/dev/shm # a container may have its own, which logind leaves alone
        [ -d "$shm" ] && [ ! "$shm" -ef "$root/dev/shm" ] && continue
        { cat "$process/maps"; ls -l "$process/fd"; } | grep -q ' /dev/shm/' && return
    done
    return 1
}
uid=$(id -u)
name=$tag$(printf %05x $((uid % 1048576)))
if [ "$uid" -ge 1000 ] && removes; then
    case $taken in
    *"$name"*) echo "risk $USER" ;;
    *)
        if shares_memory; then
            name=$name setsid sh -c "$keeper" </dev/null >/dev/null &
            echo "risk $USER"
        fi ;;
    esac
fi
"""


def shared_memory_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    yield _SHARED_MEMORY_PROBE


def _parse_shared_memory(text: str, result: ProbeResult) -> ProbeResult:
    for risk in find_lines("risk (.*)", text)[:1]:
        user = plain(risk[1], 64) or "USER"
        message = (
            f"at {user}'s last logout, logind's RemoveIPC deletes the files in /dev/shm that a job "
            f"uses; run `sudo loginctl enable-linger {user}` there, or log in as another user"
        )
        return with_symptom(result, "host.remove_ipc", message, user=user)
    return result


_SHARED_MEMORY_PROBE = Probe(
    "shared memory",
    assign(keeper=_EXPOSED + _KEEPER) + _EXPOSED + _SHARED_MEMORY,
    _parse_shared_memory,
    share=1 / 3,
    when=f"{_EXPOSED}is_exposed",
)


def heartbeat_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    """Check a file that the job keeps touching. Uses the guest's clock, as ours may differ."""
    if fleet.heartbeat:
        script = f"stat -L -c %Y {quote_path(fleet.heartbeat)} && date +%s"
        yield Probe("the heartbeat", script, partial(_parse_heartbeat, fleet), share=1 / 3)


def _parse_heartbeat(fleet: Fleet, text: str, result: ProbeResult) -> ProbeResult:
    if (result.uptime or 0) < fleet.boot_grace + fleet.heartbeat_age:
        return result
    times = find_lines(r"(\d{1,12})\n(\d{1,12})", text)
    if not times:
        problem = "is missing"
    elif int(times[0][2]) - int(times[0][1]) > fleet.heartbeat_age:
        problem = f"is over {duration(fleet.heartbeat_age)} old"
    else:
        return result
    return with_symptom(result, "heartbeat.stale", f"its heartbeat {fleet.heartbeat} {problem}")
