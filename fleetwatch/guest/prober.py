"""Probe a machine in one SSH round trip. Every failure comes back as a report."""

import asyncio
import hashlib
import math
import re
import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest import probes, tripwire
from fleetwatch.guest.logs import is_mild
from fleetwatch.guest.probe import (
    END_MARK,
    LIMIT_FUNCTION,
    NoAnswer,
    Probe,
    with_no_answer,
    with_symptom,
)
from fleetwatch.guest.probes import boot, gpus
from fleetwatch.guest.probes.gpus import HUNG_AFTER
from fleetwatch.model.health import ProbeResult, Symptom, TripwireEnd
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.client import SshClient, SshOutput
from fleetwatch.ssh.errors import SshError
from fleetwatch.store.database import StoreError
from fleetwatch.util.text import duration, plain

# PART recall
# Parse a steady part of one machine's probe only when its text has changed.

_BLANK = ProbeResult()


class ParseCache:
    __slots__ = ("_parts",)

    def __init__(self) -> None:
        self._parts: dict[str, tuple[bytes, dict[str, Any]]] = {}

    def parse(self, probe: Probe, text: str, report: ProbeResult) -> ProbeResult:
        if probe.gauges is None:
            return probe.parse(text, report)
        steady = probe.gauges.pattern.sub("", text)
        return probe.gauges.parse(text, self._parse_steady(probe, steady, report))

    def _parse_steady(self, probe: Probe, text: str, report: ProbeResult) -> ProbeResult:
        fingerprint = hashlib.sha256(text.encode()).digest()
        known, found = self._parts.get(probe.name, (b"", {}))
        if fingerprint != known:
            alone = probe.parse(text, _BLANK)
            found = {
                each.name: value
                for each in fields(ProbeResult)
                if (value := getattr(alone, each.name)) != getattr(_BLANK, each.name)
            }
            self._parts[probe.name] = fingerprint, found
        added: dict[str, Any] = {"symptoms": (*report.symptoms, *found.get("symptoms", ()))}
        return replace(report, **found | added)


# PART script
# Join the probes into one script, and split what comes back.
#
# The parts run side by side, each under its own limits. They are joined by pipes that carry
# nothing: a part prints when the one before it has ended, so no file is needed to keep them apart.

# The shell must have read all of this before any command can eat its standard input.
_FRAME = r"""
part() { # label seconds bytes script
    out=
    case $taken in
    *"$tag$1"*) status=stuck ;;
    *) out=$(limit "$tag$1" "$2" "$4 | head -c $3"); status=$? ;;
    esac
    read -r _
    printf '\n%s\n' "$nonce begin $1" "$out" "$nonce end $1 $status" >&3
    [ "$status" = 0 ]
}
main() {
    exec </dev/null 2>/dev/null 3>&1
    set +aefu
    root=${FLEETWATCH_SYSROOT:-}
    read -r boot <"$root/proc/sys/kernel/random/boot_id"
    IFS=. read -r uptime _ <"$root/proc/uptime"
    tag=fw${boot%%-*}
    taken= halt=
    for named in $(grep -lF "$tag" /proc/[0-9]*/comm); do
        read -r _ name state _ <"${named%comm}stat" && [ "$state" != Z ] && taken=$taken$name
    done
    export LC_ALL=C root boot uptime tag taken
"""
_INSTANT = r"""printf '\n%s\n' "$nonce begin {label}"
{script}
printf '\n%s\n' {whole} "$nonce end {label} 0"
"""
_HALT = '[ -z "$halt" ] || exit\n'  # an instant part sets it to keep all others from running
_LOSSES = {"stuck": NoAnswer.STUCK, "137": NoAnswer.TIMED_OUT, "127": NoAnswer.CANNOT_RUN}


def build_script(probes: Sequence[Probe], nonce: str, timeout: float) -> str:
    instant = "".join(
        _INSTANT.format(label=probe.label, script=probe.script.strip(), whole=END_MARK)
        for probe in probes
        if probe.instant
    )
    stages = " |\n".join(
        f"{{ {_stage(probe, timeout)}; read -r _; }}" for probe in probes if not probe.instant
    )
    ending = 'echo "$nonce over"\nexit\n}\nmain\n'
    return f"nonce={nonce}{LIMIT_FUNCTION}{_FRAME}{instant}{_HALT}{stages}\n{ending}"


def _stage(probe: Probe, timeout: float) -> str:
    script = _quoted(probe.script)
    steps = [
        probe.when and f"{{ {probe.when}; }}",
        f"part {probe.label} {math.ceil(timeout * probe.share)} {probe.max_bytes} {script}",
        _stage(probe.then, timeout) if probe.then else "",
    ]
    return " && ".join(filter(None, steps))


@lru_cache(maxsize=64)  # most parts are the same for a whole fleet
def _quoted(script: str) -> str:
    return shlex.quote(f"{{\n{script.strip()}\nprintf '\\n{END_MARK}'\n}}")


def read_output(
    output: SshOutput,
    probes: Sequence[Probe],
    nonce: str,
    timeout: float,
    recall: ParseCache | None = None,
) -> ProbeResult:
    """A section counts only between its markers, so login chatter and cut-off text never do."""
    report, recall = ProbeResult(), recall or ParseCache()
    is_over = f"\n{nonce} over\n" in output.text
    for probe in _flattened(probes):
        _, began, rest = output.text.partition(f"\n{nonce} begin {probe.label}\n")
        section, ended, rest = rest.partition(f"\n{nonce} end {probe.label} ")
        status = re.match(r"(\w{1,5})\n", rest)
        if probe.when and is_over and not began:
            continue
        if not (ended and status):
            if report.boot_id is None:
                return with_symptom(report, *_why_unfinished(output, nonce, timeout))
            is_over = False
            # Our own time-out says nothing of the part, so it never counts as a hang.
            report = probe.lost(NoAnswer.CUT_OFF, report) if probe.lost else report
            continue
        text, _, last = section.strip("\n").rpartition("\n")
        if status[1] == "0" and last == END_MARK:
            report = recall.parse(probe, text, report)
        else:
            loss = _LOSSES.get(status[1], NoAnswer.CUT_OFF)
            report = (
                probe.lost(loss, report) if probe.lost else with_no_answer(report, probe.name, loss)
            )
        if report.boot_id is None:
            return report  # nothing can be tied to this boot
    if is_over:
        return report
    return with_symptom(report, *_why_unfinished(output, nonce, timeout))


def _flattened(probes: Sequence[Probe]) -> Iterator[Probe]:
    for probe in probes:
        yield probe
        yield from _flattened([probe.then] if probe.then else [])


def _why_unfinished(output: SshOutput, nonce: str, timeout: float) -> tuple[str, str]:
    if output.timed_out:
        return "probe.timeout", f"the probe had not finished after {duration(timeout)}"
    if nonce not in output.text:
        said = plain(output.text, 200) or "nothing"
        return "probe.incomplete", f"the login did not run the probe, and said: {said}"
    return "probe.incomplete", "the probe's output is cut off or too long"


# PART prober

_BETWEEN_ASKS = 0.2


class SshProber:
    def __init__(self, client: SshClient) -> None:
        self._client = client
        self._recalled: defaultdict[str, ParseCache] = defaultdict(ParseCache)
        self._showed_gpus: set[str] = set()

    async def probe(self, record: MachineRecord, fleet: Fleet) -> ProbeResult:
        machine = record.machine
        had_gpus = machine.id in self._showed_gpus
        report = await self._run(machine, fleet, probes.probes_for(record, fleet))
        # After a long interval the saved report is too old. A machine that was judged last time
        # must not turn unknown for that, unless the probe has urgent news.
        deadline = time.monotonic() + HUNG_AFTER  # whatever the guest says
        while had_gpus and gpus.is_smi_due_soon(report) and not _has_news(report):
            await asyncio.sleep(_BETWEEN_ASKS)
            later = await self.probe_only(machine, fleet, gpus.smi_probe(fleet))
            if later.boot_id != report.boot_id or time.monotonic() > deadline:
                break
            report = gpus.with_later_smi(report, later)
        if report.gpus:
            self._showed_gpus.add(machine.id)
        else:
            self._showed_gpus.discard(machine.id)
        return report

    async def probe_only(self, machine: Machine, fleet: Fleet, part: Probe) -> ProbeResult:
        """One part alone."""
        first = boot.boot_probes(MachineRecord(fleet.name, machine), fleet)
        return await self._run(machine, fleet, [*first, part])

    async def _run(self, machine: Machine, fleet: Fleet, parts: Sequence[Probe]) -> ProbeResult:
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        except ValueError:
            message = f"the cloud gives it no {fleet.ssh.address} address; check ssh.address"
            return ProbeResult(answered=False, symptoms=(Symptom("ssh.no_address", message),))
        nonce, timeout = secrets.token_hex(8), fleet.ssh.probe_timeout
        try:
            output = await self._client.run(
                machine.id, endpoint, fleet.ssh, build_script(parts, nonce, timeout)
            )
        except SshError as error:
            return ProbeResult(answered=error.answered, symptoms=(Symptom(error.code, str(error)),))
        return read_output(output, parts, nonce, timeout, self._recalled[machine.id])

    async def follow(
        self,
        record: MachineRecord,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object] = lambda: None,
    ) -> TripwireEnd:
        """Call `on_trip` for each new line that a probe would look at, from `on_armed` on."""
        machine = record.machine
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        except ValueError:
            return TripwireEnd.UNAVAILABLE
        try:
            return await tripwire.follow(
                self._client, machine.id, endpoint, fleet, on_trip, on_armed
            )
        except StoreError:  # over its host key; the next probe reports that
            return TripwireEnd.ENDED

    def forget(self, machine_id: str) -> None:
        self._client.forget(machine_id)
        self._recalled.pop(machine_id, None)
        self._showed_gpus.discard(machine_id)

    async def close(self) -> None:
        await self._client.close()


def _has_news(report: ProbeResult) -> bool:
    return any(
        symptom.code == "notice.eviction"
        or (symptom.verdict.is_fault if symptom.verdict else not is_mild(symptom.code))
        for symptom in (*report.logged, *report.symptoms)
        if symptom.code != "smi.timeout"
    )
