"""What EC2 keeps of each instance, and its rules for launching, stopping and starting one."""

import asyncio
import random
import time
from collections.abc import Hashable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal

from fleetwatch.lab.model import ApiError, Cause, Host, Power, Vm
from fleetwatch.lab.world import Change, World

ACCOUNT = "123456789012"
GROUP = "lab-group"
SUBNET = "subnet-a"

Check = Literal["system", "instance", "ebs", "application", "performance"]
StateReason = tuple[str, str]  # its code and its text

_TYPES = {0: "m6i.xlarge", 1: "g5.xlarge", 4: "g5.12xlarge"}
_LARGEST_TYPE = "g5.48xlarge"

_CAPACITY_CHECK_SECONDS = 0.05
_STARTABLE = ("instance-stopped-by-user", "instance-stopped-by-experiment")
_FOUND_OFF = "an EC2 health check indicating it has been terminated or stopped"


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    """A launch template."""

    id: str
    name: str
    image_parameter: str = ""  # its image is "resolve:ssm:" and this
    spot: bool
    one_time: bool
    gpus: int
    tags: dict[str, str]
    subnet: str
    with_interface: bool  # its network interface sets the subnet, so SubnetId is refused
    in_capacity_block: bool = False


@dataclass(slots=True)
class Event:
    """A scheduled event, such as a retirement."""

    id: str
    code: str
    not_before: float
    host: Host  # the event completes when the instance leaves this host
    outcome: Literal["", "Completed", "Canceled"] = ""


@dataclass(frozen=True, slots=True)
class Activity:
    """An Auto Scaling group's note of why it terminated a member."""

    vm: Vm
    at: float
    reason: str


@dataclass(frozen=True, slots=True)
class SpotStatus:
    """The state and status code of a spot request."""

    state: str
    code: str


@dataclass(slots=True, kw_only=True)
class InstanceRecord:
    """What EC2 knows of one instance, beyond the machine itself."""

    size: str
    attached_at: float  # when it got its root volume
    account: str = ACCOUNT
    subnet: str = SUBNET
    token: str = ""
    has_name_tag: bool = True
    first_request: Vm | None = None  # the instance whose persistent request launched this one
    successor: Vm | None = None
    request_cancelled: bool = False
    operator: str = ""  # the service that manages it
    in_experiment: bool = False  # its next eviction is a drill by Fault Injection Service
    noticed_at: float | None = None  # when notice of a coming eviction was given
    impaired_since: dict[Check, float] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    unknown_until: float = 0
    missed_reads: int = 0
    hides_reason: bool = False  # the API omits its state reason
    stop_reason: str | None = None  # the state reason after a requested stop, if not the usual
    stopped_status: str | None = None  # its spot request's status while stopped, if not the usual
    is_windows: bool = False
    in_capacity_block: bool = False
    booted_at: float = 0  # when the latest start finishes booting, whether or not sshd runs
    start_failure: StateReason | None = None  # while set, every start fails with this reason
    failed_starts: dict[float, StateReason] = field(default_factory=dict)  # by launch time


class _Records(dict[Vm, InstanceRecord]):
    """Makes an instance's record when it is first asked for."""

    def __missing__(self, vm: Vm) -> InstanceRecord:
        self[vm] = InstanceRecord(size=_usual_type(vm.gpus), attached_at=vm.launched_at)
        return self[vm]


class _History:
    """The states that instances have been in, for listings that lag."""

    def __init__(self) -> None:
        self._states: dict[Vm, list[Vm]] = {}

    def begin(self, vm: Vm) -> None:
        """Start the history of a new instance, which has no earlier state."""
        self._states[vm] = [copy(vm)]

    def note(self, vm: Vm) -> None:
        """Save the current state, dated by `changed_at`. Call this at least once per state."""
        states = self._states.setdefault(vm, [])
        if not states or states[-1].changed_at != vm.changed_at:
            states.append(copy(vm))

    def as_of(self, vm: Vm, at: float) -> Vm | None:
        """The instance as it was at that time, or None if it had not been launched yet."""
        states = (vm, *reversed(self._states.get(vm, ())))
        return next((state for state in states if state.changed_at <= at), None)


@dataclass(frozen=True, slots=True, kw_only=True)
class LaunchRequest:
    """The arguments of RunInstances. A call that reuses a client token must repeat them exactly."""

    account: str
    region: str
    template: Template
    subnet: str
    size: str | None
    tags: Mapping[str, str]


class Launches:
    """Makes new instances: from a template, or as a copy of a lost instance."""

    def __init__(self, world: World, records: _Records, history: _History) -> None:
        self.templates: list[Template] = []
        self.shortages: dict[tuple[str | None, str | None], ApiError] = {}
        self.dying = 0  # how many of the next launches are accepted, and then terminated
        self.on_bad_cards = 0  # how many of the next launches land on a bad card
        self.read_lag = 0.0
        self.block_size = 0  # how many instances the lab's only Capacity Block can hold
        self.made: list[Vm] = []
        self._history = history
        self._world = world
        self._records = records
        self._by_token: dict[Hashable, tuple[LaunchRequest, Vm]] = {}

    def template(self, template_id: str | None, name: str | None, version: str) -> Template:
        found = [known for known in self.templates if template_id == known.id or name == known.name]
        if not found:
            code = "Id.NotFound" if template_id else "Name.NotFoundException"
            message = f"The specified launch template, {template_id or name}, does not exist."
            raise ApiError(400, f"InvalidLaunchTemplate{code}", message)
        if version not in ("1", "$Default", "$Latest"):
            message = f"Could not find the specified version {version} for the launch template."
            raise ApiError(400, "InvalidLaunchTemplateId.VersionNotFound", message)
        return found[-1]

    def run(self, request: LaunchRequest, token: str) -> Vm:
        key = (request.account, request.region, token)
        if token and key in self._by_token:
            earlier, vm = self._by_token[key]
            if earlier != request:
                message = "Arguments on this idempotent request are inconsistent with earlier ones."
                raise ApiError(400, "IdempotentParameterMismatch", message)
            return vm
        template = request.template
        size = request.size or _usual_type(template.gpus)
        self.check_capacity(request.subnet, size)
        if template.in_capacity_block:
            self._check_block()
        record = InstanceRecord(
            size=size,
            attached_at=time.time(),
            account=request.account,
            subnet=request.subnet,
            token=token,
            in_capacity_block=template.in_capacity_block,
        )
        vm = self._create(request.region, template, {**template.tags, **request.tags}, record)
        self._by_token[key] = request, vm
        self.made.append(vm)
        if self.dying:
            self.dying -= 1
            self._world.stop(vm, Cause.NO_CAPACITY, to=Power.DELETED)
            self._history.note(vm)
        return vm

    def replace_instance(self, lost: Vm, tags: Mapping[str, str]) -> Vm:
        was = self._records[lost]
        record = InstanceRecord(
            size=was.size, attached_at=time.time(), account=was.account, subnet=was.subnet
        )
        was.successor = vm = self._create(lost.region, lost, tags, record)
        vm.auto_scaling, vm.instance_store = lost.auto_scaling, lost.instance_store
        return vm

    def check_capacity(self, subnet: str, size: str) -> None:
        if not self._world.capacity:
            raise shortage("InsufficientInstanceCapacity")
        for (where, what), refusal in self.shortages.items():
            if where in (None, subnet) and what in (None, size):
                raise replace(refusal)

    def _check_block(self) -> None:
        """An instance holds its place until it has finished stopping or terminating."""
        members = (vm for vm, record in self._records.items() if record.in_capacity_block)
        if sum(vm.power not in (Power.STOPPED, Power.DELETED) for vm in members) >= self.block_size:
            raise shortage("ReservationCapacityExceeded")

    def _create(
        self, region: str, like: Template | Vm, tags: Mapping[str, str], record: InstanceRecord
    ) -> Vm:
        now = time.time()
        instance_id = f"i-0{random.Random(len(self._world.machines)).getrandbits(64):016x}"
        namesake = self._world.by_name.get(tags.get("Name", ""))
        is_free = "Name" in tags and (namesake is None or namesake.doomed)
        vm = Vm(
            name=tags["Name"] if is_free else instance_id,
            cloud="ec2",
            id=instance_id,
            region=region,
            resource_group="",
            tags=dict(tags),
            private_address=self._world.next_private_address(),
            host=Host.with_cards(like.gpus, bad=False),
            spot=like.spot,
            ephemeral=False,
            delete_on_eviction=False,
            one_time=like.one_time,
            auto_scaling=False,
            instance_store=False,
            stop_protected=False,
            launched_at=now,
            changed_at=now,
            bad_landings=min(self.on_bad_cards, 1),
        )
        self.on_bad_cards -= vm.bad_landings
        record.has_name_tag, record.unknown_until = "Name" in tags, now + self.read_lag
        self._records[vm] = record
        self._world.add(vm, running=False)
        self._world.tell(vm, "is launched")
        self._world.start(vm)
        self._history.begin(vm)
        record.attached_at = vm.launched_at  # if earlier, a launch would look like a restart
        self._world.tasks.spawn(self._end_if_unplaced(vm))
        return vm

    async def _end_if_unplaced(self, vm: Vm) -> None:
        """Terminate a launch that finds no host. Only a failed start returns to stopped."""
        await self._world.settle(vm)
        if (vm.power, vm.cause) == (Power.STOPPED, Cause.NO_CAPACITY):
            self._world.stop(vm, Cause.NO_CAPACITY, to=Power.DELETED)


def shortage(code: str) -> ApiError:
    if code == "InsufficientInstanceCapacity":
        message = "We currently do not have sufficient capacity in this Availability Zone."
        return ApiError(500, code, message)
    return ApiError(400, code, "The instance cannot be placed as requested.")


class Lifecycle:
    """When an instance may be stopped and started, and what EC2 does automatically."""

    def __init__(self, world: World) -> None:
        self.records = _Records()
        self.history = _History()
        self.launches = Launches(world, self.records, self.history)
        self.activities: list[Activity] = []
        self._world = world
        self._leaving_group: set[Vm] = set()
        world.listeners.append(self._note_change)

    def as_listed(self, vm: Vm) -> Vm | None:
        lag = self._world.timings.listing_lag
        return self.history.as_of(vm, time.time() - lag) if lag else vm

    def spot_status(self, vm: Vm) -> SpotStatus:
        evicted, record = vm.cause is Cause.EVICTION, self.records[vm]
        noticed = record.noticed_at is not None
        why = "by-experiment" if record.in_experiment else "no-capacity"
        if vm.doomed or (noticed and not vm.survives_eviction):
            taken = noticed or vm.cause in (Cause.EVICTION, Cause.NO_CAPACITY)
            code = f"instance-terminated-{why}" if taken else "instance-terminated-by-user"
            if record.request_cancelled:
                return SpotStatus("cancelled", code)
            return SpotStatus("closed" if vm.one_time else "open", code)
        lagging = time.time() < vm.changed_at + self._world.timings.spot_request_lag
        if noticed or vm.power is Power.STOPPING or (vm.power is Power.STOPPED and lagging):
            drill = "-by-experiment" if record.in_experiment else ""
            return SpotStatus("active", f"marked-for-stop{drill}")
        if vm.power is Power.STOPPED:
            code = f"instance-stopped-{why}" if evicted else "instance-stopped-by-user"
            return SpotStatus("disabled", record.stopped_status or code)
        return SpotStatus("active", "fulfilled")

    def check_start(self, vm: Vm) -> None:
        if vm.power in (Power.STOPPING, Power.DELETED):
            raise _wrong_state(vm, "started")
        if vm.power is not Power.STOPPED:
            return
        if vm.spot and self.spot_status(vm).code not in _STARTABLE:
            message = (
                f"You can't start the Spot Instance '{vm.id}' because the associated Spot "
                "Instance request is not in an appropriate state to support start."
            )
            raise ApiError(400, "IncorrectSpotRequestState", message)
        self.launches.check_capacity(self.records[vm].subnet, self.records[vm].size)

    def check_stop(self, vm: Vm) -> None:
        if vm.power is Power.STARTING or vm.doomed:
            raise _wrong_state(vm, "stopped")
        _check_protection(vm, "stopped")
        if vm.instance_store or vm.one_time:
            why = "a one-time Spot Instance request" if vm.one_time else "no 'ebs' root device"
            message = f"The instance '{vm.id}' has {why} and cannot be stopped."
            raise ApiError(400, "UnsupportedOperation", message)

    def check_reboot(self, vm: Vm) -> None:
        if vm.power is not Power.RUNNING:
            raise _wrong_state(vm, "rebooted")

    def start(self, vm: Vm) -> None:
        self.check_start(vm)
        if vm.power is Power.STOPPED:
            self._world.tell(vm, "is asked to start")
            self.records[vm].in_experiment = False
            self._start(vm)
            if reason := self.records[vm].start_failure:
                self.records[vm].failed_starts[vm.launched_at] = reason
                self._world.tasks.spawn(self._fail_start(vm))

    def stop(self, vm: Vm) -> None:
        self.check_stop(vm)
        if vm.power is Power.RUNNING:
            self._world.tell(vm, "is asked to stop")
            self._turn_off(vm, Cause.REQUEST)

    def force_stop(self, vm: Vm) -> None:
        self.stop(vm)
        if vm.stop_hangs and (vm.power, vm.cause) == (Power.STOPPING, Cause.REQUEST):
            self._stop(vm, Cause.REQUEST, force=True)

    def reboot(self, vm: Vm) -> None:
        self.check_reboot(vm)
        self.records[vm].impaired_since.pop("instance", None)
        self._world.reboot(vm)

    def check_terminate(self, vm: Vm) -> None:
        _check_protection(vm, "terminated")

    def terminate(self, vm: Vm) -> None:
        if not vm.doomed:
            self._world.tell(vm, "is asked to terminate")
            self._end(vm, Cause.REQUEST)

    def delete(self, vm: Vm) -> None:
        """Cancel any persistent spot request, so that nothing relaunches, and then terminate."""
        self.records[vm].request_cancelled = not vm.one_time
        self._end(vm, Cause.REQUEST)

    def mark_unhealthy(self, vm: Vm) -> None:
        self._world.tell(vm, "is marked unhealthy")
        self._leave_group(vm, "a user health-check")

    def shut_down(self, vm: Vm) -> None:
        self._turn_off(vm, Cause.GUEST)

    def evict(self, vm: Vm) -> None:
        self._turn_off(vm, Cause.EVICTION)

    def _note_change(self, vm: Vm, news: str) -> None:
        if vm.cloud != "ec2":
            return
        self.history.note(vm)
        if news.startswith("is running"):
            self.records[vm].booted_at = time.time() + self._world.timings.boot

    def _start(self, vm: Vm) -> Change:
        self.history.note(vm)
        starting = self._world.start(vm)
        self.history.note(vm)
        return starting

    def _stop(self, vm: Vm, cause: Cause, to: Power = Power.STOPPED, force: bool = False) -> Change:
        self.history.note(vm)
        stopping = self._world.stop(vm, cause, to=to, force=force)
        self.history.note(vm)
        return stopping

    async def _fail_start(self, vm: Vm) -> None:
        await asyncio.sleep(self._world.timings.start / 2)
        if vm.power is Power.STARTING:
            self._world.tell(vm, "did not start: its volume cannot be attached")
            self._stop(vm, Cause.NO_CAPACITY)

    def _turn_off(self, vm: Vm, cause: Cause) -> None:
        if not vm.survives_eviction:
            self._end(vm, cause)
            return
        self.records[vm].noticed_at = None
        stopping = self._stop(vm, cause)
        if vm.auto_scaling:
            self._leave_group(vm, _FOUND_OFF)
        elif cause is Cause.EVICTION and not self.records[vm].in_experiment:
            self._world.tasks.spawn(self._bring_back(vm, stopping))

    def _end(self, vm: Vm, cause: Cause) -> None:
        self._stop(vm, cause, to=Power.DELETED)
        if vm.auto_scaling:
            self._leave_group(vm, _FOUND_OFF)
        elif vm.spot and self.spot_status(vm).state == "open":
            self._world.tasks.spawn(self._fulfil_again(vm))

    def _leave_group(self, vm: Vm, reason: str) -> None:
        if vm not in self._leaving_group:
            self._leaving_group.add(vm)
            self._world.tasks.spawn(self._replace_member(vm, reason))

    async def _replace_member(self, vm: Vm, reason: str) -> None:
        await self._wait_as_ec2_does(vm)
        self.activities.append(Activity(vm, time.time(), reason))
        if not vm.doomed:
            self._world.tell(vm, "is terminated by its Auto Scaling group")
            self._stop(vm, Cause.REQUEST, to=Power.DELETED)
        await self._world.settle(vm)
        await self._until_capacity()
        self.launches.replace_instance(vm, {"Name": vm.name, **vm.tags})

    async def _fulfil_again(self, vm: Vm) -> None:
        """Launch a new instance for a persistent spot request. It inherits no tags."""
        await self._wait_as_ec2_does(vm)
        await self._until_capacity()
        successor = self.launches.replace_instance(vm, {})
        self.records[successor].first_request = self.records[vm].first_request or vm

    async def _wait_as_ec2_does(self, vm: Vm) -> None:
        await self._world.settle(vm)
        since = time.time()
        while time.time() < since + self._world.timings.ec2_restart:
            await asyncio.sleep(_CAPACITY_CHECK_SECONDS)

    async def _until_capacity(self) -> None:
        while not self._world.capacity:
            await asyncio.sleep(_CAPACITY_CHECK_SECONDS)

    async def _bring_back(self, vm: Vm, stopping: Change) -> None:
        await stopping
        while vm.cause is Cause.EVICTION:
            await asyncio.sleep(_CAPACITY_CHECK_SECONDS)
            due = time.time() >= vm.changed_at + self._world.timings.ec2_restart
            if due and self._world.capacity and vm.cause is Cause.EVICTION:
                self._world.tell(vm, "is started again by EC2")
                await self._start(vm)
                if vm.power is Power.STOPPED:  # capacity ran out again, so it is still evicted
                    vm.cause = Cause.EVICTION


def _usual_type(gpus: int) -> str:
    return _TYPES.get(gpus, _LARGEST_TYPE)


def _wrong_state(vm: Vm, participle: str) -> ApiError:
    message = f"The instance '{vm.id}' is not in a state from which it can be {participle}."
    return ApiError(400, "IncorrectInstanceState", message)


def _check_protection(vm: Vm, participle: str) -> None:
    if vm.stop_protected:
        message = (
            f"The instance '{vm.id}' may not be {participle}. "
            "Modify its 'disableApiStop' instance attribute and try again."
        )
        raise ApiError(400, "OperationNotPermitted", message)
