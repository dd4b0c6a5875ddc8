"""The script that runs nvidia-smi, which can take minutes, once at a time.

The runner has a session of its own, so it outlives a probe that gives up on it. It bears a name in
the process table, by which every other probe knows of it. If nobody waits for its report, it
saves that in a private folder. While the folder exists, probes start the runner in the background
and read from there; a quick run removes it. A quick nvidia-smi therefore writes no file.

The runner kills a hung nvidia-smi itself, since no other probe may come. One that survives the
kill holds the runner's pipe open, so the name stays and no second one is started.

The script prints one of:
- `absent`;
- a report, `exit STATUS`, `took SECONDS` and, if it was saved, `age SECONDS`;
- `running SECONDS USUAL`, with `hung` after it if so. USUAL is what the last run took, or 0.
"""

import math
from functools import lru_cache

from fleetwatch.guest.probe import WHOLE, assign, digest

HUNG_AFTER = 300
FRESH_FOR = 180
_HUNG_FOR = 2 * 3600  # from one hourly sweep to the next, unless a run finishes
_GLANCE = 2  # how long a new run is waited for while the last report is still fresh

# No parser reads these. Without them, a report is the same until the card's health or work changes.
_MEASURES = "MiB|MHz|KB/s|mV|us|[%CW]"
_RESTLESS = (
    "(latest_)?timestamp|(performance|power)_state|(device_)?current_link_(gen|width)|pid"
    "|process_name|session_count|average_(fps|latency)|[a-z_]*_reason_(gpu_idle|sw_power_cap)"
)
# The clock tables are over half of the output. The first expression keeps a one-line table
# from opening a range that would swallow the next GPU. Any element may say that the GPU is lost.
_TRIM = rf"""
/^[[:space:]]*<supported_clocks>[^<]*<\/supported_clocks>/d
/^[[:space:]]*<supported_clocks>[[:space:]]*$/,/<\/supported_clocks>/d
s/^[[:space:]]+//
200000q
/GPU is lost|^<gpu_util>/b
\,^<[a-z0-9_]+>-?[0-9.]+ ({_MEASURES})</[a-z0-9_]+>$,d
\,^<({_RESTLESS})>[^<]*</[a-z_]+>$,d
"""
# The folder's name cannot be guessed, and one that another user made is passed over.
_COMMON = r"""
clock() { read -r now _ </proc/uptime; now=${now%.*}${now#*.}; now=${now#0}; }
folders=$root/tmp/fleetwatch-smi-
is_ours() { [ -d "$1" ] && [ -O "$1" ] && [ ! -L "$1" ]; }
find_folder() { for folder in "$folders$boot"-*; do is_ours "$folder" && return; done; false; }
make_folder() { find_folder || folder=$(mktemp -d "$folders$boot-XXXXXX"); }
"""
_RUNNER = rf"""
printf %s "$name" >/proc/self/comm
clock; start=$now
report=$({{
    timeout -s KILL "$hung_after" nvidia-smi -q -x 2>&1
    printf '\nexit %s\n' $?
}} | sed -E '{_TRIM}')
clock; took=$(((now - start) / 100))
trap '' PIPE
if [ "$took" -ge "$hung_after" ]; then
    make_folder && echo "$((began + took))" >"$folder/hung"
    printf 'running %s 0 hung\n{WHOLE}' "$took"
    exit
fi
printf '%s\ntook %s\n{WHOLE}' "$report" "$took" && ! find_folder && exit
make_folder || exit
printf '%s\n' "$((began + took)) $took" "$report" >"$folder/draft" &&
    mv -f "$folder/draft" "$folder/report"
rm -f "$folder/hung" "$folder/draft"
"""
# The runner leads its session; its subshells bear its name too. Another user's does not tell when
# it began, so it is timed from our first sight of it.
_HELPERS = r"""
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
run_here() { export began="$present"; exec setsid sh -c "$runner"; }
run_behind() { run_here </dev/null >/dev/null & run=$! began=$present; }
"""
_SCRIPT = r"""
export hung_after name="$tag$label"
present=$uptime usual=0 hung=
for old in "$folders"*; do
    case $old in "$folders$boot"-*) ;; *) is_ours "$old" && rm -rf "$old" ;; esac
done
if command -v nvidia-smi >/dev/null; then
    case $taken in *"$name"*) ;; *) find_folder || run_here ;; esac
    clock; start=$now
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


@lru_cache(maxsize=8)
def build(seconds: int) -> str:
    """For a part that is killed after that long."""
    patience = 85 * seconds  # in hundredths, as the clock counts
    values = assign(
        label=digest("the GPUs"),
        runner=_COMMON + _RUNNER,
        patience=patience,
        glance=min(100 * _GLANCE, patience),
        quick=math.ceil(seconds / 4),
        fresh=FRESH_FOR,
        hung_after=HUNG_AFTER,
        hung_for=_HUNG_FOR,
    )
    return values + _COMMON + _HELPERS + _SCRIPT
