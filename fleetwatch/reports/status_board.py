"""What `status` shows: alarms first, then the fleets, their machines and the jobs."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rich.text import Text

from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.model.repair import Remedy
from fleetwatch.model.wording import remedy_word
from fleetwatch.notify.messages import with_time
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.policy.status import MachineStatus, Problem, ProblemCode
from fleetwatch.reports import terminal
from fleetwatch.reports.status import FleetStatus, StatusSnapshot, snapshot_json, state_since
from fleetwatch.util.text import duration, plain, plural, precise_duration

_LOUD = "bold reverse red"
_MOST_PROBLEMS = 6  # of one fleet
_MOST_IN_DETAIL = 5
_DOUBTFUL_CODES = (
    ProblemCode.STALE,
    ProblemCode.UNREACHABLE,
    ProblemCode.DAEMON,
    ProblemCode.COMMAND,
)


@dataclass(frozen=True, slots=True)
class StatusBoard:
    """A snapshot and the jobs, perhaps narrowed to the fleets and machines that were named."""

    snapshot: StatusSnapshot
    jobs: Sequence[JobStatus]
    choice: tuple[Collection[str], Collection[str]] | None = None  # fleets, and machines' ids

    def narrowed(self, fleets: Collection[str], machines: Collection[str]) -> "StatusBoard":
        def chosen(among: Sequence[MachineStatus]) -> list[MachineStatus]:
            return [
                machine
                for machine in among
                if machine.record.fleet in fleets or machine.record.machine.id in machines
            ]

        kept = [fleet for fleet in self.snapshot.fleets if fleet.name in fleets]
        for fleet in self.snapshot.fleets:
            if fleet.name not in fleets and (some := chosen(fleet.machines)):
                # Keep only the fleet's problems that make these machines' status unreliable.
                doubts = [problem for problem in fleet.problems if problem.code in _DOUBTFUL_CODES]
                kept.append(replace(fleet, machines=some, problems=doubts))
        snapshot = replace(self.snapshot, fleets=kept, abandoned=chosen(self.snapshot.abandoned))
        jobs = [status for status in self.jobs if status.job.fleet in fleets]
        return StatusBoard(snapshot, jobs, (fleets, machines))

    @property
    def exit_code(self) -> ExitCode:
        of_jobs = [ExitCode.ATTENTION for job in self.jobs if job.needs_attention]
        return worst([self.snapshot.exit_code, *of_jobs])

    @property
    def fingerprint(self) -> object:
        """A value that changes when the board is worth showing again, but not as time passes."""
        snapshot = self.snapshot
        return (
            [
                (fleet.name, fleet.is_live, fleet.has_other_mode, len(fleet.holds))
                for fleet in snapshot.fleets
            ],
            [(problem.fleet, problem.code) for problem in snapshot.problems],
            {_machine_fingerprint(machine) for machine in snapshot.machines},
            [(status.job.phase, status.running, status.note) for status in self.jobs],
        )

    def as_json(self) -> dict[str, Any]:
        return snapshot_json(self.snapshot) | {
            "jobs": [job.as_json() for job in self.jobs],
            "summary": _summary(self),
            "exit_code": self.exit_code,
        }


def _machine_fingerprint(status: MachineStatus) -> object:
    record = status.record
    return record.machine.id, record.machine.power, record.verdict, record.urgency, status.note


def board_text(board: StatusBoard, *, in_full: bool) -> str:
    return terminal.render(lines(board, in_full=in_full))


def board_screen(board: StatusBoard, trouble: str, *, in_full: bool) -> str:
    """As much of the board as fits the terminal, to be drawn over the previous screen."""
    shown = [Text(with_time("Ctrl-C ends this."), "dim")]
    shown += terminal.paragraph(plain(trouble, 1000), _LOUD) if trouble else []
    shown += lines(board, in_full=in_full)
    columns, height = shutil.get_terminal_size()
    if len(shown) > height:
        hidden = plural(len(shown) - height + 1, "more line")
        shown[height - 1 :] = [Text(f"... {hidden}; name a fleet or machines", "dim")]
    for line in shown:
        line.truncate(columns - 1)
    # Move the cursor home and overwrite, since clearing the screen first would flicker.
    return "\x1b[H" + terminal.render(shown).replace("\n", "\x1b[K\n") + "\x1b[J"


def lines(board: StatusBoard, *, in_full: bool) -> Iterator[Text]:
    snapshot = board.snapshot
    for problem in snapshot.problems:
        if problem.code is ProblemCode.STALE:
            said = f"STALE: fleet {problem.fleet}: {problem.message}."
            yield from terminal.paragraph(plain(said, 1000), _LOUD)
    for fleet in snapshot.fleets:
        yield from _fleet(fleet, snapshot, in_full)
    machines = terminal.worst_first(
        [
            _with_progress(machine, snapshot) if machine.note else machine
            for machine in snapshot.machines
        ]
    )
    ages = {fleet.name: _age(fleet) for fleet in snapshot.fleets}
    if machines:
        yield Text()
        yield from terminal.machine_rows(
            machines, in_full=in_full, age=lambda machine: ages.get(machine.record.fleet, "-")
        )
    named_ids = board.choice[1] if board.choice else ()
    named = [machine for machine in machines if machine.record.machine.id in named_ids]
    if in_full or len(named) <= _MOST_IN_DETAIL:
        for machine in named:
            yield Text()
            yield from _detail(machine, snapshot)
    if board.jobs:
        yield Text()
        rows = [
            (status.job.name, status.job.fleet, status.job.phase, str(status.running), status.note)
            for status in board.jobs
        ]
        yield from terminal.columns([("JOB", "FLEET", "STATE", "MEMBERS", "NOTE"), *rows])
    yield Text()
    yield from terminal.paragraph(_summary(board))


def _summary(board: StatusBoard) -> str:
    snapshot = board.snapshot
    machines = snapshot.machines
    waiting = sum(machine.needs_attention for machine in machines)
    owed = sum(machine.record.owed_start for machine in machines)
    jobs = sum(job.needs_attention for job in board.jobs)
    stale = sum(fleet.is_stale for fleet in snapshot.fleets)
    troubled = {
        problem.fleet
        for problem in snapshot.problems
        if problem.exit_code and problem.code is not ProblemCode.STALE
    }
    parts = (
        terminal.status_summary(machines),
        waiting and f"{waiting:,} {'needs' if waiting == 1 else 'need'} attention",
        owed and f"{owed:,} owed a start",
        jobs and f"{plural(jobs, 'job')} {'needs' if jobs == 1 else 'need'} attention",
        troubled and f"{plural(len(troubled), 'fleet')} with a problem",
        stale and f"STALE: what is known of {plural(stale, 'fleet')} is out of date",
        board.exit_code is ExitCode.OK and "Nothing needs attention",
    )
    return ". ".join(str(part) for part in parts if part) + "."


def _fleet(fleet: FleetStatus, snapshot: StatusSnapshot, in_full: bool) -> Iterator[Text]:
    holder, settings = fleet.holder, fleet.fleet
    listed = "never listed" if fleet.age is None else f"listed {precise_duration(fleet.age)} ago"
    yield from terminal.paragraph(
        f"Fleet {fleet.name}: {settings.cloud}, {settings.mode} mode, {listed}", "bold"
    )
    notes = []
    if holder:
        who = (
            "Watched by" if holder.alive else "Nothing is watching it now. The last to watch it was"
        )
        notes.append(f"{who} {holder.name}.")
    for hold in (hold for hold in fleet.holds if hold.machine_id is None):
        term = "until released"
        if hold.until:
            term = f"for {precise_duration(hold.until - snapshot.at.steady)} more"
        reason = f": {hold.reason}" if hold.reason else ""
        notes.append(f"On hold by {hold.by} {term}{reason}.")
    if fleet.is_catching_up:
        notes.append("Watching has only just resumed, so some verdicts may be out of date.")
    if fleet.vacancies:
        notes.append(f"Lost and not replaced yet: {plural(len(fleet.vacancies), 'machine')}.")
    for note in notes:
        yield from terminal.paragraph(plain(note), indent="  ")
    if fleet.has_other_mode:
        said = f"! the daemon is not in {settings.mode} mode; reload it to apply the config"
        yield from terminal.paragraph(said, "yellow", "  ")
    problems = [problem for problem in fleet.problems if problem.code is not ProblemCode.STALE]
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


def _with_progress(machine: MachineStatus, snapshot: StatusSnapshot) -> MachineStatus:
    """Add to the machine's note any repair in progress, and how long its state has lasted."""
    record, note = machine.record, machine.note
    if record.repair:
        need = record.repair.need
        word = remedy_word(need.remedy, record.machine.cloud)
        remedy = "" if need.remedy is Remedy.START else f"{word}: "
        note = f"{remedy}{note}; {need.reason}"
    if began := state_since(record):
        note = f"{note} ({duration(max(snapshot.at.steady - began, 0))} so far)"
    return replace(machine, note=note)


def _detail(machine: MachineStatus, snapshot: StatusSnapshot) -> Iterator[Text]:
    record, now = machine.record, snapshot.at.steady
    vm = record.machine
    yield from terminal.paragraph(plain(vm.name), "bold")
    facts = (vm.id, vm.size, "spot" if vm.spot else "", vm.private_address, vm.public_address)
    said = [(", ".join(filter(None, facts)), "")]
    if record.booted_at and record.verdict:
        said.append((f"Booted {precise_duration(max(now - record.booted_at, 0))} ago.", ""))
    said += [
        (f"{finding.code}: {finding.sentence}", terminal.VERDICT_STYLES[finding.verdict])
        for finding in machine.findings
    ]
    for attempt in record.attempts:
        ago = precise_duration(now - attempt.began)
        remedy = remedy_word(attempt.remedy, vm.cloud)
        said.append((f"A {remedy} {ago} ago, for {attempt.code}: {attempt.ending}.", ""))
    if record.parking and record.parking.until > now:
        said.append((f"Parked for {precise_duration(record.parking.until - now)} more.", ""))
    for fact, style in said:
        yield from terminal.paragraph(plain(fact, 1000), style, "  ")
