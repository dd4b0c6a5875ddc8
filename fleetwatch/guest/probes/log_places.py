"""Where the `logs` globs lead. Only `doctor` asks."""

from dataclasses import replace
from functools import partial

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, assign, find, quote_path
from fleetwatch.guest.probes import file_systems
from fleetwatch.model.report import LogPlace, Report
from fleetwatch.model.text import plain

# A glob that matches nothing yet is judged by the deepest of its folders that exists. Machines
# made from one image have twin files, so only a time in this boot identifies a file.
_SCRIPT = r"""
booted=$(($(date +%s) - uptime))
look() {
    number=$1 seen=0
    shift
    for path do
        [ $((seen += 1)) -le 32 ] || break
        until [ -e "$path" ]; do path=${path%/*}; path=${path:-/}; done
        identity=-
        if [ -f "$path" ]; then
            set -- $(stat -L -c '%W %Y %i %.9W %.9Y %s' "$path")
            if [ "$1" -gt "$booted" ]; then identity=$3,$4
            elif [ "$2" -gt "$booted" ]; then identity=$3,$5,$6
            fi
        fi
        printf '%s %s %s\n' "$number" "$identity" "$(readlink -f "$path")"
    done
}
"""
_JUDGE = r"""
{
    path = $0; sub(/^[^ ]* [^ ]* /, "", path)
    print "place", $1, $2, is_on_a_local_disk(path), file_system(path), path
}
"""


def probe(fleet: Fleet) -> Probe:
    looks = "".join(
        f"look {number} {quote_path(glob, glob=True)}\n" for number, glob in enumerate(fleet.logs)
    )
    script = f'{assign(judge=file_systems.AWK + _JUDGE)}{_SCRIPT}{{\n{looks}}} | awk "$judge"'
    return Probe("the logs' places", script, partial(_parse, fleet), max_bytes=200_000)


def _parse(fleet: Fleet, text: str, report: Report) -> Report:
    places = (
        LogPlace(glob, plain(row[4]), plain(row[3], 40), row[2] == "1", row[1].strip("-"))
        for number, glob in enumerate(fleet.logs)
        for row in find(rf"place {number} (\S{{1,80}}) ([01]) (\S+) (.*)", text)
    )
    return replace(report, log_places=tuple(places))
