"""Join the probes into one shell script.

Each part that is not instant runs in a subshell of its own, called a stage. The stages form one
pipeline, whose pipes carry no data and only set the order: a stage prints once the previous one has
ended, so no file is needed to separate their output.

Starting processes is most of what a probe costs a guest. So the main shell keeps every part's time
limit with a single `sleep`, and the work of ending a hung part is done only when one hangs.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from fleetwatch.guest.probe import END_MARK, Probe

# A stage never runs a part's commands itself, so it can always be killed. While it waits for them,
# its name in the process table tells the main shell which part it runs.
_STAGES = r"""
capture() { out=$(exec </dev/null 3>&-; eval "set --; $1"); }
send() { # label status
    read -r _
    printf '\n%s\n' "$nonce begin $1" "$out" "$nonce end $1 $2" >&3
}
part() { # label script
    out= status=0
    case $taken in
    *"$tag$1"*) status=stuck ;;
    *)
        printf %s "$$-$1" >/proc/self/comm
        eval "$2"
        printf sh >/proc/self/comm ;;
    esac
    send "$1" "$status"
    [ "$status" = 0 ]
}
stage() { # label [last]
    "stage_$1"
    read -r _
    [ -z "$2" ] || kill -URG $$
}
"""

# `end_part` takes over a late stage's place in the pipeline, and kills it with its descendants.
# Each is stopped first, so that it cannot start another. What has left our session was meant to
# outlive the probe, and what has left our process group is under a `timeout` of its own.
#
# A process in state D survives the kill. A small marker process, named after the part, then stays
# in the process table until that process has gone. The next probe, by any user, sees the name in
# `$taken`, and a reboot clears it. Names are read from /proc/*/comm and stat, because reading a
# stuck process's command line can hang too.
_TIME_LIMITS = r"""
end_tree() { # pid
    read -r fields <"/proc/$1/stat" || return
    set -- "$1" ${fields##*) }
    killed="$killed /proc/$1/stat"
    [ "$4" != "$our_group" ] || kill -STOP "$1"
    for child in $(grep -l ") [^Z] $1 [0-9]* $our_session " /proc/[0-9]*/stat); do
        child=${child%/stat}
        end_tree "${child#/proc/}"
    done
    [ "$4" != "$our_group" ] || kill -KILL "$1"
}
lingers() { grep -qs ") [^Z] [0-9]* [0-9]* $our_session " $killed; }
end_part() { # pid label
    killed= out=
    read -r _ _ _ _ our_group our_session _ </proc/$$/stat
    end_tree "$1"
    if lingers && { sleep 0.3 || sleep 1; } && lingers; then
        printf %s "$tag$2" >/proc/self/comm
        (exec >/dev/null 3>&-; while lingers; do sleep 2; done) &
    fi
    send "$2" 137
    [ "$1" != "$last_stage" ] || kill -URG $$
}
run_stages() { # pairs of the seconds to wait, and the labels of the parts that are then late
    exec >/dev/null
    finished= timer=
    trap 'finished=yes; [ -z "$timer" ] || kill -KILL "$timer"' URG
    eval "${stages#|} last &"
    last_stage=$!
    while [ $# != 0 ]; do
        PATH=/bin:$PATH sleep "$1" 3>&- & # any other sleep might end early
        timer=$!
        [ -z "$finished" ] && wait "$timer" || break
        timer=
        for late in $(grep -lE "^[0-9]+ \($$-($2)\) [^Z] $$ " /proc/[0-9]*/stat); do
            read -r pid name _ <"$late" || continue
            name=${name#*-}
            end_part "$pid" "${name%?}" <"/proc/$pid/fd/0" >"/proc/$pid/fd/1" &
        done
        shift 2
    done
    [ -z "$finished" ] || [ -z "$timer" ] || kill -KILL "$timer"
    timer=
    until wait; do :; done
}
"""

# All of the work is inside functions, so that the shell has read the whole script before any
# command can consume its standard input.
_BEGIN = r"""
main() {
    exec </dev/null 2>/dev/null 3>&1
    set +aefu
    export LC_ALL=C
    root=${FLEETWATCH_SYSROOT:-}
    read -r boot <"$root/proc/sys/kernel/random/boot_id"
    IFS=. read -r uptime _ <"$root/proc/uptime"
    tag=fw${boot%%-*}
    taken= halt= stages=
    for named in $(grep -lF "$tag" /proc/[0-9]*/comm); do
        read -r _ name state _ <"${named%comm}stat" && [ "$state" != Z ] && taken=$taken$name
    done
    export root boot uptime tag taken
"""
_INSTANT = r"""printf '\n%s\n' "$nonce begin {label}"
{script}
printf '\n%s\n' {whole} "$nonce end {label} 0"
"""
_HALT = '[ -z "$halt" ] || exit\n'  # an instant part sets $halt to skip all non-instant parts
_END = """[ -z "$stages" ] || run_stages {time_limits}
echo "$nonce over" >&3
exit
}}
main
"""


def build_script(probes: Sequence[Probe], nonce: str, timeout: float) -> str:
    staged = [probe for probe in probes if not probe.instant]
    pieces = (
        f"nonce={nonce}{_STAGES}{_TIME_LIMITS}",
        *(f"stage_{probe.label}() {{ {_parts_of_stage(probe)}; }}\n" for probe in staged),
        _BEGIN,
        *(
            _INSTANT.format(label=probe.label, script=probe.script.strip(), whole=END_MARK)
            for probe in probes
            if probe.instant
        ),
        _HALT,
        *(f'{_only_if(probe.when)}stages="$stages|stage {probe.label}"\n' for probe in staged),
        _END.format(time_limits=_time_limits(staged, timeout)),
    )
    return "".join(pieces)


def with_followers(probes: Sequence[Probe]) -> Iterator[Probe]:
    """The probes, each followed by its `then`."""
    for probe in probes:
        yield probe
        yield from with_followers([probe.then] if probe.then else [])


def _only_if(condition: str) -> str:
    return condition and f"{{ {condition}; }} && "


def _parts_of_stage(probe: Probe) -> str:
    part = f"part {probe.label} {_captured(probe.script, probe.max_bytes)}"
    if probe.then is None:
        return part
    return f"{part} && {_only_if(probe.then.when)}{_parts_of_stage(probe.then)}"


@lru_cache(maxsize=64)  # most parts are the same for a whole fleet
def _captured(script: str, max_bytes: int | None) -> str:
    """One shell word, whose code leaves the script's output in `$out`."""
    if max_bytes is None:
        return shlex.quote(f'{script.strip()}\n[ $? != 127 ] || status=127\nout="$out\n{END_MARK}"')
    bounded = f"{{\n{script.strip()}\nprintf '\\n{END_MARK}'\n}} | head -c {max_bytes}"
    return shlex.quote(f"capture {shlex.quote(bounded)} || status=$?")


def _time_limits(probes: Sequence[Probe], timeout: float) -> str:
    """The arguments of `run_stages`."""
    labels: defaultdict[int, list[str]] = defaultdict(list)
    for probe in with_followers(probes):
        labels[math.ceil(timeout * probe.share)].append(probe.label)
    limits = sorted(labels)
    return " ".join(
        f"{limit - previous} '{'|'.join(labels[limit])}'"
        for previous, limit in zip((0, *limits), limits, strict=False)
    )
