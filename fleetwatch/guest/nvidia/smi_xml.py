"""Read `nvidia-smi -q -x`.

`read_card` also serves the text and CSV readers, which build the same `<gpu>` element. It searches
for elements, since NVIDIA promises no stable layout.
"""

import re
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element, ParseError, fromstring

from fleetwatch.model.health import EccCounts, Gpu
from fleetwatch.util.text import plain

_OPEN, _CLOSE = "<nvidia_smi_log>", "</nvidia_smi_log>"
_MAX_GPUS = 64
# Process names are printed raw, and one odd name must not hide a fault.
_PROCESS_NAME = re.compile(r"<process_name>(?:(?!<process_name>).){0,4096}?</process_name>")

_PENDING_FLAGS = (
    "remapped_rows/remapped_row_pending",
    "retired_pages/pending_retirement",
    "retired_pages/pending_blacklist",
)
_HEALTH_FIELDS = (
    "ecc_mode/current_ecc",
    "ecc_errors",
    "ecc_errors/volatile//*",
    "ecc_errors/aggregate//*",
    "remapped_rows",
    "remapped_rows/remapped_row_failure",
    *_PENDING_FLAGS,
)
# Any leaf can hold an error message in place of its value. These texts are not such messages.
_HARMLESS = re.compile(
    r"|\d{1,20}|N/A|Yes|No|Enabled|Disabled|.*deprecated.*|Not Supported",
    re.ASCII | re.IGNORECASE,
)
_ALREADY_PLAIN = re.compile(r"[!-~]{0,60}|Not Active")  # most are, and `plain` is slow
_NUMBER = re.compile(r"[0-9]{1,20}")
_SWITCH = {"Enabled": True, "Disabled": False}
_NEEDS_RESET = "GPU requires reset"
# Idling and the software power cap are normal.
_SLOWDOWNS = {
    "hw_slowdown": "hardware slowdown",
    "hw_thermal_slowdown": "hardware thermal slowdown",
    "hw_power_brake_slowdown": "power brake",
    "sw_thermal_slowdown": "software thermal slowdown",
}


@dataclass(frozen=True, slots=True)
class SmiReading:
    """The GPUs parsed from nvidia-smi's output, in any format."""

    gpus: tuple[Gpu, ...] = ()
    flaw: str = ""  # why the report is incomplete; completes "the report ..."
    is_excerpt: bool = False  # its only flaw is what the query left out


def is_xml(output: str) -> bool:
    return _OPEN in output or "<!DOCTYPE nvidia_smi_log" in output


def text_around(output: str) -> list[str]:
    """Errors and warnings, which nvidia-smi prints as plain text even when asked for XML."""
    lines = (line.strip() for line in without_xml(output).splitlines())
    return [line for line in lines if line and not line.startswith("<")]


def without_xml(output: str) -> str:
    before, *documents = output.split(_OPEN)
    after = (document.rpartition(_CLOSE)[2] for document in documents if _CLOSE in document)
    return "\n".join((before, *after))


def read_xml(output: str) -> SmiReading:
    """Read every XML document in the output, since `--loop` prints many."""
    gpus: list[Gpu] = []
    for document in _PROCESS_NAME.sub("", output).split(_OPEN)[1:] or [""]:
        reading = _read_document(document)
        gpus += reading.gpus
        if reading.flaw:
            return SmiReading(tuple(gpus), reading.flaw)
    return SmiReading(tuple(gpus))


def _read_document(text: str) -> SmiReading:
    body, closed, _ = text.partition(_CLOSE)
    if not closed:
        return SmiReading(flaw="is cut off")
    if "xmlns" in body:  # the parser would copy a long namespace into every tag
        return SmiReading(flaw="is not nvidia-smi's XML")
    try:
        # A DTD must come before the root, so the guest can define no entity here.
        root = fromstring(_OPEN + body + _CLOSE)
    except (ParseError, ValueError):
        return SmiReading(flaw="is not well-formed XML")
    elements = root.findall("gpu")
    # `attached_gpus` is not checked, because with `-i` it exceeds the number of GPUs shown. The PCI
    # probe detects a missing card.
    if not 0 < len(elements) <= _MAX_GPUS:
        return SmiReading(flaw=f"describes {len(elements)} GPUs")
    driver = _fact(root, "driver_version")
    cards = (read_card(index, element) for index, element in enumerate(elements))
    return SmiReading(tuple(replace(card, driver=driver) for card in cards))


def read_card(index: int, gpu: Element) -> Gpu:
    uuid = _text(gpu, "uuid")
    licence = _text(gpu, "vgpu_software_licensed_product/license_status")
    processes = gpu.find("processes")
    health = [_clean(leaf.text) for path in _HEALTH_FIELDS for leaf in gpu.iterfind(path)]
    return Gpu(
        index=index,
        name=_text(gpu, "product_name"),
        uuid=uuid if uuid.startswith("GPU-") else "",
        bus_id=plain(gpu.get("id", ""), 40),
        ecc_enabled=_SWITCH.get(_text(gpu, "ecc_mode/current_ecc")),
        volatile=_counts(gpu, "volatile"),
        lifetime=_counts(gpu, "aggregate"),
        repaired=(_number(gpu, "remapped_rows/remapped_row_unc") or 0)
        + (_number(gpu, "retired_pages/double_bit_retirement/retired_count") or 0),
        retired_pages=sum(
            _number(kind, "retired_count") or 0 for kind in gpu.iterfind("retired_pages/*")
        ),
        repair_pending=any(_flag(gpu, path) for path in _PENDING_FLAGS),
        unit_repair_pending=_flag(gpu, ".//channel_repair_pending")
        or _flag(gpu, ".//tpc_repair_pending"),
        unrepairable=_flag(gpu, ".//unrepairable_memory"),
        remap_failed=_flag(gpu, "remapped_rows/remapped_row_failure"),
        sram_threshold_exceeded=_flag(gpu, "ecc_errors/aggregate/sram_threshold_exceeded"),
        has_sram_threshold=_text(gpu, "ecc_errors/aggregate/sram_threshold_exceeded")
        in ("Yes", "No"),
        lost=any(text.strip() == "GPU is lost" for text in gpu.itertext()),
        recovery_action=_recovery_action(gpu, health),
        slowdowns=_slowdowns(gpu),
        licence_fault=licence if licence.startswith("Unlicensed") else "",
        fabric_fault=_fabric_fault(gpu),
        virtual=_text(gpu, "gpu_virtualization_mode/virtualization_mode").upper() == "VGPU",
        unreadable=_unreadable(gpu, health),
        busy=None if processes is None or _text(gpu, "processes") else _has_work(processes),
        utilization=percent(_text(gpu, "utilization/gpu_util")),
        clock=megahertz(_text(gpu, "clocks/sm_clock")),
        serial=_fact(gpu, "serial"),
        vbios=_fact(gpu, "vbios_version"),
        persistent=_SWITCH.get(_text(gpu, "persistence_mode")),
    )


def read_queried_card(index: int, gpu: Element) -> Gpu:
    """Read a card from a query that may have chosen its fields."""
    shows_repairs = (
        gpu.find("remapped_rows/remapped_row_unc") is not None
        or _text(gpu, "remapped_rows") == "N/A"
        or _number(gpu, "retired_pages/double_bit_retirement/retired_count") is not None
        or (
            gpu.find("retired_pages") is not None and gpu.find("processes") is not None
        )  # all of -q
    )
    return replace(read_card(index, gpu), repairs_left_out=not shows_repairs)


def percent(text: str) -> int | None:
    number = re.fullmatch(r"(100|[0-9]{1,2}) ?%?", text)
    return int(number[1]) if number else None


def megahertz(text: str) -> int | None:
    number = re.fullmatch(r"([0-9]{1,5}) MHz", text)
    return int(number[1]) if number else None


def _fact(element: Element, path: str) -> str:
    """A serial or version number. Empty if "N/A" or an error message stands in its place."""
    text = _text(element, path)
    return text if re.fullmatch(r"[0-9][0-9A-Za-z.-]*", text) else ""


def _counts(gpu: Element, period: str) -> EccCounts:
    def total(*names: str) -> int | None:
        return _sum([_number(gpu, f"ecc_errors/{period}/{name}") for name in names])

    if gpu.find(f"ecc_errors/{period}/double_bit") is not None:  # Volta and older
        dram, sram = _by_memory(gpu, f"ecc_errors/{period}/double_bit")
        return EccCounts(dram, sram, *_by_memory(gpu, f"ecc_errors/{period}/single_bit"))
    sram = total("sram_uncorrectable", "sram_uncorrectable_parity", "sram_uncorrectable_secded")
    if period == "volatile" and not sram:  # with MIG, errors may be counted only for each slice
        slices = gpu.iterfind("mig_devices/mig_device/ecc_error_count/volatile_count")
        sram = _sum([sram, *(_number(counts, "sram_uncorrectable") for counts in slices)])
    return EccCounts(
        total("dram_uncorrectable"), sram, total("dram_correctable"), total("sram_correctable")
    )


def _by_memory(gpu: Element, path: str) -> tuple[int | None, int | None]:
    """The error counts in DRAM and on the chip. `total` is the sum of its sibling elements."""
    numbers = {leaf.tag: _number(leaf, ".") for leaf in gpu.iterfind(f"{path}/*")}
    total, dram = numbers.pop("total", None), numbers.pop("device_memory", None)
    sram = _sum(list(numbers.values()))
    if total is not None:
        dram = max(dram or 0, total - (sram or 0))
    return dram, sram


def _unreadable(gpu: Element, health: list[str]) -> str:
    """The first error message in the GPU's health fields, or "nothing" if it has no counters."""
    if gpu.find("ecc_errors") is None:
        return "nothing"
    return next((text for text in health if not _HARMLESS.fullmatch(text)), "")


def _recovery_action(gpu: Element, health: list[str]) -> str:
    action = _text(gpu, "gpu_recovery_action")
    if action.startswith(("Reset", "Reboot", "Drain", "Recover", "GPU Reset", "Node Reboot")):
        return action
    if _flag(gpu, "gpu_reset_status/reset_required") or _NEEDS_RESET in (action, *health):
        return "Reset"
    return "Drain and Reset" if _flag(gpu, "gpu_reset_status/drain_and_reset_recommended") else ""


def _slowdowns(gpu: Element) -> tuple[str, ...]:
    reasons = (
        *gpu.iterfind("clocks_event_reasons//*"),
        *gpu.iterfind("clocks_throttle_reasons//*"),
    )
    active = {
        reason.tag.rpartition("reason_")[2] for reason in reasons if _clean(reason.text) == "Active"
    }
    return tuple(cause for tag, cause in _SLOWDOWNS.items() if tag in active)


def _fabric_fault(gpu: Element) -> str:
    state, status = _text(gpu, "fabric/state"), _text(gpu, "fabric/status")
    if state in ("In Progress", "Not Started"):
        return state
    if state == "Completed" and status != "Success" and not _HARMLESS.fullmatch(status):
        return status
    return "Unhealthy" if _text(gpu, "fabric/health/summary") == "Unhealthy" else ""


def _has_work(processes: Element) -> bool:
    # A display server (type G) is always running, so it does not count as work.
    return any(_text(process, "type") != "G" for process in processes.iterfind("process_info"))


def _text(element: Element, path: str) -> str:
    return _clean(element.findtext(path))


def _clean(text: str | None) -> str:
    text = (text or "").strip()
    return text if _ALREADY_PLAIN.fullmatch(text) else plain(text, 80)


def _number(element: Element, path: str) -> int | None:
    text = _text(element, path)
    return int(text) if _NUMBER.fullmatch(text) else None


def _flag(element: Element, path: str) -> bool:
    text = _text(element, path)
    return text == "Yes" or bool(_NUMBER.fullmatch(text) and int(text))


def _sum(numbers: list[int | None]) -> int | None:
    known = [number for number in numbers if number is not None]
    return sum(known) if known else None
