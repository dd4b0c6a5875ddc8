"""Join the probes into one script, and split what comes back.

The parts run side by side, each under its own limits. They are joined by pipes that carry
nothing: a part prints when the one before it has ended, so no file is needed to keep them apart.
"""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

from fleetwatch.guest.probe import WHOLE, Loss, Probe, with_loss, with_symptom
from fleetwatch.guest.probes.limit import LIMIT
from fleetwatch.guest.recall import Recall
from fleetwatch.model.report import Report
from fleetwatch.model.text import plain, span
from fleetwatch.ssh.client import Output

# The shell must have read all of this before any command can eat its standard input.
_FRAME = r"""
part() { # label seconds bytes script
    out=
    case $taken in
    *"$tag$1"*) status=stuck ;;
    *) out=$(limit "$tag$1" "$2" "$4 | head -c $3"); status=$? ;;
    esac
    read -r _
    printf '\n%s\n' "$nonce begin $1" "$out" "$nonce end $1 $status" >&3
    [ "$status" = 0 ]
}
main() {
    exec </dev/null 2>/dev/null 3>&1
    set +aefu
    root=${FLEETWATCH_SYSROOT:-}
    read -r boot <"$root/proc/sys/kernel/random/boot_id"
    IFS=. read -r uptime _ <"$root/proc/uptime"
    tag=fw${boot%%-*}
    taken= halt=
    for named in $(grep -lF "$tag" /proc/[0-9]*/comm); do
        read -r _ name state _ <"${named%comm}stat" && [ "$state" != Z ] && taken=$taken$name
    done
    export LC_ALL=C root boot uptime tag taken
"""
_INSTANT = r"""printf '\n%s\n' "$nonce begin {label}"
{script}
printf '\n%s\n' {whole} "$nonce end {label} 0"
"""
_HALT = '[ -z "$halt" ] || exit\n'  # an instant part sets it to keep all others from running
_LOSSES = {"stuck": Loss.STUCK, "137": Loss.TIMED_OUT, "127": Loss.CANNOT_RUN}


def build(probes: Sequence[Probe], nonce: str, timeout: float) -> str:
    instant = "".join(
        _INSTANT.format(label=probe.label, script=probe.script.strip(), whole=WHOLE)
        for probe in probes
        if probe.instant
    )
    stages = " |\n".join(
        f"{{ {_stage(probe, timeout)}; read -r _; }}" for probe in probes if not probe.instant
    )
    ending = 'echo "$nonce over"\nexit\n}\nmain\n'
    return f"nonce={nonce}{LIMIT}{_FRAME}{instant}{_HALT}{stages}\n{ending}"


def _stage(probe: Probe, timeout: float) -> str:
    script = _quoted(probe.script)
    steps = [
        probe.when and f"{{ {probe.when}; }}",
        f"part {probe.label} {math.ceil(timeout * probe.share)} {probe.max_bytes} {script}",
        _stage(probe.then, timeout) if probe.then else "",
    ]
    return " && ".join(filter(None, steps))


@lru_cache(maxsize=64)  # most parts are the same for a whole fleet
def _quoted(script: str) -> str:
    return shlex.quote(f"{{\n{script.strip()}\nprintf '\\n{WHOLE}'\n}}")


def read(
    output: Output,
    probes: Sequence[Probe],
    nonce: str,
    timeout: float,
    recall: Recall | None = None,
) -> Report:
    """A section counts only between its markers, so login chatter and cut-off text never do."""
    report, recall = Report(), recall or Recall()
    is_over = f"\n{nonce} over\n" in output.text
    for probe in _flattened(probes):
        _, began, rest = output.text.partition(f"\n{nonce} begin {probe.label}\n")
        section, ended, rest = rest.partition(f"\n{nonce} end {probe.label} ")
        status = re.match(r"(\w{1,5})\n", rest)
        if probe.when and is_over and not began:
            continue
        if not (ended and status):
            if report.boot_id is None:
                return with_symptom(report, *_why_unfinished(output, nonce, timeout))
            is_over = False
            # Our own time-out says nothing of the part, so it never counts as a hang.
            report = probe.lost(Loss.CUT_OFF, report) if probe.lost else report
            continue
        text, _, last = section.strip("\n").rpartition("\n")
        if status[1] == "0" and last == WHOLE:
            report = recall.parse(probe, text, report)
        else:
            loss = _LOSSES.get(status[1], Loss.CUT_OFF)
            report = probe.lost(loss, report) if probe.lost else with_loss(report, probe.name, loss)
        if report.boot_id is None:
            return report  # nothing can be tied to this boot
    if is_over:
        return report
    return with_symptom(report, *_why_unfinished(output, nonce, timeout))


def _flattened(probes: Sequence[Probe]) -> Iterator[Probe]:
    for probe in probes:
        yield probe
        yield from _flattened([probe.then] if probe.then else [])


def _why_unfinished(output: Output, nonce: str, timeout: float) -> tuple[str, str]:
    if output.timed_out:
        return "probe.timeout", f"the probe had not finished after {span(timeout)}"
    if nonce not in output.text:
        said = plain(output.text, 200) or "nothing"
        return "probe.incomplete", f"the login did not run the probe, and said: {said}"
    return "probe.incomplete", "the probe's output is cut off or too long"
