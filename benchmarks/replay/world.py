"""The slow world, as Azure, with one fleet whose capacity and faults follow a trace."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from random import Random
from statistics import mean
from typing import NamedTuple

from benchmarks.replay.causes import is_cured_by_reboot, is_visible, signs_of
from benchmarks.replay.guest import TraceGuest
from fleetwatch.model.health import TripwireEnd
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import EPOCH, HOUR, MINUTE, now
from tests.support.simulated_world import SIZES, SimulatedWorld

LEAD = 2 * MINUTE  # for which a policy runs before the trace begins
_RECORD_LAGS = (3 * MINUTE, 30 * MINUTE)


class State(StrEnum):
    """What a machine is doing. The values are keys of the report."""

    WORKING = "working"
    OFF = "off"  # or stopping, or starting
    BOOTING = "booting"
    VISIBLE_FAULT = "visible_fault"
    UNSEEN_FAULT = "unseen_fault"


class Period(NamedTuple):
    """A machine's state, until its next period begins."""

    since: float
    state: State
    fails_jobs: bool
    by_policy: bool  # the policy's call began it
    cause: str = ""  # of a state that is a fault


class Step(NamedTuple):
    """One of the trace's events."""

    at: float
    happen: Callable[[], None]
    shows: bool = True  # to the cloud's API, or in a guest


def trace_time():
    return now() - EPOCH - LEAD


class TraceWorld(SimulatedWorld):
    """It records what each machine does, and what the policy asks of the cloud."""

    guest_class = TraceGuest

    def __init__(self, trace):
        super().__init__("azure")
        self.trace, self.tripwire = trace, self
        self.periods = defaultdict(list)  # by machine
        self.faults = defaultdict(list)  # by machine: those that it has now
        self.shown_at = {}  # by machine: when it last changed in a way that can be seen
        self.counts = Counter()
        self.changed = asyncio.Event()
        self.free_nodes = []  # the trace's nodes that no machine is on
        self._node_of = {}  # by machine
        self._record_lags = Random(0)
        self._is_in_a_call = False

        size = SIZES["azure"][bool(trace.nodes)]  # the trace of faults is of servers with 8 GPUs
        self.boot_takes = mean(size.boots_in) * MINUTE
        self.add(trace.machines, size=replace(size, boots_in=(0, 0)))
        for vm in self.vms.values():
            vm.boot_takes, vm.workload = self.boot_takes, None  # `workloads` counts the jobs
            vm.guest.finish_job_within(0)
        self._vm_of = dict(zip(trace.nodes, self.vms.values(), strict=False))
        if trace.changes:
            self._place_first_machines()

    def _place_first_machines(self):
        """The machines that the trace has no room for at its start were evicted long ago."""
        first = [change.node for change in self.trace.changes if change.at == 0 and change.is_added]
        self._node_of = dict(zip(self.vms.values(), first, strict=False))
        for vm in self.vms.values():
            if vm not in self._node_of:
                self._end_boot(vm)
                vm.machine = replace(vm.machine, power=Power.STOPPED)
                vm.records.append((0, StopRecord(StopCause.EVICTED, "evicted", now() - HOUR)))
                self._track(vm)

    # The trace

    def script(self):
        steps = []
        for change in self.trace.changes:
            happen = self._add_node if change.is_added else self._remove_node
            steps.append(Step(change.at, partial(happen, change.node)))
        for fault in self.trace.faults:
            steps.append(Step(fault.at, partial(self._begin_fault, fault), is_visible(fault)))
            if fault.ends < math.inf:
                steps.append(Step(fault.ends, partial(self._end_fault, fault), is_visible(fault)))
        return sorted(steps, key=lambda step: step.at)

    def _add_node(self, node):
        if node not in self._node_of.values():
            self.free_nodes.append(node)
            self.changed.set()

    def _remove_node(self, node):
        vm = next((vm for vm, its_node in self._node_of.items() if its_node == node), None)
        if vm is None:
            self.free_nodes.remove(node)
            return
        del self._node_of[vm]
        vm.has_capacity = False  # so that a start under way fails
        if vm.power is Power.RUNNING:
            self.evict(vm.name)

    def _begin_fault(self, fault):
        vm = self._vm_of[fault.node]
        self.faults[vm].append(fault)
        if vm.guest:
            vm.guest.show(fault)
        self._track(vm, shows=is_visible(fault))

    def _end_fault(self, fault):
        """The trace's operators have repaired it. A guest that showed it is back in a new boot."""
        vm = self._vm_of[fault.node]
        if fault not in self.faults[vm]:
            return
        self.faults[vm].remove(fault)
        if vm.guest and is_visible(fault):
            up_at = max(vm.guest.up_at, now())
            self.reboot(vm.name)
            vm.guest.up_at = up_at
            vm.guest.open_when_up()
        self._track(vm, shows=is_visible(fault))

    # What the machines do

    def on_boot(self, vm, actor):
        for fault in self.faults[vm]:
            vm.guest.show(fault)
        self._track(vm)

    def on_back_at_work(self, vm):
        self._track(vm)

    def _power_down(self, vm, actor):
        super()._power_down(vm, actor)
        self._track(vm)

    def _finish_stop(self, vm, cause, actor):
        super()._finish_stop(vm, cause, actor)
        self.changed.set()

    def _record(self, vm, cause, actor):
        self.record_lag = self._record_lags.uniform(*_RECORD_LAGS)
        super()._record(vm, cause, actor)

    def _track(self, vm, *, shows=True):
        faults, is_up = self.faults[vm], vm.guest and vm.guest.takes_work
        state, cause = State.WORKING, ""
        if not is_up:
            state = State.BOOTING if vm.guest else State.OFF
        elif faults:
            fault = max(faults, key=is_visible)  # the oldest, and one that shows if any does
            state = State.VISIBLE_FAULT if is_visible(fault) else State.UNSEEN_FAULT
            cause = f"{fault.part}: {fault.description}"
        fails_jobs = bool(is_up) and any(signs_of(fault).fails_jobs for fault in faults)
        self.periods[vm].append(Period(trace_time(), state, fails_jobs, self._is_in_a_call, cause))
        if shows:
            self.shown_at[vm] = trace_time()
        self.changed.set()

    # The cloud

    def call(self, action, vm):
        """For the policies other than fleetwatch, whose calls take no time to arrive."""
        self._accept(action, vm, force=False)

    def _accept(self, action, vm, force):
        """Capacity is taken, and faults are left behind, as the call arrives.

        So no call can do better than one made at the very moment of the trace's event.
        """
        self.counts["cloud_calls"] += 1
        if action is Action.START:
            if vm not in self._node_of and self.free_nodes:
                self._node_of[vm] = self.free_nodes.pop(0)
            vm.has_capacity = vm in self._node_of or not self.trace.changes
            return super()._accept(action, vm, force)

        if vm.guest and not self.faults[vm]:
            self.counts["healthy_stopped"] += 1
        if action is Action.STOP and vm in self._node_of:
            self.free_nodes.append(self._node_of.pop(vm))
        left = self.faults[vm] if action is Action.REBOOT else ()
        self.faults[vm] = [fault for fault in left if not is_cured_by_reboot(fault)]
        self._is_in_a_call = True
        self._end_boot(vm)
        self._track(vm)
        self._is_in_a_call = False
        return super()._accept(action, vm, force)

    async def _start(self, vm, actor):
        failure = await super()._start(vm, actor)
        self.changed.set()
        return failure

    # The guests

    async def follow(self, record, fleet, on_trip, on_armed):
        guest = self.vms[record.machine.name].guest
        if not (guest and guest.answers):
            return TripwireEnd.DROPPED
        return await guest.follow(on_trip, on_armed)
