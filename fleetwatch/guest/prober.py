"""Probe a machine in one SSH round trip. Every failure comes back as a symptom in the result.

`script.build_script` joins the probes into one script, and `read_output` splits what comes back.
"""

import asyncio
import hashlib
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest import probes, tripwire
from fleetwatch.guest.logs.symptoms import is_serious
from fleetwatch.guest.probe import END_MARK, NoAnswer, Probe, with_no_answer, with_symptom
from fleetwatch.guest.probes import boot, gpus
from fleetwatch.guest.probes.gpus import HUNG_AFTER
from fleetwatch.guest.script import build_script, with_followers
from fleetwatch.model.health import ProbeResult, Symptom, TripwireEnd
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.client import SshClient, SshOutput
from fleetwatch.ssh.errors import SshError
from fleetwatch.store.database import StoreError
from fleetwatch.util.text import duration, plain

_SMI_POLL_INTERVAL = 0.2

_EMPTY_RESULT = ProbeResult()

_NO_ANSWER_BY_STATUS = {
    "stuck": NoAnswer.STUCK,
    "137": NoAnswer.TIMED_OUT,
    "127": NoAnswer.CANNOT_RUN,
}


class ParseCache:
    """One machine's parse results. A part with `gauges` is reparsed only if the rest changes."""

    __slots__ = ("_parts",)

    def __init__(self) -> None:
        self._parts: dict[str, tuple[bytes, dict[str, Any]]] = {}

    def parse(self, probe: Probe, text: str, result: ProbeResult) -> ProbeResult:
        if probe.gauges is None:
            return probe.parse(text, result)
        steady = probe.gauges.pattern.sub("", text)
        return probe.gauges.parse(text, self._parse_steady(probe, steady, result))

    def _parse_steady(self, probe: Probe, text: str, result: ProbeResult) -> ProbeResult:
        fingerprint = hashlib.sha256(text.encode()).digest()
        known, found = self._parts.get(probe.name, (b"", {}))
        if fingerprint != known:
            alone = probe.parse(text, _EMPTY_RESULT)
            found = {
                field.name: value
                for field in fields(ProbeResult)
                if (value := getattr(alone, field.name)) != getattr(_EMPTY_RESULT, field.name)
            }
            self._parts[probe.name] = fingerprint, found
        added: dict[str, Any] = {"symptoms": (*result.symptoms, *found.get("symptoms", ()))}
        return replace(result, **found | added)


class SshProber:
    """Runs probes and the tripwire over SSH. It is the engine's `Prober`."""

    def __init__(self, client: SshClient) -> None:
        self._client = client
        self._parse_caches: defaultdict[str, ParseCache] = defaultdict(ParseCache)
        self._showed_gpus: set[str] = set()

    async def probe(self, record: MachineRecord, fleet: Fleet) -> ProbeResult:
        machine = record.machine
        had_gpus = machine.id in self._showed_gpus
        result = await self._run(machine, fleet, probes.probes_for(record, fleet))
        # A slow nvidia-smi saves its report on the guest, but after a long interval that report is
        # too old. Wait for the next one, or a machine that had a verdict would become unknown.
        deadline = time.monotonic() + HUNG_AFTER  # by our clock, which the guest cannot stall
        while had_gpus and gpus.is_smi_due_soon(result) and not _is_urgent(result):
            await asyncio.sleep(_SMI_POLL_INTERVAL)
            later = await self.probe_only(machine, fleet, gpus.smi_probe(fleet))
            if later.boot_id != result.boot_id or time.monotonic() > deadline:
                break
            result = gpus.with_later_smi(result, later)
        if result.gpus:
            self._showed_gpus.add(machine.id)
        else:
            self._showed_gpus.discard(machine.id)
        return result

    async def probe_only(self, machine: Machine, fleet: Fleet, part: Probe) -> ProbeResult:
        """Run one part, together with the boot probe, since output with no boot id is ignored."""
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
        return read_output(output, parts, nonce, timeout, self._parse_caches[machine.id])

    async def follow(
        self,
        record: MachineRecord,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object] = lambda: None,
    ) -> TripwireEnd:
        """Call `on_armed` once the logs are followed, then `on_trip` when a line needs a probe."""
        machine = record.machine
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        except ValueError:
            return TripwireEnd.UNAVAILABLE
        try:
            return await tripwire.follow(
                self._client, machine.id, endpoint, fleet, on_trip, on_armed
            )
        except StoreError:  # the host key could not be checked; the next probe reports that
            return TripwireEnd.ENDED

    def forget(self, machine_id: str) -> None:
        self._client.forget(machine_id)
        self._parse_caches.pop(machine_id, None)
        self._showed_gpus.discard(machine_id)

    async def close(self) -> None:
        await self._client.close()


def _is_urgent(result: ProbeResult) -> bool:
    """Whether the result shows an eviction or a fault, which must not wait for nvidia-smi."""
    return any(
        symptom.code == "notice.eviction" or is_serious(symptom)
        for symptom in (*result.logged, *result.symptoms)
        if symptom.code != "smi.timeout"
    )


def read_output(
    output: SshOutput,
    probes: Sequence[Probe],
    nonce: str,
    timeout: float,
    cache: ParseCache | None = None,
) -> ProbeResult:
    """Parse each section between its markers, ignoring login banners and truncated sections."""
    result, cache = ProbeResult(), cache or ParseCache()
    is_over = f"\n{nonce} over\n" in output.text
    for probe in with_followers(probes):
        _, began, rest = output.text.partition(f"\n{nonce} begin {probe.label}\n")
        section, ended, rest = rest.partition(f"\n{nonce} end {probe.label} ")
        status = re.match(r"(\w{1,5})\n", rest)
        if probe.when and is_over and not began:
            continue
        if not (ended and status):
            if result.boot_id is None:
                return with_symptom(result, *_why_unfinished(output, nonce, timeout))
            is_over = False
            # The whole script's timeout says nothing about this part, so it is not a hang.
            if probe.on_no_answer:
                result = probe.on_no_answer(NoAnswer.CUT_OFF, result)
            continue
        text, _, last = section.strip("\n").rpartition("\n")
        if status[1] == "0" and last == END_MARK:
            result = cache.parse(probe, text, result)
        else:
            why = _NO_ANSWER_BY_STATUS.get(status[1], NoAnswer.CUT_OFF)
            if probe.on_no_answer:
                result = probe.on_no_answer(why, result)
            else:
                result = with_no_answer(result, probe.name, why)
        if result.boot_id is None:
            return result  # without a boot id, no other part's output can be used
    if is_over:
        return result
    return with_symptom(result, *_why_unfinished(output, nonce, timeout))


def _why_unfinished(output: SshOutput, nonce: str, timeout: float) -> tuple[str, str]:
    if output.timed_out:
        return "probe.timeout", f"the probe had not finished after {duration(timeout)}"
    if nonce not in output.text:
        said = plain(output.text, 200) or "nothing"
        return "probe.incomplete", f"the login did not run the probe, and said: {said}"
    return "probe.incomplete", "the probe's output is cut off or too long"
