"""The script that reads a member's progress, process states and last output, and its parser."""

import hashlib
import re

from fleetwatch.guest.jobs import LaunchTarget, scripts
from fleetwatch.model.stalls import OUTPUT, ProcessState, ProgressReading
from fleetwatch.util.redaction import redact
from fleetwatch.util.text import plain

_MOST_PROCESSES = 16
_LAST_LINES = 5
_LONGEST_LINE = 200
_USUAL_STATES = "SI"  # asleep; these are the first to be left out

# stat gives times to the nanosecond, and the inode shows a file that was replaced by another.
_PROGRESS = r"""
export LC_ALL=C
case $file in "") file=$d/log ;; /*) ;; *) file=$HOME/$file ;; esac
read -r uptime _ </proc/uptime || exit
found=$(stat -L -c '%Y %i %s %y %z' "$file" 2>&1) || found="error ${found##*: }"
printf '\n%s\n' "$nonce progress $uptime $(date +%s) $found"
for pid in $(scan | grep -vx self | sort -n | head -n 500); do
    read -r stat <"/proc/$pid/stat" || continue
    name=${stat#*(} rest=${stat##*) } waits_in=
    read -r waits_in <"/proc/$pid/wchan"
    printf '%s\n' "$nonce process $pid ${rest%% *} ${waits_in:-0} ${name%)*}"
done
echo "$nonce output"
{ tail -c 4096 "$d/log.1"; tail -c 4096 "$d/log"; } | tail -c 4096
printf '\n%s\n' "$nonce end"
"""
_FOUND = re.compile(r"(\d{1,12}) \d+ \d+ .*", re.ASCII)
_NO_FILE = "error No such file or directory"


def progress_script(target: LaunchTarget, nonce: str) -> str:
    generation = target.generation
    path = generation.progress.replace("{rank}", str(target.member.rank))
    path = path.replace("{generation}", str(generation.number))
    file = "" if path == OUTPUT else path.removeprefix("~/")
    return scripts.script_in_same_boot(target, nonce, {"file": file}, _PROGRESS)


def parse_progress(text: str, nonce: str) -> ProgressReading | None:
    """None if the output is incomplete."""
    head = re.search(rf"\n{nonce} progress (\d{{1,12}}\.\d+) (\d{{1,12}}) (.*)\n", text, re.ASCII)
    output = re.search(rf"\n{nonce} output\n(.*)\n{nonce} end\n", text, re.DOTALL)
    if head is None or output is None:
        return None
    uptime, now, said = float(head[1]), int(head[2]), head[3]
    evidence = (_processes(text[: output.start()], nonce), _last_lines(output[1]))
    if found := _FOUND.fullmatch(said):
        mark = hashlib.sha256(said.encode()).hexdigest()[:16]
        return ProgressReading(mark, uptime, now - int(found[1]), *evidence)
    problem = "" if said == _NO_FILE else plain(said.removeprefix("error "), 100) or "no reason"
    return ProgressReading("", uptime, 0, *evidence, problem=problem)


def _processes(text: str, nonce: str) -> tuple[ProcessState, ...]:
    lines = re.findall(rf"^{nonce} process (\d{{1,9}}) ([A-Za-z]) (\S+) (.*)$", text, re.M | re.A)
    processes = [
        ProcessState(int(pid), plain(name, 40), state, "" if wchan == "0" else plain(wchan, 40))
        for pid, state, wchan, name in lines
    ]
    processes.sort(key=lambda process: (process.state in _USUAL_STATES, process.state == "R"))
    return tuple(processes[:_MOST_PROCESSES])


def _last_lines(output: str) -> str:
    """Secrets are hidden before a line is cut, since half of one would not be recognised."""
    lines = [plain(line, _LONGEST_LINE) for line in redact(output).splitlines() if line.strip()]
    return "\n".join(lines[-_LAST_LINES:])
