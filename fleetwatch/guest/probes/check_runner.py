"""The shell that runs a check on the guest, detached from the probe that started it.

A runner leaves `status`, `said` and at last `done` in the check's folder. It takes the check's name
as its process name, so that other users' probes do not start the check too. Its standard output
stays open until it finishes, so that a probe can wait without polling.
"""

from fleetwatch.guest.probe import LIMIT_FUNCTION

# The outcomes of a run other than an exit status. These strings are stored in bookmarks.
TIMED_OUT = "timeout"
GAVE_WAY = "gave_way"  # to work
BLIND = "blind"  # nvidia-smi could not say whether there is work
DISTURBED = "disturbed"  # it failed, but work shared the GPUs with it

# The reader ignores SIGTERM, or a check that prints while it cleans up would die of SIGPIPE.
_RUN = rf"""{LIMIT_FUNCTION}
printf %s "$name" >/proc/self/comm
run() {{
    limit "$name" "$seconds" '
        read -r _ _ _ _ _ session _ </proc/self/stat && echo "$session" >"$folder/session"
        {{ sh -c "$command"; echo $? >"$folder/status"; }} 2>&1 |
            {{ trap "" TERM; head -c 1000 >"$folder/said"; cat >/dev/null; }}'
    [ $? != 137 ] || [ -s "$folder/status" ] || echo {TIMED_OUT} >"$folder/status"
}}
"""
RUNNER = _RUN + 'run\n: >"$folder/done"\n'

# `look` returns 0 for work, 1 for none, and 2 if it cannot tell. Work is one of our jobs, or any
# compute process outside the check's session. DCGM's service runs the tests that `dcgmi` asks for,
# so its processes count as the check's.
#
# `watch` looks twice, since a process of the check that has just ended can no longer be recognised.
# The file `work` tells probes that not all use of the GPUs is the check's.
_WATCH = r"""
look() {
    for job in "$HOME"/.fleetwatch/jobs/*/*/*/session; do
        read -r pid <"$job" && read -r _ _ _ _ _ session _ <"/proc/$pid/stat" &&
            [ "$session" = "$pid" ] && return 0
    done
    pids=$(timeout -s KILL 20 nvidia-smi --query-compute-apps=pid --format=csv,noheader) || return 2
    read -r own <"$folder/session"
    for pid in $pids; do
        read -r stat <"/proc/$pid/stat" || return 0
        case $stat in *" (nvvs) "* | *" (nv-hostengine) "*) continue ;; esac
        set -- ${stat##*) }
        [ "$4" = "$own" ] || return 0
    done
    return 1
}
watch() {
    look && look
    found=$?
    if [ "$found" != 1 ]; then : >"$folder/work"
    elif [ -e "$folder/work" ]; then rm -f "$folder/work"
    fi
    [ "$found" != 0 ] || saw_work=yes
    [ "$found" = 1 ] || [ -z "$gives_way" ]
}
signal() {
    for stat in $(grep -ls ") [^Z] [0-9]* [0-9]* $own " /proc/[0-9]*/stat); do
        pid=${stat%/stat}
        kill "-$1" "${pid#/proc/}"
    done
}
"""
# SIGTERM comes first, since it makes `dcgmi` stop the tests that its service is running.
WATCHING_RUNNER = rf"""{_RUN}{_WATCH}
while watch && [ "$settle" -gt 0 ]; do sleep 1; settle=$((settle - 1)); done
if [ "$found" = 1 ] || [ -z "$gives_way" ]; then
    {{ run; : >"$folder/ended"; }} &
    until [ -e "$folder/ended" ] || ! watch; do sleep 0.5 || sleep 1; done
    if [ -e "$folder/ended" ]; then
        watch
    elif read -r own <"$folder/session" || {{ sleep 1; read -r own <"$folder/session"; }}; then
        signal TERM
        job=$own
        for _ in 1 2 3 4 5; do lingers && sleep 1; done
        signal KILL
    fi
    wait
fi
read -r status <"$folder/status"
case $gives_way:$found:$saw_work:$status in
yes:0:*) echo {GAVE_WAY} >"$folder/status" ;;
yes:2:*) echo {BLIND} >"$folder/status" ;;
*:yes:2) echo {DISTURBED} >"$folder/status" ;;
esac
: >"$folder/done"
"""
