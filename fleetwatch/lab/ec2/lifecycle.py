"""EC2's rules for who may stop and start what, and what it does of its own accord."""

import asyncio
import time

from fleetwatch.lab.ec2.history import History
from fleetwatch.lab.ec2.launches import Launches
from fleetwatch.lab.ec2.records import Activity, Records, SpotStatus
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import Change, World

_CAPACITY_CHECK_SECONDS = 0.05
_STARTABLE = ("instance-stopped-by-user", "instance-stopped-by-experiment")
_FOUND_OFF = "an EC2 health check indicating it has been terminated or stopped"


class Lifecycle:
    def __init__(self, world: World) -> None:
        self.records = Records()
        self.history = History()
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
            return SpotStatus("disabled", code)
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
        """As a careful person does it: a persistent request is cancelled first."""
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
        await self._in_due_course(vm)
        self.activities.append(Activity(vm, time.time(), reason))
        if not vm.doomed:
            self._world.tell(vm, "is terminated by its Auto Scaling group")
            self._stop(vm, Cause.REQUEST, to=Power.DELETED)
        await self._world.settle(vm)
        await self._until_capacity()
        self.launches.succeed(vm, {"Name": vm.name, **vm.tags})

    async def _fulfil_again(self, vm: Vm) -> None:
        """The new instance has none of the tags of the old."""
        await self._in_due_course(vm)
        await self._until_capacity()
        successor = self.launches.succeed(vm, {})
        self.records[successor].first_request = self.records[vm].first_request or vm

    async def _in_due_course(self, vm: Vm) -> None:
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
                if vm.power is Power.STOPPED:  # capacity went again, so it is still evicted
                    vm.cause = Cause.EVICTION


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
