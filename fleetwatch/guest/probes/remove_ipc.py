"""Whether our logout could make logind delete a job's shared memory, and a guard against that.

With RemoveIPC, logind deletes an ordinary user's files in /dev/shm when their last session is
gone, unless they linger. A session stays for as long as it has a process, so we leave one in ours.
"""

from collections.abc import Iterator

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, assign, find, with_symptom
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain

# Builtins only. An outsider is a process of this user that belongs to no login. Those under the
# user's own service manager come and go with the logins, this one too.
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
# Its end is a logout too, so it outwaits the pause between one job and the next.
_KEEPER = r"""
printf %s "$name" >/proc/self/comm
cd /
idle=0
while [ "$idle" -lt 2 ] && sleep 60; do
    if is_exposed; then idle=0; else idle=$((idle + 1)); fi
done
"""
# If logind cannot be asked, its files tell: a commented line gives the distribution's default,
# and drop-ins count in the order of their names.
_SCRIPT = r"""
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


def probes(record: Record, fleet: Fleet) -> Iterator[Probe]:
    yield _PROBE


def _parse(text: str, report: Report) -> Report:
    for risk in find("risk (.*)", text)[:1]:
        user = plain(risk[1], 64) or "USER"
        message = (
            f"at {user}'s last logout, logind's RemoveIPC deletes the files in /dev/shm that a job "
            f"uses; run `sudo loginctl enable-linger {user}` there, or log in as another user"
        )
        return with_symptom(report, "host.remove_ipc", message, user=user)
    return report


_PROBE = Probe(
    "shared memory",
    assign(keeper=_EXPOSED + _KEEPER) + _EXPOSED + _SCRIPT,
    _parse,
    share=1 / 3,
    when=f"{_EXPOSED}is_exposed",
)
