"""The conditions of `repair.TRANSITIONS`: what the cloud and the guest show of a repair's step."""

from dataclasses import dataclass

from fleetwatch.config.settings import Lags
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.idleness import IDLE
from fleetwatch.model.machine import Power, StopCause, StopRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import STEPS, Block, CallState, Remedy, Repair, RepairStep
from fleetwatch.policy import evidence, fabric, guards, on_idle, plan
from fleetwatch.policy.findings import spoils_work
from fleetwatch.policy.retries import RETRY_LIMITS
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

STOP_TIMEOUT = 10 * 60  # then it is forced
_CALL_TIMEOUT = 30 * 60

_SHOWS_WITHIN = 20  # how long a call may take to show in the power state
_GROUNDS_LAST = 60  # how long a repair goes on after a drain, which may itself hide the fault
_WORKER_ENDS_WITHIN = 10 * 60
_MOST_CLOCK_SKEW = 30 * 60  # more than our clock and the cloud's should ever differ
_SLOW_SMI = 6 * 60  # by then nvidia-smi has finished, or counts as hung


@dataclass(frozen=True, slots=True)
class CallAnswer:
    """The cloud's answer to a call, or to a poll of it."""

    token: str | None = None
    failure: CloudFailure | None = None
    jitter: float = 0  # a random number from 0 to 1


@dataclass(frozen=True, slots=True)
class RepairFacts:
    """A repair at one moment. Public methods are conditions; properties fill in log sentences."""

    record: MachineRecord
    repair: Repair
    situation: Situation
    answer: CallAnswer

    # Before the first call, a repair can be given up with nothing left half done.

    def is_overruled(self) -> bool:
        """A person has given another order. Only `down` overrules a start that we owe."""
        order, repair = self.record.order, self.repair
        if order is None or order == repair.need.order:
            return False
        between_calls = repair.call is CallState.NONE or repair.step is RepairStep.VERIFY
        return between_calls and (order.kind is OrderKind.DOWN or not repair.owes_start)

    def is_untouched(self) -> bool:
        """No call of this repair can have reached the cloud yet."""
        return not self.repair.has_touched

    def is_touched(self) -> bool:
        return self.repair.has_touched

    def is_ordered(self) -> bool:
        return self.repair.need.order is not None

    def is_automatic(self) -> bool:
        return self.repair.need.order is None

    def runs_fleetwatch(self) -> bool:
        """Another process began the repair, and this one runs on the machine."""
        return bool(self.own_machine)

    def mode_forbids_it(self) -> bool:
        """The mode has since been lowered to restart or ask. Observe mode only pauses a repair."""
        return self.situation.fleet.mode.acts and bool(self.mode_block)

    def is_wanted_on(self) -> bool:
        """The repair was to restore a person's stop, but the machine has since been ordered up."""
        return self.repair.need.code == plan.UNDONE_STOP and not self.record.undone_stop

    def drill_has_lapsed(self) -> bool:
        order = self.repair.need.order
        return bool(order and order.drill and self.now > order.drill.begin_by)

    def is_idle_stop_unwanted(self) -> bool:
        return self.repair.need.is_idle_stop and not self.has_grounds()

    def has_no_order(self) -> bool:
        return self.record.order is None

    def has_rebooted(self) -> bool:
        return self.repair.boot_id not in (None, self.record.boot_id)

    def has_worse_fault(self) -> bool:
        return self.worse_fault is not None

    def has_work_again(self) -> bool:
        """The repair waited for the machine to be idle, and it no longer is."""
        need = self.repair.need
        # The first releases stored no urgency with a repair.
        is_mild = (need.urgency or self.record.urgency) is Urgency.IDLE
        wait = self.record.idle_wait
        return is_mild and need.remedy.is_limited and wait is not None and wait.due_since is None

    def has_grounds(self) -> bool:
        """There is still a reason for the repair."""
        record, repair = self.record, self.repair
        if repair.need.is_idle_stop:
            may_stop = self.situation.fleet.mode.repairs_unasked
            return may_stop and on_idle.is_stop_wanted(record, self.situation)
        just_drained = not repair.has_touched and self.now < repair.step_began + _GROUNDS_LAST
        # A drain may hide a fault. But a code that still shows as a warning is no longer a fault.
        may_be_hidden = just_drained and not record.has(repair.need.code)
        return bool(repair.need.order or record.faults or record.undone_stop or may_be_hidden)

    def fault_is_gone(self) -> bool:
        return self.repair.call is not CallState.ACCEPTED and not self.has_grounds()

    def has_no_drain(self) -> bool:
        return not self.situation.fleet.drain

    def worker_has_ended(self) -> bool:
        """A `member` job's worker has ended, or has had its time to. True if there is none."""
        wait, repair = self.record.idle_wait, self.repair
        is_mild = repair.need.urgency is Urgency.IDLE and not repair.has_touched
        is_ending = is_mild and wait is not None and wait.has_worker
        return not is_ending or self.now > repair.began + _WORKER_ENDS_WITHIN

    # A call.

    def may_retry(self) -> bool:
        return self.now >= self.repair.retry_at

    def is_out_of_tries(self) -> bool:
        return self.repair.tries >= RETRY_LIMITS[self.repair.step].tries

    def was_overdue(self) -> bool:
        return self.repair.is_overdue

    def is_uncertain(self) -> bool:
        return self.answer.failure is not None and self.answer.failure.kind is ErrorKind.UNCERTAIN

    def was_rate_limited(self) -> bool:
        return self.answer.failure is not None and self.answer.failure.is_own_rate_limit

    def must_go_on(self) -> bool:
        """A start is never given up, and an earlier try at another call may have arrived."""
        return self.repair.step is RepairStep.START or self.repair.tries > 1

    def has_finished(self) -> bool:
        """The cloud is not, or no longer, carrying out a call."""
        return self.repair.token is None

    def step_is_overdue(self) -> bool:
        return self.now > self.repair.step_began + _CALL_TIMEOUT

    def call_is_overdue(self) -> bool:
        return self.now > self.repair.called_at + self.call_timeout

    def had_no_effect(self) -> bool:
        is_late = self.now > self.repair.called_at + _SHOWS_WITHIN
        return self.has_finished() and is_late and not self.awaits_eviction()

    def is_past_waiting(self) -> bool:
        return self.has_finished() or self.call_is_overdue()

    # A stop.

    def awaits_eviction(self) -> bool:
        """A drill's eviction shows nothing for minutes, and there is no operation to poll."""
        return is_stop_an_eviction(self.record)

    def was_started_by_another(self) -> bool:
        """Someone else has started the machine, so another stop would end a new boot."""
        return self.has_finished() and self.record.has_new_boot and self.repair.boot_id is not None

    def stop_is_needless(self) -> bool:
        """The stop has taken too long, or the reason for it has gone."""
        record = self.record
        has_cause = self.repair.need.order or record.undone_stop or not record.is_fit
        has_cause = has_cause or (self.repair.need.is_idle_stop and self.has_grounds())
        return self.step_is_overdue() or not (has_cause and self.is_selected())

    def is_to_start_again(self) -> bool:
        return self.repair.need.remedy is not Remedy.DOWN or self.repair.need.is_idle_stop

    def is_fit(self) -> bool:
        return self.record.is_fit

    # A start.

    def is_owed(self) -> bool:
        return self.repair.owes_start or self.is_ordered()

    def is_not_owed(self) -> bool:
        return not self.is_owed()

    def cloud_shows_new_start(self) -> bool:
        """The cloud's start time has advanced, so a start that got no answer did arrive."""
        was, latest = self.repair.started_at, self.record.machine.started_at
        return bool(was and latest and latest > was + 1)

    def a_person_stopped_it(self) -> bool:
        return self.stop is not None and is_stop_by_person(self.stop, self.repair)

    def is_selected(self) -> bool:
        return self.situation.fleet.selects(self.record.machine)

    def is_deselected(self) -> bool:
        return not self.is_selected()

    def is_to_stay_off(self) -> bool:
        """The fleet's `restart` setting does not want it started."""
        if self.repair.need.code == IDLE:
            return not on_idle.is_start_wanted(self.record, self.situation)
        return plan.need_to_restart(self.record, self.situation.fleet) is None

    def halted_itself(self) -> bool:
        by_guest = self.stop is not None and self.stop.actor is Actor.GUEST
        return by_guest or self.record.machine.power is Power.HALTED

    def keeps_going_off(self) -> bool:
        """The machine has used up its starts. A parked machine gets only one."""
        starts = self.repair.restarts + max(self.repair.tries, 1)
        return starts >= (1 if self.record.parking else RETRY_LIMITS[RepairStep.VERIFY].tries)

    # The new boot.

    def is_off_for_sure(self) -> bool:
        """Just after a start, a reading of `halted` may be stale."""
        is_settled = self.now > self.repair.step_began + self.situation.fleet.lags.stale_reads
        return self.record.machine.power is Power.STOPPED or is_settled

    def start_was_undone(self) -> bool:
        """A start can show as running and then fail. Assume so, unless someone stopped it."""
        starts = RepairStep.START in STEPS[self.repair.need.remedy]
        return starts and (self._nobody_stopped_it() or self.repair.call is not CallState.ACCEPTED)

    def redeploy_left_it_off(self) -> bool:
        return self.repair.need.remedy is Remedy.REDEPLOY and self._nobody_stopped_it()

    def was_stopped_by_another(self) -> bool:
        """Someone else stopped it. Early on, a requested stop may be a stale read of our own."""
        is_requested = self.stop is not None and self.stop.cause is StopCause.REQUESTED
        stale_until = self.repair.step_began + self.situation.fleet.lags.stale_reads
        return not is_requested or self.now >= stale_until

    def has_new_boot(self) -> bool:
        machine = self.record.machine  # one that is never probed shows no boot id
        return self.record.has_new_boot or (machine.is_windows and not machine.initializing)

    def is_faulty(self) -> bool:
        return bool(self.record.faults)

    def boot_is_overdue(self) -> bool:
        return self.situation.fresh and self.now > self.repair.step_began + self._boot_timeout()

    @property
    def now(self) -> float:
        return self.situation.now

    @property
    def stop(self) -> StopRecord | None:
        return self.record.outage.stop if self.record.outage else None

    @property
    def call_timeout(self) -> float:
        if self.repair.step in (
            RepairStep.REBOOT,
            RepairStep.REDEPLOY,
        ):  # which may be the user's command
            return max(_CALL_TIMEOUT, self.situation.fleet.command_timeout + _SHOWS_WITHIN)
        return STOP_TIMEOUT if self.repair.step is RepairStep.STOP else _CALL_TIMEOUT

    @property
    def own_machine(self) -> str:
        block = guards.check_own_machine(self.repair.step.action, self.situation)
        return block.reason if block else ""

    @property
    def mode_block(self) -> Block | None:
        return guards.check_mode(self.record, self.repair.need, self.situation)

    @property
    def worse_fault(self) -> Finding | None:
        """A fault more urgent than the one under repair, or one that its reboot cannot fix."""
        repair, need = self.repair, self.repair.need
        for fault in (fault for fault in self.record.faults if fault.urgency is Urgency.NOW):
            spoils_now = spoils_work(fault) and not repair.spoiled_work
            needs_move = fault.verdict is Verdict.MOVE and fault.code not in repair.codes
            if need.urgency is Urgency.IDLE or spoils_now:
                return fault
            if needs_move and need.remedy is Remedy.REBOOT:
                return fault
        return None

    @property
    def why_off(self) -> str:
        if self.repair.need.code == IDLE:
            return "it is no longer needed for work"
        restart = self.situation.fleet.restart
        return self.stop.detail if self.stop else f'restart = "{restart}" leaves it off'

    @property
    def owner(self) -> str:
        return self.record.machine.owner or "the cloud"

    @property
    def took(self) -> str:
        return duration(self.now - self.repair.began)

    @property
    def unverified(self) -> str:
        is_unjudged = self.has_new_boot() and self.record.verdict is Verdict.UNKNOWN
        within = duration(self._boot_timeout())
        return f"no new boot could be {'judged' if is_unjudged else 'probed'} within {within}"

    def _nobody_stopped_it(self) -> bool:
        return self.stop is None or self.stop.cause is StopCause.PLATFORM or self.halted_itself()

    def _boot_timeout(self) -> float:
        record, fleet = self.record, self.situation.fleet
        timeout = evidence.allowed_boot_time(record, fleet)
        if RepairStep.START not in STEPS[self.repair.need.remedy]:
            timeout += fleet.restart_delay
        if record.has("gpu.fabric_starting"):
            timeout += fabric.COMES_UP_WITHIN
        if record.has("probe.check_pending"):
            timeout += sum(check.timeout for check in fleet.check)
        return timeout + _SLOW_SMI if record.has("smi.timeout") else timeout


def late_stop_window(lags: Lags) -> float:
    """How long a stop that got no answer may take to show."""
    return lags.late_request + STOP_TIMEOUT


def is_stop_forced(record: MachineRecord) -> bool:
    repair = record.repair
    return repair is not None and repair.step is RepairStep.STOP and repair.is_overdue


def is_stop_an_eviction(record: MachineRecord) -> bool:
    """Whether a drill stops the machine by an eviction. One left halted gets a plain stop."""
    repair = record.repair
    if repair is None or repair.step is not RepairStep.STOP:
        return False
    drill = repair.need.order.drill if repair.need.order else None
    return bool(drill and drill.evicts) and record.machine.power is Power.RUNNING


def is_stop_by_person(stop: StopRecord, repair: Repair) -> bool:
    """Whether a person stopped the machine after this repair of it began."""
    if stop.cause is not StopCause.REQUESTED or not stop.logged_at or stop.actor is Actor.GUEST:
        return False
    if stop.actor in (Actor.PERSON, Actor.FLEETWATCH):
        return stop.actor is Actor.PERSON and stop.logged_at > repair.began
    # Our own stop is in the audit log too. With no caller named, only a much later stop counts.
    return stop.logged_at > repair.step_began + _MOST_CLOCK_SKEW
