"""nvidia-smi's own error messages and exit statuses."""

import re
from collections.abc import Iterator, Sequence

from fleetwatch.model.health import Symptom
from fleetwatch.model.text import plain

_CALL = r"(?:Unable to (?:determine|get)|Failed to initialize NVML)"
# Code, the exit status that means the same, its wording, and ours.
_KNOWN = (
    ("gpu.lost", 15, rf"(?:{_CALL}.{{0,120}}: )?GPU is lost", "a GPU has fallen off the bus"),
    (
        "driver.mismatch",
        18,
        rf"{_CALL}: Driver/library version mismatch",
        "NVIDIA's libraries do not match the loaded driver",
    ),
    (
        "driver.needs_reset",
        None,
        rf"{_CALL}.{{0,120}}: GPU requires reset",
        "a GPU's driver asks for a reset",
    ),
    ("smi.no_devices", 6, r"No devices were found", "nvidia-smi finds no GPU"),
    ("smi.inforom", 14, r"WARNING: infoROM is corrupt", "nvidia-smi reports a corrupt infoROM"),
)
_OTHER = re.compile(
    rf"{_CALL} ?(?::|the device handle|the number of|device)"
    r"|NVIDIA-SMI (?:has failed|couldn't find)"
    r"|Field \".{1,80}\" is not a valid field"
    r"|.{0,60}(?:nvidia-smi: (?:command )?not found|Command 'nvidia-smi' not found)"
)


def symptoms(lines: Sequence[str], status: int | None) -> Iterator[Symptom]:
    """A message counts only at the start of a line, so that a banner which cites one does not."""
    explained, heard = not status, set()
    for code, its_status, wording, seen in _KNOWN:
        matching = list(filter(re.compile(wording).match, lines))
        if matching or (status and status == its_status):
            explained |= status == its_status or code != "smi.inforom"
            heard.update(matching)
            said = plain(" ".join((matching or lines)[:8]), 200)
            yield Symptom(code, seen, {"said": said} if said else {})
    others = [line for line in lines if line not in heard and _OTHER.match(line)]
    if others or not explained:
        yield failure(others or lines, status)


def failure(lines: Sequence[str], status: int | None) -> Symptom:
    said = plain(" ".join(lines[:20]), 200).rstrip(".") or "it gave no reason"
    how = "" if status is None else f" with status {status}"
    return Symptom("smi.failed", f"nvidia-smi failed{how}: {said}")
