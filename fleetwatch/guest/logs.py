"""Find faults in the kernel's log and in jobs' logs.

The parsers are pure. They take a line at a time, and their memory is bounded. `KernelLog` reads the
kernel's log and `JobLog` reads a job's. `is_relayed` detects job lines from another machine.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from fleetwatch.guest import kernel_faults
from fleetwatch.guest.kernel_faults import BUS
from fleetwatch.model.health import Symptom, Verdict, recovery_code, short_bus_id
from fleetwatch.model.rules import NVLINK5_XIDS, RULES, XIDS, rule_for
from fleetwatch.util.text import plain

if TYPE_CHECKING:
    from fleetwatch.model.machine import Machine

LONGEST_LINE = 4096
# Two limits, so that a flood of mild faults leaves room for a serious one.
_MOST_MILD_SYMPTOMS, _MOST_SYMPTOMS = 128, 256


def is_mild(code: str) -> bool:
    """Whether a symptom with this code is at most a warning."""
    rule = rule_for(code)
    return rule is None or rule.verdict in (Verdict.WARN, Verdict.HEALTHY)


def is_serious(symptom: Symptom) -> bool:
    return symptom.verdict.is_fault if symptom.verdict else not is_mild(symptom.code)


@dataclass(slots=True)
class _Count:
    first: Symptom
    count: int = 0


class _SymptomCounter:
    """Makes one symptom, with a count, of all the lines about one fault on one device."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, ...], _Count] = {}

    def add(
        self,
        code: str,
        message: str,
        line: str,
        bus_id: str = "",
        verdict: Verdict | None = None,
        **details: str,
    ) -> None:
        """`verdict` is for a line that is milder than its code. `details` tell faults apart."""
        key = (code, bus_id, *details.values())
        if key not in self._counts:
            evidence = {"line": plain(line)} | ({"bus_id": bus_id} if bus_id else {}) | details
            symptom = Symptom(code, message, evidence, verdict)
            if len(self._counts) >= (
                _MOST_SYMPTOMS if is_serious(symptom) else _MOST_MILD_SYMPTOMS
            ):
                return
            self._counts[key] = _Count(symptom)
        self._counts[key].count += 1

    def has(self, code: str, bus_id: str) -> bool:
        return any(key[:2] == (code, bus_id) for key in self._counts)

    def withdraw(self, codes: Collection[str], bus_id: str) -> None:
        self._counts = {
            key: counted
            for key, counted in self._counts.items()
            if key[0] not in codes or key[1] != bus_id
        }

    def symptoms(self) -> list[Symptom]:
        return [
            replace(counted.first, evidence={**counted.first.evidence, "count": counted.count})
            for counted in self._counts.values()
        ]


# The kernel's log.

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
        self._counter = _SymptomCounter()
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
        if len(self.recovered) < _MOST_SYMPTOMS:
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


# A job's log.

# Each entry: the code, our description, and the spellings that CUDA's runtime, its driver API and
# the frameworks use.
_CUDA_ERRORS = (
    (
        "job.ecc",
        "an uncorrectable ECC error",
        ("ncorrectable ECC error encountered", "_ERROR_ECC_UNCORRECTABLE", "ErrorECCUncorrectable"),
    ),
    (
        "job.nvlink",
        "an uncorrectable NVLink error",
        ("uncorrectable NVLink error", "_ERROR_NVLINK_UNCORRECTABLE"),
    ),
    (
        "job.no_gpu",
        "a GPU that it could not use",
        ("CUDA-capable device", "_ERROR_NO_DEVICE", "system not yet initialized"),
    ),
    (
        "job.launch_failed",
        "a kernel launch that failed",
        ("unspecified launch failure", "_ERROR_LAUNCH_FAILED"),
    ),
    (
        "job.contained",
        "a bad access to a peer's memory, or a hardware error",
        ("_ERROR_CONTAINED", "cudaErrorContained", "nvalid access of peer GPU memory"),
    ),
    (
        "job.out_of_memory",
        "a full GPU memory",
        ("CUDA out of memory", "error: out of memory", "_ERROR_OUT_OF_MEMORY", "OOM when alloc"),
    ),
    (
        "job.illegal_address",
        "an illegal memory access",
        ("an illegal memory access", "_ERROR_ILLEGAL_ADDRESS", "error: misaligned address"),
    ),
    ("job.assert", "its own failed assertion", ("device-side assert triggered",)),
)
_NCCL_ERRORS = (
    (
        "job.nccl_timeout",
        "a time-out",
        (
            "collective operation timeout",
            "Heartbeat monitor timed out",
            "watchdog got stuck for",
            "NCCL operation timed out",
            "NCCL timeout in",
            "NCCL operations have failed or timed out",
        ),
    ),
    (
        "job.network",
        "a network error",
        (
            "event : port error",
            "event: port error",
            "Got async error event",
            "async fatal event",
            "Got completion from peer",
            "Got completion with error",
        ),
    ),
)
_BY_SPELLING = {
    word: (code, f"{library} met {seen}")
    for library, errors in (("CUDA", _CUDA_ERRORS), ("NCCL", _NCCL_ERRORS))
    for code, seen, words in errors
    for word in words
}

JOB_KEYWORDS = tuple(_BY_SPELLING)  # none has a character that is special to grep
JOB_PREFILTER = "|".join(JOB_KEYWORDS)
_JOB_KEYWORD = re.compile(JOB_PREFILTER)

_CONTEXT = 200
# A traceback shows source lines, and a script may echo its settings and commands.
_SOURCE_LINE = re.compile(r"\s*(?:(?:if|elif|case|assert|except|raise|e?grep)\b|#\s|//|\++ )")
_AFTER_A_QUOTE = re.compile(r"""["'`]\w{0,5}$""")
_REPORTED = re.compile(
    r"""(?:fail\w{0,4}|error|exception|with|message|msg|\d)["':=(, ]{1,4}\w{0,5}$""", re.IGNORECASE
)
_NEGATED = re.compile(r"\b(?:no|without|for|on|if) \w{0,5}$", re.IGNORECASE)


class JobLog:
    """CUDA's and NCCL's errors in a job's log. An Xid counts only in the kernel's own log."""

    def __init__(self) -> None:
        self._counter = _SymptomCounter()

    def read(self, line: str) -> None:
        if not _JOB_KEYWORD.search(line) or _SOURCE_LINE.match(line):
            return
        counted = set()
        for keyword, (code, seen) in _BY_SPELLING.items():
            at = line.find(keyword)
            if at < 0 or code in counted or (code == "job.ecc" and _is_mention(line, at)):
                continue
            counted.add(code)
            # Progress bars can put megabytes before the error.
            excerpt = line[max(0, at - _CONTEXT) : at + _CONTEXT]
            self._counter.add(code, f"a job logged that {seen}", excerpt)

    def symptoms(self) -> list[Symptom]:
        return self._counter.symptoms()


def job_symptoms(lines: Iterable[str]) -> list[Symptom]:
    log = JobLog()
    for line in lines:
        log.read(line)
    return log.symptoms()


def _is_mention(line: str, at: int) -> bool:
    """Whether the error name at `at` is only quoted or negated, as in a setting or a self-test."""
    before = line[max(0, at - 40) : at]
    return bool(
        _NEGATED.search(before) or (_AFTER_A_QUOTE.search(before) and not _REPORTED.search(before))
    )


# Which machine wrote a line. Launchers such as mpirun and Ray merge several machines' errors into
# one log.

_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]{0,20}[A-Za-z]")
_STAMP = re.compile(
    r"\s*\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d\d? )?\d\d:\d\d:\d\d[\d.,:+Z-]*\]?:?\s+"
)
_LEVEL = re.compile(r"(?:- )?\[?(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\]?:?\s+(?:- )?")
# Launchers put a host first, so a plain word after the time is a logger's name.
_LOGGER = re.compile(r"(?:[a-z_.]+:|\[[a-z_.]+\]:?)\s+")
_HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_SYSLOG = re.compile(rf"({_HOST_NAME}) [\w.@/-]+\[\d+\]: +")
_HOST_KEYWORD = (
    r"\b(?<!to )(?<!from )(?:[a-z]{1,12}_)?(?:ip|host|node|machine|instance|server|peer|vm)"
    r"(?:_?(?:name|id|ip|addr|address))?"
)
# In each of these, the one group is a host.
_HOST_AT_THE_START = [
    re.compile(pattern)
    for pattern in (
        rf"({_HOST_NAME}):\d+:\d+ \[\d+\] ",  # NCCL
        rf"(?:\[\d+,\d+\])?\[({_HOST_NAME}):\d+(?::\d+)*\]",  # Open MPI, UCX
        rf"(?:fatal: )?\[({_HOST_NAME})\]:? ",  # Ansible, Fabric
        rf"({_HOST_NAME}) +\| ",
        rf"(?:\[pod/|<)({_HOST_NAME})[/>]",  # kubectl, and the like
        _SYSLOG.pattern,
        rf"(?:\w+@)?({_HOST_NAME}(?:\[\d+[,-][\d,-]+\])?)(?: \(\d+\))?"  # pdsh, clush
        r":(?:\s|(?=[A-Z][a-z]+Error))",
    )
]
_HOST_ANYWHERE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_HOST_KEYWORD}\\?["']? ?(?:=|: ?(?=\\?["']))\\?["']?({_HOST_NAME})(?![\w-])""",
        rf"{_HOST_KEYWORD} *: +(?=[a-z]*[\d.-])({_HOST_NAME})(?![\w-])",
        rf"\b(?:on|from) (?:host|node|machine) (?=[a-z]*[\d.:,)-])({_HOST_NAME})(?![\w-])",
        r"\b(?:on|from|peer) (?!(?:gpu|device)-?\d\b)(?-i:([a-z][a-z0-9-]*(?:\d|-[a-z])))[ :,)]",
        rf"\b(?:srun|slurmstepd): error: ({_HOST_NAME}): task",
        rf"(?<![\w./-])({_ADDRESS}|ip(?:-\d{{1,3}}){{4}}|i-[0-9a-f]{{17}})(?![\w-]|\.\d)",
    )
]
# Words that can be mistaken for a host name: a level, a program, a local rank, a time.
_NOT_A_HOST = re.compile(
    r"[A-Z][A-Za-z]*|(?:rank|default|local|cuda|python|step|epoch|pid)[\d.-]*"
    r"|.*\.(?:py|sh|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl)|.*(?:Error|Exception)"
    r"|error|err|fatal|critical|warning|warn|info|debug|exception|message|msg|reason|stderr|stdout"
    rf"|null|none|(?!{_ADDRESS}$)[\d.-]+"
)
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0")
# Rank prefixes: that of mpirun and Horovod, which may follow other text, then srun's and MPICH's.
_RANK_TAG = re.compile(r".{0,200}?<std(?:out|err)>|(?:P\d+ +)?\d{1,6}: |\[\d{1,6}\]")
_RETRY = re.compile(
    r"(?<![a-z])(?:(?:re-?tr(?:y|ies|ied|ying)|attempts?)(?-i:(?![a-z]))|requeue|resubmit)",
    re.IGNORECASE,
)
_EARLIER = re.compile(
    r"(?<![a-z])(?:(?:previous|prev|prior|earlier|last)[ _-]?"
    r"(?:run|try|attempt|error|failure|exception|job)"
    r"|previously|failed (?:earlier|before)|history\W{0,2}[:=])",
    re.IGNORECASE,
)
_QUOTED_LINE = re.compile(
    r"> |(?![^\s:]*\.(?:py|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl):)"
    r"(?:[\w~./-]*(?:/|\.[a-z])[\w./-]*:\d+:(?!\d+ \[)|[\w~.-]*/[\w./-]*[a-z][\w.-]*:(?! \S)"
    r"|[^\s:]*\.(?:log|out|err|txt|jsonl?|[oe]\d+)(?:[.-]\w+)*(?::|-\d+-)|\d+:(?![\d ])"
    r"|\d+:\d{4}-)"
)

# A rough version of `is_relayed` for the guest's awk. Matching lines get a separate quota, so that
# a flood of them cannot hide the machine's own lines. It is matched against the line in lower case,
# without its time, torch's local rank prefix and the error's class.
MAYBE_RELAYED = (
    "^ *([^ ]*:|[[(<>]|[^ ]+ +[|] )|[0-9][])]?: |[0-9][.][0-9]+[.][0-9]+[.][0-9]"
    "|ip[=-]|host|node|machine|instance|server|peer|retr|attempt|requeue|resubmit|prev|prior"
    "|[.]log:|earlier|before|history|<std|last|(on|from) [a-z][a-z-]*[0-9-]"
)


@dataclass(frozen=True, slots=True)
class MachineNames:
    """All the names and addresses of one machine, in lower case."""

    all: frozenset[str]

    @classmethod
    def of(cls, machine: "Machine") -> Self:
        from fleetwatch.config.values import parse_host  # pydantic would slow `inspect`

        names = {machine.name, machine.private_address or "", machine.public_address or ""}
        for name in tuple(names):
            with suppress(ValueError):
                names.add(parse_host(name).host)  # a static host may have a user and a port
        for name in tuple(names):
            is_address = re.fullmatch(_ADDRESS, name)
            names.add(f"ip-{name.replace('.', '-')}" if is_address else name.partition(".")[0])
        if machine.cloud == "ec2":
            names.add(machine.id)
        return cls(frozenset(name.lower() for name in names if name))

    def include(self, host: str) -> bool:
        host = host.lower().rstrip(".")
        return host in self.all or (host[:1].isalpha() and host.partition(".")[0] in self.all)

    def resemble(self, word: str) -> bool:
        """Whether `word` matches a name apart from its digits, as names in one fleet often do."""
        shape = _shape(word)
        return word[0].isalpha() and "#" in shape and any(_shape(own) == shape for own in self.all)


def is_relayed(line: str, names: MachineNames, heading_host: str = "") -> bool:
    """Whether a line in a job's log is another machine's, or a quotation.

    A doubtful line counts as relayed, because a relayed line only warns, while the machine's own
    line can cause a move. `heading_host` is the host in the heading of the line's error report.
    """
    body = _without_own_prefix(_COLOUR.sub("", line).strip(), names)
    hosts = [*filter(None, [heading_host]), *_hosts_named(body, names)]
    if any(not names.include(host) and host.lower() not in _THIS_MACHINE for host in hosts):
        return True
    if _QUOTED_LINE.match(body) or _EARLIER.search(body):
        return True
    if any(map(names.include, hosts)):
        return False
    return bool(_RANK_TAG.match(body) or _RETRY.search(body))


def _without_own_prefix(line: str, names: MachineNames) -> str:
    """Remove the time, level and name that this machine's logger puts before every line."""
    if not (stamp := _STAMP.match(line)):
        return line
    line = line[stamp.end() :]
    if (syslog := _SYSLOG.match(line)) and names.include(syslog[1]):
        return _without_own_prefix(line[syslog.end() :], names)
    for prefix in (_LEVEL, _LOGGER, _LEVEL):
        if (found := prefix.match(line)) and not _QUOTED_LINE.match(line):
            line = line[found.end() :]
    return line


def _hosts_named(line: str, names: MachineNames) -> Iterator[str]:
    starts = [line]
    if tag := _RANK_TAG.match(line):
        starts.append(line[tag.end() :].removeprefix(":"))
    for start in starts:
        for pattern in _HOST_AT_THE_START:
            if (found := pattern.match(start.lstrip())) and _is_host(found[1], names):
                yield found[1]
    for pattern in _HOST_ANYWHERE:
        yield from (host for host in pattern.findall(line) if _is_host(host, names))
    # Skip words inside paths, since a path does not show who wrote the line.
    words = re.findall(r"(?<![\w/.-])[a-z][a-z0-9-]*(?![\w/-])", line.lower())
    yield from filter(names.resemble, words)


def _is_host(word: str, names: MachineNames) -> bool:
    return names.include(word) or not _NOT_A_HOST.fullmatch(word)


def _shape(name: str) -> str:
    return re.sub(r"\d+", "#", name)
