"""Faults in the kernel's log.

Every pattern is matched from the start of the message. Further along stand process names and
paths, which any user of the machine can choose.
"""

import re
from collections.abc import Iterable

from fleetwatch.guest.logs.lines import LONGEST_LINE, SymptomCounter, is_mild, split_prefix
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.probe_result import recovery_code, short_bus_id
from fleetwatch.model.rules import XIDS
from fleetwatch.util.text import plain

# Every line that matters holds one of these. None has a character that is special to grep.
KEYWORDS = (
    "NVRM: ",
    "SXid ",
    "mce: ",
    "Hardware Error",
    "Memory failure: ",
    "EDAC ",
    " error, dev ",
    "I/O error",
    "-fs error",
    "ut of memory: Kill",
)
PREFILTER = "|".join(KEYWORDS)
# Without the driver's other lines, which a sick card logs whenever nvidia-smi opens it.
URGENT_PREFILTER = PREFILTER.replace("NVRM: ", "NVRM: Xid|fallen off the bus")

_BUS = r"(?P<bus>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2})?)"
# Without the comma, a 13 may be what is left of a 136.
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_BUS}[^()]{{0,40}}\): (?P<number>[0-9]{{1,4}}),")
_SXID = re.compile(
    rf"(?:nvidia-nvswitch\d*: )?SXid \((?:PCI:)?{_BUS}[^()]{{0,40}}\): "
    r"(?P<number>[0-9]{1,6}), (?P<severity>Fatal|Non-fatal)?"
)
_NAMES_GPU = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_BUS}")
_BEGUN = re.compile(r"NVRM: (?:X|The NVIDIA GPU|\(PCI ID)|(?:nvidia-nvswitch\d*: )?SXid")
_NEW_ACTION = re.compile(r"action changed from .{0,60} to 0x\w+ \(([^()]{1,60})\)")
_RECOVERY_XID = 154
_CURED_BY_A_RESET = [
    f"xid.{number}" for number, xid in XIDS.items() if xid.rule.verdict is Verdict.REBOOT
]

_HOST_FAULTS = (
    (
        "kernel.memory_uncorrected",
        "an uncorrected error in host memory",
        r"mce: Uncorrected hardware memory error|Memory failure: 0x|EDAC \w+: \d+ UE ",
    ),
    ("kernel.memory_corrected", "a corrected error in host memory", r"EDAC \w+: \d+ CE "),
    ("kernel.machine_check", "a machine check", r"(?:mce: |\{\d+\})?\[Hardware Error\]"),
    (
        "kernel.io_error",
        "a disk or file system error",
        # Cloud images probe a floppy and an empty DVD drive in every boot.
        r"(?:(?:\w+_request|print_req_error): )?(?:I/O|critical \w+) error, dev (?!fd|sr|loop)"
        r"|Buffer I/O error on dev(?:ice)? (?!fd|sr|loop)"
        r"|EXT\d-fs error|XFS \([\w-]+\): (?:\w+ )?I/O error",
    ),
    (
        "kernel.oom_kill",
        "that it killed a process for want of memory",
        r"(?:Memory cgroup o|O)ut of memory: Kill",
    ),
)
_HOST_FAULT = re.compile("|".join(f"({pattern})" for _, _, pattern in _HOST_FAULTS))


def symptoms(lines: Iterable[str]) -> list[Symptom]:
    """What the lines of one boot show: one symptom for each code and GPU."""
    return read(lines).symptoms()


def read(lines: Iterable[str]) -> "KernelLog":
    boot = KernelLog()
    for line in lines:
        boot.read(split_prefix(line[:LONGEST_LINE]).message)
    return boot


def is_cut(message: str) -> bool:
    """Whether a log that ends with this message stops in the middle of a fault."""
    if _XID.match(message):
        return False
    if sxid := _SXID.match(message):
        return not sxid["severity"] and "Fatal".startswith(message[sxid.end() :])
    return bool(_BEGUN.match(message)) and "fallen off the bus" not in message


class KernelLog:
    def __init__(self) -> None:
        self._tally = SymptomCounter()
        self.recovered: set[str] = set()  # bus ids of the cards that a reset has cured
        self._named = ""  # the GPU in the first line of a message that spans three

    def read(self, message: str) -> None:
        if xid := _XID.match(message):
            self._xid(int(xid["number"]), short_bus_id(xid["bus"]), message)
        elif sxid := _SXID.match(message):
            self._sxid(sxid, message)
        elif fault := _HOST_FAULT.match(message):
            code, seen, _ = _HOST_FAULTS[(fault.lastindex or 0) - 1]
            self._tally.add(code, f"the kernel logged {seen}", message)
        elif quoted := _XID.search(message):
            if not is_mild(f"xid.{int(quoted['number'])}"):
                seen = f"a line quotes Xid {quoted['number']}, but not as the kernel writes it"
                self._tally.add("kernel.quoted", seen, message)
        elif message.startswith("NVRM: "):
            self._driver(message)

    def symptoms(self) -> list[Symptom]:
        return [
            symptom
            for symptom in self._tally.symptoms()
            if symptom.code != "kernel.off_the_bus"
            or not self._tally.has("xid.79", symptom.evidence.get("bus_id", ""))
        ]

    def _xid(self, number: int, bus_id: str, message: str) -> None:
        code, meaning = f"xid.{number}", XIDS[number].meaning if number in XIDS else ""
        if number == _RECOVERY_XID and (change := _NEW_ACTION.search(message)):
            # The latest action replaces the one before: the GPU may have been reset since.
            for earlier in ("driver.needs_reset", "driver.needs_drain", "driver.recovery"):
                if earlier != recovery_code(change[1]):
                    self._tally.withdraw(earlier, bus_id)
            if change[1] == "None":
                for cured in _CURED_BY_A_RESET:
                    self._tally.withdraw(cured, bus_id)
                self.recovered.add(bus_id)
                return
            code, meaning = recovery_code(change[1]), f'its driver asks for "{plain(change[1])}"'
        seen = f"GPU {bus_id} logged Xid {number}" + (f" ({meaning})" if meaning else "")
        self._tally.add(code, seen, message, bus_id)

    def _sxid(self, sxid: re.Match[str], message: str) -> None:
        if not sxid["severity"]:
            return  # a register dump that follows the event
        code = "sxid.fatal" if sxid["severity"] == "Fatal" else "sxid.nonfatal"
        bus_id = short_bus_id(sxid["bus"])
        seen = f"NVSwitch {bus_id} logged a {sxid['severity'].lower()} SXid {sxid['number']}"
        self._tally.add(code, seen, message, bus_id)

    def _driver(self, message: str) -> None:
        named = _NAMES_GPU.match(message)
        bus_id = short_bus_id(named["bus"]) if named else ""
        if message.startswith("NVRM: The NVIDIA GPU"):
            self._named = bus_id
        if message.startswith("NVRM: fallen off the bus"):
            self._off_the_bus(self._named, message)
        elif named and "fallen off the bus" in message:
            self._off_the_bus(bus_id, message)
        elif named and "RmInitAdapter failed" in message:
            seen = f"the driver could not start GPU {bus_id}"
            self._tally.add("kernel.gpu_init_failed", seen, message, bus_id)

    def _off_the_bus(self, bus_id: str, message: str) -> None:
        gpu = f"GPU {bus_id}" if bus_id else "a GPU"
        self._tally.add("kernel.off_the_bus", f"{gpu} has fallen off the bus", message, bus_id)
