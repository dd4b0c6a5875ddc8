"""`sweep`: run the engine until it settles, then say how things stand."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fleetwatch import app, clouds
from fleetwatch.config.settings import Config
from fleetwatch.engine.engine import Engine, EngineOutcome
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.status import MachineStatus, Problem, is_under_way
from fleetwatch.reports import status, terminal
from fleetwatch.store.database import StoreError
from fleetwatch.util.aio import Cutoff, monotonic, run_for
from fleetwatch.util.text import duration, plain, plural

_PROGRESS_EVERY = 10
_MOST_PLAIN_ROWS = 200


class SweepResult:
    """How the machines stood at the end, worst first, and what happened on the way."""

    def __init__(self, outcome: EngineOutcome, events: Sequence[Entry], dry_run: bool) -> None:
        self.outcome, self.events, self._dry_run = outcome, events, dry_run
        self._in_events = {entry.get("machine_id", "") for entry in events}
        machines = [*outcome.abandoned, *self._with_notes(outcome.machines)]
        self._machines = terminal.worst_first(machines, self._in_events)

    def table(self, *, brief: bool) -> str:
        """If `brief` is set or the table is long, omit machines with no note and no event."""
        shown = self._machines
        if brief or len(shown) > _MOST_PLAIN_ROWS:
            shown = [
                machine
                for machine in shown
                if machine.note or machine.record.machine.id in self._in_events
            ]
        return terminal.machine_table(shown) if shown else ""

    def as_json(self) -> dict[str, Any]:
        return {
            "machines": [status.machine_json(machine) for machine in self._machines],
            "problems": [
                {"fleet": problem.fleet, "message": problem.message, "exit_code": problem.exit_code}
                for problem in self.outcome.problems
            ],
            "events": self.events,
            "summary": self.summary(),
            "dry_run": self._dry_run,
            "exit_code": self.outcome.exit_code,
        }

    def summary(self) -> str:
        machines, outcome = self._machines, self.outcome
        waiting = sum(machine.needs_attention for machine in machines)
        owed = sum(machine.record.owed_start for machine in machines)
        found = {(problem.fleet, problem.exit_code) for problem in outcome.problems}
        skipped = sum(code is ExitCode.BUSY for _, code in found)
        harmless = (ExitCode.OK, ExitCode.BUSY)
        troubled = len({fleet for fleet, code in found if fleet and code not in harmless})
        # A fleet that was skipped, or could not be listed, is not known to have no machines.
        is_unseen = skipped or outcome.exit_code is ExitCode.UNREACHABLE
        parts = [
            terminal.status_summary(machines)
            if machines or not is_unseen
            else "No machine was checked"
        ]
        if skipped:
            parts.append(f"Skipped {plural(skipped, 'fleet')} that another fleetwatch is watching")
        if waiting:
            parts.append(f"{waiting:,} {'needs' if waiting == 1 else 'need'} attention")
        if owed:
            parts.append(f"{owed:,} owed a start, which is left to a later sweep")
        if troubled:
            parts.append(f"{plural(troubled, 'fleet')} with a problem")
        if outcome.exit_code is ExitCode.OK:
            parts.append("Nothing needs attention")
        if self._dry_run:
            parts.append("Dry run: nothing was changed")
        return ". ".join(parts) + "."

    def _with_notes(self, machines: Sequence[MachineStatus]) -> list[MachineStatus]:
        """Give each machine that this sweep started or repaired a note, unless it has one."""
        done = {
            entry["machine_id"]: "started" if entry["remedy"] == "start" else "repaired"
            for entry in self.events
            if entry["event"] == "repair.succeeded"
            or (entry["event"], entry.get("remedy")) == ("action.succeeded", "start")
        }
        return [
            replace(
                machine, note=machine.note or f"{done[machine.record.machine.id]} in this sweep"
            )
            if machine.record.machine.id in done
            else machine
            for machine in machines
        ]


@dataclass
class Sweep:
    """One pass over every fleet."""

    config: Config
    dry_run: bool
    follow_through: bool
    on_event: Callable[[Entry], None]
    on_progress: Callable[[str], None]
    listen_for_stop: Callable[[], asyncio.Event]  # called before each wait that may be cut short
    _events: list[Entry] = field(default_factory=list)

    async def run(self, timeout: float) -> SweepResult:
        running = app.dry_run_engine if self.dry_run else app.run_engine
        outcome = None
        try:
            async with running(self.config, self._collect) as engine:
                cutoff = await self._wait(engine, timeout)
                outcome = await engine.outcome()
            if not (self.dry_run or cutoff is Cutoff.INTERRUPTED):
                await self._sign_off(outcome)
        except StoreError as error:
            if outcome is None:
                raise
            outcome.problems.append(Problem(None, str(error), ExitCode.UNREACHABLE, urgent=True))
        return SweepResult(outcome, self._events, self.dry_run)

    def _collect(self, entries: Sequence[Entry]) -> None:
        self._events += entries
        for entry in entries:
            self.on_event(entry)

    async def _wait(self, engine: Engine, timeout: float) -> Cutoff | None:
        began = monotonic()

        async def tell_progress() -> None:
            waiting_for = _describe_wait(engine.machine_statuses())
            self.on_progress(f"After {duration(monotonic() - began)}, {waiting_for}.")

        return await run_for(
            timeout,
            self._settle(engine),
            self.listen_for_stop(),
            meanwhile=tell_progress,
            every=_PROGRESS_EVERY,
        )

    async def _settle(self, engine: Engine) -> None:
        await engine.settled(follow_through=self.follow_through)
        # Wait for the user's move and reboot commands. Our exit may end the container or systemd
        # unit, which would kill those commands and leave their machines off.
        while any(map(_runs_a_command, engine.records())):
            await asyncio.sleep(0.1)

    async def _sign_off(self, outcome: EngineOutcome) -> None:
        sending = app.notify_after_sweep(self.config, outcome)
        problems = await run_for(math.inf, sending, self.listen_for_stop())
        if not isinstance(problems, Cutoff):
            outcome.problems.extend(problems)


def _runs_a_command(record: MachineRecord) -> bool:
    return bool(record.repair and record.repair.token) and not clouds.is_in_a_cloud(record.machine)


def _describe_wait(machines: Sequence[MachineStatus]) -> str:
    busy = [machine for machine in machines if is_under_way(machine.record)]
    if not busy:
        unprobed = sum(
            machine.record.findings is None for machine in machines if machine.record.verdict
        )
        return f"{unprobed:,} still to be probed" if unprobed else "still listing and probing"
    named = "; ".join(f"{machine.record.machine.name} ({machine.note})" for machine in busy[:3])
    return plain(f"waiting for {plural(len(busy), 'machine')}: {named}")
