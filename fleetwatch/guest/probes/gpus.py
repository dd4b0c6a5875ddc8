"""The GPUs, as nvidia-smi's report and the NVLinks show them."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import nvidia
from fleetwatch.guest.nvidia.smi_xml import megahertz, percent
from fleetwatch.guest.probe import (
    Gauges,
    NoAnswer,
    Probe,
    assign,
    captured,
    digest,
    find_lines,
    with_symptom,
)
from fleetwatch.model.health import Gpu, ProbeResult
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import duration, plural

# nvidia-smi can take minutes, so only one copy runs at a time.
#
# The runner has its own session, so it outlives a probe that stops waiting for it. Other probes
# find it by its name in the process table. If it finishes too late for its probe, it saves the
# report in a private folder. While that folder exists, probes start the runner in the background
# and read the saved report. A quick run removes the folder, so a quick nvidia-smi writes no file.
#
# The runner kills a hung nvidia-smi itself, since there may be no further probe. An nvidia-smi that
# survives the kill holds the runner's pipe open, so the name stays and no second copy starts.
#
# The script prints one of:
# - `absent`;
# - a report, `exit STATUS`, `took SECONDS` and, if it was saved, `age SECONDS`;
# - `running SECONDS USUAL`, with `hung` after it if so. USUAL is what the last run took, or 0.

HUNG_AFTER = 300
_FRESH_FOR = 180  # how long a saved report is used
# How long a hang is remembered, unless a run finishes. Long enough to span hourly sweeps.
_HUNG_FOR = 2 * 3600
_SHORT_WAIT = 2  # how long a new run is waited for while the last report is still fresh

# No parser reads these. With them removed, a report changes only with the card's health or work.
_MEASURES = r"MiB|MHz|KB\/s|mV|us|[%CW]"
_EVER_CHANGING = (
    "(latest_)?timestamp|(performance|power)_state|(device_)?current_link_(gen|width)|pid"
    "|process_name|session_count|average_(fps|latency)|[a-z_]*_reason_(gpu_idle|sw_power_cap)"
)
# The clock tables are over half of the output. A table on one line must not open a range that would
# swallow the next GPU. Any element may say that the GPU is lost.
_TRIM = rf"""
function is_kept() {{
    sub(/^[ \t\r]+/, "")
    if (in_clocks) {{ in_clocks = !/<\/supported_clocks>/; return 0 }}
    if (/^<supported_clocks>[^<]*<\/supported_clocks>/) return 0
    if (/^<supported_clocks>[ \t\r]*$/) {{ in_clocks = 1; return 0 }}
    if (index($0, "GPU is lost") || /^<(gpu_util|sm_clock)>/) return 1
    if (/^<[a-z0-9_]+>-?[0-9.]+ ({_MEASURES})<\/[a-z0-9_]+>$/) return 0
    return !/^<({_EVER_CHANGING})>[^<]*<\/[a-z_]+>$/
}}
"""
# The folder's name cannot be guessed, and a folder that another user created is ignored.
_COMMON = r"""
folders=$root/tmp/fleetwatch-smi-
is_ours() { [ -d "$1" ] && [ -O "$1" ] && [ ! -L "$1" ]; }
find_folder() { for folder in "$folders$boot"-*; do is_ours "$folder" && return; done; false; }
make_folder() { find_folder || folder=$(mktemp -d "$folders$boot-XXXXXX"); }
"""
# The runner is in awk, so that a quick run needs no process to trim it or to hold it. BusyBox's
# `close` gives the raw status of `wait`, in which signal 15 would pass for "the GPU is lost".
_RUNNER = r"""
function hundredths(    uptime, words) {
    getline uptime <"/proc/uptime"; close("/proc/uptime")
    split(uptime, words, " ")
    return words[1] * 100
}
function exit_status(closed,    line) {
    if (!closed) return 0
    "exit 1" | getline line
    if (close("exit 1") == 1) return closed > 256 ? 128 + closed % 128 : closed
    return closed % 256 ? 128 + closed % 128 : closed / 256
}
BEGIN {
    printf "%s", ENVIRON["name"] >"/proc/self/comm"; close("/proc/self/comm")
    start = hundredths()
    smi = "exec timeout -s KILL $hung_after nvidia-smi -q -x 2>&1"
    while (!is_too_long && (smi | getline) > 0) {
        if (is_kept() && (size += length($0) + 1) <= 1000000) report[++lines] = $0
        is_too_long = size > 1000000 || ++read > 200000
    }
    status = exit_status(close(smi))
    if (!is_too_long) report[++lines] = "exit " status
    took = int((hundredths() - start) / 100)
    if (took < ENVIRON["hung_after"] + 0 && hundredths() < ENVIRON["awaited_until"] + 0) {
        for (line = 1; line <= lines; line++) print report[line]
        print "took " took
        exit
    }
    save = "export took=" took "; exec sh -c \"$save\""
    for (line = 1; line <= lines; line++) print report[line] | save
    close(save)
}
"""
_SAVE = r"""
report=$(cat)
trap '' PIPE
if [ "$took" -ge "$hung_after" ]; then
    make_folder && echo "$((began + took))" >"$folder/hung"
    echo "running $took 0 hung"
    exit
fi
printf '%s\n' "$report" "took $took"
make_folder || exit
printf '%s\n' "$((began + took)) $took" "$report" >"$folder/draft" &&
    mv -f "$folder/draft" "$folder/report"
rm -f "$folder/hung" "$folder/draft"
"""
# The runner is the session leader; a new child has the same name. The start time of another
# user's runner cannot be read, so that runner is timed from when we first saw it.
_HELPERS = r"""
clock() { read -r now _ </proc/uptime; now=${now%.*}${now#*.}; now=${now#0}; }
tick() { clock; waited=$((now - start)); present=$((uptime + waited / 100)); }
is_running() { [ "$run" ] && read -r _ _ state _ <"/proc/$run/stat" && [ "$state" != Z ]; }
find_run() {
    for named in $(grep -lxF "$name" /proc/[0-9]*/comm); do
        read -r run _ _ _ _ session _ <"${named%comm}stat" && [ "$run" = "$session" ] &&
            is_running && return
    done
    false
}
date_run() {
    began=$(tr '\000' '\n' <"/proc/$run/environ" | sed -n 's/^began=\([0-9]\{1,\}\)$/\1/p')
    [ "$began" ] && return
    make_folder && read -r pid began <"$folder/seen" && [ "$pid" = "$run" ] && return
    began=$present
    find_folder && echo "$run $began" >"$folder/seen"
}
is_hung() {
    is_running && [ $((present - began)) -ge "$hung_after" ] && return
    find_folder && read -r killed <"$folder/hung" && [ $((present - killed)) -le "$hung_for" ]
}
has_report() {
    find_folder && read -r ended usual <"$folder/report" && [ $((present - ended)) -le "$fresh" ]
}
await() {
    while tick; is_running && [ "$waited" -lt "$patience" ]; do sleep 0.1 || sleep 1; done
}
start_runner() { export began="$present" awaited_until="$1"; exec setsid awk "$runner"; }
run_here() { start_runner "$awaited_until"; }
run_behind() { start_runner 0 >/dev/null & run=$! began=$present; }
"""
_SMI_SCRIPT = r"""
export hung_after save name="$tag$label"
present=$uptime usual=0 hung=
for old in "$folders"*; do
    case $old in "$folders$boot"-*) ;; *) is_ours "$old" && rm -rf "$old" ;; esac
done
if command -v nvidia-smi >/dev/null; then
    clock; start=$now awaited_until=$((now + patience))
    case $taken in *"$name"*) ;; *) find_folder || run_here ;; esac
    has_report && patience=$glance
    if find_run; then date_run; else find_folder || run_here; run_behind; fi
    if [ $((present - began)) -lt "$hung_after" ]; then await; fi
    is_hung && hung=hung
    if has_report && report=$(sed 1d "$folder/report"); then
        printf '%s\n' "$report" "took $usual" "age $((present > ended ? present - ended : 0))"
        is_running || [ "$usual" -ge "$quick" ] || rm -rf "$folder"
    elif [ "$hung" ] || is_running; then
        echo "running $((present - began)) ${usual:-0} $hung"
    else
        run_here # the run was another probe's, or there is no room to save a report
    fi
else
    echo absent
fi
"""

_SMI_SHARE = 2 / 3
_GAUGES = re.compile(
    r"<gpu_util>[0-9]{1,3} %</gpu_util>|<sm_clock>[0-9]{1,5} MHz</sm_clock>"
    r"|\ntook [0-9]{1,9}(?:\nage [0-9]{1,9})?$"
)
_TIMES = re.compile(r"\ntook ([0-9]{1,9})(?:\nage ([0-9]{1,9}))?$")
_CLOCK = re.compile(r"<clocks>\s*(?:<graphics_clock>[^<]*</graphics_clock>\s*)?<sm_clock>([^<]*)<")
_UTILIZATION = re.compile(r"<utilization>\s*<gpu_util>([^<]*)<")


def smi_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield smi_probe(fleet)


def smi_probe(fleet: Fleet) -> Probe:
    seconds = math.ceil(fleet.ssh.probe_timeout * _SMI_SHARE)
    return Probe(
        "nvidia-smi",
        _smi_script(seconds),
        _parse_smi,
        partial(_smi_unanswered, seconds),
        share=_SMI_SHARE,
        max_bytes=None,
        then=_NVLINK_PROBE,
        gauges=Gauges(_GAUGES, _parse_gauges),
    )


def is_smi_due_soon(result: ProbeResult) -> bool:
    """Whether nvidia-smi is still running, and has taken less than twice as long as last time."""
    return any(
        symptom.evidence.get("running_s", math.inf)
        < min(2 * symptom.evidence.get("usual_s", 0), HUNG_AFTER)
        for symptom in result.symptoms
    )


def with_later_smi(result: ProbeResult, later: ProbeResult) -> ProbeResult:
    """Add what a later probe of nvidia-smi alone has found."""
    others = (symptom for symptom in result.symptoms if symptom.code != "smi.timeout")
    return replace(
        result,
        gpus=later.gpus,
        gpus_age=later.gpus_age,
        smi_took=later.smi_took,
        all_nvlinks_down=later.all_nvlinks_down,
        symptoms=(*later.symptoms, *others),
    )


@lru_cache(maxsize=8)
def _smi_script(seconds: int) -> str:
    """The script for a part that is killed after `seconds`."""
    # 85% of that time, in hundredths of a second, the unit of the script's clock.
    wait = 85 * seconds
    values = assign(
        label=digest("the GPUs"),
        runner=_TRIM + _RUNNER,
        save=_COMMON + _SAVE,
        patience=wait,
        glance=min(100 * _SHORT_WAIT, wait),
        quick=math.ceil(seconds / 4),
        fresh=_FRESH_FOR,
        hung_after=HUNG_AFTER,
        hung_for=_HUNG_FOR,
    )
    return captured(values + _COMMON + _HELPERS + _SMI_SCRIPT)


def _parse_smi(text: str, result: ProbeResult) -> ProbeResult:
    output, _, last = text.strip().rpartition("\n")
    if (output, last) == ("", "absent"):
        return replace(result, has_smi=False)
    if exited := re.fullmatch(r"exit (\d{1,3})", last, re.ASCII):
        return nvidia.read(output, int(exited[1]), result)
    if not output and (running := find_lines(r"running (\d{1,9}) (\d{1,9})( hung)?", last)):
        seconds, usual, hung = running[0].groups()
        if not hung:
            return _still_running(int(seconds), result, usual_s=int(usual))
        message = f"nvidia-smi has hung for {duration(HUNG_AFTER)} or more"
        return with_symptom(_still_running(int(seconds), result), "smi.hung", message)
    return with_symptom(result, "smi.incomplete", "nvidia-smi's report is cut off")


def _parse_gauges(text: str, result: ProbeResult) -> ProbeResult:
    if times := _TIMES.search(text[-40:]):
        result = replace(result, smi_took=int(times[1]), gpus_age=int(times[2] or 0))
    cards = text.split("</gpu>")[:-1]
    if result.gpus is None or len(cards) != len(result.gpus):
        return result
    return replace(result, gpus=tuple(map(_with_gauges, result.gpus, cards)))


def _with_gauges(gpu: Gpu, card: str) -> Gpu:
    utilization, clock = _UTILIZATION.search(card), _CLOCK.search(card)
    return replace(
        gpu,
        utilization=percent(utilization[1]) if utilization else None,
        clock=megahertz(clock[1]) if clock else None,
    )


def _smi_unanswered(seconds: int, why: NoAnswer, result: ProbeResult) -> ProbeResult:
    if why in (NoAnswer.TIMED_OUT, NoAnswer.STUCK):
        return _still_running(seconds, result)
    if why is NoAnswer.CANNOT_RUN:
        return with_symptom(result, "probe.incomplete", f"the probe {why}")
    return with_symptom(result, "smi.incomplete", f"nvidia-smi's report {why}")


def _still_running(seconds: int, result: ProbeResult, **evidence: int) -> ProbeResult:
    message = f"nvidia-smi has not finished after {duration(seconds)}"
    return with_symptom(result, "smi.timeout", message, running_s=seconds, **evidence)


# NVLinks that are down. A card may have links that were never wired, so it is compared with the
# other cards of the same model.

_NVLINK_SCRIPT = """
[ -z "$has_mig" ] || echo "switched off"
while read -r setting; do
    [ "$setting" != 'NvLinkDisable: 1' ] || echo "switched off"
done <"$root/proc/driver/nvidia/params"
nvidia-smi nvlink -s | grep -E '^GPU|Link [0-9]|all links' | sed 's/^/| /'
"""
# Skipped for a saved report (one with an age), because that nvidia-smi is too slow to run twice.
_SEVERAL_GPUS = """
case $out in *'<current_mig>Enabled'*) has_mig=yes ;; *) has_mig= ;; esac
case $out in *'\nage '*) false ;; *'</gpu>'*'</gpu>'*) ;; *) false ;; esac"""
_NVLINK_LINE = r"\| (?:GPU (?P<gpu>\d{1,3}): (?P<name>[^(\n]*).*|\s*Link \d+: (?P<state>.*))"
# Only on a baseboard is a card with no links at all a fault. Cards in PCIe slots are linked by
# bridges, which may join only some of them.
_ON_A_BASEBOARD = re.compile(r"SXM|HBM3|\bG?B[23]00\b|\bH20{1,2}\b(?! NVL)")


def _parse_nvlink(text: str, result: ProbeResult) -> ProbeResult:
    names: dict[int, str] = {}
    up: dict[int, int] = {}
    gpu = None
    for line in find_lines(_NVLINK_LINE, text):
        if line["gpu"]:
            gpu = int(line["gpu"])
            names[gpu] = line["name"].strip()
        elif gpu is not None and re.match(r"[\d.]+ GB/s|<inactive>", line["state"]):
            is_up = not line["state"].startswith("<")
            up[gpu] = up.get(gpu, 0) + int(is_up)

    def must_have_links(gpu: int) -> bool:
        """MIG or a driver option switches links off. A card that names none may have none."""
        is_off = bool(find_lines("switched off", text))
        has_said = gpu in up or "all links are inactive" in text.lower()
        return has_said and not is_off and bool(_ON_A_BASEBOARD.search(names[gpu]))

    if len(names) > 1 and not any(up.values()):
        return replace(result, all_nvlinks_down=all(map(must_have_links, names)))
    for gpu, name in names.items():
        links = up.get(gpu, 0)
        most = max(up.get(peer, 0) for peer in names if names[peer] == name)
        if links < most and (links or must_have_links(gpu)):
            message = f"GPU {gpu} has {plural(links, 'NVLink')} up, where its peers have {most}"
            result = with_symptom(result, "nvlink.down", message, gpu=gpu, up=links, expected=most)
    return result


_NVLINK_PROBE = Probe(
    "NVLink", _NVLINK_SCRIPT, _parse_nvlink, share=5 / 6, max_bytes=64_000, when=_SEVERAL_GPUS
)
