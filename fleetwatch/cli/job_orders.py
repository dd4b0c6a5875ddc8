"""`job start` and `job stop`: leave a word in the store, and follow it there to its end.

Whoever holds the fleet's lease carries it out: a daemon, a sweep, or else this process.
"""

import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fleetwatch import app
from fleetwatch.cli import targets
from fleetwatch.cli.job_status import named
from fleetwatch.cli.process import UsageError, acting, duration_option, on_stop_signal, say
from fleetwatch.config.settings import Config
from fleetwatch.jobs.ledger import standings
from fleetwatch.model.block import BlockCode
from fleetwatch.model.event import Entry, Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.job import JOB_ORDERS, Cause, JobEvent, JobOrder, JobRecord, Phase, Stage
from fleetwatch.model.record import Record
from fleetwatch.model.text import plain
from fleetwatch.notify.sentences import sentence, stamped
from fleetwatch.policy.jobs.standing import JobStanding

_POLL_SECONDS = 0.2


@dataclass
class JobErrand:
    kind: Literal["start", "stop"]
    as_json: bool
    events: list[Entry] = field(default_factory=list)
    failure: str | None = None  # of the listing that the order waits for
    _seq: int = 0

    async def run(
        self, name: str, config_file: Path | None, timeout: str, assume_dead: bool
    ) -> ExitCode:
        seconds = duration_option("--timeout", timeout)
        config = app.read_config(config_file)
        async with app.opened(config, create=any(job.name == name for job in config.job)) as state:
            job = named(name, await standings(state.store, config)).job
            fleet = self._fleet_of(job, config)
            order = await self._give(job, fleet, assume_dead, state)
            with acting():
                async with app.obeying(config, state, {fleet}, f"job {self.kind}"):
                    following = asyncio.create_task(self._follow(name, fleet, order, config, state))
                    on_stop_signal(following.cancel, ExitCode.ATTENTION)
                    await asyncio.wait([following], timeout=seconds)
                    if following.done() and not following.cancelled():
                        following.result()
                    following.cancel()
            return self._report(await self._read(name, config, state), order)

    def _fleet_of(self, job: JobRecord, config: Config) -> str:
        spec = next((each for each in config.job if each.name == job.name), None)
        is_watched = any(fleet.name == job.fleet for fleet in config.fleet)
        if spec and not (job.is_live and is_watched):
            return spec.fleet
        if not is_watched:
            raise UsageError(
                f"fleet {job.fleet} has job {job.name}; put that fleet back in the config"
            )
        if spec is None and self.kind == "start":
            raise UsageError(f"job {job.name} is no longer in the config; put it back to start it")
        return job.fleet

    async def _give(
        self, job: JobRecord, fleet: str, assume_dead: bool, state: app.State
    ) -> JobOrder:
        at, by = state.clock(), targets.person()
        later = max(at.steady, job.order.at + 0.001 if job.order else 0)  # whoever's clock dated it
        order = JobOrder(self.kind, by, later, assume_dead)
        reason = (
            f"{by} ordered a {self.kind}{', and says that silent members are dead' * assume_dead}"
        )
        event = Event(JobEvent.ORDERED, fleet, job=job.name, code=self.kind, reason=reason)
        self._seq = await state.store.last_seq()
        await state.store.desk.leave(fleet, [JOB_ORDERS.put(job.name, order)], [event], at)
        return order

    async def _follow(
        self, name: str, fleet: str, order: JobOrder, config: Config, state: app.State
    ) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            job = (await self._read(name, config, state)).job
            if _has_taken(job, order):
                lasting = job.concern or (job.block and job.block.code is not BlockCode.UNCONFIRMED)
                if (
                    _is_obeyed(job, order)
                    or job.order != order
                    or (lasting and not _is_moving(job))
                ):
                    return
                continue
            listing, records = await state.store.load(fleet)
            if (listing.listed_at or 0) > order.at and _is_out_of_reach(job, fleet, records):
                return
            if listing.failure and listing.tried_at > order.at:
                self.failure = listing.failure.message
                return

    async def _read(self, name: str, config: Config, state: app.State) -> JobStanding:
        found = named(name, await standings(state.store, config, also=name))
        while entries := await state.store.events_after(self._seq):
            self._seq = entries[-1]["seq"]
            for entry in entries:
                if entry.get("job") == name:
                    self.events.append(entry)
                    say(stamped(sentence(entry)), sys.stderr if self.as_json else sys.stdout)
        return found

    def _report(self, found: JobStanding, order: JobOrder) -> ExitCode:
        job = found.job
        obeyed = _has_taken(job, order) and _is_obeyed(job, order)
        note = f"the fleet cannot be listed: {self.failure}" if self.failure else found.note
        summary = plain(f"Job {job.name} is {job.phase}{f': {note}' * bool(note)}.", 1000)
        if not obeyed:
            summary += " The order stands, for the daemon or the next sweep."
        has_exited_0 = job.generation is not None and job.generation.cause is Cause.DONE
        stumbled = self.kind == "start" and not (job.phase is Phase.RUNNING or has_exited_0)
        unwell = not obeyed or stumbled or found.needs_attention
        code = ExitCode.UNREACHABLE if self.failure else ExitCode(unwell)
        report = {"jobs": [found.as_json()], "events": self.events, "summary": summary}
        say(json.dumps({**report, "exit_code": code}, indent=2) if self.as_json else summary)
        return code


def _has_taken(job: JobRecord, order: JobOrder) -> bool:
    return job.order is not None and job.order.at >= order.at


def _is_out_of_reach(job: JobRecord, fleet: str, records: Sequence[Record]) -> bool:
    """It runs in a fleet that has left the config, on none of this one's machines."""
    members = job.generation.members if job.generation and job.is_live else ()
    ours = {record.machine.id for record in records if not record.departed}
    return job.fleet != fleet and bool(members) and not any(m.machine_id in ours for m in members)


def _is_moving(job: JobRecord) -> bool:
    """Whether a launch or a stop is on its way to a member that answers, and is not held back."""
    is_held_back = job.block and job.block.code is not BlockCode.UNSEARCHED
    generations = [] if is_held_back else filter(None, [job.generation, *job.strays])
    return any(
        member.stage in (Stage.LAUNCHING, Stage.STOPPING) and member.silent_since is None
        for generation in generations
        for member in generation.members
    )


def _is_obeyed(job: JobRecord, order: JobOrder) -> bool:
    if order.kind == "stop":
        return not (job.may_run or (job.block and job.block.code is BlockCode.UNSEARCHED))
    members = job.generation.members if job.generation else ()
    return not job.ordered and not any(each.stage is Stage.LAUNCHING for each in members)
