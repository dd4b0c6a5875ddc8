"""The script that lists the launches on a machine, and its parser. It changes nothing."""

import re
import shlex
from collections.abc import Collection
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from fleetwatch.guest import identity
from fleetwatch.jobs.scripts import folder_of
from fleetwatch.model.machine import Machine
from fleetwatch.model.placeholders import Placeholders
from fleetwatch.model.search import Sighting, Terms

_FILE_BYTES = 32 << 10
_MOST_MEMBERS = 50_000
_TERMS = TypeAdapter(Terms)

# cat's own environment comes last, which proves that the processes could be listed.
# Launches of other jobs than those named are told only while they run.
_SCRIPT = r"""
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
_LAUNCH = re.compile(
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


def script(machine: Machine, jobs: Collection[str], nonce: str) -> str:
    values = {
        "nonce": nonce,
        "machine": folder_of(machine.id),
        "names": f" {' '.join(jobs)} ",
        "bytes": str(_FILE_BYTES),
    }
    settings = "".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items())
    start = f"set +aefu\nexport LC_ALL=C\n{identity.lookup(machine)}"
    return f"main() {{\n{start}{settings}{_SCRIPT}}}\nmain </dev/null 2>/dev/null\n"


def read(text: str, nonce: str) -> list[Sighting] | None:
    """None if the answer is not whole."""
    end = re.search(rf"\n{nonce} end ([\w-]{{1,64}})\n", text)
    if end is None:
        return None
    parts = text[: end.start()].split(f"\n{nonce} launch ")[1:]
    return [sighting for part in parts if (sighting := _sighting(part, nonce, end[1]))]


def _sighting(text: str, nonce: str, boot_id: str) -> Sighting | None:
    before, _, command = text.partition(f"\n{nonce} command\n")
    launch = _LAUNCH.fullmatch(before)
    if launch is None:
        return None
    place = (launch["job"], int(launch["number"]), launch["token"], int(launch["launch"]))
    exports = _EXPORTS.fullmatch(command)
    if exports is None:  # a stop came before the launch. Its number is used all the same
        return Sighting(*place, rank=-1, size=0, head="0", boot_id=boot_id, is_live=False)
    rank, size = int(exports["rank"]), int(exports["size"])
    try:
        head = Placeholders(exports["head"], rank, size).head
    except ValueError:
        return None
    if max(rank, size) > _MOST_MEMBERS:
        return None
    return Sighting(
        *place,
        rank,
        size,
        head,
        boot_id,
        is_live=launch["live"] == "1",
        is_runner=launch["runner"] == "1",
        status=None if launch["status"] == "-" else int(launch["status"]),
        signalled=launch["signalled"] == "1",
        age=max(int(launch["age"]), 0),
        terms=_terms(launch["terms"]),
        script=exports["script"].removesuffix("\n"),
        hostfile=launch["hostfile"],
    )


def _terms(text: str) -> Terms | None:
    with suppress(ValidationError):
        terms = _TERMS.validate_json(text)
        if terms.size is None or 0 < terms.size <= _MOST_MEMBERS:
            return terms
    return None
