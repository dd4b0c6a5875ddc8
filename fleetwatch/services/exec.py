"""`exec`: run one command on many machines at once.

`ExecRequest` checks what was typed before any machine is touched, `choose_targets` finds the
machines, `Execution` runs the command, and `ExecReport` reports the results.
"""

import asyncio
import re
import shlex
import tempfile
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Listing
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.values import Endpoint, parse_host
from fleetwatch.guest.exec import (
    ExecCommand,
    ExecOutcome,
    ExecResult,
    check_identity,
    name_in_archive,
    new_temp_folder,
    pack_archive,
    run_command,
    upload_archive,
)
from fleetwatch.model import names
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.events import Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.hostfile import Placeholders, in_order, named_in, private_address
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.policy import guards, listings
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.services import Progress, Unreachable, UsageError
from fleetwatch.services.arguments import targets_among, user_name
from fleetwatch.services.wording import printable_line
from fleetwatch.ssh.client import SshClient
from fleetwatch.ssh.errors import SshError
from fleetwatch.store.store import Store
from fleetwatch.util.aio import monotonic
from fleetwatch.util.text import decode, duration, plain, plural

_LONGEST_SCRIPT = 1 << 20
_SHELL = re.compile(r"(?:^|[/ ])(?:ba|da|a|k|z)?sh(?:\s|$)")

_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_SUMMARY_WORDS = {
    ExecOutcome.FAILED: "Failed on",
    ExecOutcome.TIMEOUT: "Timed out on",
    ExecOutcome.INTERRUPTED: "Interrupted on",
    ExecOutcome.LOST: "Lost touch with",
    ExecOutcome.UNREACHABLE: "Could not reach",
    ExecOutcome.SKIPPED: "Skipped",
}

_KEEPALIVE_EVERY = 15
_KEEPALIVES_UNANSWERED = 4  # before a machine counts as lost
_PROGRESS_EVERY = 0.5
_NOT_BEGUN = ExecResult(ExecOutcome.INTERRUPTED, "was not run: interrupted")


@dataclass(frozen=True, slots=True)
class ExecRequest:
    """The command or script that was typed, from which each machine's command is made."""

    line: str  # for the shell or, with a script, its arguments
    script: str | None
    title: str  # for the event log; it omits the arguments, which may hold a secret

    @classmethod
    def read(cls, words: Sequence[str], script: Path | None, copies: bool) -> Self:
        if script:
            return cls(shlex.join(words), _read_script(script), plain(script.name, 60))
        # One argument is a line for the shell. Several are quoted, and so passed unchanged.
        line = words[0] if len(words) == 1 else shlex.join(words)
        if not (line.strip() or copies):
            raise UsageError("there is nothing to run; put the command after --, or give --script")
        program = re.match(r"\s*([\w./-]+)(?:\s|$)", line)
        unnamed = "a command" if line else "a copy"
        return cls(line, None, program[1] if program else unnamed)

    def for_machine(self, name: str, placeholders: Placeholders, hosts: str) -> ExecCommand:
        folder = new_temp_folder()
        placeholders = replace(placeholders, hostfile=f"{folder}/hosts")
        line, files = placeholders.expand(self.line), {"hosts": hosts}
        if self.script is not None:
            # Run the script through its interpreter, since /tmp may be mounted noexec.
            first = self.script.partition("\n")[0]
            named = first[2:].strip() if first.startswith("#!") else ""
            interpreter = shlex.join(named.split(maxsplit=1)) or '"$0"'
            # Expand placeholders only in shell scripts: elsewhere `{rank}` may be real syntax.
            is_shell = not named or _SHELL.search(named)
            files["script"] = placeholders.expand(self.script) if is_shell else self.script
            line = f"exec {interpreter} {folder}/script {line}"
        needs_files = self.script is not None or "hostfile" in named_in(self.line)
        variables = {**placeholders.variables, "FLEETWATCH_MACHINE": name}
        return ExecCommand(line, variables, folder, files, needs_files)


def _read_script(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_LONGEST_SCRIPT + 1)
    except OSError as error:
        message = f"--script {path} cannot be read ({error.strerror}); correct the path"
        raise UsageError(plain(message)) from None
    not_text = UsageError(
        plain(f"--script {path} is not text, or is over 1 MiB; send it with --copy")
    )
    try:
        text = decode(raw, "surrogateescape")  # so that the guest gets any stray bytes as they are
    except UnicodeDecodeError:
        raise not_text from None
    if len(raw) > _LONGEST_SCRIPT or "\0" in text:
        raise not_text
    text = text.replace("\r\n" if "\n" in text else "\r", "\n")
    if not text.strip():
        raise UsageError(plain(f"--script {path} is empty; name another"))
    return text


@contextmanager
def pack_copies(paths: Sequence[Path]) -> Iterator[IO[bytes] | None]:
    """One archive of all that --copy names, or None if it names nothing."""
    if not paths:
        yield None
        return
    names = [name_in_archive(path) for path in paths]
    for path, name in zip(paths, names, strict=True):
        if not name or names.count(name) > 1:
            raise UsageError(plain(f"--copy {path} has no name of its own; copy it separately"))
        if path.is_fifo() or path.is_char_device() or path.is_block_device() or path.is_socket():
            raise UsageError(
                plain(f"--copy {path} is not a file or folder; save it to a file first")
            )
    with tempfile.TemporaryFile() as archive:
        try:
            pack_archive(paths, archive)
        except OSError as error:
            what = error.filename or f"the archive in {tempfile.gettempdir()}"
            raise UsageError(plain(f"--copy failed on {what}: {error.strerror or error}")) from None
        yield archive


@dataclass(frozen=True, slots=True)
class ExecTarget:
    """A machine that was named, and where to reach it."""

    machine: Machine
    fleet: Fleet
    reach: Endpoint | str  # a string says why the machine is skipped


async def choose_targets(
    names: Sequence[str], config: Config, store: Store, now: float, include_held: bool
) -> list[ExecTarget]:
    """The clouds are listed afresh, since a stored address may now be another machine's."""
    fleets = {fleet.name: fleet for fleet in config.fleet}
    prefixes = {name.partition("/")[0] for name in names}
    listed = await _list_fleets(config.fleet, prefixes if prefixes <= fleets.keys() else fleets)
    meant = targets_among(names, listed, "; `fleetwatch sweep --dry-run` lists the machines")
    situations = {}
    for name in {target.fleet for target in meant}:
        if fleets[name].by_api_alone:
            raise UsageError(f"fleet {name} is watched without SSH, so nothing can be run on it")
        holds = (await store.inbox.snapshot(name)).holds
        restrictions = Restrictions(fleets[name], config.fleet, holds)
        situations[name] = Situation(fleets[name], now, restrictions=restrictions)
    records = {record.machine.id: record for target in meant for record in target.records}
    targets = []
    for record in in_order(records.values()):
        situation = replace(situations[record.fleet], machine=record.machine)
        reach = _endpoint_or_reason(record, situation, include_held)
        targets.append(ExecTarget(record.machine, situation.fleet, reach))
    return targets


def _endpoint_or_reason(
    record: MachineRecord, situation: Situation, include_held: bool
) -> Endpoint | str:
    machine, ssh = record.machine, situation.fleet.ssh
    if machine.power is not Power.RUNNING:
        return f"it is {machine.power}"
    if overlap := guards.check_overlap(situation.overlapping_fleets):
        return overlap.reason
    if not include_held and (hold := guards.check_hold(record, situation)):
        return f"{hold.reason}; --include-held overrides that"
    if not private_address(machine):
        return "the cloud gives it no private address"
    try:
        return parse_host(ssh.address_of(machine) or "")
    except ValueError:
        return f"the cloud gives it no {ssh.address} address"


async def _list_fleets(
    fleets: Sequence[Fleet], wanted: Collection[str]
) -> dict[str, list[MachineRecord]]:
    accounts: dict[Hashable, list[Fleet]] = {}
    for fleet in fleets:
        if fleet.name in wanted:
            accounts.setdefault(fleet.account, []).append(fleet)
    listed = {}
    for by_fleet in await asyncio.gather(*map(_list_account, accounts.values())):
        for name, found in by_fleet.items():
            if isinstance(found, CloudFailure):
                raise Unreachable(
                    f"nothing was run: fleet {name} cannot be listed: {found.message}"
                )
            listed[name] = [
                MachineRecord(name, machine) for machine in found if machine.power is not Power.GONE
            ]
    return listed


async def _list_account(fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
    cloud = clouds.connect(fleets[0])
    try:
        return await cloud.list(fleets)
    finally:
        await cloud.close()


@dataclass(frozen=True, slots=True)
class MachineResult:
    """The command's result on one machine."""

    target: ExecTarget
    result: ExecResult
    rank: int | None = None
    seconds: float | None = None

    def as_json(self) -> dict[str, Any]:
        machine, result = self.target.machine, self.result
        return {
            "name": machine.name,
            "id": machine.id,
            "fleet": self.target.fleet.name,
            "rank": self.rank,
            "outcome": result.outcome,
            "note": result.note,
            "exit_code": result.status,
            "stdout": result.stdout,
            "stderr": result.stderr,
            "truncated": result.truncated,
            "seconds": self.seconds and round(self.seconds, 2),
        }


class ExecReport:
    """The command's results on all machines. Identical results are shown once."""

    def __init__(self, machines: Sequence[MachineResult], seconds: float) -> None:
        self._machines, self._seconds = machines, seconds
        label = names.display_names([machine.target.machine for machine in machines])
        self._by_result: dict[ExecResult, list[str]] = {}
        self._by_outcome: dict[ExecOutcome, list[str]] = {outcome: [] for outcome in ExecOutcome}
        for machine in machines:
            name = label[machine.target.machine.id]
            self._by_result.setdefault(machine.result, []).append(name)
            self._by_outcome[machine.result.outcome].append(name)
        self._succeeded = len(self._by_outcome[ExecOutcome.OK])

    @property
    def exit_code(self) -> ExitCode:
        all_done = self._machines and self._succeeded == len(self._machines)
        return ExitCode.OK if all_done else ExitCode.ATTENTION

    @property
    def summary(self) -> str:
        if not self._machines:
            return f"Nothing was run: {listings.NO_MACHINE_MATCHES}."
        total = plural(len(self._machines), "machine")
        parts = [f"Done on {self._succeeded:,} of {total} in {duration(self._seconds)}"]
        parts += [
            f"{words} {names.as_ranges(self._by_outcome[outcome])}"
            for outcome, words in _SUMMARY_WORDS.items()
            if self._by_outcome[outcome]
        ]
        return ". ".join(parts) + "."

    def paragraphs(self) -> Iterator[str]:
        """One for each different result, with the failures last."""
        order = list(ExecOutcome)
        for result in sorted(self._by_result, key=lambda result: order.index(result.outcome)):
            machines = self._by_result[result]
            number = f" ({len(machines):,})" if len(machines) > 1 else ""
            heading = f"{names.as_ranges(machines)}{number}: {plain(result.note)}"
            output = _output_lines(result.stdout, "  ") + _output_lines(result.stderr, "! ")
            yield "\n".join([heading, *output])

    def as_json(self) -> dict[str, Any]:
        machines = [machine.as_json() for machine in self._machines]
        return {"machines": machines, "summary": self.summary, "exit_code": self.exit_code}


def _output_lines(text: str, margin: str) -> list[str]:
    """The margin keeps a guest's line from being mistaken for one of our headings."""
    lines = _COLOURS.sub("", text).removesuffix("\n").split("\n") if text else []
    return [margin + printable_line(line) for line in lines]


class Execution:
    """One run of a command on its targets. A command that may have started is never retried."""

    def __init__(
        self,
        request: ExecRequest,
        targets: Sequence[ExecTarget],
        *,
        archive: IO[bytes] | None,  # to be unpacked first
        folder: str | None,  # where to unpack the archive
        timeout: float | None,
    ) -> None:
        self._request, self._targets = request, targets
        self._archive, self._folder, self._timeout = archive, folder, timeout
        self._stop = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[MachineResult]] = {}  # by machine id
        self._begun: set[str] = set()  # ids of the machines where the command may be running

    async def log(self, store: Store, at: Moment) -> None:
        """Store an event for each fleet, to say who runs what."""
        reached = [target for target in self._targets if isinstance(target.reach, Endpoint)]
        for fleet, machines in Counter(target.fleet.name for target in reached).items():
            reason = f"{user_name()} runs {self._request.title} on {plural(machines, 'machine')}"
            where = names.as_ranges(
                target.machine.name for target in reached if target.fleet.name == fleet
            )
            event = Event("order.given", fleet, code="exec", reason=reason, evidence={"on": where})
            await store.inbox.write_documents(fleet, [], [event], at)

    async def run(self, store: Store, progress: Progress) -> ExecReport:
        client, began = SshClient(store), monotonic()
        ranked = [
            (target, target.reach) for target in self._targets if isinstance(target.reach, Endpoint)
        ]
        addresses = [private_address(target.machine) or "" for target, _ in ranked]
        hosts = "".join(f"{address}\n" for address in addresses)

        async def run_one(rank: int, target: ExecTarget, endpoint: Endpoint) -> MachineResult:
            command = self._request.for_machine(
                target.machine.name, Placeholders(addresses[0], rank, len(ranked)), hosts
            )
            try:
                result = await self._run_on(client, target, endpoint, command)
            except asyncio.CancelledError:
                result = _NOT_BEGUN
            return MachineResult(target, result, rank, monotonic() - began)

        self._tasks = {
            target.machine.id: asyncio.create_task(run_one(rank, target, endpoint))
            for rank, (target, endpoint) in enumerate(ranked)
        }
        await self._show_until_done(progress, began)
        results = [self._result_of(target) for target in self._targets]
        await client.close()
        return ExecReport(results, monotonic() - began)

    def interrupt(self) -> None:
        """Stop the command where it is running, and do not start it on the other machines."""
        self._stop.set()
        for machine_id in self._tasks.keys() - self._begun:
            self._tasks[machine_id].cancel()

    async def _show_until_done(self, progress: Progress, began: float) -> None:
        tasks, label = (
            self._tasks,
            names.display_names([target.machine for target in self._targets]),
        )
        while running := [
            label[machine_id] for machine_id, task in tasks.items() if not task.done()
        ]:
            doing = "Ending it" if self._stop.is_set() else "Running"
            where = f"{len(running):,} of {len(tasks):,}: {names.as_ranges(running)}"
            progress.show(f"{doing} on {where}", monotonic() - began, in_pipes=False)
            await asyncio.wait(tasks.values(), timeout=_PROGRESS_EVERY)

    def _result_of(self, target: ExecTarget) -> MachineResult:
        if task := self._tasks.get(target.machine.id):
            return task.result()
        return MachineResult(target, ExecResult(ExecOutcome.SKIPPED, f"skipped: {target.reach}"))

    async def _run_on(
        self, client: SshClient, target: ExecTarget, endpoint: Endpoint, command: ExecCommand
    ) -> ExecResult:
        key = target.machine.id
        async with AsyncExitStack() as stack:
            try:
                opening = client.connection(key, endpoint, target.fleet.ssh)
                connection = await stack.enter_async_context(opening)
            except SshError as error:
                return ExecResult(ExecOutcome.UNREACHABLE, f"was not reached: {error}")
            limit = target.fleet.ssh.probe_timeout
            if why := await check_identity(connection, target.machine, limit):
                return ExecResult(ExecOutcome.UNREACHABLE, f"was not reached: {why}")
            connection.set_keepalive(_KEEPALIVE_EVERY, _KEEPALIVES_UNANSWERED)
            began, seconds = monotonic(), self._timeout
            if self._archive:
                try:
                    async with asyncio.timeout(seconds):
                        why = await upload_archive(connection, self._archive, self._folder or ".")
                except TimeoutError:
                    return ExecResult(ExecOutcome.TIMEOUT, "was not run: the copy ran out of time")
                if why:
                    return ExecResult(ExecOutcome.FAILED, f"was not run: the copy failed: {why}")
                seconds = seconds and max(seconds - (monotonic() - began), 0.001)
            self._begun.add(key)
            return await run_command(connection, command, seconds, self._stop)
