"""The four policies, and the loop that plays a trace to one of them and skips its quiet time."""

import asyncio
import math
from bisect import bisect_left

from benchmarks.replay.causes import is_cured_by_reboot, is_visible
from benchmarks.replay.world import LEAD, TraceWorld, trace_time
from fleetwatch.model.machine import Action, Power
from fleetwatch.util.aio import background_tasks
from tests.support.fake_world import MINUTE, VirtualLoop, now

_LOOK_EVERY = 30  # for a chance to skip
_RESUME_BEFORE = 65  # an event that shows: two of fleetwatch's intervals, so nothing is stale


class Nothing:
    """Nobody watches the machines."""

    def __init__(self, world):
        self.world = world

    async def run(self):
        pass

    def quiet_for(self):
        """For how many seconds it will do nothing, if the world stays as it is."""
        return math.inf


class ShellWatcher(Nothing):
    """Every 5 minutes it starts what is off, and deallocates on the first GPU's lifetime count."""

    PERIOD = 5 * MINUTE
    PHASE = 30  # traces have events on whole minutes, so its mean wait is then half its period

    async def run(self):
        while True:
            await asyncio.sleep(self.PERIOD - (trace_time() - self.PHASE) % self.PERIOD)
            for action, vm in self._calls():
                self.world.call(action, vm)

    def quiet_for(self):
        return 0 if self._calls() else math.inf

    def _calls(self):
        calls = []
        for vm in self.world.vms.values():
            if vm.power is Power.STOPPED:
                calls.append((Action.START, vm))
            elif vm.guest and vm.guest.answers:
                cards = vm.guest.smi_report().gpus
                if cards and cards[0].lifetime.uncorrectable:
                    calls.append((Action.STOP, vm))
        return calls


class Oracle(Nothing):
    """It knows at once of all capacity, and of each fault with its cure and its end."""

    def __init__(self, world):
        super().__init__(world)
        self._back_at = {}  # by machine: when its latest repair will be over

    async def run(self):
        world = self.world
        while True:
            await world.changed.wait()
            world.changed.clear()
            for vm in world.vms.values():
                if world.faults[vm]:
                    self._repair(vm)
                if vm.power is Power.STOPPED and (world.free_nodes or not world.trace.changes):
                    world.call(Action.START, vm)

    def quiet_for(self):
        return 0 if self.world.changed.is_set() else math.inf

    def _repair(self, vm):
        """Wait, reboot or move: whichever has the machine at work soonest."""
        world, at, faults = self.world, trace_time(), self.world.faults[vm]
        on_host = [fault.ends for fault in faults if not is_cured_by_reboot(fault)]
        back_at = {
            None: max(self._back_at.get(vm, at), *(fault.ends for fault in faults)),
            Action.REBOOT: max([at + vm.boot_takes, *on_host]) if vm.guest else math.inf,
            Action.STOP: at + vm.stop_takes + world.start_takes + vm.boot_takes,
        }
        action = min(back_at, key=back_at.get)
        if action and (action is Action.STOP or len(on_host) < len(faults)):
            self._back_at[vm] = back_at[action]
            world.call(action, vm)


class Fleetwatch(Nothing):
    """The real engine, as a daemon, with `mode = "repair"` and every other setting its default."""

    WATCH_A_FAULT_FOR = 8 * MINUTE  # longer than any rule waits before it calls for a repair
    WATCH_ANY_CHANGE_FOR = 2 * MINUTE

    def __init__(self, world, moves_for=()):
        """`moves_for`: the codes of findings that the fleet's own rules make a move."""
        super().__init__(world)
        world.keys["rules"] = dict.fromkeys(moves_for, "move")

    async def run(self):
        async with self.world.running_engine(self.world.fleet(), settle=False) as self._engine:
            await asyncio.Event().wait()

    def quiet_for(self):
        world, at, records = self.world, trace_time(), self._engine.records()
        if problems := self._engine.alarms():
            raise SystemExit(f"FAILED: the engine is in trouble: {problems[0].message}")
        for vm, changed_at in world.shown_at.items():
            has_signs = any(map(is_visible, world.faults[vm]))
            watch = self.WATCH_A_FAULT_FOR if has_signs else self.WATCH_ANY_CHANGE_FOR
            if at < changed_at + watch:
                return 0
        rests = [record.parking.until - now() for record in records if record.parking]
        is_busy = any(
            record.repair
            or (record.outage and not record.parking)
            or (record.block and record.block.code.is_queued)
            for record in records
        )
        return 0 if is_busy else min((rest for rest in rests if rest > 0), default=math.inf)


POLICIES = {"nothing": Nothing, "shell": ShellWatcher, "fleetwatch": Fleetwatch, "oracle": Oracle}


class SkippingLoop(VirtualLoop):
    """A virtual clock that can also jump over its timers, which then all fire at once."""

    def __init__(self):
        super().__init__()
        # After 194 days the usual nanosecond is lost in rounding, and a due timer would never fire.
        self._clock_resolution = 1e-7

    def skip(self, seconds):
        self._now += seconds


def play(trace, policy_class, *, skips=True):
    """Run one fleet through its trace. Returns the world as the policy left it."""
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        return runner.run(_play(trace, policy_class, skips))


async def _play(trace, policy_class, skips):
    world = TraceWorld(trace)
    policy = policy_class(world)
    async with background_tasks() as tasks:
        tasks.create_task(policy.run())
        await asyncio.sleep(LEAD - _LOOK_EVERY)
        script = world.script()
        showing = [step.at for step in script if step.shows] + [math.inf]
        for step in script:
            resume_at = showing[bisect_left(showing, step.at)] - _RESUME_BEFORE
            await _wait_until(step.at, policy, resume_at if skips else 0)
            step.happen()
        await _wait_until(trace.length, policy, math.inf if skips else 0)
    world.store.close()
    return world


async def _wait_until(at, policy, resume_at):
    """While no machine is changing and the policy has nothing to do, jump as far as `resume_at`."""
    while (left := at - trace_time()) > 0.001:
        gap = min(left, resume_at - trace_time())
        if gap > 1 and all(map(_is_steady, policy.world.vms.values())):
            gap = min(gap, policy.quiet_for() - _RESUME_BEFORE)
            if gap > 1:
                asyncio.get_running_loop().skip(gap)
                continue
        await asyncio.sleep(min(left, _LOOK_EVERY))


def _is_steady(vm):
    is_changing = vm.transition and not vm.transition.done()
    return not is_changing and (vm.guest is None or vm.guest.takes_work)
