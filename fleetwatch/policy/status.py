"""The status that a person sees for a machine or a fleet, and whether waiting will change it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.approvals import ApprovalRequest
from fleetwatch.model.cordons import Cordon, CordonStage
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.jobs import JobOrder, JobRecord, MemberStage
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import BlockCode, CallState, Need, Remedy, Repair, RepairStep
from fleetwatch.model.wording import remedy_word
from fleetwatch.policy import approvals, cordons, guards, listings, on_idle, plan, retries, slurm
from fleetwatch.policy.disruption_budget import awaits_capacity
from fleetwatch.policy.evictions import STILL_BILLED
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.spot_requests import untagged_problem
from fleetwatch.util.text import duration, plain

_STUCK_AFTER = 30 * 60  # of starting or stopping
_LONGEST_REQUEST = 580  # so that a notification never cuts off the command at its end
_SHORTEST_SEEN = 80
_QUEUED = (BlockCode.LIMIT, BlockCode.HANDOVER)
_VERBS = {Remedy.DOWN: "stop", Remedy.RESUME: "start"}
_STEP_NOTES: dict[str, str] = {
    RepairStep.DRAIN: "draining",
    RepairStep.STOP: "stopping",
    RepairStep.START: "starting",
    RepairStep.REBOOT: "rebooting",
    RepairStep.REDEPLOY: "redeploying",
    Remedy.MOVE: "moving",
    RepairStep.REPLACE: "being replaced",
    RepairStep.VERIFY: "waiting for the new boot to be probed",
}


# A machine's status


@dataclass(frozen=True, slots=True)
class MachineStatus:
    """What is going on with a machine, and whether a person should look at it."""

    record: MachineRecord
    needs_attention: bool
    note: str
    request: ApprovalRequest | None = None  # set if its repair waits for approval

    @property
    def findings(self) -> tuple[Finding, ...]:
        if self.record.machine.power is Power.HALTED:
            return (Finding("cloud.still_billed", Verdict.WARN, STILL_BILLED),)
        return self.record.findings or ()


def machine_status(record: MachineRecord, situation: Situation) -> MachineStatus:
    machine, order, fleet, now = record.machine, record.order, situation.fleet, situation.now
    if record.repair:
        return MachineStatus(record, True, _repair_note(record, record.repair))
    if machine.power is Power.GONE:
        stop = machine.stop
        is_lost = stop.cause is not StopCause.REQUESTED if stop else machine.spot
        is_routine = fleet.by_api_alone or fleet.fills_vacancies
        note = stop.detail if stop else "the cloud no longer has it"
        return MachineStatus(record, is_lost and not is_routine, note)
    need = (
        plan.need_for_order(order, record, fleet) if order else plan.find_need(record, fleet, now)
    )
    if need and (request := approvals.request(record, need, fleet)):
        return MachineStatus(record, True, _request_note(record, request), request)
    if need:
        # A start that the owner has put off needs no attention, unless it is an owed start.
        is_put_off = _block_code(record) in (BlockCode.HOLD, BlockCode.RESTART_IF)
        chosen = need.remedy is Remedy.START and is_put_off
        return MachineStatus(record, not chosen, _need_note(record, need))
    if overlap := guards.check_overlap(situation.overlapping_fleets):
        return MachineStatus(record, True, overlap.reason)
    needs_attention, note = _condition(record, situation)
    if hold := guards.check_hold(record, situation):
        note = f"{note}; {hold.reason}" if note else hold.reason
    return MachineStatus(record, needs_attention, note)


def abandoned_status(record: MachineRecord) -> MachineStatus:
    """For a machine that we left off or drained, in a fleet that is no longer in the config."""
    if record.is_stopped_for_idleness:
        gone = f"stopped for idleness, but fleet {record.fleet} is no longer in the config"
        return MachineStatus(record, True, f"{gone}; put it back, and run `up` or `down` on it")
    owed = "stopped by fleetwatch and owed a start"
    if not record.owed_start and record.cordon:
        owed = "cordoned by fleetwatch and owed an uncordon"
    elif not record.owed_start and record.machine.power is Power.RUNNING:
        owed = "drained by fleetwatch and not returned to work"
    note = f"{owed}, but fleet {record.fleet} is no longer in the config; put it back for one sweep"
    return MachineStatus(record, True, note)


def _condition(record: MachineRecord, situation: Situation) -> tuple[bool, str]:
    """For a machine that needs no remedy: whether it needs attention, and its note."""
    power, outage, unready = record.machine.power, record.outage, record.unready
    if unready and record.is_fit and not record.faces_eviction:
        if unready.failure:
            return True, f"not ready for work: its ready hook {unready.failure}"
        if not situation.fleet.ready and unready.drained:
            return True, "drained, with no ready hook; resume it, then run `fleetwatch up` on it"
        if unready.drained:
            return True, "drained, and waiting for its ready hook"
    if record.cordon and cordons.is_ready_to_return(record):
        return True, _uncordon_note(record.cordon, situation)
    if (of_node := slurm.node_condition(record, situation.fleet)) and record.is_fit:
        warnings = [finding.message for finding in record.findings or ()]
        return of_node[0], "; ".join([of_node[1], *warnings[:1]])
    if record.is_idle:
        needs_attention, note = on_idle.status_of_idle(record, situation)
        return needs_attention, f"{record.findings[0].message}; {note}" if record.findings else note
    if record.verdict:
        if record.findings is None:
            return True, "not probed yet"
        seen = record.findings[0].message if record.findings else ""
        return not record.is_fit, seen + _cordon_clause(record)
    if power is Power.UNKNOWN:
        return True, "the cloud gives no power state"
    if (
        power in (Power.STARTING, Power.STOPPING)
        and situation.now > record.power_since + _STUCK_AFTER
    ):
        return True, f"it has been {power} for {duration(situation.now - record.power_since)}"
    if record.is_stopped_for_idleness:
        return on_idle.status_of_stopped(record, situation.fleet)
    if record.down:
        because = record.down_because
        return False, f"stopped because {because}" if because else "kept off by `fleetwatch down`"
    if power is Power.HALTED:
        return False, STILL_BILLED
    if outage and power is not Power.STARTING:
        why = outage.stop.detail if outage.stop else "the cloud has not said why it is off"
        owner = record.machine.owner
        return False, f"{why}; left to {owner}" if owner else f"{why}; left off"
    return False, ""


def _uncordon_note(cordon: Cordon, situation: Situation) -> str:
    if not situation.fleet.has_uncordon:
        return "cordoned, with no uncordon hook; undo that, then run `fleetwatch up` on it"
    if cordon.stage is CordonStage.LIFTING and cordon.failure:
        return f"still cordoned: its uncordon hook {cordon.failure}"
    if guards.check_observe_mode(situation, cordon.ordered):
        return "cordoned, and observe mode leaves it so; `fleetwatch up` on it runs its uncordon"
    return "cordoned, and waiting for its uncordon hook"


def _need_note(record: MachineRecord, need: Need) -> str:
    verb = _VERBS.get(need.remedy, remedy_word(need.remedy, record.machine.cloud))
    seen = need.reason + _cordon_clause(record)
    if record.block is None:
        return f"{seen}; yet to {verb} it"
    if record.block.code is BlockCode.BUSY:
        return f"{seen}; will {verb} it once it is idle: {record.block.reason}"
    will = "would" if record.block.code is BlockCode.OBSERVE else "will not"
    return f"{seen}; {will} {verb} it: {record.block.reason}"


def _request_note(record: MachineRecord, request: ApprovalRequest) -> str:
    remedy = remedy_word(request.remedy, record.machine.cloud)
    when = " once it is idle" if _block_code(record) is BlockCode.BUSY else ""
    choice = (
        f"{_cordon_clause(record)}; a {remedy} would lose {request.would_lose}; "
        f"to allow it{when}, run `{request.command}`"
    )
    return plain(request.seen, max(_LONGEST_REQUEST - len(choice), _SHORTEST_SEEN)) + choice


def _cordon_clause(record: MachineRecord) -> str:
    """Only a good probe lifts a cordon, so a person must know of one that may last."""
    is_kept_from_work = record.cordon and record.verdict and not record.is_fit
    return "; fleetwatch has cordoned it" if is_kept_from_work else ""


def _repair_note(record: MachineRecord, repair: Repair) -> str:
    step = remedy_word(repair.step, record.machine.cloud)
    state = doing = _STEP_NOTES[step]
    if repair.step is RepairStep.START:
        if record.machine.power is Power.RUNNING:
            return "running again; not probed yet"  # an earlier try's failure no longer matters
        if record.machine.power is Power.STARTING and repair.call is not CallState.NONE:
            return doing
        state = "stopped by fleetwatch and owed a start" if repair.owes_start else "off"
        if record.machine.power is Power.STARTING:
            state = doing
    if record.block:
        return f"{state}; on pause: {record.block.reason}"
    if awaits_capacity(record):
        return f"{state}; waiting for capacity"
    if repair.failure:
        return f"{state}; the {step} failed: {repair.failure.message}"
    return doing


def _block_code(record: MachineRecord) -> BlockCode | None:
    return record.block.code if record.block else None


# A fleet's problems


class ProblemCode(StrEnum):
    """The values are public (docs/status.md)."""

    STALE = "stale"
    UNREACHABLE = "unreachable"
    EMPTY = "empty"
    SILENT = "silent"
    STORM = "storm"
    JOB_FAILING = "job_failing"
    QUEUE = "queue"
    SLURM = "slurm"
    VACANCY = "vacancy"
    UNTAGGED = "untagged"
    COMMAND = "command"  # a `move` or `reboot` command was cut short
    DAEMON = "daemon"  # any other problem in the process that acts on the fleet


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with a fleet as a whole."""

    fleet: str | None  # None: the problem belongs to no fleet in the config
    message: str
    exit_code: ExitCode = ExitCode.ATTENTION
    code: ProblemCode = ProblemCode.DAEMON
    urgent: bool = False  # no event reports it, so even a quiet sweep must
    finding: str = ""  # for a storm: the code that its machines share

    def __str__(self) -> str:
        return f"fleet {self.fleet}: {self.message}" if self.fleet else self.message


def fleet_problems(fleet: Fleet, state: FleetRecord) -> Iterator[Problem]:
    """Problems found by the fleet's listings, probes and queue, for status, sweeps and alerts."""
    name = fleet.name
    if state.size == 0 and not fleet.by_api_alone:
        yield Problem(name, listings.NO_MACHINE_MATCHES, code=ProblemCode.EMPTY)
    if state.silent:
        message = "most of its running machines do not answer SSH, so none is rebooted for silence"
        yield Problem(name, message, code=ProblemCode.SILENT)
    for finding, storm in state.storms.items():
        are = "are" if fleet.mode.may_repair else "would be"
        message = f"a storm of {finding}: its machines {are} repaired {storm.batch} at a time"
        yield Problem(name, message, code=ProblemCode.STORM, finding=finding)
    if fleet.slurm and state.slurm_problem:
        yield Problem(name, f"Slurm cannot be read: {state.slurm_problem}", code=ProblemCode.SLURM)
    if untagged := untagged_problem(state.spot_requests):
        yield Problem(name, untagged, code=ProblemCode.UNTAGGED)
    if fleet.queue is None:
        return  # a queue that has left the config is never read again, so nothing would clear these
    if state.work.all_failing:
        message = "many of its workers fail in the same way, so suspect the job"
        yield Problem(name, message, ExitCode.OK, ProblemCode.JOB_FAILING)
    if state.work.problem:
        message = f"its queue cannot be read: {state.work.problem}"
        yield Problem(name, message, code=ProblemCode.QUEUE)


def alarm_problem(fleet: str, alarm: Alarm) -> Problem:
    code = ProblemCode.COMMAND if alarm.cause is AlarmCause.COMMAND else ProblemCode.DAEMON
    return Problem(fleet, alarm.message, alarm.exit_code, code, urgent=alarm.stops_work)


# Whether to wait for a repair, or for a person's order


def is_under_way(record: MachineRecord) -> bool:
    """Whether waiting a little will change things, as opposed to waiting for capacity or people."""
    repair = record.repair
    if repair is None:
        if _block_code(record) is BlockCode.REFUSED and record.refusal:
            return retries.may_pass_soon(record.refusal.failure, record.refusal.times)
        if record.machine.power in (Power.STARTING, Power.STOPPING):
            return record.order is not None
        if record.machine.power in plan.OFF:
            return record.outage is None  # the next listing will open its outage
        return record.verdict is not None and record.booting_since is not None
    if record.block:
        return record.block.code is BlockCode.CLOUD and repair.owes_start
    if repair.failure is None or repair.call is not CallState.NONE or not repair.retry_at:
        return True
    return retries.may_pass_soon(repair.failure, repair.tries)


def awaits_smi(record: MachineRecord) -> bool:
    """Whether a slow nvidia-smi is still running in the background."""
    is_slow = any("running_s" in finding.evidence for finding in record.findings or ())
    return is_slow and not record.has("smi.hung")


def is_order_in_progress(record: MachineRecord) -> bool:
    """The machine is being worked on, waits its turn, or is about to run `ready` or `uncordon`."""
    if is_under_way(record):
        return True
    if record.order or (record.approval and record.faults):
        return record.repair is None and (record.block is None or record.block.code in _QUEUED)
    if (cordon := record.cordon) and cordon.ordered and cordons.is_ready_to_return(record):
        return cordon.stage is not CordonStage.LIFTING or not (cordon.failure and cordon.retry_at)
    unready = record.unready
    return record.is_fit and unready is not None and unready.ordered and not unready.retry_at


def is_blocked_by_cloud(record: MachineRecord) -> bool:
    return record.block is not None and record.block.code is BlockCode.CLOUD


def job_has_taken(job: JobRecord, order: JobOrder) -> bool:
    """Whether the job's record holds this order, or a later one."""
    return job.order is not None and job.order.at >= order.at


def job_has_obeyed(job: JobRecord, order: JobOrder) -> bool:
    if not job_has_taken(job, order):
        return False
    if order.kind == "stop":
        return not (job.may_be_running or (job.block and job.block.code is BlockCode.UNSEARCHED))
    members = job.generation.members if job.generation else ()
    return not job.ordered and not any(member.stage is MemberStage.LAUNCHING for member in members)


def job_has_settled(job: JobRecord, order: JobOrder) -> bool:
    """Whether an order that the job took is now obeyed, replaced by another, or stuck."""
    is_hindered = job.concern or (job.block and job.block.code is not BlockCode.UNCONFIRMED)
    is_stuck = bool(is_hindered) and not _is_launching_or_stopping(job)
    return job_has_obeyed(job, order) or job.order != order or is_stuck


def job_is_out_of_reach(job: JobRecord, fleet: str, records: Sequence[MachineRecord]) -> bool:
    """Whether the job runs under a fleet that has left the config, on no machine of `fleet`."""
    members = job.generation.members if job.generation and job.is_live else ()
    ours = {record.machine.id for record in records if not record.departed}
    runs_on_ours = any(member.machine_id in ours for member in members)
    return job.fleet != fleet and bool(members) and not runs_on_ours


def _is_launching_or_stopping(job: JobRecord) -> bool:
    """Whether a launch or a stop is on its way to a member that answers, and is not held back."""
    is_held_back = job.block and job.block.code is not BlockCode.UNSEARCHED
    generations = [] if is_held_back else filter(None, [job.generation, *job.strays])
    return any(
        member.stage in (MemberStage.LAUNCHING, MemberStage.STOPPING)
        and member.silent_since is None
        for generation in generations
        for member in generation.members
    )
