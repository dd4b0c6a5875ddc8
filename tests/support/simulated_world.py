"""A world as slow as the real one, whose machines have work to lose. It acts as Azure or EC2.

It makes nothing go wrong by itself: a test or a random history calls its methods.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from random import Random

from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.cordons import STILL_WORKING
from fleetwatch.model.health import ProbeResult, Symptom, Urgency
from fleetwatch.model.hooks import Hook, hook_result
from fleetwatch.model.machine import POWER_ACTIONS, Action, Machine, Power, StopCause, StopRecord
from tests.support.fake_world import EPOCH, HOUR, MINUTE, NO_CAPACITY, FakeWorld, now
from tests.support.simulated_guest import FAILED_HOST, SimulatedGuest, Workload

SWEEP_EVERY, SWEEP_TIMEOUT = 5 * MINUTE, 4 * MINUTE  # as in systemd/fleetwatch.cron

_SCOPES = {"azure": "rg", "ec2": "us-east-1"}
_REBOOT_ONLY = frozenset({Action.REBOOT})
_EC2_ACTIONS = POWER_ACTIONS - {Action.REDEPLOY}
_NOT_NOW = CloudFailure(ErrorKind.WRONG_STATE, "OperationNotAllowed", "not in this state")
_HALTED = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
_SILENCE = ProbeResult(answered=False, symptoms=(Symptom("ssh.unreachable", "no answer"),))


@dataclass(frozen=True)
class Size:
    """A machine size."""

    name: str
    gpus: int
    boots_in: tuple  # minutes, from its quickest image to its slowest

    @property
    def is_metal(self):
        return self.name.endswith(".metal")


SIZES = {
    "azure": (Size("Standard_NV36ads_A10_v5", 1, (1, 6)), Size("Standard_ND96asr_v4", 8, (4, 12))),
    "ec2": (Size("g5.xlarge", 1, (1, 6)), Size("g4dn.metal", 8, (10, 20))),
}


@dataclass(frozen=True)
class Kind:
    """How a machine is bought, and what may be done to it."""

    name: str
    spot: bool = False
    can: frozenset = POWER_ACTIONS
    owner: str = ""
    is_windows: bool = False
    is_firewalled: bool = False

    @property
    def offers_ssh(self):
        return not (self.is_windows or self.is_firewalled)


SPOT = Kind("spot", spot=True)
ON_DEMAND = Kind("on-demand")
MEMBER = Kind("a group's member", can=_REBOOT_ONLY, owner="the group workers")
OWNED = Kind("Karpenter's", can=frozenset(), owner="Karpenter")
WINDOWS = Kind("Windows", spot=True, is_windows=True)
FIREWALLED = Kind("firewalled", spot=True, is_firewalled=True)


@dataclass(eq=False)
class SimulatedVm:
    """A machine as it really is, with its own timings and the faults that await it."""

    machine: Machine
    kind: Kind
    size: Size
    boot_takes: float
    stop_takes: float
    smi_takes: float
    workload: Workload | None  # None: the queue is empty
    on_open: object  # called as it begins to take work
    guest: SimulatedGuest | None = None  # None: it is off, or between two boots
    host_faults: list = field(default_factory=list)  # what a boot on this host would show
    next_faults: list = field(default_factory=list)  # one for each coming host; then good ones
    boots: int = 1
    hosts: int = 1
    dead_boots: int = 0  # how many of its coming boots will never finish
    halting_boots: int = 0  # and how many will power themselves off
    has_capacity: bool = True
    stop_hangs: bool = False
    drained: bool = False
    cordoned: bool = False  # its scheduler gives it no new job, in any boot
    jobs: list = field(default_factory=list)  # all that it has taken
    records: list = field(default_factory=list)  # (when it shows, StopRecord)
    past: list = field(default_factory=list)  # (until when, Machine), for listings that lag
    transition: asyncio.Task | None = None

    @property
    def name(self):
        return self.machine.name

    @property
    def power(self):
        return self.machine.power

    def set(self, **fields):
        self.past.append((now(), self.machine))
        self.machine = replace(self.machine, **fields)

    def as_of(self, at):
        machine = self.machine
        for until, earlier in reversed(self.past):
            if until <= at:
                break
            machine = earlier
        return machine


class SimulatedWorld(FakeWorld):
    """A FakeWorld with realistic delays, listings that lag, and guests that run jobs."""

    guest_class = SimulatedGuest

    def __init__(self, cloud="azure", seed=0, **keys):
        """`keys` are the fleet's. With a `ready` hook, a boot takes no work until that has run."""
        super().__init__()
        self.cloud, self.keys = cloud, {"mode": "repair"} | keys
        self._timings = Random(f"{seed}/world")
        self.listing_lag = 2 * MINUTE  # at most
        self.record_lag = 0 if self.is_ec2 else 30 * MINUTE
        self.start_takes = 45
        self.truth = []  # (when, a machine's name or None, what happened)
        self._deleted = []  # (when, SlowVm)
        self._showed_gpus = set()  # to this process, at their last probe
        self._images = {}  # how long each size takes to boot
        self._lags = Random(f"{seed}/lags")
        if self.is_ec2:
            self.our_actor = Actor.CALLER
        self.database.leases.pause = 5 * MINUTE  # nobody else wants the fleet

    @property
    def is_ec2(self):
        return self.cloud == "ec2"

    def fleet(self):
        table = {"name": "tiles", "cloud": self.cloud} | self.keys
        if self.is_ec2:
            return Ec2Fleet.model_validate(table | {"region": _SCOPES["ec2"], "all": True})
        return AzureFleet.model_validate(table | {"subscription": "s", "resource_group": "rg"})

    def selects(self, vm):
        return vm.machine.scope == _SCOPES[self.cloud]

    def add(self, count=1, kind=SPOT, size=None, *, faults=(), uptime=2 * HOUR, scope=None):
        """Machines that are at work already, if their uptime allows. Returns the last."""
        size, random = size or SIZES[self.cloud][0], self._timings
        image = self._images.setdefault(size, random.uniform(*size.boots_in) * MINUTE)
        for _ in range(count):
            name = f"vm{next(self._numbers)}"
            machine = Machine(
                id=f"id-{name}",
                name=name,
                cloud=self.cloud,
                ref=f"/subscriptions/s/{name}",
                power=Power.RUNNING,
                scope=scope or _SCOPES[self.cloud],
                size=size.name,
                spot=kind.spot,
                has_gpu=True,
                private_address="127.0.0.1",
                started_at=now() - uptime if self.is_ec2 else None,
                is_windows=kind.is_windows,
                **self._abilities(kind),
            )
            vm = self.vms[name] = SimulatedVm(
                machine,
                kind,
                size,
                boot_takes=image * random.uniform(0.95, 1),
                stop_takes=random.uniform(1, 5) * MINUTE,
                smi_takes=random.uniform(5, 60) if size.gpus > 1 else random.uniform(0.3, 3),
                workload=Workload(Random(random.random())),
                on_open=self.on_back_at_work,
            )
            vm.guest = self.guest_class(vm, now() - uptime, ())
            for fault in faults:
                self.inject_fault(name, fault)
            if vm.guest.is_up:
                vm.guest.open()
            else:
                self._open_unless_gated(vm)
        return vm

    def _abilities(self, kind):
        can = kind.can & _EC2_ACTIONS if self.is_ec2 else kind.can
        return {"can": can, "owner": kind.owner, "why_not": kind.owner and f"{kind.owner} has it"}

    # fleetwatch, in either of its forms

    async def run_daemon(self):
        async with self.running_engine(self.fleet(), settle=False) as engine:
            while True:
                await asyncio.sleep(SWEEP_EVERY)
                self.inspect(engine)

    async def run_cron(self):
        while True:
            due = now() + SWEEP_EVERY
            async with self.running_engine(self.fleet(), settle=False) as engine:
                with suppress(TimeoutError):
                    async with asyncio.timeout(SWEEP_TIMEOUT):
                        await engine.settled(follow_through=True)
                self.inspect(engine)
            await asyncio.sleep(due - now())

    # For a subclass that checks what happens here; see also `before_effect`

    def inspect(self, engine):
        """Called every few minutes."""

    def on_shown(self, vm, machine):
        """The cloud has described a machine to fleetwatch."""

    def on_probe(self, vm, report):
        """A probe is about to return."""

    def on_start_refused(self, vm):
        """fleetwatch has been told that a start failed."""

    def on_boot(self, vm, actor):
        """A new boot has begun."""

    def on_power_off(self, vm, actor):
        """It has begun to power off."""

    def on_back_at_work(self, vm):
        """It takes work again."""

    def note(self, name, what):
        self.truth.append((now(), name, what))

    def whole_story(self):
        """What was true, what was called and what was logged, in order."""
        lines = [(at, name, "world", what) for at, name, what in self.truth]
        for event in self.events:
            words = (event["event"], event.get("action"), event.get("code"), event.get("urgency"))
            what = f"{' '.join(filter(None, words))}: {event.get('reason')}"
            at = datetime.fromisoformat(event["ts"]).timestamp()
            lines.append((at, event.get("machine"), "event", what))
        return [
            f"{(at - EPOCH) / MINUTE:8.2f} min  {name or '':5} {source}  {what}"
            for at, name, source, what in sorted(lines, key=lambda line: round(line[0], 2))
        ]

    # What happens to a machine without fleetwatch

    def inject_fault(self, name, fault):
        vm = self.vms[name]
        self.note(name, f"has {fault.name}")
        vm.guest.inject_fault(fault)
        if fault is FAILED_HOST:
            self.fail_host_check(name)

    def fail_host_check(self, name, lasting=None):
        vm, since = self.vms[name], datetime.fromtimestamp(now(), UTC)
        evidence = {"check": "SystemStatus", "since": f"{since:%Y-%m-%dT%H:%M:%SZ}"}
        symptoms = (Symptom("cloud.host_failed", "Its host fails EC2's status check", evidence),)
        vm.set(symptoms=symptoms)

        def recover():
            if vm.machine.symptoms is symptoms:
                vm.set(symptoms=())

        if lasting:
            asyncio.get_running_loop().call_later(lasting, recover)

    def evict(self, name):
        self._begin_transition(self.vms[name], self._evict(self.vms[name]))

    def switch_off(self, name):
        vm = self.vms[name]
        self._begin_transition(vm, self._stop(vm, Actor.CALLER if self.is_ec2 else Actor.PERSON))
        self._power_down(vm, Actor.PERSON)

    def switch_on(self, name):
        vm = self.vms[name]
        self._cancel(vm)
        self._boot(vm, new_host=vm.power is Power.STOPPED, actor=Actor.PERSON)

    def halt(self, name):
        """The guest powers itself off. Azure keeps it on its host, and EC2 does not."""
        vm = self.vms[name]
        self._cancel(vm)
        self._power_down(vm, Actor.GUEST)
        if self.is_ec2:
            self._finish_stop(vm, StopCause.REQUESTED, Actor.GUEST)
        else:
            vm.set(power=Power.HALTED, stop=_HALTED)

    def reboot(self, name, *, new_host=False):
        self._boot(self.vms[name], new_host, actor=None)

    def delete(self, name, what=CloudEventKind.DELETED, actor=Actor.PERSON):
        vm = self.vms[name]
        self._cancel(vm)
        self._end_boot(vm)
        self._deleted.append((now(), vm))
        super().delete(name, what, actor)

    # Power

    def _cancel(self, vm):
        if vm.transition:
            vm.transition.cancel()

    def _begin_transition(self, vm, transition):
        self._cancel(vm)
        vm.transition = asyncio.create_task(transition)
        return vm.transition

    def _end_boot(self, vm):
        if guest := vm.guest:
            left = (fault if fault.on_host else fault.after_reboot for fault in guest.faults)
            vm.host_faults, vm.guest = [*filter(None, left)], None
            guest.close()

    def _power_down(self, vm, actor):
        self.note(vm.name, f"goes off, by {actor}")
        self.on_power_off(vm, actor)
        self._end_boot(vm)
        vm.set(power=Power.STOPPING, symptoms=(), started_at=None, initializing=False)

    def _finish_stop(self, vm, cause, actor):
        self._record(vm, cause, actor)
        stop = StopRecord(cause, f"recorded as {cause}", actor=actor) if self.is_ec2 else None
        vm.set(power=Power.STOPPED, stop=stop)

    async def _stop(self, vm, actor, takes=None):
        await asyncio.sleep(takes or vm.stop_takes)
        self._finish_stop(vm, StopCause.REQUESTED, actor)

    async def _evict(self, vm):
        self._power_down(vm, Actor.PLATFORM)
        await asyncio.sleep(MINUTE)
        self._finish_stop(vm, StopCause.EVICTED, Actor.PLATFORM)
        if self.is_ec2:
            vm.set(can=_REBOOT_ONLY, owner="EC2", why_not="only EC2 can restart it")
            await asyncio.sleep(3 * MINUTE)
            while not self._has_capacity(vm):
                await asyncio.sleep(5 * MINUTE)
            await self._start(vm, Actor.PLATFORM)

    def _has_capacity(self, vm):
        return self.capacity and vm.has_capacity

    async def _start(self, vm, actor):
        has_host = vm.power is Power.HALTED
        vm.set(power=Power.STARTING, stop=None, **self._abilities(vm.kind))
        await asyncio.sleep(self.start_takes)
        if not (has_host or self.is_ec2 or self._has_capacity(vm)):
            self.note(vm.name, "finds no capacity")
            vm.set(power=Power.STOPPED)
            return NO_CAPACITY
        return self._boot(vm, new_host=not has_host, actor=actor)

    async def _restart(self, vm, new_host):
        """The guest goes down at once, and the cloud's word that it is done comes later."""
        self._boot(vm, new_host, Actor.FLEETWATCH)
        await asyncio.sleep(vm.stop_takes if new_host else self.start_takes)

    def _boot(self, vm, new_host, actor=Actor.FLEETWATCH):
        self._end_boot(vm)
        vm.boots += 1
        if new_host:
            vm.hosts += 1
            vm.host_faults = [*filter(None, vm.next_faults[:1])]
            del vm.next_faults[:1]
            self._record(vm, None, actor)
            if actor:
                self.add_cloud_event(vm, CloudEventKind.STARTED, self._as_logged(actor))
        guest = vm.guest = self.guest_class(vm, now(), vm.host_faults, is_dead=vm.dead_boots > 0)
        vm.dead_boots = max(vm.dead_boots - 1, 0)
        loop = asyncio.get_running_loop()
        if self.is_ec2 and new_host:
            vm.set(started_at=now(), symptoms=(), initializing=True)
            loop.call_later(vm.boot_takes, self._pass_checks, vm, guest)
        vm.set(power=Power.RUNNING, stop=None, **self._abilities(vm.kind))
        if vm.halting_boots:
            vm.halting_boots -= 1
            loop.call_later(vm.boot_takes / 2, lambda: vm.guest is guest and self.halt(vm.name))
        self._open_unless_gated(vm)
        found = [fault.name for fault in guest.faults]
        if guest.is_dead:
            found.append("a boot that hangs")
        self.note(vm.name, f"boots, by {actor}, with {', '.join(found) or 'no fault'}")
        self.on_boot(vm, actor)

    def _open_unless_gated(self, vm):
        if "ready" not in self.keys or not vm.kind.offers_ssh:
            vm.guest.open_when_up()

    def _pass_checks(self, vm, guest):
        if vm.machine.started_at == guest.began:
            vm.set(initializing=False)

    def _as_logged(self, actor):
        if actor is Actor.FLEETWATCH:
            return self.our_actor
        return Actor.CALLER if self.is_ec2 and actor is Actor.PERSON else actor

    # The cloud

    async def list(self, fleets):
        at = now() - self._lags.uniform(0, self.listing_lag)
        vms = [*self.vms.values(), *(vm for gone_at, vm in self._deleted if gone_at > at)]
        machines = [self._with_record(vm, vm.as_of(at)) for vm in vms]
        await asyncio.sleep(self.listing_takes)
        if self.failures["list"]:
            return dict.fromkeys((fleet.name for fleet in fleets), self.failures["list"].pop(0))
        for vm, machine in zip(vms, machines, strict=True):
            self.on_shown(vm, machine)
        return {fleet.name: [*filter(fleet.selects, machines)] for fleet in fleets}

    def _with_record(self, vm, machine):
        if self.is_ec2 or machine.power is not Power.STOPPED:
            return machine
        stops = [stop for shows, stop in vm.records if shows <= now()]
        return replace(machine, stop=stops[-1] if stops else None)

    async def get(self, machine):
        if found := await super().get(machine):
            self.on_shown(self.vms[found.name], found)
        return found

    async def begin(self, action, machine, *, force=False):
        await asyncio.sleep(0.1)
        vm = self.vms.get(machine.name)
        if vm is None:
            raise CloudError(CloudFailure(ErrorKind.NOT_FOUND, "NotFound", "no such machine"))
        self.calls.append((action, vm.name))
        failure = self.failures[action].pop(0) if self.failures[action] else None
        if failure is None:
            await self.before_effect(action, machine)
            failure = self._refusal(action, vm)
        self.note(vm.name, f"CALL {action}{f', refused: {failure.code}' if failure else ''}")
        if failure:
            if action is Action.START and not failure.kind.is_transient:
                self.on_start_refused(vm)
            raise CloudError(failure)
        token = f"{vm.name}/{action}/{len(self._operations)}"
        self._operations[token] = self._accept(action, vm, force)
        await asyncio.sleep(0.1)
        if action in self.lost_answers:
            raise CloudError(CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer"))
        return None if self.is_ec2 else token

    def _refusal(self, action, vm):
        if action in (Action.REBOOT, Action.REDEPLOY) and vm.power is not Power.RUNNING:
            return _NOT_NOW
        if not self.is_ec2:
            return None
        if action not in vm.machine.can or vm.power is Power.STARTING:
            return _NOT_NOW
        if action is Action.START and vm.power is Power.STOPPING:
            return _NOT_NOW
        is_full = (
            action is Action.START and vm.power is Power.STOPPED and not self._has_capacity(vm)
        )
        return NO_CAPACITY if is_full else None

    def _accept(self, action, vm, force):
        """Returns a future of the operation's failure, if any."""
        if action in (Action.REBOOT, Action.REDEPLOY):
            return self._begin_transition(vm, self._restart(vm, new_host=action is Action.REDEPLOY))
        if action is Action.START:
            if vm.power is Power.RUNNING:
                return _done(None)
            return self._begin_transition(vm, self._start(vm, Actor.FLEETWATCH))
        if self.failing_stops:
            return _done(_NOT_NOW)
        if vm.power is Power.STOPPED:
            return _done(None)
        self._power_down(vm, Actor.FLEETWATCH)
        takes = 100 * HOUR if vm.stop_hangs and not force else None
        return self._begin_transition(vm, self._stop(vm, self.our_actor, takes))

    async def poll(self, token):
        if self.is_ec2:
            return Operation(OperationProgress.FORGOTTEN)
        operation, vm = await super().poll(token), self.vms.get(token.partition("/")[0])
        if vm and operation.failure is NO_CAPACITY:
            self.on_start_refused(vm)
        return operation

    # The guests

    async def probe(self, record, fleet):
        vm = self.vms.get(record.machine.name)
        guest, report = vm and vm.guest, _SILENCE
        if guest and guest.answers:
            report = await guest.probe(record.bookmarks, fleet, had_gpus=vm in self._showed_gpus)
        else:
            await asyncio.sleep(fleet.ssh.connect_timeout)
        if vm:
            report = report if vm.guest is guest else _SILENCE
            (self._showed_gpus.add if report.gpus else self._showed_gpus.discard)(vm)
            self.on_probe(vm, report)
        return report

    async def close(self):
        self._showed_gpus.clear()

    async def run_hook(self, hook, fleet, machine, facts):
        vm, status = machine and self.vms.get(machine.name), self.hook_statuses.get(hook, 0)
        if vm and hook.runs_on_guest:
            await self.before_effect(hook, machine)
            self.calls.append((hook, vm.name))
            self.note(vm.name, f"HOOK {hook}")
            if not (vm.guest and vm.guest.answers):
                status = 255
            elif hook is Hook.DRAIN:  # even one that fails has done its harm
                vm.drained = True
                vm.guest.close()
            elif status == 0:
                vm.drained = False
                vm.guest.open()
        elif vm and hook in (Hook.CORDON, Hook.UNCORDON):
            await self.before_effect(hook, machine)
            self.calls.append((hook, vm.name))
            self.note(vm.name, f"HOOK {hook}, with urgency {facts['urgency']}")
            if hook is Hook.CORDON:  # even one that fails may take effect
                self._cordon(vm, requeues=facts["urgency"] is Urgency.NOW)
                status = STILL_WORKING if status == 0 and vm.guest and vm.guest.job else status
            elif status == 0:
                self._uncordon(vm)
        await asyncio.sleep(fleet.hook_timeout if status is None else 2)
        return hook_result(status, "", fleet.hook_timeout)

    def _cordon(self, vm, requeues):
        vm.cordoned = True
        if requeues and vm.guest:
            vm.guest.end_job_and_take_another()

    def _uncordon(self, vm):
        vm.cordoned = False
        if vm.guest and vm.guest.takes_work:
            self.on_back_at_work(vm)
            if not vm.guest.job:
                vm.guest.end_job_and_take_another()


def _done(failure):
    future = asyncio.get_running_loop().create_future()
    future.set_result(failure)
    return future
