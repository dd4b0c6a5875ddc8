"""Probe a machine in one SSH round trip. Every failure comes back as a report."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.guest import probes, script, tripwire
from fleetwatch.guest.lines.tally import is_mild
from fleetwatch.guest.probe import Probe
from fleetwatch.guest.probes import boot, smi
from fleetwatch.guest.probes.smi_script import HUNG_AFTER
from fleetwatch.guest.recall import Recall
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Machine
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report, Unfollowed
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.store.errors import StoreError

_BETWEEN_ASKS = 0.2


class SshProber:
    def __init__(self, client: SshClient) -> None:
        self._client = client
        self._recalled: defaultdict[str, Recall] = defaultdict(Recall)
        self._showed_gpus: set[str] = set()

    async def probe(self, record: Record, fleet: Fleet) -> Report:
        machine = record.machine
        had_gpus = machine.id in self._showed_gpus
        report = await self._run(machine, fleet, probes.plan(record, fleet))
        # After a long interval the saved report is too old. A machine that was judged last time
        # must not turn unknown for that, unless the probe has urgent news.
        deadline = time.monotonic() + HUNG_AFTER  # whatever the guest says
        while had_gpus and smi.is_due_soon(report) and not _has_news(report):
            await asyncio.sleep(_BETWEEN_ASKS)
            later = await self.ask(machine, fleet, smi.probe(fleet))
            if later.boot_id != report.boot_id or time.monotonic() > deadline:
                break
            report = smi.completed(report, later)
        if report.gpus:
            self._showed_gpus.add(machine.id)
        else:
            self._showed_gpus.discard(machine.id)
        return report

    async def ask(self, machine: Machine, fleet: Fleet, part: Probe) -> Report:
        """One part alone."""
        first = boot.probes(Record(fleet.name, machine), fleet)
        return await self._run(machine, fleet, [*first, part])

    async def _run(self, machine: Machine, fleet: Fleet, parts: Sequence[Probe]) -> Report:
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        except ValueError:
            message = f"the cloud gives it no {fleet.ssh.address} address; check ssh.address"
            return Report(answered=False, symptoms=(Symptom("ssh.no_address", message),))
        nonce, timeout = secrets.token_hex(8), fleet.ssh.probe_timeout
        try:
            output = await self._client.run(
                machine.id, endpoint, fleet.ssh, script.build(parts, nonce, timeout)
            )
        except SshError as error:
            return Report(answered=error.answered, symptoms=(Symptom(error.code, str(error)),))
        return script.read(output, parts, nonce, timeout, self._recalled[machine.id])

    async def follow(
        self,
        record: Record,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object] = lambda: None,
    ) -> Unfollowed:
        """Call `on_trip` for each new line that a probe would look at, from `on_armed` on."""
        machine = record.machine
        try:
            endpoint = parse_host(fleet.ssh.address_of(machine) or "")
        except ValueError:
            return Unfollowed.UNAVAILABLE
        try:
            return await tripwire.follow(
                self._client, machine.id, endpoint, fleet, on_trip, on_armed
            )
        except StoreError:  # over its host key; the next probe reports that
            return Unfollowed.ENDED

    def forget(self, machine_id: str) -> None:
        self._client.forget(machine_id)
        self._recalled.pop(machine_id, None)
        self._showed_gpus.discard(machine_id)

    async def close(self) -> None:
        await self._client.close()


def _has_news(report: Report) -> bool:
    return any(
        symptom.code == "notice.eviction"
        or (symptom.verdict.is_fault if symptom.verdict else not is_mild(symptom.code))
        for symptom in (*report.logged, *report.symptoms)
        if symptom.code != "smi.timeout"
    )
