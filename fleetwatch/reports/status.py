"""How the fleets stand, from the config and the store alone. It needs no engine and no lease.

A record is stored only when it changes, so a machine's is as old as its fleet's latest listing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.alarm import CUT_SHORT, HOLDERS_ALARMS, Alarm, Cause
from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold
from fleetwatch.model.record import Record
from fleetwatch.model.text import length
from fleetwatch.model.vacancy import VACANCIES, Vacancy
from fleetwatch.model.watch import WATCHES
from fleetwatch.policy import launches, problems
from fleetwatch.policy.problems import Problem, ProblemCode
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.policy.standing import Standing, abandoned, standing
from fleetwatch.reports import renames
from fleetwatch.reports.coverage import daemon_stale_after, sweep_stale_after
from fleetwatch.store.leases import Holder
from fleetwatch.store.store import Store


@dataclass(frozen=True, slots=True)
class FleetStatus:
    fleet: Fleet
    state: FleetRecord
    holder: Holder | None
    age: float | None  # of its latest listing that worked; None if there was none
    stale_after: float
    machines: Sequence[Standing]
    vacancies: Sequence[Vacancy]
    holds: Sequence[Hold]  # that stand, on it or on its machines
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
        """Whether the daemon that holds it last listed it in another mode than the config's."""
        is_daemon = self.holder is not None and self.holder.is_daemon
        repairs = self.state.repairing_since is not None
        return self.is_live and is_daemon and repairs != (self.fleet.mode == "repair")

    @property
    def is_live(self) -> bool:
        """Whether its machines are being probed each interval."""
        return self.holder is not None and self.holder.alive and not self.is_out_of_date()

    def is_out_of_date(self, machine_id: str | None = None) -> bool:
        """Whether what is stored of the fleet, or of this machine, may no longer be so."""
        return self.is_stale or any(
            alarm.cause is Cause.STORE or machine_id in alarm.machine_ids for alarm in self.alarms
        )


@dataclass(frozen=True, slots=True)
class Snapshot:
    at: Moment
    fleets: Sequence[FleetStatus]
    abandoned: Sequence[Standing]  # left off or drained by a fleet that is no longer in the config

    @property
    def machines(self) -> list[Standing]:
        return [*self.abandoned, *(each for fleet in self.fleets for each in fleet.machines)]

    @property
    def problems(self) -> list[Problem]:
        return [each for fleet in self.fleets for each in fleet.problems]

    @property
    def exit_code(self) -> ExitCode:
        waiting = any(each.needs_attention for each in self.machines)
        of_machines = ExitCode.ATTENTION if waiting else ExitCode.OK
        return worst([of_machines, *(each.exit_code for each in self.problems)])


async def take_snapshot(fleets: Sequence[Fleet], store: Store, at: Moment) -> Snapshot:
    """`fleets` are all that the config has."""
    holders = await store.holders()
    holds = [each for each in (await store.desk.tray("")).holds if each.stands(at.steady)]
    for hold, heirs in (await renames.heirs(holds, fleets, store)).items():
        holds = [*(replace(hold, fleet=heir) for heir in heirs), *holds]
    published = await store.leases.alarms()
    statuses = [
        await _status(fleet, fleets, holders.get(fleet.name), holds, published, store, at)
        for fleet in fleets
    ]
    debts = await store.debts_outside([fleet.name for fleet in fleets])
    return Snapshot(at, statuses, [abandoned(record) for record in debts])


def since(record: Record) -> float | None:
    """When it came to stand as it does, by the steady clock, if that is known."""
    if record.repair and not (record.outage and not record.repair.owes_start):
        return record.repair.began
    if record.outage:
        return record.outage.since if record.outage.witnessed else None
    if record.faults:
        return record.faulty_since
    return record.booting_since


async def _status(
    fleet: Fleet,
    fleets: Sequence[Fleet],
    holder: Holder | None,
    holds: Sequence[Hold],
    published: Sequence[Alarm],
    store: Store,
    at: Moment,
) -> FleetStatus:
    state, records = await store.load(fleet.name)
    ids = {record.machine.id for record in records}
    held = {
        each.machine_id: each
        for each in holds
        if (each.machine_id in ids if each.machine_id else each.fleet == fleet.name)
    }
    restrictions = Restrictions(fleet, fleets, holds)
    situation = Situation(fleet, at.steady, state, restrictions=restrictions)

    alarms = [alarm for alarm in published if alarm.fleet == fleet.name]
    alarms += (await store.papers(fleet.name, CUT_SHORT)).values()
    if holder and holder.alive:
        alarms += (await store.papers(fleet.name, HOLDERS_ALARMS)).values()
    unwatched = {key: alarm.message for alarm in alarms for key in alarm.machine_ids}

    def judged(record: Record) -> Standing:
        if message := unwatched.get(record.machine.id):
            return Standing(
                record, True, f"not being watched, so this may be out of date: {message}"
            )
        return standing(record, replace(situation, machine=record.machine))

    vacancies = (await store.papers(fleet.name, VACANCIES)).values()
    status = FleetStatus(
        fleet,
        state,
        holder,
        age=None if state.listed_at is None else max(at.steady - state.listed_at, 0),
        stale_after=await _stale_after(fleet, state, holder, store),
        machines=[judged(record) for record in records],
        vacancies=[each for each in vacancies if each.successor not in ids],
        holds=list(held.values()),
        alarms=alarms,
    )
    catching_up = status.is_live and await _has_just_resumed(fleet, state, store, at)
    return replace(status, problems=list(_problems(status, situation)), is_catching_up=catching_up)


async def _has_just_resumed(fleet: Fleet, state: FleetRecord, store: Store, at: Moment) -> bool:
    """Until a round of probes has had its time, a verdict may date from before the absence."""
    watch, a_round = state.watch, fleet.ssh.connect_timeout + fleet.ssh.probe_timeout
    if watch is None or at.wall - watch.began > a_round:
        return False
    watches = await store.history.watches(fleet.name)
    earlier = [each.ended for each in watches if each.began < watch.began]
    return bool(earlier) and watch.began - max(earlier) > daemon_stale_after(fleet)


async def _stale_after(
    fleet: Fleet, state: FleetRecord, holder: Holder | None, store: Store
) -> float:
    if holder and holder.is_daemon:
        return daemon_stale_after(fleet)
    starts = sorted(map(float, await store.history.keys(fleet.name, WATCHES)))
    starts += [state.watch.began] if state.watch else []
    return max(sweep_stale_after(starts), daemon_stale_after(fleet))


def _problems(status: FleetStatus, situation: Situation) -> Iterator[Problem]:
    name, state = status.name, status.state
    yield from (problems.of_alarm(name, alarm) for alarm in status.alarms)
    if status.is_stale:
        yield Problem(name, _staleness(status, situation.now), code=ProblemCode.STALE)
    if state.failure:
        message = f"its last listing failed: {state.failure.message}"
        yield Problem(name, message, ExitCode.UNREACHABLE, ProblemCode.UNREACHABLE)
    yield from problems.of_fleet(status.fleet, state)
    for vacancy in status.vacancies:
        if said := launches.concern(vacancy, situation):
            yield Problem(name, said, code=ProblemCode.VACANCY)


def _staleness(status: FleetStatus, now: float) -> str:
    holder, state = status.holder, status.state
    lately = "yet" if status.age is None else f"for {length(status.age)}"
    if state.failure and now - state.tried_at <= status.stale_after:
        return f"its cloud has not listed it {lately}"
    if holder and holder.alive:
        return f"{holder.name} holds it, but has not listed it {lately}; see whether it is stuck"
    return f"no fleetwatch has looked at it {lately}; start `fleetwatch run`, or run a sweep"
