"""`fleetwatch sweep`: run the engine until it settles, then say how things stand."""

import asyncio
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fleetwatch import app, clouds
from fleetwatch.cli.process import acting, duration_option, on_stop_signal, say, say_error, say_news
from fleetwatch.config.settings import Config
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.outcome import Outcome
from fleetwatch.engine.world import monotonic
from fleetwatch.model.event import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.record import Record
from fleetwatch.model.text import count, plain, span
from fleetwatch.notify.sentences import sentence, stamped
from fleetwatch.policy.problems import Problem
from fleetwatch.policy.standing import Standing, is_under_way
from fleetwatch.reports import status_json
from fleetwatch.reports.terminal import table
from fleetwatch.store.errors import StoreError

_PROGRESS_EVERY = 10
_MOST_PLAIN_ROWS = 200


@dataclass
class Sweep:
    dry_run: bool
    follow_through: bool
    quiet: bool
    as_json: bool
    events: list[Entry] = field(default_factory=list)
    interrupted: bool = False

    async def run(self, config_file: Path | None, timeout: str) -> ExitCode:
        seconds = duration_option("--timeout", timeout)
        config = app.read_config(config_file)
        if self.quiet:
            logging.getLogger("fleetwatch").setLevel(logging.ERROR)

        outcome = None
        try:
            with acting():
                running = app.rehearsing if self.dry_run else app.running
                async with running(config, self._hear) as engine:
                    await self._wait(engine, seconds)
                    outcome = await engine.outcome()
                if not (self.dry_run or self.interrupted):
                    await self._sign_off(config, outcome)
        except StoreError as error:
            if outcome is None:
                raise
            outcome.problems.append(Problem(None, str(error), ExitCode.UNREACHABLE, urgent=True))
        self._report(outcome)
        return outcome.exit_code

    def _hear(self, entries: Sequence[Entry]) -> None:
        self.events += entries
        if not self.quiet:
            for entry in entries:
                say_news(sentence(entry), sys.stderr if self.as_json else sys.stdout)

    async def _wait(self, engine: Engine, seconds: float) -> None:
        began = monotonic()
        settled = asyncio.create_task(self._settle(engine))
        on_stop_signal(settled.cancel, ExitCode.ATTENTION)
        while not settled.done() and (left := began + seconds - monotonic()) > 0:
            await asyncio.wait([settled], timeout=min(left, _PROGRESS_EVERY))
            if not settled.done() and not self.quiet and left > _PROGRESS_EVERY:
                waited = span(monotonic() - began)
                say_news(f"After {waited}, {_awaited(engine.standings())}.", sys.stderr)
        self.interrupted = settled.cancelled()
        settled.cancel()

    async def _settle(self, engine: Engine) -> None:
        await engine.settled(follow_through=self.follow_through)
        # The end of a container or of a unit would kill the command, and leave its machine off.
        while any(map(_runs_a_command, engine.records())):
            await asyncio.sleep(0.1)

    async def _sign_off(self, config: Config, outcome: Outcome) -> None:
        sending = asyncio.create_task(app.sign_off(config, outcome))
        on_stop_signal(sending.cancel, ExitCode.ATTENTION)
        await asyncio.wait([sending])
        if not sending.cancelled():
            outcome.problems.extend(sending.result())

    def _report(self, outcome: Outcome) -> None:
        if self.quiet and not (self.events or outcome.is_urgent or self.as_json):
            return None
        news = {entry.get("machine_id", "") for entry in self.events}
        machines = table.in_order([*outcome.abandoned, *self._annotated(outcome.machines)], news)
        if self.as_json:
            report = {
                "machines": [status_json.machine(each) for each in machines],
                "problems": [
                    {
                        "fleet": problem.fleet,
                        "message": problem.message,
                        "exit_code": problem.exit_code,
                    }
                    for problem in outcome.problems
                ],
                "events": self.events,
                "summary": self._summary(machines, outcome),
                "dry_run": self.dry_run,
                "exit_code": outcome.exit_code,
            }
            return say(json.dumps(report, indent=2))

        if self.quiet:
            for entry in self.events:
                say(stamped(sentence(entry), entry["ts"]))
        shown = machines
        if self.quiet or len(machines) > _MOST_PLAIN_ROWS:
            shown = [each for each in machines if each.note or each.record.machine.id in news]
        if shown:
            gap = "\n" if self.events else ""
            say(f"{gap}{table.table(shown)}\n")
        for problem in outcome.problems:
            say_error(str(problem))
        return say(self._summary(machines, outcome))

    def _annotated(self, machines: Sequence[Standing]) -> list[Standing]:
        """A machine that is well again says what was done to it."""
        done = {
            entry["machine_id"]: "started" if entry["remedy"] == "start" else "repaired"
            for entry in self.events
            if entry["event"] == "repair.succeeded"
            or (entry["event"], entry.get("remedy")) == ("action.succeeded", "start")
        }
        return [
            replace(each, note=each.note or f"{done[each.record.machine.id]} in this sweep")
            if each.record.machine.id in done
            else each
            for each in machines
        ]

    def _summary(self, machines: Sequence[Standing], outcome: Outcome) -> str:
        waiting = sum(each.needs_attention for each in machines)
        owed = sum(each.record.owed_start for each in machines)
        grave = [problem for problem in outcome.problems if problem.exit_code is not ExitCode.OK]
        troubled = len({problem.fleet for problem in grave if problem.fleet})
        parts = [table.summary(machines)]
        if waiting:
            parts.append(f"{waiting:,} need{'s' * (waiting == 1)} attention")
        if owed:
            parts.append(f"{owed:,} owed a start, which is left to a later sweep")
        if troubled:
            parts.append(f"{count(troubled, 'fleet')} in trouble")
        if outcome.exit_code is ExitCode.OK:
            parts.append("Nothing needs attention")
        if self.dry_run:
            parts.append("Dry run: nothing was changed")
        return ". ".join(parts) + "."


def _runs_a_command(record: Record) -> bool:
    return bool(record.repair and record.repair.token) and not clouds.is_in_a_cloud(record.machine)


def _awaited(machines: Sequence[Standing]) -> str:
    busy = [each for each in machines if is_under_way(each.record)]
    if not busy:
        unprobed = sum(each.record.findings is None for each in machines if each.record.verdict)
        return f"{unprobed:,} still to be probed" if unprobed else "still listing and probing"
    named = "; ".join(f"{each.record.machine.name} ({each.note})" for each in busy[:3])
    return plain(f"waiting for {count(len(busy), 'machine')}: {named}")
