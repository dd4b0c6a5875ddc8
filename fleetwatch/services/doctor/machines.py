"""Checks of a fleet's machines, by the real probe: SSH, nvidia-smi, logs and the hooks' sudo."""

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
from fleetwatch.services.doctor.checks import Check, Status
from fleetwatch.services.wording import split_hint
from fleetwatch.ssh.client import SshClient
from fleetwatch.util.text import duration, plural

_SHARED_LOG_HINT = (
    "any machine's error can show there, so match only logs on each machine's own disk"
)

_SAMPLE_SIZE = 5

_SLOW_SMI = 5  # seconds
_MORE_PROBES_WHILE_SLOW = 4
_UNFINISHED = {"smi.timeout", "smi.hung"}
_PERSISTENCE_HINT = "turn persistence mode on: `sudo systemctl enable --now nvidia-persistenced`"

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
    "smi.timeout": _PERSISTENCE_HINT,
    "smi": "install NVIDIA's driver, and see that `nvidia-smi -q -x` works for the SSH user",
}
_HEALTH_HINT = "`fleetwatch sweep --dry-run` shows what would be done about it"


@dataclass(frozen=True, slots=True)
class _MachineProbe:
    """One machine's probe, and what it found."""

    machine: Machine
    result: ProbeResult
    findings: Sequence[Finding]

    def has_finding_of(self, *families: str) -> bool:
        return any(finding.code.partition(".")[0] in families for finding in self.findings)


async def check_machines(
    fleet: Fleet, machines: Sequence[Machine], client: SshClient, *, everything: bool
) -> list[Check]:
    running = [machine for machine in machines if machine.power is Power.RUNNING]
    if not running:
        return [Check("ssh", Status.UNCHECKED, "no machine is running", "start one")]
    # Doctor must change nothing. A user's check may do anything, and the first read of a cloud's
    # maintenance notices can switch that service on.
    harmless = fleet.model_copy(update={"check": (), "notices": "off"})
    prober = SshProber(client)

    async def probe_one(machine: Machine) -> _MachineProbe:
        record = MachineRecord(fleet.name, machine)
        result = await prober.probe(record, harmless)
        for _ in range(_MORE_PROBES_WHILE_SLOW):
            if {symptom.code for symptom in result.symptoms} & _UNFINISHED == {"smi.timeout"}:
                result = await prober.probe(record, harmless)
        return _MachineProbe(machine, result, diagnose(result, record, Situation(harmless, 0)))

    probes = await asyncio.gather(*map(probe_one, running if everything else _sample(running)))
    checks = [*_what_works(fleet, probes, len(running)), *_slow_smi(probes), *_what_fails(probes)]
    if not any(probe.result.boot_id for probe in probes):
        checks.append(Check("the rest", Status.UNCHECKED, "nvidia-smi and the kernel log"))
    reached = [probe.machine for probe in probes if not probe.has_finding_of("ssh")]
    checks += await _check_shared_logs(fleet, reached, prober)
    for hook in (Hook.DRAIN, Hook.READY):
        checks += await _check_hook_sudo(fleet, hook, reached, client)
    return checks


def _sample(machines: Sequence[Machine]) -> list[Machine]:
    """Pick one machine of each scope and size before a second of any, GPU machines first."""
    kinds: dict[tuple[str, str], list[Machine]] = {}
    for machine in sorted(machines, key=lambda machine: (not machine.has_gpu, machine.name)):
        kinds.setdefault((machine.scope, machine.size), []).append(machine)
    return [machine for machine in chain(*zip_longest(*kinds.values())) if machine][:_SAMPLE_SIZE]


def _what_works(fleet: Fleet, probes: Sequence[_MachineProbe], running: int) -> Iterator[Check]:
    if reached := sum(not probe.has_finding_of("ssh") for probe in probes):
        rest = f" tried; --all tries all {running:,}" if len(probes) < running else ""
        message = f"logged in to {reached:,} of {plural(len(probes), 'machine')}{rest}"
        yield Check("ssh", Status.OK, message)
    answered = [probe for probe in probes if probe.result.boot_id]
    if not answered:
        return
    if with_gpus := [len(probe.result.gpus) for probe in answered if probe.result.gpus]:
        message = f"reports {plural(sum(with_gpus), 'GPU')} on {plural(len(with_gpus), 'machine')}"
        yield Check("nvidia-smi", Status.OK, message)
    elif not any(probe.has_finding_of("smi", "probe") for probe in answered):
        yield Check("nvidia-smi", Status.NOTE, "no GPU is watched on the machines tried")
    if not fleet.kernel_log:
        yield Check("kernel log", Status.NOTE, "kernel_log = false, so Xids go unseen")
    elif readable := sum(map(_could_read_kernel_log, answered)):
        yield Check("kernel log", Status.OK, f"can be read on {plural(readable, 'machine')}")


def _could_read_kernel_log(probe: _MachineProbe) -> bool:
    lost = any(
        finding.code == "probe.part_lost"
        and finding.evidence.get("part") == kernel.KERNEL_LOG_PROBE
        for finding in probe.findings
    )
    unreadable = any(finding.code == "kernel.unreadable" for finding in probe.findings)
    return "kernel" in probe.result.bookmarks and not (lost or unreadable)


def _slow_smi(probes: Sequence[_MachineProbe]) -> Iterator[Check]:
    if slow := [probe for probe in probes if probe.result.smi_took >= _SLOW_SMI]:
        seconds = max(probe.result.smi_took for probe in slow)
        where = describe_machines([probe.machine for probe in slow])
        message = f"takes up to {duration(seconds)} on {where}"
        modes = {gpu.persistent for probe in slow for gpu in probe.result.gpus or ()}
        if modes == {True}:
            hint = "look for a busy or failing driver in the kernel's log"
            yield Check(
                "nvidia-smi", Status.WARN, f"{message}, though persistence mode is on", hint
            )
        else:
            message += ", where persistence mode is off" if False in modes else ""
            yield Check("nvidia-smi", Status.WARN, message, _PERSISTENCE_HINT)


def _what_fails(probes: Sequence[_MachineProbe]) -> Iterator[Check]:
    """One check for each finding code, with the message from the first machine that has it."""
    kinds: dict[str, tuple[Finding, dict[str, Machine]]] = {}
    for probe in probes:
        for finding in probe.findings:
            if finding.verdict is not Verdict.HEALTHY:
                _, machines = kinds.setdefault(finding.code, (finding, {}))
                machines[probe.machine.id] = probe.machine
    for code, (finding, machines) in kinds.items():
        family = code.partition(".")[0]
        is_set_up = family in ("ssh", "probe", "smi") or code in _SET_UP_FAULTS
        fallback = _HINTS.get(code) or _HINTS.get(family, _HEALTH_HINT)
        cause, hint = finding.message, fallback
        if is_set_up:
            cause, hint = split_hint(finding.message, fallback)
        # A faulty machine only warns. The set-up fails only if a machine's health cannot be read.
        status = Status.FAIL if finding.verdict is Verdict.UNKNOWN else Status.WARN
        topic = _TOPICS[family] if is_set_up else "health"
        yield Check(topic, status, f"{describe_machines(list(machines.values()))}: {cause}", hint)


async def _check_shared_logs(
    fleet: Fleet, machines: Sequence[Machine], prober: SshProber
) -> list[Check]:
    """Warn if the fleet's `logs` match files that several machines may share."""
    if not fleet.logs:
        return []
    part = job_logs.log_locations_probe(fleet)
    results = await asyncio.gather(
        *(prober.probe_only(machine, fleet, part) for machine in machines)
    )
    checks = []
    for glob in fleet.logs:
        locations = [
            (machine, location)
            for machine, result in zip(machines, results, strict=True)
            for location in result.log_places
            if location.glob == glob
        ]
        if how := _how_shared(locations):
            checks.append(Check("logs", Status.WARN, f"{glob} {how}", _SHARED_LOG_HINT))
    return checks


def _how_shared(locations: Sequence[tuple[Machine, LogLocation]]) -> str:
    if remote := [(machine, location) for machine, location in locations if not location.local]:
        machines = list({machine.id: machine for machine, _ in remote}.values())
        file_system = remote[0][1].file_system
        return f"is on a shared file system ({file_system}) on {describe_machines(machines)}"
    files = {
        (machine.id, location.identity) for machine, location in locations if location.identity
    }
    for identity, holders in Counter(identity for _, identity in files).most_common(1):
        if holders > 1:
            same = {
                machine.id: (machine, location)
                for machine, location in locations
                if location.identity == identity
            }
            holding, paths = zip(*same.values(), strict=True)
            return f"matches the same file, {paths[0].path}, on {describe_machines(holding)}"
    return ""


async def _check_hook_sudo(
    fleet: Fleet, hook: Hook, machines: Sequence[Machine], client: SshClient
) -> list[Check]:
    if not (command := fleet.command_for(hook)):
        return []
    calls, has_others = hooks.sudo_calls_in(command)
    checks = []
    if has_others or (calls and not machines):
        why = "cannot be checked without running it" if has_others else "needs a login to test"
        checks.append(Check("sudo", Status.UNCHECKED, f"{hook} has a sudo that {why}"))
    elif not calls:
        checks.append(Check("sudo", Status.NOTE, f"{hook} does not use sudo, and was not run"))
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
        return Check("sudo", Status.OK, f"allows {what} on {plural(len(on), 'machine')}")
    program, *arguments = call.words
    path = program if program.startswith("/") else f"/FULL/PATH/{program}"
    rule = f"{fleet.ssh.user or 'USER'} ALL=({call.user or 'root'}) NOPASSWD: {path}"
    hint = f"put this in /etc/sudoers.d/zz-fleetwatch there: {' '.join([rule, *arguments])}"
    refused = Status.FAIL if fleet.mode.acts else Status.WARN
    status = Status.UNCHECKED if may is None else refused
    return Check("sudo", status, f"{what} on {describe_machines(on)}: {why}", hint)
