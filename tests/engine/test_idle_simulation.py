"""The seeded simulation, for a fleet with `on_idle = "down"` whose queue empties and fills."""

import asyncio
from contextlib import suppress
from itertools import takewhile
from random import Random

import pytest

from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from tests.support.fake_world import MINUTE, now
from tests.support.simulation import History, run

IDLE_AFTER = 6 * MINUTE
ANSWER_LASTS = 30  # seconds between `restart_if` and the stop that it allows


class QueueHistory(History):
    """In the end work waits, so the usual checks find any machine that was left off."""

    def __init__(self, seed):
        super().__init__(seed)
        self.keys |= {"on_idle": "down", "idle_after": f"{IDLE_AFTER}s", "restart_if": "work-waits"}
        self.idle_stops = 0
        self._queue_random = Random(f"{seed}/queue")
        self._workloads = {vm: vm.workload for vm in self.ours}
        self._heard_no_at = {}
        self._stopping_for_idleness = set()
        self._queue = None

    async def play(self):
        self._queue = asyncio.create_task(self._empty_and_fill())
        await super().play()

    async def _empty_and_fill(self):
        random = self._queue_random
        while True:
            status = self.hook_statuses[Hook.RESTART_IF] = random.choice([0, 1, 1, 1, 1, 2])
            self.note(None, f"restart_if exits {status}")
            for vm, workload in self._workloads.items():
                vm.workload = None if status == 1 else workload
                if vm.guest and status == 1:
                    vm.guest.finish_job_within(random.uniform(0, 2 * MINUTE))
                elif vm.guest and not vm.guest.job:
                    vm.guest.end_job_and_take_another()
            await asyncio.sleep(random.uniform(1, 25) * MINUTE)

    async def _end_troubles(self):
        self._queue.cancel()
        with suppress(asyncio.CancelledError):
            await self._queue
        await super()._end_troubles()

    async def run_hook(self, hook, fleet, machine, facts):
        result = await super().run_hook(hook, fleet, machine, facts)
        if hook is Hook.RESTART_IF and machine:
            self._heard_no_at[machine.name] = now() if result.status == 1 else None
        return result

    async def before_effect(self, call, machine):
        vm = self.vms[machine.name]
        _, records = await self.store.load("tiles")
        stopping = (record.machine.id for record in records if record.is_stopping_for_idleness)
        if machine.id in stopping:
            self._stopping_for_idleness.add(vm)
        await super().before_effect(call, machine)
        if vm in self._stopping_for_idleness:
            self._stopping_for_idleness.remove(vm)
            self.tracked[vm].is_held_off = False  # it takes no place under the limit

    def _check_limit(self, vm, what, by_order):
        if vm not in self._stopping_for_idleness:
            super()._check_limit(vm, what, by_order)

    def _check_grounds(self, call, vm, what, ends_job):
        if vm not in self._stopping_for_idleness:
            super()._check_grounds(call, vm, what, ends_job)
            return
        self.require(self.keys["mode"] == "repair", "healthy", f"{what}, not in repair mode")
        unused = list(takewhile(lambda probe: probe.use == 0, reversed(vm.guest.probed_states)))
        is_idle = unused and now() >= unused[-1].at + IDLE_AFTER
        self.require(is_idle, "healthy", f"{what}, which no probes have shown to be idle")
        heard_at = self._heard_no_at.get(vm.name)
        is_allowed = heard_at is not None and now() <= heard_at + ANSWER_LASTS
        self.require(is_allowed, "healthy", f"{what}, with no recent 1 from restart_if")
        self.idle_stops += call is Action.STOP


@pytest.mark.slow
def test_random_histories_stop_only_what_is_idle_and_leave_nothing_off():
    histories = {seed: run(seed, QueueHistory) for seed in range(3, 20)}
    assert {seed: history.broken for seed, history in histories.items() if history.broken} == {}
    assert sum(history.idle_stops for history in histories.values()) > len(histories)
