"""Choose a job's machines, and begin a generation."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.health import Verdict
from fleetwatch.model.hostfile import Format, Host, host_of, in_order
from fleetwatch.model.job import Generation, JobEvent, Member
from fleetwatch.model.record import Record
from fleetwatch.model.text import count, plain
from fleetwatch.policy import readiness
from fleetwatch.policy.jobs import fitness, unsearched
from fleetwatch.policy.jobs.scene import Draft

_FRESH_FOR = 60
_GATHER_FOR = 60


def begin(draft: Draft, token: str) -> None:
    spec = draft.spec
    if old := draft.scene.old_self:
        cure = f"`fleetwatch job stop {old}` ends that"
        return draft.wait(Block(BlockCode.RENAMED, f"its command still runs as job {old}; {cure}"))
    if draft.scene.foreign and draft.job.generation is None:
        return _tell_of_foreign(draft)
    size = spec.size or draft.scene.situation.fleet.size
    wanted = size or listed(draft)
    fewest = spec.min_size or (max(wanted, 1) if spec.restart == "all" else 1)
    chosen = _choose(draft, max(wanted, fewest))
    if len(chosen) < fewest:
        draft.set(enough_since=None)
        return fall_short(draft, len(chosen), fewest)
    if not may_launch(draft, f"on {count(len(chosen), 'machine')}"):
        return None
    if len(chosen) < wanted and spec.restart == "all" and _is_gathering(draft):
        return None
    if not (draft.is_due(draft.job.retry_at) and are_fresh(draft, chosen, draft.job.retry_at)):
        return None

    draft.members = [enlist(draft, record, rank, rank + 1) for rank, record in enumerate(chosen)]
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
        hostfile=Format(spec.hostfile),
        fleet=draft.job.fleet,
    )
    draft.set(generation=generation, ordered=False, enough_since=None)
    where = f"{count(len(chosen), 'machine')}, with {chosen[0].machine.name} as its head"
    reason = f"generation {generation.number} on {where}"
    return draft.log(JobEvent.STARTED, reason, evidence=generation.as_json())


def _tell_of_foreign(draft: Draft) -> None:
    """With no generation of our own, it could also be ours from before a rename and an edit."""
    name = min(draft.scene.records[key].machine.name for key in draft.scene.foreign)
    block = Block(
        BlockCode.FOREIGN,
        f"{plain(name)} runs a job of this name for another fleet, with another command; "
        "rename this job, or to adopt that one give the fleet its name or the job its command",
    )
    draft.wait(block)
    draft.worry(block)


def listed(draft: Draft) -> int:
    return sum(not record.departed for record in draft.scene.records.values())


def free(draft: Draft) -> dict[str, Record]:
    """The machines that the job could use, best first."""
    scene = draft.scene
    out = {*scene.barred, *scene.unreadable, *scene.taken, *scene.foreign}
    unclaimed = (record for key, record in scene.records.items() if key not in out)
    fit = (record for record in unclaimed if readiness.is_fit_for(record, readiness.Use.JOB))
    ranked = sorted(in_order(fit), key=lambda each: each.verdict is Verdict.WARN)
    return {each.machine.id: each for each in ranked}


def _choose(draft: Draft, wanted: int) -> list[Record]:
    """Survivors keep their ranks, and spares fill the gaps. A machine that was lost comes last."""
    pool = free(draft)
    places = [None if each.loss else pool.pop(each.machine_id, None) for each in draft.members]
    lost = {each.machine_id for each in draft.members}
    spares = iter(sorted(pool.values(), key=lambda each: each.machine.id in lost))
    chosen = [*filter(None, [each or next(spares, None) for each in places]), *spares]
    return chosen[:wanted]


def _is_gathering(draft: Draft) -> bool:
    """It can never grow, so it waits a little for machines that are nearly there."""
    lost = {each.machine_id for each in draft.members if each.loss}
    has_waited = draft.job.block or draft.job.enough_since
    just_lost = draft.now < draft.job.retry_at + _GATHER_FOR and not has_waited
    coming = (key for key, each in draft.scene.records.items() if fitness.is_on_its_way(each))
    if not any(not (just_lost and key in lost) for key in coming):
        return False
    since = draft.job.enough_since or draft.now
    draft.set(enough_since=since)
    return not draft.is_due(since + _GATHER_FOR)


def may_launch(draft: Draft, where: str) -> bool:
    failure = draft.scene.situation.cloud_failure
    if block := draft.withheld():
        draft.wait(Block(block.code, f"it would be launched {where}, but {block.reason}"))
    elif failure:
        draft.wait(Block(BlockCode.CLOUD, f"the cloud cannot be read: {failure.message}"))
    if block or failure or draft.job.strays:
        return False
    return not unsearched.holds_back_launch(draft, adds_rank=_adds_rank(draft))


def _adds_rank(draft: Draft) -> bool:
    """Whether a generation that runs would now grow."""
    if not draft.job.is_live:
        return False
    if size := draft.generation.size:
        return len(draft.members) < size
    working = {member.machine_id for member in draft.members if member.is_live}
    return len(free(draft).keys() | working) > len(draft.members)


def are_fresh(draft: Draft, records: Collection[Record], since: float) -> bool:
    lasts = _FRESH_FOR + len(records) / 2  # a cloud's rate limit spreads many reads out
    return draft.are_checked([each.machine.id for each in records], max(since, draft.now - lasts))


def enlist(draft: Draft, record: Record, rank: int, launch: int) -> Member:
    if draft.job.is_live:  # a number that a search has found is not used again
        launch = max(launch, draft.generation.highest_launch + 1)
    member = member_on(draft, record, rank, launch)
    assert member.address
    assert member.boot_id
    return member


def member_on(draft: Draft, record: Record, rank: int, launch: int) -> Member:
    machine, host = record.machine, host_of(record, draft.spec.slots) or Host("")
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


def fall_short(draft: Draft, has: int, needs: int) -> None:
    """A shortage that a person has chosen is no cause for attention."""
    scene = draft.scene
    ours = {each.machine_id for each in draft.members if each.is_live}
    others = [each for key, each in scene.records.items() if key not in ours and not each.departed]
    down = [each for each in others if fitness.is_put_down(each)]
    held = [each for each in others if each.machine.id in scene.barred]
    tally = f"it has {has:,} of the {count(needs, 'machine')} that it needs"
    if down and (has + len(down) >= needs or len(down) == len(others)):
        draft.wait(
            Block(BlockCode.DOWN, f"{tally}, and {len(down):,} are down by a person's choice")
        )
    elif held and has + len(down) + len(held) >= needs:
        bar = scene.barred[held[0].machine.id]
        draft.wait(Block(bar.code, f"{tally}; {plain(held[0].machine.name)}: {bar.reason}"))
    else:
        draft.wait(Block(BlockCode.SIZE, f"{tally}{_lacks(draft, others)}"))
        draft.is_short = True


def _lacks(draft: Draft, others: Sequence[Record]) -> str:
    scene = draft.scene
    taken = {*scene.taken, *scene.foreign}
    lacking = [
        f"{record.machine.name} {lack}"
        for record in others
        if (
            lack := _lack(record, record.machine.id in taken, record.machine.id in scene.unreadable)
        )
    ]
    more = f", and {len(lacking) - 3:,} more" if len(lacking) > 3 else ""
    return plain(f": {', '.join(sorted(lacking)[:3])}{more}") if lacking else ""


def _lack(record: Record, is_taken: bool, is_unreadable: bool) -> str | None:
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
