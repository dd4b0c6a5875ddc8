"""What becomes of one member: what its guest says, what its record shows, whose fault it was."""

from collections.abc import Mapping, Sequence

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.job import Cause, JobEvent, LaunchKey, Loss, Member, Stage
from fleetwatch.model.record import Record
from fleetwatch.model.text import and_more, plain, span
from fleetwatch.model.visit import Found, Visit, Word
from fleetwatch.policy import calls
from fleetwatch.policy.jobs import fitness
from fleetwatch.policy.jobs.scene import Draft

SETTLE = 10  # a peer's exit can come this long before the cloud shows the loss that caused it
_LONG_SILENCE = 30
_GOOD_RUN = 3600  # after which earlier failures are forgiven
_REBOOTED = (Loss.REBOOTED, "rebooted")


def take_words(draft: Draft, words: Mapping[LaunchKey, Word]) -> None:
    generation = draft.generation
    for member in draft.members:
        if member.is_live and (word := words.get(generation.key_of(member))):
            _take_word(draft, member, word)


def _take_word(draft: Draft, member: Member, word: Word) -> None:
    rank, wall = member.rank, draft.scene.at.wall
    if word.found is Found.SILENT:
        draft.set_member(rank, silent_since=member.silent_since or draft.now)
        return
    member = draft.set_member(rank, silent_since=None)
    if word.status is not None and member.status is None:
        ended = max(wall - word.age, member.began)
        member = draft.set_member(rank, status=word.status, signalled=word.signalled, ended=ended)
        by_us = word.signalled and member.stop_since is not None
        if not by_us and not (word.signalled and word.found is Found.REBOOTED):
            said = f"exited {word.status}{' on a signal' * word.signalled}"
            member = _exited(draft, member, said)
    match word.found:
        case Found.RUNNING if member.stage is Stage.LAUNCHING:
            draft.set_member(rank, stage=Stage.RUNNING)
        case Found.REBOOTED:
            record = draft.scene.records.get(member.machine_id)
            lose(draft, member, (record and fitness.loss(record)) or _REBOOTED)
            bury(draft, member)
        case Found.OVER:
            runs = rank == 0 or (draft.job.generation and draft.job.generation.on == "each")
            if (runs or word.detail) and not member.exited and member.stop_since is None:
                _exited(draft, member, word.detail or "ended with no exit status")
            bury(draft, member)


def _exited(draft: Draft, member: Member, said: str) -> Member:
    member = draft.set_member(member.rank, exited=True, detail=member.detail or said)
    if not (member.is_finished or member.loss):
        member = draft.set_member(member.rank, exit_seen_at=draft.now)
    draft.log(JobEvent.MEMBER_EXITED, f"{member.machine} {said}", member)
    return member


def bury(draft: Draft, member: Member) -> None:
    ended = draft.members[member.rank].ended or draft.scene.at.wall
    draft.set_member(member.rank, stage=Stage.DEAD, ended=ended, silent_since=None)


def lose(draft: Draft, member: Member, how: tuple[Loss, str]) -> None:
    member, (loss, detail) = draft.members[member.rank], how
    if member.loss is Loss.OFF and loss in (Loss.EVICTED, Loss.DOWN):
        draft.set_member(member.rank, loss=loss, detail=detail)  # the cloud has now said why
    elif not (member.loss or member.is_finished):
        member = draft.set_member(
            member.rank, loss=loss, detail=detail, exit_seen_at=None, retry_at=draft.now
        )
        draft.log(JobEvent.MEMBER_LOST, f"{member.machine} {detail}", member, code=loss.value)


def note_losses(draft: Draft, among: Sequence[Member]) -> list[tuple[Member, tuple[Loss, str]]]:
    """Returns those that are only foreseen, since to act on them is to end running work."""
    foreseen = []
    for member in among:
        record = draft.scene.records.get(member.machine_id)
        if record is None:
            continue
        how, is_off = fitness.loss(record), fitness.is_off(record)
        if is_off and member.is_live and not _is_surely_off(draft, member, record):
            continue
        if not how and not member.is_live and record.boot_id not in (None, member.boot_id):
            how = _REBOOTED  # a live one is asked first: it may have finished before that
        if how and how[0] in fitness.FORESEEN and member.is_live and not is_off:
            if not (member.loss or member.exited or member.machine_id in draft.scene.barred):
                foreseen.append((member, how))
        elif how:
            lose(draft, member, how)
        if is_off and member.is_live:
            bury(draft, member)
    return foreseen


def _is_surely_off(draft: Draft, member: Member, record: Record) -> bool:
    """A listing can be stale, so one that answered when last asked is read by itself."""
    if record.departed or member.silent_since is not None:
        return True
    since = record.outage.since if record.outage else record.power_since
    return draft.are_checked([member.machine_id], since)


def is_to_blame(draft: Draft, suspects: Sequence[Member], exit_seen_at: float) -> bool:
    """Whether a read and a probe, made well after an exit, show these machines as they were."""
    since, scene = exit_seen_at + SETTLE, draft.scene
    if not draft.is_due(since):
        return False
    if not draft.are_checked([each.machine_id for each in suspects], since):
        if any(each.machine_id in scene.unreadable for each in suspects):
            draft.wait(
                Block(BlockCode.CLOUD, "the cloud cannot be asked whether a machine was lost")
            )
        return False
    silent = [
        each
        for each in suspects
        if (record := scene.records.get(each.machine_id)) is None
        or record.findings is None
        or record.is_unreachable
    ]
    for member in silent:
        lose(draft, member, (Loss.SILENT, "stopped answering"))
    return not silent


def next_try(failures: int, ran_for: float, now: float) -> tuple[int, float]:
    """The failures in a row, with one more, and when to try again. Settling was the first wait."""
    failures = 1 if ran_for >= _GOOD_RUN else failures + 1
    return failures, now + calls.back_off(failures, SETTLE) - SETTLE


def stop(draft: Draft, member: Member) -> None:
    if member.stage in (Stage.LAUNCHING, Stage.RUNNING) and _may(draft, member, Visit.STOP):
        draft.set_member(member.rank, stage=Stage.STOPPING, stop_since=draft.now)


def visit_due(draft: Draft, member: Member) -> Visit:
    generation = draft.job.generation
    assert generation
    if member.stage is Stage.LAUNCHING and not (generation.cause or member.loss):
        return Visit.LAUNCH if _may(draft, member, Visit.LAUNCH) else Visit.WATCH
    if member.stage is not Stage.STOPPING or not _may(draft, member, Visit.STOP):
        return Visit.WATCH
    # While the head lives it can start more processes on the others, so they are cleared after it.
    follows = generation.on == "head" and member.rank and draft.members[0].is_live
    return Visit.WATCH if follows else Visit.STOP


def _may(draft: Draft, member: Member, visit: Visit) -> bool:
    assert draft.job.generation
    stops = visit is Visit.STOP
    ordered = draft.job.generation.cause is Cause.STOPPED if stops else member.ordered
    block = draft.scene.barred.get(member.machine_id) or draft.withheld(ordered=ordered)
    if block:
        what = f"it would be {'stopped' if stops else 'launched'} on {member.machine}"
        draft.wait(Block(block.code, f"{what}, but {block.reason}"))
    return block is None


def tell_of_silence(draft: Draft, among: Sequence[Member]) -> None:
    silent = [each for each in among if each.is_live and each.silent_since is not None]
    if silent:
        awaited = [each for each in silent if each.stage is Stage.STOPPING]
        block = Block(
            BlockCode.UNCONFIRMED if awaited else BlockCode.SILENT,
            f"no answer from {names(awaited or silent)}, where it may still run; nothing takes its "
            "place until SSH, a new boot or the cloud shows it dead",
        )
        if awaited:
            draft.wait(block)
        if draft.now >= min(each.silent_since or 0 for each in silent) + _LONG_SILENCE:
            draft.worry(block)
    limit = 2 * (draft.spec.stop_timeout + _LONG_SILENCE)  # the head's stop, and then the others'
    stuck = [
        each
        for each in among
        if each.is_live and draft.now > (each.stop_since or draft.now) + limit
    ]
    if stuck:
        reason = f"it has been stopping for over {span(limit)}, and still runs on {names(stuck)}"
        draft.worry(Block(BlockCode.UNCONFIRMED, reason))


def names(members: Sequence[Member]) -> str:
    return plain(", ".join(member.machine for member in members[:3]) + and_more(len(members) - 3))
