"""Pure parsers of whatever nvidia-smi prints: a report in any format, or an error message."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetwatch.guest.nvidia import smi_csv, smi_table, smi_text, smi_xml
from fleetwatch.guest.nvidia.smi_xml import SmiReading
from fleetwatch.model.health import ProbeResult, Symptom, short_bus_id
from fleetwatch.util.text import plain

_FAILED_CALL = r"(?:Unable to (?:determine|get)|Failed to initialize NVML)"
FAILED_CALL = re.compile(rf"{_FAILED_CALL}(?::| the device handle)")  # how most errors begin
# Each entry: the code, the equivalent exit status, nvidia-smi's wording, and our message.
_KNOWN_ERRORS = (
    (
        "gpu.lost",
        15,
        rf"(?:{_FAILED_CALL}.{{0,120}}: )?GPU is lost",
        "a GPU has fallen off the bus",
    ),
    (
        "driver.mismatch",
        18,
        rf"{_FAILED_CALL}: Driver/library version mismatch",
        "NVIDIA's libraries do not match the loaded driver",
    ),
    (
        "driver.needs_reset",
        None,
        rf"{_FAILED_CALL}.{{0,120}}: GPU requires reset",
        "a GPU's driver asks for a reset",
    ),
    ("smi.no_devices", 6, r"No devices were found", "nvidia-smi finds no GPU"),
    ("smi.inforom", 14, r"WARNING: infoROM is corrupt", "nvidia-smi reports a corrupt infoROM"),
)
_OTHER_ERROR = re.compile(
    rf"{_FAILED_CALL} ?(?::|the device handle|the number of|device)"
    r"|NVIDIA-SMI (?:has failed|couldn't find)"
    r"|Field \".{1,80}\" is not a valid field"
    r"|.{0,60}(?:nvidia-smi: (?:command )?not found|Command 'nvidia-smi' not found)"
)

_TIMED_OUT = (124, 137)  # the exit statuses of `timeout`


def read(output: str, status: int | None, result: ProbeResult) -> ProbeResult:
    """Add nvidia-smi's output to the probe's result. A saved file has no exit status."""
    if status in _TIMED_OUT:
        return _with_symptoms(result, Symptom("smi.timeout", "nvidia-smi did not finish in time"))
    if status is None:
        found = read_saved(output, result)
    else:
        # The probe asks for XML. A partial report is discarded, as it would look like missing GPUs.
        reading = smi_xml.read_xml(output) if smi_xml.is_xml(output) else None
        if reading and reading.flaw:
            reading = SmiReading(flaw=reading.flaw)
        found = _combine(output, status, reading, result)
    return found or _with_symptoms(result, _failure(smi_xml.text_around(output), status))


def read_saved(output: str, result: ProbeResult, columns: Sequence[str] = ()) -> ProbeResult | None:
    """Read every report in a paste. None if it has none.

    `columns` names a headerless CSV's columns.
    """
    xml = smi_xml.read_xml(output) if smi_xml.is_xml(output) else None
    table, symptoms, rest = smi_table.read(smi_xml.without_xml(output))
    text = smi_text.read(rest) or smi_text.read_fragment(rest)
    csv = smi_csv.read(smi_text.without_report(rest), () if xml or text or table else columns)
    readings = [reading for reading in (xml, text, csv, table) if reading]
    result = _with_symptoms(result, *symptoms)
    return _combine(output, None, _merged(readings) if readings else None, result)


def _merged(readings: Sequence[SmiReading]) -> SmiReading:
    """What one report leaves out, another in the same paste may show."""
    cards = [gpu for reading in readings for gpu in reading.gpus]
    repairs = {short_bus_id(gpu.bus_id): gpu for gpu in cards if not gpu.repairs_left_out}
    repairs.pop("", None)
    for at, gpu in enumerate(cards):
        if gpu.repairs_left_out and (same := repairs.get(short_bus_id(gpu.bus_id))):
            cards[at] = replace(
                gpu,
                repaired=same.repaired,
                repair_pending=gpu.repair_pending or same.repair_pending,
                repairs_left_out=False,
            )
    most_judged = max((_count(reading) for reading in readings if not reading.flaw), default=0)
    flaws = (
        reading.flaw
        for reading in readings
        if not (reading.is_excerpt and 0 < _count(reading) <= most_judged)
    )
    return SmiReading(tuple(cards), next(filter(None, flaws), ""))


def _count(reading: SmiReading) -> int:
    return len({gpu.index for gpu in reading.gpus})


def _combine(
    output: str, status: int | None, reading: SmiReading | None, result: ProbeResult
) -> ProbeResult | None:
    symptoms = list(_error_symptoms(smi_xml.text_around(output), status))
    if reading is None:
        if not symptoms:
            return None
        only_warned = all(symptom.code == "smi.inforom" for symptom in symptoms)
        reading = SmiReading(flaw="is missing" if only_warned else "")
    if reading.flaw:
        symptoms.append(Symptom("smi.incomplete", f"nvidia-smi's report {reading.flaw}"))
    return _with_symptoms(replace(result, gpus=reading.gpus or None), *symptoms)


def _error_symptoms(lines: Sequence[str], status: int | None) -> Iterator[Symptom]:
    """Messages match only at the start of a line, so that a banner which quotes one is ignored."""
    explained, recognised = not status, set()
    for code, its_status, wording, seen in _KNOWN_ERRORS:
        matching = list(filter(re.compile(wording).match, lines))
        if matching or (status and status == its_status):
            explained |= status == its_status or code != "smi.inforom"
            recognised.update(matching)
            said = plain(" ".join((matching or lines)[:8]), 200)
            yield Symptom(code, seen, {"said": said} if said else {})
    others = [line for line in lines if line not in recognised and _OTHER_ERROR.match(line)]
    if others or not explained:
        yield _failure(others or lines, status)


def _failure(lines: Sequence[str], status: int | None) -> Symptom:
    said = plain(" ".join(lines[:20]), 200).rstrip(".") or "it gave no reason"
    how = "" if status is None else f" with status {status}"
    return Symptom("smi.failed", f"nvidia-smi failed{how}: {said}")


def _with_symptoms(result: ProbeResult, *symptoms: Symptom) -> ProbeResult:
    return replace(result, symptoms=(*result.symptoms, *symptoms))
