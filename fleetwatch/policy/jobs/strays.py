"""Launches beside the live generation: a second copy, or what is left of an older one."""

from collections.abc import Mapping
from dataclasses import replace

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.job import Cause, Generation, JobEvent, LaunchKey, Member, Phase, Stage
from fleetwatch.model.visit import Found, Visit, Word
from fleetwatch.policy.jobs import fitness, members
from fleetwatch.policy.jobs.scene import Draft

_ENDED = (Found.OVER, Found.REBOOTED)


def add(draft: Draft, generation: Generation, member: Member) -> None:
    known = {stray.key_of(stray.members[0]) for stray in draft.job.strays}
    if generation.key_of(member) not in known:
        stray = replace(generation, members=(replace(member, stage=Stage.RUNNING),))
        draft.set(strays=(*draft.job.strays, stray))


def take_words(draft: Draft, words: Mapping[LaunchKey, Word]) -> None:
    kept = []
    for stray in draft.job.strays:
        (member,) = stray.members
        if word := words.get(stray.key_of(member)):
            since = (member.silent_since or draft.now) if word.found is Found.SILENT else None
            member = replace(member, silent_since=since)
        record = draft.scene.records.get(member.machine_id)
        is_off = record and fitness.is_off(record) and member.silent_since is not None
        if not (is_off or (word and word.found in _ENDED)):
            kept.append(replace(stray, members=(member,)))
    draft.set(strays=tuple(kept))


def assume_dead(draft: Draft) -> None:
    answering = (stray for stray in draft.job.strays if stray.members[0].silent_since is None)
    draft.set(strays=tuple(answering))


def stop(draft: Draft) -> list[tuple[Generation, Visit]]:
    """Returns the visit that is due to each."""
    heads = {stray.origin for stray in draft.job.strays if stray.members[0].rank == 0}
    visits = []
    for stray in draft.job.strays:
        (member,) = stray.members
        where = f"generation {stray.number} has a second copy or a remnant on {member.machine}"
        if block := _withheld(draft, member):
            reason = f"{where}; it would be stopped, but {block.reason}"
            draft.wait(Block(block.code, reason))
            draft.worry(Block(BlockCode.DUPLICATE, reason))
        elif member.stage is not Stage.STOPPING:
            member = replace(member, stage=Stage.STOPPING, stop_since=draft.now)
            stray = replace(stray, members=(member,))
            evidence = {"generation": stray.number, **member.as_json()}
            draft.log(JobEvent.STOPPING, where, code="duplicate", evidence=evidence)
        # While its head lives, that can start more processes here.
        follows = stray.on == "head" and member.rank and stray.origin in heads
        visits.append((stray, Visit.WATCH if block or follows else Visit.STOP))
    draft.set(strays=tuple(stray for stray, _ in visits))
    members.tell_of_silence(draft, [stray.members[0] for stray, _ in visits])
    return visits


def _withheld(draft: Draft, member: Member) -> Block | None:
    job = draft.job
    is_stopping = job.is_live and job.generation and job.generation.cause is Cause.STOPPED
    ordered = bool(is_stopping) or job.phase is Phase.STOPPED
    block = draft.withheld(ordered=True) if ordered else draft.protected()
    return draft.scene.barred.get(member.machine_id) or block
