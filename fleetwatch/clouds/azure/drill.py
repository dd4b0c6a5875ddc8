"""What a drill tests on Azure: power states, the status list, the log and Resource Health."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from fleetwatch.clouds.azure.activity_log import read_entries
from fleetwatch.clouds.azure.client import (
    ACTION_VERBS,
    VM_LIST_COST,
    ArmClient,
    Json,
    instance_view_cost,
    is_our_request_id,
    list_cost,
)
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.log_entries import LogEntry, meaning_of_note
from fleetwatch.clouds.azure.machines import VMS, parse_power, parse_status, uniform_set_of
from fleetwatch.clouds.azure.resource_health import HEALTH_STATUSES
from fleetwatch.clouds.drill import PowerStates, RepeatedRead
from fleetwatch.clouds.protocol import silence_sdk
from fleetwatch.clouds.provider import DrillWatcher
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.drill import REPORT_IT, DrillCheck, DrillOutcome, failed, not_seen, passed
from fleetwatch.model.machine import Machine, Power
from fleetwatch.policy.listings import LISTING_LAG
from fleetwatch.util.text import duration, plain

_CLOCK_SKEW_SECONDS = 60
_NO_LOG = "an eviction cannot be told from a person's stop"
_WITHOUT_LOG = 'with restart = "spot", hold a machine before you stop it by hand'
_BEYOND_A_DRILL = (
    "a drill cannot cause a real eviction's log entry, a forced stop, a call on a whole scale set, "
    "or the log's rate limit"
)


class AzureDrillWatcher(DrillWatcher):
    """Reads each of Azure's sources separately, where a listing would hide one that fails."""

    def __init__(self, fleet: AzureFleet, machine: Machine, *, evicts: bool) -> None:
        silence_sdk("azure", "msal")
        self._arm = ArmClient(fleet)
        self._power = PowerStates()
        self._machine = machine
        self._view = RepeatedRead("Azure", self._read_view)
        self._list = _StatusList(self._arm, machine, self._power)
        self._log = _Log(self._arm, fleet, machine, self._power, evicts=evicts)
        self._health = _Health(self._arm, machine, self._power, evicts=evicts)

    def reads(self) -> Sequence[Callable[[], Awaitable[None]]]:
        return self._view, self._list.read, self._log.read, self._health.read

    def awaited(self) -> str:
        if not self._log.is_awaited:
            return ""
        return "Azure's Activity Log, which is often 3 to 20 minutes late"

    def checks(self) -> list[DrillCheck]:
        return [
            self._view.check_failure("power states", "no repair can go on") or self._power.check(),
            *self._list.checks(),
            *self._log.checks(),
            *self._health.checks(),
            not_seen("rare events", _BEYOND_A_DRILL),
        ]

    async def close(self) -> None:
        await self._arm.close()

    async def _read_view(self) -> None:
        if self._power.back_at:
            return
        ref = self._machine.ref
        view = await self._arm.read(self._arm.url(f"{ref}/instanceView"), instance_view_cost(ref))
        for status in view.get("statuses") or ():
            # One status at a time, since a known state also reads as unknown in mid-start.
            if power := parse_power({"statuses": [status]}):
                word, is_known = status["code"].partition("/")[2], power is not Power.UNKNOWN
                self._power.note(word, is_known=is_known, is_running=power is Power.RUNNING)


class _StatusList:
    """The list from which every listing takes its power states."""

    def __init__(self, arm: ArmClient, machine: Machine, power: PowerStates) -> None:
        self.read = RepeatedRead("Azure", self._read)
        self._arm, self._ref, self._power = arm, machine.ref.lower(), power
        self._shows_power = False
        self._left_at: float | None = None
        self._behind = 0.0  # how long after the VM went off the list was still wrong, or caught up

    def checks(self) -> Iterator[DrillCheck]:
        name, slower = "status list", "each VM is read singly, which is slow in a large fleet"
        if failure := self.read.check_failure(name, slower):
            yield failure
            return
        if not self._shows_power:
            hint = f"allow {VMS}/read on the whole subscription; if it has that, {REPORT_IT}"
            message = f"it gives no power state for this VM, so {slower}"
            yield failed(name, message, hint, self.read.took)
            return
        yield passed(name, "it gives this VM's power state", self.read.took)
        if self._behind > LISTING_LAG:
            message = (
                f"the status list is over the {duration(LISTING_LAG)} late that is allowed for"
            )
            yield failed("list delay", message, REPORT_IT, self._behind)
        elif self._left_at:
            yield passed("list delay", "the status list showed the VM going off", self._behind)
        else:
            yield not_seen("list delay", "the status list never showed the VM off")

    async def _read(self) -> None:
        if self._left_at or (self._shows_power and not self._power.left_at):
            return  # it covers the whole subscription, so it is read only while it can tell us more
        if scale_set := uniform_set_of(self._ref):
            url = self._arm.url(f"{scale_set}/virtualMachines", {"$expand": "instanceView"})
        else:
            url = self._arm.url(self._arm.collection(VMS), {"statusOnly": "true"})
        async for item in self._arm.items(url, VM_LIST_COST):
            if item["id"].lower() != self._ref:
                continue
            if status := parse_status(item.get("properties", {}).get("instanceView")):
                self._shows_power = True
                self._note(status.power)

    def _note(self, listed: Power) -> None:
        if self._power.left_at is None:
            return  # a list that lags may still show some earlier stop
        now = time.monotonic()
        if listed not in (Power.RUNNING, Power.UNKNOWN):
            self._left_at = now
        if self._left_at or not self._power.back_at:
            self._behind = now - self._power.left_at


class _Log:
    """The Activity Log's entries for the drill's own calls."""

    def __init__(
        self,
        arm: ArmClient,
        fleet: AzureFleet,
        machine: Machine,
        power: PowerStates,
        *,
        evicts: bool,
    ):
        self.read = RepeatedRead("Azure", self._read)
        self._power = power
        self._arm, self._machine, self._evicts = arm, machine, evicts
        self._longest_delay = fleet.lags.audit_log
        self._began = time.time()
        self._earlier: set[str] | None = None  # the correlation ids of calls before the drill
        self._delays: dict[LogEntry, float] = {}

    @property
    def is_awaited(self) -> bool:
        return self._is_unseen and self.read.failure is None and self._waited <= self._longest_delay

    @property
    def _is_unseen(self) -> bool:
        return self._call is None or (self._evicts and self._eviction is None)

    @property
    def _waited(self) -> float:
        """Since the VM went off. A drain before that, however long, is not the log's delay."""
        return time.monotonic() - self._power.left_at if self._power.left_at else 0

    @property
    def _call(self) -> LogEntry | None:
        """The first entry of our first call. Later entries of a call may lack its ids."""
        calls = (
            entry
            for entry in self._delays
            if entry.verb in ACTION_VERBS.values() and entry.status == "started"
        )
        return min(calls, key=lambda entry: entry.at, default=None)

    @property
    def _eviction(self) -> LogEntry | None:
        evictions = (
            entry for entry in self._delays if entry.meaning.what is CloudEventKind.EVICTED
        )
        return next(evictions, None)

    def checks(self) -> Iterator[DrillCheck]:
        if failure := self.read.check_failure("audit log", _NO_LOG):
            yield failure
            return
        yield passed("audit log", "the group's Activity Log can be read", self.read.took)
        waited, call = self._waited, self._call
        if call:
            yield self._check_naming(call)
        elif waited > self._longest_delay:
            message = f"the drill's call is not in it after {duration(waited)}, so {_NO_LOG}"
            yield failed("log caller", message, _WITHOUT_LOG, waited)
        else:
            hint = f"the log can be {duration(self._longest_delay)} late; give --timeout that long"
            yield not_seen("log caller", "no call of the drill is in the log yet", hint, waited)
        yield self._check_eviction()

    def _check_naming(self, call: LogEntry) -> DrillCheck:
        name, late = "log caller", self._delays[call]
        if not (is_our_request_id(call.request_id) or is_our_request_id(call.correlation_id)):
            message = f"the {call.verb} is logged without its id, so it may look like a person's"
            hint = "give fleetwatch an identity of its own, and check that no proxy drops x-ms-*"
            return failed(name, message, hint, late)
        if late > self._longest_delay:
            message = f"it is later than the {duration(self._longest_delay)} that fleetwatch waits"
            return failed(name, message, _WITHOUT_LOG, late)
        return passed(name, f"the {call.verb} is logged with fleetwatch's request id", late)

    def _check_eviction(self) -> DrillCheck:
        name = "eviction"
        if not self._evicts:
            return not_seen(name, "only --evict causes one")
        if eviction := self._eviction:
            return passed(name, "the log shows it as an eviction", self._delays[eviction])
        if self._call:
            message = "the log shows the start that followed, but no eviction"
            return failed(name, message, f'keep restart = "spot", not "evicted", and {REPORT_IT}')
        return not_seen(name, "it is not in the log yet")

    async def _read(self) -> None:
        if not self._is_unseen and self.read.failure is None:
            return
        since, until = self._began - _CLOCK_SKEW_SECONDS, time.time() + _CLOCK_SKEW_SECONDS
        entries = await read_entries(self._arm, self._machine.scope, since, until)
        if self._earlier is None:
            self._earlier = {entry.correlation_id for entry in entries if entry.at < self._began}
        for entry in entries:
            is_new = entry.correlation_id not in self._earlier
            if is_new and entry.resource.lower() == self._machine.ref.lower():
                self._delays.setdefault(entry, max(time.time() - entry.at, 0))


class _Health:
    """Resource Health's list, whose titles can tell an eviction from a stop before the log does."""

    def __init__(self, arm: ArmClient, machine: Machine, power: PowerStates, *, evicts: bool):
        self.read = RepeatedRead("Azure", self._read)
        self._arm, self._machine, self._power = arm, machine, power
        self._expected = CloudEventKind.EVICTED if evicts else CloudEventKind.STOPPED
        self._has_vm = False
        self._title: DrillCheck | None = None

    def checks(self) -> Iterator[DrillCheck]:
        name, loss = "health list", "Azure's health checks of this VM go unread"
        if failure := self.read.check_failure(name, loss):
            yield failure
        elif self._has_vm:
            yield passed(name, "Resource Health lists this VM", self.read.took)
            yield self._title or not_seen("health title", "it never showed why the VM was off")
        elif uniform_set_of(self._machine.ref):
            yield not_seen(name, f"Resource Health does not list this set's member, so {loss}")
        else:
            message = f"Resource Health does not list it, so {loss}"
            yield failed(name, message, f"if the VM is over an hour old, {REPORT_IT}")

    async def _read(self) -> None:
        is_settled = self._title and self._title.outcome is DrillOutcome.PASS
        if is_settled or (self._has_vm and not self._power.left_at):
            return
        url = self._arm.url(self._arm.collection(HEALTH_STATUSES, self._machine.scope))
        async for item in self._arm.items(url, list_cost(HEALTH_STATUSES)):
            if item["id"].lower().rpartition("/providers/")[0] == self._machine.ref.lower():
                self._has_vm = True
                self._note(item["properties"])

    def _note(self, status: Json) -> None:
        left_at = self._power.left_at
        if left_at is None or status.get("availabilityState") != "Unavailable":
            return
        title, late = plain(str(status.get("title")), 120), time.monotonic() - left_at
        cause = str(status.get("context") or status.get("reasonType"))
        meaning = meaning_of_note(f"{title} {status.get('summary') or ''}", cause)
        if meaning and meaning.what is self._expected:
            self._title = passed("health title", f'"{title}" is read as {meaning.what}', late)
        elif not (self._title or (meaning and meaning.what is CloudEventKind.STARTED)):
            message = f'"{title}" is not read as {self._expected}, so only the log can tell why'
            self._title = failed("health title", message, REPORT_IT, late)
