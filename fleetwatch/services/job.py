"""`job`: how jobs stand, orders to start and stop one, and the end of its output."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from fleetwatch.config.settings import Config
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.guest.jobs import LaunchTarget
from fleetwatch.guest.jobs.launcher import SshLauncher
from fleetwatch.model.events import Entry, Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.jobs import (
    GENERATIONS,
    JOB_ORDERS,
    EndCause,
    Generation,
    JobEvent,
    JobOrder,
    JobPhase,
    JobRecord,
    Member,
)
from fleetwatch.model.machine import Power
from fleetwatch.policy import status
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.services import UsageError
from fleetwatch.services.arguments import job_named, user_name
from fleetwatch.services.orders import OnEvent, OrderFollower, OrderResult, engine_for_orders
from fleetwatch.services.wording import printable_line
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.jobs import read_job_statuses
from fleetwatch.store.store import Store
from fleetwatch.util.aio import run_for
from fleetwatch.util.text import did_you_mean, duration, plain

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")


@dataclass(frozen=True, slots=True)
class StoredJobs:
    """How jobs stood when fleetwatch last looked."""

    jobs: Sequence[JobStatus]
    warnings: Sequence[str]  # one for each unwatched fleet, whose jobs may be out of date

    @property
    def exit_code(self) -> ExitCode:
        needs_attention = any(job.needs_attention for job in self.jobs)
        return ExitCode.ATTENTION if needs_attention else ExitCode.OK

    def as_json(self) -> dict[str, Any]:
        return {"jobs": [job.as_json() for job in self.jobs], "exit_code": self.exit_code}


async def read_jobs(name: str | None, config: Config, store: Store, now: float) -> StoredJobs:
    """Read the status of the named job, or of all jobs."""
    jobs = await read_job_statuses(store, config)
    if name is not None:
        jobs = [job_named(name, jobs)]
    busy = {stored.job.fleet for stored in jobs if stored.job.is_live}
    watched = {fleet for fleet, holder in (await store.holders()).items() if holder.alive}
    warnings = []
    for fleet in sorted(busy - watched):
        fleet_record, _ = await store.load(fleet)
        age = duration(max(now - (fleet_record.listed_at or 0), 0))
        warnings.append(f"No fleetwatch is watching fleet {fleet}; it was last seen {age} ago.")
    return StoredJobs(jobs, warnings)


class JobStartOrStop:
    """An order for a job: given through the store, and followed to its result."""

    def __init__(
        self,
        kind: Literal["start", "stop"],
        name: str,
        config: Config,
        deps: Dependencies,
        *,
        assume_dead: bool = False,
    ) -> None:
        self._kind, self._name, self._assume_dead = kind, name, assume_dead
        self._config, self._deps, self._store = config, deps, deps.store
        self._failure: str | None = None  # why the listing that the order waits for failed

    async def run(
        self, timeout: float, listen_for_stop: Callable[[], asyncio.Event], on_event: OnEvent
    ) -> OrderResult:
        job = job_named(self._name, await read_job_statuses(self._store, self._config)).job
        fleet = self._fleet_of(job)
        follower = await OrderFollower.start(self._store, self._is_relevant, on_event)
        order = await self._give(job, fleet)
        interrupted = listen_for_stop()  # not earlier: until now, Ctrl-C must abort the order
        async with engine_for_orders(self._config.fleet, self._deps, [fleet]):
            following = follower.until(partial(self._is_over, fleet, order))
            await run_for(timeout, following, interrupted)
        latest = await self._read()
        await follower.catch_up()
        return self._result(latest, order, follower.events)

    def _fleet_of(self, job: JobRecord) -> str:
        settings = next(
            (settings for settings in self._config.job if settings.name == job.name), None
        )
        is_watched = any(fleet.name == job.fleet for fleet in self._config.fleet)
        if settings and not (job.is_live and is_watched):
            return settings.fleet
        if not is_watched:
            raise UsageError(
                f"fleet {job.fleet} has job {job.name}; put that fleet back in the config"
            )
        if settings is None and self._kind == "start":
            raise UsageError(f"job {job.name} is no longer in the config; put it back to start it")
        return job.fleet

    async def _give(self, job: JobRecord, fleet: str) -> JobOrder:
        at, by = self._deps.clock(), user_name()
        # Date this order after the previous one, even if that came from a clock ahead of ours.
        given_at = max(at.steady, job.order.at + 0.001 if job.order else 0)
        order = JobOrder(self._kind, by, given_at, self._assume_dead)
        reason = f"{by} ordered a {self._kind}"
        if self._assume_dead:
            reason += ", and says that silent members are dead"
        event = Event(JobEvent.ORDERED, fleet, job=job.name, code=self._kind, reason=reason)
        await self._store.inbox.write_documents(
            fleet, [JOB_ORDERS.put(job.name, order)], [event], at
        )
        return order

    async def _is_over(self, fleet: str, order: JobOrder) -> bool:
        job = (await self._read()).job
        if status.job_has_taken(job, order):
            return status.job_has_settled(job, order)
        fleet_record, records = await self._store.load(fleet)
        is_listed_since = (fleet_record.listed_at or 0) > order.at
        if is_listed_since and status.job_is_out_of_reach(job, fleet, records):
            return True
        if fleet_record.failure and fleet_record.tried_at > order.at:
            self._failure = fleet_record.failure.message
            return True
        return False

    async def _read(self) -> JobStatus:
        return job_named(
            self._name, await read_job_statuses(self._store, self._config, also=self._name)
        )

    def _is_relevant(self, entry: Entry) -> bool:
        return entry.get("job") == self._name

    def _result(self, latest: JobStatus, order: JobOrder, events: Sequence[Entry]) -> OrderResult:
        job = latest.job
        obeyed = status.job_has_obeyed(job, order)
        note = f"the fleet cannot be listed: {self._failure}" if self._failure else latest.note
        state = f"{job.phase}: {note}" if note else job.phase
        summary = plain(f"Job {job.name} is {state}.", 1000)
        if not obeyed:
            summary += " The daemon or the next sweep will carry out the order."

        has_exited_0 = job.generation is not None and job.generation.cause is EndCause.DONE
        has_started = job.phase is JobPhase.RUNNING or has_exited_0
        did_not_start = self._kind == "start" and not has_started
        if self._failure:
            code = ExitCode.UNREACHABLE
        elif not obeyed or did_not_start or latest.needs_attention:
            code = ExitCode.ATTENTION
        else:
            code = ExitCode.OK
        return OrderResult({"jobs": [latest.as_json()]}, events, (), summary, code)


@dataclass(frozen=True, slots=True)
class MemberLog:
    """The end of one member's output, as the guest gave it."""

    member: Member
    text: str
    error: str | None  # why it could not be fetched

    @property
    def lines(self) -> list[str]:
        """The log's lines, without colours or control characters."""
        lines = self.text.removesuffix("\n").split("\n") if self.text else []
        return [printable_line(_COLOUR.sub("", line)) for line in lines]


@dataclass(frozen=True, slots=True)
class JobLogs:
    """The end of each member's output, for one generation."""

    job: str
    generation: int
    members: Sequence[MemberLog]

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.ATTENTION if any(log.error for log in self.members) else ExitCode.OK

    def as_json(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "generation": self.generation,
            "members": [
                {**log.member.as_json(), "log": log.text, "error": log.error}
                for log in self.members
            ],
            "exit_code": self.exit_code,
        }


async def fetch_logs(
    name: str, machine: str | None, number: int | None, lines: int, config: Config, store: Store
) -> JobLogs:
    """Fetch the end of the job's output: by default, from the whole latest generation."""
    job = job_named(name, await read_job_statuses(store, config, also=name)).job
    fleet = next((fleet for fleet in config.fleet if fleet.name == job.fleet), None)
    if fleet is None:
        raise UsageError(f"fleet {job.fleet} has job {name}; put that fleet back in the config")
    generation = await _find_generation(job, number, store)
    members = _members_on(generation, machine)
    _, records = await store.load(fleet.name)
    machines = {record.machine.id: record.machine for record in records}
    launcher = SshLauncher(SshClient(store))

    async def fetch_one(member: Member) -> MemberLog:
        found = machines.get(member.machine_id) or (member.seen if member.is_live else None)
        if found is None or found.power is not Power.RUNNING:
            return MemberLog(member, "", f"the machine is {found.power if found else 'gone'}")
        return MemberLog(
            member, *await launcher.log(LaunchTarget(fleet, found, generation, member), lines)
        )

    return JobLogs(name, generation.number, await asyncio.gather(*map(fetch_one, members)))


async def _find_generation(job: JobRecord, number: int | None, store: Store) -> Generation:
    latest = job.generation
    if latest is None:
        raise UsageError(f"job {job.name} has not been launched; `fleetwatch job status` says why")
    if number in (None, latest.number):
        return latest
    key = f"{job.name}/{number}"
    if found := (await store.documents(job.fleet, GENERATIONS, key)).get(key):
        return found
    raise UsageError(f"job {job.name} has no generation {number}; its latest is {latest.number}")


def _members_on(generation: Generation, machine: str | None) -> list[Member]:
    runners = [member for member in generation.runners if not member.is_missing]
    if not runners:
        raise UsageError(f"the head of generation {generation.number} was found on no machine")
    members = [member for member in runners if machine in (None, member.machine, member.machine_id)]
    if not members:
        names = [member.machine for member in runners]
        hint = did_you_mean(machine or "", names) or f"; try {names[0]}"
        raise UsageError(plain(f"generation {generation.number} has no log on {machine}{hint}"))
    return members
