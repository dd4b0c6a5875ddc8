"""Pure parsers of whatever nvidia-smi prints."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.guest.nvidia import errors, smi_csv, smi_text, smi_xml
from fleetwatch.guest.nvidia.reading import Reading
from fleetwatch.model.health import Symptom
from fleetwatch.model.report import Report

_TIMED_OUT = (124, 137)


def read(output: str, status: int | None, report: Report) -> Report:
    """Add nvidia-smi's output to the report. A saved file has no exit status."""
    if status in _TIMED_OUT:
        return _with(report, Symptom("smi.timeout", "nvidia-smi did not finish in time"))
    if status is None:
        found = read_saved(output, report)
    else:
        # The probe asks for XML. Part of a report would pass for missing GPUs.
        reading = smi_xml.read(output) if smi_xml.is_report(output) else None
        if reading and reading.flaw:
            reading = Reading(flaw=reading.flaw)
        found = _combine(output, status, reading, report)
    return found or _with(report, errors.failure(smi_xml.text_around(output), status))


def read_saved(output: str, report: Report, columns: Sequence[str] = ()) -> Report | None:
    """None if this is nothing of nvidia-smi's. `columns` name those of a CSV with no header."""
    reading: Reading | None
    if smi_xml.is_report(output):
        reading = smi_xml.read(output)
    else:
        reading = smi_text.read(output) or smi_csv.read(output, columns)
    return _combine(output, None, reading, report)


def _combine(
    output: str, status: int | None, reading: Reading | None, report: Report
) -> Report | None:
    symptoms = list(errors.symptoms(smi_xml.text_around(output), status))
    if reading is None:
        if not symptoms:
            return None
        only_warned = all(symptom.code == "smi.inforom" for symptom in symptoms)
        reading = Reading(flaw="is missing" if only_warned else "")
    if reading.flaw:
        symptoms.append(Symptom("smi.incomplete", f"nvidia-smi's report {reading.flaw}"))
    return _with(replace(report, gpus=reading.gpus or None), *symptoms)


def _with(report: Report, *symptoms: Symptom) -> Report:
    return replace(report, symptoms=(*report.symptoms, *symptoms))
