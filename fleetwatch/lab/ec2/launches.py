"""New instances: from a template, or in the likeness of one that was lost."""

import random
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from fleetwatch.lab.ec2.history import History
from fleetwatch.lab.ec2.records import Record, Records, Template, usual_type
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.hardware import Host
from fleetwatch.lab.vm import Cause, Power, Vm
from fleetwatch.lab.world import World


@dataclass(frozen=True, slots=True, kw_only=True)
class Order:
    account: str
    region: str
    template: Template
    subnet: str
    size: str | None
    tags: Mapping[str, str]


class Launches:
    def __init__(self, world: World, records: Records, history: History) -> None:
        self.templates: list[Template] = []
        self.shortages: dict[tuple[str | None, str | None], ApiError] = {}
        self.stillborn = 0
        self.on_bad_cards = 0
        self.read_lag = 0.0
        self.block_size = 0  # of the lab's one Capacity Block
        self.made: list[Vm] = []
        self._history = history
        self._world = world
        self._records = records
        self._by_token: dict[Hashable, tuple[Order, Vm]] = {}

    def template(self, template_id: str | None, name: str | None, version: str) -> Template:
        found = [each for each in self.templates if template_id == each.id or name == each.name]
        if not found:
            code = "Id.NotFound" if template_id else "Name.NotFoundException"
            message = f"The specified launch template, {template_id or name}, does not exist."
            raise ApiError(400, f"InvalidLaunchTemplate{code}", message)
        if version not in ("1", "$Default", "$Latest"):
            message = f"Could not find the specified version {version} for the launch template."
            raise ApiError(400, "InvalidLaunchTemplateId.VersionNotFound", message)
        return found[-1]

    def run(self, order: Order, token: str) -> Vm:
        key = (order.account, order.region, token)
        if token and key in self._by_token:
            earlier, vm = self._by_token[key]
            if earlier != order:
                message = "Arguments on this idempotent request are inconsistent with earlier ones."
                raise ApiError(400, "IdempotentParameterMismatch", message)
            return vm
        template = order.template
        size = order.size or usual_type(template.gpus)
        self.check_capacity(order.subnet, size)
        if template.in_capacity_block:
            self._check_block()
        record = Record(
            size=size,
            attached_at=time.time(),
            account=order.account,
            subnet=order.subnet,
            token=token,
            in_capacity_block=template.in_capacity_block,
        )
        vm = self._create(order.region, template, {**template.tags, **order.tags}, record)
        self._by_token[key] = order, vm
        self.made.append(vm)
        if self.stillborn:
            self.stillborn -= 1
            self._world.stop(vm, Cause.NO_CAPACITY, to=Power.DELETED)
            self._history.note(vm)
        return vm

    def succeed(self, lost: Vm, tags: Mapping[str, str]) -> Vm:
        was = self._records[lost]
        record = Record(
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
        self, region: str, like: Template | Vm, tags: Mapping[str, str], record: Record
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
        record.named, record.unknown_until = "Name" in tags, now + self.read_lag
        self._records[vm] = record
        self._world.add(vm, running=False)
        self._world.tell(vm, "is launched")
        self._world.start(vm)
        self._history.begin(vm)
        record.attached_at = vm.launched_at  # never before it, or a launch would read as a restart
        self._world.tasks.spawn(self._end_if_unplaced(vm))
        return vm

    async def _end_if_unplaced(self, vm: Vm) -> None:
        """A start that finds no host falls back to stopped. A launch has nothing to fall to."""
        await self._world.settle(vm)
        if (vm.power, vm.cause) == (Power.STOPPED, Cause.NO_CAPACITY):
            self._world.stop(vm, Cause.NO_CAPACITY, to=Power.DELETED)


def shortage(code: str) -> ApiError:
    if code == "InsufficientInstanceCapacity":
        message = "We currently do not have sufficient capacity in this Availability Zone."
        return ApiError(500, code, message)
    return ApiError(400, code, "The instance cannot be placed as requested.")
