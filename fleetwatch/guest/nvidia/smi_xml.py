"""Read `nvidia-smi -q -x`."""

import re
from xml.etree.ElementTree import ParseError

from defusedxml.ElementTree import fromstring

from fleetwatch.guest.nvidia import card
from fleetwatch.guest.nvidia.card import SmiReading
from fleetwatch.model.probe_result import Gpu

_OPEN, _CLOSE = "<nvidia_smi_log>", "</nvidia_smi_log>"
_MAX_GPUS = 64
# Process names are printed raw, and one odd name must not hide a fault.
_PROCESS_NAME = re.compile(r"<process_name>(?:(?!<process_name>).){0,4096}?</process_name>")


def is_report(output: str) -> bool:
    return _OPEN in output or "<!DOCTYPE nvidia_smi_log" in output


def text_around(output: str) -> list[str]:
    """Errors and warnings, which nvidia-smi prints as plain text even when asked for XML."""
    before, _, rest = output.partition(_OPEN)
    after = rest.rpartition(_CLOSE)[2] if _CLOSE in rest else ""
    lines = (line.strip() for line in (*before.splitlines(), *after.splitlines()))
    return [line for line in lines if line and not line.startswith("<")]


def read(output: str) -> SmiReading:
    """Under `--loop` there are many documents, and each counts."""
    gpus: list[Gpu] = []
    for document in _PROCESS_NAME.sub("", output).split(_OPEN)[1:] or [""]:
        reading = _document(document)
        gpus += reading.gpus
        if reading.flaw:
            return SmiReading(tuple(gpus), reading.flaw)
    return SmiReading(tuple(gpus))


def _document(text: str) -> SmiReading:
    body, closed, _ = text.partition(_CLOSE)
    if not closed:
        return SmiReading(flaw="is cut off")
    try:
        root = fromstring(_OPEN + body + _CLOSE, forbid_dtd=True)
    except (ParseError, ValueError):
        return SmiReading(flaw="is not well-formed XML")
    elements = root.findall("gpu")
    # `attached_gpus` may be higher in a whole report, as under `-i`. The PCI bus is the witness.
    if not 0 < len(elements) <= _MAX_GPUS:
        return SmiReading(flaw=f"describes {len(elements)} GPUs")
    return SmiReading(
        tuple(card.read_card(index, element) for index, element in enumerate(elements))
    )
