"""A time limit that nothing can outlast, as a shell function.

`limit NAME SECONDS SCRIPT` runs the script in a session of its own, and returns 137 once it has
had to kill it. A process in state D survives that, so a small keeper then carries NAME in the
process table for as long as the session has a member. Every user's next probe sees the name in
`$taken`, and a reboot clears it. Names are read from /proc/*/comm, since reading a stuck
process's command line can hang too.
"""

LIMIT = r"""
lingers() { grep -qs ") [^Z] [0-9]* [0-9]* $job " /proc/[0-9]*/stat; }
limit() {
    setsid timeout -s KILL "$2" sh -c "$3" 3>&- &
    job=$!
    wait "$job"
    ended=$?
    case $ended in 124 | 137) ;; *) return "$ended" ;; esac
    kill -KILL "-$job"
    if lingers && { sleep 0.3 || sleep 1; } && lingers; then
        printf %s "$1" >/proc/self/comm
        (exec >/dev/null 3>&-; while lingers; do sleep 2; done) &
    fi
    return 137
}
"""
