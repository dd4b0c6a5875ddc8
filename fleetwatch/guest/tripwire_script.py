"""The tripwire's shell script. It says only that a line has matched; a probe then reads the line.

All of it runs in one process group, which is killed when our heartbeats on standard input end.
"""

import shlex

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.lines import job, kernel
from fleetwatch.guest.probe import assign, quote_path

ARMED, TRIPPED = "fleetwatch:armed", "fleetwatch:tripped"

# grep ends at its first match, so nothing depends on how it buffers. A flood is then taken a
# second at a time. The limit on memory is for a log that never ends its line.
_BEGIN = r"""
trap 'kill -KILL 0' EXIT HUP PIPE TERM
watch() {
    ulimit -v 262144
    while grep -aqE "$@"; do
        echo "$tripped"
        while [ "$(timeout 1 cat | grep -acE "$@")" -gt 0 ]; do echo "$tripped"; done
    done
    kill -KILL 0
}
journal() { journalctl -b -q -a --no-pager -o cat "$@"; }
sources=
"""
# Root's dmesg could not be killed, so sudo is not tried. BusyBox's cannot follow, and is polled.
_KERNEL = r"""
latest() { dmesg | grep -aE -e "$kernel" | tail -n 1; }
ring() {
    dmesg -w | { while [ $((old -= 1)) -ge 0 ] && read -r _; do :; done; exec cat; }
    while sleep 1; do
        line=$(latest)
        [ "$line" = "$last" ] || printf '%s\n' "$line"
        last=$line
    done
}
if [ "$(journal -k -n 1)" ]; then
    journal -k -n 0 -f | watch -e "$kernel" &
    sources=yes
elif dmesg >/dev/null; then
    old=$(dmesg | wc -l) last=$(latest)
    ring | watch -e "$kernel" &
    sources=yes
fi
"""
_PATTERNS = r"""
for pattern do
    shift
    echo | grep -E -e "$pattern" >/dev/null
    [ $? = 2 ] || set -- "$@" -e "$pattern"
done
lines() {
    if command -v stdbuf >/dev/null; then exec stdbuf -o0 tr '\r\000' '\n\n'; fi
    exec tr '\r\000' '\n\n'
}
"""
_UNITS = r"""
if [ "$(journal --system -n 1)" ]; then
    units -n 0 -f | lines | watch "$@" &
    sources=yes
fi
"""
# One tail follows the newest files by name, through rotations. When other names match, the next
# tail starts before the last one ends, and files that have just been made are read whole.
_FILES = r"""
newest() {
    for file do
        case $file in *.gz | *.xz | *.zst | *.bz2 | *"
"*) continue ;; esac
        [ -f "$file" ] && printf '%s\000' "$file"
    done | xargs -0 -r stat -L -c '%Y %W %d:%i:%W %n' | sort -k 1,1nr | head -n 32
}
retail() {
    table=$(newest "$@") lately=$(($(date +%s) - pause - 5)) earlier=$follower follower=
    set -f --
    for row in $table; do set -- "$@" "${row#* * * }"; done
    [ $# = 0 ] || { tail -q -n 0 -F "$@" & follower=$!; }
    [ -z "$listed" ] || sleep 0.2
    [ -z "$earlier" ] || kill "$earlier"
    for row in $table; do
        modified=${row%% *} row=${row#* }
        born=${row%% *} row=${row#* }
        case $born in [1-9]*) ;; *) born=$modified ;; esac
        case $known in *" ${row%% *} "*) continue ;; esac
        [ "$listed" ] && [ "$modified" -ge "$lately" ] && [ "$born" -ge "$lately" ] &&
            tail -c 4000000 "${row#* }"
    done
    known=$table
    set +f
}
look() {
    present=0 pause=$((1 + $# / 200))
    for file do [ -f "$file" ] && present=$((present + 1)); done
    [ "$present $*" = "$listed" ] && return
    retail "$@"
    listed="$present $*"
}
files() {
    listed= known= follower= IFS='
'
    until [ "$listed" ] && ! sleep "$pause"; do globs; done
}
files | lines | watch "$@" &
sources=yes
"""
_END = r"""
[ "$sources" ] || exit
echo "$armed"
while timeout "$patience" sh -c 'read -r _' >/dev/null; do :; done
"""


def build(fleet: Fleet, patience: int) -> str:
    """It ends by itself after `patience` seconds without a line on its standard input."""
    script = assign(armed=ARMED, tripped=TRIPPED, patience=patience) + _BEGIN
    if fleet.kernel_log:
        script += assign(kernel=kernel.URGENT) + _KERNEL
    if fleet.logs or fleet.log_units:
        patterns = [job.PREFILTER, *(each.match for each in fleet.pattern)]
        script += f"set -- {shlex.join(patterns)}{_PATTERNS}"
    if fleet.log_units:
        units = shlex.join(f"--unit={unit}" for unit in fleet.log_units)
        script += f'units() {{ journal {units} "$@"; }}{_UNITS}'
    if fleet.logs:
        globs = " ".join(quote_path(glob, glob=True) for glob in fleet.logs)
        script += f"globs() {{ look {globs}; }}{_FILES}"
    # Not the shell's last command, or setsid could be a group's leader, and would not wait.
    return f"{{ LC_ALL=C setsid sh -c {shlex.quote(script + _END)}; exit; }} 2>/dev/null\n"
