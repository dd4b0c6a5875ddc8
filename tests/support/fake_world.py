"""A fake cloud and fake guests for the real engine, on a virtual clock: hours pass in moments."""

import asyncio
import functools
import inspect
import itertools
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from random import Random

from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.fleet_record import Watcher
from fleetwatch.model.health import EccCounts, Gpu, ProbeResult, Symptom
from fleetwatch.model.hooks import Hook, hook_result
from fleetwatch.model.machine import POWER_ACTIONS, Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold, Order, OrderKind
from fleetwatch.policy.approvals import approval_for
from fleetwatch.policy.plan import find_need
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store

EPOCH = 1_800_000_000
MINUTE, HOUR = 60, 3600
GOOD = Gpu(0, "A10", ecc_enabled=True, volatile=EccCounts(0), lifetime=EccCounts(0), busy=False)
BAD = replace(GOOD, lifetime=EccCounts(28))  # old counts, which running work survives
BROKEN = replace(BAD, volatile=EccCounts(28))
IN_USE = {"busy": True, "utilization": 90}
PENDING = replace(GOOD, repair_pending=True)
NO_CAPACITY = CloudFailure(ErrorKind.CAPACITY, "AllocationFailed", "no capacity")


class VirtualLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep until its next timer, this one jumps there."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector.select = self._jump

    def _jump(self, timeout):
        assert timeout is not None, "every task is waiting for another"
        self._now += timeout and timeout + 1e-6
        return []

    def time(self):
        return self._now


def in_world(kind):
    """Like `in_fake_world`, but `kind()` makes the world."""
    return functools.partial(in_fake_world, kind=kind)


def in_fake_world(test, kind=None):
    """Run an async test on the virtual clock, with a new FakeWorld as its first argument."""

    async def with_world(**arguments):
        world = (kind or FakeWorld)()
        await test(world, **arguments)
        world.store.close()

    @functools.wraps(test)
    def run(**arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(with_world(**arguments))

    del run.__wrapped__
    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


def now():
    return EPOCH + asyncio.get_running_loop().time()


def fleet(**keys):
    """An Azure fleet in repair mode, with these keys changed."""
    table = {"name": "tiles", "cloud": "azure", "subscription": "s", "mode": "repair"}
    return AzureFleet.model_validate(table | {"resource_group": "rg"} | keys)


@dataclass
class FakeVm:
    """A machine as it really is. A test may change any field."""

    machine: Machine
    gpu: Gpu = GOOD
    next_gpus: list = field(default_factory=list)  # for its coming hosts; then good ones
    boots: int = 1
    hosts: int = 1
    booted_at: float = EPOCH - 2 * HOUR
    load: float = 0
    silent: bool = False
    silent_boots: int = 0  # how many of its coming boots will offer no SSH
    stop_hangs: bool = False
    symptoms: tuple = ()  # these and the next end with the boot
    log: list = field(default_factory=list)  # symptoms that one probe will read
    drained: bool = False
    recovered: tuple = ()
    host_key: int = 1
    records: list = field(default_factory=list)  # (when it shows, StopRecord)
    transition: asyncio.Task | None = None

    @property
    def power(self):
        return self.machine.power

    def set(self, **fields):
        self.machine = replace(self.machine, **fields)


class FakeWorld:
    """A cloud that behaves like Azure, its guests, and a real store in memory."""

    def __init__(self):
        self.vms = {}
        self.calls = []  # (action or hook, machine's name)
        self.events = []  # that fleetwatch logged
        self.audit_log = []  # (when it shows, CloudEvent)
        self.capacity = True
        self.record_lag = 5 * MINUTE  # before the audit log shows what happened
        self.listing_takes = 0.5
        self.stop_takes, self.start_takes, self.boot_takes = 40, 30, 20
        self.failures = defaultdict(list)  # by method or action: failures for the next calls
        self.lost_answers = set()  # actions that take effect, and then time out
        self.hook_statuses = {}  # None: it hangs
        self.hook_facts = []  # (hook, what it was told)
        self.counts = {}  # what a work queue reports
        self.tripwire = None
        self.failing_stops = False  # accepted, and then failed
        self.our_actor = Actor.FLEETWATCH  # as the audit log names us
        self.cloud_skew = 0  # of the cloud's clock from our wall clock
        self.wall_skew = 0  # of the controller's wall clock and the cloud's, from our steady one
        self.open_store()
        self._operations = {}
        self._numbers = itertools.count()

    def open_store(self, backup=None):
        self.database = Sqlite.in_memory(backup)
        self.database.leases.pause = 30  # at the usual 2 s, checks are half the cost of a long test
        self.store = Store(self.database)

    def clock(self):
        return Moment(now(), now() + self.wall_skew)

    def add(self, count=1, gpu=GOOD, **fields):
        for _ in range(count):
            name = f"vm{next(self._numbers)}"
            machine = Machine(
                f"id-{name}",
                name,
                "azure",
                f"/subscriptions/s/{name}",
                Power.RUNNING,
                scope="rg",
                size="NV36ads_A10_v5",
                spot=True,
                has_gpu=True,
                private_address="127.0.0.1",
                can=POWER_ACTIONS,
            )
            self.vms[name] = FakeVm(replace(machine, **fields), gpu)
        return next(reversed(self.vms.values()))

    @asynccontextmanager
    async def running_engine(self, *fleets, settle=True, watcher=Watcher.DAEMON, **keys):
        """Run the real engine for as long as the context lasts. `keys` are the fleet's."""
        parts = (self.store, lambda _: self, self, self, self.clock, Random(0), "me")
        deps = Dependencies(*parts, self.events.extend, tripwire=self.tripwire, watcher=watcher)
        async with Engine(fleets or [fleet(**keys)], deps, wait_for_leases=True) as engine:
            if settle:
                await engine.settled(follow_through=False)
            yield engine

    async def sweep(self, *fleets, wait=True, **keys):
        """Run the engine until it has settled, as `fleetwatch sweep` does."""
        async with self.running_engine(*fleets, watcher=Watcher.SWEEP, **keys) as engine:
            async with asyncio.timeout(HOUR):
                await engine.settled(follow_through=wait)
            return await engine.outcome()

    async def before_effect(self, call, machine):
        """A call or a hook is about to take effect."""

    # What a test looks at

    def events_named(self, event):
        """The events of this kind that fleetwatch logged."""
        return [logged for logged in self.events if logged["event"] == event]

    def timeline(self, name):
        """A few words for each event of one machine, in order."""
        return [
            " ".join(filter(None, [event["event"], event.get("action") or event.get("verdict")]))
            for event in self.events
            if event.get("machine") == name
        ]

    def called(self, action):
        """The machines that got this call or hook, in order."""
        return [name for call, name in self.calls if call == action]

    def block_codes(self, name):
        """Why each blocked action on this machine was blocked."""
        blocked = (event for event in self.events if event["event"] == "action.blocked")
        return [event["code"] for event in blocked if event["machine"] == name]

    # What happens to a machine without fleetwatch

    def evict(self, name):
        self.switch_off(name, StopCause.EVICTED)

    def switch_off(self, name, cause=StopCause.REQUESTED):
        vm = self.vms[name]
        if vm.transition:
            vm.transition.cancel()
        vm.set(power=Power.STOPPED)
        self._record(vm, cause, Actor.PLATFORM if cause is StopCause.EVICTED else Actor.PERSON)

    def switch_on(self, name):
        self._boot(self.vms[name], new_host=True, actor=Actor.PERSON)

    def reboot(self, name, *, new_host=False):
        """Nothing shows of it in the audit log."""
        self._boot(self.vms[name], new_host, actor=None)

    def delete(self, name, what=CloudEventKind.DELETED, actor=Actor.PERSON):
        vm = self.vms.pop(name)
        if what:
            self.add_cloud_event(vm, what, actor)

    def add_cloud_event(self, vm, what, actor):
        """Add an entry to the cloud's audit log."""
        at, machine = self.clock().wall + self.cloud_skew, vm.machine
        event = CloudEvent(
            machine.ref, machine.name, at, what, actor, f"{what} by {actor}", "the log"
        )
        self.audit_log.append((now() + self.record_lag, event))

    def _record(self, vm, cause, actor):
        at = self.clock().wall + self.cloud_skew
        stop = cause and StopRecord(cause, f"recorded as {cause}", at, actor)
        if cause:
            evicted = cause is StopCause.EVICTED
            self.add_cloud_event(
                vm, CloudEventKind.EVICTED if evicted else CloudEventKind.STOPPED, actor
            )
        vm.records.append((now() + self.record_lag, stop))

    def _boot(self, vm, new_host, actor=Actor.FLEETWATCH):
        if new_host:
            vm.hosts += 1
            vm.gpu = vm.next_gpus.pop(0) if vm.next_gpus else GOOD
            self._record(vm, None, actor)
            if actor:
                self.add_cloud_event(vm, CloudEventKind.STARTED, actor)
        elif vm.gpu == PENDING and not vm.next_gpus:
            vm.gpu = GOOD
        vm.boots, vm.booted_at, vm.symptoms, vm.log = vm.boots + 1, now(), (), []
        vm.silent, vm.silent_boots = vm.silent_boots > 0, max(vm.silent_boots - 1, 0)
        vm.set(power=Power.RUNNING)

    def _fail(self, call):
        if self.failures[call]:
            raise CloudError(self.failures[call].pop(0))

    # What the engine calls: the cloud

    async def list(self, fleets):
        machines = [self._listed(vm) for vm in self.vms.values()]
        await asyncio.sleep(self.listing_takes)
        failure = self.failures["list"] and self.failures["list"].pop(0)
        return {fleet.name: failure or list(filter(fleet.selects, machines)) for fleet in fleets}

    def _listed(self, vm):
        shown = [stop for at, stop in vm.records if at <= now()]
        return replace(vm.machine, stop=shown[-1] if shown and vm.power is Power.STOPPED else None)

    async def get(self, machine):
        await asyncio.sleep(0.1)
        self._fail("get")
        return self.vms[machine.name].machine if machine.name in self.vms else None

    async def begin(self, action, machine, *, force=False):
        await asyncio.sleep(0.1)
        self._fail(action)
        await self.before_effect(action, machine)
        if machine.name not in self.vms:
            raise CloudError(CloudFailure(ErrorKind.NOT_FOUND, "NotFound", "no such machine"))
        vm = self.vms[machine.name]
        self.calls.append((action, machine.name))
        if vm.transition:
            vm.transition.cancel()
        token = str(len(self._operations))
        vm.transition = self._operations[token] = asyncio.create_task(
            self._carry_out(action, vm, force)
        )
        await asyncio.sleep(0.1)
        if action in self.lost_answers:
            raise CloudError(CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer"))
        return token

    async def _carry_out(self, action, vm, force):
        if action is Action.STOP:
            vm.set(power=Power.STOPPING)
            if self.failing_stops:
                vm.set(power=Power.RUNNING)
                return CloudFailure(ErrorKind.WRONG_STATE, "OperationNotAllowed", "not now")
            await asyncio.sleep(100 * HOUR if vm.stop_hangs and not force else self.stop_takes)
            vm.set(power=Power.STOPPED)
            self._record(vm, StopCause.REQUESTED, self.our_actor)
            return None
        if action is Action.START and vm.power is Power.RUNNING:
            return None
        if action is Action.START:
            vm.set(power=Power.STARTING)
        await asyncio.sleep(self.start_takes)
        if action is Action.START and not self.capacity:
            vm.set(power=Power.STOPPED)
            return NO_CAPACITY
        if action in vm.machine.can_at_a_loss:
            vm.host_key += 1
        return self._boot(vm, new_host=action is not Action.REBOOT)

    async def poll(self, token):
        await asyncio.sleep(0.1)
        self._fail("poll")
        task = self._operations[token]
        if not task.done():
            return Operation(OperationProgress.RUNNING)
        preempted = CloudFailure(
            ErrorKind.WRONG_STATE, "OperationPreempted", "a newer operation won"
        )
        failure = preempted if task.cancelled() else task.result()
        return Operation(
            OperationProgress.FAILED if failure else OperationProgress.SUCCEEDED, failure
        )

    async def cloud_events(self, fleet, since):
        self._fail("cloud_events")
        return [event for shows, event in self.audit_log if shows <= now() and event.at >= since]

    async def close(self):
        pass

    # And the guests, hooks and queue

    async def probe(self, record, fleet):
        machine = record.machine
        await asyncio.sleep(0.3)
        vm = self.vms.get(machine.name)
        up = vm and vm.power is Power.RUNNING and now() > vm.booted_at + self.boot_takes
        if not up or vm.silent:
            await asyncio.sleep(fleet.ssh.connect_timeout if vm and vm.silent else 0)
            return ProbeResult(answered=False, symptoms=(Symptom("ssh.unreachable", "no answer"),))
        if vm.host_key > 1:  # the rest have no need of the store
            if await self.store.host_key(machine.id) not in (None, str(vm.host_key)):
                return ProbeResult(symptoms=(Symptom("ssh.host_key_changed", "another key"),))
            await self.store.pin_host_key(machine.id, str(vm.host_key))
        gpu = replace(vm.gpu, uuid=vm.gpu.uuid or f"GPU-{machine.name}-{vm.hosts}")
        read = int(record.bookmarks.get(f"boot-{vm.boots}", 0))
        return ProbeResult(
            boot_id=f"boot-{vm.boots}",
            uptime=now() - vm.booted_at,
            gpus=(gpu,),
            load=vm.load,
            symptoms=vm.symptoms,
            recovered=vm.recovered,
            logged=tuple(vm.log[read:]),
            bookmarks={f"boot-{vm.boots}": str(len(vm.log))} if vm.log else {},
        )

    def forget(self, machine_id):
        pass

    async def run_hook(self, hook, fleet, machine, facts):
        if hook is not Hook.ON_EVENT:
            await self.before_effect(hook, machine)
            self.calls.append((hook, machine and machine.name))
            self.hook_facts.append((hook, facts))
        status = self.hook_statuses.get(hook, 0)
        vm = machine and self.vms.get(machine.name)
        if vm and hook.runs_on_guest and (hook is Hook.DRAIN or status == 0):
            vm.drained = hook is Hook.DRAIN
        await asyncio.sleep(fleet.hook_timeout if status is None else 2)
        return hook_result(status, "", fleet.hook_timeout)

    async def read_queue(self, queue):
        return dict(self.counts)

    # What a person asks of fleetwatch

    async def hold(self, name=None, lasting=None):
        until = lasting and now() + lasting
        hold = Hold("tiles", name and f"id-{name}", "ann", until=until)
        await self.store.inbox.hold([hold], [], self.clock())

    async def release(self, name=None):
        await self.store.inbox.release(
            [Hold("tiles", name and f"id-{name}", "ann")], [], self.clock()
        )

    async def order(self, kind, name=None):
        order = Order(OrderKind(kind), "ann", now())
        await self.store.inbox.give(order, [("tiles", name and f"id-{name}")], [], self.clock())

    async def awaiting_approval(self):
        """The stored records of the machines whose repair waits for it."""
        _, records = await self.store.load("tiles")
        return [record for record in records if record.block and record.block.code == "approval"]

    async def approve(self, record):
        """Approve the repair that this record shows, which may be out of date by now."""
        approval = approval_for(record, find_need(record, fleet(), now()), "ann")
        order = Order(OrderKind.APPROVE, "ann", now(), approval=approval)
        await self.store.inbox.give(order, [("tiles", record.machine.id)], [], self.clock())
