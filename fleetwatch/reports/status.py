"""The fleets' current status, from the config and the store alone. It needs no engine or lease.

A machine's record is stored only when it changes, so its age is taken from the fleet's latest
listing. The fields of the `*_json` functions are public: add to them, and never change one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.model.alarms import CUT_SHORT, HOLDERS_ALARMS, Alarm, AlarmCause
from fleetwatch.model.events import timestamp
from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.modes import Mode
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold
from fleetwatch.model.vacancies import VACANCIES, Vacancy
from fleetwatch.policy.situation import Peers, Restrictions, Situation
from fleetwatch.policy.status import (
    MachineStatus,
    Problem,
    ProblemCode,
    abandoned_status,
    alarm_problem,
    fleet_problems,
    machine_status,
)
from fleetwatch.policy.vacancies import vacancy_problem
from fleetwatch.reports.coverage import daemon_stale_after, sweep_stale_after
from fleetwatch.store.database import LeaseHolder
from fleetwatch.store.store import Store
from fleetwatch.util.text import precise_duration


@dataclass(frozen=True, slots=True)
class FleetStatus:
    """One fleet as the store shows it: its machines, its problems, and how fresh that is."""

    fleet: Fleet
    state: FleetRecord
    holder: LeaseHolder | None
    age: float | None  # seconds since the latest successful listing; None if there was none
    stale_after: float
    machines: Sequence[MachineStatus]
    vacancies: Sequence[Vacancy]
    holds: Sequence[Hold]  # those in force on the fleet or on its machines
    alarms: Sequence[Alarm] = ()
    problems: Sequence[Problem] = ()
    is_catching_up: bool = False  # listed again after a long absence, but perhaps not yet probed

    @property
    def name(self) -> str:
        return self.fleet.name

    @property
    def is_stale(self) -> bool:
        return self.age is None or self.age > self.stale_after

    @property
    def has_other_mode(self) -> bool:
        """Whether the fleet's daemon last listed it in a mode other than the config's."""
        is_daemon = self.holder is not None and self.holder.is_daemon
        mode = self.state.mode or (Mode.REPAIR if self.state.repairing_since else Mode.OBSERVE)
        return self.is_live and is_daemon and mode != self.fleet.mode

    @property
    def is_live(self) -> bool:
        """Whether its machines are being probed each interval."""
        return self.holder is not None and self.holder.alive and not self.is_out_of_date()

    def is_out_of_date(self, machine_id: str | None = None) -> bool:
        """Whether the stored state of the fleet, or of this machine, may be out of date."""
        return self.is_stale or any(
            alarm.cause is AlarmCause.STORE or machine_id in alarm.machine_ids
            for alarm in self.alarms
        )


@dataclass(frozen=True, slots=True)
class StatusSnapshot:
    """Every fleet's status at one moment."""

    at: Moment
    fleets: Sequence[FleetStatus]
    abandoned: Sequence[MachineStatus]  # left off or drained by a fleet that has left the config

    @property
    def machines(self) -> list[MachineStatus]:
        return [*self.abandoned, *(machine for fleet in self.fleets for machine in fleet.machines)]

    @property
    def problems(self) -> list[Problem]:
        return [problem for fleet in self.fleets for problem in fleet.problems]

    @property
    def exit_code(self) -> ExitCode:
        waiting = any(machine.needs_attention for machine in self.machines)
        of_machines = ExitCode.ATTENTION if waiting else ExitCode.OK
        return worst([of_machines, *(problem.exit_code for problem in self.problems)])


async def take_snapshot(fleets: Sequence[Fleet], store: Store, at: Moment) -> StatusSnapshot:
    """Read every fleet's status. `fleets` must be all the fleets in the config."""
    holders = await store.holders()
    holds = [hold for hold in (await store.inbox.snapshot("")).holds if hold.stands(at.steady)]
    for hold, successors in (await successors_by_hold(holds, fleets, store)).items():
        holds = [*(replace(hold, fleet=successor) for successor in successors), *holds]
    published = await store.leases.alarms()
    statuses = [
        await _fleet_status(fleet, fleets, holders.get(fleet.name), holds, published, store, at)
        for fleet in fleets
    ]
    abandoned = await store.abandoned_records([fleet.name for fleet in fleets])
    return StatusSnapshot(at, statuses, [abandoned_status(record) for record in abandoned])


def state_since(record: MachineRecord) -> float | None:
    """When the machine entered its current state, by the steady clock, if that is known."""
    if record.repair and (record.repair.owes_start or not record.outage):
        return record.repair.began
    if record.outage:
        return record.outage.since if record.outage.witnessed else None
    if record.faults:
        return record.faulty_since
    return record.idle_since or record.booting_since


async def _fleet_status(
    fleet: Fleet,
    fleets: Sequence[Fleet],
    holder: LeaseHolder | None,
    holds: Sequence[Hold],
    published: Sequence[Alarm],
    store: Store,
    at: Moment,
) -> FleetStatus:
    state, records = await store.load(fleet.name)
    ids = {record.machine.id for record in records}
    held = {
        hold.machine_id: hold
        for hold in holds
        if (hold.machine_id in ids if hold.machine_id else hold.fleet == fleet.name)
    }
    restrictions = Restrictions(fleet, fleets, holds)
    situation_of = partial(
        Situation, fleet, at.steady, state, Counter(), restrictions=restrictions, peers=Peers()
    )

    alarms = [alarm for alarm in published if alarm.fleet == fleet.name]
    alarms += (await store.documents(fleet.name, CUT_SHORT)).values()
    if holder and holder.alive:
        alarms += (await store.documents(fleet.name, HOLDERS_ALARMS)).values()
    unwatched = {key: alarm.message for alarm in alarms for key in alarm.machine_ids}

    def status_of(record: MachineRecord) -> MachineStatus:
        if message := unwatched.get(record.machine.id):
            return MachineStatus(
                record, True, f"not being watched, so this may be out of date: {message}"
            )
        return machine_status(record, situation_of(machine=record.machine))

    vacancies = (await store.documents(fleet.name, VACANCIES)).values()
    status = FleetStatus(
        fleet,
        state,
        holder,
        age=None if state.listed_at is None else max(at.steady - state.listed_at, 0),
        stale_after=await _stale_after(fleet, state, holder, store),
        machines=[status_of(record) for record in records],
        vacancies=[vacancy for vacancy in vacancies if vacancy.successor not in ids],
        holds=list(held.values()),
        alarms=alarms,
    )
    catching_up = status.is_live and await _has_just_resumed(fleet, state, store, at)
    problems = list(_problems(status, situation_of()))
    return replace(status, problems=problems, is_catching_up=catching_up)


async def _has_just_resumed(fleet: Fleet, state: FleetRecord, store: Store, at: Moment) -> bool:
    """Whether watching resumed after a gap so recently that verdicts may predate the gap."""
    latest, probe_round = state.watch, fleet.ssh.connect_timeout + fleet.ssh.probe_timeout
    if latest is None or at.wall - latest.began > probe_round:
        return False
    observed_periods = await store.history.observed_periods(fleet.name)
    earlier = [period.ended for period in observed_periods if period.began < latest.began]
    return bool(earlier) and latest.began - max(earlier) > daemon_stale_after(fleet)


async def _stale_after(
    fleet: Fleet, state: FleetRecord, holder: LeaseHolder | None, store: Store
) -> float:
    if holder and holder.is_daemon:
        return daemon_stale_after(fleet)
    starts = sorted(map(float, await store.history.keys(fleet.name, OBSERVED_PERIODS)))
    starts += [state.watch.began] if state.watch else []
    return max(sweep_stale_after(starts), daemon_stale_after(fleet))


def _problems(status: FleetStatus, situation: Situation) -> Iterator[Problem]:
    name, state = status.name, status.state
    yield from (alarm_problem(name, alarm) for alarm in status.alarms)
    if status.is_stale:
        yield Problem(name, _staleness(status, situation.now), code=ProblemCode.STALE)
    if state.failure:
        message = f"its last listing failed: {state.failure.message}"
        yield Problem(name, message, ExitCode.UNREACHABLE, ProblemCode.UNREACHABLE)
    yield from fleet_problems(status.fleet, state)
    for vacancy in status.vacancies:
        if said := vacancy_problem(vacancy, situation):
            yield Problem(name, said, code=ProblemCode.VACANCY)


def _staleness(status: FleetStatus, now: float) -> str:
    holder, state = status.holder, status.state
    lately = "yet" if status.age is None else f"for {precise_duration(status.age)}"
    if state.failure and now - state.tried_at <= status.stale_after:
        return f"its cloud has not listed it {lately}"
    if holder and holder.alive:
        return f"{holder.name} is running, but has not listed it {lately}; see whether it is stuck"
    return f"no fleetwatch has checked it {lately}; start `fleetwatch run`, or run a sweep"


async def successors_by_hold(
    holds: Iterable[Hold], fleets: Sequence[Fleet], store: Store
) -> dict[Hold, set[str]]:
    """For each hold on a fleet that has left the config, the possible new names of that fleet.

    Those are the fleets that select its machines or, if it had none, any fleet never yet listed.
    """
    names, found = {fleet.name for fleet in fleets}, {}
    for hold in holds:
        if hold.machine_id is not None or hold.fleet in names:
            continue
        if (holder := (await store.holders()).get(hold.fleet)) and holder.alive:
            continue  # a process with another config is running that fleet
        if machines := [record.machine for record in (await store.load(hold.fleet))[1]]:
            found[hold] = {fleet.name for fleet in fleets if any(map(fleet.selects, machines))}
        else:
            found[hold] = await _never_listed(names, store)
    return found


async def pass_on_holds(fleets: Sequence[Fleet], store: Store, now: float) -> None:
    """Put a renamed fleet's hold on its new name, even if none of its machines is left."""
    holds = [hold for hold in (await store.inbox.snapshot("")).holds if hold.stands(now)]
    for hold, names in (await successors_by_hold(holds, fleets, store)).items():
        if new := await _never_listed(names, store):
            await store.inbox.pass_on_hold(hold.fleet, new, now)


async def _never_listed(names: Iterable[str], store: Store) -> set[str]:
    return {name for name in names if (await store.load(name))[0].listed_at is None}


def machine_json(status: MachineStatus) -> dict[str, Any]:
    record = status.record
    repair, node = record.repair, record.slurm and record.slurm.node
    return {
        "name": record.machine.name,
        "id": record.machine.id,
        "fleet": record.fleet,
        "cloud": record.machine.cloud,
        "power": record.machine.power,
        "spot": record.machine.spot,
        "private_address": record.machine.private_address,
        "public_address": record.machine.public_address,
        "verdict": record.verdict,
        "urgency": record.verdict and record.urgency,
        "findings": [finding.as_json() for finding in status.findings],
        "needs_attention": status.needs_attention,
        "note": status.note,
        "owed_start": record.owed_start,
        "parked": record.parking is not None,
        "down": record.down and not record.is_stopped_for_idleness,
        "idle": record.is_idle,
        "stopped_for_idleness": record.is_stopped_for_idleness,
        "drained": record.is_drained,
        "cordoned": record.cordon is not None,
        "slurm": node and {"node": node.name, "state": node.state, "reason": node.reason or None},
        "repair": repair and {"remedy": repair.need.remedy, "step": repair.step},
        "awaits_approval": status.request and asdict(status.request),
        "approved_by": record.approval and record.approval.by,
    }


def snapshot_json(snapshot: StatusSnapshot) -> dict[str, Any]:
    at = snapshot.at
    machines = [machine for fleet in snapshot.fleets for machine in _machines_json(fleet, at)]
    unlisted = {"listed_at": None, "age_s": None, "stale": True, "since": None}
    return {
        "machines": [
            *(machine_json(machine) | unlisted for machine in snapshot.abandoned),
            *machines,
        ],
        "fleets": [_fleet_json(fleet, at) for fleet in snapshot.fleets],
        "problems": [problem_json(problem) for problem in snapshot.problems],
        "at": timestamp(at.wall),
        "stale": any(fleet.is_stale for fleet in snapshot.fleets),
        "exit_code": snapshot.exit_code,
    }


def problem_json(problem: Problem) -> dict[str, Any]:
    return {
        "fleet": problem.fleet,
        "code": problem.code,
        "message": problem.message,
        "exit_code": problem.exit_code,
    }


def _machines_json(fleet: FleetStatus, at: Moment) -> list[dict[str, Any]]:
    age = _age_json(fleet, at)
    return [
        machine_json(status)
        | age
        | {
            "stale": fleet.is_out_of_date(status.record.machine.id),
            "since": _timestamp(state_since(status.record), at),
        }
        for status in fleet.machines
    ]


def _age_json(fleet: FleetStatus, at: Moment) -> dict[str, Any]:
    return {
        "listed_at": _timestamp(fleet.state.listed_at, at),
        "age_s": fleet.age and round(fleet.age, 1),
        "stale": fleet.is_stale,
    }


def _fleet_json(fleet: FleetStatus, at: Moment) -> dict[str, Any]:
    holder = fleet.holder
    return {
        "name": fleet.name,
        "cloud": fleet.fleet.cloud,
        "mode": fleet.fleet.mode,
        "holder": holder and {"name": holder.name, "alive": holder.alive},
        **_age_json(fleet, at),
        "stale_after_s": round(fleet.stale_after),
        "live": fleet.is_live,
        "storms": [
            {"code": code, "batch": storm.batch, "failures": storm.failures}
            for code, storm in fleet.state.storms.items()
        ],
        "vacancies": [
            {
                "name": vacancy.name,
                "machine_id": vacancy.machine_id,
                "loss": vacancy.loss,
                "since": _timestamp(vacancy.since, at),
            }
            for vacancy in fleet.vacancies
        ],
        "holds": [
            {
                "machine_id": hold.machine_id,
                "by": hold.by,
                "reason": hold.reason,
                "until": _timestamp(hold.until, at),
            }
            for hold in fleet.holds
        ],
    }


def _timestamp(steady: float | None, at: Moment) -> str | None:
    return timestamp(at.to_wall(steady)) if steady else None
