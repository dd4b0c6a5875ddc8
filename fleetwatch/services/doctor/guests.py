"""A fleet's machines, by the real probe: SSH, nvidia-smi, the kernel log and the hooks' sudo."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import sudo
from fleetwatch.guest.prober import SshProber
from fleetwatch.guest.probes import kernel
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.names import named
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import count, span
from fleetwatch.policy.diagnose import diagnose
from fleetwatch.policy.situation import Situation
from fleetwatch.services.doctor import shared_logs
from fleetwatch.services.doctor.checks import Check, Status, cause_and_hint
from fleetwatch.ssh.client import SshClient

SAMPLE = 5

_SLOW_SMI = 5  # seconds
_MORE_PROBES_WHILE_SLOW = 4
_UNFINISHED = {"smi.timeout", "smi.hung"}
_PERSISTENCE = "turn persistence mode on: `sudo systemctl enable --now nvidia-persistenced`"

_TOPICS = {
    "ssh": "ssh",
    "probe": "probe",
    "smi": "nvidia-smi",
    "kernel": "kernel log",
    "host": "logout",
}
_SET_UP_FAULTS = ("kernel.unreadable", "host.remove_ipc")
_HINTS = {
    "ssh.unreachable": "open the SSH port to this host. From outside the machines' network, set "
    'address = "public" or a bastion under [ssh]',
    "ssh.login_refused": "set user and key under [ssh]",
    "ssh": "correct [ssh] in the config, or ~/.ssh/config",
    "probe": "give the SSH user a POSIX shell, or raise ssh.probe_timeout",
    "smi.timeout": _PERSISTENCE,
    "smi": "install NVIDIA's driver, and see that `nvidia-smi -q -x` works for the SSH user",
}
_SEE_IT = "`fleetwatch sweep --dry-run` shows what would be done about it"


@dataclass(frozen=True, slots=True)
class _Visit:
    """One machine's probe, and what it found."""

    machine: Machine
    report: Report
    findings: Sequence[Finding]

    def has(self, *families: str) -> bool:
        return any(finding.code.partition(".")[0] in families for finding in self.findings)


async def guests(
    fleet: Fleet, machines: Sequence[Machine], client: SshClient, *, everything: bool
) -> list[Check]:
    running = [machine for machine in machines if machine.power is Power.RUNNING]
    if not running:
        return [Check("ssh", Status.UNCHECKED, "no machine is running", "start one")]
    # A user's check may do anything, and the first read of a cloud's notices can switch them on.
    harmless = fleet.model_copy(update={"check": (), "notices": "off"})
    prober = SshProber(client)

    async def probe(machine: Machine) -> _Visit:
        record = Record(fleet.name, machine)
        report = await prober.probe(record, harmless)
        for _ in range(_MORE_PROBES_WHILE_SLOW):
            if {symptom.code for symptom in report.symptoms} & _UNFINISHED == {"smi.timeout"}:
                report = await prober.probe(record, harmless)
        return _Visit(machine, report, diagnose(report, record, Situation(harmless, 0)))

    visits = await asyncio.gather(*map(probe, running if everything else _sample(running)))
    checks = [*_passes(fleet, visits, len(running)), *_slow_smi(visits), *_problems(visits)]
    if not any(visit.report.boot_id for visit in visits):
        checks.append(Check("the rest", Status.UNCHECKED, "nvidia-smi and the kernel log"))
    reached = [visit.machine for visit in visits if not visit.has("ssh")]
    checks += await shared_logs.shared_logs(fleet, reached, prober)
    for hook in (Hook.DRAIN, Hook.READY):
        checks += await _hook(fleet, hook, reached, client)
    return checks


def _sample(machines: Sequence[Machine]) -> list[Machine]:
    """One of each kind before a second of any, and GPU machines first."""
    kinds: dict[tuple[str, str], list[Machine]] = {}
    for machine in sorted(machines, key=lambda machine: (not machine.has_gpu, machine.name)):
        kinds.setdefault((machine.scope, machine.size), []).append(machine)
    return [machine for machine in chain(*zip_longest(*kinds.values())) if machine][:SAMPLE]


def _passes(fleet: Fleet, visits: Sequence[_Visit], running: int) -> Iterator[Check]:
    if reached := sum(not visit.has("ssh") for visit in visits):
        rest = f" tried; --all tries all {running:,}" if len(visits) < running else ""
        message = f"logged in to {reached:,} of {count(len(visits), 'machine')}{rest}"
        yield Check("ssh", Status.OK, message)
    probed = [visit for visit in visits if visit.report.boot_id]
    if not probed:
        return
    if with_gpus := [len(visit.report.gpus) for visit in probed if visit.report.gpus]:
        message = f"reports {count(sum(with_gpus), 'GPU')} on {count(len(with_gpus), 'machine')}"
        yield Check("nvidia-smi", Status.OK, message)
    elif not any(visit.has("smi", "probe") for visit in probed):
        yield Check("nvidia-smi", Status.NOTE, "no GPU is watched on the machines tried")
    if not fleet.kernel_log:
        yield Check("kernel log", Status.NOTE, "kernel_log = false, so Xids go unseen")
    elif readable := sum(map(_read_the_kernel_log, probed)):
        yield Check("kernel log", Status.OK, f"can be read on {count(readable, 'machine')}")


def _slow_smi(visits: Sequence[_Visit]) -> Iterator[Check]:
    if slow := [visit for visit in visits if visit.report.smi_took >= _SLOW_SMI]:
        seconds = max(visit.report.smi_took for visit in slow)
        message = f"takes up to {span(seconds)} on {named([visit.machine for visit in slow])}"
        modes = {gpu.persistent for visit in slow for gpu in visit.report.gpus or ()}
        if modes == {True}:
            hint = "look for a busy or sick driver in the kernel's log"
            yield Check(
                "nvidia-smi", Status.WARN, f"{message}, though persistence mode is on", hint
            )
        else:
            message += ", where persistence mode is off" if False in modes else ""
            yield Check("nvidia-smi", Status.WARN, message, _PERSISTENCE)


def _read_the_kernel_log(visit: _Visit) -> bool:
    lost = any(
        finding.code == "probe.part_lost" and finding.evidence.get("part") == kernel.PART
        for finding in visit.findings
    )
    unreadable = any(finding.code == "kernel.unreadable" for finding in visit.findings)
    return "kernel" in visit.report.bookmarks and not (lost or unreadable)


def _problems(visits: Sequence[_Visit]) -> Iterator[Check]:
    """One for each kind, in the words of the first machine that has it."""
    kinds: dict[str, tuple[Finding, dict[str, Machine]]] = {}
    for visit in visits:
        for finding in visit.findings:
            if finding.verdict is not Verdict.HEALTHY:
                _, machines = kinds.setdefault(finding.code, (finding, {}))
                machines[visit.machine.id] = visit.machine
    for code, (finding, machines) in kinds.items():
        family = code.partition(".")[0]
        is_set_up = family in ("ssh", "probe", "smi") or code in _SET_UP_FAULTS
        fallback = _HINTS.get(code) or _HINTS.get(family, _SEE_IT)
        cause, hint = finding.message, fallback
        if is_set_up:
            cause, hint = cause_and_hint(finding.message, fallback)
        # A sick machine is what fleetwatch is for. Only being blind to it fails the set-up.
        status = Status.FAIL if finding.verdict is Verdict.UNKNOWN else Status.WARN
        topic = _TOPICS[family] if is_set_up else "health"
        yield Check(topic, status, f"{named(list(machines.values()))}: {cause}", hint)


async def _hook(
    fleet: Fleet, hook: Hook, machines: Sequence[Machine], client: SshClient
) -> list[Check]:
    if not (command := fleet.command_for(hook)):
        return []
    calls, has_others = sudo.calls_in(command)
    checks = []
    if has_others or (calls and not machines):
        why = "only running it would spell out" if has_others else "needs a login to test"
        checks.append(Check("sudo", Status.UNCHECKED, f"{hook} has a sudo that {why}"))
    elif not calls:
        checks.append(Check("sudo", Status.NOTE, f"{hook} names no sudo, and was not run"))
    for call in calls:
        answers = await asyncio.gather(
            *(sudo.needs_no_password(client, machine, fleet, call) for machine in machines)
        )
        for answer in dict.fromkeys(answers):
            alike = [
                machine for machine, got in zip(machines, answers, strict=True) if got == answer
            ]
            checks.append(_sudo_check(fleet, f"{hook}'s `{call}`", call, alike, *answer))
    return checks


def _sudo_check(
    fleet: Fleet, what: str, call: sudo.Call, on: Sequence[Machine], may: bool | None, why: str
) -> Check:
    if may:
        return Check("sudo", Status.OK, f"allows {what} on {count(len(on), 'machine')}")
    program, *arguments = call.words
    path = program if program.startswith("/") else f"/FULL/PATH/{program}"
    rule = f"{fleet.ssh.user or 'USER'} ALL=({call.user or 'root'}) NOPASSWD: {path}"
    hint = f"put this in /etc/sudoers.d/zz-fleetwatch there: {' '.join([rule, *arguments])}"
    refused = Status.FAIL if fleet.mode == "repair" else Status.WARN
    status = Status.UNCHECKED if may is None else refused
    return Check("sudo", status, f"{what} on {named(on)}: {why}", hint)
