"""Read `nvidia-smi --query-gpu=... --format=csv`, also after a spreadsheet has saved it."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from xml.etree.ElementTree import Element, SubElement

from fleetwatch.guest.nvidia.smi_xml import SmiReading, read_queried_card
from fleetwatch.model.health import Gpu

_MAX_ROWS = 10_000
_MOST_HEADERS_TRIED = 50
_DELIMITERS = ",;\t|"
# An empty row, a code fence, a comment or a shell's prompt.
_NOT_A_ROW = re.compile(r'[,;|"\s]*+$|\s*+(?:```|~~~|#\s|[^,;]{0,120}[$#>](?: |$)|sep=.$)')
_FIELD = re.compile(r"[a-z][\w.]*")
_KNOWN_FIELD = re.compile(
    r"(?:ecc|remapped_rows|retired_pages|pci|memory|utilization|temperature|power|clocks\w{0,40})\..+"
    r"|gpu_(?:uuid|name|bus_id|recovery_action)|driver_version|pstate"
)
_COUNTER = re.compile(r"ecc\.errors\.(corrected|uncorrected)\.(volatile|aggregate)\.(.+)")
_SLOWDOWN = re.compile(r"clocks_(?:event|throttle)_reasons\.(\w+)")
# Each field's place in the XML.
_PATHS = {
    "name": "product_name",
    "gpu_name": "product_name",
    "uuid": "uuid",
    "gpu_uuid": "uuid",
    "utilization.gpu": "utilization/gpu_util",
    "ecc.mode.current": "ecc_mode/current_ecc",
    "ecc.errors.uncorrected.aggregate.sram.thresholdexceeded": (
        "ecc_errors/aggregate/sram_threshold_exceeded"
    ),
    "retired_pages.single_bit_ecc.count": "retired_pages/single_bit_retirement/retired_count",
    "retired_pages.sbe": "retired_pages/single_bit_retirement/retired_count",
    "retired_pages.double_bit.count": "retired_pages/double_bit_retirement/retired_count",
    "retired_pages.dbe": "retired_pages/double_bit_retirement/retired_count",
    "retired_pages.pending": "retired_pages/pending_retirement",
    "remapped_rows.uncorrectable": "remapped_rows/remapped_row_unc",
    "remapped_rows.pending": "remapped_rows/remapped_row_pending",
    "remapped_rows.failure": "remapped_rows/remapped_row_failure",
    "gpu_recovery_action": "gpu_recovery_action",
    "reset_status.reset_required": "gpu_reset_status/reset_required",
    "reset_status.drain_and_reset_recommended": "gpu_reset_status/drain_and_reset_recommended",
    "fabric.state": "fabric/state",
    "fabric.status": "fabric/status",
    "fabric.health.summary": "fabric/health/summary",
}
_WORDS = {
    word.lower(): word
    for word in ("Yes", "No", "Enabled", "Disabled", "Active", "N/A", "GPU is lost")
} | {"true": "Yes", "false": "No", "#n/a": "N/A"}


def read(output: str, columns: Sequence[str] = ()) -> SmiReading | None:
    """None if the output has no header, and no `columns` are given in place of one."""
    lines = [line for line in output.splitlines() if not _NOT_A_ROW.match(line)]
    headers = ((at, line) for at, line in enumerate(lines) if _KNOWN_FIELD.search(line.lower()))
    for at, line in islice(headers, _MOST_HEADERS_TRIED):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = [_name(cell) for cell in _cells(line, delimiter)]
            if _is_header(names):
                rows = [_cells(row, delimiter) for row in lines[at + 1 : at + _MAX_ROWS + 2]]
                if rows and output.rstrip(" ").endswith(delimiter):
                    # The output was cut right after a delimiter, so the last cell is missing.
                    del rows[-1][-1:]
                return _table(names, rows)
    if not columns or not lines:
        return None
    delimiter = max(_DELIMITERS, key=lines[0].count)
    rows = [_cells(row, delimiter) for row in lines[: _MAX_ROWS + 1]]
    return _table([_name(column) for column in columns], rows)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _name(cell: str) -> str:
    return cell.partition("[")[0].strip().lower()  # without its unit


def _is_header(names: Sequence[str]) -> bool:
    # A pasted command line also lists fields, but its first cell contains the command.
    return (
        any(map(_KNOWN_FIELD.fullmatch, names))
        and not any("--" in name for name in names)
        and (2 * sum(bool(_FIELD.fullmatch(name)) for name in names) > sum(map(bool, names)))
    )


def _table(names: list[str], rows: list[list[str]]) -> SmiReading:
    gpus: list[Gpu] = []
    flaw, expected = "", 1
    for number, row in enumerate(rows[:_MAX_ROWS], 1):
        header = [_name(cell) for cell in row]
        if header == names:
            continue  # `--loop` repeats the header
        if _is_header(header):
            flaw = "holds a second table with other columns, and only the first was read"
            break
        if not _fits(row, len(names)):
            flaw = flaw or f"is cut off, or its row {number} does not fit its {len(names)} columns"
            continue
        fields = {name: _value(cell) for name, cell in zip(names, row, strict=False)}
        gpus.append(_gpu(len(gpus), fields))
        expected = _integer(fields.get("count", ""), 1)
    if len(rows) > _MAX_ROWS:
        flaw = f"has over {_MAX_ROWS:,} rows, and only those were read"
    elif len(gpus) < expected:
        flaw = flaw or f"is cut off: it shows {len(gpus)} GPUs"
    return SmiReading(tuple(gpus), flaw or _what_is_missing(names, gpus), is_excerpt=not flaw)


def _fits(row: Sequence[str], width: int) -> bool:
    return len(row) >= width and not any(row[width:]) and row[-1].count("[") == row[-1].count("]")


def _what_is_missing(names: Sequence[str], gpus: Sequence[Gpu]) -> str:
    if not any(
        re.match(r"ecc\.errors\.uncorrected\.\w+\.(total|dram|device_m)", name) for name in names
    ):
        return (
            "has no column of uncorrectable errors, such as ecc.errors.uncorrected.volatile.total"
        )
    lacks_counts = any(
        gpu.volatile.uncorrectable is gpu.lifetime.uncorrectable is None for gpu in gpus
    )
    if lacks_counts and "ecc.mode.current" not in names:
        return "gives no ECC counts for a GPU, and has no ecc.mode.current column to say why"
    return ""


def _value(cell: str) -> str:
    """Undo nvidia-smi's brackets and a spreadsheet's formats. Every number here is a count."""
    text = cell.strip("[]'")
    if number := re.fullmatch(r"([0-9]{1,3}(?:[,.' ][0-9]{3}){1,6}|[0-9]+)(?:[.,]00?)?", text):
        return re.sub(r"\D", "", number[1])
    if re.fullmatch(r"[0-9](?:[.,][0-9]{1,20})?[eE]\+[0-9]{1,2}", text):
        return f"{float(text.replace(',', '.')):.0f}"
    return _WORDS.get(text.lower(), text or "(an empty cell)")


def _integer(text: str, default: int) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,4}", text) else default


def _gpu(place: int, fields: Mapping[str, str]) -> Gpu:
    element = Element("gpu", id=fields.get("pci.bus_id") or fields.get("gpu_bus_id", ""))
    SubElement(element, "ecc_errors")
    for name, value in fields.items():
        if path := _path(name, fields):
            _put(element, path, value)
    for period in ("volatile", "aggregate"):
        # Makes `read_card` use the oldest layout.
        _put(element, f"ecc_errors/{period}/double_bit", "")
    gpu = read_queried_card(_integer(fields.get("index", ""), place), element)
    return replace(gpu, lost=True) if "GPU is lost" in fields.values() else gpu


def _path(name: str, fields: Mapping[str, str]) -> str | None:
    if name in _PATHS:
        return _PATHS[name]
    if slowdown := _SLOWDOWN.fullmatch(name):
        return f"clocks_event_reasons/{slowdown[1]}"
    counter = _COUNTER.fullmatch(name)
    if counter is None:
        return None
    # The columns follow the oldest XML layout. Some duplicate others, and are skipped.
    kind, period, memory = counter.groups()
    stem = name.removesuffix(memory)
    if memory.startswith("sram."):
        if memory not in ("sram.parity", "sram.secded") or fields.get(stem + "sram", "").isdigit():
            return None
    elif memory == "dram":
        if fields.get(stem + "device_memory", "").isdigit():
            return None
        memory = "device_memory"
    elif memory == "device_memory" and not fields[name].isdigit() and stem + "dram" in fields:
        return None
    bits = "single_bit" if kind == "corrected" else "double_bit"
    return f"ecc_errors/{period}/{bits}/{memory}"


def _put(element: Element, path: str, value: str) -> None:
    for tag in path.split("/"):
        child = next((existing for existing in element if existing.tag == tag), None)
        element = SubElement(element, tag) if child is None else child
    element.text = value
