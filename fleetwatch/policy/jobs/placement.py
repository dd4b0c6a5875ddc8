"""Choose a job's machines, and begin a generation."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.events import Event
from fleetwatch.model.health import Verdict
from fleetwatch.model.hostfile import HostfileEntry, HostfileFormat, host_of, in_order
from fleetwatch.model.jobs import (
    FoundLaunch,
    Generation,
    JobEvent,
    JobPhase,
    JobRecord,
    Member,
    UnsearchedMachine,
)
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy import guards, readiness
from fleetwatch.policy.jobs import members
from fleetwatch.policy.jobs.situation import FINAL_PHASES, JobUpdate
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import and_more, duration, plain, plural

# PART jobs.unsearched
# Machines that could not be searched. A store may be out of date, so each may run a copy.

_WAIT = 300  # unless there is a sign that the store is out of date: then there is no limit
_SEARCH_TAKES = 0.25
_HINT = "`fleetwatch job {} {} --assume-dead` says that it does not"


def note_silent(draft: JobUpdate, *, is_outdated: bool = False) -> None:
    """`is_outdated`: a launch was found that the store did not know."""
    search, before = draft.scene.search, draft.job.unsearched
    silent = {key: UnsearchedMachine(draft.now + _WAIT) for key in search.silent}
    noted = silent | {key: before[key] for key in before if key in silent or key in search.pending}
    if is_outdated:
        noted |= {key: replace(it, until=None) for key, it in noted.items() if it.until != 0}
    draft.set(unsearched=noted)


def waive(draft: JobUpdate) -> None:
    noted = draft.job.unsearched
    draft.set(unsearched={key: replace(it, until=0) for key, it in noted.items()})


def apply_order(draft: JobUpdate, *, stops: bool) -> None:
    noted = draft.job.unsearched.items()
    draft.set(unsearched={key: replace(it, owes_stop=stops and it.until != 0) for key, it in noted})


def waive_if_accounted_for(draft: JobUpdate) -> None:
    """End the wait if what we have seen running leaves no room for a later launch."""
    generation = draft.job.generation
    if generation is None or not draft.job.unsearched:
        return
    if generation.restart == "all":
        is_whole = not any(member.is_missing for member in draft.members)
        is_latest = is_whole and any(map(draft.has_seen_running, draft.generation.runners))
    else:
        is_full = len(draft.members) >= (generation.size or len(draft.members) + 1)
        is_latest = is_full and not _has_rank_in_doubt(draft)
    if is_latest:
        waive(draft)


def awaited(draft: JobUpdate) -> list[str]:
    return [
        key
        for key, noted in draft.job.unsearched.items()
        if noted.until is None or draft.now < noted.until
    ]


def holds_back_launch(draft: JobUpdate, *, adds_rank: bool) -> bool:
    if draft.scene.search.pending:
        return not draft.is_due(draft.now + _SEARCH_TAKES)
    # A member's machine runs no other launch of the job, and its silence is told as a member's.
    own = {member.machine_id for member in draft.members if member.is_live}
    keys = [key for key in awaited(draft) if key not in own]
    if not keys or (draft.job.is_live and not (adds_rank or _has_vacancy_in_doubt(draft))):
        return False
    report_wait(draft, keys, "start")
    return True


def report_unconfirmed_stop(draft: JobUpdate) -> None:
    """A stop is not done while a machine may run a launch that the store never had."""
    job = draft.job
    keys = [
        key
        for key in awaited(draft)
        if job.unsearched[key].owes_stop and (not job.generation or not job.unsearched[key].until)
    ]
    if keys and job.phase is JobPhase.STOPPED:
        report_wait(draft, keys, "stop")


def report_wait(draft: JobUpdate, keys: list[str], order: str) -> None:
    records = draft.scene.records
    names = sorted(records[key].machine.name for key in keys if key in records)
    more = and_more(len(names) - 3)
    reason = f"no answer from {plain(', '.join(names[:3]))}{more}, where it may be running"
    cure = _HINT.format(order, draft.job.name)
    ends = [draft.job.unsearched[key].until for key in keys]
    if None in ends:
        block = Block(BlockCode.UNSEARCHED, f"{reason}, as the state was out of date; {cure}")
        draft.worry(block)
    else:
        draft.is_due(max(filter(None, ends)))
        block = Block(
            BlockCode.UNSEARCHED, f"{reason}; the wait is {duration(_WAIT)} at most; {cure}"
        )
    draft.wait(block)


def _has_rank_in_doubt(draft: JobUpdate) -> bool:
    return not all(member.is_finished or draft.has_seen_running(member) for member in draft.members)


def _has_vacancy_in_doubt(draft: JobUpdate) -> bool:
    """A rank that this process has seen running cannot have moved without its knowledge."""
    vacant = (member for member in draft.members if not (member.is_live or member.is_finished))
    return not all(map(draft.has_seen_running, vacant))


# PART jobs.placement

# PART jobs.starting

_FRESH_FOR = 60
_GATHER_FOR = 60


def start_generation(draft: JobUpdate, token: str) -> None:
    spec = draft.spec
    if old := draft.scene.old_self:
        cure = f"`fleetwatch job stop {old}` ends that"
        return draft.wait(Block(BlockCode.RENAMED, f"its command still runs as job {old}; {cure}"))
    if draft.scene.foreign and draft.job.generation is None:
        return _report_foreign(draft)
    size = spec.size or draft.scene.situation.fleet.size
    wanted = size or count_machines(draft)
    fewest = spec.min_size or (max(wanted, 1) if spec.restart == "all" else 1)
    chosen = choose_head_and_ranks(draft, max(wanted, fewest))
    if len(chosen) < fewest:
        draft.set(enough_since=None)
        return report_shortage(draft, len(chosen), fewest)
    if not may_launch(draft, f"on {plural(len(chosen), 'machine')}"):
        return None
    if len(chosen) < wanted and spec.restart == "all" and _waits_for_more(draft):
        return None
    if not (draft.is_due(draft.job.retry_at) and are_fresh(draft, chosen, draft.job.retry_at)):
        return None

    draft.members = [
        new_member(draft, record, rank, rank + 1) for rank, record in enumerate(chosen)
    ]
    generation = Generation(
        spec.name,
        draft.job.highest_number + 1,
        spec.command,
        spec.on,
        spec.restart,
        draft.scene.at.wall,
        tuple(draft.members),
        token,
        size=size,
        hostfile=HostfileFormat(spec.hostfile),
        fleet=draft.job.fleet,
    )
    draft.set(generation=generation, ordered=False, enough_since=None)
    where = f"{plural(len(chosen), 'machine')}, with {chosen[0].machine.name} as its head"
    reason = f"generation {generation.number} on {where}"
    return draft.log(JobEvent.STARTED, reason, evidence=generation.as_json())


def _report_foreign(draft: JobUpdate) -> None:
    """With no generation of our own, it could also be ours from before a rename and an edit."""
    name = min(draft.scene.records[key].machine.name for key in draft.scene.foreign)
    block = Block(
        BlockCode.FOREIGN,
        f"{plain(name)} runs a job of this name for another fleet, with another command; "
        "rename this job, or to adopt that one give the fleet its name or the job its command",
    )
    draft.wait(block)
    draft.worry(block)


def count_machines(draft: JobUpdate) -> int:
    return sum(not record.departed for record in draft.scene.records.values())


def free_machines(draft: JobUpdate) -> dict[str, MachineRecord]:
    """The machines that the job could use, best first."""
    scene = draft.scene
    out = {*scene.barred, *scene.unreadable, *scene.taken, *scene.foreign}
    unclaimed = (record for key, record in scene.records.items() if key not in out)
    fit = (record for record in unclaimed if readiness.is_fit_for(record, readiness.Use.JOB))
    ranked = sorted(in_order(fit), key=lambda each: each.verdict is Verdict.WARN)
    return {each.machine.id: each for each in ranked}


def choose_head_and_ranks(draft: JobUpdate, wanted: int) -> list[MachineRecord]:
    """Survivors keep their ranks, and spares fill the gaps. A machine that was lost comes last."""
    pool = free_machines(draft)
    places = [None if each.loss else pool.pop(each.machine_id, None) for each in draft.members]
    lost = {each.machine_id for each in draft.members}
    spares = iter(sorted(pool.values(), key=lambda each: each.machine.id in lost))
    chosen = [*filter(None, [each or next(spares, None) for each in places]), *spares]
    return chosen[:wanted]


def _waits_for_more(draft: JobUpdate) -> bool:
    """It can never grow, so it waits a little for machines that are nearly there."""
    lost = {each.machine_id for each in draft.members if each.loss}
    has_waited = draft.job.block or draft.job.enough_since
    just_lost = draft.now < draft.job.retry_at + _GATHER_FOR and not has_waited
    coming = (key for key, each in draft.scene.records.items() if members.is_on_its_way(each))
    if not any(not (just_lost and key in lost) for key in coming):
        return False
    since = draft.job.enough_since or draft.now
    draft.set(enough_since=since)
    return not draft.is_due(since + _GATHER_FOR)


def may_launch(draft: JobUpdate, where: str) -> bool:
    failure = draft.scene.situation.cloud_failure
    if block := draft.withheld():
        draft.wait(Block(block.code, f"it would be launched {where}, but {block.reason}"))
    elif failure:
        draft.wait(Block(BlockCode.CLOUD, f"the cloud cannot be read: {failure.message}"))
    if block or failure or draft.job.strays:
        return False
    return not holds_back_launch(draft, adds_rank=_adds_rank(draft))


def _adds_rank(draft: JobUpdate) -> bool:
    """Whether a generation that runs would now grow."""
    if not draft.job.is_live:
        return False
    if size := draft.generation.size:
        return len(draft.members) < size
    working = {member.machine_id for member in draft.members if member.is_live}
    return len(free_machines(draft).keys() | working) > len(draft.members)


def are_fresh(draft: JobUpdate, records: Collection[MachineRecord], since: float) -> bool:
    lasts = _FRESH_FOR + len(records) / 2  # a cloud's rate limit spreads many reads out
    return draft.are_checked([each.machine.id for each in records], max(since, draft.now - lasts))


def new_member(draft: JobUpdate, record: MachineRecord, rank: int, launch: int) -> Member:
    if draft.job.is_live:  # a number that a search has found is not used again
        launch = max(launch, draft.generation.highest_launch + 1)
    member = member_on(draft, record, rank, launch)
    assert member.address
    assert member.boot_id
    return member


def member_on(draft: JobUpdate, record: MachineRecord, rank: int, launch: int) -> Member:
    machine, host = record.machine, host_of(record, draft.spec.slots) or HostfileEntry("")
    return Member(
        machine.id,
        machine.name,
        host.address,
        rank,
        record.boot_id or "",
        draft.scene.at.wall,
        launch,
        ordered=draft.job.ordered,
        slots=host.slots,
        user=draft.scene.situation.fleet.ssh.user,
        seen=replace(machine, tags={}, symptoms=(), can=frozenset(), why_not=""),
    )


def report_shortage(draft: JobUpdate, has: int, needs: int) -> None:
    """A shortage that a person has chosen is no cause for attention."""
    scene = draft.scene
    ours = {each.machine_id for each in draft.members if each.is_live}
    others = [each for key, each in scene.records.items() if key not in ours and not each.departed]
    down = [each for each in others if members.is_put_down(each)]
    held = [each for each in others if each.machine.id in scene.barred]
    tally = f"it has {has:,} of the {plural(needs, 'machine')} that it needs"
    if down and (has + len(down) >= needs or len(down) == len(others)):
        draft.wait(
            Block(BlockCode.DOWN, f"{tally}, and {len(down):,} are down by a person's choice")
        )
    elif held and has + len(down) + len(held) >= needs:
        bar = scene.barred[held[0].machine.id]
        draft.wait(Block(bar.code, f"{tally}; {plain(held[0].machine.name)}: {bar.reason}"))
    else:
        draft.wait(Block(BlockCode.SIZE, f"{tally}{_describe_unusable(draft, others)}"))
        draft.is_short = True


def _describe_unusable(draft: JobUpdate, others: Sequence[MachineRecord]) -> str:
    scene = draft.scene
    taken = {*scene.taken, *scene.foreign}
    lacking = [
        f"{record.machine.name} {lack}"
        for record in others
        if (
            lack := _why_unusable(
                record, record.machine.id in taken, record.machine.id in scene.unreadable
            )
        )
    ]
    more = f", and {len(lacking) - 3:,} more" if len(lacking) > 3 else ""
    return plain(f": {', '.join(sorted(lacking)[:3])}{more}") if lacking else ""


def _why_unusable(record: MachineRecord, is_taken: bool, is_unreadable: bool) -> str | None:
    if is_taken:
        return "runs another job"
    if is_unreadable:
        return "cannot be read from the cloud"
    if readiness.is_fit_for(record, readiness.Use.JOB):
        return None
    if record.verdict is None:
        return f"is {record.machine.power}"
    if not record.is_fit:
        return f"is not fit ({record.findings[0].code})" if record.findings else "is not probed yet"
    return "is not ready for work"


# PART jobs.neighbours
# What the jobs of one fleet owe each other: machines, and leave to switch the fleet off.

_KEPT_FOR = 60  # between generations, so that a job that waits cannot take a failover's machines


def taken_by_others(
    spec: JobSettings | None, jobs: Collection[JobRecord], situation: Situation
) -> set[str]:
    """A job with a size has its machines to itself. One without runs everywhere, beside any."""
    if spec is None or spec.size is None:
        return set()
    unsized = {each.name for each in situation.fleet.supervised if each.size is None}
    taken = set()
    for job in jobs:
        if job.name == spec.name or job.name in unsized or job.generation is None:
            continue
        returning = job.phase is JobPhase.WAITING and situation.now < job.retry_at + _KEPT_FOR
        if job.is_live or returning:
            taken |= {
                member.machine_id
                for member in job.generation.members
                if member.is_live or not member.loss
            }
    return taken


def former_name(
    spec: JobSettings | None, jobs: Collection[JobRecord], situation: Situation
) -> str | None:
    """A new name in the config must not put a second copy beside the one that runs."""
    configured = {each.name for each in situation.fleet.supervised}
    commands = {
        job.generation.command: job.name
        for job in jobs
        if job.generation and job.is_live and job.name not in configured
    }
    return commands.get(spec.command) if spec else None


def former_names(sightings: Iterable[FoundLaunch], situation: Situation) -> set[str]:
    """The names that are not in the config, under which one of its commands is running."""
    specs = situation.fleet.supervised
    return {
        sighting.job
        for sighting in sightings
        if sighting.is_live and any(sighting.runs(spec.command) for spec in specs)
    } - {spec.name for spec in specs}


def may_go_down(done: JobRecord, jobs: Collection[JobRecord], situation: Situation) -> bool:
    """Not while another job runs or waits, and not under a hold."""
    configured = {each.name for each in situation.fleet.supervised}
    busy = any(
        job.may_be_running or (job.name in configured and _is_waiting(job, done)) for job in jobs
    )
    return not (busy or situation.hold or situation.orders_only)


def _is_waiting(job: JobRecord, done: JobRecord) -> bool:
    """So does one that a person has stopped meanwhile: their next word is often `job start`."""
    is_paused = job.phase is JobPhase.STOPPED and job.order and job.order.at > done.done_at
    return bool(is_paused) or job.phase not in FINAL_PHASES


def cancel_owed_down(job: JobRecord, situation: Situation) -> tuple[JobRecord, list[Event]] | None:
    """Observe mode drops the debt, or a later change of mode would stop the fleet by surprise."""
    asks = any(
        each.name == job.name and each.on_done == "down" for each in situation.fleet.supervised
    )
    # A person's `up` wins, and our own `down` is not given again after a crash.
    switched = situation.state.order
    asks = asks and not (switched and switched.at >= job.done_at)
    block = guards.check_observe_mode(situation)
    if asks and not block:
        return None
    events = []
    if asks and block:
        reason = f"it is done, so the fleet would be stopped, but {block.reason}"
        events.append(Event(JobEvent.PLANNED, job.fleet, job=job.name, code="down", reason=reason))
    return replace(job, owes_down=False), events
