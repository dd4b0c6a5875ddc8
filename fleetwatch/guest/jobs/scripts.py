"""The shell scripts that run a job on a guest, and their parsers. They need no root.

Each launch has a folder, and whoever first creates the file `claim` in it wins. That is either the
keeper (the process that runs the command and saves its log) or a stop, in which case the command
never runs. So any call may safely be repeated, or arrive late.

A launch's processes are those with its mark (FLEETWATCH_RUN) in their environment, and those in its
session. Launches outlive an upgrade, so their files' names and formats must stay compatible.
"""

import hashlib
import json
import math
import re
import secrets
import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from fleetwatch.guest import identity
from fleetwatch.guest.jobs import LaunchTarget
from fleetwatch.model.hostfile import HostfileEntry, Placeholders, render
from fleetwatch.model.jobs import (
    FoundLaunch,
    Generation,
    LaunchSpec,
    LaunchState,
    Member,
    MemberCall,
    MemberReply,
    MemberStage,
)
from fleetwatch.model.machine import Machine
from fleetwatch.util.text import plain

LOG_BYTES = 16 << 20  # at this size, the log is rotated to log.1
_KEPT_LAUNCHES = 5
KILL_SECONDS = 5  # how long a stop waits after SIGKILL
_FILE_BYTES = 32 << 10  # the most that a search reads of each file
_MOST_MEMBERS = 50_000
_LAUNCH_SPEC = TypeAdapter(LaunchSpec)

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

# A session id can be reused, so it is trusted only while the keeper is alive and has not seen the
# session empty. grep also matches its own command line, last, which proves that the scan ran: a
# failed scan must not look empty. grep gets no -F, because BusyBox's then stops at the first NUL.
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
    FLEETWATCH_MACHINE=$machine_name FLEETWATCH_HOSTFILE=$d/hosts \
        FLEETWATCH_RUN=$mark OMPI_FLEETWATCH_RUN=$mark \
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
    signal CONT # a stopped process acts on no other signal until then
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
_BODIES = {
    MemberCall.LAUNCH: _BAR + _LAUNCH + _WATCH,
    MemberCall.WATCH: _WATCH,
    MemberCall.STOP: _BAR + _STOP,
}

# cat reads its own environment last, which proves that the processes could be listed. Launches of
# jobs that were not named are listed only while they run.
_SEARCH = r"""
[ -z "$another" ] || exit
read -r boot <"${FLEETWATCH_SYSROOT:-}/proc/sys/kernel/random/boot_id" || exit
marks=$(FLEETWATCH_RUN=$nonce cat /proc/[0-9]*/environ /proc/self/environ | tr '\000' '\n' |
    grep -a FLEETWATCH_RUN= | sed 's/.*FLEETWATCH_RUN=//' | sort -u)
marks=" $(echo $marks) "
case $marks in *" $nonce "*) ;; *) exit ;; esac
for d in "$HOME"/.fleetwatch/jobs/*/"$machine"/*; do
    [ -d "$d" ] || continue
    run=${d##*/} job=${d%/*/*}
    job=${job##*/} keeper= live=0 runner=0 signalled=0 status=- age=0
    read -r keeper <"$d/claim"
    case $keeper in
    [0-9]*) runner=1 mark=$job.$run ;;
    *) mark=$job.${run%%.*}.1.${run##*.} ;;
    esac
    [ -e "$d/command" ] && case $marks in *" $mark "*) live=1 ;; esac
    [ "$live" = 1 ] || case $names in *" $job "*) ;; *) continue ;; esac
    [ -e "$d/signalled" ] && signalled=1
    for file in "$d"/exit.*; do [ -e "$file" ] && status=${file##*.}; done
    began=$(date -r "$d/command" +%s) && age=$(($(date +%s) - began))
    printf '\n%s\n' "$nonce launch $job $run $live $runner $signalled $status $age $d/hosts"
    head -c "$bytes" "$d/terms"
    printf '\n%s\n' "$nonce command"
    head -c "$bytes" "$d/command"
done
printf '\n%s\n' "$nonce end $boot"
"""
_FOUND_LAUNCH = re.compile(
    r"(?P<job>\w[\w.-]{0,62}) (?P<number>\d{1,9})\.(?P<launch>\d{1,9})\.(?P<token>[\w-]{0,64}) "
    r"(?P<live>[01]) (?P<runner>[01]) (?P<signalled>[01]) (?P<status>-|\d{1,3}) "
    r"(?P<age>-?\d{1,9}) (?P<hostfile>.*)\n(?P<terms>(?s:.*))",
    re.ASCII,
)
_EXPORTS = re.compile(
    r"export FLEETWATCH_HEAD=(?P<head>\S{1,255})\n"
    r"export FLEETWATCH_RANK=(?P<rank>\d{1,9})\n"
    r"export FLEETWATCH_SIZE=(?P<size>\d{1,9})\n"
    r"(?:export FLEETWATCH_(?:GENERATION|HOSTFILE)=.*\n)*export FLEETWATCH_JOB=.*\n"
    r"(?P<script>(?s:.*))",
    re.ASCII,
)


def call_script(call: MemberCall, target: LaunchTarget, seconds: float, nonce: str) -> str:
    generation, member = target.generation, target.member
    head = generation.members[0]  # a stray launch's generation has only that one member
    values: dict[str, object] = {
        "runs": "1" if generation.on == "each" or member.rank == 0 else "",
        "was_running": "1" if member.stage is MemberStage.RUNNING else "",
        "head_is_dead": "" if head.rank == 0 and head.is_live else "1",
        "seconds": math.ceil(seconds),
        "kill_seconds": KILL_SECONDS,
    }
    body = _BODIES[call]
    if call is MemberCall.LAUNCH:
        values |= _launch_values(target)
        # Only the guest knows the host file's path. The script substitutes it only if it has no
        # special characters, so it is safe inside any quotes in the command.
        script = '"$d/hosts"'.join(map(shlex.quote, _split_at_hostfile(target)))
        body = f"name_hostfile() {{ script={script}; }}\n{body}"
    return script_in_same_boot(target, nonce, values, body)


def log_script(target: LaunchTarget, lines: int, most_bytes: int, nonce: str) -> str:
    return _assemble(target, nonce, {"lines": lines, "bytes": most_bytes}, _LOG)


def script_in_same_boot(
    target: LaunchTarget, nonce: str, values: dict[str, object], body: str
) -> str:
    """A script that runs `body` only on the member's own machine, in the boot of its launch."""
    values = {"launched_in": target.member.boot_id, **values}
    return _assemble(
        target, nonce, values, identity.lookup_script(target.machine) + _SAME_BOOT + body
    )


def parse_reply(text: str, nonce: str) -> tuple[MemberReply, str]:
    """The script's answer, and all that came before it."""
    states = "|".join(LaunchState)
    match = re.search(rf"\n{nonce} ({states}) (-|\d{{1,3}}) ([01]) (-?\d{{1,10}}) (.*)\n", text)
    if match is None:
        return MemberReply(LaunchState.SILENT, detail="the connection ended before it answered"), ""
    status = None if match[2] == "-" else int(match[2])
    age = max(int(match[4]) - 1, 0)  # the guest counts whole seconds, so it may be up to 1 too high
    reply = MemberReply(LaunchState(match[1]), status, match[3] == "1", age, plain(match[5]))
    return reply, text[: match.start()]


def search_script(machine: Machine, jobs: Collection[str], nonce: str) -> str:
    """A script that lists the launches on a machine, and changes nothing."""
    values = {
        "nonce": nonce,
        "machine": _folder_of(machine.id),
        "names": f" {' '.join(jobs)} ",
        "bytes": str(_FILE_BYTES),
    }
    settings = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    start = f"set +aefu\nexport LC_ALL=C\n{identity.lookup_script(machine)}"
    return f"main() {{\n{start}{settings}{_SEARCH}}}\nmain </dev/null 2>/dev/null\n"


def parse_search(text: str, nonce: str) -> list[FoundLaunch] | None:
    """The launches found, or None if the output is incomplete."""
    end = re.search(rf"\n{nonce} end ([\w-]{{1,64}})\n", text)
    if end is None:
        return None
    parts = text[: end.start()].split(f"\n{nonce} launch ")[1:]
    return [found for part in parts if (found := _parse_launch(part, nonce, end[1]))]


def _parse_launch(text: str, nonce: str, boot_id: str) -> FoundLaunch | None:
    before, _, command = text.partition(f"\n{nonce} command\n")
    launch = _FOUND_LAUNCH.fullmatch(before)
    if launch is None:
        return None
    target = (launch["job"], int(launch["number"]), launch["token"], int(launch["launch"]))
    exports = _EXPORTS.fullmatch(command)
    if exports is None:  # a stop arrived before the launch, but the launch's number is still taken
        return FoundLaunch(*target, rank=-1, size=0, head="0", boot_id=boot_id, is_live=False)
    rank, size = int(exports["rank"]), int(exports["size"])
    try:
        head = Placeholders(exports["head"], rank, size).head
    except ValueError:
        return None
    if max(rank, size) > _MOST_MEMBERS:
        return None
    return FoundLaunch(
        *target,
        rank,
        size,
        head,
        boot_id,
        is_live=launch["live"] == "1",
        is_runner=launch["runner"] == "1",
        status=None if launch["status"] == "-" else int(launch["status"]),
        signalled=launch["signalled"] == "1",
        age=max(int(launch["age"]), 0),
        spec=_parse_spec(launch["terms"]),
        script=exports["script"].removesuffix("\n"),
        hostfile=launch["hostfile"],
    )


def _parse_spec(text: str) -> LaunchSpec | None:
    with suppress(ValidationError):
        spec = _LAUNCH_SPEC.validate_json(text)
        if spec.size is None or 0 < spec.size <= _MOST_MEMBERS:
            return spec
    return None


def _assemble(target: LaunchTarget, nonce: str, values: dict[str, object], body: str) -> str:
    """One script: the values as shell variables, the common functions, and then `body`."""
    generation, member = target.generation, target.member
    # With on = "head", the processes that the head starts on other machines carry the head's mark.
    starter = 1 if generation.on == "head" else member.launch
    values = {
        "nonce": nonce,
        "job": generation.job,
        "run": f"{generation.number}.{member.launch}.{generation.token}",
        "mark": f"{generation.job}.{generation.number}.{starter}.{generation.token}",
        **values,
    }
    settings = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())
    home = f'home="$HOME/.fleetwatch/jobs/$job/{_folder_of(member.machine_id)}"\n'
    # Wrapped in a function, so that the shell has read the whole script before any command can
    # consume its standard input.
    return f"main() {{\nset +aefu\n{settings}{home}{_COMMON}{body}}}\nmain </dev/null 2>/dev/null\n"


def _folder_of(machine_id: str) -> str:
    """A folder name for this machine alone, since machines can share a home directory."""
    return hashlib.sha256(machine_id.encode()).hexdigest()[:12]


# The files that a launch leaves on its machine.


def _launch_values(target: LaunchTarget) -> dict[str, object]:
    return {
        "script": _command_file(target),
        "machine_name": target.member.machine,
        "hosts": _hosts_file(target.generation),
        "terms": _spec_file(target),
        "keeper_script": _KEEPER,
        "log_bytes": LOG_BYTES,
        "kept": _KEPT_LAUNCHES,
    }


def _command_file(target: LaunchTarget, hostfile: str | None = None) -> str:
    generation = target.generation
    members, head = generation.members, _listed_members(generation)[0].address
    size = len(members) if generation.restart == "all" else generation.size or len(members)
    facts = Placeholders(head, target.member.rank, size, generation.number, hostfile)
    variables = {**facts.variables, "FLEETWATCH_JOB": generation.job}
    exports = "".join(f"export {name}={shlex.quote(text)}\n" for name, text in variables.items())
    return f"{exports}{facts.expand(generation.command)}\n"


def _split_at_hostfile(target: LaunchTarget) -> list[str]:
    """The command, cut at each place where the host file's path belongs."""
    cut = secrets.token_hex(16)
    return _command_file(target, cut).split(cut)


def _hosts_file(generation: Generation) -> str:
    """The host file's contents, with the head first."""
    present = [
        HostfileEntry(member.address, member.slots) for member in _listed_members(generation)
    ]
    return render(present, generation.hostfile)


def _spec_file(target: LaunchTarget) -> str:
    generation = target.generation
    kept = (generation.command, generation.on, generation.restart, generation.size)
    return json.dumps(asdict(LaunchSpec(generation.fleet, *kept, generation.hostfile)))


def _listed_members(generation: Generation) -> list[Member]:
    """The members to put in the host file. With restart = "member", dead ranks are left out."""
    return [
        member for member in generation.members if generation.restart == "all" or member.is_live
    ]
