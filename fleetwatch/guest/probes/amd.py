"""The error counters that AMD's driver keeps for each block of a card, since it was loaded."""

from collections import Counter
from collections.abc import Iterator

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe, captured, find_lines, with_symptom
from fleetwatch.model.health import ProbeResult, short_bus_id
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.util.text import plural

# Reading a counter asks the card's firmware, so it can hang. Newer cards name the files aca_BLOCK.
_SCRIPT = r"""
lines=0
devices=$root/sys/bus/pci/devices
for file in "$devices"/*/ras/*_err_count "$devices"/*/ras/aca_*; do
    device=${file%/ras/*}
    while read -r kind count; do
        [ "$count" != 0 ] || continue
        [ $((lines += 1)) -le 1000 ] || exit
        printf '%.40s %.3s %.20s\n' "${device##*/}" "$kind" "$count"
    done <"$file"
done
"""
_KINDS = {"ue": ("amd.uncorrectable", "uncorrectable"), "de": ("amd.deferred", "deferred")}


def amd_probes(record: MachineRecord, fleet: Fleet) -> Iterator[Probe]:
    if fleet.gpus != 0:
        yield _PROBE


def _parse(text: str, result: ProbeResult) -> ProbeResult:
    counts: Counter[tuple[str, str]] = Counter()
    for row in find_lines(r"([\w:.]+) (ue|de): ([1-9]\d{0,19})", text):
        counts[row[1], row[2]] += int(row[3])
    for (address, kind), count in counts.items():
        code, adjective = _KINDS[kind]
        errors = plural(count, f"{adjective} error")
        message = f"the AMD GPU at {address} has counted {errors} in this boot"
        result = with_symptom(result, code, message, bus_id=short_bus_id(address), count=count)
    return result


_PROBE = Probe(
    "AMD's error counters",
    captured(_SCRIPT),
    _parse,
    share=1 / 3,
    max_bytes=None,
    when='[ "$has_amd" ]',
)
