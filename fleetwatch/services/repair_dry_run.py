"""`repair --dry-run`: what the order would do to each machine, as it is now. Nothing is stored."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from fleetwatch import app
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.events import Change
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import STEPS, Remedy, RepairStep
from fleetwatch.policy import approvals, guards, hooks, plan, slurm
from fleetwatch.policy.disruption_budget import check_limit, repair_limit
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.status import machine_status
from fleetwatch.reports.status import machine_json
from fleetwatch.services import arguments, hosts
from fleetwatch.services.orders import OrderResult
from fleetwatch.util.text import plain, plural


@dataclass(frozen=True, slots=True)
class _Plan:
    """What the order would do to one machine."""

    remedy: Remedy
    steps: Sequence[str]
    would_lose: str
    refused: str | None  # why the order would fail
    waits: str | None  # why it would not begin at once

    def __str__(self) -> str:
        if self.refused:
            return f"would not {self.remedy} it: {self.refused}"
        said = f"would {self.remedy} it ({', '.join(self.steps)}), and lose {self.would_lose}"
        return f"{said}; it would wait, since {self.waits}" if self.waits else said


async def dry_run_repair(
    kind: OrderKind, names: Sequence[str], config: Config, timeout: float
) -> OrderResult:
    """List and probe afresh, on a copy of the store, and then ask policy about the order."""
    async with app.dry_run_engine(config, lambda _: None) as engine:
        error: str | None = "the fleets were not listed and probed within --timeout"
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await engine.settled(follow_through=False)
            error = hosts.engine_error(engine)
        situations = engine.situations()
    by_fleet: dict[str, list[MachineRecord]] = {fleet.name: [] for fleet in config.fleet}
    for record, _ in situations.values():
        by_fleet[record.fleet].append(record)
    if error and not situations:
        summary = f"Nothing could be planned: {error}."
        return OrderResult({"machines": []}, [], [], summary, ExitCode.UNREACHABLE)

    targets = arguments.targets_among(names, by_fleet, hint="")
    chosen = {
        record.machine.id: situations[record.machine.id]
        for target in targets
        for record in target.records
    }.values()
    plans = [_plan(kind, record, situation) for record, situation in chosen]
    notes = [
        plain(f"{record.machine.name}: {planned}", 1000)
        for (record, _), planned in zip(chosen, plans, strict=True)
    ]
    going = [pair for pair, planned in zip(chosen, plans, strict=True) if not planned.refused]
    limits = {
        record.fleet: repair_limit(situation.counts, situation.fleet) for record, situation in going
    }
    for fleet, machines in Counter(record.fleet for record, _ in going).items():
        if machines > limits[fleet]:
            notes.append(f"Fleet {fleet} would go {limits[fleet]} at a time.")
    if error:
        notes.append(plain(f"This may be out of date: {error}", 1000))
    summary = f"Dry run: {len(going)} of {plural(len(plans), 'machine')} would be repaired."
    code = ExitCode.OK if going and len(going) == len(plans) else ExitCode.ATTENTION
    subjects = [
        machine_json(machine_status(record, situation)) | {"plan": asdict(planned)}
        for (record, situation), planned in zip(chosen, plans, strict=True)
    ]
    return OrderResult(
        {"machines": subjects},
        [],
        notes,
        f"{summary} Nothing was changed.",
        ExitCode.UNREACHABLE if error else code,
    )


def _plan(kind: OrderKind, record: MachineRecord, situation: Situation) -> _Plan:
    fleet, order = situation.fleet, Order(kind, arguments.user_name(), situation.now)
    need = plan.need_for_order(order, record, fleet)
    settled = plan.settle_order(Change(record).set(order=order), order, fleet)
    refused = next((event.reason for event in settled.events), None)
    if not refused and (forbidden := guards.check_forbidden(record, need, situation)):
        refused = forbidden.reason
    waits = None
    if record.repair:
        waits = f"a {record.repair.need.remedy} of it is under way"
    elif record.machine.power is not Power.RUNNING:
        waits = f"it is {record.machine.power}"
    elif limit := check_limit(record, need, situation):
        waits = limit.reason
    steps, losses = _steps(need.remedy, record, fleet), approvals.would_lose(record, need, fleet)
    return _Plan(need.remedy, steps, losses, refused, None if refused else waits)


def _steps(remedy: Remedy, record: MachineRecord, fleet: Fleet) -> list[str]:
    """The remedy's own steps, with the hooks that would run around them."""
    drains = hooks.can_drain(record, fleet) and not hooks.is_drained_now(record)
    steps = [step.value for step in STEPS[remedy] if drains or step is not RepairStep.DRAIN]
    comes_back = RepairStep.VERIFY in steps
    if fleet.ready and comes_back and not record.machine.is_windows:
        steps.append(Hook.READY)
    if fleet.has_cordon and not slurm.is_left_to_power_saving(record, fleet):
        steps = [Hook.CORDON, *steps, *([Hook.UNCORDON] if comes_back else [])]
    return steps
