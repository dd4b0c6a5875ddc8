"""One seeded, random history of the real engine in the simulation; invariants.py has the checks."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from random import Random

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power
from fleetwatch.store.database import StoreError
from tests.support import simulated_guest, simulated_world
from tests.support.fake_world import HOUR, MINUTE, VirtualLoop, now
from tests.support.invariants import CheckedWorld

_FAILURES = [
    CloudFailure(ErrorKind.UNCERTAIN, "InternalError", "500"),
    CloudFailure(ErrorKind.THROTTLED, "TooManyRequests", "429", retry_after=45),
    CloudFailure(ErrorKind.CREDENTIALS, "ExpiredAuthenticationToken", "401"),
    CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "403"),
    CloudFailure(ErrorKind.QUOTA, "QuotaExceeded", "409"),
    CloudFailure(ErrorKind.PROTECTED, "ScopeLocked", "409"),
]
_ACTIONS = [action for action in Action if action in POWER_ACTIONS]
_FLEET_SIZES = {(1, 4): 40, (5, 9): 36, (10, 16): 19, (17, 35): 3.5, (36, 60): 1.5}  # and weights
_ODD_KINDS = (
    simulated_world.MEMBER,
    simulated_world.OWNED,
    simulated_world.WINDOWS,
    simulated_world.FIREWALLED,
)
_OLD_FAULTS = (
    *[simulated_guest.OLD_ERRORS] * 3,
    simulated_guest.OLD_SRAM_ERROR,
    simulated_guest.OLD_XID,
    simulated_guest.CLEARED_XID,
    simulated_guest.PENDING_REMAP,
    simulated_guest.FAILING,
)
_NEW_FAULTS = (
    *[simulated_guest.PENDING_REMAP, simulated_guest.CONTAINED, simulated_guest.UNCONTAINED] * 2,
    simulated_guest.DRIVER_MISMATCH,
    simulated_guest.OFF_THE_BUS,
    simulated_guest.FIRMWARE_TIMEOUT,
    simulated_guest.HUNG_DRIVER,
)
_TIME_TO_HEAL = 36 * HOUR


def run(seed, history_class=None):
    """Returns the finished History; `broken` lists the checks that failed."""

    async def play():
        history = (history_class or History)(seed)
        await history.play()
        history.store.close()
        return history

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(play())


class History(CheckedWorld):
    """A random fleet suffers random disturbances, and must be whole again once they end."""

    def __init__(self, seed):
        random = self.random = Random(seed)
        count = random.randint(*random.choices([*_FLEET_SIZES], _FLEET_SIZES.values())[0])
        # Long waits, since the probes of machines that are well or booting are most of the cost.
        keys = {"interval": random.choice(["2m", "5m"]) if count < 10 else "5m"}
        keys["ssh"] = {"connect_timeout": "45s"}
        if random.random() < 0.5:
            keys |= {"drain": "drain", "ready": "ready"}
        if random.random() < 0.5:
            keys["logs"] = ["/var/log/worker.log", "/shared/*.log"]
        if seed % 10 in (0, 2):  # by the seed, so as to disturb no other history's draws
            keys |= {"cordon": "cordon", "uncordon": "uncordon"}
        super().__init__(random.choice(["azure", "azure", "ec2"]), seed, **keys)
        self.by_cron = random.random() < 0.15
        self.listing_lag = random.choice([0, 1, 2]) * MINUTE
        if not self.is_ec2:
            self.record_lag = random.uniform(3, 30) * MINUTE
            self.our_actor = Actor.CALLER if random.random() < 0.25 else Actor.FLEETWATCH
        self.note(None, f"{self.cloud}, by {'cron' if self.by_cron else 'daemon'}, with {keys}")
        self.note(None, f"lags: listings {self.listing_lag} s, records {self.record_lag:.0f} s")
        self._populate(count)
        self.may_be_off = set()  # by an order, or by its guest's own doing
        self.has_observed = False
        self._has_quoted = set()
        self._process = None
        # Every fifth history has all four modes. Their draws are apart, and disturb no others.
        self._degrees = Random(f"{seed}/modes") if seed % 5 == 2 else None
        self._owner_is_diligent = False
        if self._degrees:
            self.keys["mode"] = self._degrees.choice(["restart", "ask", "ask", "repair"])
            self.note(None, f"mode = {self.keys['mode']}")

    def _populate(self, count):
        random, (small, large) = self.random, simulated_world.SIZES[self.cloud]
        large_share = random.choice([0, 0, 0, 0.2, 0.2, 1 if count < 10 else 0])
        faulty_share = random.choice([0, 0, 0.1, 0.25, 1 if count < 17 else 0.25])
        common_fault = random.choice(_OLD_FAULTS)
        longest_job = random.choice([20 * MINUTE, 4 * HOUR, 48 * HOUR])
        for _ in range(count):
            usual = simulated_world.SPOT if random.random() < 0.8 else simulated_world.ON_DEMAND
            kind = usual if random.random() < 0.85 else random.choice(_ODD_KINDS)
            is_faulty = kind.offers_ssh and random.random() < faulty_share
            fault = random.choice([common_fault, common_fault, random.choice(_OLD_FAULTS)])
            vm = self.add(
                kind=kind,
                size=large if random.random() < large_share else small,
                faults=[fault] if is_faulty else [],
                uptime=random.choice([8 * MINUTE, *[3 * HOUR] * 12]) * random.uniform(0.5, 1),
            )
            vm.workload = replace(vm.workload, longest=longest_job)
            vm.guest.finish_job_within(vm.workload.length())
            times = (
                f"boot {vm.boot_takes:.0f} s, stop {vm.stop_takes:.0f} s, smi {vm.smi_takes:.0f} s"
            )
            self.note(vm.name, f"{kind.name}, {vm.size.name}, up {now() - vm.guest.began:.0f} s")
            self.note(vm.name, times)
        self.add(faults=[simulated_guest.OFF_THE_BUS], scope="not-ours")

    async def play(self):
        owner = asyncio.create_task(self._approve_now_and_then()) if self._degrees else None
        self._start_process()
        for _ in range(self.random.randint(4, 18)):
            pause = self.random.choice([0.1, 3, 20, 60, 200, 600, 600, 1800])
            await asyncio.sleep(pause * self.random.random())
            if self.ours:
                disturb, vm = self.random.choice(_DISTURBANCES), self.random.choice(self.ours)
                self.note(vm.name, f"MISHAP {disturb.__name__}")
                with suppress(StoreError):
                    await disturb(self, vm)
            if self._degrees and self._degrees.random() < 0.15:
                await asyncio.sleep(self._degrees.uniform(0, 2 * MINUTE))  # perhaps in mid-repair
                await self.change_mode(None)
        if len(self.ours) < 10 and self.random.random() < 0.2:
            await asyncio.sleep(self.random.uniform(1, 4) * HOUR)  # troubles may last
        await self._end_troubles()
        deadline = now() + _TIME_TO_HEAL
        is_awaited = any(tracked.is_stopped_by_a_person for tracked in self.tracked.values())
        await asyncio.sleep(10 * MINUTE + (self.record_lag if is_awaited else 0))
        while (unhealed := [*self._unhealed()]) and now() < deadline:
            await asyncio.sleep(2 * MINUTE)
        await self._stop_process()
        if owner:
            owner.cancel()
            with suppress(asyncio.CancelledError):
                await owner
        for check, what in unhealed:
            self.require(False, check, what)
        seqs = [event["seq"] for event in await self.store.events_after(0, limit=10**6)]
        self.require(seqs == list(range(1, len(seqs) + 1)), "log", "seq has a gap or a repeat")

    async def _approve_now_and_then(self):
        """The owner reads what waits, and approves some of it, by when it may have changed."""
        while True:
            await asyncio.sleep(self._degrees.uniform(1, 10) * MINUTE)
            with suppress(StoreError):
                waiting = await self.awaiting_approval()
                await asyncio.sleep(self._degrees.choice([0, 0, 3 * MINUTE]))
                for record in waiting:
                    if self._owner_is_diligent or self._degrees.random() < 0.5:
                        await self.approve(record)

    def _unhealed(self):
        for vm in self.ours:
            guest, is_stopped = vm.guest, self.tracked[vm].is_stopped_by_a_person
            if vm.power in (Power.STOPPED, Power.HALTED):
                if not is_stopped and vm not in self.may_be_off:
                    yield "left off", f"{vm.name} is {vm.power}"
            elif self.tracked[vm].must_stay_off:
                yield "person", f"{vm.name} is {vm.power}, though a person stopped it"
            elif guest is None or not guest.is_up:
                yield "left off", f"{vm.name} is {vm.power}, and not up"
            elif any(self._must_repair(vm, fault) for fault in guest.faults):
                yield "heal", f"{vm.name} has {[fault.name for fault in guest.faults]}"
            elif vm.cordoned and _can_be_shown_fit(vm):
                yield "cordon", f"{vm.name} is fit, and cordoned"
            elif not (guest.takes_work or self._may_rest(vm)):
                yield "left off", f"{vm.name} is kept from work"

    def _must_repair(self, vm, fault):
        """One that can wait does, while machines that are beyond repair fill the limit."""
        running = [other for other in self.ours if other.guest]
        set_aside = [
            other
            for other in running
            if other.drained or other.cordoned
            if other.kind.is_firewalled  # no probe can ever show that it is fit
            or not all(_can_repair(other, found) for found in other.guest.faults)
        ]
        can_wait = fault.survivable or fault is simulated_guest.FAILING
        must_wait = can_wait and len(set_aside) >= max(1, len(running) // 5)
        is_worth_it = all(
            _can_repair(vm, found) for found in vm.guest.faults if not found.survivable
        )
        return fault.needs_repair and _can_repair(vm, fault) and is_worth_it and not must_wait

    def _may_rest(self, vm):
        """Nobody readies a machine that is beyond repair, or a boot adopted or only observed."""
        is_faulty = any(not _can_repair(vm, fault) for fault in vm.guest.faults)
        is_unseen = self.has_observed or vm.guest.began < self.first_listed_at
        return is_faulty or (is_unseen and not vm.drained)

    def _start_process(self):
        self._process = asyncio.create_task(self.run_cron() if self.by_cron else self.run_daemon())

    async def _stop_process(self):
        self._process.cancel()
        with suppress(asyncio.CancelledError):
            await self._process

    async def _end_troubles(self):
        """The queue runs dry too, so that every machine falls idle."""
        self.note(None, "TROUBLES END")
        self.capacity, self.lost_answers, self.hook_statuses = True, set(), {}
        self.failures.clear()
        self.failing_stops = False
        for vm in self.vms.values():
            vm.next_faults, vm.dead_boots, vm.halting_boots, vm.stop_hangs = [], 0, 0, False
            vm.workload = None
            if guest := vm.guest:
                guest.is_cut_off = False
                guest.finish_job_within(self.random.uniform(0, 5 * MINUTE))
                if guest.is_dead:
                    guest.is_dead = False
                    self._open_unless_gated(vm)
        for name in list(self.held_since):
            await self.release(name)
        self._owner_is_diligent = True
        if self.keys["mode"] not in ("ask", "repair"):
            await self._set_mode("repair")

    def _set_disk_full(self, full):
        self.is_disk_full = full
        self.database._connection.execute(f"PRAGMA query_only = {int(full)}")

    def on_power_off(self, vm, actor):
        super().on_power_off(vm, actor)
        if actor is Actor.GUEST:
            self.may_be_off.add(vm)

    def on_boot(self, vm, actor):
        super().on_boot(vm, actor)
        if actor is Actor.PERSON:
            self.may_be_off.add(vm)  # until that start has been seen

    def on_shown(self, vm, machine):
        super().on_shown(vm, machine)
        is_seen_on = machine.power is Power.RUNNING and vm.guest and not self.is_disk_full
        if is_seen_on and "down" not in self.tracked[vm].orders:
            self.may_be_off.discard(vm)

    def _can_fault(self, vm, fault):
        """One fault at a time, unless the second is the worse."""
        guest = vm.guest
        if not (guest and guest.is_up and vm.kind.offers_ssh):
            return False
        return not guest.faults or (guest.is_sound and not fault.survivable)

    # The disturbances. Each is given a machine at random, and may pass it by.

    async def eviction(self, vm):
        if vm.kind.spot and vm.power is Power.RUNNING:
            self.evict(vm.name)

    async def mass_eviction(self, _):
        for vm in self.random.sample(self.ours, min(len(self.ours), 12)):
            await self.eviction(vm)

    async def eviction_to_a_bad_card(self, vm):
        self._spoil_next_hosts(vm, at_least=1)
        await self.eviction(vm)

    def _spoil_next_hosts(self, vm, at_least=0):
        count = max(self.random.choice([0, 0, 0, 0, 1, 1, 5]), at_least)
        if vm.kind.offers_ssh:
            vm.next_faults += self.random.choices(
                [simulated_guest.OLD_ERRORS, simulated_guest.FAILING], k=count
            )

    async def bad_card(self, vm, fault=None):
        fault = fault or self.random.choice(_NEW_FAULTS)
        if self._can_fault(vm, fault):
            self.inject_fault(vm.name, fault)
            self._spoil_next_hosts(vm)

    async def storm(self, _):
        fault = self.random.choice(_NEW_FAULTS)
        for vm in self.ours[: max(8, len(self.ours) // 3 + 1)]:
            if self._can_fault(vm, fault):
                self.inject_fault(vm.name, fault)

    async def failed_host(self, vm):
        if self.is_ec2 and vm.guest and not vm.guest.faults:
            self.inject_fault(vm.name, simulated_guest.FAILED_HOST)

    async def one_failed_check(self, vm):
        if self.is_ec2 and vm.guest and not vm.machine.symptoms:
            self.fail_host_check(vm.name, lasting=MINUTE)

    async def relayed_error(self, _):
        """A launcher copies one rank's error into the logs of the others."""
        line = f"(Worker pid=7, ip=127.0.9.9) {now():.0f} CUDA error: uncorrectable ECC error"
        for vm in self.random.sample(self.ours, min(len(self.ours), self.random.choice([1, 5]))):
            if vm.guest and vm.guest.is_up:
                vm.guest.write(line, relayed=True)

    async def quoted_error(self, vm):
        """Someone greps old logs, once, and the line names no machine."""
        is_readable = (
            vm.guest and vm.guest.is_up and simulated_guest.DRIVER_MISMATCH not in vm.guest.faults
        )
        if is_readable and vm not in self._has_quoted:
            self._has_quoted.add(vm)
            self.tracked[vm].has_blamed_itself = "logs" in self.keys
            vm.guest.write(f"{now():.0f} CUDA error: uncorrectable ECC error encountered")

    async def shared_error(self, _):
        line = f"{now():.0f} CUDA error: uncorrectable ECC error encountered"
        for vm in self.ours:
            if vm.guest and vm.guest.is_up:
                vm.guest.write(line, file="/shared/job.log", local=False)

    async def flapping_ssh(self, vm):
        if vm.guest:
            vm.guest.is_cut_off ^= True

    async def dead_boot(self, vm):
        vm.dead_boots += self.random.choice([1, 1, 2])
        await self.eviction(vm)

    async def own_reboot(self, vm):
        if vm.guest:
            self.reboot(vm.name)

    async def guest_halts(self, vm):
        if vm.guest and vm.guest.is_up:
            self.halt(vm.name)

    async def guest_halts_after_a_move(self, vm):
        vm.halting_boots = self.random.choice([1, 1000])
        await self.bad_card(vm, simulated_guest.UNCONTAINED)

    async def hanging_stop(self, vm):
        vm.stop_hangs = True
        await self.bad_card(vm, simulated_guest.UNCONTAINED)

    async def api_errors(self, _):
        call = self.random.choice(["list", "get", "poll", *_ACTIONS])
        self.failures[call] += [self.random.choice(_FAILURES)] * self.random.randint(1, 6)

    async def stops_fail(self, _):
        self.failing_stops ^= True

    async def lost_answer(self, _):
        self.lost_answers ^= {self.random.choice(_ACTIONS)}

    async def capacity_change(self, vm):
        self.capacity ^= True
        await self.eviction(vm)

    async def failing_hook(self, _):
        cordons = [Hook.CORDON, Hook.UNCORDON] * 2 if "cordon" in self.keys else []
        hook = self.random.choice([Hook.DRAIN, Hook.READY, *cordons])
        self.hook_statuses[hook] = self.random.choice([0, 1, None])

    async def persons_stop(self, vm):
        if vm.power is Power.RUNNING:
            self.switch_off(vm.name)

    async def persons_stops(self, _):
        """One by one, as in a shell loop."""
        for vm in self.ours[:6]:
            await self.persons_stop(vm)
            await asyncio.sleep(self.random.uniform(10, 3 * MINUTE))

    async def persons_start(self, _):
        if off := [vm for vm in self.ours if vm.power in (Power.STOPPED, Power.HALTED)]:
            self.switch_on(self.random.choice(off).name)

    async def deletion(self, vm):
        self.delete(vm.name)

    async def hold_or_release(self, vm):
        name = self.random.choice([vm.name, vm.name, None])
        self.note(name, "is released" if name in self.held_since else "is held")
        await (self.release(name) if name in self.held_since else self.hold(name))

    async def persons_order(self, vm):
        kind = self.random.choice(["move", "reboot", "down", "up"])
        is_for_all = self.random.random() < 0.25 and len(self.ours) < 17
        await self.order(kind, None if is_for_all else vm.name)
        if kind == "down":
            self.may_be_off.update(self.ours if is_for_all else [vm])

    async def crash(self, _):
        # Taking the lease away first keeps the dying engine from storing a last word.
        lease = await self.store.acquire("tiles", "death")
        await self._stop_process()
        await self.store.release(lease)
        await asyncio.sleep(self.random.choice([0, 5, 10 * MINUTE]))
        self._start_process()

    async def change_mode(self, _):
        modes = ["observe", "restart", "ask", "repair"] if self._degrees else ["observe", "repair"]
        others = [mode for mode in modes if mode != self.keys["mode"]]
        await self._set_mode(self._degrees.choice(others) if self._degrees else others[0])

    async def _set_mode(self, mode):
        await self._stop_process()
        self.keys["mode"] = mode
        self.mode_since, self.has_observed = now(), True
        self.note(None, f"mode = {self.keys['mode']}")
        self._start_process()

    async def full_disk(self, _):
        self._set_disk_full(True)
        await asyncio.sleep(self.random.uniform(1, 5 * MINUTE))
        self._set_disk_full(False)
        self.note(None, "the disk has room again")


def _can_be_shown_fit(vm):
    return not (vm.kind.is_firewalled or any(fault.needs_repair for fault in vm.guest.faults))


def _can_repair(vm, fault):
    """Without SSH, a machine can never be shown to be idle."""
    action = Action.STOP if fault.needs_a_move else Action.REBOOT
    return action in vm.kind.can and vm.kind.offers_ssh


_DISTURBANCES = [
    *[History.bad_card] * 5,
    *[History.eviction, History.crash, History.api_errors] * 3,
    *[History.eviction_to_a_bad_card, History.capacity_change, History.persons_order] * 2,
    History.mass_eviction,
    History.storm,
    History.failed_host,
    History.one_failed_check,
    History.relayed_error,
    History.quoted_error,
    History.shared_error,
    History.flapping_ssh,
    History.dead_boot,
    History.own_reboot,
    History.guest_halts,
    History.guest_halts_after_a_move,
    History.hanging_stop,
    History.lost_answer,
    History.stops_fail,
    History.failing_hook,
    History.persons_stop,
    History.persons_stops,
    History.persons_start,
    History.deletion,
    History.hold_or_release,
    History.change_mode,
    History.full_disk,
]
