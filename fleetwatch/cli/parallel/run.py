"""Run the command on every machine at once. Nothing is ever tried twice, once it may have begun."""

import asyncio
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from fleetwatch import app
from fleetwatch.cli import targets
from fleetwatch.cli.parallel import account
from fleetwatch.cli.parallel.choice import Chosen, choose
from fleetwatch.cli.parallel.request import Request, packed
from fleetwatch.cli.process import UsageError, duration_option, on_stop_signal
from fleetwatch.cli.progress import Progress
from fleetwatch.config.values import Endpoint
from fleetwatch.engine.world import monotonic
from fleetwatch.guest import command, parcel
from fleetwatch.guest.command import Command, Fate, Result
from fleetwatch.model import names
from fleetwatch.model.event import Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.placeholders import Placeholders, private_address
from fleetwatch.model.text import count
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError

_KEEPALIVE = 15  # four go unanswered before a machine is given up
_TIME_TO_STOP = 15
_NOT_BEGUN = Result(Fate.INTERRUPTED, "was not run: interrupted")


@dataclass
class Exec:
    words: Sequence[str]
    script: Path | None
    copies: Sequence[Path]
    folder: str | None
    timeout: str | None
    include_held: bool
    as_json: bool
    _seconds: float | None = None
    _archive: IO[bytes] | None = None
    _stop: asyncio.Event = field(default_factory=asyncio.Event)
    _begun: set[str] = field(default_factory=set)

    async def run(self, typed: Sequence[str], config_file: Path | None) -> ExitCode:
        if self.timeout is not None:
            self._seconds = duration_option("--timeout", self.timeout)
        if self.folder is not None and not self.copies:
            raise UsageError("--to says where --copy puts things; add --copy, or leave it out")
        request = Request.read(self.words, self.script, bool(self.copies))
        config = app.read_config(config_file)
        with packed(self.copies) as self._archive:
            async with app.opened(config, check=False) as state:
                chosen = await choose(typed, config, state, self.include_held)
                await _log(request, chosen, state)
                began = monotonic()
                client = SshClient(state.store)
                outcomes = await self._run_all(request, chosen, client)
                await client.close()
                return account.give(outcomes, monotonic() - began, self.as_json)

    async def _run_all(
        self, request: Request, chosen: Sequence[Chosen], client: SshClient
    ) -> list[account.Outcome]:
        ranked = [(each, each.reach) for each in chosen if isinstance(each.reach, Endpoint)]
        addresses = [private_address(each.machine) or "" for each, _ in ranked]
        hosts, began = "".join(f"{address}\n" for address in addresses), monotonic()
        outcomes = {
            each.machine.id: account.Outcome(each, Result(Fate.SKIPPED, f"skipped: {each.reach}"))
            for each in chosen
        }

        async def run_one(rank: int, each: Chosen, endpoint: Endpoint) -> None:
            order = request.for_machine(Placeholders(addresses[0], rank, len(ranked)), hosts)
            try:
                result = await self._visit(client, each, endpoint, order)
            except asyncio.CancelledError:
                result = _NOT_BEGUN
            outcomes[each.machine.id] = account.Outcome(each, result, rank, monotonic() - began)

        tasks = {
            each.machine.id: asyncio.create_task(run_one(rank, each, endpoint))
            for rank, (each, endpoint) in enumerate(ranked)
        }

        def interrupt() -> None:
            self._stop.set()
            for key in tasks.keys() - self._begun:
                tasks[key].cancel()

        on_stop_signal(interrupt, ExitCode.ATTENTION, within=_TIME_TO_STOP)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, interrupt)
        progress, label = Progress(), names.labels([each.machine for each in chosen])
        while going := [key for key, task in tasks.items() if not task.done()]:
            doing = "Ending it" if self._stop.is_set() else "Running"
            where = (
                f"{len(going):,} of {len(tasks):,}: {names.ranges(map(label.__getitem__, going))}"
            )
            progress.show(f"{doing} on {where}", monotonic() - began, in_pipes=False)
            await asyncio.wait(tasks.values(), timeout=0.5)
        progress.clear()
        for task in tasks.values():
            task.result()
        return list(outcomes.values())

    async def _visit(
        self, client: SshClient, each: Chosen, endpoint: Endpoint, order: Command
    ) -> Result:
        key = each.machine.id
        async with AsyncExitStack() as stack:
            try:
                opening = client.connection(key, endpoint, each.fleet.ssh)
                connection = await stack.enter_async_context(opening)
            except SshError as error:
                return Result(Fate.UNREACHABLE, f"was not reached: {error}")
            limit = each.fleet.ssh.probe_timeout
            if why := await command.wrong_machine(connection, each.machine, limit):
                return Result(Fate.UNREACHABLE, f"was not reached: {why}")
            connection.set_keepalive(_KEEPALIVE, 4)
            began, seconds = monotonic(), self._seconds
            if self._archive:
                try:
                    async with asyncio.timeout(seconds):
                        why = await parcel.send(connection, self._archive, self.folder or ".")
                except TimeoutError:
                    return Result(Fate.TIMEOUT, "was not run: the copy ran out of time")
                if why:
                    return Result(Fate.FAILED, f"was not run: the copy failed: {why}")
                seconds = seconds and max(seconds - (monotonic() - began), 0.001)
            self._begun.add(key)
            return await command.run(connection, order, seconds, self._stop)


async def _log(request: Request, chosen: Sequence[Chosen], state: app.State) -> None:
    reached = [each for each in chosen if isinstance(each.reach, Endpoint)]
    for fleet, machines in Counter(each.fleet.name for each in reached).items():
        reason = f"{targets.person()} runs {request.title} on {count(machines, 'machine')}"
        where = names.ranges(each.machine.name for each in reached if each.fleet.name == fleet)
        event = Event("order.given", fleet, code="exec", reason=reason, evidence={"on": where})
        await state.store.desk.leave(fleet, [], [event], state.clock())
