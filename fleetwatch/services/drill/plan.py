"""What a drill would do to which machine, and at what cost. Nothing here changes anything."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fleetwatch import clouds
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.engine.dependencies import Dependencies, OwnHost, this_host
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import drill, plan
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.services import Unreachable, UsageError
from fleetwatch.services.arguments import Target, targets_among
from fleetwatch.util.text import name_list, plain

_STEPS = {
    Remedy.MOVE: "stop it, start it",
    Remedy.REDEPLOY: "move it to another host",
    Remedy.REBOOT: "reboot it",
}


class Refused(Exception):
    """The machine may not be drilled now. As for an order that a guard refuses, the exit is 1."""


@dataclass(frozen=True, slots=True)
class DrillPlan:
    """One machine, as its cloud shows it just now, and the repair that it would get."""

    fleet: Fleet
    machine: Machine
    remedy: Remedy
    evicts: bool
    move_cost: str | None
    jobs: Sequence[str]  # the fleet's, which may have a member on it
    currency: str

    def __str__(self) -> str:
        machine, fleet = self.machine, self.fleet
        steps = "have the cloud evict it, start it" if self.evicts else _STEPS[self.remedy]
        drain = "drain it, " if fleet.drain else ""
        last = "probe it again, and run `ready`" if fleet.ready else "and probe it again"
        sentences = [
            f"This drill will probe {machine.name} in the fleet {fleet.name}, {drain}{steps}, "
            f"{last}.",
            "Any work on it ends, and it is out of work for some minutes.",
        ]
        if self.jobs:
            sentences.append(f"If {name_list(self.jobs)} runs on it, that job is interrupted.")
        if self.remedy is Remedy.REBOOT:
            sentences.append(f"It cannot be moved safely, since {machine.why_not}.")
        else:
            sentences.append(f"A move {self.move_cost or 'may wipe its local disks'}.")
        if fleet.hourly_price:
            sentences.append(f"An hour of it costs {fleet.hourly_price:g} {self.currency}.")
        return plain(" ".join(sentences), 2000)


async def plan_drill(name: str, config: Config, deps: Dependencies, *, evicts: bool) -> DrillPlan:
    """Raises UsageError, Unreachable or Refused."""
    record = await _find(name, config, deps)
    fleet = next(fleet for fleet in config.fleet if fleet.name == record.fleet)
    machine, provider = record.machine, clouds.provider_of(fleet)
    if evicts and (why := provider.why_not_evict(machine)):
        raise Refused(plain(f"{machine.name} will not be evicted: {why}"))
    remedy = plan.remedy_to_drill(machine)
    inbox = await deps.store.inbox.snapshot(fleet.name)
    for pending in inbox.pending_orders:
        if pending.machine_id in (machine.id, None):
            record = replace(record, order=pending.order)
    situation = Situation(
        fleet,
        deps.now(),
        machine=machine,
        restrictions=Restrictions(fleet, config.fleet, inbox.holds),
        is_own_machine=OwnHost(this_host()).is_on(record),
    )
    if refusal := drill.why_refused(record, remedy, situation):
        raise Refused(plain(f"{machine.name} will not be drilled: {refusal}"))
    cost = None if remedy is Remedy.REBOOT else await provider.move_cost(fleet, [machine])
    jobs = [job.name for job in config.job if job.fleet == fleet.name]
    return DrillPlan(fleet, machine, remedy, evicts, cost, jobs, config.currency)


async def _find(name: str, config: Config, deps: Dependencies) -> MachineRecord:
    """The machine's record with a fresh reading. On the first day, no sweep has stored one yet."""
    stored = {fleet.name: (await deps.store.load(fleet.name))[1] for fleet in config.fleet}
    try:
        candidates = [target.fleet for target in targets_among([name], stored)]
    except UsageError:
        candidates = list(stored)
    listed: dict[str, list[MachineRecord]] = {}
    failures = []
    for fleet in (fleet for fleet in config.fleet if fleet.name in candidates):
        known = {record.machine.id: record for record in stored[fleet.name]}
        try:
            listed[fleet.name] = [
                replace(known.get(machine.id, MachineRecord(fleet.name, machine)), machine=machine)
                for machine in await clouds.list_once(fleet)
                if machine.power is not Power.GONE
            ]
        except CloudError as error:
            failures.append(f"the fleet {fleet.name} cannot be listed: {error.failure.message}")
    if failures:  # the name might be that of a machine in the fleet that cannot be listed
        raise Unreachable("\n".join(failures))
    return _one_machine(targets_among([name], listed, "; `fleetwatch sweep` lists the machines"))


def _one_machine(targets: list[Target]) -> MachineRecord:
    if len(targets) > 1 or targets[0].is_fleet:
        records = [record for target in targets for record in target.records]
        example = f", such as {records[0].machine.name}" if records else ""
        raise UsageError(plain(f"a drill takes one machine{example}"))
    return targets[0].records[0]
