"""Read `nvidia-smi -q`, with or without `-d`, by turning its indented text into XML elements."""

import re
from dataclasses import dataclass, field, replace
from xml.etree.ElementTree import Element, SubElement

from fleetwatch.guest.nvidia.smi_xml import SmiReading, read_queried_card
from fleetwatch.model.health import Gpu

_MAX_GPUS = 1024
_HEADING = re.compile(r"GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9])")
_LOOKS_LIKE_A_REPORT = re.compile(
    r"^[ \t]*+(?:=++NVSMI LOG=|Attached GPUs[ \t]++:|(?:ECC Errors|Remapped Rows|Retired Pages)"
    r"[ \t\r]*+$)",
    re.MULTILINE,
)
# What shows of a report that has lost its headings, or has a prefix before each line.
_FRAGMENT = re.compile(
    r"=NVSMI LOG=|[DS]RAM Uncorrectable[\w -]{0,60}: [1-9]"
    r"|(?:Remapping Failure Occurred|SRAM Threshold Exceeded) {0,60}: Yes"
)
_REPORT_LINE = re.compile(
    rf"\s*+(?:=++NVSMI LOG=++|{_HEADING.pattern}|[A-Za-z][\w /().-]{{0,80}}(?:\s:.*+)?)\s*+"
)
# A paste may have lost the indent of its first line, so these are placed by name.
_SECTIONS = ("ecc_mode", "ecc_errors", "retired_pages", "remapped_rows")
# XML names that differ from the text's labels, keyed by "parent/label" or by the label alone.
_TAGS = {
    "gpu/gpu_uuid": "uuid",
    "gpu/mig_device": "mig_devices/mig_device",
    "utilization/gpu": "gpu_util",
    "ecc_mode/current": "current_ecc",
    "mig_device/ecc_errors": "ecc_error_count",
    "ecc_error_count/volatile": "volatile_count",
    "remapped_rows/uncorrectable_error": "remapped_row_unc",
    "remapped_rows/pending": "remapped_row_pending",
    "remapped_rows/remapping_failure_occurred": "remapped_row_failure",
    "retired_pages/single_bit_ecc": "multiple_single_bit_retirement/retired_count",
    "retired_pages/double_bit_ecc": "double_bit_retirement/retired_count",
    "retired_pages/pending": "pending_retirement",
    "retired_pages/pending_page_blacklist": "pending_retirement",
    "processes/process_id": "process_info",
    "sram_uncorrectable_sec_ded": "sram_uncorrectable_secded",
}
# The text has no end marker. In a complete report, the first of each pair implies the second.
_FOLLOWS = (
    ("product_name", "processes"),
    ("platform_info", "capabilities"),
    ("ecc_mode", "ecc_errors"),
    ("ecc_errors/volatile", "ecc_errors/aggregate"),
    ("ecc_errors/volatile/dram_uncorrectable", "ecc_errors/aggregate/dram_uncorrectable"),
    ("ecc_errors/volatile/double_bit", "ecc_errors/aggregate/double_bit/total"),
    ("ecc_errors/aggregate/sram_uncorrectable_parity", ".//sram_threshold_exceeded"),
    ("retired_pages/*", "retired_pages/pending_retirement"),
    ("remapped_rows/*", "remapped_rows/remapped_row_failure"),
)
# A paste may lack the final newline. The last value is then trusted only if it is one of these,
# which cannot be the truncated form of another value.
_WHOLE_VALUE = re.compile(r"0|N/A|None|Yes|No|(?:dis|en)abled|\d+ (?:MiB|bank\(s\))", re.IGNORECASE)


@dataclass(slots=True)
class _Outline:
    """The text's indented sections, as elements."""

    gpus: list[Element] = field(default_factory=list)
    attached: int | None = None  # summed, when a loop printed many reports
    last_value: str = ""


def read(output: str) -> SmiReading | None:
    """None if the output is not in this format."""
    if not _LOOKS_LIKE_A_REPORT.search(output):
        return None
    outline = _outline(output)
    if not 0 < len(outline.gpus) <= _MAX_GPUS:
        return SmiReading(flaw="is cut off before any GPU" if not outline.gpus else "is too long")
    gpus = _cards(outline.gpus)
    if _is_cut_off(outline, output):
        if outline.gpus[-1].find("remapped_rows/remapped_row_failure") is None:
            # The truncated part may show a row remap that accounts for the old errors.
            lifetime = replace(gpus[-1].lifetime, dram_uncorrectable=None)
            gpus[-1] = replace(gpus[-1], lifetime=lifetime)
        return SmiReading(tuple(gpus), f"is cut off in GPU {gpus[-1].index}")
    return SmiReading(tuple(gpus), _what_is_missing(outline), is_excerpt=True)


def read_fragment(output: str) -> SmiReading | None:
    """For output that `read` cannot place: a flaw, so that its counts are not passed over."""
    flaw = "has lost its headings, or has a prefix on each line (save nvidia-smi -q -x)"
    return SmiReading(flaw=flaw) if _FRAGMENT.search(output) else None


def without_report(output: str) -> str:
    """The lines that are not part of a report in this format."""
    if not _LOOKS_LIKE_A_REPORT.search(output):
        return output
    return "\n".join(line for line in output.split("\n") if not _REPORT_LINE.fullmatch(line))


def _cards(elements: list[Element]) -> list[Gpu]:
    places: dict[str | None, int] = {}
    gpus = []
    for element in elements:
        gpu = read_queried_card(places.setdefault(element.get("id"), len(places)), element)
        # Missing ECC counters are reported once, in the report's `flaw`, and not for each card.
        gpus.append(replace(gpu, unreadable="") if element.find("ecc_errors") is None else gpu)
    return gpus


def _outline(output: str) -> _Outline:
    outline = _Outline()
    parents: list[tuple[int, Element]] = []
    for line in output.splitlines():
        if not (text := line.strip()):
            continue
        indent = len(line[: line.index(text[0])].expandtabs(4))
        label, _, value = (part.strip() for part in text.partition(":"))
        tag = "_".join(re.findall(r"[a-z0-9]+", label[:80].lower()))
        heading = _HEADING.fullmatch(text)
        if heading or (tag in _SECTIONS and not outline.gpus):
            outline.gpus.append(Element("gpu", id=heading[1] if heading else ""))
            parents = [(indent if heading else indent - 1, outline.gpus[-1])]
            if heading:
                continue
        if tag == "attached_gpus" and re.fullmatch(r"[0-9]{1,4}", value):
            outline.attached = (outline.attached or 0) + int(value)
        while parents and parents[-1][0] >= indent:
            parents.pop()
        if not parents:
            continue  # the report's head, a prompt or a code fence
        if tag in _SECTIONS and parents[-1][1].tag != "mig_device":
            del parents[1:]
        parents.append((indent, _add(parents[-1][1], tag, value)))
        outline.last_value = value
    return outline


def _add(parent: Element, tag: str, value: str) -> Element:
    for name in (_TAGS.get(f"{parent.tag}/{tag}") or _TAGS.get(tag, tag)).split("/"):
        parent = SubElement(parent, name)
    parent.text = value
    return parent


def _is_cut_off(outline: _Outline, output: str) -> bool:
    first, last = outline.gpus[0], outline.gpus[-1]
    ends_in_a_value = output.rstrip(" ").endswith(outline.last_value)
    processes = last.findall("processes/*")
    return (
        not outline.last_value
        or last.findtext("processes") == "No"  # a truncated "None"
        or (ends_in_a_value and not _WHOLE_VALUE.fullmatch(outline.last_value))
        or (first is not last and bool(len(first)) and last.find(first[-1].tag) is None)
        or (bool(processes) and processes[-1].find("used_gpu_memory") is None)
        or any(
            last.find(path) is not None and last.find(follower) is None
            for path, follower in _FOLLOWS
        )
        or (last.find("ecc_errors/*") is not None and last.find("ecc_errors/aggregate/*") is None)
    )


def _what_is_missing(outline: _Outline) -> str:
    if outline.attached is None:
        return "is an excerpt that does not say how many GPUs there are"
    if outline.attached > len(outline.gpus):
        return f"is cut off, or an excerpt: it shows {len(outline.gpus)} of {outline.attached} GPUs"
    if any(gpu.find("ecc_errors") is None for gpu in outline.gpus):
        return "has no ECC counters, which nvidia-smi -q -x would give"
    return ""
