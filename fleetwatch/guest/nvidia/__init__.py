"""Pure parsers of whatever nvidia-smi prints."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetwatch.guest.nvidia import card, smi_csv, smi_text
from fleetwatch.guest.nvidia.card import SmiReading
from fleetwatch.model.health import ProbeResult, Symptom
from fleetwatch.util.text import plain

# PART nvidia.errors
# nvidia-smi's own error messages and exit statuses.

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


def _error_symptoms(lines: Sequence[str], status: int | None) -> Iterator[Symptom]:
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
        yield _failure(others or lines, status)


def _failure(lines: Sequence[str], status: int | None) -> Symptom:
    said = plain(" ".join(lines[:20]), 200).rstrip(".") or "it gave no reason"
    how = "" if status is None else f" with status {status}"
    return Symptom("smi.failed", f"nvidia-smi failed{how}: {said}")


# PART nvidia

_TIMED_OUT = (124, 137)


def read(output: str, status: int | None, report: ProbeResult) -> ProbeResult:
    """Add nvidia-smi's output to the report. A saved file has no exit status."""
    if status in _TIMED_OUT:
        return _with(report, Symptom("smi.timeout", "nvidia-smi did not finish in time"))
    if status is None:
        found = read_saved(output, report)
    else:
        # The probe asks for XML. Part of a report would pass for missing GPUs.
        reading = card.read_xml(output) if card.is_report(output) else None
        if reading and reading.flaw:
            reading = SmiReading(flaw=reading.flaw)
        found = _combine(output, status, reading, report)
    return found or _with(report, _failure(card.text_around(output), status))


def read_saved(output: str, report: ProbeResult, columns: Sequence[str] = ()) -> ProbeResult | None:
    """None if this is nothing of nvidia-smi's. `columns` name those of a CSV with no header."""
    reading: SmiReading | None
    if card.is_report(output):
        reading = card.read_xml(output)
    else:
        reading = smi_text.read(output) or smi_csv.read(output, columns)
    return _combine(output, None, reading, report)


def _combine(
    output: str, status: int | None, reading: SmiReading | None, report: ProbeResult
) -> ProbeResult | None:
    symptoms = list(_error_symptoms(card.text_around(output), status))
    if reading is None:
        if not symptoms:
            return None
        only_warned = all(symptom.code == "smi.inforom" for symptom in symptoms)
        reading = SmiReading(flaw="is missing" if only_warned else "")
    if reading.flaw:
        symptoms.append(Symptom("smi.incomplete", f"nvidia-smi's report {reading.flaw}"))
    return _with(replace(report, gpus=reading.gpus or None), *symptoms)


def _with(report: ProbeResult, *symptoms: Symptom) -> ProbeResult:
    return replace(report, symptoms=(*report.symptoms, *symptoms))
