"""A fleet's machines, by the real probe: SSH, nvidia-smi, the kernel log and the hooks' sudo."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fleetwatch.cli.doctor import logs
from fleetwatch.cli.doctor.checks import Check, Status, cause_and_cure
from fleetwatch.cli.stock import named
from fleetwatch.config.settings import Fleet
from fleetwatch.guest import sudo
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.text import count, span
from fleetwatch.policy.diagnose import diagnose
from fleetwatch.policy.situation import Situation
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
_OF_THE_SET_UP = ("kernel.unreadable", "host.remove_ipc")
_CURES = {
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
    machine: Machine
    report: Report
    findings: Sequence[Finding]

    def has(self, *families: str) -> bool:
        return any(each.code.partition(".")[0] in families for each in self.findings)


async def visit(
    fleet: Fleet, machines: Sequence[Machine], client: SshClient, *, everything: bool
) -> list[Check]:
    running = [each for each in machines if each.power is Power.RUNNING]
    if not running:
        return [Check("ssh", Status.UNCHECKED, "no machine is running", "start one")]
    # A user's check may do anything, and the first read of Azure's notices switches them on.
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
    checks = [*_passes(fleet, visits, len(running)), *_slow_smi(visits), *_troubles(visits)]
    if not any(each.report.boot_id for each in visits):
        checks.append(Check("the rest", Status.UNCHECKED, "nvidia-smi and the kernel log"))
    reached = [each.machine for each in visits if not each.has("ssh")]
    checks += await logs.shared(fleet, reached, prober)
    for hook in (Hook.DRAIN, Hook.READY):
        checks += await _hook(fleet, hook, reached, client)
    return checks


def _sample(machines: Sequence[Machine]) -> list[Machine]:
    """One of each kind before a second of any, and GPU machines first."""
    kinds: dict[tuple[str, str], list[Machine]] = {}
    for each in sorted(machines, key=lambda it: (not it.has_gpu, it.name)):
        kinds.setdefault((each.scope, each.size), []).append(each)
    return [each for each in chain(*zip_longest(*kinds.values())) if each][:SAMPLE]


def _passes(fleet: Fleet, visits: Sequence[_Visit], running: int) -> Iterator[Check]:
    if reached := sum(not each.has("ssh") for each in visits):
        rest = f" tried; --all tries all {running:,}" if len(visits) < running else ""
        said = f"logged in to {reached:,} of {count(len(visits), 'machine')}{rest}"
        yield Check("ssh", Status.OK, said)
    probed = [each for each in visits if each.report.boot_id]
    if not probed:
        return
    if with_gpus := [len(each.report.gpus) for each in probed if each.report.gpus]:
        said = f"reports {count(sum(with_gpus), 'GPU')} on {count(len(with_gpus), 'machine')}"
        yield Check("nvidia-smi", Status.OK, said)
    elif not any(each.has("smi", "probe") for each in probed):
        yield Check("nvidia-smi", Status.NOTE, "no GPU is watched on the machines tried")
    if not fleet.kernel_log:
        yield Check("kernel log", Status.NOTE, "kernel_log = false, so Xids go unseen")
    elif readable := sum(map(_read_the_kernel_log, probed)):
        yield Check("kernel log", Status.OK, f"can be read on {count(readable, 'machine')}")


def _slow_smi(visits: Sequence[_Visit]) -> Iterator[Check]:
    if slow := [visit for visit in visits if visit.report.smi_took >= _SLOW_SMI]:
        seconds = max(visit.report.smi_took for visit in slow)
        said = f"takes up to {span(seconds)} on {named([visit.machine for visit in slow])}"
        modes = {gpu.persistent for visit in slow for gpu in visit.report.gpus or ()}
        if modes == {True}:
            cure = "look for a busy or sick driver in the kernel's log"
            yield Check("nvidia-smi", Status.WARN, f"{said}, though persistence mode is on", cure)
        else:
            said += ", where persistence mode is off" if False in modes else ""
            yield Check("nvidia-smi", Status.WARN, said, _PERSISTENCE)


def _read_the_kernel_log(visit: _Visit) -> bool:
    lost = any(
        each.code == "probe.part_lost" and "kernel" in each.message for each in visit.findings
    )
    unreadable = any(each.code == "kernel.unreadable" for each in visit.findings)
    return "kernel" in visit.report.bookmarks and not (lost or unreadable)


def _troubles(visits: Sequence[_Visit]) -> Iterator[Check]:
    """One for each kind, in the words of the first machine that has it."""
    kinds: dict[str, tuple[Finding, dict[str, Machine]]] = {}
    for each in visits:
        for finding in each.findings:
            if finding.verdict is not Verdict.HEALTHY:
                kinds.setdefault(finding.code, (finding, {}))[1][each.machine.id] = each.machine
    for code, (finding, machines) in kinds.items():
        family = code.partition(".")[0]
        is_ours = family in ("ssh", "probe", "smi") or code in _OF_THE_SET_UP
        fallback = _CURES.get(code) or _CURES.get(family, _SEE_IT)
        cause, cure = finding.message, fallback
        if is_ours:
            cause, cure = cause_and_cure(finding.message, fallback)
        # A sick machine is what fleetwatch is for. Only being blind to it fails the set-up.
        status = Status.FAIL if finding.verdict is Verdict.UNKNOWN else Status.WARN
        topic = _TOPICS[family] if is_ours else "health"
        yield Check(topic, status, f"{named(list(machines.values()))}: {cause}", cure)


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
            *(sudo.needs_no_password(client, each, fleet, call) for each in machines)
        )
        for answer in dict.fromkeys(answers):
            some = [each for each, got in zip(machines, answers, strict=True) if got == answer]
            checks.append(_sudo_check(fleet, f"{hook}'s `{call}`", call, some, *answer))
    return checks


def _sudo_check(
    fleet: Fleet, what: str, call: sudo.Call, on: Sequence[Machine], may: bool | None, why: str
) -> Check:
    if may:
        return Check("sudo", Status.OK, f"allows {what} on {count(len(on), 'machine')}")
    program, *arguments = call.words
    path = program if program.startswith("/") else f"/FULL/PATH/{program}"
    rule = f"{fleet.ssh.user or 'USER'} ALL=({call.user or 'root'}) NOPASSWD: {path}"
    cure = f"put this in /etc/sudoers.d/zz-fleetwatch there: {' '.join([rule, *arguments])}"
    refused = Status.FAIL if fleet.mode == "repair" else Status.WARN
    status = Status.UNCHECKED if may is None else refused
    return Check("sudo", status, f"{what} on {named(on)}: {why}", cure)
