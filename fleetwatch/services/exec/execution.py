"""Run the command on every machine at once. Nothing is ever tried twice, once it may have begun."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import IO

from fleetwatch.config.values import Endpoint
from fleetwatch.engine.world import monotonic
from fleetwatch.guest import command, parcel
from fleetwatch.guest.command import Command, Fate, Result
from fleetwatch.model import names
from fleetwatch.model.event import Event
from fleetwatch.model.moment import Moment
from fleetwatch.model.placeholders import Placeholders, private_address
from fleetwatch.model.text import count
from fleetwatch.services import targets
from fleetwatch.services.exec.request import Request
from fleetwatch.services.exec.results import Outcome, Results
from fleetwatch.services.exec.selection import Chosen
from fleetwatch.services.progress import Progress
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.store.store import Store

_KEEPALIVE = 15  # four go unanswered before a machine is given up
_PROGRESS_EVERY = 0.5
_NOT_BEGUN = Result(Fate.INTERRUPTED, "was not run: interrupted")


class Execution:
    """One run of a command on the chosen machines."""

    def __init__(
        self,
        request: Request,
        chosen: Sequence[Chosen],
        *,
        archive: IO[bytes] | None,  # to be unpacked first
        folder: str | None,  # where
        timeout: float | None,
    ) -> None:
        self._request, self._chosen = request, chosen
        self._archive, self._folder, self._timeout = archive, folder, timeout
        self._stop = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[Outcome]] = {}  # by machine id
        self._begun: set[str] = set()  # the ids of those on which the command may be running

    async def log(self, store: Store, at: Moment) -> None:
        """Store an event for each fleet, to say who runs what."""
        reached = [chosen for chosen in self._chosen if isinstance(chosen.reach, Endpoint)]
        for fleet, machines in Counter(chosen.fleet.name for chosen in reached).items():
            reason = (
                f"{targets.person()} runs {self._request.title} on {count(machines, 'machine')}"
            )
            where = names.ranges(
                chosen.machine.name for chosen in reached if chosen.fleet.name == fleet
            )
            event = Event("order.given", fleet, code="exec", reason=reason, evidence={"on": where})
            await store.desk.leave(fleet, [], [event], at)

    async def run(self, store: Store, progress: Progress) -> Results:
        client, began = SshClient(store), monotonic()
        ranked = [
            (chosen, chosen.reach) for chosen in self._chosen if isinstance(chosen.reach, Endpoint)
        ]
        addresses = [private_address(chosen.machine) or "" for chosen, _ in ranked]
        hosts = "".join(f"{address}\n" for address in addresses)

        async def run_one(rank: int, chosen: Chosen, endpoint: Endpoint) -> Outcome:
            order = self._request.for_machine(Placeholders(addresses[0], rank, len(ranked)), hosts)
            try:
                result = await self._visit(client, chosen, endpoint, order)
            except asyncio.CancelledError:
                result = _NOT_BEGUN
            return Outcome(chosen, result, rank, monotonic() - began)

        self._tasks = {
            chosen.machine.id: asyncio.create_task(run_one(rank, chosen, endpoint))
            for rank, (chosen, endpoint) in enumerate(ranked)
        }
        await self._show_until_done(progress, began)
        outcomes = [self._outcome(chosen) for chosen in self._chosen]
        await client.close()
        return Results(outcomes, monotonic() - began)

    def interrupt(self) -> None:
        """End the command where it runs, and begin it nowhere else."""
        self._stop.set()
        for machine_id in self._tasks.keys() - self._begun:
            self._tasks[machine_id].cancel()

    async def _show_until_done(self, progress: Progress, began: float) -> None:
        tasks, label = self._tasks, names.labels([chosen.machine for chosen in self._chosen])
        while going := [label[machine_id] for machine_id, task in tasks.items() if not task.done()]:
            doing = "Ending it" if self._stop.is_set() else "Running"
            where = f"{len(going):,} of {len(tasks):,}: {names.ranges(going)}"
            progress.show(f"{doing} on {where}", monotonic() - began, in_pipes=False)
            await asyncio.wait(tasks.values(), timeout=_PROGRESS_EVERY)

    def _outcome(self, chosen: Chosen) -> Outcome:
        if task := self._tasks.get(chosen.machine.id):
            return task.result()
        return Outcome(chosen, Result(Fate.SKIPPED, f"skipped: {chosen.reach}"))

    async def _visit(
        self, client: SshClient, chosen: Chosen, endpoint: Endpoint, order: Command
    ) -> Result:
        key = chosen.machine.id
        async with AsyncExitStack() as stack:
            try:
                opening = client.connection(key, endpoint, chosen.fleet.ssh)
                connection = await stack.enter_async_context(opening)
            except SshError as error:
                return Result(Fate.UNREACHABLE, f"was not reached: {error}")
            limit = chosen.fleet.ssh.probe_timeout
            if why := await command.wrong_machine(connection, chosen.machine, limit):
                return Result(Fate.UNREACHABLE, f"was not reached: {why}")
            connection.set_keepalive(_KEEPALIVE, 4)
            began, seconds = monotonic(), self._timeout
            if self._archive:
                try:
                    async with asyncio.timeout(seconds):
                        why = await parcel.send(connection, self._archive, self._folder or ".")
                except TimeoutError:
                    return Result(Fate.TIMEOUT, "was not run: the copy ran out of time")
                if why:
                    return Result(Fate.FAILED, f"was not run: the copy failed: {why}")
                seconds = seconds and max(seconds - (monotonic() - began), 0.001)
            self._begun.add(key)
            return await command.run(connection, order, seconds, self._stop)
