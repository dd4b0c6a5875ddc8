"""`approve`: let the repairs that wait in ask mode go ahead."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.modes import Mode
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Need
from fleetwatch.policy import approvals, guards, plan
from fleetwatch.policy.status import is_blocked_by_cloud, machine_status
from fleetwatch.services import UsageError
from fleetwatch.services.arguments import Target, user_name
from fleetwatch.services.orders import OrderResult
from fleetwatch.services.repair import MachineOrder
from fleetwatch.util.text import plain, plural


class RepairApproval(MachineOrder):
    """Approves each machine's repair as the store shows it, and follows those repairs."""

    def __init__(
        self, targets: Sequence[Target], fleets: Sequence[Fleet], deps: Dependencies
    ) -> None:
        if fleet := next((target.fleet for target in targets if target.is_fleet), None):
            raise UsageError(
                f"{fleet} is a fleet, and an approval is for one machine's fault; "
                "name the machines, which `fleetwatch status` lists"
            )
        super().__init__(OrderKind.APPROVE, targets, fleets, deps)

    async def _give(self) -> None:
        self._latest = await self._read()
        # Every machine is checked first, so that a mistake in one name approves nothing.
        needs = [
            (target, self._need_to_approve(target.records[0]))
            for target in self._targets
            if not (target.records[0].repair and target.records[0].approval)
        ]
        at, by = self._deps.clock(), user_name()
        for target, need in needs:
            approval = approvals.approval_for(target.records[0], need, by)
            event = target.event(
                "approval.given",
                f"{by} approved it ({need.reason})",
                remedy=need.remedy,
                urgency=need.urgency,
                code=need.code,
                evidence={**need.evidence, "by": by},
            )
            order = Order(OrderKind.APPROVE, by, at.steady, approval=approval)
            await self._deps.store.inbox.give(
                order, [(target.fleet, target.machine_id)], [event], at
            )

    def _need_to_approve(self, record: MachineRecord) -> Need:
        situation = self._situation(record)
        fleet = situation.fleet
        need = plan.find_need(record, fleet, situation.now)
        if fleet.mode is not Mode.ASK:
            why = (
                f'fleet {fleet.name} is in {fleet.mode} mode, and only mode = "ask" waits for '
                "approval; `fleetwatch repair` orders a repair in any mode"
            )
        elif record.repair or record.order or not (need and need.remedy.is_limited):
            why = machine_status(record, situation).note or f"it is {record.verdict or 'off'}"
        elif block := guards.check_forbidden(record, need, situation):
            why = block.reason
        else:
            return need
        said = f"{record.machine.name} has no repair to approve: {why}. Nothing was approved"
        raise UsageError(plain(said, 1000))

    def _result(self, events: Sequence[Entry]) -> OrderResult:
        result, records = super()._result(events), self._latest.records.values()
        kinds = [entry["event"] for entry in events]
        summary = f"Repaired {plural(kinds.count('repair.succeeded'), 'machine')}."
        if lapsed := kinds.count("approval.lapsed"):
            summary += f" {plural(lapsed, 'approval')} lapsed."
        stands = self._latest.is_in_inbox or any(record.approval for record in records)
        if stands:
            summary += " The daemon or the next sweep will do the rest of what you approved."
        code = ExitCode.ATTENTION if stands or lapsed or result.notes else ExitCode.OK
        if any(map(is_blocked_by_cloud, records)):
            code = ExitCode.UNREACHABLE
        return replace(result, summary=summary, exit_code=code)
