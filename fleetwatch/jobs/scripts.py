"""The shell that runs a job on a guest. It needs no root, and installs nothing.

A launch has a folder. Whoever first creates `claim` in it decides: a keeper, which then runs the
command, or a stop, after which it never runs. So any visit may be repeated, or arrive late.

A launch's processes are those with its mark in their environment, and those in its session.
"""

import hashlib
import math
import shlex

from fleetwatch.guest import identity
from fleetwatch.jobs import texts
from fleetwatch.jobs.protocol import Place
from fleetwatch.model.job import Stage
from fleetwatch.model.visit import Visit

LOG_BYTES = 16 << 20  # then it becomes log.1
KEPT_LAUNCHES = 5
KILL_SECONDS = 5

# The command gets a session of its own, so that its `kill 0` does not reach the keeper. dd copies
# each write at once, and returns often enough for the log to be rotated without losing a byte.
_KEEPER = r"""
d=$1
trap : TERM HUP
(set -C; echo $$ >"$d/claim") || exit
{
    trap 'true >"$d/signalled"' TERM HUP
    [ -e "$d/signalled" ] && exit
    setsid sh -c 'echo $$ >"$1/session"; exec sh "$1/command"' sh "$d"
    true >"$d/exit.$?"
    exec >/dev/null 2>&1
    read -r session <"$d/session" || exit
    while grep -qsE "\) [^ZX] [0-9]+ [0-9]+ $session " /proc/[0-9]*/stat; do sleep 1; done
    rm -f "$d/session"
} 2>&1 | {
    trap '' TERM HUP
    while :; do
        case $(LC_ALL=C dd bs=65536 count=64 2>&1 >>"$d/log") in
        "0+0 records in"*) break ;;
        *"records in"*) ;;
        *) cat; break ;;
        esac
        [ "$(wc -c <"$d/log")" -ge "$2" ] && mv -f "$d/log" "$d/log.1"
    done
}
"""

# A session's id can be reused, so it counts only while the keeper lives and has not seen it empty.
# grep finds its own command line last, which proves that the scan ran: a failed one is not empty.
# It takes no -F, with which BusyBox stops at the first NUL.
_COMMON = r"""
d=$home/$run
is_kept() { # folder mark
    read -r keeper <"$1/claim" && grep -q "FLEETWATCH_RUN=$2" "/proc/$keeper/environ"
}
scan() {
    {
        grep -l "FLEETWATCH_RUN=$mark" /proc/[0-9]*/environ /proc/self/cmdline
        is_kept "$d" "$mark" && read -r session <"$d/session" &&
            grep -lE "\) [^ZX] [0-9]+ [0-9]+ $session " /proc/[0-9]*/stat
    } | cut -d/ -f3 | sort -u
}
# Twice, since one that forks and ends during a scan hides its child from it.
is_empty() { [ "$(scan)" = self ] && [ "$(scan)" = self ]; }
signal() { kill -s "$1" $(scan | grep -vx self); }
has_exited() { set -- "$d"/exit.*; exit_file=$1; [ -e "$1" ]; }
beat() { echo; sleep "$1" || sleep 1; }
answer() {
    status=- age=0 signalled=0
    if has_exited; then
        status=${exit_file##*.}
        ended=$(date -r "$exit_file" +%s) && age=$(($(date +%s) - ended))
    fi
    [ -e "$d/signalled" ] && signalled=1
    printf '\n%s\n' "$nonce $1 $status $signalled $age $2"
    exit
}
"""
_SAME_BOOT = r"""
read -r boot <"${FLEETWATCH_SYSROOT:-}/proc/sys/kernel/random/boot_id" || exit
[ -z "$another" ] || answer silent "another machine, $another, answers at its address"
[ "$boot" = "$launched_in" ] || answer rebooted
"""
_BAR = r"""
bar() { mkdir -p "$d"; (set -C; echo barred >"$d/claim"); }
"""
_LAUNCH = r"""
refuse() {
    { bar || [ ! -e "$d/claim" ]; } && answer over "could not be launched: $1"
    answer running
}
save() { printf %s "$2" >"$d/$1.$$" && mv -f "$d/$1.$$" "$d/$1"; }
[ -e "$d/claim" ] || scan | grep -qx self || refuse "its processes cannot be listed"
if [ ! -e "$d/claim" ] && { [ -z "$runs" ] || is_empty; }; then
    command -v setsid >/dev/null || refuse "it has no setsid"
    for other in "$home"/*; do
        [ "$other" != "$d" ] && is_kept "$other" "$job.${other##*/}" &&
            refuse "an earlier launch still runs there, as process $keeper"
    done
    ls -t "$home" | tail -n "+$kept" | while read -r old; do
        [ "$old" = "$run" ] || rm -rf "${home:?}/${old:?}"
    done
    case $d in *[!A-Za-z0-9_./@+-]*) ;; *) name_hostfile ;; esac
    (umask 077; mkdir -p "$d") && save hosts "$hosts" && save terms "$terms" &&
        save command "$script" || refuse "$d cannot be written"
    [ -n "$runs" ] || answer running
    # Open MPI hands the variables that begin with OMPI_ to its ranks, on any machine.
    FLEETWATCH_HOSTFILE=$d/hosts FLEETWATCH_RUN=$mark OMPI_FLEETWATCH_RUN=$mark \
        setsid sh -c "$keeper_script" fleetwatch-job "$d" "$log_bytes" >/dev/null &
    for _ in 1 2 3 4 5 6 7 8 9 10; do [ -s "$d/claim" ] || beat 0.1; done
fi
"""
_WATCH = r"""
if [ -z "$runs" ]; then
    [ -n "$head_is_dead" ] && is_empty && answer over
    [ -e "$d/hosts" ] || answer unlaunched
fi
left=$seconds
while [ "$left" -gt 0 ] && { [ -z "$runs" ] || { ! has_exited && is_kept "$d" "$mark"; }; }; do
    beat 1
    left=$((left - 1))
done
[ -n "$runs" ] || answer running
! has_exited && is_kept "$d" "$mark" && answer running
claimed=$was_running
[ -e "$d/claim" ] && claimed=1
for _ in 1 2 3 4 5 6; do
    if is_empty; then
        [ -n "$claimed" ] && answer over
        answer unlaunched
    fi
    beat 0.25
done
answer running
"""
_STOP = r"""
bar
has_exited || true >"$d/signalled"
if ! read -r since <"$d/stopping"; then
    since=$(date +%s)
    signal TERM
    echo "$since" >"$d/stopping"
fi
deadline=$(($(date +%s) + seconds + kill_seconds))
until is_empty; do
    now=$(date +%s)
    [ "$now" -gt "$deadline" ] && answer running
    [ "$now" -gt $((since + seconds)) ] && signal KILL
    beat 0.25
done
answer over
"""
_LOG = r"""
[ -d "$d" ] || answer unlaunched
echo "$nonce"
{ tail -c "$bytes" "$d/log.1"; tail -c "$bytes" "$d/log"; } | tail -c "$bytes" | tail -n "$lines"
answer over
"""
_BODIES = {Visit.LAUNCH: _BAR + _LAUNCH + _WATCH, Visit.WATCH: _WATCH, Visit.STOP: _BAR + _STOP}


def for_visit(visit: Visit, place: Place, seconds: float, nonce: str) -> str:
    generation, member = place.generation, place.member
    head = generation.members[0]  # a stray has no other member than itself
    values: dict[str, object] = {
        "launched_in": member.boot_id,
        "runs": "1" if generation.on == "each" or member.rank == 0 else "",
        "was_running": "1" if member.stage is Stage.RUNNING else "",
        "head_is_dead": "" if head.rank == 0 and head.is_live else "1",
        "seconds": math.ceil(seconds),
        "kill_seconds": KILL_SECONDS,
    }
    body = identity.lookup(place.machine) + _SAME_BOOT + _BODIES[visit]
    if visit is Visit.LAUNCH:
        values |= _to_launch(place)
        # Only the guest knows the path. If it is a plain word, it fits whatever quotes surround it.
        script = '"$d/hosts"'.join(map(shlex.quote, texts.around_hostfile(place)))
        body = f"name_hostfile() {{ script={script}; }}\n{body}"
    return _script(place, nonce, values, body)


def for_log(place: Place, lines: int, most_bytes: int, nonce: str) -> str:
    return _script(place, nonce, {"lines": lines, "bytes": most_bytes}, _LOG)


def folder_of(machine_id: str) -> str:
    """Each machine has its own, since homes can be shared."""
    return hashlib.sha256(machine_id.encode()).hexdigest()[:12]


def _to_launch(place: Place) -> dict[str, object]:
    return {
        "script": texts.command(place),
        "hosts": texts.hosts(place.generation),
        "terms": texts.terms(place),
        "keeper_script": _KEEPER,
        "log_bytes": LOG_BYTES,
        "kept": KEPT_LAUNCHES,
    }


def _script(place: Place, nonce: str, values: dict[str, object], body: str) -> str:
    generation, member = place.generation, place.member
    # Under on = "head", what the head starts on the other machines carries the head's mark.
    starter = 1 if generation.on == "head" else member.launch
    values = {
        "nonce": nonce,
        "job": generation.job,
        "run": f"{generation.number}.{member.launch}.{generation.token}",
        "mark": f"{generation.job}.{generation.number}.{starter}.{generation.token}",
        **values,
    }
    settings = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
    home = f'home="$HOME/.fleetwatch/jobs/$job/{folder_of(member.machine_id)}"\n'
    # The shell must have read all of this before any command can eat its standard input.
    return f"main() {{\nset +aefu\n{settings}{home}{_COMMON}{body}}}\nmain </dev/null 2>/dev/null\n"
