"""Judge each call of fleetwatch's by what is true in the simulation, and by what it was shown.

Nothing here asks the policy. A stored repair is read only for its claim to follow a person's
order, which must then have been given, and to see that the intent was stored before the call.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import mean

from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from tests.support import simulated_guest
from tests.support.fake_world import HOUR, MINUTE, now
from tests.support.simulated_world import SimulatedWorld

INVARIANTS = {
    "job": "no job is ended for a fault that it would survive, but as docs/verdicts.md allows",
    "healthy": "no healthy machine is drained or stopped, or rebooted but once for a silent boot",
    "limit": "the machines that we hold off stay within the limit, but for those that cannot work",
    "capacity": "for 15 minutes after a start fails, none is stopped for a fault that can wait",
    "calls": "calls on one machine are bounded",
    "left off": "in the end, nothing is off or kept from work because of us",
    "cordon": "no faulty machine is uncordoned, and in the end none that is fit is cordoned",
    "heal": "in the end, every fault that can be cured is",
    "person": "in the end, what a person stopped is off",
    "observe": "nothing automatic happens in observe mode",
    "restart": "no machine is drained or repaired in restart mode, but by an order",
    "ask": "in ask mode, none is repaired without an approval, nor drained if it can wait",
    "ours": "only what was selected is touched, and only as its kind allows",
    "intent": "every call is stored first",
    "hold": "a hold stops all action",
    "log": "no event is lost",
    "bug": "no task fails",
}

_DISRUPTIVE = (Hook.CORDON, Hook.DRAIN, Action.STOP, Action.REBOOT, Action.REDEPLOY)
_OLD_COUNTS = (simulated_guest.OLD_ERRORS, simulated_guest.OLD_SRAM_ERROR, simulated_guest.FAILING)
_IN_FLIGHT = 1  # seconds for which a call that was already on its way may still land
_FRESH = 30  # seconds between the last probe and the call
_BOOT_GRACE, _METAL_GRACE = 5 * MINUTE, 20 * MINUTE
_SEEN_OFF = 30 * MINUTE
_LOW_USE, _LOW_USE_FOR = 5, 10 * MINUTE
_CAPACITY_PAUSE = 15 * MINUTE
_BOOTS_IN_SIX_HOURS = 12  # 3 repairs, 2 more tries after rests, and a start or two to spare in each
_CALLS_IN_AN_HOUR = 60  # a start or `ready` that fails is tried again every few minutes


@dataclass
class Tracked:
    """What the checks remember of one machine: what fleetwatch saw of it, and did to it."""

    orders: set = field(default_factory=set)
    approved_boots: set = field(default_factory=set)  # by id
    is_stopped_by_a_person: bool = False
    may_pass_for_ours: bool = False  # that stop, since EC2 names no caller
    stop_in_doubt_at: float = -math.inf  # when we last sent one that may yet land
    is_held_off: bool = False  # by us, and not yet back at work
    was_taken_unfit: bool = False  # it could not work when we last took it
    is_unheard_since: bool = False  # no probe has shown it back from our last call
    other_boot_seen_at: float = -math.inf  # or seen off
    shown_at: float = -math.inf
    started_at: float | None = None  # as EC2 last gave it
    answered_at: float = -math.inf
    last_probe_failed: bool = False
    boot_id: str | None = None  # the last that answered
    new_boot_faults: tuple = ()  # at the first probe of that boot, if it was new
    is_first_probe_due: bool = False
    has_blamed_itself: bool = False  # its own log quotes an error, and names no other machine
    unheard_boot_began: float | None = None  # a reboot from inside does not show, so ends none
    silent_reboots: int = 0  # since it last answered
    is_boot_owed: bool = False  # someone else took it down, or asked for this
    boots: list = field(default_factory=list)  # when we caused each, on our own judgement
    repairs: list = field(default_factory=list)
    calls: list = field(default_factory=list)

    @property
    def must_stay_off(self):
        is_overruled = self.may_pass_for_ours or self.orders - {"down"}
        return self.is_stopped_by_a_person and not is_overruled


class CheckedWorld(SimulatedWorld):
    """A SimulatedWorld that adds to `broken` whenever fleetwatch breaks an invariant."""

    def __init__(self, *arguments, **keys):
        super().__init__(*arguments, **keys)
        self.broken = []  # (check, what happened)
        self.tracked = defaultdict(Tracked)
        self.held_since = {}  # by name, or None for the fleet
        self.began = self.mode_since = now()
        self.first_listed_at = math.inf
        self.is_disk_full = False
        self._refused_at = {}  # the last start of each size

    @property
    def ours(self):
        return [vm for vm in self.vms.values() if self.selects(vm)]

    @property
    def limit(self):
        return max(1, (len(self.ours) + len(self._deleted)) // 5)

    def require(self, kept, check, otherwise):
        assert check in INVARIANTS
        if not kept:
            self.broken.append((check, otherwise))
            self.note(None, f"BROKEN {check}: {otherwise}")

    def add(self, *arguments, **keys):
        vm = super().add(*arguments, **keys)
        self.tracked[vm].unheard_boot_began = vm.guest.began
        return vm

    # What people do

    async def hold(self, name=None):
        await super().hold(name)
        self.held_since[name] = now()

    async def release(self, name=None):
        await super().release(name)
        del self.held_since[name]

    async def order(self, kind, name=None):
        await super().order(kind, name)
        self.note(name, f"is ordered: {kind}")
        for vm in [self.vms[name]] if name else self.ours:
            self.tracked[vm].orders.add(kind)

    async def approve(self, record):
        await super().approve(record)
        self.note(record.machine.name, "is approved")
        if vm := self.vms.get(record.machine.name):
            # A boot that has never answered has no id in the record.
            is_same_boot = vm.guest and vm.guest.began <= (record.up_since or 0)
            self.tracked[vm].approved_boots.add(record.boot_id or (is_same_boot and vm.guest.id))

    def switch_off(self, name):
        super().switch_off(name)
        tracked = self.tracked[self.vms[name]]
        tracked.is_stopped_by_a_person = True
        tracked.may_pass_for_ours = self.is_ec2 and now() < tracked.stop_in_doubt_at + 7 * HOUR

    def switch_on(self, name):
        super().switch_on(name)
        tracked = self.tracked[self.vms[name]]
        tracked.is_stopped_by_a_person = False
        tracked.repairs.clear()  # that ends any rest

    # What fleetwatch is shown

    async def begin(self, action, machine, *, force=False):
        goes_wrong = self.failing_stops or self.failures[action] or action in self.lost_answers
        if action is Action.STOP and goes_wrong and machine.name in self.vms:
            self.tracked[self.vms[machine.name]].stop_in_doubt_at = now()
        return await super().begin(action, machine, force=force)

    def inspect(self, engine):
        bugs = [str(problem) for problem in engine.problems() if "a bug" in str(problem)]
        self.require(not bugs, "bug", bugs)

    def on_shown(self, vm, machine):
        if not self.is_disk_full:
            self.first_listed_at = min(self.first_listed_at, now())
        tracked = self.tracked[vm]
        if machine.power is not Power.RUNNING:
            tracked.other_boot_seen_at = now()
        elif machine.started_at != tracked.started_at:
            tracked.other_boot_seen_at = tracked.shown_at
        tracked.shown_at, tracked.started_at = now(), machine.started_at

    def on_probe(self, vm, report):
        tracked, guest = self.tracked[vm], vm.guest
        tracked.last_probe_failed = not report.answered
        if not report.answered:
            return
        if tracked.boot_id != guest.id:
            seen_at = max(tracked.other_boot_seen_at, tracked.answered_at)
            is_new = report.uptime < _BOOT_GRACE or now() < seen_at + _SEEN_OFF
            tracked.is_first_probe_due = is_new or not guest.takes_work
            tracked.boot_id, tracked.new_boot_faults = guest.id, ()
        if tracked.is_first_probe_due:
            tracked.new_boot_faults = guest.probed_states[-1].faults
            tracked.is_first_probe_due = self.is_disk_full or not guest.probed_states[-1].is_whole
        tracked.answered_at, tracked.silent_reboots = now(), 0
        tracked.is_unheard_since, tracked.unheard_boot_began = False, None

    def on_start_refused(self, vm):
        if not self.is_disk_full:
            self._refused_at[vm.size] = now()

    # What becomes of a machine

    def on_power_off(self, vm, actor):
        tracked = self.tracked[vm]
        if actor in (Actor.PERSON, Actor.PLATFORM):
            tracked.is_boot_owed = True
        if actor is not Actor.FLEETWATCH:
            tracked.is_held_off = False

    def on_boot(self, vm, actor):
        tracked = self.tracked[vm]
        tracked.has_blamed_itself = False
        if actor or tracked.unheard_boot_began is None:
            tracked.unheard_boot_began = now()
        if vm.kind.is_windows:  # its cloud's word is all that there is to go by
            tracked.is_held_off = False
        if actor is Actor.FLEETWATCH:  # it has just read the machine, off or in its last boot
            tracked.other_boot_seen_at = now()
        if actor is Actor.FLEETWATCH and not tracked.is_boot_owed:
            count = _count_recent(tracked.boots, 6 * HOUR)
            self.require(
                count <= _BOOTS_IN_SIX_HOURS, "calls", f"{count} boots of {vm.name} in 6 h"
            )
        tracked.is_boot_owed = False

    def on_back_at_work(self, vm):
        self.tracked[vm].is_held_off &= vm.cordoned

    # The checks

    async def before_effect(self, call, machine):
        vm = self.vms[machine.name]
        tracked, what = self.tracked[vm], f"{call} of {vm.name}"
        _, records = await self.store.load("tiles")
        stored = next((record for record in records if record.machine.id == machine.id), None)
        repair = stored and stored.repair
        order = repair and repair.need.order
        order = order.kind if order and order.kind in tracked.orders else None
        owed = stored and (stored.cordon if call is Hook.UNCORDON else stored.unready)
        is_asked_for = tracked.orders or (call is Hook.UNCORDON and tracked.approved_boots)
        follows_order = order or (is_asked_for and owed and owed.ordered)

        observes = self.keys["mode"] == "observe" and now() > self.mode_since + _IN_FLIGHT
        self.require(not observes or follows_order, "observe", f"{what} in observe mode")
        self.require(self.selects(vm), "ours", f"{what}, which is not selected")
        held_since = min(self.held_since.get(key, now()) for key in (vm.name, None))
        self.require(now() <= held_since + _IN_FLIGHT, "hold", f"{what} on hold")
        if isinstance(call, Action):
            self.require(repair and repair.step.action is call, "intent", f"{what}, not stored")
            self.require(call in vm.kind.can, "ours", f"{what}, which is {vm.kind.name}")
        if call is Hook.CORDON:
            self.require(stored and stored.cordon, "intent", f"{what}, not stored")
        if call is Hook.UNCORDON:
            self._check_uncordon(vm, what)
        if order:
            tracked.is_boot_owed = True
        else:
            count = _count_recent(tracked.calls, HOUR)
            self.require(count <= _CALLS_IN_AN_HOUR, "calls", f"{count} calls on {vm.name} in 1 h")

        if call not in _DISRUPTIVE or vm.guest is None:
            return
        if call is Hook.DRAIN and not vm.guest.answers:
            return
        # A cordon ends a job only if it is told that the fault cannot wait.
        ends_job = call is not Hook.CORDON or stored.cordon.urgency is Urgency.NOW
        if call is Hook.CORDON and vm.cordoned and not (ends_job and vm.guest.job):
            return
        has_effect = call is not Action.STOP or not self.failing_stops
        if order == "down" or (tracked.is_stopped_by_a_person and _is_down(repair)):
            tracked.is_held_off = False
            return
        if not order:
            self._check_mode(call, vm, what)
            self._check_grounds(call, vm, what, ends_job)
            if (
                isinstance(call, Action)
                and has_effect
                and repair
                and repair.need.remedy.is_repair_attempt
            ):
                self._check_budget(vm, what)
        self._check_limit(vm, what, by_order=bool(order))
        if has_effect:
            tracked.is_held_off = tracked.is_unheard_since = True
            tracked.was_taken_unfit = self._cannot_work(vm)

    def _check_uncordon(self, vm, what):
        """A fault that has come since the last probe is not held against it."""
        guest = vm.guest
        probes = guest.probed_states[-1:] if guest else []
        spoiling = [fault.name for probe in probes for fault in probe.faults if fault.fails_jobs]
        self.require(not spoiling, "cordon", f"{what}, which has {spoiling}")

    def _check_mode(self, call, vm, what):
        mode, tracked = self.keys["mode"], self.tracked[vm]
        if now() <= self.mode_since + _IN_FLIGHT:
            return
        self.require(mode != "restart", "restart", f"{what} in restart mode")
        needs_approval = mode == "ask" and not (isinstance(call, Hook) and self._cannot_wait(vm))
        boots = {tracked.boot_id, vm.guest and vm.guest.id} - {None}
        is_approved = not boots.isdisjoint(tracked.approved_boots)
        self.require(is_approved or not needs_approval, "ask", f"{what}, which nobody approved")

    def _check_grounds(self, call, vm, what, ends_job):
        guest, tracked = vm.guest, self.tracked[vm]
        if call in (Hook.CORDON, Action.REBOOT) and self._is_silent_new_boot(vm):
            tracked.silent_reboots += call is Action.REBOOT
            return
        if not guest.faults:
            doing = "at work" if guest.job else "idle" if guest.is_up else "booting"
            self.require(False, "healthy", f"{what}, which is {vm.kind.name}, healthy and {doing}")
        if self._cannot_wait(vm):
            return
        faults = ", ".join(fault.name for fault in guest.faults) or "no fault"
        if ends_job and guest.job and not (_was_idle(guest) or _was_hardly_used(guest)):
            ran = (now() - guest.job.began) / MINUTE
            self.require(False, "job", f"{what} ends a job of {ran:.1f} min, for {faults}")
        since = now() - self._refused_at.get(vm.size, -math.inf)
        if call is Action.STOP and guest.faults and not _is_held_open(guest):
            self.require(
                not _IN_FLIGHT < since < _CAPACITY_PAUSE,
                "capacity",
                f"{what} for {faults}, {since:.0f} s after a start failed",
            )

    def _is_silent_new_boot(self, vm):
        guest, tracked = vm.guest, self.tracked[vm]
        grace = _METAL_GRACE if vm.size.is_metal else _BOOT_GRACE
        peers = (self.tracked[peer] for peer in self.ours if peer is not vm)
        return (
            tracked.last_probe_failed
            and tracked.boot_id != guest.id
            and (vm.boots > 1 or guest.began > self.began - HOUR)
            and now() >= (tracked.unheard_boot_began or guest.began) + grace - _FRESH
            and not (vm.kind.is_windows or vm.machine.initializing)
            and tracked.silent_reboots == 0
            and any(now() < peer.answered_at + _SEEN_OFF for peer in peers)
        )

    def _cannot_wait(self, vm):
        """Whether it cannot work, spoils work or has none to lose, or is bound to seem so."""
        guest, tracked = vm.guest, self.tracked[vm]
        if not guest.is_sound or (tracked.boot_id == guest.id and tracked.new_boot_faults):
            return True
        if guest.faults and (tracked.has_blamed_itself or self._is_sole_reader(vm)):
            return True
        if simulated_guest.FAILED_HOST in guest.faults:
            return tracked.last_probe_failed
        # A line from before our first probe can wait only on a card that is in use.
        first_probe = next((probe for probe in guest.probed_states if probe.is_whole), None)
        has_old_line = simulated_guest.OLD_XID in guest.faults
        return has_old_line and first_probe is not None and first_probe.job is None

    def _is_sole_reader(self, vm):
        """Whether it has a line in a shared log that no peer could show to be shared."""
        readers = [
            reader
            for reader in self.ours
            if reader.guest and reader.guest.answers and reader.guest.has_shared_line
        ]
        return readers == [vm] and "logs" in self.keys

    def _check_limit(self, vm, what, by_order):
        tracked = self.tracked[vm]
        follows_up = tracked.is_unheard_since and not by_order
        if tracked.is_held_off or follows_up or self._cannot_work(vm):
            return
        others = [other.name for other in self.ours if self._counts_against(vm, other, by_order)]
        self.require(len(others) < self.limit, "limit", f"{what} while we hold off {others}")

    def _counts_against(self, vm, other, by_order):
        tracked = self.tracked[other]
        if not tracked.is_held_off or self._cannot_work(other):
            return False
        if "down" in tracked.orders and other.guest is None:
            return False
        if (vm.drained or vm.cordoned) and other.guest and other.guest.is_up:
            return False  # two that are drained already must not wait for each other
        # A fault that can wait gives way even to the repair of a machine that could not work.
        is_pressing = by_order or self.tracked[vm].last_probe_failed or _is_held_open(vm.guest)
        return not (is_pressing and tracked.was_taken_unfit)

    def _cannot_work(self, vm):
        """By its own fault. One that we have switched off, or that boots again, is off by ours."""
        guest = vm.guest
        if guest is None or now() < guest.up_at:
            return False
        is_unreached = not guest.takes_work and not guest.probed_states and not guest.answers
        return is_unreached or self._cannot_wait(vm)

    def _check_budget(self, vm, what):
        """Past three in six hours, a repair must follow an hour's rest."""
        tracked = self.tracked[vm]
        last = tracked.repairs[-1] if tracked.repairs else -math.inf
        count = _count_recent(tracked.repairs, 6 * HOUR - 30 * MINUTE)
        is_rested = count <= 3 or now() >= last + HOUR
        self.require(is_rested or tracked.orders, "calls", f"{what} is repair {count} in 6 h")


def _is_down(repair):
    return repair is not None and repair.need.remedy == "down"


def _count_recent(times, window):
    """Add the present to a list of times, and drop those that are older than the window."""
    times[:] = [*(at for at in times if at > now() - window), now()]
    return len(times)


def _was_idle(guest):
    probes = guest.probed_states[-2:]
    is_fresh = len(probes) == 2 and now() <= probes[-1].at + _FRESH
    return is_fresh and not any(probe.job for probe in probes)


def _is_held_open(guest):
    """By a process that computes nothing, which is how a card that fails its jobs looks."""
    return _was_hardly_used(guest) and not _was_idle(guest)


def _was_hardly_used(guest):
    """Whether, with old counts, the probes up to now show ten minutes at under 5%, or nothing."""
    if not any(fault in _OLD_COUNTS for fault in guest.faults):
        return False
    uses = []
    for probe in reversed(guest.probed_states):
        uses += [] if probe.use is None else [probe.use]
        if now() - probe.at >= _LOW_USE_FOR - _FRESH and (not uses or mean(uses) < _LOW_USE):
            return True
    return False
