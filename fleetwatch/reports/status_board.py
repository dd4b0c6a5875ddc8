"""What `status` shows: alarms first, then the fleets, their machines and the jobs."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.model.repair import Remedy
from fleetwatch.notify.messages import with_time
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.policy.status import MachineStatus, Problem, ProblemCode
from fleetwatch.reports import status, terminal
from fleetwatch.reports.status import FleetStatus, StatusSnapshot, state_since
from fleetwatch.util.text import duration, plain, plural, precise_duration

_LOUD = "bold reverse red"
_MOST_PROBLEMS = 6  # of one fleet
_MOST_IN_DETAIL = 5
_DOUBTS = (ProblemCode.STALE, ProblemCode.UNREACHABLE, ProblemCode.DAEMON, ProblemCode.COMMAND)


@dataclass(frozen=True, slots=True)
class StatusBoard:
    snapshot: StatusSnapshot
    jobs: Sequence[JobStatus]
    choice: tuple[Collection[str], Collection[str]] | None = None  # fleets, and machines' ids

    def narrowed(self, fleets: Collection[str], machines: Collection[str]) -> "StatusBoard":
        def chosen(among: Sequence[MachineStatus]) -> list[MachineStatus]:
            return [
                each
                for each in among
                if each.record.fleet in fleets or each.record.machine.id in machines
            ]

        kept = [each for each in self.snapshot.fleets if each.name in fleets]
        for fleet in self.snapshot.fleets:
            if fleet.name not in fleets and (some := chosen(fleet.machines)):
                # Of its fleet's problems, only those that put what is known of it in doubt.
                doubts = [each for each in fleet.problems if each.code in _DOUBTS]
                kept.append(replace(fleet, machines=some, problems=doubts))
        shot = replace(self.snapshot, fleets=kept, abandoned=chosen(self.snapshot.abandoned))
        jobs = [each for each in self.jobs if each.job.fleet in fleets]
        return StatusBoard(shot, jobs, (fleets, machines))

    @property
    def exit_code(self) -> ExitCode:
        of_jobs = [ExitCode.ATTENTION for job in self.jobs if job.needs_attention]
        return worst([self.snapshot.exit_code, *of_jobs])

    @property
    def fingerprint(self) -> object:
        """All that matters, and nothing that merely ages."""
        shot = self.snapshot
        return (
            [
                (each.name, each.is_live, each.has_other_mode, len(each.holds))
                for each in shot.fleets
            ],
            [(each.fleet, each.code) for each in shot.problems],
            {
                (record.machine.id, record.machine.power, record.verdict, record.urgency, each.note)
                for each in shot.machines
                for record in [each.record]
            },
            [(each.job.phase, each.running, each.note) for each in self.jobs],
        )

    def as_json(self) -> dict[str, Any]:
        return status.snapshot_json(self.snapshot) | {
            "jobs": [each.as_json() for each in self.jobs],
            "summary": summary(self),
            "exit_code": self.exit_code,
        }


def board_text(board: StatusBoard, *, in_full: bool) -> str:
    return terminal.render(lines(board, in_full=in_full))


def board_screen(board: StatusBoard, trouble: str, *, in_full: bool) -> str:
    """As much as fits the terminal, to be drawn over the last reading."""
    shown = [Text(with_time("Ctrl-C ends this."), "dim")]
    shown += terminal.paragraph(plain(trouble, 1000), _LOUD) if trouble else []
    shown += lines(board, in_full=in_full)
    columns, height = shutil.get_terminal_size()
    if len(shown) > height:
        hidden = plural(len(shown) - height + 1, "more line")
        shown[height - 1 :] = [Text(f"... {hidden}; name a fleet or machines", "dim")]
    for line in shown:
        line.truncate(columns - 1)
    # Home, and overwrite: clearing the screen first would flicker.
    return "\x1b[H" + terminal.render(shown).replace("\n", "\x1b[K\n") + "\x1b[J"


def lines(board: StatusBoard, *, in_full: bool) -> Iterator[Text]:
    shot = board.snapshot
    for problem in shot.problems:
        if problem.code is ProblemCode.STALE:
            said = f"STALE: fleet {problem.fleet}: {problem.message}."
            yield from terminal.paragraph(plain(said, 1000), _LOUD)
    for fleet in shot.fleets:
        yield from _fleet(fleet, shot, in_full)
    machines = terminal.worst_first(
        [_timed(each, shot) if each.note else each for each in shot.machines]
    )
    ages = {fleet.name: _age(fleet) for fleet in shot.fleets}
    if machines:
        yield Text()
        yield from terminal.machine_rows(
            machines, in_full=in_full, age=lambda each: ages.get(each.record.fleet, "-")
        )
    named = [
        each for each in machines if board.choice and each.record.machine.id in board.choice[1]
    ]
    for machine in named if in_full or len(named) <= _MOST_IN_DETAIL else ():
        yield Text()
        yield from _detail(machine, shot)
    if board.jobs:
        yield Text()
        rows = [
            (each.job.name, each.job.fleet, each.job.phase, str(each.running), each.note)
            for each in board.jobs
        ]
        yield from terminal.columns([("JOB", "FLEET", "STATE", "MEMBERS", "NOTE"), *rows])
    yield Text()
    yield from terminal.paragraph(summary(board))


def summary(board: StatusBoard) -> str:
    shot = board.snapshot
    machines = shot.machines
    waiting = sum(each.needs_attention for each in machines)
    owed = sum(each.record.owed_start for each in machines)
    jobs = sum(each.needs_attention for each in board.jobs)
    stale = sum(each.is_stale for each in shot.fleets)
    troubled = {
        each.fleet
        for each in shot.problems
        if each.exit_code and each.code is not ProblemCode.STALE
    }
    parts = (
        terminal.status_summary(machines),
        waiting and f"{waiting:,} need{'s' * (waiting == 1)} attention",
        owed and f"{owed:,} owed a start",
        jobs and f"{plural(jobs, 'job')} in trouble",
        troubled and f"{plural(len(troubled), 'fleet')} in trouble",
        stale and f"STALE: what is known of {plural(stale, 'fleet')} is out of date",
        board.exit_code is ExitCode.OK and "Nothing needs attention",
    )
    return ". ".join(str(part) for part in parts if part) + "."


def _fleet(fleet: FleetStatus, shot: StatusSnapshot, in_full: bool) -> Iterator[Text]:
    holder, settings = fleet.holder, fleet.fleet
    listed = "never listed" if fleet.age is None else f"listed {precise_duration(fleet.age)} ago"
    yield from terminal.paragraph(
        f"Fleet {fleet.name}: {settings.cloud}, {settings.mode} mode, {listed}", "bold"
    )
    notes = []
    if holder:
        who = "Held by" if holder.alive else "Nobody holds it now. The last was"
        notes.append(f"{who} {holder.name}.")
    for hold in (each for each in fleet.holds if each.machine_id is None):
        term = (
            f"for {precise_duration(hold.until - shot.at.steady)} more"
            if hold.until
            else "until released"
        )
        notes.append(f"On hold by {hold.by} {term}{f': {hold.reason}' if hold.reason else ''}.")
    if fleet.is_catching_up:
        notes.append("Watching has only just resumed, so a verdict may be from before.")
    if fleet.vacancies:
        notes.append(f"Not replaced: {plural(len(fleet.vacancies), 'machine')} that it has lost.")
    for note in notes:
        yield from terminal.paragraph(plain(note), indent="  ")
    if fleet.has_other_mode:
        said = f"! the daemon is not in {settings.mode} mode; reload it to apply the config"
        yield from terminal.paragraph(said, "yellow", "  ")
    problems = [each for each in fleet.problems if each.code is not ProblemCode.STALE]
    shown = problems if in_full else problems[:_MOST_PROBLEMS]
    for problem in shown:
        yield from _problem(problem)
    if len(problems) > len(shown):
        yield Text(f"  ! and {len(problems) - len(shown):,} more; --all shows them", "red")


def _problem(problem: Problem) -> list[Text]:
    style = "red" if problem.exit_code else "yellow"
    return terminal.paragraph(plain(f"! {problem.message}", 1000), style, "  ")


def _age(fleet: FleetStatus) -> terminal.Cell:
    age = "-" if fleet.age is None else duration(fleet.age)
    return (f"{age}!", "bold red") if fleet.is_stale else age


def _timed(machine: MachineStatus, shot: StatusSnapshot) -> MachineStatus:
    """Its note gains the repair that is running, and how long this has lasted."""
    record, note = machine.record, machine.note
    if record.repair:
        need = record.repair.need
        remedy = "" if need.remedy is Remedy.START else f"{need.remedy}: "
        note = f"{remedy}{note}; {need.reason}"
    if began := state_since(record):
        note = f"{note} ({duration(max(shot.at.steady - began, 0))} so far)"
    return replace(machine, note=note)


def _detail(machine: MachineStatus, shot: StatusSnapshot) -> Iterator[Text]:
    record, now = machine.record, shot.at.steady
    vm = record.machine
    yield from terminal.paragraph(plain(vm.name), "bold")
    facts = (vm.id, vm.size, "spot" * vm.spot, vm.private_address, vm.public_address)
    said = [(", ".join(filter(None, facts)), "")]
    if record.booted_at and record.verdict:
        said.append((f"Booted {precise_duration(max(now - record.booted_at, 0))} ago.", ""))
    said += [
        (f"{f.code}: {f.sentence}", terminal.VERDICT_STYLES[f.verdict]) for f in machine.findings
    ]
    said += [
        (
            f"A {each.remedy} {precise_duration(now - each.began)} ago, for {each.code}: {each.ending}.",
            "",
        )
        for each in record.attempts
    ]
    if record.parking and record.parking.until > now:
        said.append((f"Parked for {precise_duration(record.parking.until - now)} more.", ""))
    for fact, style in said:
        yield from terminal.paragraph(plain(fact, 1000), style, "  ")
