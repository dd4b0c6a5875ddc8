"""Read the table that `nvidia-smi` prints with no options.

Each GPU has two or three rows of three cells. The first row has its name, its bus id and this
boot's count of uncorrectable errors. Any field may read "ERR!". With MIG, that count may read "On",
and a second table then has a count for each MIG device.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetwatch.guest.nvidia.smi_xml import SmiReading
from fleetwatch.model.health import EccCounts, Gpu, Symptom
from fleetwatch.util.text import plain

_MAX_GPUS = 1024
_ERROR = "ERR!"
_TITLE = re.compile(r"\| ?NVIDIA-SMI \d")
_BORDER = re.compile(r"[+|][-=+|]{20,}")
# A job's logger, or pdsh, may have put its prefix before each line.
_TABLE_LINE = re.compile(r"(?:\|.*\||\+[-=+]{20,})\s*+$")
_FIRST_ROW = re.compile(
    r"\|\s*+(?P<index>\d{1,4})\s++(?P<name>[^|]{1,80}?)\s++(?:On|Off|N/A|ERR!|TCC|WDDM|MCDM)\s*+"
    r"\|\s*+(?P<bus>[0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7}|ERR!|N/A)[^|]{0,40}\|(?P<ecc>[^|]{1,60})\|"
)
_MIG_ROW = re.compile(
    r"\|\s*+(?P<index>\d{1,4})(?:\s++\d{1,4}){3}\s*+\|[^|]{1,60}\|\s*+\d{1,4}\s++(?P<ecc>[^|]{1,60})\|"
)
# Every GPU's first row has this cell, even when a paste has wrapped or joined the rows.
_BUS_CELL = re.compile(r"\| {0,9}[0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7} {1,9}(?:On|Off|N/A|ERR!) ?\|")
_COUNT = r"[0-9]{1,20}"
_NO_COUNT = ("On", "Off", "N/A")
_LONGEST_LINE = 400


class TableReading(NamedTuple):
    """What the tables in a paste show, and the text that is left without them."""

    reading: SmiReading | None
    symptoms: list[Symptom]
    rest: str


@dataclass(slots=True)
class _Card:
    """One GPU's rows."""

    first_row: re.Match[str]
    rows: list[str] = field(default_factory=list)
    mig_counts: list[str] = field(default_factory=list)


def is_in(output: str) -> bool:
    """Whether the output has any of the table, readable or not."""
    return bool(_TITLE.search(output) or _BUS_CELL.search(output))


def read(output: str) -> TableReading:
    if "|" not in output:
        return TableReading(None, [], output)
    cards: list[_Card] = []
    latest: dict[str, _Card] = {}  # by index, since a paste may have several tables
    rest, is_open = [], False
    for line in output.split("\n"):
        row = _TABLE_LINE.search(line) if len(line) <= _LONGEST_LINE and may_be_row(line) else None
        if row is None:
            rest.append(line)
        elif first_row := _FIRST_ROW.match(row[0]):
            cards.append(_Card(first_row, [row[0]]))
            latest[first_row["index"]], is_open = cards[-1], True
        elif _BORDER.match(row[0]):
            is_open = False
        elif mig := _MIG_ROW.match(row[0]):
            if card := latest.get(mig["index"]):
                card.mig_counts.append(mig["ecc"].strip())
        elif is_open:
            cards[-1].rows.append(row[0])
    if not cards:
        return TableReading(None, [], output)
    flaw = "is cut off inside a GPU's rows" if is_open else ""
    if len(cards) > _MAX_GPUS:
        flaw = f"has over {_MAX_GPUS:,} GPUs, and only those were read"
    elif len(_BUS_CELL.findall(output)) > sum(
        bool(_BUS_CELL.search(card.rows[0])) for card in cards
    ):
        flaw = "has a GPU's row that cannot be read"
    elif not (flaw or _TITLE.search(output)):
        flaw = "is an excerpt of the table, which may not show every GPU"
    gpus = tuple(map(_gpu, cards[:_MAX_GPUS]))
    symptoms = [found for pair in zip(gpus, cards, strict=False) for found in _symptoms(*pair)]
    return TableReading(SmiReading(gpus, flaw), symptoms, "\n".join(rest))


def may_be_row(line: str) -> bool:
    return line.rstrip().endswith(("|", "+"))


def _gpu(card: _Card) -> Gpu:
    ecc = card.first_row["ecc"].strip(" *")  # a star marks a change of mode at the next reboot
    cells = (ecc, *card.mig_counts)
    counts = [int(cell) for cell in cells if re.fullmatch(_COUNT, cell)]
    unread = (cell for cell in cells if not re.fullmatch(_COUNT, cell) and cell not in _NO_COUNT)
    return Gpu(
        index=int(card.first_row["index"]),
        name=plain(" ".join(card.first_row["name"].split())),
        bus_id=card.first_row["bus"] if ":" in card.first_row["bus"] else "",
        ecc_enabled=False if ecc == "Off" else True if counts else None,
        volatile=EccCounts(dram_uncorrectable=max(counts, default=None)),
        unreadable=plain(next(unread, "")),
        repairs_left_out=True,
    )


def _symptoms(gpu: Gpu, card: _Card) -> Iterator[Symptom]:
    evidence = {"gpu": gpu.index, "bus_id": gpu.bus_id}
    hint = "(nvidia-smi -q -x says more)"
    if not gpu.unreadable and any(_ERROR in row for row in card.rows):
        seen = f'GPU {gpu.index} shows "{_ERROR}" in place of a reading {hint}'
        yield Symptom("smi.field_error", seen, evidence)
    if gpu.ecc_enabled is None and not gpu.unreadable:
        yield Symptom("smi.no_counters", f"GPU {gpu.index} shows no ECC count {hint}", evidence)
