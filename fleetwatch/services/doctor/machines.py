"""A fleet's machines, by the real probe: SSH, nvidia-smi, the kernel log and the hooks' sudo."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from fleetwatch.config.settings import Fleet
from fleetwatch.guest import hooks
from fleetwatch.guest.prober import SshProber
from fleetwatch.guest.probes import job_logs, kernel
from fleetwatch.model.health import Finding, LogLocation, ProbeResult, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.names import describe_machines
from fleetwatch.policy.diagnose import diagnose
from fleetwatch.policy.situation import Situation
from fleetwatch.services.doctor.checks import Check, CheckStatus, cause_and_hint
from fleetwatch.ssh.client import SshClient
from fleetwatch.util.text import duration, plural

# PART doctor.shared_logs
# Whether a fleet's `logs` are each machine's own.

_OWN_DISK = "any machine's error can show there, so match only logs on each machine's own disk"


async def _check_shared_logs(
    fleet: Fleet, machines: Sequence[Machine], prober: SshProber
) -> list[Check]:
    if not fleet.logs:
        return []
    part = job_logs.log_locations_probe(fleet)
    reports = await asyncio.gather(
        *(prober.probe_only(machine, fleet, part) for machine in machines)
    )
    checks = []
    for glob in fleet.logs:
        places = [
            (machine, place)
            for machine, report in zip(machines, reports, strict=True)
            for place in report.log_places
            if place.glob == glob
        ]
        if trouble := _how_shared(places):
            checks.append(Check("logs", CheckStatus.WARN, f"{glob} {trouble}", _OWN_DISK))
    return checks


def _how_shared(places: Sequence[tuple[Machine, LogLocation]]) -> str:
    if remote := [(machine, place) for machine, place in places if not place.local]:
        machines = list({machine.id: machine for machine, _ in remote}.values())
        return f"is on a shared file system ({remote[0][1].file_system}) on {describe_machines(machines)}"
    files = {(machine.id, place.identity) for machine, place in places if place.identity}
    for identity, holders in Counter(identity for _, identity in files).most_common(1):
        if holders > 1:
            same = {
                machine.id: (machine, place)
                for machine, place in places
                if place.identity == identity
            }
            holding, paths = zip(*same.values(), strict=True)
            return f"matches the same file, {paths[0].path}, on {describe_machines(holding)}"
    return ""


# PART doctor.guests

_SAMPLE_SIZE = 5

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
class _ProbedMachine:
    """One machine's probe, and what it found."""

    machine: Machine
    report: ProbeResult
    findings: Sequence[Finding]

    def has(self, *families: str) -> bool:
        return any(finding.code.partition(".")[0] in families for finding in self.findings)


async def check_machines(
    fleet: Fleet, machines: Sequence[Machine], client: SshClient, *, everything: bool
) -> list[Check]:
    running = [machine for machine in machines if machine.power is Power.RUNNING]
    if not running:
        return [Check("ssh", CheckStatus.UNCHECKED, "no machine is running", "start one")]
    # A user's check may do anything, and the first read of a cloud's notices can switch them on.
    harmless = fleet.model_copy(update={"check": (), "notices": "off"})
    prober = SshProber(client)

    async def probe(machine: Machine) -> _ProbedMachine:
        record = MachineRecord(fleet.name, machine)
        report = await prober.probe(record, harmless)
        for _ in range(_MORE_PROBES_WHILE_SLOW):
            if {symptom.code for symptom in report.symptoms} & _UNFINISHED == {"smi.timeout"}:
                report = await prober.probe(record, harmless)
        return _ProbedMachine(machine, report, diagnose(report, record, Situation(harmless, 0)))

    visits = await asyncio.gather(*map(probe, running if everything else _sample(running)))
    checks = [*_passes(fleet, visits, len(running)), *_slow_smi(visits), *_problems(visits)]
    if not any(visit.report.boot_id for visit in visits):
        checks.append(Check("the rest", CheckStatus.UNCHECKED, "nvidia-smi and the kernel log"))
    reached = [visit.machine for visit in visits if not visit.has("ssh")]
    checks += await _check_shared_logs(fleet, reached, prober)
    for hook in (Hook.DRAIN, Hook.READY):
        checks += await _check_hook_sudo(fleet, hook, reached, client)
    return checks


def _sample(machines: Sequence[Machine]) -> list[Machine]:
    """One of each kind before a second of any, and GPU machines first."""
    kinds: dict[tuple[str, str], list[Machine]] = {}
    for machine in sorted(machines, key=lambda machine: (not machine.has_gpu, machine.name)):
        kinds.setdefault((machine.scope, machine.size), []).append(machine)
    return [machine for machine in chain(*zip_longest(*kinds.values())) if machine][:_SAMPLE_SIZE]


def _passes(fleet: Fleet, visits: Sequence[_ProbedMachine], running: int) -> Iterator[Check]:
    if reached := sum(not visit.has("ssh") for visit in visits):
        rest = f" tried; --all tries all {running:,}" if len(visits) < running else ""
        message = f"logged in to {reached:,} of {plural(len(visits), 'machine')}{rest}"
        yield Check("ssh", CheckStatus.OK, message)
    probed = [visit for visit in visits if visit.report.boot_id]
    if not probed:
        return
    if with_gpus := [len(visit.report.gpus) for visit in probed if visit.report.gpus]:
        message = f"reports {plural(sum(with_gpus), 'GPU')} on {plural(len(with_gpus), 'machine')}"
        yield Check("nvidia-smi", CheckStatus.OK, message)
    elif not any(visit.has("smi", "probe") for visit in probed):
        yield Check("nvidia-smi", CheckStatus.NOTE, "no GPU is watched on the machines tried")
    if not fleet.kernel_log:
        yield Check("kernel log", CheckStatus.NOTE, "kernel_log = false, so Xids go unseen")
    elif readable := sum(map(_read_the_kernel_log, probed)):
        yield Check("kernel log", CheckStatus.OK, f"can be read on {plural(readable, 'machine')}")


def _slow_smi(visits: Sequence[_ProbedMachine]) -> Iterator[Check]:
    if slow := [visit for visit in visits if visit.report.smi_took >= _SLOW_SMI]:
        seconds = max(visit.report.smi_took for visit in slow)
        message = f"takes up to {duration(seconds)} on {describe_machines([visit.machine for visit in slow])}"
        modes = {gpu.persistent for visit in slow for gpu in visit.report.gpus or ()}
        if modes == {True}:
            hint = "look for a busy or sick driver in the kernel's log"
            yield Check(
                "nvidia-smi", CheckStatus.WARN, f"{message}, though persistence mode is on", hint
            )
        else:
            message += ", where persistence mode is off" if False in modes else ""
            yield Check("nvidia-smi", CheckStatus.WARN, message, _PERSISTENCE)


def _read_the_kernel_log(visit: _ProbedMachine) -> bool:
    lost = any(
        finding.code == "probe.part_lost"
        and finding.evidence.get("part") == kernel.KERNEL_LOG_PROBE
        for finding in visit.findings
    )
    unreadable = any(finding.code == "kernel.unreadable" for finding in visit.findings)
    return "kernel" in visit.report.bookmarks and not (lost or unreadable)


def _problems(visits: Sequence[_ProbedMachine]) -> Iterator[Check]:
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
        status = CheckStatus.FAIL if finding.verdict is Verdict.UNKNOWN else CheckStatus.WARN
        topic = _TOPICS[family] if is_set_up else "health"
        yield Check(topic, status, f"{describe_machines(list(machines.values()))}: {cause}", hint)


async def _check_hook_sudo(
    fleet: Fleet, hook: Hook, machines: Sequence[Machine], client: SshClient
) -> list[Check]:
    if not (command := fleet.command_for(hook)):
        return []
    calls, has_others = hooks.sudo_calls_in(command)
    checks = []
    if has_others or (calls and not machines):
        why = "only running it would spell out" if has_others else "needs a login to test"
        checks.append(Check("sudo", CheckStatus.UNCHECKED, f"{hook} has a sudo that {why}"))
    elif not calls:
        checks.append(Check("sudo", CheckStatus.NOTE, f"{hook} names no sudo, and was not run"))
    for call in calls:
        answers = await asyncio.gather(
            *(hooks.sudo_needs_no_password(client, machine, fleet, call) for machine in machines)
        )
        for answer in dict.fromkeys(answers):
            alike = [
                machine for machine, got in zip(machines, answers, strict=True) if got == answer
            ]
            checks.append(_sudo_check(fleet, f"{hook}'s `{call}`", call, alike, *answer))
    return checks


def _sudo_check(
    fleet: Fleet, what: str, call: hooks.SudoCall, on: Sequence[Machine], may: bool | None, why: str
) -> Check:
    if may:
        return Check("sudo", CheckStatus.OK, f"allows {what} on {plural(len(on), 'machine')}")
    program, *arguments = call.words
    path = program if program.startswith("/") else f"/FULL/PATH/{program}"
    rule = f"{fleet.ssh.user or 'USER'} ALL=({call.user or 'root'}) NOPASSWD: {path}"
    hint = f"put this in /etc/sudoers.d/zz-fleetwatch there: {' '.join([rule, *arguments])}"
    refused = CheckStatus.FAIL if fleet.mode == "repair" else CheckStatus.WARN
    status = CheckStatus.UNCHECKED if may is None else refused
    return Check("sudo", status, f"{what} on {describe_machines(on)}: {why}", hint)
