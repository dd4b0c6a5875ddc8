"""Find faults in the kernel's log."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from fleetwatch.guest.logs import kernel_faults
from fleetwatch.guest.logs.kernel_faults import BUS
from fleetwatch.guest.logs.symptoms import LONGEST_LINE, MOST_SYMPTOMS, SymptomCounter, is_mild
from fleetwatch.model.health import Symptom, Verdict, recovery_code, short_bus_id
from fleetwatch.model.rules import NVLINK5_XIDS, RULES, XIDS
from fleetwatch.util.text import plain

_PREFIX = re.compile(
    r"""
    \s*+
    (?: kern\ *:\w+\ *:\ *                                   # dmesg --decode
      | <[0-7]>                                              # dmesg --raw
      | [0-7],\d+,\d+,[^;\s]{1,40};                          # /dev/kmsg
      | (?: [\w./-]{1,80}: )??                               # grep's file name
        (?: (?: \w{2,5}\.?\ +\d\d?\ [\d:.]{8,15}             # syslog, and the journal's styles
              | \d{4}-\d\d-\d\d[T\ ][\d:.+Z-]{8,24}
              | \w{3}\ [\d-]{10}\ [\d:]{8}\ \S{1,6}
              | \d{10}\.\d{6}
              | \[\ *(?P<monotonic>\d{1,10}\.\d{6})\]
            )\s+ (?: [\w.-]{1,255}\s+ )?? (?: kern\.\w+\ )?  # the host
        )? kernel:\s+
    )?
    (?: \[\ *(?P<uptime>\d{1,10}\.\d{6})(?:\ *<[\d.\ ]+>)?\]
      | \[(?:\w{2,5}\.?\ +){2}\d\d?\ [\d:]{8}\ \d{4}\]       # dmesg --ctime
      | \[(?:\w{3}\ ?\d\d?\ \d\d:\d\d|\ *[+<][\d.\ ]+>?)\]   # dmesg --reltime, --show-delta
      | \d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-][\d:]{4,5}         # dmesg --time-format=iso
    )?
    (?: \ ?\[\ *[TC]\d+\] )?                                 # the calling thread
    \s*
    """,
    re.VERBOSE,
)

# Every line about a fault contains one of these. None has a character that is special to grep.
KERNEL_KEYWORDS = ("NVRM: ", "SXid ", *kernel_faults.KEYWORDS)
KERNEL_PREFILTER = "|".join(KERNEL_KEYWORDS)
_RESET_REQUIRED = "NV_ERR_RESET_REQUIRED"
# For the tripwire. It omits the driver's other lines, because a faulty card logs those whenever
# nvidia-smi opens it, and each probe would then trigger the next.
URGENT_PREFILTER = KERNEL_PREFILTER.replace(
    "NVRM: ", f"NVRM: Xid|fallen off the bus|{_RESET_REQUIRED}"
)

_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{BUS}[^()]{{0,40}}\): (?P<number>[0-9]{{1,4}})(?:,|\s*$)")
_SXID = re.compile(
    rf"(?:nvidia-nvswitch\d*: )?SXid \((?:PCI:)?{BUS}[^()]{{0,40}}\): "
    r"(?P<number>[0-9]{1,6}), (?P<severity>Fatal|Non-fatal)?"
)
_NAMES_GPU = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{BUS}")
_FAULT_START = re.compile(r"NVRM: (?:X|The NVIDIA GPU|\(PCI ID)|(?:nvidia-nvswitch\d*: )?SXid")
_NVIDIA_FAULT = (
    rf"NVRM: .{{0,200}}(?:fallen off the bus|{_RESET_REQUIRED})|SXid \(.{{1,60}}\): \d+, Fatal"
)
_NEW_ACTION = re.compile(r"action changed from .{0,60} to 0x\w+ \(([^()]{1,60})\)")
_CLEAN_UP_XID, _NVLINK_XID, _RECOVERY_XID = 45, 74, 154
_EARLIER_XID = re.compile(r"caused by previous Xid ([0-9]{1,4})\s*$")
# The name of a process comes earlier in the line, and is too short to hold either of these.
_NVLINK5_SEVERITY = re.compile(r" (Fatal|Nonfatal) +XC ?\d+ +i\d+ +Link")
_BARE_SEVERITY = re.compile(r", [A-Z][\w/]{1,60} +(Fatal|Nonfatal)\b[^,]*$")  # in a shortened line
_REGISTERS = re.compile(r"link \d+ ?\((0x[0-9a-f]{1,8})(?:, 0x0+){6}\)", re.IGNORECASE)
_IGNORABLE_BITS = 1 << 0 | 1 << 23 | 1 << 30  # of an Xid 74's first register, by NVIDIA's catalogue
_RECOVERY_CODES = frozenset(("driver.needs_reset", "driver.needs_drain", "driver.recovery"))
_FIXED_BY_A_RESET = frozenset(
    code for code, rule in RULES.items() if rule.verdict is Verdict.REBOOT
)


class LogLine(NamedTuple):
    """A line of the kernel's log, without its prefix."""

    message: str
    stamped: bool  # the line had a prefix that only kernel logs have
    uptime: float | None


def split_prefix(line: str) -> LogLine:
    """Remove the prefix that dmesg, the journal or syslog puts before a kernel message.

    Any other prefix stays, so that a program which quotes the kernel is not mistaken for the
    kernel.
    """
    prefix = _PREFIX.match(line)
    assert prefix  # every part is optional
    uptime = prefix["uptime"] or prefix["monotonic"]
    return LogLine(line[prefix.end() :], bool(prefix[0].strip()), float(uptime) if uptime else None)


class KernelLog:
    """The faults in one boot's kernel log.

    Every pattern is matched from the start of the message, because the rest can contain process
    names and paths, which any user of the machine can choose.
    """

    def __init__(self) -> None:
        self._counter = SymptomCounter()
        self.recovered: set[str] = set()  # bus ids of the devices that a reset has fixed
        self._pending_bus_id = ""  # the GPU named in the first line of a three-line message
        self._is_pcie_error_fatal = False  # the latest one, whose report takes several lines

    def read(self, message: str) -> None:
        if not has_kernel_keyword(message):
            return
        if xid := _XID.match(message):
            self._read_xid(int(xid["number"]), short_bus_id(xid["bus"]), message)
        elif sxid := _SXID.match(message):
            self._read_sxid(sxid, message)
        elif matched := kernel_faults.match(message):
            self._read_fault(*matched, message)
        elif quoted := _XID.search(message):
            if not is_mild(f"xid.{int(quoted['number'])}"):
                seen = f"a line quotes Xid {quoted['number']}, but not as the kernel writes it"
                self._counter.add("kernel.quoted", seen, message)
        elif message.startswith("NVRM: "):
            self._read_driver_line(message)
        elif recovered := re.match(kernel_faults.RECOVERED, message):
            self._recover(short_bus_id(recovered["bus"]))
        elif _quotes_a_fault(message):
            seen = "a line quotes a device's fault, but not as the kernel writes it"
            self._counter.add("kernel.quoted", seen, message)

    def symptoms(self) -> list[Symptom]:
        return [
            symptom
            for symptom in self._counter.symptoms()
            if symptom.code != "kernel.off_the_bus"
            or not self._counter.has("xid.79", symptom.evidence.get("bus_id", ""))
        ]

    def _read_fault(self, fault: kernel_faults.Fault, found: re.Match[str], message: str) -> None:
        code, seen, named = fault.code, fault.seen, found.groupdict()
        bus_id = short_bus_id(named.get("bus") or "")
        if code.startswith("pcie.") and "Uncorrect" in message:
            self._is_pcie_error_fatal = "(Fatal)" in message
        elif self._is_pcie_error_fatal and (
            gpu := re.match(kernel_faults.GPU_UNRECOVERED, message)
        ):
            code, seen = "pcie.gpu_fatal", "a fatal PCIe error on a GPU"
            bus_id = short_bus_id(gpu["bus"])
        port = {"port": named["port"]} if code == "network.link_flap" else {}
        where = port.get("port", bus_id)
        seen = f"the kernel logged {seen}" + (f" ({where})" if where else "")
        self._counter.add(code, seen, message, bus_id, None, **port)

    def _read_xid(self, number: int, bus_id: str, message: str) -> None:
        if number == _RECOVERY_XID and (change := _NEW_ACTION.search(message)):
            self._read_recovery_action(change[1], bus_id, message)
        elif number == _CLEAN_UP_XID and (earlier := _EARLIER_XID.search(message)):
            self._read_clean_up(int(earlier[1]), bus_id, message)
        elif number in NVLINK5_XIDS:
            marked = _NVLINK5_SEVERITY.search(message) or _BARE_SEVERITY.search(message)
            self._add_xid(number, bus_id, message, marked[1].lower() if marked else "unstated")
        elif number == _NVLINK_XID and _has_only_ignorable_bits(message):
            self._add_xid(number, bus_id, message, "ignorable")
        else:
            self._add_xid(number, bus_id, message)

    def _read_clean_up(self, earlier: int, bus_id: str, message: str) -> None:
        """An Xid 45 stands for the Xid that it names, whose own line may be gone."""
        self._add_xid(_CLEAN_UP_XID, bus_id, message)
        if earlier != _RECOVERY_XID and not self._counter.has(f"xid.{earlier}", bus_id):
            needs_own_line = earlier in (_NVLINK_XID, *NVLINK5_XIDS)
            self._add_xid(earlier, bus_id, message, "unstated" if needs_own_line else "")

    def _add_xid(self, number: int, bus_id: str, message: str, severity: str = "") -> None:
        """An NVLink error may have a `severity`. If so, it only warns unless that is "fatal"."""
        seen = f"GPU {bus_id} logged Xid {number}"
        if number in XIDS:
            seen += f" ({XIDS[number].meaning}{f', severity {severity}' if severity else ''})"
        verdict = None if severity in ("", "fatal") else Verdict.WARN
        details = {"severity": severity} if severity else {}
        self._counter.add(f"xid.{number}", seen, message, bus_id, verdict, **details)

    def _read_recovery_action(self, action: str, bus_id: str, message: str) -> None:
        # The latest action replaces the one before: the GPU may have been reset since.
        self._counter.withdraw(_RECOVERY_CODES - {recovery_code(action)}, bus_id)
        if action == "None":
            self._recover(bus_id)
            self._counter.withdraw(["driver.needs_reset"], "")  # from a line that names no GPU
        else:
            seen = f'GPU {bus_id} logged Xid 154 (its driver asks for "{plain(action)}")'
            self._counter.add(recovery_code(action), seen, message, bus_id)

    def _recover(self, bus_id: str) -> None:
        self._counter.withdraw(_FIXED_BY_A_RESET, bus_id)
        if len(self.recovered) < MOST_SYMPTOMS:
            self.recovered.add(bus_id)

    def _read_sxid(self, sxid: re.Match[str], message: str) -> None:
        if not sxid["severity"]:
            return  # a register dump that follows the event
        code = "sxid.fatal" if sxid["severity"] == "Fatal" else "sxid.nonfatal"
        bus_id = short_bus_id(sxid["bus"])
        seen = f"NVSwitch {bus_id} logged a {sxid['severity'].lower()} SXid {sxid['number']}"
        self._counter.add(code, seen, message, bus_id)

    def _read_driver_line(self, message: str) -> None:
        named = _NAMES_GPU.match(message)
        bus_id = short_bus_id(named["bus"]) if named else ""
        if message.startswith("NVRM: The NVIDIA GPU"):
            self._pending_bus_id = bus_id
        if message.startswith("NVRM: fallen off the bus"):
            self._add_off_the_bus(self._pending_bus_id, message)
        elif named and "fallen off the bus" in message:
            self._add_off_the_bus(bus_id, message)
        elif named and "RmInitAdapter failed" in message:
            seen = f"the driver could not start GPU {bus_id}"
            self._counter.add("kernel.gpu_init_failed", seen, message, bus_id)
        elif _RESET_REQUIRED in message:
            seen = f"NVIDIA's driver logged that a GPU needs a reset ({_RESET_REQUIRED})"
            self._counter.add("driver.needs_reset", seen, message, bus_id)

    def _add_off_the_bus(self, bus_id: str, message: str) -> None:
        gpu = f"GPU {bus_id}" if bus_id else "a GPU"
        self._counter.add("kernel.off_the_bus", f"{gpu} has fallen off the bus", message, bus_id)


def has_kernel_keyword(text: str) -> bool:
    return any(keyword in text for keyword in KERNEL_KEYWORDS)


def _quotes_a_fault(message: str) -> bool:
    """Whether the message holds, after other text, a device's fault that calls for a remedy."""
    return bool(re.search(_NVIDIA_FAULT, message)) or any(
        not is_mild(fault.code) and re.search(fault.pattern, message)
        for fault in kernel_faults.candidates(message)
    )


def _has_only_ignorable_bits(message: str) -> bool:
    registers = _REGISTERS.search(message)
    first = int(registers[1], 16) if registers else 0
    return first != 0 and not first & ~_IGNORABLE_BITS


def read_kernel_log(lines: Iterable[str]) -> KernelLog:
    log = KernelLog()
    for line in lines:
        log.read(split_prefix(line[:LONGEST_LINE]).message)
    return log


def kernel_symptoms(lines: Iterable[str]) -> list[Symptom]:
    """The symptoms in one boot's log lines: one for each code and GPU."""
    return read_kernel_log(lines).symptoms()


def is_cut_off_in_a_fault(message: str) -> bool:
    """Whether a log that ends with this message stops in the middle of a fault."""
    if _XID.match(message):
        return False
    if sxid := _SXID.match(message):
        return not sxid["severity"] and "Fatal".startswith(message[sxid.end() :])
    return bool(_FAULT_START.match(message)) and "fallen off the bus" not in message
