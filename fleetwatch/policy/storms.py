"""Storms: when much of a fleet shows one fault, the cause is more likely in its image, or in us.

So one machine is repaired as a trial. Each success allows one more repair at once, so the batch
doubles each round. A failure pauses them all. `review` finds storms; `check_storm` is the guard.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import FleetRecord, Storm
from fleetwatch.model.machine_record import MachineRecord, Probation
from fleetwatch.model.repair import Block, BlockCode, Need, Repair, RepairEnding
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.policy import fleet_counts
from fleetwatch.policy.disruption_budget import IN_USE
from fleetwatch.policy.findings import rule_of
from fleetwatch.policy.situation import Situation
from fleetwatch.util.backoff import backoff
from fleetwatch.util.text import duration, plural

PEERS_IN_A_ROUND = 64
PEERS_IN_A_SAMPLE = 16  # misses the smallest storm 3 times in 100, and a large one almost never
_REPAIRS_ON_ONE_ROUND = 3  # for one fault, with the first
_ROUND_COUNTS_FOR = 2  # seconds after it began, so that faults that come together share a round

_FIRST_PAUSE = 15 * 60
_LONGEST_PAUSE = 4 * 3600
_PROBATION_WORK = 10 * 60  # how long a machine must work without the fault
_LONGEST_PROBATION = 30 * 60  # work may never come


class _Trial(NamedTuple):
    """How one machine's repair turned out, for the faults with these codes."""

    machine_id: str
    machine: str
    codes: tuple[str, ...]
    ending: RepairEnding


def review(state: FleetRecord, fleet: str, counts: Counter[str]) -> tuple[FleetRecord, list[Event]]:
    """Begin and end storms by the counts, and note whether most of the fleet is silent."""
    storms = state.storms
    state, events = _review_silence(state, fleet, counts)
    current = {
        label.removeprefix(fleet_counts.REPAIR_DUE): machines
        for label, machines in counts.items()
        if label.startswith(fleet_counts.REPAIR_DUE)
        and fleet_counts.is_widespread(machines, counts[IN_USE])
    }
    for code in storms:
        # A storm goes on while any of its repairs is due, even if other machines are busy again.
        if counts[fleet_counts.REPAIR_DUE + code] and fleet_counts.is_widespread(
            counts[fleet_counts.SHOWS + code], counts[IN_USE]
        ):
            current[code] = counts[fleet_counts.REPAIR_DUE + code]
    for code in sorted(current.keys() - storms.keys()):
        reason = f"{current[code]} of {counts[IN_USE]} machines show {code}"
        events.append(Event("fleet.storm", fleet, code=code, reason=reason))
    for code in sorted(storms.keys() - current.keys()):
        reason = f"few machines still show {code}"
        events.append(Event("fleet.storm_over", fleet, code=code, reason=reason))
    return replace(state, storms={code: storms.get(code, Storm()) for code in current}), events


def _review_silence(
    state: FleetRecord, fleet: str, counts: Counter[str]
) -> tuple[FleetRecord, list[Event]]:
    """When most machines are silent, suspect our own network or SSH settings."""
    silent, running = counts[fleet_counts.SILENT], counts[fleet_counts.RUNNING]
    none_answers_yet = (
        state.silent
        and running + counts[fleet_counts.IN_DOUBT] > 0
        and not counts[fleet_counts.ANSWERING]
    )
    most_are_silent = none_answers_yet or (silent > 1 and silent * 2 > running)
    if most_are_silent == state.silent:
        return state, []
    if most_are_silent:
        reason = (
            f"{silent} of {running} running machines do not answer, so the fault may be in the "
            "controller's network or SSH settings; none is rebooted for silence"
        )
        return replace(state, silent=True), [Event("fleet.silent", fleet, reason=reason)]
    event = Event("fleet.answering", fleet, reason="most running machines are no longer silent")
    return replace(state, silent=False), [event]


def check_storm(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Block a repair whose fault is in a storm, unless it is this machine's turn to be tried."""
    counts, storms = situation.counts, situation.state.storms
    # A machine joins the storm of any of its faults that is as urgent as this repair. It also stays
    # in a storm whose trial it failed, even if its fault now has another code.
    codes = {fault.code for fault in record.faults if fault.urgency is need.urgency}
    last = record.attempts[-1] if record.attempts else None
    if last and last.ending is RepairEnding.FAILED and not record.busy:
        codes |= {code for code, storm in storms.items() if record.machine.id in storm.tried}
    for code in sorted(codes & storms.keys()):
        storm, affected = storms[code], counts[fleet_counts.REPAIR_DUE + code]
        shared = f"{plural(affected, 'machine')} show {code}"
        in_trial = _count_on_trial(counts, code)
        if situation.now < storm.retry_at:
            return Block(BlockCode.STORM, f"{shared}, and a trial repair did not fix it")
        # Untried machines go first, but only for a while, since they may all be held or busy.
        others_first = situation.now < storm.retry_at + _FIRST_PAUSE
        had_its_turn = record.machine.id in storm.tried and others_first
        if in_trial >= storm.batch or had_its_turn:
            return Block(BlockCode.STORM, f"{shared}, so a repair is tried on others first")
    return _await_round_of_probes(record, need, situation)


def _await_round_of_probes(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Delay a second repair for the same fault until probes have had the chance to show a storm.

    Some peers are probed at once, which frees a second and a third repair. A storm may build more
    slowly than that, or beyond the peers that a round covers, so any more wait for an `interval`.
    """
    counts, since = situation.counts, _due_since(record)
    under_repair = counts[fleet_counts.UNDER_REPAIR + need.code]
    is_new = since > max(situation.first_round_at or 0, situation.now - situation.fleet.interval)
    if not (under_repair and is_new) or need.code in situation.state.storms:
        return None
    probed = min(counts[IN_USE], PEERS_IN_A_ROUND)
    is_rare = not fleet_counts.is_widespread(counts[fleet_counts.REPAIR_DUE + need.code], probed)
    if is_rare and under_repair < _REPAIRS_ON_ONE_ROUND and _were_peers_probed(record, situation):
        return None
    return Block(
        BlockCode.STORM, f"another machine shows {need.code} too, so others are probed first"
    )


def awaits_peers(record: MachineRecord, situation: Situation) -> bool:
    """Whether a round of probes of its peers may show that its fault is no storm."""
    is_blocked = record.block is not None and record.block.code is BlockCode.STORM
    is_known = any(fault.code in situation.state.storms for fault in record.faults)
    return is_blocked and not (is_known or _were_peers_probed(record, situation))


def is_sample_enough(record: MachineRecord, situation: Situation) -> bool:
    """Whether a sample of the peers will do, so that this machine waits for fewer probes.

    It will while the machine's faults are rare. A job's line or a silence needs a whole round,
    since a single peer can change its verdict.
    """
    return not record.awaits_peers and all(
        situation.counts[fleet_counts.REPAIR_DUE + fault.code] <= _REPAIRS_ON_ONE_ROUND
        for fault in record.faults
    )


def _were_peers_probed(record: MachineRecord, situation: Situation) -> bool:
    peers, since = situation.peers, _due_since(record) - _ROUND_COUNTS_FOR
    was_sampled = peers.sampled_at >= since and is_sample_enough(record, situation)
    return was_sampled or peers.probed_at >= since


def _due_since(record: MachineRecord) -> float:
    wait = record.idle_wait
    if wait and wait.due_since:
        return min(wait.idle_since or wait.due_since, wait.due_since)
    return record.faulty_since or 0


def _count_on_trial(counts: Counter[str], code: str) -> int:
    return counts[fleet_counts.UNDER_REPAIR + code] + counts[fleet_counts.ON_PROBATION + code]


def after_trials(
    state: FleetRecord,
    fleet: str,
    counts: Counter[str],
    changed: Iterable[tuple[MachineRecord | None, MachineRecord]],
    now: float,
) -> tuple[FleetRecord, list[Event]]:
    """The fleet's storms once these records have changed, and `counts` has counted them."""
    trials = [
        trial for before, after in changed if before for trial in _finished_trials(before, after)
    ]
    return _apply_trials(state, fleet, counts, trials, now)


def after_replacements(
    state: FleetRecord,
    fleet: str,
    counts: Counter[str],
    judged: Iterable[tuple[Vacancy, RepairEnding]],
    now: float,
) -> tuple[FleetRecord, list[Event]]:
    """A replacement is a trial too, and its successor's first verdict is the result."""
    trials = [
        _Trial(vacancy.key, vacancy.name, vacancy.codes, ending) for vacancy, ending in judged
    ]
    return _apply_trials(state, fleet, counts, trials, now)


def _finished_trials(before: MachineRecord, after: MachineRecord) -> Iterator[_Trial]:
    machine, repair = after.machine, before.repair
    if before.probation and not after.probation:
        for code in before.probation.codes:
            if after.has(code):
                ending = RepairEnding.FAILED
            else:
                ending = RepairEnding.SUCCEEDED if after.is_fit else RepairEnding.CANCELLED
            yield _Trial(machine.id, machine.name, (code,), ending)
    attempt = after.attempts[-1] if after.attempts else None
    if repair and not after.repair and attempt and attempt.began == repair.began:
        open_codes = after.probation.codes if after.probation else ()
        codes = tuple(code for code in repair.codes if code not in open_codes)
        yield _Trial(machine.id, machine.name, codes, attempt.ending)


def _apply_trials(
    state: FleetRecord, fleet: str, counts: Counter[str], trials: Iterable[_Trial], now: float
) -> tuple[FleetRecord, list[Event]]:
    storms, events = dict(state.storms), []
    for trial in trials:
        for code in sorted(storms.keys() & set(trial.codes)):
            storms[code] = _after_trial(
                storms[code], trial, counts[fleet_counts.REPAIR_DUE + code], now
            )
            if trial.ending is RepairEnding.FAILED:
                reason = (
                    f"repairing {trial.machine} did not fix it; "
                    f"another machine will be tried in {duration(storms[code].retry_at - now)}"
                )
                events.append(Event("fleet.trial_failed", fleet, code=code, reason=reason))
    return replace(state, storms=storms), events


def _after_trial(storm: Storm, trial: _Trial, affected: int, now: float) -> Storm:
    ending = trial.ending
    if ending is RepairEnding.SUCCEEDED:
        return replace(storm, batch=storm.batch + 1, failures=0)
    if ending is RepairEnding.CANCELLED:
        return storm
    earlier = storm.tried if len(storm.tried) < affected else ()
    pause = backoff(storm.failures, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
    return Storm(1, storm.failures + 1, now + pause, (*earlier, trial.machine_id))


def probation(repair: Repair, situation: Situation) -> Probation | None:
    """The probation after a successful repair, for faults in a storm that any reboot hides."""
    storms = situation.state.storms
    codes = tuple(code for code in repair.codes if code in storms and rule_of(code).boot_erases)
    return Probation(codes, situation.now) if codes else None


def probation_after_probe(record: MachineRecord, busy: bool | None, now: float) -> Probation | None:
    """Probation ends when a fault shows, or once the machine has worked for a while without one."""
    probation = record.probation
    if probation is None or record.faults or any(map(record.has, probation.codes)):
        return None
    if probation.working_since is None and record.is_fit and busy is not False:
        probation = replace(probation, working_since=now)
    has_worked = record.is_fit and now >= (probation.working_since or now) + _PROBATION_WORK
    return None if has_worked or now >= probation.since + _LONGEST_PROBATION else probation
