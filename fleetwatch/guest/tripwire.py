"""The tripwire: follow a guest's logs over one quiet channel, and report when a probe is needed.

Its script says only that a line has matched; a probe then reads the line. All of the script runs
in one process group, which is killed when our heartbeats on standard input end.
"""

import asyncio
import math
import shlex
from collections.abc import Callable

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import Endpoint
from fleetwatch.guest.logs import job_log, kernel_log
from fleetwatch.guest.probe import assign, quote_path
from fleetwatch.model.health import TripwireEnd
from fleetwatch.ssh.client import RemoteShell, SshClient, StreamUnavailable
from fleetwatch.ssh.errors import SshError
from fleetwatch.util.aio import background_tasks
from fleetwatch.util.backoff import backoff

ARMED, TRIPPED = "fleetwatch:armed", "fleetwatch:tripped"
_ARMED, _TRIPPED = ARMED.encode(), TRIPPED.encode()

_HEARTBEAT_INTERVAL, _HEARTBEAT_TIMEOUT = 60, 200
_BETWEEN_READS = 0.1
_FIRST_PAUSE = 1.0

# The first grep exits at its first match, so its buffering does not matter. A flood of matches is
# then reported once a second. The memory limit guards against a log with an endless line.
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
# sudo is not tried, because a dmesg run as root could not be killed afterwards. BusyBox's dmesg
# cannot follow the log, so it is polled.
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
elif [ "$(journal --system -n 1)" ]; then # readable, though it has no line of the kernel's yet
    journal -k -n 0 -f | watch -e "$kernel" &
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
# One tail follows the newest files by name, across rotations. When the set of matching files
# changes, a new tail starts before the old one ends, and newly created files are read from their
# start (their last 4 MB at most).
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


async def follow(
    client: SshClient,
    machine_id: str,
    endpoint: Endpoint,
    fleet: Fleet,
    on_trip: Callable[[], object],
    on_armed: Callable[[], object],
) -> TripwireEnd:
    """Call `on_armed` once the logs are followed, then `on_trip` whenever lines match."""
    if not (fleet.kernel_log or fleet.logs or fleet.log_units):
        return TripwireEnd.UNAVAILABLE
    try:
        async with client.stream(machine_id, endpoint, fleet.ssh) as (shell, connection):
            shell.write(tripwire_script(fleet, _HEARTBEAT_TIMEOUT))
            debouncer = Debouncer(on_trip, fleet.interval, fleet.ssh.probe_timeout)
            try:
                async with background_tasks() as tasks:
                    tasks.create_task(_send_heartbeats(shell))
                    was_armed = await _listen(shell, debouncer.trip, on_armed)
            finally:
                debouncer.cancel()
            if connection.was_lost:
                return TripwireEnd.DROPPED
            return (
                TripwireEnd.ENDED if was_armed or connection.is_retired else TripwireEnd.UNAVAILABLE
            )
    except StreamUnavailable:
        return TripwireEnd.UNAVAILABLE
    except SshError as error:
        return TripwireEnd.DROPPED if error.code == "ssh.unreachable" else TripwireEnd.ENDED


async def _listen(
    shell: RemoteShell, trip: Callable[[], None], on_armed: Callable[[], object]
) -> bool:
    """Returns whether the script was ever armed."""
    is_armed, unfinished = False, b""
    while data := await shell.read():
        lines, _, unfinished = (unfinished[-len(_TRIPPED) :] + data).rpartition(b"\n")
        if not is_armed and _ARMED in lines:
            is_armed = True
            on_armed()
        if _TRIPPED in lines:
            trip()
        await asyncio.sleep(_BETWEEN_READS)  # so that a guest that floods us costs little
    return is_armed


async def _send_heartbeats(shell: RemoteShell) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_INTERVAL)
        shell.write("\n")


def tripwire_script(fleet: Fleet, timeout: int) -> str:
    """The script, which exits after `timeout` seconds without a line on its standard input."""
    script = assign(armed=ARMED, tripped=TRIPPED, patience=timeout) + _BEGIN
    if fleet.kernel_log:
        script += assign(kernel=kernel_log.URGENT_PREFILTER) + _KERNEL
    if fleet.logs or fleet.log_units:
        patterns = [job_log.JOB_PREFILTER, *(pattern.match for pattern in fleet.pattern)]
        script += f"set -- {shlex.join(patterns)}{_PATTERNS}"
    if fleet.log_units:
        units = shlex.join(f"--unit={unit}" for unit in fleet.log_units)
        script += f'units() {{ journal {units} "$@"; }}{_UNITS}'
    if fleet.logs:
        globs = " ".join(quote_path(glob, glob=True) for glob in fleet.logs)
        script += f"globs() {{ look {globs}; }}{_FILES}"
    # `exit` keeps setsid from being the shell's last command. Otherwise setsid could be a process
    # group leader, and would then fork and return without waiting.
    return f"{{ LC_ALL=C setsid sh -c {shlex.quote(script + _END)}; exit; }} 2>/dev/null\n"


class Debouncer:
    """Reports the first trip at once, and merges repeated trips over increasingly long pauses.

    A trip within `echo` seconds of the last reported one counts as a repeat, because the probe that
    followed that report may have caused it.
    """

    def __init__(self, on_trip: Callable[[], object], longest: float, echo: float) -> None:
        self._on_trip, self._longest = on_trip, max(longest, _FIRST_PAUSE)
        self._echo = echo
        self._pauses = 0  # in a row
        self._heard_at, self._passed_at = -math.inf, -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def trip(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        if self._timer is None:
            is_fresh = (
                now - self._heard_at > 3 * _FIRST_PAUSE and now - self._passed_at > self._echo
            )
            if is_fresh:
                pause, self._pauses = 0.0, 0
            else:
                pause = backoff(self._pauses, first=_FIRST_PAUSE, longest=self._longest)
                self._pauses += 1
            self._timer = loop.call_at(max(now, self._passed_at + pause), self._pass)
        self._heard_at = now

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _pass(self) -> None:
        self._timer, self._passed_at = None, asyncio.get_running_loop().time()
        self._on_trip()
