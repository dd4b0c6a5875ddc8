"""EC2's rules for who may stop and start what, and what it does of its own accord."""

import asyncio
import time
from dataclasses import dataclass

from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import Change, World

_CAPACITY_CHECK_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class SpotStatus:
    state: str
    code: str


class Instances:
    def __init__(self, world: World) -> None:
        self._world = world

    def spot_status(self, vm: Vm) -> SpotStatus:
        evicted = vm.cause is Cause.EVICTION
        if vm.doomed:
            code = "instance-terminated-no-capacity" if evicted else "instance-terminated-by-user"
            return SpotStatus("closed", code)
        lagging = time.time() < vm.changed_at + self._world.timings.spot_request_lag
        if vm.power is Power.STOPPING or (vm.power is Power.STOPPED and lagging):
            return SpotStatus("active", "marked-for-stop")
        if vm.power is Power.STOPPED:
            code = "instance-stopped-no-capacity" if evicted else "instance-stopped-by-user"
            return SpotStatus("disabled", code)
        return SpotStatus("active", "fulfilled")

    def check_start(self, vm: Vm) -> None:
        if vm.power in (Power.STOPPING, Power.DELETED):
            raise _wrong_state(vm, "started")
        if vm.power is not Power.STOPPED:
            return
        if vm.spot and self.spot_status(vm).code != "instance-stopped-by-user":
            message = (
                f"You can't start the Spot Instance '{vm.id}' because the associated Spot "
                "Instance request is not in an appropriate state to support start."
            )
            raise ApiError(400, "IncorrectSpotRequestState", message)
        if not self._world.capacity:
            message = "We currently do not have sufficient capacity in this Availability Zone."
            raise ApiError(500, "InsufficientInstanceCapacity", message)

    def check_stop(self, vm: Vm) -> None:
        if vm.power is Power.STARTING or vm.doomed:
            raise _wrong_state(vm, "stopped")
        if vm.stop_protected:
            message = (
                f"The instance '{vm.id}' may not be stopped. "
                "Modify its 'disableApiStop' instance attribute and try again."
            )
            raise ApiError(400, "OperationNotPermitted", message)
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
            self._world.start(vm)

    def stop(self, vm: Vm) -> None:
        self.check_stop(vm)
        if vm.power is Power.RUNNING:
            self._world.tell(vm, "is asked to stop")
            self._turn_off(vm, Cause.REQUEST)

    def force_stop(self, vm: Vm) -> None:
        self.stop(vm)
        if vm.stop_hangs and (vm.power, vm.cause) == (Power.STOPPING, Cause.REQUEST):
            self._world.stop(vm, Cause.REQUEST, force=True)

    def reboot(self, vm: Vm) -> None:
        self.check_reboot(vm)
        self._world.reboot(vm)

    def delete(self, vm: Vm) -> None:
        self._world.stop(vm, Cause.REQUEST, to=Power.DELETED)

    def shut_down(self, vm: Vm) -> None:
        self._turn_off(vm, Cause.GUEST)

    def evict(self, vm: Vm) -> None:
        self._turn_off(vm, Cause.EVICTION)

    def _turn_off(self, vm: Vm, cause: Cause) -> None:
        if not vm.survives_eviction:
            self._world.stop(vm, cause, to=Power.DELETED)
            return
        stopping = self._world.stop(vm, cause)
        if vm.auto_scaling:
            self._world.tasks.spawn(self._fail_health_check(vm, stopping))
        elif cause is Cause.EVICTION:
            self._world.tasks.spawn(self._bring_back(vm, stopping))

    async def _fail_health_check(self, vm: Vm, stopping: Change) -> None:
        await stopping
        await asyncio.sleep(self._world.timings.ec2_restart)
        self._world.tell(vm, "is terminated by its Auto Scaling group")
        self.delete(vm)

    async def _bring_back(self, vm: Vm, stopping: Change) -> None:
        await stopping
        while vm.cause is Cause.EVICTION:
            await asyncio.sleep(_CAPACITY_CHECK_SECONDS)
            due = time.time() >= vm.changed_at + self._world.timings.ec2_restart
            if due and self._world.capacity and vm.cause is Cause.EVICTION:
                self._world.tell(vm, "is started again by EC2")
                await self._world.start(vm)
                if vm.power is Power.STOPPED:  # capacity went again, so it is still evicted
                    vm.cause = Cause.EVICTION


def _wrong_state(vm: Vm, participle: str) -> ApiError:
    message = f"The instance '{vm.id}' is not in a state from which it can be {participle}."
    return ApiError(400, "IncorrectInstanceState", message)
