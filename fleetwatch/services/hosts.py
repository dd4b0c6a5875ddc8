"""`hosts`: list the machines that are fit for work just now, and write their host file.

`wait` reads a fleet and writes its hosts in the same way, so it builds on this module.
"""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from fleetwatch import app
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.engine.engine import Engine
from fleetwatch.model import hostfile, names
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.hostfile import HostfileEntry, HostfileFormat
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Hold
from fleetwatch.policy import listings, wait
from fleetwatch.policy.status import machine_status
from fleetwatch.policy.wait import FleetReadiness, WaitContext
from fleetwatch.reports import status
from fleetwatch.services import Unreachable, UsageError
from fleetwatch.store.database import StoreError
from fleetwatch.store.store import Store
from fleetwatch.util.text import plain, plural

# Makes a dry run of the engine on one fleet, as `dry_runner` does.
DryRunner = Callable[[Fleet], AbstractAsyncContextManager[Engine]]


class ViewSource(Enum):
    """Where a view comes from."""

    STORE = auto()  # the stored records, which may be old
    OWN_ROUND = auto()  # this process has just listed and probed every machine
    FAILED_ROUND = auto()  # this process has just tried to list and probe, and failed


@dataclass(frozen=True, slots=True)
class FleetView:
    """A fleet's machines and holds at one moment."""

    records: tuple[MachineRecord, ...] = ()
    fleet_record: FleetRecord = field(default_factory=FleetRecord)
    holds: tuple[Hold, ...] = ()
    error: str | None = None  # why this view cannot be relied on
    source: ViewSource = ViewSource.STORE


@dataclass(frozen=True, slots=True)
class HostList:
    """A fleet as `wait` or `hosts` last saw it."""

    context: WaitContext
    readiness: FleetReadiness
    exit_code: ExitCode
    summary: str
    notes: Sequence[str] = ()
    extra_json: Mapping[str, Any] = field(default_factory=dict)

    @property
    def handed_over(self) -> Sequence[MachineRecord]:
        """The fit machines if there are enough of them, and otherwise none."""
        return self.readiness.fit if self.exit_code is ExitCode.OK else ()

    def explanation(self, *, with_lacks: bool) -> list[str]:
        lacking = describe_lacks(self.readiness, in_detail=True) if with_lacks else []
        return [*lacking, *self.notes, self.summary]

    def as_json(self, host_file: "HostFile") -> dict[str, Any]:
        context, readiness = self.context, self.readiness
        machines = [
            status.machine_json(machine_status(record, context.situation(record)))
            | {"good": lack is None, "lacks": lack}
            for record, lack in (*((fit, None) for fit in readiness.fit), *readiness.unfit)
        ]
        return {
            **self.extra_json,
            "fleet": context.fleet.name,
            "machines": machines,
            "hosts": [host.address for host in host_file.hosts(self)],
            "hostfile": str(host_file.path) if self.handed_over and host_file.path else None,
            "summary": self.summary,
            "exit_code": self.exit_code,
        }


@dataclass(frozen=True, slots=True)
class HostFile:
    """Where and how the hosts are to be written."""

    path: Path | None  # None: print the hosts instead
    form: HostfileFormat
    slots: int | None

    def check(self) -> None:
        """Refuse a bad path or format now, and not after a long wait."""
        if self.slots and self.form in (HostfileFormat.PLAIN, HostfileFormat.ANSIBLE):
            raise UsageError(f"the {self.form} format has no slots; add a --format such as openmpi")
        if self.path:
            with _temporary_file_beside(self.path):
                pass

    def hosts(self, found: HostList) -> list[HostfileEntry]:
        return [self._host(record, found.context.fleet) for record in found.handed_over]

    def text(self, found: HostList) -> str:
        return hostfile.render(self.hosts(found), self.form, found.context.fleet.name)

    def write(self, found: HostList) -> None:
        if self.path and found.handed_over:
            _write_atomically(self.path, self.text(found))

    def _host(self, record: MachineRecord, fleet: Fleet) -> HostfileEntry:
        host = hostfile.host_of(record, self.slots)
        assert host  # a machine with no address is not fit
        typed = parse_host(record.machine.private_address or "")
        return replace(host, user=typed.user or fleet.ssh.user, port=typed.port or fleet.ssh.port)


async def list_fit_hosts(fleet: Fleet, config: Config) -> HostList:
    async with AsyncExitStack() as stack:
        resources = None
        with suppress(StoreError):  # there may be no store yet; the dry run reports any other fault
            resources = await stack.enter_async_context(app.open_resources(config, create=False))
        view = await fresh_view(dry_runner(config), fleet, resources.store if resources else None)
    if view.error:
        raise Unreachable(f"fleet {fleet.name} cannot be read: {view.error}")
    now = resources.clock().steady if resources else time.time()
    context = wait.WaitContext(fleet, now, view.records, view.holds, config.fleet)
    readiness = wait.assess_fleet(context, at_least=1)
    listed = len(readiness.fit) + len(readiness.unfit)
    summary = f"{len(readiness.fit):,} good, of {plural(listed, 'machine')}."
    if not listed:
        summary = f"Fleet {fleet.name} is empty: {listings.NO_MACHINE_MATCHES}."
    return HostList(
        context, readiness, ExitCode.OK if readiness.is_enough else ExitCode.ATTENTION, summary
    )


async def stored_view(store: Store, fleet: Fleet) -> FleetView:
    """The stored records, with the orders that are still in the inbox applied to them."""
    # Read the inbox before the records, or an order that moves between them is missed.
    snapshot = await store.inbox.snapshot(fleet.name)
    fleet_record, records = await store.load(fleet.name)
    for pending in snapshot.pending_orders:
        records = [
            replace(record, order=pending.order)
            if pending.machine_id in (None, record.machine.id)
            else record
            for record in records
        ]
    error = fleet_record.failure.message if fleet_record.failure else None
    return FleetView(tuple(records), fleet_record, snapshot.holds, error)


async def fresh_view(dry_run: DryRunner, fleet: Fleet, store: Store | None) -> FleetView:
    """List and probe by a dry run of the engine, which needs no lease and changes nothing."""
    async with dry_run(fleet) as engine:
        await engine.settled(follow_through=False)
        seen, error = engine.records(), engine_error(engine)
    known = await stored_view(store, fleet) if store else FleetView()
    by_id = {record.machine.id: record for record in known.records}
    records = (
        wait.with_pending_work(record, by_id.get(record.machine.id), fleet, known.fleet_record)
        for record in seen
    )
    return replace(known, records=tuple(records), error=error)


def dry_runner(config: Config) -> DryRunner:
    return lambda fleet: app.dry_run_engine(
        config.model_copy(update={"fleet": (fleet,)}), lambda _: None
    )


def engine_error(engine: Engine) -> str | None:
    """Why the engine's records cannot be relied on, if they cannot."""
    serious = (
        problem
        for problem in engine.problems()
        if problem.urgent or problem.exit_code is ExitCode.UNREACHABLE
    )
    return next((problem.message for problem in serious), None)


def describe_lacks(readiness: FleetReadiness, *, in_detail: bool = False) -> list[str]:
    """One line for each reason why machines are unfit, with the names of those machines."""
    unfit = [record for record, _ in readiness.unfit]
    label = names.display_names([record.machine for record in (*readiness.fit, *unfit)])
    lacking: dict[str, list[MachineRecord]] = {}
    for record, lack in readiness.unfit:
        lacking.setdefault(lack, []).append(record)
    lines = []
    for lack, records in lacking.items():
        causes = [
            finding.message
            for finding in records[0].findings or ()
            if finding.code == "ssh.unreachable"
        ]
        detail = f" ({plain(causes[0])})" if in_detail and causes and causes[0] not in lack else ""
        machines = names.as_ranges(label[record.machine.id] for record in records)
        lines.append(f"{machines}: {lack}{detail}")
    return lines


def _write_atomically(path: Path, text: str) -> None:
    with _temporary_file_beside(path) as (temporary, target):
        with temporary.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextmanager
def _temporary_file_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary file and the target to rename it to, so no reader sees a partial file."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(plain(f"--hostfile {path} is not a plain file; name one"))
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".fleetwatch-{secrets.token_hex(8)}")
        temporary.touch(exist_ok=False)
        try:
            yield temporary, target
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        hint = "name a file in a folder that you may write to"
        message = f"--hostfile {path} cannot be written ({error.strerror}); {hint}"
        raise UsageError(plain(message, 1000)) from None
