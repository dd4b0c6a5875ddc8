"""The fake world, with guests that run jobs. They check at each call that no promise is broken."""

import asyncio
import functools
import inspect
import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.jobs import (
    JOB_ORDERS,
    JOBS,
    FoundLaunch,
    JobOrder,
    LaunchSpec,
    LaunchState,
    MemberCall,
    MemberReply,
)
from fleetwatch.model.machine import Power
from fleetwatch.model.stalls import ProcessState, ProgressReading
from tests.support.fake_world import FakeWorld, VirtualLoop, fleet, now


@dataclass
class FakeRun:
    """One run of a job's command on one boot of a machine."""

    job: str
    generation: int
    rank: int
    vm: str
    boot: int
    command: str
    began: float
    status: int | None = None
    signalled: bool = False
    exited_at: float | None = None
    hung_at: float | None = None  # until then it makes progress every second
    state: str = "S"  # of its process


def job(**keys):
    return JobSettings.model_validate({"name": "llm", "fleet": "tiles", "command": "train"} | keys)


def with_jobs(*jobs, **keys):
    return fleet(**keys).with_jobs(jobs)


class FakeJobWorld(FakeWorld):
    """It is also the `JobLauncher`."""

    def __init__(self):
        super().__init__()
        self.launcher = self
        self.runs = []
        self.claims = {}  # by launch: its run, or None if a stop came first
        self.folders = {}  # by launch: what it left on its machine
        self.member_calls, self.searches = [], []
        self.broken_promises = []
        self.stopping_takes = 1
        self.search_takes = 0.1

    def alive(self, name="llm"):
        return [run for run in self.runs if run.job == name and self._is_alive(run)]

    def where(self, name="llm"):
        return [run.vm for run in sorted(self.alive(name), key=lambda run: run.rank)]

    def exit(self, status, *names):
        for run in self.runs:
            if self._is_alive(run) and (not names or run.vm in names):
                run.status, run.exited_at = status, now()

    def hang(self, *names, state="S"):
        for run in self.runs:
            if self._is_alive(run) and (not names or run.vm in names):
                run.hung_at, run.state = run.hung_at or now(), state

    def reboot(self, name):
        self._boot(self.vms[name], new_host=False)

    def codes(self, event):
        return [entry.get("code") for entry in self.events_named(event)]

    async def record(self, name="llm", of="tiles"):
        return (await self.store.documents(of, JOBS))[name]

    async def give_order(self, kind, name="llm", assume_dead=False):
        order = JobOrder(kind, "ann", now(), assume_dead)
        await self.store.inbox.write_documents(
            "tiles", [JOB_ORDERS.put(name, order)], [], self.clock()
        )

    async def back_up(self, folder):
        script = await self.database.run(lambda db: "\n".join(db.iterdump()), write=False)
        (folder / "state.db").unlink(missing_ok=True)
        with closing(sqlite3.connect(folder / "state.db")) as copy:
            copy.executescript(script)
        return folder

    def recover(self, backup=None):
        """Restore the state, or begin with none."""
        self.store.close()
        self.open_store(backup)

    def _is_alive(self, run):
        vm = self.vms.get(run.vm)
        on = vm and vm.power in (Power.RUNNING, Power.STOPPING) and vm.boots == run.boot
        return bool(on) and run.status is None

    def _answers(self, name):
        vm = self.vms.get(name)
        up = vm and vm.power is Power.RUNNING and now() > vm.booted_at + self.boot_takes
        return up and not vm.silent

    async def probe(self, record, fleet):
        report = await super().probe(record, fleet)
        if any(run.vm == record.machine.name and self._is_alive(run) for run in self.runs):
            gpus = report.gpus and tuple(replace(gpu, busy=True) for gpu in report.gpus)
            return replace(report, gpus=gpus)
        return report

    async def search(self, fleet, machine, jobs):
        self.searches.append(machine.name)
        await asyncio.sleep(self.search_takes)
        if not self._answers(machine.name):
            await asyncio.sleep(5)
            return None
        found = []
        for key, launch in self.folders.items():
            if key[-1] == machine.name:
                launch = replace(launch, boot_id=f"boot-{self.vms[machine.name].boots}")
                if run := self.claims.get(key):
                    end = {"status": run.status, "signalled": run.signalled}
                    launch = replace(launch, is_live=self._is_alive(run), **end)
                found += [launch] if launch.is_live or launch.job in jobs else []
        return found

    async def read_progress(self, target):
        generation, name = target.generation, target.machine.name
        await asyncio.sleep(0.1)
        if not self._answers(name):
            await asyncio.sleep(5)
            return None
        run = self.claims.get((generation.job, *generation.origin, target.member.launch, name))
        uptime = now() - self.vms[name].booted_at
        if run is None:
            return ProgressReading("", uptime)
        last = run.hung_at or now()
        step, processes = int(last - run.began), (ProcessState(42, "python", run.state),)
        return ProgressReading(str(step), uptime, now() - last, processes, f"step {step}")

    async def call(self, call, target, seconds):
        generation, member, name = target.generation, target.member, target.machine.name
        key = (generation.job, *generation.origin, member.launch, name)
        self.member_calls.append((call, name))
        if call is not MemberCall.WATCH:
            await self._check_intent(call, target)
        await asyncio.sleep(0.1)
        if not self._answers(name):
            await asyncio.sleep(5)
            return MemberReply(LaunchState.SILENT)
        run, runs = self.claims.get(key), generation.on == "each" or member.rank == 0
        if member.boot_id != f"boot-{self.vms[name].boots}":
            return MemberReply(
                LaunchState.REBOOTED, run and run.status, bool(run and run.signalled)
            )
        if call is MemberCall.LAUNCH:
            self.folders.setdefault(key, _folder(generation, member, runs))
        if call is MemberCall.LAUNCH and runs and key not in self.claims:
            run = self.claims[key] = self._launch(generation, member)
        if call is MemberCall.STOP and self.claims.setdefault(key) and self._is_alive(run):
            run.signalled = True
            await asyncio.sleep(self.stopping_takes)
            if self._is_alive(run):
                run.status = 0  # as a worker that ends politely does
        for _ in range(int(seconds) if call is MemberCall.WATCH else 0):
            if self._answers(name) and (not runs or (run and self._is_alive(run))):
                await asyncio.sleep(1)
        await asyncio.sleep(0.1)  # a crash here loses the answer
        if not self._answers(name):
            return MemberReply(LaunchState.SILENT)
        if not runs:
            head = generation.members[0]
            return MemberReply(
                LaunchState.RUNNING if head.rank == 0 and head.is_live else LaunchState.OVER
            )
        if run is None:
            return MemberReply(LaunchState.OVER if key in self.claims else LaunchState.UNLAUNCHED)
        found = LaunchState.RUNNING if self._is_alive(run) else LaunchState.OVER
        return MemberReply(found, run.status, run.signalled, now() - (run.exited_at or now()))

    async def _check_intent(self, call, target):
        record = await self.record(target.generation.job, target.fleet.name)
        if (
            call is MemberCall.STOP
            and target.generation in record.strays
            and target.member.stop_since
        ):
            return
        stored = record.generation
        member = stored.members[target.member.rank]
        is_later = (stored.number, member.launch) > (target.generation.number, target.member.launch)
        is_same = (stored.number, member.launch) == (target.generation.number, target.member.launch)
        if not (is_later or (is_same and (call is MemberCall.LAUNCH or member.stop_since))):
            self.broken_promises.append(f"a {call} went out before its intent was stored")

    def _launch(self, generation, member):
        for other in self.alive(generation.job):
            if other.generation != generation.number:
                self.broken_promises.append(f"generation {generation.number} began beside {other}")
            elif other.rank == member.rank or other.vm == member.machine:
                self.broken_promises.append(
                    f"rank {member.rank} on {member.machine} began beside {other}"
                )
        boot = self.vms[member.machine].boots
        fields = (generation.number, member.rank, member.machine, boot)
        self.runs.append(FakeRun(generation.job, *fields, generation.command, now()))
        return self.runs[-1]


def _folder(generation, member, runs):
    kept = (generation.command, generation.on, generation.restart, generation.size)
    spec = LaunchSpec(generation.fleet, *kept, generation.hostfile)
    fields = (member.launch, member.rank, len(generation.members), generation.members[0].address)
    return FoundLaunch(generation.job, *generation.origin, *fields, "", False, runs, spec=spec)


def in_job_world(test):
    """Run an async test on the virtual clock, with a FakeJobWorld as its first argument."""

    async def with_world(**arguments):
        world = FakeJobWorld()
        await test(world, **arguments)
        assert world.broken_promises == []
        world.store.close()

    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(with_world(**arguments))

    del run.__wrapped__
    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run
