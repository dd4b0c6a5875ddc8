"""`fleetwatch hosts`: the machines that are good just now."""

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

# PART wait.host_list
# What `wait` and `hosts` hand over: the host file, and what the other machines lack.


@dataclass(frozen=True, slots=True)
class HostList:
    """A fleet as `wait` or `hosts` last saw it."""

    scene: WaitContext
    tally: FleetReadiness
    exit_code: ExitCode
    summary: str
    notes: Sequence[str] = ()
    extra_json: Mapping[str, Any] = field(default_factory=dict)

    @property
    def handed_over(self) -> Sequence[MachineRecord]:
        """None, unless there are enough."""
        return self.tally.fit if self.exit_code is ExitCode.OK else ()

    def explanation(self, *, with_lacks: bool) -> list[str]:
        lacking = describe_lacks(self.tally, in_detail=True) if with_lacks else []
        return [*lacking, *self.notes, self.summary]

    def as_json(self, host_file: "HostFile") -> dict[str, Any]:
        scene, tally = self.scene, self.tally
        machines = [
            status.machine_json(machine_status(record, scene.situation(record)))
            | {"good": lack is None, "lacks": lack}
            for record, lack in (*((fit, None) for fit in tally.fit), *tally.unfit)
        ]
        return {
            **self.extra_json,
            "fleet": scene.fleet.name,
            "machines": machines,
            "hosts": [host.address for host in host_file.hosts(self)],
            "hostfile": str(host_file.path) if self.handed_over and host_file.path else None,
            "summary": self.summary,
            "exit_code": self.exit_code,
        }


@dataclass(frozen=True, slots=True)
class HostFile:
    """Where and how the hosts are to be written."""

    path: Path | None  # None: they are printed
    form: HostfileFormat
    slots: int | None

    def check(self) -> None:
        """Before the wait, so that a slip of the finger does not cost twenty minutes."""
        if self.slots and self.form in (HostfileFormat.PLAIN, HostfileFormat.ANSIBLE):
            raise UsageError(f"the {self.form} format has no slots; add a --format such as openmpi")
        if self.path:
            with _temporary_file_beside(self.path):
                pass

    def hosts(self, found: HostList) -> list[HostfileEntry]:
        return [self._host(record, found.scene.fleet) for record in found.handed_over]

    def text(self, found: HostList) -> str:
        return hostfile.render(self.hosts(found), self.form, found.scene.fleet.name)

    def write(self, found: HostList) -> None:
        if self.path and found.handed_over:
            _write_atomically(self.path, self.text(found))

    def _host(self, record: MachineRecord, fleet: Fleet) -> HostfileEntry:
        host = hostfile.host_of(record, self.slots)
        assert host  # or it would not be good
        typed = parse_host(record.machine.private_address or "")
        return replace(host, user=typed.user or fleet.ssh.user, port=typed.port or fleet.ssh.port)


def describe_lacks(tally: FleetReadiness, *, in_detail: bool = False) -> list[str]:
    """A line for each thing that is lacking, with the machines that lack it."""
    unfit = [record for record, _ in tally.unfit]
    label = names.display_names([record.machine for record in (*tally.fit, *unfit)])
    lacking: dict[str, list[MachineRecord]] = {}
    for record, lack in tally.unfit:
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
    with _temporary_file_beside(path) as (draft, target):
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _temporary_file_beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A new file that can be renamed over the one meant, so that no reader sees half of it."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(plain(f"--hostfile {path} is not a plain file; name one"))
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".fleetwatch-{secrets.token_hex(8)}")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        hint = "name a file in a folder that you may write to"
        message = f"--hostfile {path} cannot be written ({error.strerror}); {hint}"
        raise UsageError(plain(message, 1000)) from None


# PART wait.fleet_view
# What is known of a fleet: from the store, or from a listing and probes of our own.

# Makes a dry run of the engine on one fleet, such as `rehearser` does.
DryRunner = Callable[[Fleet], AbstractAsyncContextManager[Engine]]


class ViewSource(Enum):
    """Where a view comes from."""

    STORE = auto()  # of any age
    OWN_ROUND = auto()  # this process has just listed and probed every machine
    FAILED_ROUND = auto()  # or has just tried to


@dataclass(frozen=True, slots=True)
class FleetView:
    """A fleet's machines and holds at one moment."""

    records: tuple[MachineRecord, ...] = ()
    state: FleetRecord = field(default_factory=FleetRecord)
    holds: tuple[Hold, ...] = ()
    trouble: str | None = None  # why it cannot be relied on
    source: ViewSource = ViewSource.STORE


async def stored_view(store: Store, fleet: Fleet) -> FleetView:
    # Read the inbox before the records, or an order that moves between them is missed.
    snapshot = await store.inbox.snapshot(fleet.name)
    state, records = await store.load(fleet.name)
    for pending in snapshot.pending_orders:
        records = [
            replace(record, order=pending.order)
            if pending.machine_id in (None, record.machine.id)
            else record
            for record in records
        ]
    return FleetView(
        tuple(records), state, snapshot.holds, state.failure.message if state.failure else None
    )


def dry_runner(config: Config) -> DryRunner:
    return lambda fleet: app.dry_run_engine(
        config.model_copy(update={"fleet": (fleet,)}), lambda _: None
    )


async def fresh_view(rehearse: DryRunner, fleet: Fleet, store: Store | None) -> FleetView:
    """List and probe by a dry run of the engine, which needs no lease and changes nothing."""
    async with rehearse(fleet) as engine:
        await engine.settled(follow_through=False)
        seen, trouble = engine.records(), engine_error(engine)
    known = await stored_view(store, fleet) if store else FleetView()
    by_id = {record.machine.id: record for record in known.records}
    records = (
        wait.with_pending_work(record, by_id.get(record.machine.id), fleet, known.state)
        for record in seen
    )
    return replace(known, records=tuple(records), trouble=trouble)


def engine_error(engine: Engine) -> str | None:
    grave = (
        problem
        for problem in engine.problems()
        if problem.urgent or problem.exit_code is ExitCode.UNREACHABLE
    )
    return next((problem.message for problem in grave), None)


# PART wait.hosts


async def list_fit_hosts(fleet: Fleet, config: Config) -> HostList:
    async with AsyncExitStack() as stack:
        resources = None
        with suppress(StoreError):  # there may be none yet; the look will meet any worse trouble
            resources = await stack.enter_async_context(app.open_resources(config, create=False))
        view = await fresh_view(dry_runner(config), fleet, resources.store if resources else None)
    if view.trouble:
        raise Unreachable(f"fleet {fleet.name} cannot be read: {view.trouble}")
    now = resources.clock().steady if resources else time.time()
    scene = wait.WaitContext(fleet, now, view.records, view.holds, config.fleet)
    tally = wait.assess_fleet(scene, at_least=1)
    listed = len(tally.fit) + len(tally.unfit)
    summary = f"{len(tally.fit):,} good, of {plural(listed, 'machine')}."
    if not listed:
        summary = f"Fleet {fleet.name} is empty: {listings.NO_MACHINE_MATCHES}."
    return HostList(scene, tally, ExitCode.OK if tally.is_enough else ExitCode.ATTENTION, summary)
